"""The work files that only grow: the lists of damaged and of removed records, and dedup's keys.

Each is an `AppendLog`. A checkpoint stores its length, and a job that resumes cuts it back to that. When a job
finishes, skipped.log and removed.log are made from the two lists.
"""

import gzip
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from tokprep.errors import TokprepError
from tokprep.output.index import origin
from tokprep.storage import durable
from tokprep.storage.archives import member_of
from tokprep.storage.store import WORK
from tokprep.tables import Array

KEY_LOGS = f"{WORK}/owners"
"""The folder with a log of keys for each transform that finds duplicates. All partitions share them."""

LIST_SUFFIXES = (".gz", ".list")
"""The lists end in these. They stay when their partition is finished, so that its logs can be made again."""

ORIGIN = np.dtype([("input", "<u4"), ("record", "<u8"), ("after_byte", "<u8")])
REMOVAL = np.dtype([("origin", ORIGIN), ("removed_by", "u1"), ("match", "<u8"), ("owner", ORIGIN)])
"""A removed document. If it is a duplicate, `owner` is its first occurrence."""

_SIZE_BYTES = 8


class AppendLog:
    """A work file to which a job appends, from the length that its last checkpoint has committed."""

    def __init__(self, path: Path, size: int) -> None:
        """Cut the file back to `size` bytes. It is created by the first `append`."""
        self.path = path
        self.size = size
        stored_size = path.stat().st_size if path.exists() else 0
        if stored_size < size:
            raise lost(path)
        if stored_size > size:
            os.truncate(path, size)

    def append(self, content: bytes | memoryview) -> None:
        """Write at this log's own end, wherever the file ends. The caller syncs it before the next checkpoint."""
        is_new = not self.path.exists()
        if is_new:
            self.path.parent.mkdir(exist_ok=True)
        with open(os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.seek(self.size)
            self.size += file.write(content)
        if is_new:
            durable.sync_existing([self.path.parent, self.path.parent.parent])


def lost(path: Path) -> TokprepError:
    """Return the error for a work file that lacks committed bytes."""
    return TokprepError(f"The work file {path} was deleted or cut short. Start again with overwrite=true.")


def key_log_name(transform: int) -> str:
    """Return the name of the log of keys of the transform with this number."""
    return f"{KEY_LOGS}/{transform}"


def damage_path(work_folder: Path, source: int) -> Path:
    """Return the path of a source's list of damaged records. It is gzip, with a member for each `append_damage`."""
    return work_folder / f"damage-{source}.gz"


def append_damage(log: AppendLog, lines: Iterable[str]) -> None:
    log.append(gzip.compress(encode_lines(lines), compresslevel=1))


def read_damage(log: AppendLog) -> Iterator[bytes]:
    if log.size:
        with gzip.open(log.path) as file:
            yield from file


def encode_lines(lines: Iterable[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode()


class Removals(NamedTuple):
    """Some removed documents."""

    rows: Array  # Of the type `REMOVAL`.
    fields: Sequence[bytes]  # The kept fields of each, as a line of JSON.
    rules: Sequence[bytes] = ()  # The rule by which each was removed, or nothing. It is empty if none has a rule.


class _StoredRemovals(msgspec.Struct, array_like=True, omit_defaults=True):
    rows: bytes
    fields: list[bytes]
    rules: list[bytes] = []


def removals_path(work_folder: Path, source: int) -> Path:
    """Return the path of a source's list of removed documents. It holds MessagePack arrays, each after its size."""
    return work_folder / f"removed-{source}.list"


def append_removals(log: AppendLog, removals: Removals) -> None:
    message = msgspec.msgpack.encode(
        _StoredRemovals(removals.rows.tobytes(), list(removals.fields), list(removals.rules))
    )
    log.append(len(message).to_bytes(_SIZE_BYTES, "little") + message)


def read_removals(log: AppendLog) -> Iterator[Removals]:
    if log.size:
        with log.path.open("rb") as file:
            while size := int.from_bytes(file.read(_SIZE_BYTES), "little"):
                stored = msgspec.msgpack.decode(file.read(size), type=_StoredRemovals)
                yield Removals(np.frombuffer(stored.rows, REMOVAL), stored.fields, stored.rules)


def origin_fields(path: str, record: int, after_byte: int) -> dict[str, Any]:
    """Return the fields by which removed.log says where a record is.

    >>> origin_fields("a.zip", 2 << 40 | 7, 0)
    {'input': 'a.zip', 'record': 7, 'member': 2}
    """
    member, record = member_of(record)
    fields = {"input": path, "record": record}
    if member:
        fields["member"] = member
    if after_byte:
        fields["after_byte"] = after_byte
    return fields


def origin_in_words(fields: dict[str, Any]) -> str:
    """Describe a record from its `origin_fields`.

    >>> origin_in_words({"input": "a.zip", "record": 7, "member": 2})
    'a.zip, member 2, record 7'
    """
    path = f"{fields['input']}, member {fields['member']}" if "member" in fields else fields["input"]
    return origin(path, fields["record"], fields.get("after_byte", 0))
