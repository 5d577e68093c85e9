"""Getting a folder ready for a job: begin it, or check that it is this job's and bring its plan up to date."""

import json
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from tokprep.building import changes
from tokprep.building.extras import write_extras
from tokprep.building.identity import Conflict, check_same, config_of
from tokprep.building.planning import make_plan
from tokprep.building.setup import Setup, choose_tokenizer, make_encoder, make_layout, report_tokenizer
from tokprep.errors import TokprepError, few, log
from tokprep.output import durable
from tokprep.output.journal import journals
from tokprep.output.lock import Busy, folder_lock, running_parts
from tokprep.output.manifest import CONFIG, MANIFEST, SKIPPED, TOKENIZER, Manifest
from tokprep.output.plan import PLAN, Plan
from tokprep.settings import flatten
from tokprep.tokenization.resolved import Resolved

if TYPE_CHECKING:
    from tokprep.job import Job

_SHARD_NAME = re.compile(r"(train|val)((_\d+)+\..*|\.bin)")


def prepare(job: "Job") -> Setup:
    stored = Plan.load(job.folder)
    if stored and not job.overwrite:
        try:
            return _resume(job, stored)
        except Conflict:
            # An attempt that failed before it made anything is in nobody's way.
            if job.part is not None or any(journal.has_progress for journal in journals(job.folder, stored)):
                raise
    setup = fresh_setup(job)
    _check_inputs_are_elsewhere(setup)
    if not (job.folder / durable.WORK).exists() and not (job.overwrite and Manifest.load(job.folder)):
        _check_nothing_in_the_way(job.folder)
    with folder_lock(job.folder):
        if (current := Plan.load(job.folder)) == stored or current is None:
            _clear(job.folder, stored)
            setup.plan.save(job.folder)
            write_extras(setup)
            return setup
    return _resume(job, current)  # another part was quicker


def fresh_setup(job: "Job") -> Setup:
    """Resolve and list everything, and write nothing."""
    name, resolved = choose_tokenizer(job)
    encoder = make_encoder(job, resolved)
    layout = make_layout(job, name, encoder)
    return Setup(job, job.folder, encoder, layout, make_plan(job, report_tokenizer(name, encoder, layout), layout))


def _resume(job: "Job", plan: Plan) -> Setup:
    folder = job.folder
    check_same(job, plan.identity, plan.config)
    _check_size_limits(job, plan)
    finished = (folder / MANIFEST).exists()
    encoder = make_encoder(job, _tokenizer(job, plan, finished))
    setup = Setup(job, folder, encoder, make_layout(job, plan.tokenizer.name, encoder), plan)
    # One of a thousand tasks lists nothing, as long as its own files look as they did.
    if job.part is None or not changes.look_unchanged(plan, job.part):
        setup.plan = changes.updated_plan(setup, finished=finished)
    grown = len(setup.plan.partitions) > len(plan.partitions)
    if grown or not finished:
        setup.plan = replace(setup.plan, config=config_of(job))  # `source.on_error` may have changed
    if (setup.plan != plan and os.access(folder, os.W_OK)) or not finished or grown:
        with folder_lock(folder):
            if grown:
                (folder / MANIFEST).unlink(missing_ok=True)
            if setup.plan != plan:
                setup.plan.save(folder)
            write_extras(setup)
    return setup


def _check_size_limits(job: "Job", plan: Plan) -> None:
    """The limit may be raised to get past a refusal, but not so that a record already read would fare otherwise."""
    before = flatten(plan.config)
    for key, limit in flatten(config_of(job)).items():
        if key.endswith(".max_document_bytes") and limit != before.get(key, limit):
            checkpoints = (journal.checkpoint for journal in journals(job.folder, plan) if journal.checkpoint)
            if limit < before[key] or any(ledger.damage_count for last in checkpoints for ledger in last.ledgers):
                raise Conflict(f"{job.folder} was begun with {key}={before[key]}, which decides what is skipped")


def _tokenizer(job: "Job", plan: Plan, finished: bool) -> Resolved:
    saved = Resolved.open_if_sound(job.folder / TOKENIZER)
    if saved and saved.is_current and job.part is not None:  # a node may be offline
        return saved
    try:
        name, resolved = choose_tokenizer(job)
    except TokprepError:
        if saved and (finished or saved.is_current):
            return saved
        raise
    facts, then = resolved.facts, plan.tokenizer
    if (facts.hash, facts.eos_id, facts.bos_id) != (then.hash, then.eos_id, then.bos_id):
        raise Conflict(
            f"The tokenizer {name} has changed since {job.folder} was begun ({then.hash[:8]}, now {facts.hash[:8]})",
            "Restore its files, revision and library versions",
        )
    return resolved


def _check_inputs_are_elsewhere(setup: Setup) -> None:
    """A source that is a folder or a glob would not find its files again, once they are inside an output."""
    named = json.dumps(setup.plan.config["source"])
    for file in setup.plan.inputs:
        if file.path.startswith(f"{setup.folder}/") and (json.dumps(file.path) not in named or setup.job.overwrite):
            raise TokprepError(f"The input {file.path} is inside the output folder. Choose another output_dir.")


def _check_nothing_in_the_way(folder: Path) -> None:
    names = sorted(os.listdir(folder)) if folder.exists() else []
    found = [name for name in names if name in (MANIFEST, CONFIG, SKIPPED, TOKENIZER) or _SHARD_NAME.fullmatch(name)]
    if found and not (folder / durable.WORK).exists():  # or else another part has just begun
        raise TokprepError(f"{folder} holds {few(found, 3)}, which tokprep did not write. Choose another output_dir.")


def _clear(folder: Path, plan: Plan | None) -> None:
    """Remove what tokprep wrote, and nothing else. The lists of it go last, in case this is interrupted."""
    manifest = Manifest.load(folder) if not plan else None
    if not (plan or manifest):
        return
    if plan and running_parts(folder, {partition.part for partition in plan.partitions}):
        raise Busy(f"Another job is writing {folder}. Wait for it, or choose another output_dir.")
    shards = manifest.shards if manifest else []
    shards += [shard for journal in (journals(folder, plan) if plan else ()) for shard in journal.shards]
    paths = [durable.inside(folder, name) for shard in shards for name in shard.files]
    if paths:
        log.info(f"Removing the earlier output in {folder}.")
    if plan:
        (folder / MANIFEST).unlink(missing_ok=True)
    saved = Resolved.open_if_sound(durable.inside(folder, TOKENIZER))
    for path in [*paths, folder / CONFIG, folder / SKIPPED, *(saved.paths if saved else ())]:
        path.unlink(missing_ok=True)
        for parent in path.relative_to(folder).parents[:-1]:
            with suppress(OSError):  # it holds something else
                (folder / parent).rmdir()
    for work in durable.inside(folder, durable.WORK).iterdir():
        if work.is_dir() and work.name != "locks":
            shutil.rmtree(work)
    (folder / (PLAN if plan else MANIFEST)).unlink()
