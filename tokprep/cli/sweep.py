"""A sweep: check its jobs, hand the unfinished work to Hydra's launcher, and end with a table."""

import re
import shutil
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra._internal.core_plugins.basic_launcher import BasicLauncher
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf

from tokprep.building import Result
from tokprep.building.assigning import assign_encoding
from tokprep.building.build import announce, build, finished_copy, parts_with_work
from tokprep.cli import summary
from tokprep.cli.launch import SweepJob, Task, launch, queued_parts
from tokprep.cli.task import describe_failure, make_job, show_messages
from tokprep.config.arguments import quoted
from tokprep.config.composed import PHASE_KEY
from tokprep.describing import describe
from tokprep.errors import TokprepError, explained, few, log
from tokprep.hashing import fingerprint
from tokprep.job import Job, destination_of, location_of
from tokprep.output import lock
from tokprep.spec.resolved import ResolvedJob
from tokprep.spec.spec import reads_text


def run_sweep(sweeper: Any, arguments: list[str]) -> None:
    show_messages()
    logs = Path(sweeper.config.hydra.sweep.dir)
    entries = _entries(sweeper, arguments)
    builds = [entry for entry in entries if entry.job and entry.action == "build"]
    _check_folders_differ(builds)
    in_turn = isinstance(sweeper.launcher, BasicLauncher)
    for entry in builds if not in_turn else ():
        with _recorded(entry):
            _prepare(entry, sweeper.launcher)
    with _shared_cache(builds if in_turn else []):
        if not in_turn and any(entry.action != "build" for entry in entries):  # the other actions are quick
            launcher = BasicLauncher()
            launcher.setup(
                hydra_context=sweeper.hydra_context, task_function=sweeper.launcher.task_function, config=sweeper.config
            )
            sweeper.launcher = launcher
        launch(sweeper.launcher, entries, logs)
    for entry in builds if not in_turn else ():
        if entry.job and not entry.outcome.error:
            with _recorded(entry):
                entry.outcome.findings = summary.findings(_conclude(entry.job))
    _print_table(entries, as_json=sweeper.config.json)
    if failed := sum(bool(entry.outcome.error) for entry in entries):
        raise TokprepError(f"{failed} of {summary.plural(len(entries), 'job')} failed.")


def _entries(sweeper: Any, arguments: list[str]) -> list[SweepJob]:
    loader = sweeper.hydra_context.config_loader
    (combinations,) = sweeper.split_arguments(OverridesParser.create(loader).parse_overrides(arguments), None)
    uses = Counter(override for overrides in combinations for override in overrides)
    entries = []
    for overrides in combinations:
        varying = [
            override.replace("'", "").lstrip("+") for override in overrides if uses[override] < len(combinations)
        ]
        entries.append(entry := SweepJob(overrides, " ".join(varying) or "job"))
        config = loader.load_sweep_config(sweeper.config, overrides)  # a mistyped key is one for the whole sweep
        config.hydra.job.num = config.hydra.job.id = len(entries) - 1
        HydraConfig.instance().set_config(config)
        with _recorded(entry):
            entry.action, entry.job = config.action, make_job(config, overrides)
            entry.overrides = overrides + _pinned(config)
            entry.phases = [[Task()]]
    if len({entry.outcome.error for entry in entries}) == 1 and (error := entries[0].outcome.error):
        raise TokprepError(error)
    return entries


def _pinned(config: DictConfig) -> list[str]:
    """A launcher numbers tasks and not jobs, and starts them later. So what Hydra and the clock tell is fixed here."""
    unresolved: Any = OmegaConf.to_container(config)
    keys = [
        key for key, value in unresolved.items() if isinstance(value, str) and re.search(r"\$\{(hydra|now):", value)
    ]
    return [f"++{key}={quoted(config[key]) if isinstance(config[key], str) else config[key]}" for key in keys]


@contextmanager
def _recorded(entry: SweepJob) -> Iterator[None]:
    """One job's failure does not stop the others."""
    try:
        with explained():
            yield
    except Exception as error:
        entry.outcome.error, entry.phases = describe_failure(error), []


def _check_folders_differ(builds: list[SweepJob]) -> None:
    seen: dict[Path, SweepJob] = {}
    for entry in builds:
        assert entry.job
        other = seen.setdefault(entry.job.folder, entry)
        assert other.job
        if other is not entry and (None in (entry.job.part, other.job.part) or entry.job.part == other.job.part):
            key = entry.name.partition("=")[0]
            raise TokprepError(
                f"The jobs {other.name} and {entry.name} would share the folder {location_of(entry.job)}. "
                f"Leave output_dir out, or put what varies into it, as in 'output_dir=out/${{{key}}}'."
            )


