"""Run commands as whole processes, and compare their times."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
CORES = len(os.sched_getaffinity(0))
_MEMORY_SAMPLE_SECONDS = 0.1


@dataclass
class Run:
    """What a command cost, and what it printed."""

    seconds: float
    memory_mb: float  # The peak of all its processes together, with shared pages counted once. 0 if not measured.
    cpu_seconds: float
    output: bytes


def tokprep(*arguments, checkout=ROOT):
    """Return the command that runs a checkout's tokprep."""
    return [sys.executable, str(checkout / "run.py"), *map(str, arguments)]


def call(script, function, *arguments):
    """Return the command that calls a function of a script in this folder. The function gets strings."""
    return [sys.executable, str(HERE / script), function, *map(str, arguments)]


def on_one_core(command):
    return ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0))), *command]


def run(command, folder, *, measure_memory=False, keep_folder=False, env=None):
    """Run a command in a folder, which is emptied first. Exit if it fails.

    Measuring the memory costs CPU time, so do not use the seconds of such a run.
    """
    if not keep_folder:
        shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True, exist_ok=True)
    # Installed packages come compiled. A checkout has to keep its bytecode too, or it is compiled at every start.
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": ""} | (env or {})
    os.sync()
    with tempfile.TemporaryFile() as log:
        started = time.perf_counter()
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log, env=env)
        peak_bytes = _peak_memory(psutil.Process(process.pid)) if measure_memory else 0
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        process.returncode = os.waitstatus_to_exitcode(status)
        log.seek(0)
        output = log.read()
    if process.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{output.decode()[-3000:]}")
    return Run(seconds, peak_bytes / 1e6, usage.ru_utime + usage.ru_stime, output)


def _peak_memory(root):
    """Watch a process until it ends, and return the highest total PSS of it and its descendants."""
    peak = 0
    while root.status() != psutil.STATUS_ZOMBIE:
        with suppress(psutil.Error):  # A worker has just ended.
            processes = [root, *root.children(recursive=True)]
            peak = max(peak, sum(process.memory_full_info().pss for process in processes))
        time.sleep(_MEMORY_SAMPLE_SECONDS)
    return peak


def printed_figures(command, folder, repeats):
    """Run a command several times, and return the JSON object that each run printed as its last line."""
    return [json.loads(run(command, folder).output.splitlines()[-1]) for _ in range(repeats)]


def medians(figures):
    """Return the median for each key of some mappings."""
    return {key: statistics.median(mapping[key] for mapping in figures) for key in figures[0]}


def time_in_turn(commands, work, repeats, **options):
    """Run named commands one after another, for several rounds. Map each name to its seconds in each round.

    Each command runs in the folder of its name under `work`. A run is helped or hindered by the one before it, so
    every other round runs backwards, and each pair of rounds starts one command further on.
    """
    names = deque(commands)
    seconds = {name: [] for name in commands}
    for number in range(repeats):
        is_backwards = number % 2 == 1
        for name in reversed(names) if is_backwards else names:
            seconds[name].append(run(commands[name], work / name, **options).seconds)
        if is_backwards:
            names.rotate(-1)
    return seconds


def report_ratio(label, seconds, numerator, denominator):
    """Print the median and the range of the ratio between two commands' times, which `time_in_turn` has measured."""
    ratios = [above / below for above, below in zip(seconds[numerator], seconds[denominator], strict=True)]
    times = ", ".join(f"{name} {statistics.median(seconds[name]):.2f} s" for name in (numerator, denominator))
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    print(f"{label}: {numerator} / {denominator} = {statistics.median(ratios):.2f} ({spread}; {times})", flush=True)


def megabytes(paths):
    """Return the total size of some files."""
    return sum(path.stat().st_size for path in paths) / 1e6
