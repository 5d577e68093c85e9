"""The course of a build."""

import shutil
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from tokprep.building import changes
from tokprep.building.collect import collect
from tokprep.building.conclude import conclude
from tokprep.building.feed import Workshop
from tokprep.building.identity import check_same
from tokprep.building.pipeline import Pipeline
from tokprep.building.prepare import journals, prepare
from tokprep.building.publisher import Publisher
from tokprep.building.repair import missing_shards, repair
from tokprep.building.result import Result
from tokprep.building.setup import Setup
from tokprep.errors import TokprepError, few, log
from tokprep.output.durable import inside
from tokprep.output.journal import Journal
from tokprep.output.lock import Lock, part_lock
from tokprep.output.manifest import Manifest
from tokprep.output.plan import PLAN, Partition
from tokprep.reading.folder import Folder
from tokprep.runtime.pool import Pool
from tokprep.runtime.progress import Progress
from tokprep.settings import absolute
from tokprep.sources import Tokens

if TYPE_CHECKING:
    from tokprep.job import Job


def build(job: "Job", *, pour: bool = True) -> Result:
    """Without `pour`, do only what is left once others have run the parts."""
    folder, was_finished = job.folder, True
    if not (manifest := finished_copy(job)):
        setup = prepare(job)
        manifest = Manifest.load(folder)
        if not manifest or _missing_files(folder, manifest):
            was_finished = False
            for place, part in enumerate(parts_with_work(setup) if pour else ()):
                if not place:
                    announce(setup)
                _run_part(setup, part)
            found = journals(folder, setup.plan)
            if waiting := {
                item.part for item, one in zip(setup.plan.partitions, found, strict=True) if not _is_done(folder, one)
            }:
                return Result(folder=folder, tokens=None, documents=None, missing_parts=tuple(sorted(waiting)))
            if job.parts > 1 and not all(changes.look_unchanged(setup.plan, part) for part in range(job.parts)):
                changes.updated_plan(setup, finished=True)  # an input may have changed between one part and the next
            manifest = conclude(setup, found)
    if job.collect_dir:
        collect(folder, manifest, Path(absolute(job.collect_dir)))
    if job.reproduce:
        _compare(manifest, Folder.open(absolute(job.reproduce)))
    return Result(folder=folder, tokens=manifest.tokens, documents=manifest.documents, was_finished=was_finished)


def finished_copy(job: "Job") -> Manifest | None:
    """The manifest of a finished output that was copied without its hidden folder."""
    if job.overwrite or (job.folder / PLAN).exists() or not (manifest := Manifest.load(job.folder)):
        return None
    check_same(job, manifest.identity, manifest.config)
    if missing := _missing_files(job.folder, manifest):
        raise TokprepError(
            f"{job.folder} lacks {few(missing, 3)}, and has no journal. Build it again with overwrite=true."
        )
    return manifest


def parts_with_work(setup: Setup) -> list[int]:
    mine = (partition for partition in setup.plan.partitions if setup.job.part in (None, partition.part))
    return sorted({item.part for item in mine if not _is_done(setup.folder, Journal(item.work_folder(setup.folder)))})


def announce(setup: Setup) -> None:
    encoder = setup.encoder
    if any(not isinstance(item.source, Tokens) for item in setup.sources):
        if encoder.resolved.facts.warning:
            log.warning(encoder.resolved.facts.warning)
        if encoder.why_slow:
            log.info(f"Encoding with the reference engine, which is much slower than gigatoken: {encoder.why_slow}.")
    if setup.job.shuffle == "global" and (setup.job.max_tokens or setup.job.max_rows):
        log.info(
            "For a uniform sample, shuffle=global has to read the whole source first, however small the budget is."
        )
    if setup.job.seq_len and not setup.layout.row_tokens:
        log.info(f"sink={setup.job.sink.format} gets whole documents, which its trainer cuts: seq_len is only printed.")


def _is_done(folder: Path, journal: Journal) -> bool:
    return journal.finished and not missing_shards(folder, journal)


def _missing_files(folder: Path, manifest: Manifest) -> list[str]:
    """A file of the wrong size is not replaced unasked, nor passed off as finished."""
    paths = {name: inside(folder, name) for name in manifest.files}
    for name, file in (item for shard in manifest.shards for item in shard.files.items()):
        if paths[name].exists() and paths[name].stat().st_size != file.size:
            raise TokprepError(
                f"{paths[name]} has the wrong size. Delete it and run this command, which makes it again."
            )
    return [name for name, path in paths.items() if not path.exists()]


