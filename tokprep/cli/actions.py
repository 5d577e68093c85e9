"""Running plan, inspect, verify and search."""

from pathlib import Path

import msgspec
from omegaconf import DictConfig

from tokprep.actions.inspect import inspect
from tokprep.actions.page import write_page
from tokprep.actions.plan import plan
from tokprep.actions.search import search
from tokprep.actions.verify import verify
from tokprep.cli.summary import aligned, print_json, shown
from tokprep.cli.views import Findings, inspect_lines, inspect_text, plan_lines, search_text, verdict
from tokprep.errors import TokprepError, few, log, visible
from tokprep.job import Job, location_of
from tokprep.output.files import files_at
from tokprep.output.manifest import MANIFEST
from tokprep.settings import absolute, optional_count


def run_action(job: Job, config: DictConfig, in_sweep: bool) -> Findings:
    output, trust = location_of(job), job.tokenizer.trust_remote_code
    if config.action == "plan":
        findings = plan(job)
        text = None if in_sweep else aligned(plan_lines(findings))
        for warning in filter(
            None, [findings["warning"], *(w for one in findings["sources"] for w in one["warnings"])]
        ):
            log.warning(visible(warning))
    elif config.action == "inspect":
        row = optional_count("row", config.row, minimum=0)
        findings = inspect(output, str(config.split), row, job.seq_len, trust)
        text = inspect_text(findings, whole_rows=row is not None)
        if config.report:
            write_page(Path(absolute(config.report, "report")), findings, inspect_lines(findings))
            log.info(f"Wrote {config.report}.")
    elif config.action == "search":
        settings = {"hits": config.hits, "seq_len": job.seq_len, "workers": job.resources.worker_count}
        findings = msgspec.to_builtins(search(output, config.text, **settings, trust_remote_code=trust))
        text = search_text(findings)
        for warning in findings["warnings"]:
            log.warning(warning)
    else:
        findings = verify(output, job.resources.worker_count, trust)
        text = verdict(findings)
    if config.json and not in_sweep:
        print_json(findings)
    elif text and not config.json:
        print(text, flush=True)
    if problems := findings.get("problems"):
        unfinished = files_at(output).size(MANIFEST) is None
        remedy = "Delete the bad files and run the build command, which makes missing shards again."
        remedy = "Run the build command to finish it." if unfinished and len(problems) == 1 else remedy
        state = "is unfinished" if unfinished else f"has bad files: {few(problem['file'] for problem in problems)}"
        raise TokprepError(f"{shown(output)} {state}. {remedy}")
    return findings
