"""An output in a bucket, and the local folder in which it is made.

The bucket has the last word: the folder is filled from it at every start. Shards only go one way, and are deleted here
once they are there. Objects cannot be appended to, so a work file that grows is saved in pieces, named FILE@OFFSET.
"""

import os
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

import xxhash

from tokprep.hashing import checksum
from tokprep.output.journal import JOURNAL, ends_finished
from tokprep.output.manifest import CONFIG, MANIFEST, TOKENIZER
from tokprep.output.plan import PLAN
from tokprep.storage.bucket import Bucket, side_by_side
from tokprep.storage.durable import WORK, inside

_MOST_PIECE_BYTES = 32 << 20


class Mirror:
    def __init__(self, bucket: Bucket, folder: Path) -> None:
        self.bucket, self.folder = bucket, folder
        self.sizes: dict[str, int] = {}  # of the objects, as last listed, and of those that were put since
        self._work: dict[str, set[str]] = {}  # the same names, by work folder
        self._checksums: dict[str, str] = {}  # of the shared files, as the bucket has them

    def name_of(self, path: Path) -> str:
        return str(path.relative_to(self.folder))

    def refresh(self) -> None:
        self.sizes, self._work = {}, {}
        self.note({name: stat.size for name, stat in self.bucket.objects().items()})

    def note(self, sizes: Mapping[str, int]) -> None:
        self.sizes |= sizes
        for name in (name for name in sizes if name.startswith(f"{WORK}/")):
            self._work.setdefault(name.rpartition("/")[0], set()).add(name)

    def forget(self, names: Iterable[str]) -> list[str]:
        """Gives those that were there, for the caller to delete."""
        present = [name for name in dict.fromkeys(names) if self.sizes.pop(name, None) is not None]
        for name in present:
            self._work.get(name.rpartition("/")[0], set()).discard(name)
        return present

    def work_objects(self, work_folder: Path) -> list[str]:
        return sorted(self._work.get(self.name_of(work_folder), ()), key=place_of)

    def pull_shared(self) -> None:
        """Start afresh from the files that all parts share. Only a store stays, if it is of the same plan."""
        plan_before = checksum(self.folder / PLAN) if (self.folder / PLAN).exists() else None
        _remove(path for path in self.folder.glob("*") if path.name != WORK)
        _remove(path for path in self.folder.glob(f"{WORK}/*") if not path.name.startswith("store-"))
        self.refresh()
        names = [name for name in self.sizes if name in (PLAN, MANIFEST, CONFIG) or name.startswith(f"{TOKENIZER}/")]
        side_by_side(lambda name: self.bucket.download(name, inside(self.folder, name)), names)
        self._checksums = {name: checksum(self.folder / name) for name in names}
        if plan_before != self._checksums.get(PLAN, ""):
            _remove(self.folder.glob(f"{WORK}/store-*"))

    def has_same_plan(self) -> bool:
        """Whether the bucket's is still the one that was pulled or pushed."""
        return PLAN in self.sizes and xxhash.xxh3_64_hexdigest(self.bucket.read(PLAN)) == self._checksums.get(PLAN)

    def unpushed(self) -> list[str]:
        """The shared files that differ from the bucket's, with the plan first and the manifest last."""
        paths = (path for top in self.folder.iterdir() if top.name != WORK for path in (top, *top.rglob("*")))
        names = sorted((self.name_of(path) for path in paths if path.is_file()), key=MANIFEST.__eq__)
        return [
            name
            for name in [PLAN, *names]
            if name not in self.sizes or checksum(self.folder / name) != self._checksums.get(name)
        ]

    def push_shared(self) -> None:
        if not (self.folder / MANIFEST).exists():  # files were added to a finished output
            self.bucket.delete(self.forget([MANIFEST]))
        for name in self.unpushed():
            self.bucket.upload(name, path := self.folder / name)
            self._checksums[name] = checksum(path)
            self.note({name: path.stat().st_size})

    def pull_work(self, work_folders: Iterable[Path]) -> None:
        side_by_side(self._pull_work_folder, work_folders)

    def _pull_work_folder(self, folder: Path) -> None:
        shutil.rmtree(folder, ignore_errors=True)
        names = self.work_objects(folder)
        for name in (name for name in names if "@" not in name):
            self.bucket.download(name, inside(self.folder, name))
        for name in () if ends_finished(folder / JOURNAL) else (name for name in names if "@" in name):
            file_name, offset = place_of(name)
            folder.mkdir(parents=True, exist_ok=True)
            with inside(self.folder, file_name).open("ab") as file:
                if offset <= file.tell():  # or else those before it are deleted, as it is of a shard that is done
                    file.truncate(offset)
                    file.write(self.bucket.read(name))


def place_of(name: str) -> tuple[str, int]:
    """The file to which an object belongs, and where in it. A whole file comes before any piece."""
    file, _, offset = name.partition("@")
    return file, int(offset) if offset.isdigit() else -1


def pieces(name: str, start: int, stop: int) -> dict[str, int]:
    """The objects that hold a stretch of a file, with their sizes."""
    return {f"{name}@{at}": min(_MOST_PIECE_BYTES, stop - at) for at in range(start, stop, _MOST_PIECE_BYTES)}


def save_pieces(bucket: Bucket, folder: Path, sizes: Mapping[str, int]) -> None:
    for name, size in sizes.items():
        file_name, offset = place_of(name)
        with (folder / file_name).open("rb") as file:
            bucket.write(name, os.pread(file.fileno(), size, offset))


def _remove(paths: Iterable[Path]) -> None:
    for path in list(paths):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
