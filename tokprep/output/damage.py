"""The damaged records that a partition has skipped, from which skipped.log is made."""

import gzip
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from tokprep.output.journal import Journal
from tokprep.output.raw import lost


def list_path(work_folder: Path, source: int) -> Path:
    return work_folder / f"damage-{source}.gz"


def cut_back(path: Path, size: int) -> None:
    if size and (not path.exists() or path.stat().st_size < size):
        raise lost(path)
    if path.exists():
        os.truncate(path, size)


def append(path: Path, lines: Iterable[str]) -> int:
    """Gives the file's size."""
    with path.open("ab") as file:
        file.write(gzip.compress(_encode(lines), compresslevel=1))
        return file.tell()


def listed(journal: Journal) -> Iterator[bytes]:
    """The text of a finished partition's lists."""
    for source, consumed in enumerate(journal.checkpoint.consumed if journal.checkpoint else ()):
        for checkpoint in journal.checkpoints() if consumed.damaged else ():
            yield _encode(checkpoint.consumed[source].damage)
        if consumed.damage_bytes:
            cut_back(path := list_path(journal.folder, source), consumed.damage_bytes)
            with gzip.open(path) as file:
                yield from file


def _encode(lines: Iterable[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode()
