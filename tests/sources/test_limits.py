"""Input past a stated limit is refused or left out, quickly and in little memory."""

import io
import tarfile
import tracemalloc
import zipfile

import pytest

from tests.sources.test_archives import archive
from tests.sources.test_formats import zstd
from tests.support import build, inspect, manifest_of, texts_in, write
from tokprep.sources import Files, Unit
from tokprep.tables import Status


def nested(depth, opening, closing):
    return opening * depth + b"1" + closing * depth


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("deep", nested(101, b"[", b"]")),
        ("deep", nested(990, b"[", b"]")),
        ("deep", nested(990, b'{"a":', b"}")),
        ("deep.a", b"[" * 990 + b'{"a": 1}' + b"]" * 990),
    ],
    ids=["101 lists", "990 lists", "990 objects", "a path through lists"],
)
def test_a_kept_field_that_is_nested_too_deeply_is_left_out_with_a_warning(name, value):
    path = write("a.jsonl", b'{"text": "a", "id": 7, "deep": %s}\n' % value)
    folder = build(Files(path=path, keep=["id", name]), workers=1)
    assert inspect(folder, row=0)["rows"][0]["segments"][0]["kept"] == {"id": 7}
    (warning,) = manifest_of(folder)["warnings"]
    assert f"line 1: A record's field {name} is nested over 100 levels deep" in warning


def test_a_kept_field_may_have_a_hundred_levels():
    expected = 1
    for _ in range(100):
        expected = [expected]
    folder = build(Files(path=write("a.jsonl", [{"text": "a", "deep": expected}]), keep="deep"), workers=1)
    assert inspect(folder, row=0)["rows"][0]["segments"][0]["kept"] == {"deep": expected}


def tar_header(kind, size, name="x"):
    info = tarfile.TarInfo(name)
    info.type = kind
    info.size = size
    return info.tobuf(tarfile.GNU_FORMAT)


def pax_header(fields, kind=tarfile.XHDTYPE):
    """Return an extended header with these fields, without the member that it describes."""
    return tarfile.TarInfo._create_pax_generic_header(fields, kind, "utf-8")


def damage_and_peak_memory(path):
    source = Files(path=path)
    (file,) = source.listing().inputs
    tracemalloc.start()
    try:
        skips = [skip for records in source.read(Unit(file, 0, file.size)) for skip in records.skips.values()]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    return [cause for status, cause in skips if status == Status.DAMAGED], peak


@pytest.mark.parametrize("kind", [tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK, tarfile.XHDTYPE, tarfile.XGLTYPE])
@pytest.mark.parametrize("compressed", [False, True])
def test_a_tar_header_that_declares_gigabytes(kind, compressed):
    content = tar_header(kind, 4_000_000_000)
    if compressed:
        content = zstd.compress(content) + zstd.compress(b"a" * 10_000_000) * 400
    (cause,), peak = damage_and_peak_memory(write("a.tar", content))
    assert "headers declare over 1,048,576 bytes" in cause
    assert peak < 20 << 20


EMPTY_MEMBER = tar_header(tarfile.REGTYPE, 0, "a.txt")
OVERSIZED_HEADERS = {
    "a chain of headers": lambda: pax_header({"comment": "a" * 600_000}) * 3 + EMPTY_MEMBER,
    "global headers that add up": lambda: b"".join(
        pax_header({key: "a" * 600_000}, tarfile.XGLTYPE) + EMPTY_MEMBER for key in "abc"
    ),
    "a map of holes": lambda: (
        pax_header({"GNU.sparse.major": "1", "GNU.sparse.minor": "0"})
        + EMPTY_MEMBER
        + b"999999999\n"
        + b"100000000000000\n" * 100_000
    ),
}


@pytest.mark.thinned
@pytest.mark.parametrize("name", OVERSIZED_HEADERS)
def test_the_limit_holds_for_all_headers_of_a_member_together(name):
    (cause,), _ = damage_and_peak_memory(write("a.tar", OVERSIZED_HEADERS[name]() + bytes(1024)))
    assert "headers declare over" in cause


def test_a_tar_member_of_a_negative_size():
    (cause,), _ = damage_and_peak_memory(write("a.tar", tar_header(tarfile.REGTYPE, -512, "a.txt") + bytes(1024)))
    assert "the tar is damaged" in cause


def test_a_members_name_may_have_4096_characters():
    assert texts_in(build(write("a.tar", archive("tar", {"a" * 4092 + ".txt": b"a"})), workers=1)) == ["a"]
    (cause,), _ = damage_and_peak_memory(write("b.tar", archive("tar", {"a" * 4093 + ".txt": b"a"})))
    assert "name has over 4,096 characters" in cause


@pytest.mark.parametrize("method", [zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_a_zip_member_that_would_be_unpacked_to_gigabytes_at_once(method):
    def zip_declaring(size):
        content = io.BytesIO()
        with zipfile.ZipFile(content, "w", method) as packed:
            packed.writestr("a.txt", b"a")
            packed.getinfo("a.txt").file_size = size
        return content.getvalue()

    assert texts_in(build(write("a.zip", zip_declaring(1)), workers=1)) == ["a"]
    (cause,), _ = damage_and_peak_memory(write("b.zip", zip_declaring(2_000_000_000)))
    assert "unpack to 2,000,000,000 at once" in cause
