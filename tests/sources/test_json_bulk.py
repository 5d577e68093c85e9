"""The quick ways through JSON Lines give what the careful way gives."""

import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import build, contents, jsonl, make_texts, manifest_of, texts_in, write
from tokprep import TokprepError
from tokprep.sources import Files, Unit
from tokprep.sources.readers import json_bulk
from tokprep.sources.readers.json_bulk import read_in_bulk

LONG_TEXT = "a, é " * 200
FIRST_TEXTS = pytest.mark.parametrize("first_text", ["short", LONG_TEXT], ids=["msgspec", "pydantic"])
PIECES_OF_STRINGS = [*"aé中😀/\x7f", *(f"\\{one}" for one in '"\\/bfnrt'), "\\u0000", "\\u00e9", "\\ud83d\\ude00"]


def last_text_in_bulk(first_text, last_line, key="text"):
    """Return the text of a batch's last line, or None if the batch is refused. The first text picks the parser."""
    lines = [*jsonl([{key: first_text}] * 20).splitlines(), last_line]
    records = read_in_bulk(lines, range(1, len(lines) + 1), Files(path="unused").fields, "line")
    return records and records.texts[-1].decode()


@pytest.mark.parametrize(
    ("first_record", "uses_pydantic"),
    [({"text": LONG_TEXT}, True), ({"text": "short"}, False), ({"text": LONG_TEXT, "spans": [0] * 50}, False)],
)
def test_only_long_texts_with_few_other_values_go_to_pydantic(first_record, uses_pydantic):
    json_bulk._pydantic_parser.cache_clear()
    assert read_in_bulk(jsonl([first_record] * 20).splitlines(), range(1, 21), Files(path="unused").fields, "line")
    assert json_bulk._pydantic_parser.cache_info().currsize == uses_pydantic


@FIRST_TEXTS
@given(pieces=st.lists(st.sampled_from(PIECES_OF_STRINGS), max_size=80))
def test_strings_are_unescaped_as_python_does_it(first_text, pieces):
    line = f'{{"text": "{"".join(pieces)}"}}\r\n'.encode()
    assert last_text_in_bulk(first_text, line) == json.loads(line)["text"]


@FIRST_TEXTS
@pytest.mark.parametrize(
    "line",
    [b'{"text": "a", "text": "b"}', b'{"te\\u0078t": "b"}', b'{"a": {"text": "a"}, "text": "b"}', b' {"text":"b"} '],
)
def test_the_key_is_found_as_python_does_it(first_text, line):
    assert last_text_in_bulk(first_text, line) == json.loads(line)["text"]


@FIRST_TEXTS
@pytest.mark.parametrize(
    "line",
    [
        *(b'{"text": "%b"}' % flaw for flaw in (b"\xff", b"\xed\xa0\x80", b"\\ud800", b"\\udc00a", b"\\x41", b"\t")),
        *(b'{"text": "a", "b": %b}' % flaw for flaw in (b"nul", b"01", b"[1,]", b"1,", b"[" * 1000 + b"]" * 1000)),
        *(b'{"text": %b}' % value for value in (b"null", b"1", b'["a"]', b'"a", "text": null')),
        *(b"", b'"a"', b'{"body": "a"}', b'{"text": "a"}{"text": "b"}', b'{"text": "a"'),
    ],
    ids=lambda line: repr(line[:30]),
)
def test_anything_but_a_plain_string_is_left_to_the_careful_way(first_text, line):
    assert last_text_in_bulk(first_text, line) is None


@FIRST_TEXTS
def test_content_is_taken_only_where_there_is_no_text(first_text):
    assert last_text_in_bulk(first_text, b'{"text": null, "content": "a"}', "content") == "a"
    assert last_text_in_bulk(first_text, b'{"text": "b", "content": "a"}', "content") is None


@pytest.mark.parametrize("settings", [{}, {"keep": ["id"]}], ids=["plain", "keep"])
def test_small_files_give_the_same_output_as_their_compressed_copies(settings):
    for number in range(5):
        content = jsonl({"id": index, "text": text} for index, text in enumerate([*make_texts(4, seed=number), ""]))
        write(f"plain/{number}.jsonl", content.rstrip() if number % 2 else content)
        write(f"packed/{number}.jsonl.gz", gzip.compress(content))
    plain, packed = (build(Files(path=name, **settings), f"out/{name}") for name in ("plain", "packed"))
    shard_files = manifest_of(packed)["shards"][0]["files"]  # The ids, the index and the kept fields.
    assert [contents(plain)[name] for name in shard_files] == [contents(packed)[name] for name in shard_files]
    assert manifest_of(plain)["skipped"]["empty"] == 5
    assert manifest_of(plain)["sources"][0]["fields"] == ["text"]


def test_a_small_file_is_held_to_the_limit_on_a_record():
    path = write("a.jsonl", ["a", "b" * 100])
    assert texts_in(build(Files(path=path, max_document_bytes=50, on_error="skip"))) == ["a"]


def test_a_small_file_that_has_changed_since_its_listing_is_refused():
    source = Files(path=write("a.jsonl", ["a", "b"]))
    (file,) = source.listing().inputs
    write("a.jsonl", ["a", "b", "c"])
    with pytest.raises(TokprepError, match="changed while the job ran"):
        next(source.read(Unit(file, 0, file.size)))
