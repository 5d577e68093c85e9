"""The documents that transforms have removed from a partition, from which removed.log is made.

Each source has a work file of `Listed` messages, each after its size.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from tokprep.output.damage import cut_back
from tokprep.output.index import origin
from tokprep.output.journal import Journal
from tokprep.storage.archives import member_of
from tokprep.tables import Array

ORIGIN = np.dtype([("input", "<u4"), ("record", "<u8"), ("after_byte", "<u8")])
ROW = np.dtype([("origin", ORIGIN), ("removed_by", "u1"), ("match", "<u8"), ("owner", ORIGIN)])
"""`owner` is the earlier document, if the transform compares keys."""


class Listed(msgspec.Struct, array_like=True):
    rows: bytes
    fields: Sequence[bytes]  # a line of JSON for each row


def list_path(work_folder: Path, source: int) -> Path:
    return work_folder / f"removed-{source}.list"


def append(path: Path, rows: Array, fields: Sequence[bytes]) -> int:
    """Gives the file's size."""
    message = msgspec.msgpack.encode(Listed(rows.tobytes(), fields))
    with path.open("ab") as file:
        file.writelines([len(message).to_bytes(8, "little"), message])
        return file.tell()


def listed(journal: Journal) -> Iterator[tuple[int, Array, Sequence[bytes]]]:
    """Of a finished partition: a source, some of its rows, and their fields."""
    for source, consumed in enumerate(journal.checkpoint.consumed if journal.checkpoint else ()):
        if consumed.removed_bytes:
            cut_back(path := list_path(journal.folder, source), consumed.removed_bytes)
            with path.open("rb") as file:
                while size := int.from_bytes(file.read(8), "little"):
                    found = msgspec.msgpack.decode(file.read(size), type=Listed)
                    yield source, np.frombuffer(found.rows, ROW), found.fields


def place(path: str, record: int, after_byte: int) -> dict[str, Any]:
    """How removed.log says where a record is.

    >>> place("a.zip", 2 << 40 | 7, 0)
    {'input': 'a.zip', 'record': 7, 'member': 2}
    """
    member, record = member_of(record)
    found = {"input": path, "record": record}
    if member:
        found["member"] = member
    if after_byte:
        found["after_byte"] = after_byte
    return found


def origin_of(found: dict[str, Any]) -> str:
    """A `place` in words."""
    path = found["input"] + (f", member {found['member']}" if "member" in found else "")
    return origin(path, found["record"], found.get("after_byte", 0))
