"""Measure how long a source takes to list many files, on disk and on a stand-in Hub.

Each listing runs in a new process, which reports the CPU seconds that it took.
"""

import shutil
import sys

from bench import allow_importing_tests
from measuring import ROOT, report_ratio, run

HUB_FILES = 28_000  # As many as DCLM has.


def compare_local(bench):
    """Compare with the least that any listing has to do, which is a glob and a `stat` for each file."""
    pattern = bench.corpus.small_files()
    commands = _tokprep_commands(bench, f"sources.Files(path={pattern!r}).listing()")
    commands["stat"] = _timed("import glob, os", f"[os.stat(path) for path in glob.glob({pattern!r})]")
    _compare(bench, "Listing 20,000 files", commands, dict)


def compare_on_hub(bench):
    """Compare a first listing of a data set that has DCLM's layout with that of `datasets` alone."""
    allow_importing_tests()
    from tests.standin_hub import StandinHub, parquet_of

    names = [
        f"data/global-{number // 2800:02}/local-{number // 280 % 10}/shard_{number % 280:08}.parquet"
        for number in range(HUB_FILES)
    ]
    commands = _tokprep_commands(bench, "sources.Hub(name='a/large').listing()")
    commands["datasets"] = _timed(
        "pass", "import datasets; datasets.config.USE_PARQUET_EXPORT = False; datasets.load_dataset_builder('a/large')"
    )
    with StandinHub() as hub:
        hub.page = 1000
        hub.commit("a/large", dict.fromkeys(names, parquet_of(["word"])))
        _compare(bench, f"Listing {HUB_FILES:,} files on the Hub", commands, lambda: with_empty_caches(bench, hub))


def with_empty_caches(bench, hub):
    """Return the environment that points a command at a stand-in Hub, of which it has cached nothing."""
    cache = bench.work / "hub-cache"
    shutil.rmtree(cache, ignore_errors=True)
    no_reports = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
    return hub.env(cache / "hf") | no_reports | {"TOKPREP_CACHE": str(cache)}


def _tokprep_commands(bench, statement):
    """Return the commands that run a statement in this checkout, and in the baseline if there is one."""
    checkouts = {"tokprep": ROOT}
    if bench.options.baseline:
        checkouts["baseline"] = bench.options.baseline.resolve()
    return {
        name: _timed(f"sys.path.insert(0, {str(checkout)!r}); from tokprep import sources", statement)
        for name, checkout in checkouts.items()
    }


def _timed(setup, statement):
    lines = ["import sys, time", setup, "start = time.process_time()", statement, "print(time.process_time() - start)"]
    return [sys.executable, "-c", "\n".join(lines)]


def _compare(bench, label, commands, make_env):
    seconds = {name: [] for name in commands}
    for _ in range(bench.options.repeats):
        for name, command in commands.items():
            output = run(command, bench.work / name, env=make_env()).output
            seconds[name].append(float(output.splitlines()[-1]))
    for peer in list(commands)[1:]:
        report_ratio(f"{label}, CPU time", seconds, "tokprep", peer)
