"""What is done to each document in the worker that reads it, before the tokenizer or after it."""