def _prepare(entry: SweepJob, launcher: Any) -> None:
    """List the source and resolve the tokenizer here, once. What is neither finished nor under way becomes tasks."""
    assert entry.job
    entry.phases, folder = [], entry.job.folder
    try:
        with destination_of(entry.job).in_use() as destination:
            if finished_copy(entry.job, destination):
                return
            if (busy := _busy_parts(launcher, folder)) and entry.job.overwrite:
                raise lock.Busy(
                    f"Tasks are running or queued for {folder}. Wait for them or cancel them, then overwrite it."
                )
            job = destination.open(entry.job)
            parts = parts_with_work(job, destination)
        if busy and (None in busy or entry.job.resources.tasks > 1):
            busy = set(parts)
        if running := [part for part in parts if part in busy]:
            log.info(f"Still running or queued in {folder.name}, and not started again: part {few(running, 20)}.")
        if parts := [part for part in parts if part not in busy]:
            announce(job)
            entry.phases = _phases(job, parts)
    except TokprepError as error:
        print(f"error: {entry.name}: {error}", file=sys.stderr)  # at once: the others may queue for hours
        raise


def _busy_parts(launcher: Any, folder: Path) -> set[int | None]:
    """None stands for all."""
    return queued_parts(launcher, folder) | set(map(lock.part_of, lock.running(folder, lock.names(folder))))


def _phases(job: ResolvedJob, parts: list[int]) -> list[list[Task]]:
    """The last phase is an ordinary build of each part. With tasks, the others leave it little to do."""
    tasks, is_spread = job.spec.resources.tasks, job.spec.resources.tasks > 1

    def build_part(part: int) -> Task:
        overrides = [f"part={part}", "overwrite=false", *["resources.tasks=1"] * is_spread]
        return Task(overrides, f"part {part}" * (job.spec.parts > 1), None if is_spread else part)

    def phase(name: str, count: int) -> list[Task]:
        return [Task([f"+{PHASE_KEY}={name}/{task}", "overwrite=false"], f"{name} {task}") for task in range(count)]

    phases = (
        [phase("encode", assign_encoding(job, tasks)), phase("order", 1), phase("write", tasks)] if is_spread else []
    )
    return [*filter(None, phases), [build_part(part) for part in parts]]


@contextmanager
def _shared_cache(builds: list[SweepJob]) -> Iterator[None]:
    """Jobs that differ only after the tokenizer share a cache for as long as the sweep lasts."""
    groups: dict[str, list[SweepJob]] = {}
    for entry in builds:
        job = entry.job
        if job and not job.cache_dir and reads_text(job):
            groups.setdefault(fingerprint(describe([job.source, job.tokenizer, job.transform])), []).append(entry)
    folders = []
    for first, *others in (group for group in groups.values() if len(group) > 1):
        assert first.job
        name = ".tokprep-sweep-" + fingerprint([str(entry.job and entry.job.folder) for entry in (first, *others)])[:12]
        beside = location.parent if isinstance(location := location_of(first.job), Path) else Path("outputs").absolute()
        folders.append((first.job.resources.scratch_folder or beside) / name)
        for entry in (first, *others):
            entry.phases = [[Task([f"cache_dir={quoted(str(folders[-1]))}"])]]
    try:
        yield
    finally:
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)


def _conclude(job: Job) -> Result:
    """The last part to finish writes the manifest. This covers the case that it was killed just then."""
    with destination_of(job).in_use() as destination:
        result = build(replace(job, overwrite=False), destination, runs_parts=False)
    if result.missing_parts and job.part is None:
        state = "is still running or queued" + ", or has new files to take" * job.grow
        raise TokprepError(f"Part {few(result.missing_parts, 20)} {state}. Run the same command when it has ended.")
    return result


def _print_table(entries: list[SweepJob], *, as_json: bool) -> None:
    if as_json:
        summary.print_json(
            [{"job": entry.name, "error": entry.outcome.error, **(entry.outcome.findings or {})} for entry in entries]
        )
        return
    columns = _BUILD_COLUMNS
    if all(entry.action == "plan" for entry in entries):
        from tokprep.cli.views import PLAN_COLUMNS as columns
    rows: list[list[object]] = [["job", *columns]]
    for entry in entries:
        if error := entry.outcome.error:
            rows.append([entry.name, "failed: " + error.replace("\n", " ")])
        else:
            rows.append([entry.name, *(cell(entry.outcome.findings) for cell in columns.values())])
    print("\n" + summary.aligned(rows), flush=True)


_BUILD_COLUMNS: dict[str, Any] = {
    "tokens": lambda found: "" if found.get("tokens") is None else f"{found['tokens']:,}",
    "output": lambda found: summary.shown(found["folder"]),
}
