"""Messages that advise a setting are provoked here, and their advice is typed as it was printed.

The last test finds all such messages in the source. A new one has to get a case, or a reason why it has none.
"""

import ast
import gzip
import re
import shlex
import shutil
from collections.abc import Callable
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.chat.talk import PLAIN, conversations, records
from tests.standin_hub import parquet_of
from tests.support import ROOT, jsonl, make_texts, write
from tokprep import Job, TokprepError
from tokprep.cli.summary import summarize

TEXTS = make_texts(60)
EXCHANGE = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "The moon."}]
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
}
CHAT = "source.path=chat.jsonl source.chat=true tokenizer.chat_template=plain.jinja"
MIX = "-source.path source=mix 'source.sources={a:{path:a.jsonl},b:{path:b.jsonl}}'"


class Case(NamedTuple):
    """A command, and the advice that it gets.

    A command is typed on top of `source.path=a.jsonl tokenizer=bytes output_dir=out`, and `-KEY` leaves a key out.
    """

    command: str
    says: str  # Some words of the advice, as they stand in the source.
    follow: str  # The keys whose values are taken from the message. Alternatives have " | " between them.
    built: str | None = None  # A command that is run first.
    then: Callable[[], object] = lambda: None  # What happens between the two commands.


def delete(*paths):
    return lambda: [shutil.rmtree(path) if Path(path).is_dir() else Path(path).unlink() for path in paths]


