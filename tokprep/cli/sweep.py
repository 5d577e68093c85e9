"""Runs a sweep (`-m`): checks its jobs, gives the unfinished work to Hydra's launcher, and ends with a table.

Hydra's basic launcher runs whole jobs in turn, in this process. Any other launcher gets tasks, by way of `launch`. For
those, this process first brings each output's plan up to date, and afterwards concludes each build.
"""

import os
import re
import shutil
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hydra._internal.core_plugins.basic_launcher import BasicLauncher
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf

from tokprep.building import Result
from tokprep.building.apply import Attempt
from tokprep.building.build import conclude
from tokprep.building.launches import OwnLaunch, withdraw_if_idle
from tokprep.building.task_status import Outcome, new_task_folders, read_outcome
from tokprep.cli import summary
from tokprep.cli.launch import Build, TaskRunner
from tokprep.cli.task import describe_failure, make_job, run_job, show_messages
from tokprep.config.arguments import quoted
from tokprep.errors import TokprepError, explained, few, visible
from tokprep.hashing import fingerprint
from tokprep.job import Job, location_of, store_of
from tokprep.jobspec.settings import reads_text
from tokprep.output.describing import describe
from tokprep.output.manifest import Manifest
from tokprep.pipeline.counts import REMOVED
from tokprep.storage.locate import open_store


@dataclass
class SweepJob:
    """One combination of a sweep's arguments."""

    overrides: list[str]
    name: str  # The arguments that vary, such as "lang=fr".
    heading: str = ""  # The line above what the job prints. It is empty if there is nothing to tell apart.
    prints_result: bool = False  # Whether the job prints its own result. Otherwise only the table has it.
    action: str = "build"
    job: Job | None = None  # It is None if the settings were refused.
    outcome: Outcome = field(default_factory=Outcome)


_Build = tuple[SweepJob, Job]

_BUILD_COLUMNS: dict[str, Callable[[Any], str]] = {
    "tokens": lambda findings: "" if findings.get("tokens") is None else f"{findings['tokens']:,}",
    "output": lambda findings: summary.shown(findings["folder"]),
}


def run_sweep(sweeper: Any, arguments: list[str]) -> None:
    """Run every combination of the arguments. One job's failure does not stop the others."""
    show_messages()
    logs = Path(sweeper.config.hydra.sweep.dir)
    entries = _make_entries(sweeper, arguments)
    builds = [(entry, entry.job) for entry in entries if entry.job and entry.action == "build"]
    _check_folders_differ(builds)
    if isinstance(sweeper.launcher, BasicLauncher):
        with _shared_cache(builds):
            _run_in_turn(sweeper, entries, logs)
    else:
        _run_as_tasks(sweeper, builds, logs)
        _run_in_turn(sweeper, [entry for entry in entries if entry.action != "build"], logs)  # These are quick.
    failed = sum(bool(entry.outcome.error) for entry in entries)
    if failed or len(entries) > 1 or not entries[0].prints_result:
        _print_table(entries, as_json=sweeper.config.json)
    if failed:
        raise TokprepError(f"{failed} of {summary.plural(len(entries), 'job')} failed.")


def _make_entries(sweeper: Any, arguments: list[str]) -> list[SweepJob]:
    """Compose each combination's job. If all fail with the same error, raise it once."""
    loader = sweeper.hydra_context.config_loader
    (combinations,) = sweeper.split_arguments(OverridesParser.create(loader).parse_overrides(arguments), None)
    uses = Counter(override for overrides in combinations for override in overrides)
    entries = []
    for number, overrides in enumerate(combinations):
        varying = [override for override in overrides if uses[override] < len(combinations)]
        name = " ".join(override.replace("'", "").lstrip("+") for override in varying)
        entry = SweepJob(overrides, name or "job")
        entries.append(entry)
        config = loader.load_sweep_config(sweeper.config, overrides)  # A mistyped key ends the whole sweep here.
        config.hydra.job.num = number
        config.hydra.job.id = number
        HydraConfig.instance().set_config(config)
        with _recording_failure(entry):
            entry.action = config.action
            entry.prints_result = config.action != "plan" and not config.json
            if len(combinations) > 1 and entry.prints_result:
                entry.heading = f"Job {number + 1} of {len(combinations)}: {entry.name}"
            entry.job = make_job(config, overrides)
            entry.overrides = overrides + _pinned_overrides(config)
    errors = {entry.outcome.error for entry in entries}
    if len(errors) == 1 and None not in errors:
        raise TokprepError(*errors)
    return entries


