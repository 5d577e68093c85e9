"""Damage stops the job with file, line and cause; or, by option, loses only itself."""

import gzip
import json
import re
import tracemalloc

import pytest

from tests.sources.test_formats import parquet, zstd
from tests.standin_hub import parquet_of
from tests.support import build, contents, jsonl, make_texts, manifest_of, slow, texts_in, write
from tokprep import TokprepError
from tokprep.sources import Files, Unit

DEEP = b"[" * 100_000 + b"]" * 100_000
BAD_LINES = {
    b'{"text": "cut': "broken JSON",
    b'{"text": "\xff"}': "invalid UTF-8.*source.encoding",
    b'{"text": "\\ud800"}': "lone surrogate",
    b'{"body": "x", "id": 1}': r"no field named text or content \(found: body, id\).*source.text_key",
    b'{"text": 42}': "found 42",
    b"[1, 2]": "JSON object",
    b'{"text": "x", "a": ' + DEEP + b"}": "nested too deeply",
    b'{"text": "' + b"x" * 400_000 + b'"}': "source.max_document_bytes",
}


@pytest.mark.thinned
@pytest.mark.parametrize("line", BAD_LINES, ids=BAD_LINES.values())
def test_a_bad_line(line):
    path = write("a.jsonl", jsonl(["a"]) + b"\n" + line + b"\n" + jsonl(["b"]))
    with pytest.raises(TokprepError, match=rf"a\.jsonl, line 3: .*{BAD_LINES[line]}"):
        build(Files(path=path, max_document_bytes=300_000))
    folder = build(Files(path=path, max_document_bytes=300_000, on_error="skip"))
    assert texts_in(folder) == ["a", "b"]
    assert manifest_of(folder)["skipped"]["damaged"] == 1
    assert re.fullmatch(rf".*a\.jsonl, line 3: .*{BAD_LINES[line]}.*\n", (folder / "skipped.log").read_text())


def nested(depth, shape):
    opening, closing = {"beside": (b'[0,"]",', b"]"), "lists": (b"[", b"]"), "objects": (b'{"text":', b"}")}[shape]
    value = opening * (depth - 1) + b'"x"' + closing * (depth - 1)
    return b'{"text": "x", "a": %s}' % value if shape == "beside" else b'{"text": %s}' % value


@pytest.mark.thinned
@pytest.mark.parametrize("shape", ["beside", "lists", "objects"])
@pytest.mark.parametrize(("name", "frame"), [("a.jsonl", b"%s\n"), ("a.json", b"[%s]")], ids=["lines", "array"])
def test_a_thousand_levels_are_taken_and_no_more(name, frame, shape):
    assert texts_in(build(write(name, frame % nested(1000, shape)))) == ["x"]
    with pytest.raises(TokprepError, match="nested too deeply"):
        build(write(name, frame % nested(1001, shape)), "deeper")


@pytest.mark.parametrize("where", [None, "id=1"])
def test_brackets_in_strings_or_side_by_side_are_not_nesting(where):
    record = {"id": 1, "path": "C:\\", "code": '"[{' * 2000, "spans": [[0, 1]] * 2000, "text": "x"}
    assert texts_in(build(Files(path=write("a.jsonl", [record]), where=where))) == ["x"]


BAD_FILES = {
    "lfs.parquet": (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "Git LFS pointer"),
    "lfs.txt": (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "Git LFS pointer"),
    "page.jsonl.zst": (b"<!DOCTYPE html>\n<html>\n<body>404</body>", "web page"),
    "page.csv": (b"\n<html><body>text</body>", "web page"),
    "columns.csv": (b"id;body\n1;a\n", "found: id, body.*source.text_key"),
    "columns.parquet": (parquet(["a"], "body"), "found: id, body.*source.text_key"),
    "cut.parquet": (parquet(["a"])[:-9], "damaged, cut off"),
    "cut.json": (b'[{"text": "a', "cut off"),
    "latin.txt": ("one\ndeux été".encode("cp1252"), "line 2: .*source.encoding"),
    "nested.json": (DEEP, "nested too deeply"),
}


@pytest.mark.thinned
@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file(name):
    paths = [write(name, BAD_FILES[name][0]), write("good.jsonl", ["good"])]
    with pytest.raises(TokprepError, match=rf"{name}, .*{BAD_FILES[name][1]}"):
        build(paths)
    assert texts_in(build(Files(path=paths, on_error="skip"))) == ["good"]
    assert manifest_of("out")["skipped"]["damaged"] == 1


@pytest.mark.thinned
@pytest.mark.parametrize("compress", [gzip.compress, zstd.compress])
@pytest.mark.parametrize("lost_bytes", [1, 20_000])
def test_a_cut_off_stream_is_never_a_short_read(compress, lost_bytes):
    texts = make_texts(6000)
    path = write("a.jsonl.gz", compress(jsonl(texts))[:-lost_bytes])
    with pytest.raises(TokprepError, match=r"a\.jsonl\.gz, line (\d+): .*cut off") as failure:
        build(path)
    line = int(re.search(r"line (\d+)", str(failure.value))[1])
    assert line > 3000
    assert texts_in(build(Files(path=path, on_error="skip"))) == texts[: line - 1]