CASES = [
    # Settings
    Case("val_fraction=2", "as in val_fraction=0.001", "val_fraction"),
    Case("packer=pad", "Set their length, as in seq_len=2048", "seq_len"),
    Case("packer.overflow=drop", "Set their length, as in seq_len=2048", "seq_len"),
    Case("val_per_source=true", "Give its size, as in val_tokens=10M", "val_tokens"),
    Case("val_fraction=0.2 seed=1", "give all the same val_seed", "val_seed"),
    Case("val_fraction=0.2 seed=1 val_seed=2 shuffle=window max_docs=50", "For the same shards", "val_per_source"),
    Case("shuffle=global parts=2 resources=parallel", "Set parts=1 and resources.tasks=", "parts=1 resources.tasks"),
    Case("transform=[dedup] parts=2 resources=parallel", "to spread the work", "parts resources.tasks"),
    Case("sink=nanogpt parts=2 resources=parallel", "to spread the work", "parts resources.tasks"),
    Case(f"{MIX} parts=2 resources=parallel", "which takes any number of files", "parts | parts resources.tasks"),
    Case("transform.length.min_chars=5", "that transform is not chosen", "transform"),
    Case("transform=[fim]", "lacks the sentinels of fim", "tokenizer.extra_tokens"),
    Case("tokenizer.add_bos=true tokenizer.name=NO_BOS", "Set tokenizer.add_bos=false", "tokenizer.add_bos"),
    Case("tokenizer.name=NO_EOS", "Name one with", "tokenizer.add_eos"),
    Case("tokenizer.eos_token=END", "Choose one that is, or add it", "tokenizer.extra_tokens"),
    Case("tokenizer.name=NO_BOS tokenizer.pattern=gpt2", "set tokenizer.pattern=null", "tokenizer.pattern"),
    # Sinks
    Case("sink=megatron packer=pad seq_len=64", "Set packer=concat, or choose a sink", "packer"),
    Case("sink=mds", "has a sample for each row", "seq_len"),
    Case("sink=llmc tokenizer.add_eos=false", "needs a separator before each document", "tokenizer.add_eos"),
    Case("sink=olmo tokenizer.add_eos=false", "finds documents by searching for the EOS", "tokenizer.add_eos"),
    Case("sink=llmc sink.shard_tokens=3B", "reads no shard of over", "sink.shard_tokens per_file"),
    Case("sink=mds seq_len=64 sink.shard_tokens=3B", "holds at most 3 GiB", "sink.shard_tokens per_file"),
    Case("sink=nanogpt per_file=true", "Set per_file=false", "per_file"),
    Case("sink=nanogpt +sink.shard_tokens=1k", "For shards, set sink=llmc", "sink -+sink.shard_tokens"),
    Case("tokenizer.name=WIDE sink.dtype=uint16", "Set sink.dtype=", "sink.dtype"),
    # Sources
    Case("source=files source.path=null", "Give a file, a folder or a glob", "source.path"),
    Case("source.path=broken.jsonl", "to go on without such records", "source.on_error"),
    Case("source.path=pages", "if they are plain text", "source.path source.format"),
    Case("source.path=page.jsonl", "if it is the data, set source.format=text", "source.format"),
    Case("source.path=nul.txt", "If it is UTF-16, name that", "source.encoding"),
    Case(
        "source.train_on=last source.path=chat.jsonl tokenizer.chat_template=plain.jinja", "or drop it", "source.chat"
    ),
    Case("source.path=titled.jsonl source.text_key=[]", "is an empty list", "source.text_key"),
    Case(
        "source.path=a.csv source.header=false source.text_key=body", "columns have numbers from 1", "source.text_key"
    ),
    Case("source.path=pipes.csv source.delimiter=ab", "is not one character", "source.delimiter"),
    Case(
        "source=tokens source.path=first sink=documents", "To decode tokens", "sink sink.container", "output_dir=first"
    ),
    Case("source=tokens source.path=first", "To read its text", "source", "output_dir=first sink=documents"),
    Case("sink=documents tokenizer=olmo2", "takes no tokenizer", "tokenizer"),
    Case("sink=documents seq_len=8", "keeps documents whole", "sink"),
    Case("transform=[domains] transform.domains.path=blocked.txt", "sees only those that are kept", "source.keep"),
    Case(
        "transform=[gopher_quality] transform.gopher_quality.min_stop_words=0 "
        "transform.gopher_quality.min_words_with_letter=0 transform.gopher_quality.min_words=45",
        "These rules are made for web prose",
        "transform.gopher_quality.min_words",
    ),
    Case("source=tokens source.path=a.parquet", "if this is text, set source=files", "source"),
    Case("source.path=first", "To read its tokens, set source=tokens", "source", built="output_dir=first"),
    Case(
        "source=tokens source.path=first", "To carry them on", "source.keep", built="output_dir=first source.keep=[id]"
    ),
    Case(
        "transform=[decontaminate] transform.decontaminate.path=items.txt",
        "For one item of each line",
        "transform.decontaminate.document_per",
    ),
    Case(
        "transform=[decontaminate] transform.decontaminate.path=items.json",
        "For one item of each element",
        "transform.decontaminate.join",
    ),
    # Conversations
    Case("source.path=chat.jsonl tokenizer.chat_template=plain.jinja", "for conversations, set", "source.chat"),
    Case(f"{CHAT} source.path=a.jsonl", "or set source.chat=false", "source.chat"),
    Case(f"{CHAT} source.path=nested.jsonl", "its messages are not at the top", "source.text_key"),
    Case(f"{CHAT} source.path=flagged.jsonl", "To train on every message", "source.train_on"),
    Case(f"{CHAT} tokenizer.chat_template=open.jinja", "set source.close_last_reply=true", "source.close_last_reply"),
    Case("source=tokens source.path=shifted.jsonl", "as if it were shifted", "source.train_on"),
    Case("source=tokens source.path=short_mask.jsonl", "does not have a number for each id", "source.train_on"),
    Case(f"{CHAT} seq_len=512", "To keep them whole, set packer=best_fit", "packer"),
    Case(f"{CHAT} sink=megatron", "takes no loss mask", "source.train_on"),
    Case(f"{CHAT} source.path=questions.jsonl", "that the conversations have replies", "source.train_on"),
    Case(f"{CHAT} tokenizer.chat_template=marked.jinja", "If they are meant as tokens", "tokenizer.extra_tokens"),
    # Nothing is written, or too little
    Case("seq_len=100k", "Lower seq_len, or set packer=pad", "packer"),
    Case(f"{MIX} max_tokens=9000", "set max_tokens=", "max_tokens"),
    # An output that is there already
    Case("seed=1", "or start again with overwrite=true", "overwrite", built=""),
    Case("max_tokens=900", "Add to it with grow=true", "grow", built="max_tokens=500"),
    Case("source.path=d", "Add them with grow=true", "grow", "source.path=d", lambda: write("d/b.jsonl", ["new"])),
    Case("source.path=e", "which adds no file twice", "grow", "source.path=d", lambda: Path("d").rename("e")),
    Case(
        "source.path=d",
        "Record their new paths",
        "grow",
        "source.path=d",
        lambda: Path("d/a.jsonl").rename("d/z.jsonl"),
    ),
    Case(
        "source.path=d grow=true",
        "it is now in the output twice",
        "overwrite",
        "source.path=d",
        lambda: (write("d/a.jsonl.gz", gzip.compress(jsonl(TEXTS))), Path("d/a.jsonl").unlink()),
    ),
    Case(
        "source.path=d sink=nanogpt",
        "build the rest elsewhere",
        "after output_dir=rest",
        "source.path=d sink=nanogpt",
        lambda: write("d/b.jsonl", ["new"]),
    ),
    Case("", "Copy it again, or build it again", "overwrite", "", delete("out/.tokprep", "out/train_000000.npy")),
    Case("", "Start again with overwrite=true", "overwrite", "", lambda: write("out/.tokprep/plan.json", b"{")),
    Case(
        "",
        "is damaged. Start again",
        "overwrite",
        "",
        lambda: (write("out/.tokprep/0/journal", b""), Path("out/train_000000.npy").unlink()),
    ),
    Case("after=out max_tokens=900", "Choose another output_dir, or grow=true", "grow -after", built="max_tokens=500"),
]