def _pinned_overrides(config: DictConfig) -> list[str]:
    """Fix the values that depend on Hydra's job number or on the clock. A task would resolve them otherwise."""
    unresolved: Any = OmegaConf.to_container(config)
    overrides = []
    for key, template in unresolved.items():
        if isinstance(template, str) and re.search(r"\$\{(hydra|now):", template):
            value = config[key]
            overrides.append(f"++{key}={quoted(value) if isinstance(value, str) else value}")
    return overrides


@contextmanager
def _recording_failure(entry: SweepJob) -> Iterator[None]:
    """Make an error the outcome of one job, which then goes no further."""
    try:
        with explained():
            yield
    except Exception as error:
        entry.outcome.error = describe_failure(error)


def _check_folders_differ(builds: list[_Build]) -> None:
    """Refuse two jobs with the same folder, unless they are different parts of one output."""
    first_by_folder: dict[str, _Build] = {}
    for entry, job in builds:
        first_entry, first_job = first_by_folder.setdefault(os.path.realpath(job.folder), (entry, job))
        are_other_parts = None not in (job.part, first_job.part) and job.part != first_job.part
        if first_entry is not entry and not are_other_parts:
            key = entry.name.partition("=")[0]
            raise TokprepError(
                f"The jobs {first_entry.name} and {entry.name} would share the folder {location_of(job)}. "
                f"Leave output_dir out, or put what varies into it, as in 'output_dir=out/${{{key}}}'."
            )


def _run_in_turn(sweeper: Any, entries: list[SweepJob], logs: Path) -> None:
    """Run jobs one after the other, in this process."""
    launcher = BasicLauncher()
    launcher.setup(hydra_context=sweeper.hydra_context, task_function=run_job, config=sweeper.config)
    folders = new_task_folders(logs)
    for entry in entries:
        if not entry.outcome.error:
            with _recording_failure(entry):
                _print_heading(entry)
                folder = next(folders)
                overrides = [*entry.overrides, f"hydra.sweep.subdir={folder.name}"]
                launcher.launch([overrides], initial_job_idx=int(folder.name))
                entry.outcome = read_outcome(folder) or Outcome(error=f"It left no outcome in {folder}.")


def _run_as_tasks(sweeper: Any, builds: list[_Build], logs: Path) -> None:
    """Prepare each build, run the tasks of all of them, and conclude each."""
    started = time.monotonic()
    prepared: dict[int, Build] = {}  # By index in `builds`.
    attempts = [Attempt(store_of(job)) for _, job in builds]
    with OwnLaunch(logs) as launch:
        runner = TaskRunner(sweeper.launcher, launch, logs)
        # All commands claim their outputs in the same order, so no two of them can wait for each other.
        for index in sorted(range(len(builds)), key=lambda index: str(location_of(builds[index][1]))):
            entry, job = builds[index]
            with _recording_failure(entry):
                prepared[index] = runner.prepare(job, entry.overrides, attempts[index])
            if entry.outcome.error:  # The other jobs may queue for hours before the table comes.
                print(f"error: {entry.name}: {entry.outcome.error}", file=sys.stderr)
        prepared = dict(sorted(prepared.items()))
        runner.run(list(prepared.values()))

    for index, build in prepared.items():
        entry, job = builds[index]
        if build.failure:
            entry.outcome = build.failure
        else:
            with _recording_failure(entry):
                result = _conclude(job)
                entry.outcome.findings = summary.findings(result)
                entry.prints_result &= build.has_tasks
                if entry.prints_result:
                    _print_heading(entry)
                    print(summary.summarize(job, result, time.monotonic() - started), flush=True)
    for (entry, _), attempt in zip(builds, attempts, strict=True):
        if entry.outcome.error and not entry.outcome.was_killed:  # A killed job keeps even a little work.
            withdraw_if_idle(attempt)


