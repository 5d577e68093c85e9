"""`grow=true`: a plan for higher limits, or for new files.

A higher limit takes each partition back to where the old one had no effect yet (`rewinding.py`). New files are a
generation, with partitions and shards of its own. Either way, what follows is an ordinary resume.
"""

import dataclasses
import os

from msgspec.structs import replace

from tokprep.building import changes
from tokprep.building.published import Published
from tokprep.building.rewinding import Change, Rewind, plan_rewind, start_over
from tokprep.errors import TokprepError, few, log
from tokprep.inputs import Input
from tokprep.output import lock
from tokprep.output.checkpoint import SPLITS
from tokprep.output.journal import Journal, journals
from tokprep.output.manifest import MANIFEST, Generation
from tokprep.output.plan import Plan
from tokprep.settings import flatten
from tokprep.sources import Files
from tokprep.spec.identity import Conflict, differences, identity_of, in_format, may_grow, updated_config
from tokprep.spec.resolved import ResolvedJob
from tokprep.spec.spec import LIMITS, Spec
from tokprep.storage.found import vanished
from tokprep.transforms.duplicates import ByKeys


def with_new_settings(spec: Spec, plan: Plan, *, is_finished: bool) -> Plan:
    """Unless they differ in more than growing allows. Until it is finished, `max_tokens` may also come down again."""
    changed = differences(spec, plan)
    refused = {key for key, pair in changed.items() if not may_grow(key, *pair)}
    if not changed or refused - (set() if is_finished else {"max_tokens"}):
        return plan
    identity = in_format(identity_of(spec), plan.format_version)
    return replace(plan, identity=identity, config=updated_config(plan.config, spec))


def grow(job: ResolvedJob, old: Plan, published: Published) -> ResolvedJob:
    """`job` has the plan from `with_new_settings`."""
    found, added = journals(job.folder, old), _new_files(job, old)
    is_finished = all(journal.finished for journal in found)
    if not (added and is_finished) and job.plan is old:
        return job
    plan = changes.updated_plan(job, finished=True)
    if added and is_finished and (generation := _next_generation(job, old, found)):
        plan, rewinds = _with_generation(job, plan, generation, added), []
        log.info(f"Adding {len(added):,} file(s) to {job.folder.name}.")
    elif job.plan is old:
        names = few((file.path for file in added), 3)
        log.warning(f"{job.folder.name} is at its limit, so it does not take {names}. Raise the limit too.")
        return job
    else:
        plan = _with_limits(job, plan)
        rewinds = _rewinds(dataclasses.replace(job, plan=plan), old, found, published)
    with lock.folder_lock(job.folder):
        if (current := Plan.load(job.folder)) != old:  # another part was quicker
            return dataclasses.replace(job, plan=current or plan)
        lock.check_none_runs(job.folder, lock.names(job.folder))
        published.remove([MANIFEST])
        for rewind in reversed(rewinds):  # until the plan is saved, the old command still finishes the folder
            rewind.carry_out(published)
        plan.save(job.folder)
    return dataclasses.replace(job, plan=plan)


def _new_files(job: ResolvedJob, old: Plan) -> list[Input]:
    """Those for a next generation. One of many parts leaves them to a command for the whole."""
    has_new_path = job.plan.identity.get("source.path") != old.identity.get("source.path")
    if not has_new_path and (old.sources[0].commit or job.spec.part is not None or not changes.takes_generations(job)):
        return []
    try:
        now = changes.files_now(job, 0)
    except (TokprepError, OSError):
        if job.plan is old:  # a finished output does not mind that its inputs are gone
            return []
        raise
    for file in old.inputs if has_new_path else ():
        if file.path not in now and (file.is_remote or os.path.exists(file.path)):
            raise Conflict(f"source.path no longer names {file.path}, which {job.folder} has read", "Name it too")
    known = {file.path for file in old.inputs}
    return [file for path, file in now.items() if path not in known] if changes.takes_generations(job) else []


def _next_generation(job: ResolvedJob, old: Plan, found: list[Journal]) -> Generation | None:
    """None if the files that are there have yet to be read to their end, or a limit leaves no room."""
    used, shards = dict.fromkeys(LIMITS, 0), dict.fromkeys(SPLITS, 0)
    for partition, journal in zip(old.partitions, found, strict=True):
        end = journal.checkpoint
        assert end and end.report
        if partition.validates is None and end.report.stopped_by:
            return None
        before = old.generations[partition.generation - 1].shards if partition.generation else {}
        for split, budget in end.budgets.items():
            used["max_tokens" if split == "train" else "val_tokens"] += sum(budget.taken)
            shards[split] = max(shards[split], before.get(split, 0) + end.shards[split].open_shard.number)
        if partition.validates is None:
            used["max_rows"] += end.shards["train"].written // (job.layout.row_tokens or 1)
            used["max_docs"] += end.report.counts[0].get("records", 0)
    if any((limit := getattr(job.spec, key)) and used[key] >= limit for key in LIMITS if key != "val_tokens"):
        return None
    return Generation(len(old.inputs), {key: old.config[key] for key in LIMITS}, used, shards)


def _with_generation(job: ResolvedJob, plan: Plan, generation: Generation, added: list[Input]) -> Plan:
    if isinstance(job.sources[0].stage, Files):
        added = Files.cut_like(added, [file.path for file in added])
    inputs, generations = [*plan.inputs, *added], [*plan.generations, generation]
    plan = replace(plan, inputs=inputs, sources=[replace(plan.sources[0], stop=len(inputs))], generations=generations)
    return replace(plan, partitions=plan.partitions + job.partitioning.partitions(plan)[len(plan.partitions) :])


def _with_limits(job: ResolvedJob, plan: Plan) -> Plan:
    """The shares stay, though a mended file may have another size now."""
    pairs = zip(plan.partitions, job.partitioning.partitions(plan), strict=True)
    return replace(plan, partitions=[replace(new, shares=old.shares) for old, new in pairs])


def _rewinds(job: ResolvedJob, old: Plan, found: list[Journal], published: Published) -> list[Rewind]:
    """This changes nothing but work files that are not in use."""
    changes.updated_plan(job, finished=False)  # the inputs have to be there before a shard is given up
    then, now = flatten(old.config), flatten(job.plan.config)
    more_epochs = any(key.endswith(".max_epochs") and value != now[key] for key, value in then.items())
    shares_keys = any(isinstance(link.transform, ByKeys) for link in job.transforms.chosen)
    rewinds: list[Rewind] = []
    for before, after, journal in zip(
        old.partitions, job.plan.partitions, found, strict=False
    ):  # `per_file` may have more
        if rewinds and shares_keys:  # an earlier partition may now be first to have some of its documents
            rewind: Rewind | None = start_over(job, journal)
        else:
            rewind = plan_rewind(job, journal, Change(before, after, more_epochs), published)
        if rewind:
            files = (file for share in after.shares for file in share.files(job.plan.inputs))
            for file in (file for file in files if file.stamp and not file.is_remote and not os.path.exists(file.path)):
                raise vanished(file)
            rewinds.append(rewind)
    return rewinds
