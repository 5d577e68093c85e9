"""Kept fields stay with their documents, whatever a job does to those."""

import csv
import datetime
import gzip
import json
from itertools import count
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.interrupting import count_encoding, crashes, run_as_tasks
from tests.pipeline.test_user_packers import NextFit
from tests.support import (
    FULL,
    ROOT,
    build,
    contents,
    inspect,
    job,
    jsonl,
    make_texts,
    manifest_of,
    origins_in,
    plan,
    slow,
    verify,
    write,
)
from tokprep import TokenDataset, TokprepError
from tokprep.actions.html import write_page
from tokprep.cli.views import inspect_text
from tokprep.packers import BestFit, Pad
from tokprep.pipeline import prefetch
from tokprep.pipeline.workers.kept import kept_lines
from tokprep.runtime.block_store import BlockStore
from tokprep.sinks import Olmo
from tokprep.sources import Files, Ingredient, Mix, Tokens
from tokprep.tables import Status
from tokprep.transforms.id_transforms import HoldOut

RECORDS = [
    {"id": f"doc{number}", "meta": {"url": f"https://é.example/{number}" * (number % 5)}, "text": text}
    for number, text in enumerate(make_texts(60), 1)
]
KEEP = ["id", "meta.url"]
SHAPES = {
    "plain": {},
    "rows": {"seq_len": 64, "shuffle": "window", "shuffle_window": 20, "val_fraction": 0.2},
    "best_fit": {"seq_len": 64, "shuffle": "global", "packer": BestFit()},
    "user_packer": {"seq_len": 64, "shuffle": "global", "packer": NextFit(), "shuffle_window": 30},
}


@pytest.fixture(autouse=True)
def _small_pieces(shrink):
    shrink(chunk_bytes=3000, slice_bytes=1500)


def source(**settings):
    return Files(path="a.jsonl" if Path("a.jsonl").exists() else write("a.jsonl", RECORDS).name, keep=KEEP, **settings)


def kept_in(folder, split="train"):
    """As the docs describe the files."""
    for shard in (shard for shard in manifest_of(folder)["shards"] if shard["split"] == split):
        lines = Path(folder, shard["index"]).with_suffix(".kept").read_bytes().splitlines(keepends=True)
        ends = np.fromfile(Path(folder, shard["index"]).with_suffix(".kept_ends"), "<u8")
        assert ends.tolist() == np.cumsum([*map(len, lines)]).tolist() and len(lines) == shard["segments"]
        yield from map(json.loads, lines)


def of_record(number):
    return {"id": RECORDS[number - 1]["id"], "meta.url": RECORDS[number - 1]["meta"]["url"]}


def assert_right(folder):
    for split in manifest_of(folder)["splits"]:
        expected = [of_record(record) if path else {} for _, path, record, _ in origins_in(folder, split)]
        assert list(kept_in(folder, split)) == expected


@pytest.mark.thinned
@pytest.mark.parametrize("shape", SHAPES)
def test_each_segment_has_the_fields_of_its_record(shape):
    assert_right(build(source(), shard_tokens=4000, **SHAPES[shape]))


@slow
@pytest.mark.parametrize("shape", SHAPES if FULL else ["user_packer"])
@pytest.mark.thinned
def test_the_same_bytes_from_the_cache_from_tasks_and_after_repair(shape, monkeypatch):
    settings, encoded = {"shard_tokens": 3000, "cache_dir": "cache", **SHAPES[shape]}, count_encoding(monkeypatch)
    expected = contents(folder := build(source(), **settings))
    assert encoded() and contents(build(source(), "cached", workers=1, **settings)) == expected and not encoded()
    assert contents(run_as_tasks(job(source(), "tasks", **settings), 2)) == expected
    for lost in ("index/train_000001.kept", "index/train_000002.kept_ends"):
        (folder / lost).unlink()
    assert contents(build(source(), **settings)) == expected and verify(folder, 1)["sound"]
    without = contents(build(Files(path="a.jsonl"), "without", **settings))
    assert all(expected[name] == without[name] for name in without if name.endswith((".npy", ".segments")))
    assert not any("kept" in name for name in without)


@slow
@pytest.mark.parametrize("shape", SHAPES if FULL else ["rows"])
@pytest.mark.thinned
def test_the_same_bytes_after_kills(shape):
    settings = {"shard_tokens": 4000, **SHAPES[shape]}
    expected = contents(build(source(), "whole", **settings))
    for step in count(9, 3 if FULL else 19):
        if not crashes((one := job(source(), f"out{step}", **settings)).run, step, workers_too=True):
            break
        assert contents(one.run().folder) == expected
    assert step > 30


def test_the_jobs_own_process_reads_none_of_them(monkeypatch):
    seen, store_read = [], BlockStore.read
    monkeypatch.setattr(BlockStore, "read", lambda *all_: seen.append((found := store_read(*all_)).tobytes()) or found)
    assert_right(build(source(), **SHAPES["best_fit"]))
    assert seen and not any(b"example" in content for content in seen)


