"""`collect_dir` gathers the data files of several outputs in one folder, as hard links or else as copies."""

import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

import msgspec

from tokprep.errors import TokprepError, writing_to
from tokprep.hashing import checksum
from tokprep.output.manifest import File, Manifest
from tokprep.output.sidecars import sidecars_of
from tokprep.storage.store import WORK, inside

_RECORD = f"{WORK}/collected.json"
"""The files that were collected, by path. It outlives `overwrite=true`, so that the new ones can replace them."""


def collect(folder: Path, manifest: Manifest, destination: Path) -> None:
    """Put an output's files for trainers into `destination`, and remove those that an older build of it put there."""
    files = _files_for_trainers(manifest)
    names = {destination / _collected_name(name, folder, manifest): name for name in files}
    wanted = {str(path): files[name] for path, name in names.items()}
    record: dict[str, File] = {}
    with suppress(OSError, msgspec.DecodeError):
        record = msgspec.json.decode((folder / _RECORD).read_bytes(), type=dict[str, File])

    with writing_to("the collected files' folder", destination, "collect_dir"):
        for recorded_path, file in record.items():
            path = Path(recorded_path)
            is_in_destination = destination in path.parents and ".." not in path.parts
            if wanted.get(recorded_path) != file and is_in_destination and _has_content(path, file):
                path.unlink()
        for path, name in names.items():
            _link_or_copy(inside(folder, name), files[name], path)
    if record | wanted != record:
        with suppress(OSError):  # A copy of an output, or one that is read-only, keeps no record.
            (folder / _RECORD).write_bytes(msgspec.json.encode(record | wanted))


def _files_for_trainers(manifest: Manifest) -> dict[str, File]:
    """Return the shards' files without the index, and the lists of shards that some formats have."""
    files: dict[str, File] = {}
    for shard in manifest.shards:
        index_names = [name for sidecar, name in sidecars_of(shard).items() if not sidecar.is_for_trainers]
        files |= {name: file for name, file in shard.files.items() if name not in index_names}
    for name, file in manifest.other_files.items():
        top_folder = name.split("/")[0]
        if top_folder in manifest.sets:  # As for train/index.json.
            files[name] = file
    return files


def _collected_name(name: str, folder: Path, manifest: Manifest) -> str:
    """Put the output's name in front of a name such as train_000000, which every output has."""
    is_generic = not manifest.mirrors_inputs and re.match("(train|val)[_./]", name)
    return f"{folder.name}_{name}" if is_generic else name


def _link_or_copy(original: Path, file: File, path: Path) -> None:
    """Make `path` a hard link to `original`, or else a copy. Leave it alone if it already has that content."""
    # The first release made symbolic links. One that is broken, or that leads to the original, is replaced.
    if path.is_symlink() and (not path.exists() or path.samefile(original)):
        path.unlink()
    if path.exists():
        if not (path.samefile(original) or _has_content(path, file)):
            raise TokprepError(
                f"{original} is finished, but {path} is already there and belongs to something else. "
                "Remove it, or choose another collect_dir."
            )
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(original.resolve(), path)
    except FileExistsError:  # Another job was quicker.
        _link_or_copy(original, file, path)
    except OSError:  # The two are on different file systems, or on one without hard links.
        draft = path.with_name(f".{path.name}.partial")
        shutil.copyfile(original, draft)
        os.replace(draft, path)


def _has_content(path: Path, file: File) -> bool:
    return path.is_file() and path.stat().st_size == file.size and checksum(path) == file.xxh3
