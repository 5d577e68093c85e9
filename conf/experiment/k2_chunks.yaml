# @package _global_
defaults:
  - override /source: files
  - override /tokenizer: k2
  - override /sink: jsonl

tokenizer: {special_text: token}
seq_len: 2048
per_file: true

# This replaces the script tokenize_datasets.py. Its settings become these keys:
#
#   CHUNKED_DATASETS_DIR, OUTPUT_DIR       source.path, output_dir
#   TOKENIZER_NAME                         tokenizer.name
#   ADDITIONAL_SPECIAL_TOKENS              tokenizer.extra_tokens
#   CONTEXT_LENGTH                         seq_len
#   WORD_BUFFER_SIZE, N_BATCHES_PER_FILE   not needed
#
# Setting tokenizer.name keeps K2's 18 extra tokens. Choosing another option, as with tokenizer=gpt2, drops them.
#
# What differs:
# - Documents are encoded whole. The script cuts the text every 4,096 words and around special tokens, which changes
#   white space.
# - The text field is found in each record. The script chooses it by the subset's name.
# - An input with less than a row of tokens gives no file. The script leaves an empty one.
