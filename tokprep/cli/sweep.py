"""A sweep: check its jobs, hand the unfinished work to Hydra's launcher, and end with a table."""

import shutil
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec
from hydra._internal.core_plugins.basic_launcher import BasicLauncher
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString

from tokprep.building import Result
from tokprep.building.identity import reads_text
from tokprep.building.prepare import prepare
from tokprep.building.runner import announce, build, finished_copy, parts_with_work
from tokprep.cli import cluster, summary
from tokprep.cli.config import make_job
from tokprep.cli.task import OUTCOME, Outcome, describe_failure, show_messages
from tokprep.errors import TokprepError, explained, few, log
from tokprep.hashing import fingerprint
from tokprep.job import Job
from tokprep.output.lock import running_parts
from tokprep.settings import describe


@dataclass
class Entry:
    """One job of the sweep."""

    overrides: list[str]
    name: str
    action: str = "build"
    job: Job | None = None
    launches: list[list[str]] = field(default_factory=list)  # what each of its tasks adds to `overrides`
    outcome: Outcome = field(default_factory=Outcome)


def run_sweep(sweeper: Any, arguments: list[str]) -> None:
    show_messages()
    logs = Path(sweeper.config.hydra.sweep.dir)
    entries = _entries(sweeper, arguments)
    builds = [entry for entry in entries if entry.job and entry.action == "build"]
    _check_folders_differ(builds)
    in_turn = isinstance(sweeper.launcher, BasicLauncher)
    for entry in builds if not in_turn else ():
        with _recorded(entry):
            _prepare(entry)
    with _shared_cache(builds if in_turn else []):
        if not in_turn and any(entry.action != "build" for entry in entries):  # looking is quick, and is done here
            launcher = BasicLauncher()
            launcher.setup(
                hydra_context=sweeper.hydra_context, task_function=sweeper.launcher.task_function, config=sweeper.config
            )
            sweeper.launcher = launcher
        _launch(sweeper, entries, logs)
    for entry in builds if not in_turn else ():
        if entry.job and not entry.outcome.error:
            with _recorded(entry):
                entry.outcome.findings = summary.findings(_conclude(entry.job))
    _print_table(entries, as_json=sweeper.config.json)
    if failed := sum(bool(entry.outcome.error) for entry in entries):
        raise TokprepError(f"{failed} of {summary.plural(len(entries), 'job')} failed.")


def _entries(sweeper: Any, arguments: list[str]) -> list[Entry]:
    loader = sweeper.hydra_context.config_loader
    (combinations,) = sweeper.split_arguments(OverridesParser.create(loader).parse_overrides(arguments), None)
    uses = Counter(override for overrides in combinations for override in overrides)
    entries = []
    for overrides in combinations:
        varying = [
            override.replace("'", "").lstrip("+") for override in overrides if uses[override] < len(combinations)
        ]
        entries.append(entry := Entry(overrides, " ".join(varying) or "job"))
        config = loader.load_sweep_config(sweeper.config, overrides)  # a mistyped key is one for the whole sweep
        HydraConfig.instance().set_config(config)
        with _recorded(entry):
            entry.action, entry.job = config.action, make_job(config, overrides)
            entry.launches = [[]]
    if len({entry.outcome.error for entry in entries}) == 1 and (error := entries[0].outcome.error):
        raise TokprepError(error)
    return entries


@contextmanager
def _recorded(entry: Entry) -> Iterator[None]:
    """One job's failure does not stop the others."""
    try:
        with explained():
            yield
    except Exception as error:
        entry.outcome.error, entry.launches = describe_failure(error), []


def _check_folders_differ(builds: list[Entry]) -> None:
    seen: dict[Path, Entry] = {}
    for entry in builds:
        assert entry.job
        other = seen.setdefault(entry.job.folder, entry)
        assert other.job
        if other is not entry and (None in (entry.job.part, other.job.part) or entry.job.part == other.job.part):
            key = entry.name.partition("=")[0]
            raise TokprepError(
                f"The jobs {other.name} and {entry.name} would share the folder {entry.job.folder}. "
                f"Leave output_dir out, or put what varies into it, as in 'output_dir=out/${{{key}}}'."
            )


def _prepare(entry: Entry) -> None:
    """List the source and resolve the tokenizer here, once. Each unfinished part then becomes a task."""
    assert entry.job
    entry.launches = []
    try:
        if not finished_copy(entry.job):
            setup = prepare(entry.job)
            parts = parts_with_work(setup)
            if running := running_parts(setup.folder, parts):
                log.info(f"Still running in {setup.folder.name}, and not started again: part {few(running, 20)}.")
            entry.launches = [[f"part={part}", "overwrite=false"] for part in parts if part not in running]
            if entry.launches:
                announce(setup)
    except TokprepError as error:
        print(f"error: {entry.name}: {error}", file=sys.stderr)  # at once: the others may queue for hours
        raise


@contextmanager
def _shared_cache(builds: list[Entry]) -> Iterator[None]:
    """Jobs that differ only after the tokenizer share a cache for as long as the sweep lasts."""
    groups: dict[str, list[Entry]] = {}
    for entry in builds:
        job = entry.job
        if job and not job.cache_dir and reads_text(job):
            groups.setdefault(fingerprint(describe([job.source, job.tokenizer])), []).append(entry)
    folders = []
    for first, *others in (group for group in groups.values() if len(group) > 1):
        assert first.job
        name = ".tokprep-sweep-" + fingerprint([str(entry.job and entry.job.folder) for entry in (first, *others)])[:12]
        folders.append((first.job.resources.scratch_folder or first.job.folder.parent) / name)
        for entry in (first, *others):
            entry.launches = [[f"cache_dir={QuotedString(str(folders[-1]), Quote.single).with_quotes()}"]]
    try:
        yield
    finally:
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)


def _launch(sweeper: Any, entries: list[Entry], logs: Path) -> None:
    tasks = [(entry, extra) for entry in entries for extra in entry.launches]
    if not tasks:
        return
    lost = "it was killed or cancelled; run the same command to go on"
    with cluster.watching(sweeper.launcher, logs, len(tasks)) as trouble:
        sweeper.launcher.launch([entry.overrides + extra for entry, extra in tasks], initial_job_idx=0)
    for number, (entry, extra) in enumerate(tasks):
        path = logs / str(number) / OUTCOME
        outcome = (
            msgspec.json.decode(path.read_bytes(), type=Outcome)
            if path.exists()
            else Outcome(error=trouble.get(number, lost))
        )
        if outcome.error and entry.job and entry.job.parts > 1 and extra[:1] and extra[0].startswith("part="):
            outcome.error = f"{extra[0].replace('=', ' ')}: {outcome.error}"
        if not entry.outcome.error:
            entry.outcome = outcome


def _conclude(job: Job) -> Result:
    """The last part to finish writes the manifest. This covers the case that it was killed just then."""
    result = build(replace(job, overwrite=False), pour=False)
    if result.missing_parts and job.part is None:
        raise TokprepError(
            f"Part {few(result.missing_parts, 20)} is still running. Run the same command when it has ended."
        )
    return result


def _print_table(entries: list[Entry], *, as_json: bool) -> None:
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
    "output": lambda found: summary.shown(Path(found["folder"])),
}
