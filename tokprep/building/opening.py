"""Opening a folder for a job: begin it, or check that it is this job's and bring its plan up to date."""

import dataclasses
import json
import os
from pathlib import Path

from msgspec.structs import replace

from tokprep.building import changes, earlier, growing
from tokprep.building.clearing import check_nothing_in_the_way, clear, load_if_sound
from tokprep.building.extras import write_extras
from tokprep.building.planning import plan_job
from tokprep.building.published import Published
from tokprep.chat.settings import ChatSettings
from tokprep.errors import TokprepError, log
from tokprep.output.journal import journals
from tokprep.output.lock import folder_lock
from tokprep.output.manifest import MANIFEST, TOKENIZER, Manifest
from tokprep.output.plan import Plan
from tokprep.settings import flatten
from tokprep.spec.encoding import choose_tokenizer, make_encoder, make_layout
from tokprep.spec.identity import Conflict, check_same, config_of, updated_config
from tokprep.spec.resolved import ResolvedJob
from tokprep.spec.spec import Spec
from tokprep.storage.durable import WORK
from tokprep.tokenization.resolved import Resolved

_STORE_WORTH_KEEPING_BYTES = 256 << 20


def open_folder(spec: Spec, folder: Path, published: Published | None = None) -> ResolvedJob:
    published = published or Published(folder)
    stored = load_if_sound(Plan.load, folder) if spec.overwrite else Plan.load(folder)
    if stored and not spec.overwrite:
        try:
            return _resume(spec, folder, stored, published)
        except Conflict:
            # An attempt that failed before it made anything is in nobody's way.
            if spec.part is not None or _has_made_something(folder, stored):
                raise
    job = plan_job(spec, folder)
    if spec.grow and not (stored or spec.output_dir):
        log.warning("Other limits give another default folder, so this one is new. To grow one, name it in output_dir.")
    _check_inputs_are_elsewhere(job)
    if not (folder / WORK).exists() and not (spec.overwrite and Manifest.load(folder)):
        check_nothing_in_the_way(folder)
    with folder_lock(folder):
        if (current := load_if_sound(Plan.load, folder)) == stored or current is None:
            published.before_clearing()
            clear(folder)
            job.plan.save(folder)
            write_extras(job)
            return job
    return _resume(spec, folder, current, published)  # another part was quicker


def open_as_planned(spec: Spec, folder: Path) -> ResolvedJob:
    """For one of many tasks: it lists nothing, writes nothing, and needs no network."""
    if not (plan := Plan.load(folder)):
        raise TokprepError(f"{folder} was removed while its tasks were waiting. Run the command again.")
    return _with_plan(spec, folder, plan, is_one_of_many=True)


def _with_plan(spec: Spec, folder: Path, plan: Plan, *, is_one_of_many: bool) -> ResolvedJob:
    check_same(spec, folder, plan)
    tokenizer = Resolved.open_if_sound(folder / TOKENIZER)
    if not (tokenizer and tokenizer.is_current and is_one_of_many):  # a node may be offline
        tokenizer = _current_tokenizer(spec, folder, plan, tokenizer)
    if plan.format_version == 1 and tokenizer.correction and not spec.part:
        log.warning(
            f"{folder} was begun in format 1, where this tokenizer can give other ids than AutoTokenizer for a few "
            "texts, such as runs of dashes. It keeps those. For exact ids, build again with overwrite=true."
        )
    encoder = make_encoder(spec, tokenizer.uncorrected() if plan.format_version == 1 else tokenizer)
    return ResolvedJob(spec, folder, encoder, make_layout(spec, plan.tokenizer.name, encoder), plan)


def _resume(spec: Spec, folder: Path, old: Plan, published: Published) -> ResolvedJob:
    plan = growing.with_new_settings(spec, old, is_finished=(folder / MANIFEST).exists()) if spec.grow else old
    job = _with_plan(spec, folder, plan, is_one_of_many=spec.part is not None)
    _check_damage_rules(spec, folder, old)
    if spec.part is None:
        earlier.check_unchanged(job)
    if spec.grow:
        old = (job := growing.grow(job, old, published)).plan
    finished, plan = (folder / MANIFEST).exists(), old
    # One of a thousand parts lists nothing, as long as its own files look as they did.
    if spec.part is None or not changes.look_unchanged(old, spec.part):
        plan = changes.updated_plan(job, finished=finished)
    grown = len(plan.partitions) > len(old.partitions)
    if grown or not finished:
        plan = replace(plan, config=updated_config(old.config, spec))  # `source.on_error` may have changed
    job = dataclasses.replace(job, plan=plan)
    if (plan != old and os.access(folder, os.W_OK)) or not finished or grown:
        with folder_lock(folder):
            if grown:
                (folder / MANIFEST).unlink(missing_ok=True)
            if plan != old:
                plan.save(folder)
            write_extras(job)
    return job


def _has_made_something(folder: Path, plan: Plan) -> bool:
    return (
        (folder / MANIFEST).exists()
        or any(folder.glob("index/*"))
        or any(journal.has_progress for journal in journals(folder, plan))
        or sum(path.stat().st_size for path in folder.glob(f"{WORK}/store-*/*/*")) > _STORE_WORTH_KEEPING_BYTES
    )


def _check_damage_rules(spec: Spec, folder: Path, plan: Plan) -> None:
    """They may be loosened to get past a refusal, but not so that a record already read would fare otherwise."""
    before = flatten(plan.config)
    for key, now in flatten(config_of(spec)).items():
        if key.endswith((".max_document_bytes", ".on_error")) and now != (then := before.get(key, now)):
            consumed = [one for last in journals(folder, plan) if last.checkpoint for one in last.checkpoint.consumed]
            has_skipped, has_replaced = (
                any(one.damaged for one in consumed),
                any("replaced" in one.notes for one in consumed),
            )
            if key.endswith(".on_error"):
                differs = (now == "replace" and has_skipped) or (then == "replace" and has_replaced)
            else:
                differs = now < then or has_skipped
            if differs:
                raise Conflict(f"{folder} was begun with {key}={then}, which decides what is skipped")


def _current_tokenizer(spec: Spec, folder: Path, plan: Plan, saved: Resolved | None) -> Resolved:
    try:
        name, resolved = choose_tokenizer(spec)
    except TokprepError:
        if saved and ((folder / MANIFEST).exists() or saved.is_current):
            return saved
        raise
    facts, then = resolved.facts, plan.tokenizer
    if (facts.hash, facts.eos_id, facts.bos_id) != (then.hash, then.eos_id, then.bos_id):
        raise Conflict(
            f"The tokenizer {name} has changed since {folder} was begun ({then.hash[:8]}, now {facts.hash[:8]})",
            "Restore its files, revision and library versions",
        )
    if then.chat_template and ChatSettings.of(resolved).fingerprint != then.chat_template:
        raise Conflict(f"The chat template has changed since {folder} was begun", "Restore it")
    return resolved


def _check_inputs_are_elsewhere(job: ResolvedJob) -> None:
    """A source that is a folder or a glob would not find its files again, once they are inside an output."""
    named = json.dumps(job.plan.config["source"])
    for file in job.plan.inputs:
        if file.path.startswith(f"{job.folder}/") and (json.dumps(file.path) not in named or job.spec.overwrite):
            raise TokprepError(f"The input {file.path} is inside the output folder. Choose another output_dir.")
