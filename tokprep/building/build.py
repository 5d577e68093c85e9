"""The course of a build: open the folder, run the parts that have work, and finish."""

import shutil
from dataclasses import replace
from pathlib import Path

from tokprep.building import changes
from tokprep.building.collect import collect
from tokprep.building.destination import Destination
from tokprep.building.finishing import finish
from tokprep.building.part import run_part
from tokprep.building.repair import missing_shards
from tokprep.building.reproduce import check_reproduced
from tokprep.building.result import Result
from tokprep.errors import TokprepError, few, log, visible
from tokprep.hashing import checksum
from tokprep.output.folder import Folder
from tokprep.output.journal import Journal, damaged, journals
from tokprep.output.manifest import MANIFEST, Manifest
from tokprep.output.plan import PLAN
from tokprep.settings import absolute
from tokprep.spec.identity import check_same
from tokprep.spec.resolved import EARLIER_KEYS, ResolvedJob
from tokprep.spec.spec import Spec, reads_text
from tokprep.storage.durable import WORK, inside

_ONLY_WHILE_BUILDING = ("store-*", "spill-*", f"{EARLIER_KEYS}*", "tasks")
_LARGEST_CHECKED_BYTES = 64 << 20  # at every start; a longer list of records goes by its size


def build(spec: Spec, destination: Destination, *, runs_parts: bool = True) -> Result:
    """Without `runs_parts`, do only what is left once others have run them."""
    folder, location, was_finished = destination.folder, destination.location, True
    if not (manifest := finished_copy(spec, destination)):
        job = destination.open(spec)
        manifest = Manifest.load(folder)
        if not manifest or _files_to_remake(destination, manifest):
            was_finished = False
            for place, part in enumerate(parts_with_work(job, destination) if runs_parts else ()):
                if not place:
                    announce(job)
                run_part(job, part, destination)
            # Only the last part to end reads all journals.
            waiting = destination.unfinished_parts(job.plan) if spec.part is not None else []
            if waiting := (waiting if not manifest else []) or _parts_not_done(job, destination, None):
                return Result(folder=location, tokens=None, documents=None, missing_parts=tuple(waiting))
            if spec.parts > 1 and not all(changes.look_unchanged(job.plan, part) for part in range(spec.parts)):
                changes.updated_plan(job, finished=True)  # an input may have changed between one part and the next
            for leftover in (path for name in _ONLY_WHILE_BUILDING for path in folder.glob(f"{WORK}/{name}")):
                shutil.rmtree(leftover, ignore_errors=True)
            with destination.finishing():
                manifest = finish(job, journals(folder, job.plan))
            if spec.grow and runs_parts and spec.part is None:  # new files may have waited for the others to be read
                return replace(build(replace(spec, overwrite=False), destination), was_finished=False)
    if spec.collect_dir:
        collect(folder, manifest, Path(absolute(spec.collect_dir)))
    if spec.reproduce:
        check_reproduced(manifest, Folder.open(spec.reproduce))
    return Result(folder=location, tokens=manifest.tokens, documents=manifest.documents, was_finished=was_finished)


def finished_copy(spec: Spec, destination: Destination) -> Manifest | None:
    """The manifest of a finished output that was copied without its hidden folder."""
    folder = destination.folder
    if spec.overwrite or (folder / PLAN).exists() or not (manifest := Manifest.load(folder)):
        return None
    check_same(spec, folder, manifest)
    if lost := _files_to_remake(destination, manifest):
        raise TokprepError(
            f"{folder} has lost all or part of {few(lost, 3)}, and has no journal. "
            "Copy it again, or build it again with overwrite=true."
        )
    return manifest


def parts_with_work(job: ResolvedJob, destination: Destination) -> list[int]:
    return _parts_not_done(job, destination, job.spec.part)


def announce(job: ResolvedJob) -> None:
    spec, encoder = job.spec, job.encoder
    for warning in [*(warning for source in job.plan.sources for warning in source.warnings), *job.warnings]:
        log.warning(visible(warning))
    if reads_text(spec):
        if encoder.resolved.facts.warning:
            log.warning(encoder.resolved.facts.warning)
        if encoder.why_slow:
            log.info(f"Encoding with the reference engine, which is much slower than a fast one: {encoder.why_slow}.")
    if job.shuffle.reads_everything and (spec.max_tokens or spec.max_rows):
        log.info(
            "For a uniform sample, shuffle=global has to read the whole source first, however small the budget is."
        )
    if spec.val_per_source and not spec.val_tokens and (spec.max_tokens or spec.max_rows or spec.max_docs):
        log.info("Without val_tokens, val_per_source has to read each source to its end, however small the budget is.")
    if spec.seq_len and not job.layout.row_tokens:
        log.info(f"sink={spec.sink.format} gets whole documents, which its trainer cuts: seq_len is only printed.")


def _parts_not_done(job: ResolvedJob, destination: Destination, only: int | None) -> list[int]:
    parts, was_finished = set(), (job.folder / MANIFEST).exists()
    for partition in (partition for partition in job.plan.partitions if only in (None, partition.part)):
        journal = Journal(partition.work_folder(job.folder))
        if was_finished and not journal.finished:
            raise damaged(journal.path)
        if not journal.finished or missing_shards(destination, journal):
            parts.add(partition.part)
    return sorted(parts)


def _files_to_remake(destination: Destination, manifest: Manifest) -> list[str]:
    """A shard of the wrong size is not replaced unasked, nor passed off as finished. The small files are replaced."""
    sizes = {name: destination.size(name) for name in manifest.files}
    for name, file in (item for shard in manifest.shards for item in shard.files.items()):
        if sizes[name] not in (None, file.size):
            raise TokprepError(
                f"{destination.location}/{name} has the wrong size. "
                "Delete it and run this command, which makes it again."
            )
    lost = [name for name, size in sizes.items() if size is None]
    for name, file in manifest.other_files.items():
        path = inside(destination.folder, name)
        is_checked = path.exists() and file.size <= _LARGEST_CHECKED_BYTES
        if sizes[name] not in (None, file.size) or (is_checked and checksum(path) != file.xxh3):
            log.info(f"{destination.location}/{name} is not as it was written.")
            lost.append(name)
    return lost
