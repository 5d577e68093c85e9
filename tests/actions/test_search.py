"""Search finds what a plain search of the source texts finds, however the output has cut them."""

import json
import random
import re
from pathlib import Path

import pytest

import tokprep
from tests.pipeline.test_user_packers import NextFit
from tests.support import FULL, GPT2, ROOT, build, cli, inspect, make_texts, manifest_of, slow, write
from tokprep import TokprepError
from tokprep.packers import BestFit, Pad
from tokprep.sinks import Jsonl, Llmc, Megatron, Npy, Parquet, Text, Torch
from tokprep.sizes import Sizes
from tokprep.sources import Files, Ingredient, Mix
from tokprep.storage.local_store import LocalStore
from tokprep.tokenization import Tokenizer

TEXTS = [*make_texts(30, words=(1, 50)), "a" * 300, "end of <|endoftext|> or </s>"]
RECORDS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
LAYOUTS = {
    "documents": {"sink": Npy(shard_tokens=757), "val_fraction": 0.3},
    "tiny_shards": {"sink": Npy(shard_tokens=9), "max_docs": 1},
    "best_fit": {"sink": Npy(shard_tokens=800), "packer": BestFit(), "seq_len": 16, "shuffle_window": 7},
    "user_packer": {"sink": Torch(shard_tokens=900), "packer": NextFit(), "seq_len": 9, "shuffle": "global"},
    "pad": {"sink": Parquet(shard_tokens=999), "packer": Pad(), "seq_len": 3},
    "jsonl": {"sink": Jsonl(), "packer": BestFit(), "seq_len": 32},
    "eos_first": {"sink": Llmc(shard_tokens=999)},
    "megatron": {"sink": Megatron(), "shuffle": "window"},
    "text": {"sink": Text(shard_tokens=999)},
}
CASES = [
    (layout, tokenizer)
    for number, layout in enumerate(LAYOUTS)
    for tokenizer in (("bytes", "llama") if FULL else ("bytes" if number % 2 else "llama",))
]


def search(folder, text, **options):
    """Search in tiny ranges and blocks, so that these cut many documents too."""
    store = LocalStore(Path(folder).absolute(), Sizes(search_task_tokens=410, search_block_tokens=53))
    return tokprep.search(store, text, **options)


def plainly(texts, needle):
    return [
        (number, found.start())
        for number, text in enumerate(texts)
        for found in re.finditer(f"(?={re.escape(needle)})", text)
    ]


def needles(texts, seed, count):
    """Parts of a text, and stretches that run from one text into the next."""
    draw, joined = random.Random(seed), "".join(texts)
    starts = [draw.randrange(len(joined)) for _ in range(count)]
    return [joined[start : start + draw.choice([1, 3, 9, 40, 120])] for start in starts]


def check(folder, texts, needle):
    found, expected = search(folder, needle, hits=12, workers=1), plainly(texts, needle)
    assert (found.count, len(found.hits), found.warnings) == (len(expected), min(len(expected), 12), []), needle
    for hit in found.hits:
        assert hit.kept == {"id": hit.record - 1} and hit.input.endswith("a.jsonl")
        assert hit.before + needle + hit.after in texts[hit.record - 1]
    if found.count <= 12:
        assert sorted(hit.record - 1 for hit in found.hits) == [number for number, _ in expected]
    return found


@pytest.mark.parametrize(("layout", "tokenizer"), CASES)
@pytest.mark.thinned
def test_it_agrees_with_a_plain_search(layout, tokenizer, llama_like):
    name, has_bos = (llama_like, layout != "eos_first") if tokenizer == "llama" else ("bytes", False)
    settings = {"tokenizer": Tokenizer(name=name, add_bos=has_bos, add_eos=layout != "user_packer"), **LAYOUTS[layout]}
    folder = build(Files(path=write("a.jsonl", RECORDS), keep=["id"]), **settings)
    texts = TEXTS[: settings.get("max_docs")]
    for needle in [*needles(texts, layout + tokenizer, 30 if FULL else 4), " 0-", "s>", "a" * 70, max(texts, key=len)]:
        for hit in check(folder, texts, needle).hits[-1:]:
            (row,) = inspect(folder, hit.split, hit.row, None)["rows"]
            assert hit.origin in [segment["origin"] for segment in row["segments"]]


@slow
def test_tokens_of_several_characters_and_of_parts_of_one():
    tokenizer = Tokenizer(name=GPT2, special_text="token")
    source = Files(path=write("a.jsonl", RECORDS), keep=["id"])
    folder = build(source, tokenizer=tokenizer, packer=BestFit(), seq_len=8)
    for needle in ["iver sto", "水 na", "<|endoftext|>", TEXTS[3]]:
        assert check(folder, TEXTS, needle).count


