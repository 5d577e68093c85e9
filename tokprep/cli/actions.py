"""Running plan, inspect, verify and search."""

from pathlib import Path

import msgspec
from omegaconf import DictConfig

from tokprep.actions.html import write_page
from tokprep.actions.inspect import inspect
from tokprep.actions.search import search
from tokprep.actions.verify import verify
from tokprep.cli.summary import aligned, print_json, shown
from tokprep.cli.views import Findings, inspect_lines, inspect_text, plan_lines, search_text, verdict
from tokprep.errors import TokprepError, few, log, visible
from tokprep.job import Job, location_of
from tokprep.output.manifest import MANIFEST
from tokprep.settings import absolute
from tokprep.storage.locate import open_store


def run_action(job: Job, config: DictConfig, in_sweep: bool) -> Findings:
    output, trust, workers = str(location_of(job)), job.tokenizer.trust_remote_code, job.resources.worker_count
    warnings: list[str | None] = []
    if config.action == "plan":
        findings = msgspec.to_builtins(estimate := job.plan())
        text = None if in_sweep else aligned(plan_lines(findings))
        warnings = [estimate.warning, *(warning for source in estimate.sources for warning in source.warnings)]
    elif config.action == "inspect":
        contents = inspect(output, split=config.split, row=config.row, seq_len=job.seq_len, trust_remote_code=trust)
        text = inspect_text(findings := msgspec.to_builtins(contents), whole_rows=config.row is not None)
        if config.report:
            write_page(Path(absolute(config.report, "report")), findings, inspect_lines(findings))
            log.info(f"Wrote {config.report}.")
    elif config.action == "search":
        found = search(
            output, config.text, hits=config.hits, seq_len=job.seq_len, workers=workers, trust_remote_code=trust
        )
        text, warnings = search_text(findings := msgspec.to_builtins(found)), [*found.warnings]
    else:
        text = verdict(findings := msgspec.to_builtins(verify(output, workers=workers, trust_remote_code=trust)))
    for warning in filter(None, warnings):
        log.warning(visible(warning))
    if config.json and not in_sweep:
        print_json(findings)
    elif text and not config.json:
        print(text, flush=True)
    if problems := findings.get("problems"):
        unfinished = open_store(output).size(MANIFEST) is None
        remedy = "Delete the bad files and run the build command, which makes missing shards again."
        remedy = "Run the build command to finish it." if unfinished and len(problems) == 1 else remedy
        state = "is unfinished" if unfinished else f"has bad files: {few(problem['file'] for problem in problems)}"
        raise TokprepError(f"{shown(output)} {state}. {remedy}")
    return findings