def test_a_removed_document_still_has_its_fields_in_the_store(monkeypatch):
    def remove_odd(self, batch, origin):
        batch.table["status"][batch.table["record"] % 2 == 1] = Status.FILTERED
        return batch

    def watched(self):
        chunk = next_chunk(self)
        if chunk and len(table := chunk[0]):
            removed.extend(map(json.loads, kept_lines(self._machine.store, table[table["status"] != Status.KEPT])))
        return chunk

    removed, next_chunk = [], prefetch.ChunkPrefetcher.next
    monkeypatch.setattr(HoldOut, "on_ids", remove_odd)
    monkeypatch.setattr(prefetch.ChunkPrefetcher, "next", watched)
    assert_right(build(source(), shuffle="global"))
    assert removed == [of_record(number) for number in range(1, 61, 2)]


def table(rows, **more):
    pq.write_table(pa.Table.from_pylist(rows), sink := pa.BufferOutputStream(), **more)
    return sink.getvalue().to_pybytes()


ROWS = [
    {"id": 1, "text": "a", "m": {"text": "x", "u": "p"}},
    {"id": 2, "text": None, "m": None},
    {"id": 3, "text": "b", "m": None},
]
NESTED = [row | {"text": row["text"] and [{"text": row["text"]}]} for row in ROWS]
KEPT = [{"id": 1, "m.u": "p"}, {"id": 3, "m.u": None}]
WET = b"WARC/1.0\r\nWARC-Type: conversion\r\nWARC-Record-ID: <urn:1>\r\nContent-Length: 1\r\n\r\na\r\n\r\n"
FORMATS = {
    "quick.jsonl": (jsonl(ROWS[::2]), KEPT),
    "slow.jsonl": (jsonl(ROWS), KEPT),
    "lenient.jsonl": (
        b'{"id": 9007199254740993, "m": {"u": "\\ud800"}, "x": NaN, "text": "a"}',
        [{"id": 2**53 + 1, "m.u": r"\ud800"}],
    ),
    "array.json": (json.dumps(ROWS[::2], indent=1).encode(), KEPT),
    "flat.parquet": (table(ROWS[::2]), KEPT),
    "nested.parquet": (table(NESTED), KEPT),
    "bytes.parquet": (
        table([{"id": b"\xff", "text": b"a", "m": [{"u": datetime.date(2024, 1, 2)}]}]),
        [{"id": r"\xff", "m.u": ["2024-01-02"]}],
    ),
    "other.parquet": (table([{"text": "a"}]), [{}]),
    "a.csv": (b"id,m.u,text\n1,p,a\n", [{"id": "1", "m.u": "p"}]),
    "a.wet": (WET, [{"id": "<urn:1>"}]),
    "a.txt": (b"a", [{}]),
}


@pytest.mark.thinned
@pytest.mark.parametrize("name", FORMATS)
def test_each_format_and_a_warning_for_a_field_that_is_not_there(name):
    content, expected = FORMATS[name]
    folder = build(Files(path=write(name, content), keep=["id", "m.u"]), workers=1)
    assert list(kept_in(folder)) == expected
    warned = [field for field in ("id", "m.u") if f"no field {field} to keep" in str(manifest_of(folder)["warnings"])]
    assert warned == [field for field in ("id", "m.u") if field not in expected[0]]


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_each_document_of_a_record_has_them(name):
    rows = [{"id": 1, "text": ["a", "b"]}, {"id": 2, "text": ["left out"]}, {"id": 3, "text": ["c"]}]
    path = write(name, rows if name == "a.jsonl" else table(rows))
    assert list(kept_in(build(Files(path=path, keep="id", join=None, where="id!=2")))) == [{"id": n} for n in (1, 1, 3)]


def test_a_field_that_is_too_long_is_left_out_with_a_warning():
    records = [{"id": 1, "url": "u" * 16_382, "text": "a"}, {"id": 2, "url": "u" * 16_383, "text": "b"}]
    folder = build(Files(path=write("a.jsonl", records), keep=["id", "url"]))
    assert list(kept_in(folder)) == [{"id": 1, "url": "u" * 16_382}, {"id": 2}]
    (warning,) = manifest_of(folder)["warnings"]
    assert "field url has over 16 KiB" in warning and "line 2" in warning


@pytest.mark.parametrize("settings", [{"keep": "day"}, {"where": "day > '2020'"}])
def test_a_date_that_python_cannot_hold(settings):
    pq.write_table(pa.table({"text": ["a"], "day": pa.array([2**55], pa.timestamp("ms"))}), "a.parquet")
    with pytest.raises(TokprepError, match="day has a date outside the years"):
        build(Files(path="a.parquet", **settings), workers=1)


def test_a_setting_that_names_no_fields():
    with pytest.raises(TokprepError, match="not a list of fields"):
        Files(path="a.jsonl", keep=[{"a": 1}])