def _print_heading(entry: SweepJob) -> None:
    if entry.heading:
        print(f"\n{visible(entry.heading)}", flush=True)


def _conclude(job: Job) -> Result:
    store = store_of(job)
    with store.working():
        result = conclude(job, store)
    if result.missing_parts and job.part is None:
        state = "is still running, or has new files to take" if job.grow else "is still running"
        raise TokprepError(f"Part {few(result.missing_parts, 20)} {state}. Run the same command when it has ended.")
    return result


@contextmanager
def _shared_cache(builds: list[_Build]) -> Iterator[None]:
    """Let jobs that differ only after the tokenizer share a `cache_dir`, for as long as the sweep lasts."""
    groups: dict[str, list[_Build]] = {}
    for entry, job in builds:
        if not job.cache_dir and reads_text(job):
            encoding = fingerprint(describe([job.source, job.tokenizer, job.transform]))
            groups.setdefault(encoding, []).append((entry, job))
    folders = []
    for group in (group for group in groups.values() if len(group) > 1):
        folder = _cache_folder([job for _, job in group])
        folders.append(folder)
        for entry, _ in group:
            entry.overrides = [*entry.overrides, f"cache_dir={quoted(str(folder))}"]
    try:
        yield
    finally:
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)


def _cache_folder(jobs: list[Job]) -> Path:
    """Return a hidden folder for some jobs' cache, in the scratch folder or else beside the first output."""
    location = location_of(jobs[0])
    beside_output = location.parent if isinstance(location, Path) else Path("outputs").absolute()
    name = ".tokprep-sweep-" + fingerprint([str(job.folder) for job in jobs])[:12]
    return (jobs[0].resources.scratch_folder or beside_output) / name


def _removed_share(findings: Any) -> str:
    """Show the share of its documents that the transforms remove from a planned or finished output."""
    if "folder_state" in findings:
        all_totals = [source["totals"] or {} for source in findings["sources"]]
        removed = sum(count for totals in all_totals for key, count in totals.items() if key.startswith(REMOVED))
        documents = sum(totals.get("read", 0) for totals in all_totals)
        if any(None in source["removed"].values() for source in findings["sources"]):  # A sample has too few copies.
            return f"{removed / documents:.1%} and copies" if removed else "unknown"
    elif manifest := Manifest.read(open_store(findings["folder"])):
        removed = sum(sum(source.removed.values()) for source in manifest.sources)
        documents = sum(source.documents_before_transforms for source in manifest.sources)
    else:
        return ""
    return f"{removed / documents:.1%}" if documents else "unknown"


def _print_table(entries: list[SweepJob], *, as_json: bool) -> None:
    if as_json:
        results = [
            {"job": entry.name, "error": entry.outcome.error, **(entry.outcome.findings or {})} for entry in entries
        ]
        summary.print_json(results)
        return
    columns = _BUILD_COLUMNS
    if all(entry.action == "plan" for entry in entries):
        from tokprep.cli.views import PLAN_COLUMNS

        columns = PLAN_COLUMNS
    if any(entry.job and entry.job.transform for entry in entries):
        columns = {"removed": _removed_share} | columns
    rows: list[list[object]] = [["job", *columns]]
    for entry in entries:
        if entry.outcome.error:
            rows.append([entry.name, "failed: " + entry.outcome.error.replace("\n", " ")])
        else:
            rows.append([entry.name, *(cell(entry.outcome.findings) for cell in columns.values())])
    print("\n" + summary.aligned(rows), flush=True)
