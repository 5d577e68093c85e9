"""Describe a tokenizer as transformers loads it. This file needs nothing else, so it runs in any version's environment.

As a program, it reads `[folders, texts]` as JSON, and prints the description of each folder.
"""

import json
import sys

from transformers import AutoTokenizer

CONVERSATION = [{"role": "user", "content": "Où?"}, {"role": "assistant", "content": " Here.\n"}]


def describe(tokenizer, texts):
    named_tokens = {name: token for name, token in tokenizer.special_tokens_map.items() if isinstance(token, str)}
    rendered = tokenizer.chat_template and tokenizer.apply_chat_template(CONVERSATION, return_dict=True)["input_ids"]
    return {
        "ids": tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"],
        "framed": dict(tokenizer("A text.")),
        "decoded": tokenizer.decode(tokenizer.encode("A text", add_special_tokens=False)),
        "size": len(tokenizer),
        "named_tokens": named_tokens,
        "special_ids": sorted(set(tokenizer.all_special_ids)),
        "chat_template": tokenizer.chat_template,
        "conversation": rendered,
    }


if __name__ == "__main__":
    folders, texts = json.load(sys.stdin)
    json.dump([describe(AutoTokenizer.from_pretrained(folder), texts) for folder in folders], sys.stdout)
