"""Turns a conversation into its ids and its loss mask, which says which tokens are trained.

1. `records.py` reads a `Conversation` out of a record.
2. `template.py` renders it as text, with the tokenizer's chat template.
3. `reply_spans.py` finds the replies in that text.
4. `encode.py` runs steps 2 and 3, tokenizes the text, and marks the tokens of the replies.

`showing.py` displays a mask to people.
"""
