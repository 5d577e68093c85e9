"""`sink=jsonl`: JSON Lines with lists of ids."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path

import msgspec
import numpy as np

from tokprep.output.index import IGNORED_LABEL
from tokprep.sinks.raw import Layout, RawShard
from tokprep.sinks.tabular import ListColumn, Tabular
from tokprep.tables import Array


@dataclass(kw_only=True)
class Jsonl(Tabular):
    """A line like `{"token_ids": [1, 2], "source": "wiki"}` for each row, or for each document if there are no rows.

    `source` is the source's name in a mix, or else the top folder of the input.

    Args:
        shard_tokens: The most tokens in a shard, as in `"100M"`.
        dtype: It does not change the files, as the ids are written in decimal.
        boundaries: Whether to add `position_ids`, `labels` and `seq_lengths`. `"auto"` does if the packer pads.

    Examples:
        ```python
        Job(source="data/", sink=Jsonl(shard_tokens="10M"), output_dir="outputs/web").run()
        ```
    """

    format = "jsonl"
    suffixes = (".jsonl",)
    ids_name = "token_ids"
    datasets_builder = "json"

    def write(self, shard: RawShard) -> None:
        with shard.create(".jsonl").open("wb") as file:
            for rows in shard.rows():
                columns = [_json_fields(name, column) for name, column in self._columns(shard, rows).items()]
                for input_number, *fields in zip(rows.inputs.tolist(), *columns, strict=True):
                    source = msgspec.json.encode(shard.subsets[input_number])
                    file.write(b'{%s"source": %s}\n' % (b"".join(fields), source))

    @classmethod
    def decode_ids(cls, path: Path) -> Iterator[Array]:
        with path.open("rb") as lines:
            for line in lines:
                record = msgspec.json.decode(line, type=_Record)
                yield np.array(record.token_ids or record.input_ids, np.int64)

    def bytes_per_id(self, layout: Layout, vocabulary_size: int, text_bytes: float) -> float:
        typical_id = vocabulary_size // 10  # Frequent tokens have small ids.
        return len(f"{typical_id}, ")


class _Record(msgspec.Struct):
    token_ids: list[int] = []
    input_ids: list[int] = []  # This takes the place of `token_ids` if there is a loss mask.


def _json_fields(name: str, column: ListColumn) -> Iterator[bytes]:
    """Yield a column's field for each record, with a comma after it.

    The digits are looked up in a table. That is several times as fast as a JSON encoder, which needs a Python int for
    each number.

    >>> list(_json_fields("labels", ListColumn(np.array([7, -100, 50256]), np.array([0, 2, 3]))))
    [b'"labels": [7, -100], ', b'"labels": [50256], ']
    """
    table = _decimal_table(int(column.values.max()).bit_length())
    decimals = table.take(column.values.astype(np.int64) - IGNORED_LABEL)  # The table starts at `IGNORED_LABEL`.
    key = name.encode()
    for start, stop in pairwise(column.offsets.tolist()):
        numbers = decimals[start:stop].tobytes().translate(None, b"\0")  # NumPy pads short strings with zero bytes.
        yield b'"%s": [%s], ' % (key, numbers.removesuffix(b", "))


@cache
def _decimal_table(bits: int) -> Array:
    """Return the text of every number from -100 up to 2 ** bits, each followed by a comma and a space."""
    return np.array([b"%d, " % number for number in range(IGNORED_LABEL, 1 << bits)])
