"""Run `action=plan`, `inspect`, `search` or `verify` for the command line, and print the result."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
from omegaconf import DictConfig

from tokprep.actions.html import write_page, write_plan_page
from tokprep.actions.inspect import inspect
from tokprep.actions.overview import Overview
from tokprep.actions.search import search
from tokprep.actions.verify import verify
from tokprep.cli.summary import print_json, shown
from tokprep.cli.views import (
    Findings,
    inspect_lines,
    inspect_text,
    overview_text,
    plan_lines,
    plan_text,
    search_text,
    verify_text,
)
from tokprep.errors import TokprepError, few, log, visible
from tokprep.job import Job, location_of
from tokprep.output.manifest import MANIFEST
from tokprep.settings import absolute
from tokprep.storage.locate import open_store


class _Outcome(NamedTuple):
    """What an action has to show."""

    findings: Findings
    text: str  # The same, for people.
    warnings: Sequence[str] = ()


def run_action(job: Job, config: DictConfig, in_sweep: bool) -> Findings:
    """Run the config's action, print its result, and return that. If `verify` finds bad files, raise an error."""
    outcome = _ACTIONS[config.action](job, config)
    for warning in outcome.warnings:
        log.warning(visible(warning))
    sweep_prints_it = in_sweep and (config.json or config.action == "plan")  # As one JSON list, or as one table.
    if not sweep_prints_it:
        if config.json:
            print_json(outcome.findings)
        else:
            print(outcome.text, flush=True)
    if outcome.findings.get("problems"):
        raise _not_intact(outcome.findings)
    return outcome.findings


def _plan(job: Job, config: DictConfig) -> _Outcome:
    estimate = job.plan()
    warnings = [estimate.warning] if estimate.warning else []
    for source in estimate.sources:
        warnings += source.warnings
    findings = msgspec.to_builtins(estimate)
    if config.report:
        totals = [*plan_lines(findings), *(("warning", warning) for warning in warnings)]
        write_plan_page(Path(absolute(config.report, "report")), findings, totals)
        log.info(f"Wrote {config.report}.")
    return _Outcome(findings, plan_text(findings), warnings)


def _inspect(job: Job, config: DictConfig) -> _Outcome:
    contents = inspect(
        str(location_of(job)),
        split=config.split,
        row=config.row,
        seq_len=job.seq_len,
        trust_remote_code=job.tokenizer.trust_remote_code,
    )
    findings = msgspec.to_builtins(contents)
    if isinstance(contents, Overview):
        if config.report:
            raise TokprepError(
                f"report is for one output, and {contents.folder} is a folder of outputs. Name one of them."
            )
        return _Outcome(findings, overview_text(findings))
    if config.report:
        write_page(Path(absolute(config.report, "report")), findings, inspect_lines(findings))
        log.info(f"Wrote {config.report}.")
    return _Outcome(findings, inspect_text(findings, whole_rows=config.row is not None))


def _search(job: Job, config: DictConfig) -> _Outcome:
    result = search(
        str(location_of(job)),
        config.text,
        hits=config.hits,
        seq_len=job.seq_len,
        workers=job.resources.worker_count,
        trust_remote_code=job.tokenizer.trust_remote_code,
    )
    findings = msgspec.to_builtins(result)
    return _Outcome(findings, search_text(findings), result.warnings)


def _verify(job: Job, config: DictConfig) -> _Outcome:
    verdict = verify(
        str(location_of(job)), workers=job.resources.worker_count, trust_remote_code=job.tokenizer.trust_remote_code
    )
    findings = msgspec.to_builtins(verdict)
    return _Outcome(findings, verify_text(findings))


_ACTIONS = {"plan": _plan, "inspect": _inspect, "search": _search, "verify": _verify}


def _not_intact(verdict: Findings) -> TokprepError:
    """Make the error with which `action=verify` ends if it has found problems."""
    folder = verdict["folder"]
    bad_files = [problem["file"] for problem in verdict["problems"]]
    is_finished = open_store(folder).size(MANIFEST) is not None
    state = f"has bad files: {few(bad_files)}" if is_finished else "is unfinished"
    if not is_finished and bad_files == [MANIFEST]:
        remedy = "Run the build command to finish it."
    else:
        remedy = "Delete the bad files and run the build command, which makes missing shards again."
    return TokprepError(f"{shown(folder)} {state}. {remedy}")
