"""Any cut gives the same documents."""

import json
from itertools import accumulate, pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.sources.test_formats import parquet
from tests.support import build, jsonl, make_texts, origins_in, texts_in, write
from tokprep import TokprepError
from tokprep.sources import Files, Unit
from tokprep.sources.fields import Fields
from tokprep.sources.readers import csv, json_arrays
from tokprep.sources.readers.raw import parsed
from tokprep.storage import streams

cuts = st.lists(st.integers(0, 400), max_size=12)
some_texts = st.lists(st.text('ab"\\\n[]{},é\u2028', min_size=1, max_size=40), min_size=1, max_size=12)


def pieces(data, places):
    return [data[start:stop] for start, stop in pairwise([0, *sorted(places), max([len(data), *places])])]


def read_in_units(path, stride):
    source = Files(path=path)
    (file,) = source.listing().inputs
    units = (Unit(file, start, start + stride) for start in range(0, file.size, stride))
    return [[text.decode() for records in source.read(unit) for text in records.texts if text] for unit in units]


@given(st.text("ab\n\r", max_size=200).map(str.encode), cuts, st.integers(1, 30), st.sampled_from([b"\n", b"\r"]))
def test_the_line_splitter(data, places, limit, end):
    expected = [line + end if len(line) <= limit else None for line in data.split(end)]
    found = streams.lines(iter(pieces(data, places)), limit, end)
    lines = [line for some in found for line in ([None] if some is None else some)]
    assert lines == (expected[:-1] if expected[-1] == end else expected)


@given(some_texts, cuts, st.sampled_from([None, 1]))
def test_the_array_splitter(texts, places, indent):
    records = [{"a": [{}, [text]], "text": text} if len(text) % 2 else text for text in texts]
    found = json_arrays.read(
        iter(pieces(json.dumps(records, indent=indent).encode(), places)), Fields("auto", "", None, 9999)
    )
    assert [text.decode() for records in found for text in parsed(records).texts] == texts


@given(some_texts, cuts, st.sampled_from([None, 1]))
def test_the_items_of_an_array_know_their_lines(texts, places, indent):
    items = [json.dumps({"id": {"id": 1} if len(text) % 2 else 1, "body": text}, indent=indent) for text in texts]
    content = ("[\n" + ",\n".join(items) + "]").encode()
    found = map(parsed, json_arrays.read(iter(pieces(content, places)), Fields("auto", "", None, 9999)))
    causes = [cause for records in found for _, cause in records.skips.values()]
    lines = accumulate((item.count("\n") + 1 for item in items[:-1]), initial=2)
    assert [cause.rpartition("(")[2] for cause in causes] == [f"it starts on line {line})" for line in lines]


@given(st.lists(st.text('a",\n\ré', max_size=8), max_size=40), cuts, st.sampled_from(["\n", "\r\n"]))
def test_the_rows_of_a_table(texts, places, line_end):
    rows = ["text,id", *('"{}",1'.format(text.replace('"', '""')) for text in texts), 'a "bare" cell,1']
    content = line_end.join(rows).encode()
    found = list(map(parsed, csv.read(iter(pieces(content, places)), Files(path="a.csv")._options, tabs_first=False)))
    assert [text.decode() for records in found for text in records.texts] == [*texts, 'a "bare" cell']
    lines = accumulate((row.count("\n") + 1 for row in rows[1:-1]), initial=2)
    assert [number for records in found for number in records.numbers] == list(lines)


@given(some_texts, st.integers(1, 120), st.sampled_from([b"\n", b"\r\n", b"\n\n"]), st.booleans())
def test_units_of_a_jsonl_file(texts, stride, newline, ends_in_newline):
    content = jsonl(texts).replace(b"\n", newline)
    path = write("a.jsonl", content if ends_in_newline else content.rstrip())
    assert sum(read_in_units(path, stride), []) == texts  # noqa: RUF017


@given(
    st.lists(st.sampled_from([*"aé中😀/", *(f"\\{one}" for one in '"\\/bfnrt'), "\\u00e9", "\\ud83d\\ude00", "x41"]))
)
def test_long_texts_beyond_ascii_are_unescaped_as_python_does_it(parts):
    line = f'{{"text": "{"é" * 300}{"".join(parts)}"}}'
    assert read_in_units(write("a.jsonl", line.encode()), 10**6) == [[json.loads(line)["text"]]]


@pytest.mark.parametrize("flaw", [b"\xff", b"\xed\xa0\x80", b"\\ud800", b"\\x41", b"\\0", b"\\'"])
def test_and_their_flaws_are_damage(flaw):
    with pytest.raises(TokprepError, match="line 1: "):
        build(write("a.jsonl", b'{"text": "%b%b"}' % ("é".encode() * 300, flaw)))


@given(some_texts, st.integers(20, 900), st.integers(1, 12))
def test_units_of_a_parquet_file(texts, stride, group_rows):
    path = write("a.parquet", parquet(texts, row_group_size=group_rows))
    assert sum(read_in_units(path, stride), []) == texts  # noqa: RUF017


def test_one_giant_row_group_is_shared_between_units():
    texts = make_texts(8000)
    path = write("a.parquet", parquet(texts, compression="none"))
    assert sum(map(bool, read_in_units(path, 1 << 16))) > 1
    assert texts_in(build(path)) == texts


def test_lines_are_numbered_on_through_the_pieces_of_a_file():
    texts = [*make_texts(1500), "x" * 300_000, *make_texts(1500, seed=1)]
    path = write("a.jsonl", jsonl(texts).replace(b"\n", b"\n\n"))
    assert [record for _, _, record, _ in origins_in(build(path))] == list(range(1, 2 * len(texts), 2))
