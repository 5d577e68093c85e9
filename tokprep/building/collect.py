"""`collect_dir`: the data files of several outputs in one folder, as hard links where possible, or else as copies."""

import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

import msgspec

from tokprep.errors import TokprepError, writing_to
from tokprep.hashing import checksum
from tokprep.output import kept
from tokprep.output.manifest import File, Manifest
from tokprep.storage.durable import WORK, inside

_RECORD = f"{WORK}/collected.json"
"""The files that were put elsewhere. It outlives `overwrite=true`, so that the new ones can take their places."""


def collect(folder: Path, manifest: Manifest, destination: Path) -> None:
    indexes = {name for shard in manifest.shards for name in (shard.index, shard.hashes, *kept.file_names(shard.index))}
    files = {name: file for shard in manifest.shards for name, file in shard.files.items() if name not in indexes}
    files |= {name: file for name, file in manifest.other_files.items() if name.partition("/")[0] in manifest.sets}
    wanted: dict[Path, tuple[Path, File]] = {}
    for name, file in files.items():
        # Every output has a train_000000, so such names get their folder's in front.
        is_generic = not manifest.mirrors_inputs and re.match("(train|val)[_./]", name)
        wanted[destination / (f"{folder.name}_{name}" if is_generic else name)] = inside(folder, name), file
    record: dict[str, File] = {}
    with suppress(OSError, msgspec.DecodeError):
        record = msgspec.json.decode((folder / _RECORD).read_bytes(), type=dict[str, File])
    with writing_to("the collected files' folder", destination, "collect_dir"):
        for path, file in ((Path(name), file) for name, file in record.items()):
            is_outdated = path not in wanted or wanted[path][1] != file
            if is_outdated and destination in path.parents and ".." not in path.parts and _has(path, file):
                path.unlink()
        for path, (original, file) in wanted.items():
            _place(original, file, path)
    if (updated := record | {str(path): file for path, (_, file) in wanted.items()}) != record:
        with suppress(OSError):  # a copy of an output, or one that is read-only, keeps no record
            (folder / _RECORD).write_bytes(msgspec.json.encode(updated))


def _place(original: Path, file: File, path: Path) -> None:
    if path.is_symlink() and (not path.exists() or path.samefile(original)):  # as the first release made them
        path.unlink()
    if path.exists():
        if not (path.samefile(original) or _has(path, file)):
            raise TokprepError(
                f"{original} is finished, but {path} is already there and belongs to something else. "
                "Remove it, or choose another collect_dir."
            )
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(original.resolve(), path)
    except FileExistsError:  # another job was quicker
        _place(original, file, path)
    except OSError:  # it is on another file system, or that has no hard links
        os.replace(shutil.copyfile(original, path.with_name(f".{path.name}.partial")), path)


def _has(path: Path, file: File) -> bool:
    return path.is_file() and path.stat().st_size == file.size and checksum(path) == file.xxh3
