"""Advice that names a key, and leaves its value to the user. The tests choose the value that the message describes."""

import re
import shutil
from pathlib import Path

import datasets
import numpy as np
import pytest

from tests.advice.inputs import CHAT, MIX, TEXTS
from tests.advice.terminal import Case, follows, for_each
from tests.chat.talk import records
from tests.chat.test_accounting import CALLS, EXCHANGE, SYSTEM, TOOL_USE, turns
from tests.chat.test_limits import SILENT_LOOP
from tests.sources.test_archives import archive
from tests.support import jsonl, slow, texts_in, write

ROWS = "seq_len=16 packer=best_fit"
LONGER_ROWS_OR_CUTS = "seq_len=1024 | packer.overflow=truncate | packer.overflow=split"
TAGGED_WORDS = "{% generation %}{{ m.content }}{% endgeneration %}"
TAGGED_CALLS = "{% generation %}{{ m.content }}" + CALLS + "{% endgeneration %}"
MORE_FILES = {
    "unknown.data": b"Ebb.",
    "ambiguous.csv": b"1;Calm, flat\n2;Fog, thick\n",
    "body.jsonl": [{"summary": "Ebb."}],
    "long.txt": b"Ebb and flood.\n\nSlack water.\n\n" * 3,
    "long_field.jsonl": [{"text": "Ebb.", "meta": {"id": 1, "page": "x" * 20_000}}],
    "deep_field.jsonl": b'{"text": "Ebb.", "meta": {"id": 1, "tree": %s%s}}\n' % (b"[" * 300, b"]" * 300),
    "splits/train.jsonl": ["Ebb."],
    "splits/test.jsonl": ["Flood."],
    "mixed/pretrain-0.jsonl": ["Ebb."],
    "mixed/notes.jsonl": ["Slack."],
    "mixed/test.jsonl": ["Flood."],
    "system.jsonl": records([[SYSTEM, *EXCHANGE]]),
    "tools.jsonl": records([TOOL_USE]),
    "no_system.jinja": turns(only="m.role != 'system'").encode(),
    "calls.jinja": turns("{{ m.content }}" + CALLS).encode(),
    "calls_outside.jinja": turns(
        "{% if m.role == 'assistant' %}" + TAGGED_WORDS + CALLS + "{% else %}{{ m.content }}{% endif %}"
    ).encode(),
    "calls_inside.jinja": turns(
        "{% if m.role == 'assistant' %}" + TAGGED_CALLS + "{% else %}{{ m.content }}{% endif %}"
    ).encode(),
    "invalid.jinja": b"{% for %}",
    "endless.jinja": SILENT_LOOP.encode(),
    "no_template.json": b"{}",
    "large_ids.jsonl": [{"input_ids": [1, 60_000, 65_536]}],
    "empty/tokenizer_config.json": [{"tokenizer_class": "GPT2Tokenizer"}],
}
CASES = [
    # Limits
    Case("val_fraction=0.0001", "Too little was held out", "val_fraction=0.2"),
    Case(f"{MIX} val_per_source=true val_fraction=0.05", "Too little of", "val_fraction=0.5"),
    Case("source.path=titled.jsonl val_fraction=0.999", "Lower val_fraction", "val_fraction=0.001 overwrite"),
    Case(f"{ROWS} seq_len=4 packer.overflow=drop", "Raise seq_len, or set packer.overflow", LONGER_ROWS_OR_CUTS),
    Case(f"{CHAT} {ROWS} seq_len=200", "To keep them, raise seq_len", LONGER_ROWS_OR_CUTS),
    Case("sink=megatron max_rows=2 seq_len=8", "has no rows for max_rows to count", "max_tokens=100 -max_rows"),
    Case("per_file=true val_per_source=true val_fraction=0.2", "Drop it, or val_per", "-per_file | -val_per_source"),
    Case(
        "-source.path source=mix 'source.sources={a:{path:a.jsonl,max_epochs:1e10}}'",
        "the mix would never end",
        "max_tokens=100",
    ),
    # Files
    Case("source.path=unknown.data", "neither its name nor its content", "source.format=text"),
    Case("source.path=records.txt source.text_key=text", "If this file has another format", "source.format=json"),
    Case("source.path=body.jsonl", "set source.text_key to the one that holds", "source.text_key=summary"),
    Case("source.path=a.csv source.header=false", "to the number of the one that holds", "source.text_key=2"),
    Case(
        "source.path=ambiguous.csv source.header=false source.text_key=2",
        "its columns may be separated by",
        "'source.delimiter=;'",
    ),
    Case("source.max_document_bytes=100", "to take it, raise", "source.max_document_bytes=1k"),
    Case(
        "source.path=wrapped.json source.max_document_bytes=30", "if it holds a list of records", "source.records=data"
    ),
    Case(
        "source.path=long.txt source.max_document_bytes=40",
        "or set source.document_per to",
        "source.document_per=line | source.document_per=paragraph | source.separator=water",
    ),
    Case("source.path=long_field.jsonl source.keep=[meta]", "Name a shorter one", "source.keep=[meta.id]"),
    Case("source.path=deep_field.jsonl source.keep=[meta]", "Name a part of it in", "source.keep=[meta.id]"),
    Case("source.path=splits source.split=dev", "; or null.", "source.split=test | source.split=null"),
    Case("source.path=mixed", "name the files in source.path", "source.path=mixed/pretrain-0.jsonl"),
    # Tokens and tokenizers
    Case(
        "source=tokens source.path=large_ids.jsonl", "; set tokenizer.name to the one that made", "tokenizer.name=wide"
    ),
    Case("source=tokens source.path=large_ids.npy", ". Set tokenizer.name to the one that made", "tokenizer.name=wide"),
    Case("source=tokens source.path=no_eos.npy", "If another token separates", "tokenizer.eos_token=A"),
    Case(
        "source=tokens source.path=first",
        "Set tokenizer.name to that one",
        "tokenizer.name=wide",
        built="output_dir=first tokenizer.name=wide",
    ),
    Case("tokenizer.name=items.txt", "Set tokenizer.name to one of those", "tokenizer.name=wide/tokenizer.json"),
    Case("tokenizer.name=empty", "holds no vocabulary", "tokenizer.name=wide"),
    # Chat templates
    Case("source.path=chat.jsonl source.chat=true", "and source.chat needs one", "tokenizer.chat_template=plain.jinja"),
    *(
        Case(
            f"{CHAT} source.path={source}.jsonl tokenizer.chat_template={bad}", says, f"tokenizer.chat_template={good}"
        )
        for source, bad, says, good in [
            ("chat", "no_template.json", "to one that has.", "plain.jinja"),
            ("chat", "invalid.jinja", "is not valid Jinja", "plain.jinja"),
            ("chat", "endless.jinja", "so it probably loops without end", "plain.jinja"),
            ("system", "no_system.jinja", "If that is not intended", "plain.jinja"),
            ("tools", "plain.jinja", "to a template that has them", "calls.jinja"),
            ("tools", "calls_outside.jinja", "around all that the model writes", "calls_inside.jinja"),
        ]
    ),
]


