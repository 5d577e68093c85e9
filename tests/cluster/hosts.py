"""Runs commands on the test cluster's hosts, and reads their files."""

import json
import os
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.cluster.stages import PAUSE_FILE
from tests.support import ROOT, command, contents, wait_for

SLURM = (
    "resources=slurm",
    "resources.cpus=1",
    "resources.mem_gb=1",
    "resources._target_=tests.cluster.stages.Impatient",
)
# While one worker waits at the gate, the other writes the shards that come before it.
GATED = ("source.path=a.jsonl", "source._target_=tests.gated.Gated", "sink.shard_tokens=50k", "resources.workers=2")

_SCRIPT = Path(__file__).with_name("cluster.sh")
_LONGEST_WAIT_SECONDS = 200


class Cluster:
    """One cluster. Its hosts see `folders`, even if those lie under /tmp."""

    def __init__(self, state_folder, folders):
        visible = dict.fromkeys(str(path) for folder in folders for path in (folder, folder.resolve()))
        self.state_folder = state_folder
        self.environment = os.environ | {"CLUSTER_DIR": str(state_folder), "CLUSTER_VISIBLE": ":".join(visible)}

    @contextmanager
    def running(self):
        """Start the cluster. It stops when the context ends, or else when this process does, even if that is killed."""
        stop_at_end_of_input = ["sh", "-c", 'cat; exec "$0" stop', _SCRIPT]
        with subprocess.Popen(
            stop_at_end_of_input, stdin=subprocess.PIPE, env=self.environment, start_new_session=True
        ):
            self.control("start")
            yield self

    def control(self, *arguments):
        """Call `cluster.sh`, and return what it prints."""
        done = subprocess.run(
            [_SCRIPT, *arguments], env=self.environment, capture_output=True, text=True, timeout=_LONGEST_WAIT_SECONDS
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()


class Login:
    """A user who works in one folder on the login host."""

    def __init__(self, cluster, working_folder):
        self.cluster = cluster
        self.working_folder = working_folder
        self.root = Path(cluster.control("root", "login"))
        self.folder = self.root / working_folder.lstrip("/")  # The working folder, as the test's process sees it.
        self.folder.mkdir()
        self.more_variables = []

    def run(self, *arguments, host="login"):
        """Run a program that has to succeed, and return what it prints."""
        return self.cluster.control("run", host, "env", "-C", self.working_folder, *arguments)

    @property
    def variables(self):
        """The environment that tokprep needs on the cluster, as arguments of `env`."""
        cache = os.environ["TOKPREP_CACHE"]
        offline = ["AWS_EC2_METADATA_DISABLED=true", "HF_HUB_OFFLINE=1"]
        return [f"PYTHONPATH={ROOT}", f"TOKPREP_CACHE={cache}", *offline, *self.more_variables]

    def start(self, *arguments):
        """Start tokprep with `tokenizer=bytes`."""
        return self.start_program(*command("tokenizer=bytes", *arguments))

    def start_program(self, *program):
        """Start any program in tokprep's environment."""
        return Command(self, ["env", "-C", self.working_folder, *self.variables, *program])

    def tokprep(self, *arguments, ok=True):
        """Run tokprep to its end, and return what it prints."""
        return self.start(*arguments).finish(ok=ok)

    def jobs(self, *options, columns="%i"):
        """Return a line for each SLURM job that was submitted from this folder, in the order of submission."""
        listing = self.run(
            "squeue", "--noheader", "--array", "--states=all", f"--format=%Z {columns}", "--sort=i", *options
        )
        lines = (line.split(" ", 1) for line in listing.splitlines())
        return [text for folder, text in lines if folder == self.working_folder]

    def open_the_gate(self):
        """Let the tasks of a `Gated` source go on."""
        (self.folder / "open").touch()

    def pause_before(self, pattern, occurrence=1):
        """Make each attempt of a task pause before its n-th operation that matches a pattern.

        The pattern is searched in texts such as `os.rename ('/srv/a', '/srv/b', -1, -1)`.
        """
        (self.folder / PAUSE_FILE).write_text(json.dumps([pattern, occurrence]))

    def wait_for_pause(self, attempt):
        """Wait until an attempt of a task has paused, and return its node."""
        return wait_for(self.wait_for_file(f"paused-{attempt}").read_text)

    def end_pause(self, attempt):
        (self.folder / f"go-{attempt}").touch()

    def wait_for_file(self, name):
        """Wait until a file exists, and return its path."""
        wait_for((self.folder / name).exists, _LONGEST_WAIT_SECONDS)
        return self.folder / name

    def assert_same_as_on_one_machine(self, *arguments, output="out"):
        """Build the same output on the login host alone, and compare all of its files."""
        self.open_the_gate()
        self.tokprep(*arguments, f"output_dir=local/{output}")
        expected = contents(self.folder / "local" / output)
        assert "manifest.json" in expected
        assert contents(self.folder / output) == expected


class Command:
    """A command that runs on the login host."""

    def __init__(self, login, arguments):
        self._login = login
        self._log = Path(tempfile.mkdtemp(dir=login.cluster.state_folder), "log")
        # The shell prints its process id, which the command keeps.
        line = [_SCRIPT, "run", "login", "sh", "-c", 'echo $$; exec "$@"', "sh", *arguments]
        with self._log.open("w") as log:
            self._process = subprocess.Popen(line, env=login.cluster.environment, stdout=log, stderr=log)

    @property
    def said(self):
        """All that it has printed so far."""
        return self._log.read_text().partition("\n")[2]

    def wait_to_say(self, text):
        wait_for(lambda: text in self.said or self._process.poll() is not None, _LONGEST_WAIT_SECONDS)
        assert text in self.said, self.said

    def signal(self, name):
        self._login.run("kill", "-s", name, self._log.read_text().partition("\n")[0])

    def finish(self, *, ok=True):
        """Wait for its end, check that it succeeds, or with `ok=False` fails, and return what it has printed."""
        try:
            status = self._process.wait(_LONGEST_WAIT_SECONDS)
        finally:
            print(self.said)  # pytest shows this if the test fails.
        assert (status == 0) == ok and "Traceback" not in self.said
        return self.said
