"""Timing whole processes against each other."""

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
_LOOK_EVERY_SECONDS = 0.1


@dataclass
class Run:
    seconds: float
    memory_mb: float = 0  # the peak of the whole tree, with shared pages counted once
    cpu_seconds: float = 0
    output: bytes = b""


def tokprep(*arguments, checkout=None):
    return [sys.executable, str((checkout or HERE.parents[1]) / "run.py"), *map(str, arguments)]


def peer(*arguments):
    return [sys.executable, str(HERE / "peers.py"), *map(str, arguments)]


def figures(folder, *arguments):
    """Run a function of ordering.py."""
    command = [sys.executable, str(HERE / "ordering.py"), *map(str, arguments)]
    return json.loads(run(command, folder).output.splitlines()[-1])


def on_one_core(command):
    return ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0))), *command]


def run(command, folder, *, watch=False, keep=False, env=None):
    """Run in an emptied folder. Watching costs CPU time, so a watched run's seconds are not to be used."""
    if not keep:
        shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True, exist_ok=True)
    # Installed packages come compiled. A checkout would be compiled anew at every start if it could not keep that.
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": ""} | (env or {})
    os.sync()
    with tempfile.TemporaryFile() as log:
        started, peak = time.perf_counter(), 0
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log, env=env)
        root = psutil.Process(process.pid)
        while watch and root.status() != psutil.STATUS_ZOMBIE:
            with suppress(psutil.Error):
                peak = max(peak, sum(one.memory_full_info().pss for one in [root, *root.children(recursive=True)]))
            time.sleep(_LOOK_EVERY_SECONDS)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - started, os.waitstatus_to_exitcode(status)
        log.seek(0)
        if process.returncode:
            sys.exit(f"{' '.join(command)} failed:\n{log.read().decode()[-3000:]}")
        return Run(seconds, peak / 1e6, usage.ru_utime + usage.ru_stime, log.read())


def in_turn(commands, work, repeats, **options):
    """Run the commands one after another, several times. Gives the seconds of each.

    A run is helped or hindered by the one before it, so every other round runs backwards, and each pair of
    rounds starts one further on.
    """
    names, rounds = deque(commands), []
    for number in range(repeats):
        order = reversed(names) if number % 2 else names
        rounds.append({name: run(commands[name], work / name, **options).seconds for name in order})
        names.rotate(-(number % 2))
    return {name: [one[name] for one in rounds] for name in commands}


def report_ratio(label, times, top, bottom):
    ratios = [above / below for above, below in zip(times[top], times[bottom], strict=True)]
    seconds = ", ".join(f"{name} {statistics.median(times[name]):.2f} s" for name in (top, bottom))
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    print(f"{label}: {top} / {bottom} = {statistics.median(ratios):.2f} ({spread}; {seconds})", flush=True)
