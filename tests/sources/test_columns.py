"""Parquet and Arrow are read in bounded memory and linear time, however much their encoding hides."""

import io

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.sources.test_formats import parquet
from tests.support import build, make_texts, texts_in, write
from tokprep.sources import Files, Unit
from tokprep.sources.readers import parquet as parquet_reader

LONG = "long " * 50_000
COPIES = [LONG] * 400
LATE_COPIES = ["short"] * 30_000 + COPIES
SMALL_PAGES = {"use_dictionary": False, "compression": "zstd", "write_batch_size": 1}
PREFIXES = {"use_dictionary": False, "column_encoding": {"text": "DELTA_BYTE_ARRAY"}}


def coded(texts):
    distinct = list(dict.fromkeys(texts))
    return pa.DictionaryArray.from_arrays(pa.array(map(distinct.index, texts), pa.int8()), distinct)


def in_lists(values):
    return pa.ListArray.from_arrays(range(len(values) + 1), values)


def in_records(values):
    return in_lists(pa.StructArray.from_arrays([values], ["text"]))


def arrow(column):
    out, table = io.BytesIO(), pa.table({"text": column})
    with pa.ipc.new_stream(out, table.schema) as writer:
        writer.write_table(table)
    return out.getvalue()


def shared_views(texts):
    values = coded(texts)
    distinct = values.dictionary.cast(pa.string_view())
    _, views, *data = distinct.buffers()
    picked = b"".join(views[16 * index : 16 * index + 16].to_pybytes() for index in values.indices.to_pylist())
    return pa.Array.from_buffers(distinct.type, len(texts), [None, pa.py_buffer(picked), *data])


def list_views(texts):
    values = coded(texts)
    return pa.ListViewArray.from_arrays(values.indices.cast(pa.int32()), [1] * len(texts), values.dictionary)


def runs(texts):
    values = list(dict.fromkeys(texts))
    return pa.RunEndEncodedArray.from_arrays([*map(texts.index, values[1:]), len(texts)], values)


FILES = {
    "dictionary.parquet": parquet,
    "prefixes.parquet": lambda texts: parquet(texts, **PREFIXES),
    "plain.parquet": lambda texts: parquet(texts, **SMALL_PAGES),
    "nested.parquet": lambda texts: parquet(in_records(pa.array(texts))),
    "categories.parquet": lambda texts: parquet(coded(texts)),
    "nested_categories.parquet": lambda texts: parquet(in_lists(coded(texts))),
    "plain.arrow": lambda texts: arrow(pa.array(texts, pa.large_string())),
    "dictionary.arrow": lambda texts: arrow(coded(texts)),
    "nested.arrow": lambda texts: arrow(in_records(coded(texts))),
    "fixed_lists.arrow": lambda texts: arrow(pa.FixedSizeListArray.from_arrays(coded(texts), 1)),
    "views.arrow": lambda texts: arrow(shared_views(texts)),
    "list_views.arrow": lambda texts: arrow(list_views(texts)),
    "runs.arrow": lambda texts: arrow(runs(texts)),
}


def read(path, **settings):
    source = Files(path=path, **settings)
    (file,) = source.listing().inputs
    return source.read(Unit(file, 0, file.size))


@pytest.mark.parametrize("texts", [COPIES, LATE_COPIES], ids=["copies", "late_copies"])
@pytest.mark.parametrize("name", FILES)
@pytest.mark.thinned
def test_a_hundred_megabytes_come_a_megabyte_at_a_time(name, texts):
    path, done = write(name, FILES[name](texts)), 0
    before = pa.total_allocated_bytes()
    for records in read(path):
        assert sum(map(len, records.texts)) < 2 << 20
        assert pa.total_allocated_bytes() - before < 40 << 20
        assert list(records.numbers) == list(range(done + 1, done + 1 + len(records.texts)))
        assert [text.decode() for text in records.texts] == texts[done : records.numbers[-1]]
        done = records.numbers[-1]
    assert done == len(texts)


def test_a_compared_column_counts_too():
    pq.write_table(pa.table({"text": ["a"] * len(COPIES), "page": COPIES}), "a.parquet")
    assert {len(records.texts) for records in read("a.parquet", where="page!=x")} <= {1, 2, 3, 4, 5, 6}


@pytest.mark.parametrize("values", [[None, None], [None, "a"]])
def test_a_dictionary_with_nulls(values):
    (records,) = read(write("a.arrow", arrow(pa.array(values, pa.string()).dictionary_encode())))
    assert records.texts == [(value or "").encode() for value in values]


def test_ordinary_rows_are_not_handed_over_in_crumbs():
    path = write("a.parquet", parquet(make_texts(10_000, words=(3, 9))))
    assert [len(records.texts) for records in read(path)] == [4096, 4096, 1808]


def test_a_damaged_page_loses_the_rows_that_it_always_lost():
    texts = [f"<{number}>" for number in range(10_000)]
    options = {"use_dictionary": False, "compression": "none", "data_page_size": 1, "write_statistics": False}
    content = parquet(texts, write_page_checksum=True, **options).replace(b"<7000>", b"<7OOO>")
    found = [text.decode() for records in read(write("a.parquet", content)) for text in records.texts]
    assert found == texts[:4096] + [""] * (10_000 - 4096)


def test_units_of_files_read_in_turn_look_at_few_row_groups(monkeypatch):
    looks = []

    class Watched(parquet_reader.RowGroup):
        def __getattribute__(self, name):
            looks.append(name)
            return super().__getattribute__(name)

    monkeypatch.setattr(parquet_reader, "RowGroup", Watched)
    texts = make_texts(500)
    source = Files(path=[write(name, parquet(texts, row_group_size=1)) for name in ("a.parquet", "b.parquet")])
    files = source.listing().inputs
    units = [Unit(file, start, start + 1000) for start in range(0, files[0].size, 1000) for file in files]
    assert sum(len(records.texts) for unit in units for records in source.read(unit)) == 1000
    assert 1000 < len(looks) < 40 * 1000


@pytest.mark.parametrize("name", ["item", "list", "array"])
def test_a_nested_column_may_be_named_like_a_level_of_parquets_lists(name):
    pq.write_table(pa.table({name: [["a", "b"], ["c"]]}), "a.parquet")
    assert texts_in(build(Files(path="a.parquet", text_key=name), workers=1)) == ["a\nb", "c"]
