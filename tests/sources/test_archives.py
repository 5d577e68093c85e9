"""tar, zip and WET."""

import gzip
import io
import random
import tarfile
import zipfile
from pathlib import Path

import pytest

from tests.standin_hub import parquet_of
from tests.support import build, contents, inspect, jsonl, make_texts, manifest_of, slow, texts_in, verify, write
from tokprep import TokprepError
from tokprep.sources import Files

TYPES = ["zip", "tar", "tar.gz", "tgz", "tar.xz", "tar.bz2"]
MEMBERS = {
    "README.md": b"About",
    "__MACOSX/train/._a.jsonl": b"\0\5",
    "test/a.jsonl": jsonl(["held out"]),
    "train/a.jsonl": jsonl(["a", "b"]),
    "train/b.jsonl.gz": gzip.compress(jsonl(["c"])),
    "train/c.parquet": parquet_of(["d"]),
    "train/d.csv": b"id,text\n1,e\n",
    "train/e.txt": "f".encode("utf-16"),
}


def archive(kind, members):
    out = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED) as packed:
            for name, content in members.items():
                packed.writestr(name, content)
    else:
        with tarfile.open(fileobj=out, mode="w:" + {"tgz": "gz"}.get(kind, kind[4:])) as packed:
            for name, content in members.items():
                (info := tarfile.TarInfo(name)).size = len(content)
                packed.addfile(info, io.BytesIO(content))
    return out.getvalue()


def wet(*pages):
    records = [("warcinfo", b"software: none"), *(("conversion", page) for page in pages)]
    head = b"WARC/1.0\r\nWARC-Type: %s\r\nWARC-Target-URI: http://example.org/%d\r\nContent-Length: %d\r\n\r\n"
    return [head % (kind.encode(), n, len(body)) + body + b"\r\n\r\n" for n, (kind, body) in enumerate(records)]


@pytest.mark.thinned
@pytest.mark.parametrize("kind", TYPES)
def test_members_are_read_as_the_files_of_a_folder(kind):
    for name, content in MEMBERS.items():
        write(f"d/{name}", content)
    path = write(f"a.{kind}", archive(kind, MEMBERS))
    assert texts_in(build(path)) == texts_in(build("d", "unpacked")) == list("abcdef")
    (source,) = manifest_of("out")["sources"]
    assert source["other_splits"] == [f"{path}: test/a.jsonl"] and "README.md" in source["passed_over"][0]
    assert texts_in(build(Files(path=path, split="test"), "test")) == ["held out"]
    assert inspect(Path("out"), "train", 1, None)["rows"][0]["segments"][0]["origin"].endswith(
        f"a.{kind}, train/a.jsonl, record 2"
    )
    findings = verify(Path("out").absolute(), 1)
    assert findings["sound"] and findings["sample"].startswith("6 segments")


def test_an_archive_behind_a_url(hub):
    for kind in ("zip", "tar.gz"):
        hub.plain_files[f"/a.{kind}"] = archive(kind, MEMBERS)
        assert texts_in(build(f"{hub.url}/a.{kind}", kind)) == list("abcdef")


@pytest.mark.parametrize("kind", ["zip", "tar.gz"])
def test_damage_and_the_size_limit_hold_within_a_member(kind):
    members = {"a.jsonl": jsonl(["a"]) + b"{\n" + jsonl(["b"]), "b.txt": b"x" * 999, "c.txt": b"c"}
    path = write(f"a.{kind}", archive(kind, members))
    with pytest.raises(TokprepError, match=rf"a\.{kind}, a\.jsonl, line 2: broken JSON"):
        build(path)
    assert texts_in(build(Files(path=path, on_error="skip", max_document_bytes=99))) == list("abc")
    assert "b.txt, line 1: the record is over 99 bytes" in Path("out/skipped.log").read_text()


@pytest.mark.thinned
@pytest.mark.parametrize("kind", ["zip", "tar", "tar.gz"])
def test_an_archive_that_is_cut_off_anywhere_is_never_taken_for_whole(kind):
    texts = [random.Random(seed).randbytes(300).hex() for seed in range(4)]
    content = archive(kind, {f"{number}.txt": text.encode() for number, text in enumerate(texts)})
    end = 4 * 1536 if kind == "tar" else len(content) - 8  # without the padding, and gzip's own checksum
    for size in range(512, end + 1, 512):
        with pytest.raises(TokprepError, match="cut off"):
            build(write(f"{size}.{kind}", content[:size]), str(size), workers=1)


def test_a_damaged_tar_header_and_a_nested_archive_are_reported():
    content = bytearray(archive("tar", {"a.txt": b"a", "b.txt": b"b"}))
    content[1030] ^= 1
    with pytest.raises(TokprepError, match=r"a\.tar, member 2: the tar is damaged"):
        build(write("a.tar", bytes(content)))
    with pytest.raises(TokprepError, match="archive within an archive"):
        build(write("b.zip", archive("zip", {"inner.tar": bytes(content)})))


def test_an_archive_resumes_and_notes_the_same_whatever_the_chunks(shrink):
    texts = make_texts(600)
    members = {f"{n}.jsonl": jsonl(texts[n::3]).replace("é".encode(), b"\xe9", 2) for n in range(3)}
    source = Files(path=write("a.zip", archive("zip", members)), on_error="replace")
    whole = contents(build(source, shard_tokens=20_000))
    assert manifest_of("out")["counts"]["replaced"] == sum("\ufffd" in text for text in texts_in("out")) >= 3
    shrink(chunk_entries=7)
    Path("out/train_000002.npy").unlink()
    assert contents(build(source, shard_tokens=20_000)) == contents(build(source, "b", shard_tokens=20_000)) == whole


def test_newer_kinds_count_only_where_a_folder_has_nothing_else():
    write("d/a.md", b"page")
    write("d/b.zip", archive("zip", {"b.txt": b"packed"}))
    write("d/c.warc.wet", b"".join(wet(b"crawled")))
    assert texts_in(build("d")) == ["page", "packed", "crawled"]
    write("d/d.jsonl", ["record"])
    assert texts_in(build("d", "with_records")) == ["record"]


@slow
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_wet_gives_each_page_without_its_headers(compress):
    pages = ["Low tide.\n", "WARC/1.0\r\n\r\nété", "x" * 3_000_000]
    path = write("a.warc.wet", b"".join(map(compress, wet(*map(str.encode, pages)))))
    assert texts_in(build(path)) == pages
    assert texts_in(build(Files(path=path, where="url=='http://example.org/1'"), "one")) == pages[:1]
    assert texts_in(build(Files(path=path, on_error="skip", max_document_bytes=99), "short")) == pages[:2]


def test_a_wet_file_that_is_cut_off():
    with pytest.raises(TokprepError, match="record 3: the record is cut off"):
        build(write("a.wet", b"".join(wet(b"one", b"a longer page"))[:-9]))
