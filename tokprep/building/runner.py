"""The course of a build."""

from pathlib import Path
from typing import TYPE_CHECKING

from tokprep.building import changes
from tokprep.building.collect import collect
from tokprep.building.conclude import conclude
from tokprep.building.identity import check_same, reads_text
from tokprep.building.part import run_part
from tokprep.building.prepare import prepare
from tokprep.building.repair import missing_shards
from tokprep.building.reproduce import check_reproduced
from tokprep.building.result import Result
from tokprep.building.setup import Setup
from tokprep.errors import TokprepError, few, log
from tokprep.output.durable import inside
from tokprep.output.journal import Journal, journals
from tokprep.output.manifest import Manifest
from tokprep.output.plan import PLAN
from tokprep.reading.folder import Folder
from tokprep.settings import absolute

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
                run_part(setup, part)
            found = journals(folder, setup.plan)
            pairs = zip(setup.plan.partitions, found, strict=True)
            if waiting := {partition.part for partition, journal in pairs if not _is_done(folder, journal)}:
                return Result(folder=folder, tokens=None, documents=None, missing_parts=tuple(sorted(waiting)))
            if job.parts > 1 and not all(changes.look_unchanged(setup.plan, part) for part in range(job.parts)):
                changes.updated_plan(setup, finished=True)  # an input may have changed between one part and the next
            manifest = conclude(setup, found)
    if job.collect_dir:
        collect(folder, manifest, Path(absolute(job.collect_dir)))
    if job.reproduce:
        check_reproduced(manifest, Folder.open(absolute(job.reproduce)))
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
    if reads_text(setup.job):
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