def test_a_file_that_is_skipped_whole_gets_a_warning():
    write("data/a.csv", b"id,contenu,titre\n1,one,a\n2,two,b\n")
    write("data/b.csv", b"id,text\n1,three\n")
    folder = build(Files(path="data", on_error="skip"))
    assert texts_in(folder) == ["three"]
    (warning,) = manifest_of(folder)["warnings"]
    assert re.search("a.csv, line 1: .* all the rest of this file", warning)


def test_an_open_quote_loses_only_its_own_row():
    path = write("a.csv", b'id,text\n1,a\n2,"open\n3,b\n4,"c"\n5,too,many\n6,d\n')
    with pytest.raises(TokprepError, match=r"a\.csv, line 3: broken quoting"):
        build(path)
    assert texts_in(build(Files(path=path, on_error="skip"))) == ["a", "b", "c", "d"]


def test_a_damaged_row_group_loses_only_its_own_rows():
    content = parquet(["aaaa", "bbbb", "cccc"], row_group_size=1, compression="none", write_page_checksum=True)
    path = write("a.parquet", content.replace(b"\4\0\0\0bbbb", b"\4\0\0\0bXbb", 1))
    with pytest.raises(TokprepError, match=r"a\.parquet, row 2: .*damaged"):
        build(path)
    assert texts_in(build(Files(path=path, on_error="skip"))) == ["aaaa", "cccc"]


@pytest.mark.parametrize("shuffle", ["none", "window"])
def test_the_line_is_counted_from_the_top_of_a_file_that_is_read_in_pieces(shuffle):
    path = write("a.jsonl", jsonl(make_texts(4000)) + b"broken\n" + jsonl(make_texts(10)))
    with pytest.raises(TokprepError, match=r"a\.jsonl, line 4001: "):
        build(path, shuffle=shuffle)


def test_damage_past_the_budget_changes_nothing():
    folder = build(write("a.jsonl", jsonl(["abc", ""]) + b"broken\n"), max_tokens=4)
    assert texts_in(folder) == ["abc"]
    assert not any(manifest_of(folder)["skipped"].values())


@slow
@pytest.mark.thinned
@pytest.mark.parametrize("remedy", ["mend", "skip"])
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_the_job_goes_on_from_its_shards(remedy, compress, tmp_path):
    texts = make_texts(3000)
    path = write("a.jsonl", compress(jsonl(texts[:2500]) + b"broken\n" + jsonl(texts[2500:])))
    with pytest.raises(TokprepError, match="line 2501"):
        build(path, shard_tokens=50_000)
    shards = {shard: shard.stat().st_ino for shard in tmp_path.glob("out/train_*.npy")}
    assert len(shards) == sum(len(text.encode()) + 1 for text in texts[:2500]) // 50_000
    if remedy == "mend":
        write(path, compress(jsonl(texts)))
    source = Files(path=path, on_error="skip" if remedy == "skip" else "fail")
    assert contents(build(source, shard_tokens=50_000)) == contents(build(source, "fresh", shard_tokens=50_000))
    assert texts_in("out") == texts
    assert shards == {shard: shard.stat().st_ino for shard in shards}


@pytest.mark.parametrize(
    ("name", "start"), [("a.jsonl", b'{"text": "'), ("a.json", b'["'), ("a.csv", b"text\n"), ("a.txt", b"")]
)
def test_a_huge_record_in_a_small_file_is_refused_without_being_held(name, start):
    path = write(name, zstd.compress(start) + zstd.compress(b"x" * 10_000_000) * 1000)
    source = Files(path=path, max_document_bytes="1Mi")
    (file,) = source.listing().inputs
    tracemalloc.start()
    records = next(records for records in source.read(Unit(file, 0, file.size)) if records.skips)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "max_document_bytes" in json.dumps(records.skips)
    assert peak < 20 << 20


@pytest.mark.thinned
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", b'{"text": "caf\xe9"}\n{"text": "sound"}\n'),
        ("a.json", b'[{"text": "caf\\udc00"}, {"text": "sound"}]'),
        ("a.csv", b"text\ncaf\xe9\nsound\n"),
        ("a.txt", b"caf\xe9\nsound\n"),
        ("a.parquet", parquet_of([{"text": b"caf\xe9"}, {"text": b"sound"}])),
    ],
)
def test_replace_puts_the_replacement_character_and_counts(name, content):
    source = Files(path=write(name, content), on_error="replace", document_per="line")
    assert texts_in(build(source)) == ["caf\ufffd", "sound"]
    assert manifest_of("out")["counts"]["replaced"] == 1


def test_replace_shares_neither_a_folder_nor_a_cache_with_skip():
    path = write("a.jsonl", b'{"text": "caf\xe9"}\n{"text": "sound"}\n')
    for first, then, kept in (("skip", "replace", ["sound"]), ("replace", "skip", ["caf\ufffd", "sound"])):
        assert texts_in(build(Files(path=path, on_error=first), first, cache_dir="cache")) == kept
        with pytest.raises(TokprepError, match=rf"begun with source\.on_error={first}"):
            build(Files(path=path, on_error=then), first)
