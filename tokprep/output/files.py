"""Reading an output's files by name, from a disk or from a bucket."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from tokprep.arrays import FileArray
from tokprep.hashing import fingerprint
from tokprep.output.journal import JOURNAL
from tokprep.output.manifest import TOKENIZER
from tokprep.output.mirror import Mirror
from tokprep.output.plan import PLAN
from tokprep.settings import cache_root
from tokprep.storage.bucket import Bucket, Stat, locate_output, side_by_side
from tokprep.storage.durable import WORK, inside
from tokprep.storage.names import is_hidden
from tokprep.tables import Array
from tokprep.tokenization.resolved import Resolved, writing_to_cache

Location = str | os.PathLike[str] | Bucket

_BLOCK_BYTES = 4 << 20


class OutputFiles:
    """The plain case, a folder on a disk."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.location: Path | Bucket = folder

    def exists(self) -> bool:
        return self._folder.exists()

    def names(self) -> Iterator[str]:
        """Of all files that are not hidden."""
        for place, folders, names in os.walk(self._folder):
            folders[:] = (name for name in folders if not is_hidden(name))
            yield from (str(Path(place, name).relative_to(self._folder)) for name in names if not is_hidden(name))

    def size(self, name: str) -> int | None:
        return path.stat().st_size if (path := inside(self._folder, name)).exists() else None

    def array(self, name: str, dtype: np.dtype[Any], offset: int, count: int) -> FileArray:
        return FileArray(inside(self._folder, name), dtype, offset, count)

    @contextmanager
    def on_disk(self, names: Iterable[str]) -> Iterator[Path]:
        """A local folder with those of these files that the output has."""
        yield self._folder

    @contextmanager
    def journals_on_disk(self) -> Iterator[Path]:
        """The same for the plan and the journals."""
        yield self._folder

    def tokenizer(self) -> Resolved:
        return Resolved.open(inside(self._folder, TOKENIZER))


class BucketFiles(OutputFiles):
    """The bucket is listed once. What is read later is of that moment, or an error."""

    def __init__(self, bucket: Bucket) -> None:
        self.location = self._bucket = bucket

    @cached_property
    def _objects(self) -> dict[str, Stat]:
        return self._bucket.objects()

    def exists(self) -> bool:
        return bool(self._objects)

    def names(self) -> Iterator[str]:
        return (name for name in self._objects if not any(map(is_hidden, PurePosixPath(name).parts)))

    def size(self, name: str) -> int | None:
        return self._objects[name].size if name in self._objects else None

    def array(self, name: str, dtype: np.dtype[Any], offset: int, count: int) -> FileArray:
        return _ObjectArray(Path(name), dtype, offset, count, self._bucket, self._objects[name])

    @contextmanager
    def on_disk(self, names: Iterable[str]) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="tokprep-") as folder, self._bucket.named_for(copy := Path(folder)):
            self._download(names, copy)
            yield copy

    @contextmanager
    def journals_on_disk(self) -> Iterator[Path]:
        with self.on_disk([PLAN]) as copy:
            names = [name for name in self._objects if PurePosixPath(name).match(f"{WORK}/*/{JOURNAL}*")]
            mirror = Mirror(self._bucket, copy)
            mirror.note({name: self._objects[name].size for name in names})
            mirror.pull_work({(copy / name).parent for name in names})
            yield copy

    def tokenizer(self) -> Resolved:
        """Workers load it from its files at any time, so those go into the cache."""
        stats = {name: stat for name, stat in self._objects.items() if name.startswith(f"{TOKENIZER}/")}
        copy = cache_root() / "from-buckets" / fingerprint(stats)
        with writing_to_cache(), self._bucket.named_for(copy):
            if not Resolved.open_if_sound(copy / TOKENIZER):
                self._download(stats, copy)
            return Resolved.open(copy / TOKENIZER)

    def _download(self, names: Iterable[str], folder: Path) -> None:
        side_by_side(lambda name: self._bucket.download(name, inside(folder, name)), self._objects.keys() & names)


def files_at(location: Location) -> OutputFiles:
    return BucketFiles(found) if isinstance(found := locate_output(location), Bucket) else OutputFiles(found)


@dataclass(frozen=True)
class _ObjectArray(FileArray):
    """Its path is the object's name."""

    bucket: Bucket
    stat: Stat

    def __getitem__(self, items: slice) -> Array:
        start, stop = (self.offset + item * self.dtype.itemsize for item in items.indices(self.count)[:2])
        first = start - start % _BLOCK_BYTES
        blocks = (_block(self.bucket, str(self.path), self.stat, at) for at in range(first, stop, _BLOCK_BYTES))
        return np.frombuffer(b"".join(blocks)[start - first : max(stop - first, 0)], self.dtype)

    def map(self) -> Array:
        return self[:]


@lru_cache(8)
def _block(bucket: Bucket, name: str, stat: Stat, start: int) -> bytes:
    return bucket.read(name, range(start, start + _BLOCK_BYTES), stat.version)