TYPED_ELSEWHERE = {
    "tests/reading/test_mix.py": ["reading/mix.py", "A TokenMix is shuffled already"],
    "tests/sources/test_advice.py": ["sources/readers/", "sources/fields.py"],
    "tests/building/test_refusals.py": ["allow repeats with max_epochs"],
    "tests/building/test_compare.py": ["Remove the surplus with grow=true"],
    "tests/building/test_growing.py": ["lower max_tokens and set grow=true"],
    "tests/building/test_after.py": ["Build it again with reproduce=", "Add that to after=[...]"],
    "tests/building/test_tasks.py": ["was deleted or cut short"],
    "tests/building/test_folder.py": ["was begun in format 1"],
}
"""Messages whose situation takes more than a command to bring about. An entry is some of its words, or its module."""

NOT_TYPED = {
    "it gives no setting to type": [
        "which decides what is skipped",
        "cannot be met with max_epochs=",
        "would get the same output name",
        "keeps files apart",
        "each part would erase the others",
        "names files. Use only letters",
        "source goes with split='val'",
    ],
    "the value is an example, or has to be filled in": [
        "cli/help.py",
        "raise val_fraction and add overwrite=true",
        "There is no text to search for",
        "Write KEY=VALUE",
        "must be a list of KEY=VALUE",
        "is not set. Add X=...",
        "use tokenizer.name=NAME",
        "_target_=MODULE.FUNCTION",
        "a folder from save_pretrained",
        "names no outputs",
        "download the file elsewhere",
        "needs a language to keep",
        "is not a list of fields",
        "which is no transform",
        "export X=FOLDER",
        "'source.chat_fields={prompt:",
        "'transform.X.sources=[X]'",
        "source.path=FOLDER",
    ],
    "it leads to a closer look, and not to a build": [
        "with action=verify",
        "To see what is wrong with them",
        "set PYTHONFAULTHANDLER=1",
    ],
    "it names a data set or a tokenizer on the Hub": [
        "sources/hub.py",
        "or a corpus: source=oscar",
        "source.sources is not set",
        "use tokenizer=bytes, which needs no download",
    ],
    "it is about the next build, or about a call from Python": [
        "build it with sink=documents",
        "or from an output with packer=concat",
        "reading/dataset.py",
        "reading/token_files.py",
        ": # ",
    ],
    "it takes a tokenizer, a stage or an older output that no command here can make": [
        "tokenization/engines.py",
        "tokenization/native.py",
        "has only a tiktoken file",
        "runs its own Python code",
        "To read its file with the library",
        "This Python tokenizer cannot match",
        "and the reference engine disagree",
        "The replies cannot be told from the rest",
        "cannot notice every change",
        "made with code that is not tokprep's",
        "the packer left out",
        "holds other splits too",
        "was begun by a release",
        "was begun by an earlier release",
        "this output was begun without one",
        "their fields combine into over",
        "for ids, set source=tokens",
    ],
    "only a job of hundreds of gigabytes gives it": ["shuffle=global will open and read"],
    "only the command line, or a bucket, gives it": [
        "describes an output. To build that again",
        "would share the folder",
        "so they cannot write to a bucket",
    ],
}
"""The other messages that name a setting, by the reason for which their advice is not typed here."""


