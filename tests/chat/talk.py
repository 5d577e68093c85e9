"""Made-up conversations, and what transformers makes of them."""

from pathlib import Path

from tests.support import auto, make_texts, manifest_of, origins_in
from tokprep.sources import Files
from tokprep.tokenization import Tokenizer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PLAIN = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
TAGGED = (
    "{% for m in messages %}{% if loop.first and m.role != 'system' %}{{ SYSTEM }}{% endif %}"
    "{{ '<|im_start|>' + m.role + '\\n' }}{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|im_end|>"
    "{% endgeneration %}{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\\n' }}{% endfor %}"
).replace(
    "SYSTEM", "'<|im_start|>system\\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>\\n'"
)
"""It gives the text of SmolLM2's own, which has no tags."""


def user(content):
    return {"role": "user", "content": content}


def reply(content, **more):
    return {"role": "assistant", "content": content, **more}


def conversations(count, seed=0, words=(1, 12)):
    texts = iter(make_texts(count * 6, seed, words))
    return [[turn(next(texts)) for _ in range(1 + number % 3) for turn in (user, reply)] for number in range(count)]


def records(talks):
    return [{"messages": messages} for messages in talks]


def chat(path, **settings):
    return Files(path=path, chat=True, **settings)


def plain_tokenizer(template=PLAIN, **settings):
    """Bytes, so that its texts and masks can be checked by eye."""
    Path("template.jinja").write_text(template)
    return Tokenizer(**{"name": "bytes", "chat_template": "template.jinja", **settings})


def expected(messages, name=SMOL, template=TAGGED, **options):
    options |= {"chat_template": template, "return_assistant_tokens_mask": True}
    found = auto(name).apply_chat_template(messages, **options)
    return found["input_ids"], found["assistant_masks"]


def masked_in(folder, split="train"):
    """For each segment but padding, its ids and its mask, from the files as the docs describe them."""
    shards = [shard for shard in manifest_of(folder)["shards"] if shard["split"] == split]
    mask, start = b"".join(Path(folder, shard["file"]).with_suffix(".mask").read_bytes() for shard in shards), 0
    for ids, path, *_ in origins_in(folder, split):
        flags, start = list(mask[start : start + len(ids)]), start + len(ids)
        assert path or not any(flags)
        yield from [(ids, flags)] * bool(path)


def shown_in(folder):
    """Of the bytes tokenizer: $ for the EOS, and braces around what is trained."""
    return [
        "".join(
            "{" * (flag > before) + "}" * (flag < before) + ("$" if token == 256 else chr(token) if token else "")
            for token, flag, before in zip([*ids, 0], [*flags, 0], [0, *flags], strict=True)
        )
        for ids, flags in masked_in(folder)
    ]