def _run_part(setup: Setup, part: int) -> None:
    spool = setup.spool(part)
    with part_lock(setup.folder, part) as lock:
        shutil.rmtree(spool, ignore_errors=True)
        spool.mkdir(parents=True)
        label = setup.folder.name + (f", part {part}" if setup.job.parts > 1 else "")
        try:
            with (
                Pool(setup.job.resources.worker_count, setup) as pool,
                Progress(label, shares_terminal=setup.job.resources.jobs > 1) as progress,
            ):
                _Part(Workshop(setup, pool, spool), part, lock, progress).run()
        finally:
            shutil.rmtree(spool, ignore_errors=True)


class _Part:
    """The partitions of one part, in turn."""

    def __init__(self, shop: Workshop, part: int, lock: Lock, progress: Progress) -> None:
        self._shop, self._lock, self._progress = shop, lock, progress
        self._partitions = [partition for partition in shop.setup.plan.partitions if partition.part == part]
        self._publisher = Publisher(shop, lock)
        self._total_bytes = sum(map(self._size, self._partitions))
        self._done_bytes = self._done_tokens = 0

    def run(self) -> None:
        # The next few are opened early, so that with `per_file` each worker has a file to read.
        opened: deque[tuple[Partition, Journal, Pipeline]] = deque()
        try:
            for partition in self._partitions:
                if pair := self._open(partition):
                    opened.append((partition, *pair))
                if len(opened) > len(self._shop.pool):
                    self._pour(*opened[0])
                    opened.popleft()
            while opened:
                self._pour(*opened[0])
                opened.popleft()
        except TokprepError:
            with suppress(TokprepError, OSError):
                self._publisher.advance(wait=True)  # the shards before a bad record are sound
            raise
        finally:
            for _, _, pipeline in opened:
                with suppress(OSError):
                    pipeline.close()
        self._publisher.advance(wait=True)

    def _open(self, partition: Partition) -> tuple[Journal, Pipeline] | None:
        journal = Journal(partition.work_folder(self._shop.setup.folder))
        journal.folder.mkdir(exist_ok=True)
        self._publisher.recover(partition, journal)
        repair(self._shop, partition, journal)
        if journal.checkpoint and journal.checkpoint.report:
            if not journal.finished:
                self._publisher.end_partition(journal)
            self._done_bytes += self._size(partition)
            return None
        if journal.checkpoint:
            log.info(f"Going on with {self._shop.setup.folder.name} after {len(journal.closed):,} finished shard(s).")
        return journal, Pipeline(self._shop, partition, journal.folder, journal.checkpoint)

    def _pour(self, partition: Partition, journal: Journal, pipeline: Pipeline) -> None:
        def on_step() -> None:
            self._publisher.advance()
            fraction = (self._done_bytes + pipeline.fraction * self._size(partition)) / self._total_bytes
            self._progress.update(self._done_tokens + pipeline.tokens_read, fraction)

        for checkpoint in pipeline.checkpoints(on_step):
            self._lock.check()
            journal.append(checkpoint)
            self._publisher.add(partition, journal, checkpoint.closed)
        self._publisher.end_partition(journal)
        self._done_bytes += self._size(partition)
        self._done_tokens += pipeline.tokens_read

    def _size(self, partition: Partition) -> int:
        """Its weight in the progress bar."""
        return 1 + (0 if partition.input is None else self._shop.setup.plan.inputs[partition.input].size)


def _compare(ours: Manifest, original: Folder) -> None:
    theirs = original.manifest
    pairs = zip(*(sorted(one.shards, key=lambda shard: shard.file) for one in (ours, theirs)), strict=False)
    first = next((mine.file for mine, other in pairs if mine.ids_xxh3 != other.ids_xxh3), None)
    if first or len(ours.shards) != len(theirs.shards):
        causes = ["the inputs have other sizes"] * (
            [file.size for file in ours.inputs] != [file.size for file in theirs.inputs]
        )
        causes += ["the tokenizer differs"] * (ours.tokenizer.hash != theirs.tokenizer.hash)
        raise TokprepError(
            f"The ids do not match those of {original.path}: {ours.tokens:,} tokens against {theirs.tokens:,}"
            f"{f', first differing in {first}' if first else ''}. "
            f"{' and '.join(causes).capitalize() or 'Compare the inputs and the two config.yaml files'}."
        )
