"""`action=verify`: is an output still what was written? It needs nothing but the folder."""

import re
from collections.abc import Callable, Iterable
from functools import partial
from itertools import starmap
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from tokprep.actions.recheck import recheck
from tokprep.actions.unfinished import shards_so_far, unfinished_plan
from tokprep.arrays import npy_header
from tokprep.errors import TokprepError, explained, first_line
from tokprep.hashing import checksum
from tokprep.output import index
from tokprep.output.files import Location, OutputFiles, files_at
from tokprep.output.folder import Folder
from tokprep.output.manifest import MANIFEST, File, Shard
from tokprep.runtime import Resources
from tokprep.runtime.backlog import Backlog
from tokprep.runtime.pool import Pool
from tokprep.sinks.stored import has_ids, id_blocks, sink_of
from tokprep.storage.durable import inside
from tokprep.tables import PADDING

_SHARD_NAME = re.compile(r"(train|val)_\d+")


class Problem(msgspec.Struct, frozen=True):
    file: str
    problem: str


class Verdict(msgspec.Struct, frozen=True, kw_only=True):
    folder: str
    sound: bool
    files: int  # that were checked
    sample: str  # what was encoded again, in words
    problems: list[Problem]

    def __bool__(self) -> bool:
        return self.sound


def verify(folder: Location, *, workers: int | str = "auto", trust_remote_code: bool = False) -> Verdict:
    """Check every file of an output, and encode a sample of its documents again. A fault is no exception."""
    with explained():
        output = files_at(folder)
        files, problems, sample = _check(output, Resources(workers=workers).worker_count, trust_remote_code)
    return Verdict(folder=str(output.location), sound=not problems, files=files, sample=sample, problems=problems)


def _check(output: OutputFiles, workers: int, trust_remote_code: bool) -> tuple[int, list[Problem], str]:
    if plan := unfinished_plan(output):
        files = {name: file for shard in shards_so_far(output, plan) for name, file in shard.files.items()}
        problems = _in_workers(workers, partial(_check_files, output), ({name: file} for name, file in files.items()))
        return len(files), [*problems, Problem(MANIFEST, "is missing: the output is unfinished")], "not tried"
    folder = Folder.open(output.location)
    manifest = folder.manifest
    with folder.files.on_disk([MANIFEST]) as copy:
        if not manifest.is_sealed((copy / MANIFEST).read_bytes()):
            return 1, [Problem(MANIFEST, "is not as it was written")], "not tried"
    problems = _in_workers(workers, partial(_check_shard, folder), manifest.shards)
    problems += _check_files(folder.files, manifest.other_files) + _strays(folder)
    if problems:
        return len(manifest.files) + 1, problems, "not tried, as files are bad"
    sample, differing = recheck(folder, workers, trust_remote_code)
    return len(manifest.files) + 1, list(starmap(Problem, differing)), sample


def _in_workers(workers: int, check: Callable[[Any], list[Problem]], items: Iterable[Any]) -> list[Problem]:
    with Pool(workers, check) as pool:
        backlog, found = Backlog[None](pool), list[Any]()
        for item in items:
            backlog.add(None, [pool.call(check, item)])
            found += backlog.finished()
        return [problem for _, (problems,) in [*found, *backlog.finished(wait=True)] for problem in problems]


def _check_files(output: OutputFiles, files: dict[str, File]) -> list[Problem]:
    with output.on_disk(files) as copy:
        return [Problem(name, problem) for name, file in files.items() if (problem := _check_file(copy, name, file))]


def _check_file(folder: Path, name: str, expected: File) -> str | None:
    try:
        if not (path := inside(folder, name)).is_file():
            return "is missing"
        if (size := path.stat().st_size) != expected.size:
            return f"has {size:,} bytes, and should have {expected.size:,}"
        return None if checksum(path) == expected.xxh3 else "has the wrong checksum"
    except TokprepError:
        return "leads out of the folder"
    except OSError as error:
        return f"cannot be read ({error.strerror})"


def _check_shard(output: Folder, shard: Shard) -> list[Problem]:
    with output.on_disk(shard) as folder:
        problems = _check_files(folder.files, shard.files)
        for name, check in ((shard.index, _check_index), (shard.file, _check_header), (shard.file, _check_ids)):
            try:
                if not problems and (problem := check(folder, shard)):
                    problems.append(Problem(name, problem))
            except Exception as error:  # whatever a library makes of a bad file
                problems.append(Problem(name, f"cannot be read ({first_line(error)})"))
    return problems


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
    if not (sink := sink_of(folder)).describes_itself or (ids := folder.ids(shard)) is None:
        return None
    width = np.dtype(folder.manifest.dtype).itemsize
    if not (file := sink.open_file(ids.path, width)):
        return "has no header or index that its trainer would know"
    if (file.ids.offset, len(file.ids), file.ids.dtype.itemsize) != (shard.offset, shard.length, width):
        return "has a header or index that disagrees with the manifest"
    if file.ends is not None and not np.array_equal(file.ends, folder.segments(shard).map()["end"]):
        return "has an index whose documents are not those that were written"
    return None


def _check_ids(folder: Folder, shard: Shard) -> str | None:
    if not has_ids(folder):
        return None
    count, size = 0, folder.manifest.tokenizer.size
    for block in id_blocks(folder, shard):
        if len(block) and not 0 <= block.min() <= block.max() < size:
            return f"has ids from {block.min():,} to {block.max():,}, and the tokenizer only {size:,}"
        count += len(block)
    return None if count == shard.length else f"has {count:,} ids, and should have {shard.length:,}"


def _strays(folder: Folder) -> list[Problem]:
    """Files that a trainer's glob would take for shards."""
    shards = folder.manifest.shards if sink_of(folder).is_read_by_glob else []
    suffixes = tuple({Path(shard.file).suffix for shard in shards})
    return [
        Problem(name, "looks like a shard, but is not in the manifest")
        for name in sorted(set(folder.files.names()).difference(folder.manifest.files))
        if name.endswith(suffixes) or _SHARD_NAME.match(Path(name).name)
    ]
