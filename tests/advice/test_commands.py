"""Advice that a command provokes, and that the same command with other settings follows."""

import gzip
import shutil
from pathlib import Path

import pytest

from tests.advice.inputs import CHAT, MANY, MIX, TEXTS
from tests.advice.terminal import Case, for_each
from tests.support import jsonl, slow, write

PACKED_TABLE = "sink=parquet packer=best_fit seq_len=512"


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
    Case("data/", "is no setting. Write KEY=VALUE", "source.path -data/"),
    Case("source=files -source.path", "is not set. Add", "source.path", fill=("...", "a.jsonl")),
    Case("label=${source.path} -source.path", "that has no value. Add", "source.path", fill=("...", "a.jsonl")),
    Case("tokenizer=mine", "For any other, use", "tokenizer.name -tokenizer", fill=("NAME", "bytes")),
    Case(
        "transform=[shout]",
        "For your own, add",
        "transform.shout._target_",
        fill=("MODULE.FUNCTION", "tests.advice.stages.shout"),
    ),
    Case("+transform.length=5", "which is no transform", "transform@0 -+transform.length"),
    Case("per_file=true shuffle=global", "keeps files apart", "-per_file | -shuffle"),
    # Sinks
    Case("sink=megatron packer=pad seq_len=64", "Set packer=concat, or choose a sink", "packer"),
    Case("sink=mds", "has a sample for each row", "seq_len"),
    Case("sink=llmc tokenizer.add_eos=false", "needs a separator before each document", "tokenizer.add_eos"),
    Case("sink=olmo tokenizer.add_eos=false", "finds documents by searching for the EOS", "tokenizer.add_eos"),
    Case("sink=llmc sink.shard_tokens=3B", "reads no shard of over", "sink.shard_tokens per_file"),
    Case("sink=mds seq_len=64 sink.shard_tokens=3B", "holds at most 3 GiB", "sink.shard_tokens per_file"),
    Case("sink=nanogpt per_file=true", "Set per_file=false", "per_file"),
    Case("sink=nanogpt +sink.shard_tokens=1k", "For shards, set sink=llmc", "sink -+sink.shard_tokens"),
    Case(f"{MANY} sink=llmc", "as they need validation shards", "val_tokens"),
    Case(f"{MANY} sink=nanogpt", "as nanoGPT also needs val.bin", "val_fraction"),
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
    Case("source.path=linked.jsonl source.keep=[null]", "is not a list of fields", "source.keep"),
    Case("source.path=ids.jsonl", "for ids, set source=tokens", "source"),
    Case("source=tokens source.path=wide.bin source.dtype=uint16", "is near zero", "source.dtype"),
    Case("source=tokens source.path=narrow.bin source.dtype=uint32", "are far too large", "source.dtype"),
    # Files that can be misread. tests/sources/test_advice.py also checks the documents that they give.
    Case("source.path=stray_byte.jsonl", "for a stray byte", "source.on_error@0 | source.encoding"),
    Case("source.path=surrogate.jsonl", "to put U+FFFD there", "source.on_error@0"),
    Case("source.path=a.csv", "If the table has no header", "source.header source.text_key=2"),
    Case("source.path=spanning.tsv", "A quoted cell runs over lines", "source.quoted"),
    Case("source.path=quotes.csv", "; if quotes are text", "source.quoted"),
    Case("source.path=escapes.csv", "if a backslash escapes quotes", "source.escape"),
    Case("source.path=columns.json", "For one of each item", "source.join"),
    Case("source.path=wrapped.json", "the text's field is not at the top", "source.records | source.text_key=version"),
    Case("source.path=records.txt", "For its records", "source.format"),
    Case("source.path=utf16.data", "if it is UTF-16 text", "source.format source.encoding"),
    Case("source.path=a.warc", "this is a WET file", "source.format"),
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
    Case(
        f"{CHAT} source.path=answers.jsonl source.chat_fields=question", "says where a record has", "source.chat_fields"
    ),
    Case(
        f"{CHAT} source.path=instructions.jsonl source.text_key=[instruction,context,response]",
        "To name more fields",
        "source.chat_fields -source.text_key",
    ),
    Case(
        "source.path=chat.jsonl source.text_key=messages tokenizer.chat_template=plain.jinja",
        "A conversation is read as plain text",
        "source.chat",
    ),
    # Nothing is written, or too little
    Case("seq_len=100k", "Lower seq_len, or set packer=pad", "packer"),
    Case(f"{MIX} max_tokens=9000", "set max_tokens=", "max_tokens"),
    Case("packer._target_=tests.advice.stages.Forgetful seq_len=8", "the packer left out", "packer -packer._target_"),
    # An output that is there already
    Case("seed=1", "choose another output_dir, or start again", "overwrite | output_dir=other", built=""),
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
    Case(
        "source.path=[stray_byte.jsonl,a.jsonl] source.on_error=replace max_tokens=900 grow=true",
        "which decides what is skipped",
        "overwrite",
        built="source.path=[stray_byte.jsonl,a.jsonl] source.on_error=skip max_tokens=500",
    ),
    # An output of an earlier format
    Case(CHAT, "was begun by an earlier release", "overwrite", CHAT, delete("out/train_000000.npy"), format_version=2),
    Case(PACKED_TABLE, "has no seq_lengths for TRL", "overwrite", built=PACKED_TABLE, format_version=1),
]


@slow
@for_each(CASES)
@pytest.mark.thinned
def test_the_advice_works_as_typed(case, terminal):
    terminal.follow(case)
