"""`action=verify`: is an output still what was written? It needs nothing but the folder."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tokprep.actions.recheck import recheck
from tokprep.actions.unfinished import shards_so_far, unfinished_plan
from tokprep.arrays import npy_header
from tokprep.batch import PADDING
from tokprep.errors import TokprepError, first_line
from tokprep.hashing import checksum
from tokprep.output import index
from tokprep.output.durable import inside
from tokprep.output.manifest import MANIFEST, File, Manifest, Shard
from tokprep.reading.bare import open_token_file
from tokprep.reading.folder import Folder
from tokprep.runtime.pool import Group, Pool
from tokprep.sources.names import is_hidden

Problem = tuple[str, str]
"""A file, and what is wrong with it."""

_SELF_DESCRIBING = ("npy", "llmc", "megatron", "datatrove", "olmo")
_SHARD_NAME = re.compile(r"(train|val)_\d+")


def verify(path: Path, workers: int, trust_remote_code: bool) -> dict[str, Any]:
    if plan := unfinished_plan(path):
        files = {name: file for shard in shards_so_far(path, plan) for name, file in shard.files.items()}
        with Pool(workers, path) as pool:
            problems = _gather(pool, _check_files, [{name: file} for name, file in files.items()])
        return _findings(path, len(files), [*problems, (MANIFEST, "is missing: the output is unfinished")], "not tried")
    folder = Folder.open(path)
    manifest = folder.manifest
    if not manifest.is_sealed((path / MANIFEST).read_bytes()):
        return _findings(path, 1, [(MANIFEST, "is not as it was written")], "not tried")
    with Pool(workers, folder) as pool:
        problems = _gather(pool, _check_shard, manifest.shards)
    problems += next(_check_files(path, manifest.other_files)) + _strays(path, manifest)
    sample = "not tried, as files are bad"
    if not problems:
        sample, problems = recheck(folder, workers, trust_remote_code)
    return _findings(path, len(manifest.files) + 1, problems, sample)


def _findings(path: Path, files: int, problems: list[Problem], sample: str) -> dict[str, Any]:
    listed = [{"file": name, "problem": problem} for name, problem in problems]
    return {"folder": str(path), "sound": not problems, "files": files, "sample": sample, "problems": listed}


def _gather(pool: Pool, check: Any, items: list[Any]) -> list[Problem]:
    problems: list[Problem] = []
    for start in range(0, len(items), 16 * len(pool)):
        tasks = [pool.submit(Group(), check, item) for item in items[start : start + 16 * len(pool)]]
        problems += [problem for task in tasks for problem in pool.next(task)]
    return problems


def _check_files(folder: Path, files: dict[str, File]) -> Iterator[list[Problem]]:
    problems = []
    for name, expected in files.items():
        try:
            if not (path := inside(folder, name)).is_file():
                problems.append((name, "is missing"))
            elif (size := path.stat().st_size) != expected.size:
                problems.append((name, f"has {size:,} bytes, and should have {expected.size:,}"))
            elif checksum(path) != expected.xxh3:
                problems.append((name, "has the wrong checksum"))
        except TokprepError:
            problems.append((name, "leads out of the folder"))
        except OSError as error:
            problems.append((name, f"cannot be read ({error.strerror})"))
    yield problems


def _check_shard(folder: Folder, shard: Shard) -> Iterator[list[Problem]]:
    problems = next(_check_files(folder.path, shard.files))
    for name, check in ((shard.index, _check_index), (shard.file, _check_header), (shard.file, _check_ids)):
        try:
            if not problems and (problem := check(folder, shard)):
                problems.append((name, problem))
        except Exception as error:  # whatever a library makes of a bad file
            problems.append((name, f"cannot be read ({first_line(error)})"))
    yield problems


def _check_index(folder: Folder, shard: Shard) -> str | None:
    segments, reached = folder.segments(shard), 0
    with segments.path.open("rb") as file:
        if file.read(index.HEADER_BYTES) != npy_header(index.SEGMENT, shard.segments):
            return "has the wrong header"
    for block in segments.blocks():
        if (np.diff(block["end"].astype(np.int64), prepend=reached) <= 0).any():
            return "has segments out of order"
        if ((block["input"] >= len(folder.manifest.inputs)) & (block["input"] != PADDING)).any():
            return "names an input that the manifest does not have"
        reached = int(block["end"][-1])
    return None if reached == shard.length else f"ends at token {reached:,}, and the shard at {shard.length:,}"


def _check_header(folder: Folder, shard: Shard) -> str | None:
    """Open the file as a trainer would, without the manifest."""
    if folder.manifest.format not in _SELF_DESCRIBING:
        return None
    file, width = open_token_file(inside(folder.path, shard.file), None), np.dtype(folder.manifest.dtype).itemsize
    if (file.ids.offset, len(file.ids), file.ids.dtype.itemsize) != (shard.offset, shard.length, width):
        return "has a header or index that disagrees with the manifest"
    if file.ends is not None and not np.array_equal(file.ends, folder.segments(shard).map()["end"]):
        return "has an index whose documents are not those that were written"
    return None


def _check_ids(folder: Folder, shard: Shard) -> str | None:
    if not folder.has_ids:
        return None
    count, size = 0, folder.manifest.tokenizer.size
    for block in folder.id_blocks(shard):
        if len(block) and not 0 <= block.min() <= block.max() < size:
            return f"has ids from {block.min():,} to {block.max():,}, and the tokenizer only {size:,}"
        count += len(block)
    return None if count == shard.length else f"has {count:,} ids, and should have {shard.length:,}"


def _strays(folder: Path, manifest: Manifest) -> list[Problem]:
    """Files that a trainer's glob would take for shards."""
    suffixes = () if manifest.format == "torch" else tuple({Path(shard.file).suffix for shard in manifest.shards})
    listed, strays = manifest.files, []
    for place, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not is_hidden(name))
        for name in sorted(names):
            relative = str(Path(place, name).relative_to(folder))
            if relative not in listed and not is_hidden(name) and (name.endswith(suffixes) or _SHARD_NAME.match(name)):
                strays.append((relative, "looks like a shard, but is not in the manifest"))
    return strays
