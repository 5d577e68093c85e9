"""The small files that every test of advice finds in its folder, and parts of commands that read them."""

import numpy as np

from tests.chat.talk import PLAIN, conversations, records
from tests.sources.test_archives import wet
from tests.standin_hub import parquet_of
from tests.support import jsonl, make_texts

TEXTS = make_texts(60)
EXCHANGE = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "The moon."}]
NUMBERED = "{% for m in messages %}### {{ m.role }} {{ 'I' * loop.index }}: {{ m.content }}</s>{% endfor %}"
TAGGED_CONTENT = (
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}</s>{% endgeneration %}"
    "{% else %}{{ m.content }}</s>{% endif %}"
)
FILES = {
    "a.jsonl": [{"id": number, "text": text} for number, text in enumerate(TEXTS)],
    "b.jsonl": make_texts(5, 1),
    "d/a.jsonl": TEXTS,
    "broken.jsonl": b"broken\n" + jsonl(TEXTS),
    "all_broken.jsonl": b"broken\n",
    "a.parquet": parquet_of(TEXTS),
    "chat.jsonl": records(conversations(20)),
    "questions.jsonl": [{"messages": [{"role": "user", "content": "Why?"}]}],
    "nested.jsonl": [{"body": {"messages": EXCHANGE}}],
    "flagged.jsonl": [{"messages": [EXCHANGE[0] | {"weight": 1}, EXCHANGE[1]]}],
    "shifted.jsonl": [{"input_ids": [1, 2, 256], "labels": [2, 256, -100]}],
    "short_mask.jsonl": [{"input_ids": [1, 2, 256], "completion_mask": [0, 1]}],
    "open.jinja": PLAIN.replace("{{ eos_token }}", "{% if not loop.last %}{{ eos_token }}{% endif %}").encode(),
    "plain.jinja": PLAIN.encode(),
    "marked.jinja": PLAIN.replace("[{{ m.role }}]", "<|im_start|>{{ m.role }} ").encode(),
    "items.txt": b"what is the sum of seven and five\nname the longest river of the old world\n",
    "items.json": b'{"text": ["what is the sum of seven and five", "name the longest river of the old world"]}',
    "pages/a.xyz": b"Ebb.",
    "pages/b.xyz": b"Flood.",
    "pages/c.xyz": b"Slack.",
    "pages/d.txt": b"Fog.",
    "titled.jsonl": [{"title": "Tides", "text": "Ebb."}],
    "a.csv": b"1,Ebb.\n2,Flood.\n",
    "blocked.txt": b"spam.example\n",
    "pipes.csv": b"id|text\n1|Ebb.\n",
    "nul.txt": "Low".encode("utf-16-le"),
    "page.jsonl": b"<!DOCTYPE html><html>Ebb.</html>",
    "many.txt": b"".join(b"%d\n" % number for number in range(10_000)),
    "linked.jsonl": [{"id": 1, "meta": {"url": "https://tides.example"}, "text": "Ebb."}],
    "answers.jsonl": [{"question": "Why?", "answer": "The moon."}],
    "instructions.jsonl": [{"instruction": "Explain.", "context": "Tides.", "response": "The moon."}],
    "numbered.jinja": NUMBERED.encode(),
    "tagged.jinja": NUMBERED.replace("{{ m.content }}</s>", TAGGED_CONTENT).encode(),
    "ids.jsonl": [{"input_ids": [1, 2, 256]}],
    "narrow.bin": np.array([*range(1, 64), 256], "<u2").tobytes(),
    "wide.bin": np.array([*range(1, 64), 256], "<u4").tobytes(),
    "stray_byte.jsonl": b'{"text": "Caf\xe9"}\n',
    "surrogate.jsonl": b'{"text": "Cut \\ud83d"}\n',
    "spanning.tsv": b'id\ttext\n1\t"We sail.\n2\tGulls.\n3\tBack."\n4\t"Aye."\n',
    "quotes.csv": b'id,text\n1,"Aye" he said\n',
    "escapes.csv": b'id,text\n1,"It read \\"no\\", so we left"\n',
    "columns.json": [{"id": [1, 2], "text": ["Ebb.", "Flood."]}],
    "pandas.json": [{"id": {"0": 1}, "text": {"0": "Ebb."}}],
    "wrapped.json": [{"version": "one", "data": [{"text": "Ebb."}, {"text": "Flood."}]}],
    "records.txt": ["Ebb.", "Flood."],
    "utf16.data": "Low".encode("utf-16-le"),
    "a.warc": b"".join(wet(b"Ebb.")),
}
CHAT = "source.path=chat.jsonl source.chat=true tokenizer.chat_template=plain.jinja"
MIX = "-source.path source=mix 'source.sources={a:{path:a.jsonl},b:{path:b.jsonl}}'"
MANY = "source.path=many.txt source.document_per=line"