@pytest.fixture
def type_command(caplog, request):
    """A function that runs a command in this process, and returns whether it succeeded and all that it said."""

    def run(command):
        settings = {}
        for argument in shlex.split(
            f"source.path=a.jsonl tokenizer=bytes output_dir=out resources.workers=1 {command}"
        ):
            key, _, value = argument.partition("=")
            settings.pop(key.lstrip("-"), None)
            if not key.startswith("-"):
                settings[key] = tokenizer_named(value, request) if key == "tokenizer.name" else value
        caplog.clear()
        try:
            job = Job.from_overrides([f"{key}={value}" for key, value in settings.items()])
            summarize(job, job.run(), 1)  # This logs the manifest's warnings.
        except TokprepError as error:
            return False, str(error)
        return True, caplog.text

    for name, content in FILES.items():
        write(name, content)
    Path("data").symlink_to("d")  # It is the folder in an example.
    return run


def tokenizer_named(name, request):
    """Make the tokenizer that a name in capitals stands for."""
    if name == "WIDE":
        return request.getfixturevalue("wide")
    if name in ("NO_BOS", "NO_EOS") and not Path(name).exists():
        from tokenizers import Tokenizer, models, pre_tokenizers
        from transformers import PreTrainedTokenizerFast

        vocabulary = {char: number for number, char in enumerate(pre_tokenizers.ByteLevel.alphabet())}
        backend = Tokenizer(models.BPE(vocabulary, []))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel()
        backend.add_special_tokens(["<|endoftext|>"])
        eos = {"eos_token": "<|endoftext|>"} if name == "NO_BOS" else {}
        PreTrainedTokenizerFast(tokenizer_object=backend, **eos).save_pretrained(name)
    return name


def advised_setting(message, key):
    """Return the last setting of a key in a message, as it was printed. A key with a value or a dash is not sought."""
    if "=" in key or key.startswith("-"):
        return key
    settings = re.findall(rf"'{key}=[^']*'|(?<![\w.']){key}=[^\s,;)]*[^\s,;).]", message)
    assert settings, f"{key} is not in: {message}"
    return settings[-1]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.says)
@pytest.mark.thinned
def test_the_advice_works_as_typed(case, type_command):
    for alternative in case.follow.split(" | "):
        shutil.rmtree("out", ignore_errors=True)
        if case.built is not None:
            assert type_command(case.built)[0]
        case.then()
        was_only_a_warning, message = type_command(case.command)
        assert case.says in message
        if was_only_a_warning and "overwrite" not in alternative:
            shutil.rmtree("out")  # Other settings make another output, as they would get another default folder.
        advice = " ".join(advised_setting(message, key) for key in alternative.split())
        has_succeeded, message = type_command(f"{case.command} {advice}")
        assert has_succeeded and case.says not in message, f"{advice}: {message}"


def messages_with_advice():
    """Yield the file and the text of each string in the source that tells the user to set a key to a value."""
    advice = re.compile(r"(?i)\b(set|with|use|as in|like|add|or)\b[^.]{0,40}?(?<![(\w])'?[a-z_.]+=[^ ]")
    for path in sorted((ROOT / "tokprep").rglob("*.py")):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        docstrings = {id(node.value) for node in nodes if isinstance(node, ast.Expr)}
        pieces = {id(piece) for node in nodes if isinstance(node, ast.JoinedStr) for piece in node.values}
        skipped = docstrings | pieces
        for node in nodes:
            if isinstance(node, ast.JoinedStr):
                text = "".join(piece.value if isinstance(piece, ast.Constant) else "X" for piece in node.values)
            elif isinstance(node, ast.Constant) and id(node) not in skipped:
                text = str(node.value)
            else:
                continue
            if advice.search(text):
                yield str(path.relative_to(ROOT)), text


def test_no_advice_is_left_out():
    known = [case.says for case in CASES] + [*chain(*TYPED_ELSEWHERE.values(), *NOT_TYPED.values())]
    messages = [f"{path}: {text}" for path, text in messages_with_advice()]
    assert len(messages) > len(CASES)
    assert [message for message in messages if not any(words in message for words in known)] == []
