"""Build one combination with kills, and compare the result with that of an undisturbed build.

The undisturbed results are the *reference*. They may come from another checkout, which runs this module too. So it
uses only public names and tests/interrupting.py.
"""

import hashlib
import json
import os
import random
import shutil
import uuid
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import boto3

import tokprep
from tests.combinations import oracle
from tests.combinations.corpus import EOS, Combination
from tests.interrupting import crashes, run_as_tasks
from tokprep import Job, TokprepError
from tokprep.runtime import Resources
from tokprep.sources import Mix, Tokens

_WRITING_CALLS = [(os, name) for name in ("fsync", "replace", "rename", "unlink", "pwrite", "ftruncate")]
_LIMITS = ("max_tokens", "max_rows", "max_docs", "val_tokens")
_REFUSED = {"refused": True}
"""Stands for the result of a job that ends with a `TokprepError`."""


def result_of(folder):
    """Return an output's checksums and counts, which have to be the same however it was built."""
    manifest = json.loads(Path(folder, "manifest.json").read_bytes())
    result = {key: manifest[key] for key in ("splits", "stopped_by")}
    for key in ("skipped", "dropped", "counts"):
        result[key] = {name: count for name, count in manifest[key].items() if count}
    for key in ("tokens", "read", "removed", "changed"):
        result[f"{key} by source"] = [source.get(key) for source in manifest["sources"]]
    result["shards"] = len(manifest["shards"])
    not_compared = {".tokprep", "tokenizer", "manifest.json", "config.yaml", "skipped.log"}  # They may be reworded.
    for path in Path(folder).rglob("*"):
        name = path.relative_to(folder)
        if path.is_file() and name.parts[0] not in not_compared:
            result[str(name)] = hashlib.sha256(path.read_bytes()).hexdigest()[:16]
    return result


def assert_same(result, expected, label):
    differences = {
        key: (result.get(key), expected.get(key)) for key in result | expected if result.get(key) != expected.get(key)
    }
    assert not differences, f"{label} differs, as (got, expected): {list(differences.items())[:4]}"


