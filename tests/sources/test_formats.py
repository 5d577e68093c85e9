"""Files as people have them give the clean file's ids."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support import build, jsonl, make_texts, manifest_of, slow, texts_in, write
from tokprep import TokprepError
from tokprep.sources import Files

zstd = __import__("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd", fromlist=["_"])

TEXTS = ["plain", '  spaces, "quotes"; and\ttabs ', "line\nbreak\r\nand \u2028 \u0085", "e\u0301 中 🙂", "=1+1", "NA"]
CLEAN = jsonl(TEXTS)
RECORDS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]


def table(delimiter=",", header=("id", "text"), before="", **options):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, **options).writerows(
        [header, *(row[-len(header) :] for row in enumerate(TEXTS))]
    )
    return (before + out.getvalue()).encode()


def parquet(column, name="text", **options):
    out = io.BytesIO()
    pq.write_table(pa.table({"id": range(len(column)), name: column}), out, **options)
    return out.getvalue()


def arrow(opener):
    out, data = io.BytesIO(), pa.Table.from_pylist(RECORDS)
    with opener(out, data.schema) as writer:
        writer.write_table(data, max_chunksize=4)
    return out.getvalue()


def long_window(data):
    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    return compressor.compress(data) + compressor.flush()


VARIANTS = {
    "a.ndjson": CLEAN,
    "a.json": CLEAN,
    "A.JSONL": CLEAN,
    "no_extension": CLEAN,
    "a.json.gz": gzip.compress(CLEAN),
    "gzip_unannounced.jsonl": gzip.compress(CLEAN),
    "not_really.jsonl.gz": CLEAN,
    "members.jsonl.gz": gzip.compress(CLEAN[:30]) + gzip.compress(b"") + gzip.compress(CLEAN[30:]) + bytes(64),
    "frames.jsonl.zst": b"\x50\x2a\x4d\x18\x01\0\0\0x" + zstd.compress(CLEAN[:30]) + zstd.compress(CLEAN[30:]),
    "long.jsonl.zst": long_window(CLEAN),
    "a.jsonl.xz": lzma.compress(CLEAN[:30]) + lzma.compress(CLEAN[30:]),
    "a.jsonl.bz2": bz2.compress(CLEAN[:30]) + bz2.compress(CLEAN[30:]),
    "bom.jsonl": b"\xef\xbb\xbf" + CLEAN,
    "crlf.jsonl": CLEAN.replace(b"\n", b"\r\n"),
    "blank_lines.jsonl": b"\n" + CLEAN.replace(b"\n", b"\n \n\n"),
    "no_last_newline.jsonl": CLEAN[:-1],
    "catenated.jsonl": CLEAN.replace(b"\n", b"", 1).replace(b"\n", b"\n\xef\xbb\xbf", 1),
    "utf16.jsonl": CLEAN.decode().encode("utf-16"),
    "utf16be.jsonl.gz": gzip.compress(("\ufeff" + CLEAN.decode()).encode("utf-16-be")),
    "escaped.jsonl": "".join(json.dumps(record) + "\n" for record in RECORDS).encode(),
    "nan.jsonl": jsonl({"score": float("nan"), "text": text} for text in TEXTS),
    "types_change.jsonl": jsonl({"id": [1, "a", {"b": None}][n % 3], "text": text} for n, text in enumerate(TEXTS)),
    "bad_elsewhere.jsonl": CLEAN.replace(b'{"text"', b'{"url": "\xff\\ud800", "text"'),
    "case.jsonl": jsonl({"TEXT": text} for text in TEXTS),
    "mixed_keys.jsonl": jsonl(
        [{"text": t}, {"content": t}, {"text": {"text": t}}, {"text": None, "content": t}][n % 4]
        for n, t in enumerate(TEXTS)
    ),
    "array.json": json.dumps(RECORDS).encode(),
    "pretty.json.gz": gzip.compress(json.dumps(RECORDS, indent=2).encode()),
    "strings.json": json.dumps(TEXTS).encode(),
    "printed_by_jq.jsonl": "\n".join(json.dumps(record, indent=2) for record in RECORDS).encode(),
    "a.csv": table(),
    "semicolons.csv": b"\xef\xbb\xbf" + table(";"),
    "a.tsv": table("\t"),
    "tabs.csv": table("\t", lineterminator="\n"),
    "one_column.csv": table(header=["text"]),
    "case.csv": table(header=["ID", " Text"], quoting=csv.QUOTE_ALL),
    "title.csv": table(before="My corpus, 2026\r\n,\r\n"),
    "titled_text.csv": table(before="Text\r\n"),
    "sep.csv": table(";", before="sep=;\r\n"),
    "old_mac.csv": table(lineterminator="\r", quoting=csv.QUOTE_ALL),
    "old_mac.jsonl": CLEAN.replace(b"\n", b"\r"),
    "spaced.csv": table(quoting=csv.QUOTE_ALL).replace(b'","', b'", "') + b"  \r\n",
    "utf16.tsv": table("\t").decode().encode("utf-16"),
    "a.parquet": parquet(TEXTS, row_group_size=2),
    "large.parquet": parquet(pa.array(TEXTS, pa.large_string()), "Content"),
    "dictionary.parquet": parquet(pa.array(TEXTS).dictionary_encode()),
    "binary.parquet": parquet([text.encode() for text in TEXTS]),
    "nested.parquet": parquet([[{"text": text, "text_idx": "#0"}] for text in TEXTS]),
    "a.parquet.gzip": parquet(TEXTS, compression="gzip"),
    "stream.arrow": arrow(pa.ipc.new_stream),
    "file.feather": arrow(pa.ipc.new_file),
}


@pytest.mark.thinned
@pytest.mark.parametrize("name", VARIANTS)
def test_variation_gives_the_same_texts(name):
    assert texts_in(build(write(name, VARIANTS[name]))) == TEXTS


@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz"])
def test_a_word_where_a_tar_has_its_mark_is_text(name):
    text = "-" * 256 + "mustard"
    content = gzip.compress(text.encode()) if name.endswith(".gz") else text.encode()
    assert texts_in(build(write(name, content))) == [text]


@slow
@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv"])
def test_a_record_of_many_megabytes(name):
    texts = ["before", 'long "line"\\\n' * 250_000, "after"]
    out = io.StringIO()
    csv.writer(out).writerows([["id", "text"], *enumerate(texts)])
    content = {"a.jsonl": jsonl(texts), "a.json": json.dumps(texts).encode(), "a.csv": out.getvalue().encode()}[name]
    assert texts_in(build(write(name, content))) == texts


@pytest.mark.parametrize(
    ("document_per", "expected"),
    [("file", [" a\r\nb\r\n\r\n\r\nc \r\n"]), ("line", [" a", "b", "c "]), ("paragraph", [" a\r\nb", "c "])],
)
def test_plain_text(document_per, expected):
    path = write("a.txt", b"\xef\xbb\xbf a\r\nb\r\n\r\n\r\nc \r\n")
    assert texts_in(build(Files(path=path, document_per=document_per))) == expected


def test_lines_may_end_in_a_carriage_return_alone():
    assert texts_in(build(Files(path=write("a.txt", b"a\rb\r"), document_per="line"))) == ["a", "b"]


def test_null_and_empty_texts_are_counted():
    write("d/a.jsonl", [{"text": None}, "", "a", {"text": float("nan")}, {"text": []}, " "])
    write("d/b.parquet", parquet(["b", None, ""]))
    folder = build("d")
    assert texts_in(folder) == ["a", " ", "b"]
    assert {key: count for key, count in manifest_of(folder)["skipped"].items() if count} == {"null": 4, "empty": 2}


@pytest.mark.parametrize(("join", "expected"), [("\n", ["a\nb", "c"]), (None, ["a", "b", "c"])])
def test_a_list_of_texts(join, expected):
    path = write("a.jsonl", [{"text": [{"text": "a"}, {"text": "b"}]}, {"text": ["c"]}, "d"])
    assert texts_in(build(Files(path=path, join=join), max_docs=2)) == expected


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_dotted_text_key(name):
    records = [{"text": "wrong", "meta": {"body": "right", "text": "wrong"}}]
    pq.write_table(pa.Table.from_pylist(records), "a.parquet")
    write("a.jsonl", records)
    assert texts_in(build(Files(path=name, text_key="meta.body"))) == ["right"]


def test_a_named_encoding_and_unquoted_cells():
    path = write("a.tsv", 'id\ttext\n1\t"Déjà" vu\n'.encode("cp1252"))
    assert texts_in(build(Files(path=path, encoding="cp1252", quoted=False))) == ['"Déjà" vu']


def test_a_folder_is_read_in_natural_order_and_what_is_passed_over_is_named():
    for name in ("d/f10.jsonl", "d/f2.jsonl", "d/sub/f1.jsonl"):
        write(name, [name])
    write("d/f3.jsonl", b"")
    write("d/f4.parquet", b"")
    others = [".hidden.jsonl", "README.md", "README.txt", "_SUCCESS", "dataset_info.json", "notes.pdf"]
    for name in others:
        write(f"d/{name}", ["not data"])
    os.symlink("..", "d/sub/loop")
    build("d/f2.jsonl", "d/earlier")
    for _ in range(2):  # the second time, its own output is there too
        folder = build("d", "d/out")
    assert texts_in(folder) == ["d/f2.jsonl", "d/f10.jsonl", "d/sub/f1.jsonl"]
    passed_over = {os.path.basename(path.rstrip("/")) for path in manifest_of(folder)["sources"][0]["passed_over"]}
    assert passed_over == {*others, "earlier", "loop"}


def test_a_list_keeps_its_order_and_globs_work_below_odd_folder_names():
    for name in ("b", "a2", "a1"):
        write(f"set [1]/{name}.jsonl", [name])
    assert texts_in(build(["set [1]/b.jsonl", "set [1]/a*.jsonl", "set [1]/b.jsonl"])) == ["b", "a1", "a2"]


def test_save_to_disk_folders_give_one_split():
    from datasets import Dataset, DatasetDict, load_from_disk

    texts = make_texts(30)
    splits = DatasetDict(train=Dataset.from_dict({"text": texts}), test=Dataset.from_dict({"text": ["held back"]}))
    splits.save_to_disk("saved", num_shards={"train": 3, "test": 1})
    load_from_disk("saved")["train"].map(lambda record: {"text": "a cache file"})
    assert texts_in(build("saved")) == texts
    assert texts_in(build(Files(path="saved", split="test"), "test")) == ["held back"]


@pytest.mark.parametrize(
    ("content", "message"), [(None, "Nothing matches"), (["", {"text": None}], "No tokens .*1 null, 1 empty")]
)
def test_no_tokens_is_an_error(content, message, tmp_path):
    if content:
        write("a.jsonl", content)
    with pytest.raises(TokprepError, match=message):
        build("*.jsonl")
    assert not (tmp_path / "out/manifest.json").exists()


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.csv"])
def test_where_filters_and_counts(name):
    records = [{"text": f"t{n}", "score": n, "lang": "fr" if n % 2 else "en"} for n in range(12)]
    write("a.jsonl", records)
    pq.write_table(pa.Table.from_pylist(records), "a.parquet")
    write("a.csv", "".join(["text,score,lang\n", *("{text},{score},{lang}\n".format(**r) for r in records)]).encode())
    folder = build(Files(path=name, where="score>=8 and lang=fr"))
    assert texts_in(folder) == ["t9", "t11"]
    assert manifest_of(folder)["skipped"]["filtered"] == 10


@pytest.mark.parametrize("where", ["__import__('os').mkdir('ran') == 1", "a == open('ran', 'w')", "a", "a + 1 > 2"])
def test_where_is_never_run_as_code(where):
    with pytest.raises(TokprepError, match="not a comparison"):
        Files(path="a.jsonl", where=where)
    assert not os.path.exists("ran")


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n"])
def test_blank_lines_are_no_rows_of_a_table(line_end):
    write("d/blank.csv", line_end * 2)
    write("d/rows.csv", b"\n1,a\n\n2,b\n".replace(b"\n", line_end))
    assert texts_in(build(Files(path="d", header=False, text_key=2), workers=1)) == ["a", "b"]


def test_the_limit_on_a_row_holds_for_each_line_of_a_title_alone():
    path = write("a.csv", b"Export of May\nAll regions\nid,text\n1,a\n")
    assert texts_in(build(Files(path=path, max_document_bytes=20), workers=1)) == ["a"]


def test_a_header_over_the_limit_is_called_so():
    path = write("a.csv", b"id,date,author,title,text\n1,,,,a\n")
    with pytest.raises(TokprepError, match=r"a\.csv, line 1: the record is over 20 bytes"):
        build(Files(path=path, max_document_bytes=20), workers=1)
