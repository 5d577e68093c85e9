"""Reading a batch by column gives just what reading it row by row gives."""

import datetime
import random
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tests.support import ROOT, slow
from tokprep.sources.fields import Fields
from tokprep.sources.readers.arrow import read_by_column, read_by_row

STRING, CODED = pa.string(), pa.dictionary(pa.int8(), pa.string())
NODE = pa.struct({"text": STRING, "text_idx": STRING})
TEXT_TYPES = [
    *(STRING, pa.large_string(), pa.string_view(), CODED, pa.binary(), pa.int64(), NODE),
    *(pa.list_(NODE), pa.large_list(NODE), pa.list_(STRING), pa.list_(STRING, 2), pa.list_(pa.list_(NODE))),
    *(pa.list_(pa.struct({"Text": STRING})), pa.struct({"text": STRING, "content": pa.list_(STRING)})),
    *(pa.struct({"body": STRING}), pa.list_view(STRING), pa.map_(STRING, STRING)),
]
COMPARED_TYPES = [STRING, CODED, pa.int64(), pa.float32(), pa.float64(), pa.bool_(), pa.date32(), pa.list_(STRING)]
VALUES = {
    STRING: ["", "", " ", "a", "été", "3", "2.5", "true", "a longer piece\nof text"],
    pa.binary(): [b"", b"a"],
    pa.int64(): [0, 1, 3, 2**53 + 1],
    pa.float32(): [0.1, 2.5],
    pa.float64(): [0.0, -0.0, 0.1, 3.0, float("nan")],
    pa.bool_(): [True, False],
    pa.date32(): [datetime.date(2020, 1, 2), datetime.date(2024, 1, 2)],
}
LITERALS = ["3", "0.1", "9007199254740992.0", "a", "''", "'3'", "'-0.0'", "'2022'", "true", "null"]
KEYS = ["auto", "auto", "auto", "text", "text.text", ["title", "text"], ["text", "title", "meta.score"]]


def value_of(kind, draw):
    if draw.random() < 0.15:
        return None
    if pa.types.is_struct(kind):
        return {field.name: value_of(field.type, draw) for field in kind}
    if pa.types.is_map(kind):
        return [("text", "a")]
    if kind.num_fields:
        return [value_of(kind.value_type, draw) for _ in range(getattr(kind, "list_size", draw.randrange(4)))]
    return draw.choice(VALUES.get(kind, VALUES[STRING]))


def condition(draw, depth=2):
    if depth and draw.random() < 0.4:
        return draw.choice(["({} and {})", "({} or {})", "(not {})"]).format(
            *(condition(draw, depth - 1) for _ in "ab")
        )
    field = draw.choice(["score", "score", "meta.score", "meta.score", "title", "meta.absent", "score.below"])
    if draw.random() < 0.25:
        return f"{field} {draw.choice(['in', 'not in'])} [{', '.join(draw.sample(LITERALS, 2))}]"
    return f"{field} {draw.choice(['==', '!=', '<', '>='])} {draw.choice(LITERALS)}"


def batch_of(draw):
    compared = draw.choice(COMPARED_TYPES)
    kinds = {"text": draw.choice(TEXT_TYPES), "title": STRING, "score": compared}
    kinds["meta"] = pa.struct({"score": compared})
    columns = {name: pa.array([value_of(kind, draw) for _ in range(12)], kind) for name, kind in kinds.items()}
    batch = pa.record_batch(columns)
    if draw.random() < 0.1:  # invalid UTF-8, in one string
        data = batch.serialize().to_pybytes().replace("été".encode(), b"\xff\xfft\xc3\xa9", 1)
        batch = pa.ipc.read_record_batch(data, batch.schema) if "dictionary" not in str(batch.schema) else batch
    return batch.slice(draw.randrange(4), draw.randint(1, 12))


@slow
def test_columns_give_what_rows_give():
    quick = 0
    for seed in range(2000):
        draw = random.Random(seed)
        batch, first = batch_of(draw), draw.choice([1, 1, 70])
        where = condition(draw) if draw.random() < 0.6 else None
        join, limit = draw.choice([None, "\n", "", "<>"]), draw.choice([40, 1000, 1000])
        fields = Fields(draw.choice(KEYS), join, where, limit, replaces=draw.random() < 0.5)
        passing = np.array([seed % 3 or draw.random() < 0.7 for _ in range(len(batch))], bool)
        arguments = batch, range(first, first + len(batch)), passing, fields
        if found := read_by_column(*arguments):
            quick += 1
            assert found == read_by_row(*arguments), seed
    assert quick > 500


def test_what_lies_under_a_null_is_no_text():
    nodes = pa.StructArray.from_arrays(
        [pa.array(["a", "hidden", "b", "hidden"])], ["text"], mask=pa.array([0, 1, 0, 0], "i1").cast("bool")
    )
    column = pa.ListArray.from_arrays([0, 3, 4], nodes, mask=pa.array([False, True]))
    found = read_by_column(
        pa.record_batch({"text": column}), range(1, 3), np.ones(2, bool), Fields("auto", "+", None, 99)
    )
    assert found.texts == [b"a+b", b""]


def test_ordinary_nested_rows_need_neither_python_rows_nor_pandas():
    rows = [
        {"text": [{"text": "a", "text_idx": "#0"}, None, {"text": "b", "text_idx": "#1"}], "n": n} for n in range(3)
    ]
    pq.write_table(pa.Table.from_pylist(rows), "a.parquet")
    script = f"""
import sys
sys.path.insert(0, {str(ROOT)!r})
from tokprep.sources import Files, Unit
from tokprep.sources.readers import arrow
del arrow.read_by_row
source = Files(path="a.parquet", where="n>0")
(file,) = source.listing().inputs
print(*(records.texts for records in source.read(Unit(file, 0, file.size))), "pandas" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[b'', b'a\\nb', b'a\\nb'] False\n"