@pytest.fixture
def more_files(wide):
    for name, content in MORE_FILES.items():
        write(name, content)
    np.save("large_ids.npy", np.array([1, 60_000, 65_536], np.uint32))
    np.save("no_eos.npy", np.frombuffer(b"EbbAFloodA", np.uint8).astype(np.uint16))
    Path("wide").symlink_to(wide)


@for_each(CASES)
@slow
def test_the_advice_works(case, terminal, more_files):
    terminal.follow(case)


@follows("To grow one, name it in output_dir")
def test_an_output_in_its_default_folder_is_grown(says, terminal):
    terminal.succeed("-output_dir max_docs=10")
    (first,) = Path("outputs").iterdir()
    terminal.provoke("-output_dir max_docs=20 grow=true", says)
    terminal.succeed(f"output_dir={first} max_docs=20 grow=true", without=says)
    assert texts_in(first) == TEXTS[:20]


@follows("lower that source's weight or raise its max_epochs")
def test_a_mix_uses_more_of_its_larger_source(says, terminal):
    terminal.provoke(MIX, says)
    for entry in ("weight:0.08", "max_epochs:12"):
        shutil.rmtree("out")
        terminal.succeed(MIX.replace("b.jsonl", f"b.jsonl,{entry}"), without=says)


@follows("Raise seq_len, or set packer.overflow")
def test_a_source_of_a_mix_has_only_long_documents(says, terminal):
    command = f"{MIX} {ROWS} seq_len=4 packer.overflow=drop max_tokens=20"
    terminal.provoke(command, "gives no tokens")
    terminal.follow(Case(command, says, LONGER_ROWS_OR_CUTS))