def test_hits_come_in_order_and_name_the_token_in_which_they_begin():
    folder = build(write("a.jsonl", ["xxab", "abab", "bxab"]), seq_len=3, shard_tokens=3)
    found = search(folder, "ab", hits=3)
    assert (found.count, found.row_noun) == (4, "row")
    assert [(hit.row, hit.token, hit.record) for hit in found.hits] == [(0, 2, 1), (1, 5, 2), (2, 7, 2)]
    assert [hit.row for hit in search(folder, "ab", seq_len=5).hits] == [0, 1, 1, 2]
    assert search(folder, "ab", hits=0).count == 4


def test_each_epoch_of_a_scattered_document_counts():
    entry = Ingredient(source=Files(path=write("a.jsonl", ["0123456789", "abcdefghijk"])), max_epochs=30)
    folder = build(Mix(sources={"a": entry}), packer=BestFit(), seq_len=8, shuffle_window=5)
    assert [search(folder, needle).count for needle in ("6789", "ghij", "67ij")] == [30, 30, 0]


def test_the_documents_of_one_record_are_never_joined():
    source = Files(path=write("a.jsonl", [{"text": ["01234567a", "ABCDEFGHijkl", "m" * 16 + "n"]}]), join=None)
    folder = build(source, packer=BestFit(), seq_len=8)
    assert [search(folder, needle).count for needle in ("Ha", "7i", "mn")] == [0, 0, 1]
    assert "may also cross 1 cut" in search(folder, "Hi").warnings[0]


@slow
def test_a_tokenizer_that_changes_the_text():
    from tokenizers import Tokenizer as Backend
    from tokenizers import decoders, models, normalizers, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = ["[UNK]", "[SEP]", "a", "the", "river", "##s", "cafe", "-"]
    backend = Backend(models.WordPiece({word: number for number, word in enumerate(words)}))
    backend.normalizer, backend.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="[SEP]").save_pretrained("uncased")
    folder = build(write("a.jsonl", ["a river", "The Rivers-Café", "cafe"]), tokenizer=Tokenizer(name="uncased"))
    found = search(folder, "Rivers-Café")
    assert [(hit.record, hit.before) for hit in found.hits] == [(2, "the ")]
    assert "stores that text as 'rivers - cafe'" in found.warnings[0]
    with pytest.raises(TokprepError, match="keeps nothing"):
        search(folder, "\n")


def test_rows_of_text_say_what_they_cannot_know():
    folder = build(write("a.jsonl", ["abcdefghij", "klmn"]), sink=Text(container="jsonl"), seq_len=4)
    assert [(hit.row, hit.record) for hit in search(folder, "cdef").hits] == [(0, 1)]
    found = search(folder, "kl")
    assert [(hit.row, hit.origin) for hit in found.hits] == [(2, None)] and "sink=text" in found.warnings[0]


def test_format_1():
    folder = ROOT / "tests/fixtures/format_1"
    (row,) = inspect(folder, "train", 1, None)["rows"]
    segment = max(row["segments"], key=lambda segment: segment["tokens"])
    hits = search(folder, segment["text"].removesuffix("<|endoftext|>").strip("\ufffd")).hits
    assert (1, segment["origin"], {}) in [(hit.row, hit.origin, hit.kept) for hit in hits]


@pytest.mark.parametrize(
    ("text", "cause"), [("", "no text"), (None, "no text"), ("x" * 5000, "at most"), ("\udc80", "UTF-8")]
)
def test_a_text_that_cannot_be_searched_for(text, cause):
    with pytest.raises(TokprepError, match=cause):
        tokprep.search("out", text)


def test_a_damaged_shard():
    path = (folder := build(write("a.jsonl", ["abc"]))) / manifest_of(folder)["shards"][0]["file"]
    path.write_bytes(path.read_bytes()[:-4] + b"\xff" * 4)
    with pytest.raises(TokprepError, match="action=verify"):
        search(folder, "a")


@slow
def test_the_command_takes_its_text_as_typed_and_shows_it_safely():
    text = r"${x}, \${y} it's [1] https://u:p@h/?k=v \n"
    write("a.jsonl", [{"id": "\x1b[2J", "meta": {"url": "u"}, "text": f"\x1b]0;{text}!"}] * 2)
    cli("source.path=a.jsonl", "source.keep=[id,meta.url]", "tokenizer=bytes", "output_dir=out")
    shown = cli("action=search", "output_dir=out", f"text={text}", "hits=1").stdout
    assert "\x1b" not in shown
    for part in ("2 hits", "a.jsonl, record 1", r"id: \x1b[2J", "meta.url: u", f"«{text}»!", "and 1 more"):
        assert part in shown
    assert json.loads(cli("action=search", "output_dir=out", "text=1", "json=true").stdout)["count"] == 2
