"""The command that runs many combinations, each in a process and a folder of its own.

With --release, the reference is what that checkout builds, and each trial also finishes a folder that the checkout
has left half finished. Both are kept in the work folder, so that the next run does not have to wait for them.
"""

import argparse
import gc
import importlib
import json
import logging
import multiprocessing
import multiprocessing.connection
import os
import pkgutil
import shutil
import subprocess
import sys
import tempfile
import time
import traceback
from collections import Counter
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import xxhash

import tokprep
from tests.combinations import corpus
from tests.combinations.trial import Trial, clear_outputs
from tests.standin_s3 import standin_s3

_TIME_LIMIT_SECONDS = 300
_IN_THE_RELEASE = """
import sys, tests
tests.__path__.append(sys.argv[1])  # The release has its own tests/interrupting.py, but may lack this package.
from tests.combinations import running
running.store_references(*sys.argv[2:])
"""


@contextmanager
def s3_environment():
    """Start a stand-in for S3, and yield the variables that point boto3 at it."""
    with standin_s3() as (endpoint, _):
        yield {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ACCESS_KEY_ID": "made-up",
            "AWS_SECRET_ACCESS_KEY": "made-up",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }


def run_trial(seed, references=None):
    """Run a seed in the current folder, and return what it did. `references` is the folder of a release's results."""
    trial = Trial(seed)
    if references:
        reference = json.loads((references / f"{seed}.json").read_bytes())
        if (references / str(seed)).exists():
            shutil.copytree(references / str(seed), "begun")
    else:
        reference = trial.make_reference()
        clear_outputs()
    trial.run(reference)
    return trial.done


def store_references(work, references, processes, *seeds):
    """Store the seeds' references and half-finished folders. This runs with the release's tokprep."""
    assert Path(tokprep.__file__).is_relative_to(Path.cwd())
    tally = _run_seeds(partial(_store_reference, Path(references)), map(int, seeds), Path(work), int(processes))
    sys.exit(bool(tally["FAILED"]))


def _store_reference(references, seed):
    trial = Trial(seed)
    reference = trial.make_reference()
    trial.leave_half_finished(reference)
    shutil.rmtree(references / str(seed), ignore_errors=True)
    if Path("begun").exists():
        shutil.copytree("begun", references / str(seed))
    Path("reference.json").write_text(json.dumps(reference))
    os.replace("reference.json", references / f"{seed}.json")
    return ["stored the release's result"]


def _references_of(release, seeds, work, processes):
    """Return the folder of a release's results, after having it build those that are missing."""
    commit = subprocess.check_output(["git", "-C", release, "rev-parse", "--short", "HEAD"], text=True).strip()
    references = work / f"release-{commit}-{xxhash.xxh32_hexdigest(Path(corpus.__file__).read_bytes())}"
    references.mkdir(exist_ok=True)
    missing = [seed for seed in seeds if not (references / f"{seed}.json").exists()]
    if missing:
        arguments = map(str, [Path(__file__).parents[1], work, references, processes, *missing])
        environment = os.environ | {"PYTHONPATH": str(release)}
        subprocess.run([sys.executable, "-c", _IN_THE_RELEASE, *arguments], cwd=release, env=environment, check=True)
    return references


def _import_ahead():
    """Import once what each of the many forked processes would otherwise import for itself."""
    names = [module.name for module in pkgutil.walk_packages(tokprep.__path__, "tokprep.")]
    names = [name for name in names if not name.startswith(("tokprep.reading", "tokprep.cli", "tokprep.tokenization"))]
    names += ["gigatoken", "tokenizers", "jinja2.sandbox", "transformers.utils.chat_template_utils", "numpy.ma"]
    names += ["pyarrow.compute", "pyarrow.csv", "pyarrow.json", "pyarrow.pandas_compat", "pandas"]
    for name in names:
        with suppress(ImportError):
            importlib.import_module(name)
    gc.freeze()


def _run_in_folder(function, seed, folder, connection):
    """Call `function(seed)` in a new folder, and send back what it did. The folder is kept if it fails."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    os.chdir(folder)
    try:
        done = function(seed)
    except Exception:
        print(f"Seed {seed} failed in {folder}:\n{traceback.format_exc(limit=-4)}", flush=True)
        done = ["FAILED"]
    else:
        shutil.rmtree(folder)
    connection.send(done)


def _run_seeds(function, seeds, work, processes):
    """Call a function for each seed, in several processes at a time, and count what the calls have done."""
    logging.getLogger("tokprep").setLevel(logging.ERROR)
    _import_ahead()
    context = multiprocessing.get_context("fork")
    waiting = list(seeds)
    running = {}  # For each process: its seed, the connection for its answer, and its deadline.
    tally = Counter()
    while waiting or running:
        while waiting and len(running) < processes:
            seed = waiting.pop(0)
            ours, theirs = context.Pipe()
            process = context.Process(target=_run_in_folder, args=(function, seed, work / str(seed), theirs))
            process.start()
            theirs.close()
            running[process] = seed, ours, time.monotonic() + _TIME_LIMIT_SECONDS
        multiprocessing.connection.wait([process.sentinel for process in running], timeout=1)
        for process, (seed, connection, deadline) in list(running.items()):
            if process.is_alive() and time.monotonic() < deadline:
                continue
            del running[process]
            if process.exitcode == 0:
                tally.update(["seeds", *connection.recv()])
            else:
                print(f"Seed {seed} crashed or hung in {work / str(seed)}.", flush=True)
                tally.update(["seeds", "FAILED"])
                process.kill()
            if tally["seeds"] % 50 == 0 or not (waiting or running):
                print(dict(tally), flush=True)
    return tally


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.combinations", description=__doc__)
    parser.add_argument("first_seed", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("--release", type=Path, help="a git checkout whose bytes are the reference")
    parser.add_argument("--prepare", action="store_true", help="only store the release's results")
    parser.add_argument("--processes", type=int, default=1, help="how many seeds to run at a time")
    parser.add_argument("--work", type=Path, default=Path(tempfile.gettempdir(), "tokprep-combinations"))
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.count)
    work = options.work.absolute()
    work.mkdir(parents=True, exist_ok=True)
    os.environ.update(OPENBLAS_NUM_THREADS="1", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")

    references = None
    if options.release:
        references = _references_of(options.release.absolute(), seeds, work, options.processes)
    if options.prepare:
        return
    with s3_environment() as variables:
        os.environ.update(variables)
        tally = _run_seeds(partial(run_trial, references=references), seeds, work, options.processes)
    sys.exit(bool(tally["FAILED"]))