@follows("For several, write")
def test_several_paths_are_a_list_or_a_sweep(says, terminal, shell):
    Path("a").symlink_to("d")
    write("b/b.jsonl", ["Ebb."])
    terminal.follow(Case("\"source.path='a,b'\"", says, "source.path"))
    shell.succeed("-output_dir source.path=a,b -m")
    assert texts_in("out") == [*TEXTS, "Ebb."]


@follows("To take one split")
def test_one_split_of_a_glob(says, terminal, more_files):
    terminal.provoke("source.path=splits/*", says)
    for command in ("source.path=splits/test.jsonl", "source.path=splits source.split=test"):
        terminal.succeed(f"{command} overwrite=true", without=says)
        assert texts_in("out") == ["Flood."]


@follows("name the files in source.path")
def test_the_files_of_an_archive_are_named(says, terminal):
    members = {"a.jsonl": jsonl(["Ebb."]), "b.csv": b"text\nFlood.\n"}
    terminal.provoke(f"source.path={write('both.zip', archive('zip', members))}", f"unpack it and {says}")
    shutil.unpack_archive("both.zip", "unpacked")
    terminal.succeed("source.path=unpacked/a.jsonl overwrite=true", without=says)


@follows("Set source.split to one of:")
def test_a_split_of_a_saved_data_set(says, terminal):
    datasets.DatasetDict(web=datasets.Dataset.from_dict({"text": TEXTS})).save_to_disk("saved")
    split = re.search(r"one of: (\w+)", terminal.provoke("source.path=saved", says))[1]
    terminal.succeed(f"source.path=saved source.split={split}")


@follows("Name only the test sets in")
def test_a_benchmark_that_is_too_large(says, terminal, monkeypatch):
    monkeypatch.setattr("tokprep.transforms.benchmarks._MAX_WORDS", 500)
    command = "transform=[decontaminate] transform.decontaminate.path=[d,b.jsonl]"
    terminal.follow(Case(command, says, "transform.decontaminate.path=b.jsonl"))


@follows("out, as FineWeb-2 does")
def test_a_rule_set_for_english_is_left_out(says, terminal):
    command = "transform=[c4,dedup] lang=zh"
    removal = re.search(r"add ('~\S+')", terminal.provoke(command, says))[1]
    terminal.succeed(f"{command} {removal}", without=says)
    assert texts_in("out") == TEXTS


@follows("Put it before, in transform=")
def test_fim_comes_last(says, terminal):
    sentinels = "'tokenizer.extra_tokens=[<fim_prefix>,<fim_suffix>,<fim_middle>]'"
    terminal.follow(Case(f"transform=[fim,pii] {sentinels}", says, "transform=[pii,fim]"))


def follow_for_want_of_memory(terminal, says, command):
    """The command has a stage that fails if it is run by one of several workers."""
    terminal.provoke(f"{command} resources.workers=2", says)
    terminal.succeed(f"{command} resources.workers=1")


@follows("Out of memory. Lower resources.workers")
def test_fewer_workers_after_a_memory_error(says, terminal):
    follow_for_want_of_memory(terminal, says, "packer._target_=tests.advice.stages.Greedy seq_len=8")


@follows("if it happens again, lower resources.workers")
def test_fewer_workers_after_one_is_killed(says, terminal):
    follow_for_want_of_memory(terminal, says, "transform=[big] transform.big._target_=tests.advice.stages.get_killed")
