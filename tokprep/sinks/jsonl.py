"""JSON Lines of ids."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path

import msgspec
import numpy as np

from tokprep.output.index import IGNORED_LABEL
from tokprep.sinks.layout import Layout
from tokprep.sinks.raw import RawShard
from tokprep.sinks.tabular import Tabular
from tokprep.tables import Array


@dataclass(kw_only=True)
class Jsonl(Tabular):
    """Lines like `{"token_ids": [1, 2], "source": "wiki"}`."""

    format = "jsonl"
    suffixes = (".jsonl",)
    ids_name = "token_ids"

    def write(self, shard: RawShard) -> None:
        with shard.create(".jsonl").open("wb") as file:
            for rows in shard.rows():
                columns = (_fields(name, *column) for name, column in self._columns(shard, rows).items())
                for number, *fields in zip(rows.inputs.tolist(), *columns, strict=True):
                    file.write(b'{%s"source": %s}\n' % (b"".join(fields), msgspec.json.encode(shard.subsets[number])))

    @classmethod
    def decode_ids(cls, path: Path) -> Iterator[Array]:
        with path.open("rb") as lines:
            found = (msgspec.json.decode(line, type=_Line) for line in lines)
            yield from (np.array(one.token_ids or one.input_ids, np.int64) for one in found)

    def bytes_per_id(self, layout: Layout, vocabulary_size: int, text_bytes: float) -> float:
        return len(str(vocabulary_size // 10)) + 2


class _Line(msgspec.Struct):
    token_ids: list[int] = []
    input_ids: list[int] = []  # in its place, if there are labels for conversations


def _fields(name: str, values: Array, offsets: Array) -> Iterator[bytes]:
    key, spelled = name.encode(), _spell(values)
    return (b'"%s": [%s], ' % (key, _join(spelled[start:stop])) for start, stop in pairwise(offsets.tolist()))


def _spell(values: Array) -> Array:
    """Looking numbers up is several times as fast as a JSON encoder, which needs a Python int for each.

    >>> _join(_spell(np.array([7, -100, 50256])))
    b'7, -100, 50256'
    """
    return _spellings(int(values.max()).bit_length()).take(values.astype(np.int64) - IGNORED_LABEL)


@cache
def _spellings(bits: int) -> Array:
    return np.array([b"%d, " % number for number in range(IGNORED_LABEL, 1 << bits)])


def _join(spelled: Array) -> bytes:
    return spelled.tobytes().translate(None, b"\0")[:-2]
