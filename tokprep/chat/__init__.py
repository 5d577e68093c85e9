"""Turns a conversation into its ids and its loss mask, which says which tokens are trained.

1. `records.py` reads a `Conversation` out of a record.
2. `rendering.py` gives it its text and its trained spans, with the help of these modules:
   - `template.py` renders it with the tokenizer's chat template, which `sandbox.py` compiles.
   - `turn_format.py` learns how that template opens and closes a reply.
   - `locating.py` finds each message's words in the text.
   - `reply_spans.py` finds the replies between those, and `frames.py` does so faster for plain conversations.
   - `accounting.py` checks that no part of the conversation is lost.
3. `encode.py` tokenizes the text, and marks the tokens of the replies.

`showing.py` displays a mask to people.
"""