def test_a_mix_in_which_one_source_keeps_nothing():
    entries = {"a": Ingredient(source=source()), "b": Ingredient(source=Files(path=write("b.jsonl", RECORDS)))}
    folder = build(Mix(sources=entries), shuffle="global")
    expected = [of_record(record) if path.endswith("a.jsonl") else {} for _, path, record, _ in origins_in(folder)]
    assert list(kept_in(folder)) == expected and {} in expected


@pytest.mark.thinned
@pytest.mark.parametrize("settings", [{}, {"shuffle": "global", "parts": 2}])
def test_source_tokens_carries_them_on(settings):
    first = build(source(), "first", shard_tokens=3000)
    folder = build(Tokens(path=first, keep=["id", "absent"]), **settings)
    texts = {record["id"]: [*record["text"].encode(), 256] for record in RECORDS}
    kept = list(kept_in(folder))
    assert [texts[fields["id"]] for fields in kept] == [ids for ids, *_ in origins_in(folder)]
    assert len(kept) == len(RECORDS) and {len(fields) for fields in kept} == {1}
    assert manifest_of(folder)["warnings"] == [f"{first} has kept no field absent. Check source.keep."]


def test_source_tokens_says_how_not_to_lose_them():
    (warning,) = manifest_of(build(Tokens(path=build(source(), "first"))))["warnings"]
    assert warning.endswith("set 'source.keep=[id,meta.url]'.")


def test_a_damaged_line():
    path = (folder := build(source())) / "index/train_000000.kept"
    path.write_bytes(b"[" + path.read_bytes()[1:])
    with pytest.raises(TokprepError, match="action=verify"):
        TokenDataset(folder, 8).origins(0)
    assert [problem["file"] for problem in verify(folder, 1)["problems"]] == ["index/train_000000.kept"]


def test_the_plan_reckons_with_them():
    folder = (one := job(source())).run().folder
    more = plan(one)["disk_bytes"] - plan(job("a.jsonl", "without"))["disk_bytes"]
    assert more == pytest.approx(sum(path.stat().st_size for path in folder.glob("index/*.kept*")), abs=2)


def test_origins_of_a_row():
    path = write("a.jsonl", [{"id": n, "input": "own", "text": text} for n, text in enumerate(["abcde", "f", "gh"])])
    first, second, third = ({"input": str(path), "record": n + 1, "id": n, "kept.input": "own"} for n in range(3))
    rows = TokenDataset(build(Files(path=path, keep=["id", "input"]), shard_tokens=3), seq_len=5)
    assert [rows.origins(0), rows.origins(-1)] == [[first], [first, second, third]]
    padded = TokenDataset(build(path, "padded", packer=Pad(), seq_len=4))
    assert padded.origins(2) == [{"input": str(path), "record": 2}, {"input": None, "record": None}]
    assert TokenDataset("out/train_000000.npy", 2).origins(0) == [
        {"input": str(Path("out/train_000000.npy").absolute()), "record": None}
    ]
    assert TokenDataset(ROOT / "tests/fixtures/format_1", 4).origins(0)[0]["record"] == 1
    with pytest.raises(IndexError):
        rows.origins(2)


def test_origins_count_lines_from_the_top_while_the_input_is_there():
    path = write("a.jsonl", [{"id": n, "text": "a", "filler": "x" * 100_000} for n in range(1, 200)])
    rows = TokenDataset(build(Files(path=path, keep=["id"]), shuffle="window", seq_len=2))
    assert all(origin["record"] == origin["id"] for row in range(len(rows)) for origin in rows.origins(row))
    path.unlink()
    assert any("after_byte" in rows.origins(row)[0] for row in range(len(rows)))


def test_inspect_shows_them_as_text():
    folder = build(Files(path=write("a.jsonl", [{"id": "<b>\x1b", "n": [1], "text": "a"}]), keep=["id", "n"]))
    found = inspect(folder, "train", 0, None)
    assert found["rows"][0]["segments"][0]["kept"] == {"id": "<b>\x1b", "n": [1]}
    assert "id: <b>\\x1b\n    · n: [1]" in inspect_text(found, whole_rows=True)
    write_page(Path("page.html"), found, [])
    assert r"id: &lt;b&gt;\x1b" in Path("page.html").read_text()


def test_olmo_has_the_id_and_collect_dir_gets_no_index():
    records = [{"url": "u", "id": 'a,"\n', "text": "abcd"}, {"url": "v", "id": 7, "text": "b"}, {"text": "c"}]
    one = Files(path=write("a.jsonl", records), keep=["url", "id"])
    with gzip.open(
        build(one, sink=Olmo(), packer=Pad(), seq_len=3, collect_dir="all") / "train_000000.csv.gz", "rt"
    ) as file:
        assert [row[2] for row in csv.reader(file)] == [r'a,"\n', r'a,"\n', "7", "doc-0-0-3"]
    assert sorted(path.name for path in Path("all").iterdir()) == ["out_train_000000.csv.gz", "out_train_000000.npy"]