class Trial:
    """One seed's combination, whose inputs and outputs are in the current folder."""

    def __init__(self, seed):
        self.combination = Combination(seed)
        self.settings = self.combination.settings
        self.done = []  # What has happened, such as "kill" or "tasks", once for each time.
        self._random = random.Random(-seed)
        self._follow_up = FOLLOW_UPS[seed % len(FOLLOW_UPS)]
        self._reference = {}

    def make_reference(self):
        """Build without kills, and return the results by the name of their output."""
        reference = {"out": self._result_or_refusal(self._job("out", self.settings))}
        if reference["out"] == _REFUSED:
            return reference
        if self._follow_up is Trial.build_later_phase:
            reference["later"] = self._result_or_refusal(self._job("later", self._later_phase_settings()))
        if self._follow_up is Trial.add_files and not self.combination.is_mix:
            reference["more"] = self._result_or_refusal(self._job("out", self._more_files_settings()))
        return reference

    def leave_half_finished(self, reference):
        """Begin the output `begun`, and kill that run."""
        self._reference = reference
        if reference["out"] != _REFUSED:
            self._run_once(self._job("begun", self.settings), self._random_step())

    def run(self, reference):
        """Build with kills, check the output, and then do the seed's follow-up. A fault raises an exception."""
        self._reference = reference
        if not self._build("out", self.settings, reference["out"]):
            return
        self._check("out", self.settings, self.combination.first_paths)
        if Path("begun").exists():
            self._run_once(self._job("begun", self.settings))
            assert_same(result_of("begun"), reference["out"], "the folder that the release began")
            self.done.append("resumed the release's folder")
        if self._follow_up(self):
            self.done.append(self._follow_up.__name__)

    # The follow-ups. Each returns whether it applied to the combination.

    def raise_limits(self):
        """An output that is grown to the settings' limits equals one that had them from the start."""
        lower = {
            key: max(3, int(self.settings[key] * self._random.uniform(0.1, 0.9)))
            for key in _LIMITS
            if key in self.settings
        }
        if self.combination.is_mix:
            entries = self.settings["source"].sources
            lower["source"] = Mix(sources={name: replace(entry, max_epochs=1) for name, entry in entries.items()})
        if not lower or self._result_or_refusal(self._job("grown", self.settings | lower)) == _REFUSED:
            return False
        return self._build("grown", self.settings | {"grow": True}, self._reference["out"])

    def add_files(self):
        """An output takes a further file with `grow`, and can be repaired afterwards."""
        if "more" not in self._reference:
            return False
        settings = self._more_files_settings()
        if not self._build("out", settings, self._reference["more"]):
            return False
        self._check("out", settings, list(self.combination.files))
        self._lose_files("out")
        return self._build("out", settings, self._reference["more"])

    def build_later_phase(self):
        """A job `after` the output takes only what that has not used."""
        settings = self._later_phase_settings()
        if not self._build("later", settings, self._reference["later"]):
            return False
        self._check("later", settings, self.combination.first_paths, oracle.Output("out", self.combination))
        return True

    def repair(self):
        """Files that are deleted are made again."""
        self._lose_files("out")
        return self._build("out", self.settings, self._reference["out"])

    def reproduce(self):
        """The saved config gives the same output."""
        Job.from_overrides(["reproduce=out", "output_dir=again", "resources.workers=1"]).run()
        assert_same(result_of("again"), self._reference["out"], "the reproduction")
        return True

    def build_in_bucket(self):
        """The objects in a bucket are the files of a folder. The environment has to name a stand-in for S3."""
        assert os.environ["AWS_ENDPOINT_URL"].startswith("http://127.0.0.1:")
        client = boto3.client("s3")
        bucket = uuid.uuid4().hex
        client.create_bucket(Bucket=bucket)
        self._run_with_kills(f"s3://{bucket}/downloaded", self.settings)
        for entry in client.list_objects_v2(Bucket=bucket)["Contents"]:
            path = Path(entry["Key"])
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(client.get_object(Bucket=bucket, Key=entry["Key"])["Body"].read())
        assert_same(result_of("downloaded"), self._reference["out"], "the bucket")
        return True

    def share_cache(self):
        """What a job with other settings has put into `cache_dir` does no harm."""
        other = self.settings | {"cache_dir": "shared", "seed": self.settings["seed"] + self._random.randint(0, 1)}
        changes = [{"val_fraction": 0.2}, {"transform": dict(reversed(self.settings["transform"].items()))}]
        with suppress(TokprepError):
            self._job("other", other | self._random.choice(changes)).run()
        self._job("cached", self.settings | {"cache_dir": "shared"}).run()
        assert_same(result_of("cached"), self._reference["out"], "the build from a shared cache")
        return True

    def read_back(self):
        """`inspect` works, `search` finds what the oracle finds, and `source=tokens` gives the same ids again."""
        tokprep.inspect("out")
        output = oracle.Output("out", self.combination)
        if output.manifest["format"] == "text":
            return False
        repeats = any(source.max_epochs > 1 for source in self.combination.sources)
        if not repeats and "fim" not in self.settings["transform"]:
            text = self._random.choice(["é", "a b", " k", "e"])
            assert tokprep.search("out", text, workers=1).count == oracle.count_occurrences(output, text), repr(text)
        copy = self._job("copy", {"source": Tokens(path="out")}).run().folder
        manifest = json.loads((copy / "manifest.json").read_bytes())
        copied = [token for shard in manifest["shards"] for token in oracle.read_shard(copy, manifest, shard)[0]]
        original = [token for segment in output.segments if segment.split == "train" for token in segment.ids]
        if output.manifest["tokenizer"]["eos_first"]:  # The copy has each separator at its document's other end.
            copied = [token for token in copied if token != EOS]
            original = [token for token in original if token != EOS]
        assert copied == original, "source=tokens gives other ids"
        return True

    def _later_phase_settings(self):
        settings = {key: value for key, value in self.settings.items() if key not in _LIMITS}
        return settings | {"after": "out", "seed": self.settings["seed"] + 1}

    def _more_files_settings(self):
        source = self.settings["source"]
        return self.settings | {
            "source": replace(source, path=[*source.path, self.combination.later_path]),
            "grow": True,
        }

    def _job(self, output, settings, workers=1, scratch=None):
        return Job(output_dir=output, resources=Resources(workers=workers, scratch=scratch), **settings)

    def _result_or_refusal(self, job):
        try:
            return result_of(job.run().folder)
        except TokprepError:
            return _REFUSED

    def _build(self, output, settings, expected):
        """Build with kills, and compare. Return False if the job is refused, as the reference's was."""
        if expected == _REFUSED:
            assert self._result_or_refusal(self._job(output, settings)) == _REFUSED, f"the reference refuses {output}"
            self.done.append(f"refused {output}")
            return False
        self._run_with_kills(output, settings)
        assert_same(result_of(output), expected, output)
        return True

    def _run_with_kills(self, output, settings):
        """Start a job a few times, each time with other resources. Only the last start is left to finish."""
        if self._random.random() < 0.3:
            settings = settings | {"cache_dir": "cache"}
        kill_steps = [self._random_step() // start + 1 for start in range(1, self._random.randint(2, 3))]
        for kill_step in [*kill_steps, None]:
            workers = self._random.choice([1, 1, 2, 3])
            # With another scratch folder, a job in a bucket would have to wait for the killed one's lease.
            scratch = None if "://" in output else self._random.choice([None, None, "scratch"])
            job = self._job(output, settings, workers, scratch)
            if not self._run_once(job, kill_step):
                return

    def _random_step(self):
        """Choose one of a run's writing calls, whose number is estimated from its shards."""
        return self._random.randint(1, 15 + 15 * self._reference["out"]["shards"])

    def _run_once(self, job, kill_step=None):
        """Run a job whole, as tasks or part by part. Return whether it was killed, before its n-th writing call."""
        run = job.run
        is_unfinished_folder = "://" not in str(job.output_dir) and not Path(job.output_dir, "manifest.json").exists()
        if is_unfinished_folder and not job.grow and self._random.random() < 0.4:
            if job.parts > 1:
                run = partial(_run_parts, job, self._random.sample(range(job.parts), job.parts))
            else:
                run = partial(run_as_tasks, job, self._random.randint(2, 3))
            self.done.append("parts" if job.parts > 1 else "tasks")
        if kill_step is None:
            run()
            return False
        was_killed = crashes(run, kill_step, workers_too=True, durable=_WRITING_CALLS)
        if was_killed:
            self.done.append("kill")
        return was_killed

    def _check(self, output, settings, paths, earlier=None):
        problems = tokprep.verify(output, workers=1).problems
        assert not problems, problems
        oracle.check(oracle.Output(output, self.combination), settings, paths, earlier)

    def _lose_files(self, output):
        shards = json.loads(Path(output, "manifest.json").read_bytes())["shards"]
        for shard in self._random.sample(shards, min(len(shards), self._random.randint(1, 3))):
            Path(output, self._random.choice(list(shard["files"]))).unlink()


def _run_parts(job, order):
    for part in order:
        replace(job, part=part).run()
    job.run()


FOLLOW_UPS = [
    Trial.raise_limits,
    Trial.add_files,
    Trial.build_later_phase,
    Trial.repair,
    Trial.raise_limits,
    Trial.reproduce,
    Trial.build_in_bucket,
    Trial.share_cache,
    Trial.read_back,
]
"""Seeds take these in turn."""


def clear_outputs():
    """Remove the outputs of `make_reference`, and keep the inputs."""
    for name in ("out", "later"):
        shutil.rmtree(name, ignore_errors=True)
