"""Snapshots of outputs that a release left half finished or finished, and the jobs that go on with them.

A snapshot is an archive of a work folder. It holds the inputs in `data/` and the output in `out/`, and for a later
phase also the first one in `earlier/`. For a job in a bucket, `out/` holds the bucket's objects.

This module uses public names alone, so that it works with every release. Add cases, but never change one.
"""

import hashlib
import json
import socket
import tarfile
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

from tests.release.record import relocate
from tokprep import Job, sinks
from tokprep.packers import BestFit
from tokprep.runtime import Resources
from tokprep.sources import Files, Ingredient, InMemory, Mix
from tokprep.tokenization import Tokenizer
from tokprep.transforms import Decontaminate, Dedup, Length, NearDedup

FIXTURES = Path(__file__).parents[1] / "fixtures"
RECORDED_HOST = "recorder"
RECORDED_FOLDER = Path("/tmp/tokprep-pin-XXXXXXXX")
"""Where snapshots are made. They are restored under a path of the same length, as work files hold paths and offsets."""


class Stop(Enum):
    """How far the release had come when the snapshot was taken."""

    KILLED = auto()  # Some shards are published.
    ENCODED = auto()  # The encoding tasks of `resources.tasks` have filled the store.
    ORDERED = auto()  # The ordering task has saved every shard's slices.
    WRITING = auto()  # One write task is done and another was killed. Each has a journal of its own.
    FINISHED = auto()


@dataclass
class Case:
    """A job, and the state in which its snapshot shows it."""

    settings: dict
    stop: Stop = Stop.KILLED
    grown_from: dict | None = None  # The settings that differed when the output was first built.
    earlier: dict | None = None  # The settings of the output in `earlier/`.
    in_bucket: bool = False
    shards_before_kill: int = 3


def text(number):
    """Return a text of a few words, which depends on its number alone."""
    digest = hashlib.shake_128(str(number).encode()).digest(16)
    return digest[1 : 4 + digest[0] % 12].hex(" ")


def write_inputs(folder):
    """Write files that have copies within and between them, a damaged line, and conversations."""

    def lines(records):
        return "".join(json.dumps(record) + "\n" for record in records)

    def documents(name, numbers):
        return lines({"id": f"{name}{index}", "text": text(number)} for index, number in enumerate(numbers))

    def conversation(number):
        turns = [{"role": "user", "content": text(number)}, {"role": "assistant", "content": text(-number)}]
        return {"id": number, "messages": turns}

    questions = [f"which of these is the {nth} largest lake of Peru" for nth in ("second", "third")]
    choices = ["one two three", "four five six"]
    quoting = [{"text": questions[0]}, {"text": " ".join([questions[1], *choices])}]
    files = {
        "quiz.jsonl": lines({"question": question, "choices": choices} for question in questions),
        "quoting.jsonl": lines(quoting),
        "a.jsonl": documents("a", [0, 1, 0, 2]) + "broken\n" + documents("aa", [*range(3, 44), 1, 20]),
        "b.jsonl": documents("b", [2, *range(40, 90), 3, 41]),
        "chat.jsonl": lines(map(conversation, range(1, 25))),
        "chat.jinja": "{% for m in messages %}<{{m.role}}>{{m.content}}</s>{% endfor %}"
        "{% if add_generation_prompt %}<assistant>{% endif %}",
    }
    (folder / "data").mkdir()
    for name, content in files.items():
        (folder / "data" / name).write_text(content)


def cases(folder):
    """Map the name of each snapshot to its case, for a work folder."""

    def files(*names, **keys):
        return Files(path=[f"{folder}/data/{name}.jsonl" for name in names], on_error="skip", **keys)

    both = files("a", "b")
    mix = Mix(sources={"a": Ingredient(source=files("a")), "b": Ingredient(source=files("b"), max_epochs=2)})
    window = {"shuffle": "window", "shuffle_window": 9}
    dedup = {"source": both, "transform": [Length(min_chars=10), Dedup(), NearDedup()], "val_fraction": 0.2, **window}
    keep = {"source": files("a", "b", keep=["id"]), "shuffle": "global", "seq_len": 32}
    chat = {
        "source": files("chat", chat=True, keep=["id"]),
        "tokenizer": Tokenizer(name="bytes", chat_template=f"{folder}/data/chat.jinja"),
        "packer": BestFit(),
        "seq_len": 128,
        "shuffle_window": 5,
    }
    val_per_source = {"source": mix, "val_per_source": True, "val_fraction": 0.2, "val_tokens": 120, **window}
    higher_limit = {"source": both, "max_tokens": 2000, "grow": True, **window}
    new_files = {"source": both, "transform": [Dedup()], "val_fraction": 0.2, "grow": True}
    later_phase = {"source": both, "after": f"{folder}/earlier", **window}
    first_phase = {"source": both, "max_tokens": 400, "val_fraction": 0.1}
    shaped = keep | {"transform": [Dedup()], "packer": BestFit(), "seq_len": 64, "val_fraction": 0.2}
    # A file's stored blocks are not used once its date has changed, whereas those of data in memory are.
    in_memory = {"source": InMemory(data=[text(number) for number in range(80)]), "shuffle": "global"}
    uploaded = dedup | {"source": files("a", "b", keep=["id"])}
    # Format 2 joins the fields into one item, so it keeps the page that quotes a short question alone.
    decontaminate = Decontaminate(path=f"{folder}/data/quiz.jsonl", text_key=["question", "choices"])
    decontaminated = {"source": files("a", "b", "quoting"), "transform": [decontaminate]}
    return {
        "decontaminate": Case(decontaminated),
        "dedup": Case(dedup),
        "dedup_per_file": Case({"source": both, "transform": [Dedup()], "per_file": True}, shards_before_kill=1),
        "keep": Case(keep),
        "keep_in_jsonl": Case(keep | window | {"sink": sinks.Jsonl(shard_tokens=128)}),
        "chat": Case(chat),
        "val_per_source": Case(val_per_source),
        "parts": Case({"source": both, "parts": 2, "sink": sinks.Megatron(shard_tokens=128)}),
        "grown_limit": Case(higher_limit, grown_from={"max_tokens": 450}),
        "grown_files": Case(new_files, grown_from={"source": files("a")}),
        "after": Case(later_phase, earlier=first_phase),
        "tasks_encoded": Case(in_memory, Stop.ENCODED),
        "tasks_ordered": Case(shaped, Stop.ORDERED),
        "tasks_ordered_chat": Case(chat, Stop.ORDERED),
        "tasks_writing": Case(shaped, Stop.WRITING),
        "bucket": Case(uploaded, in_bucket=True),
        "bucket_chat": Case(chat, in_bucket=True),
        "finished_dedup": Case(uploaded, Stop.FINISHED),
        "finished_chat": Case(chat, Stop.FINISHED),
        "finished_val_per_source": Case(val_per_source, Stop.FINISHED),
        "finished_grown_limit": Case(higher_limit, Stop.FINISHED, grown_from={"max_tokens": 450}),
        "finished_grown_files": Case(new_files, Stop.FINISHED, grown_from={"source": files("a")}),
        "finished_after": Case(later_phase, Stop.FINISHED, earlier=first_phase),
        "finished_shaped": Case(shaped, Stop.FINISHED),
        "finished_decontaminate": Case(decontaminated, Stop.FINISHED),
        "finished_bucket": Case(uploaded, Stop.FINISHED, in_bucket=True),
    }


def job(output, settings, workers=2):
    """Make a job with tiny shards."""
    defaults = {"tokenizer": Tokenizer(name="bytes"), "sink": sinks.Npy(shard_tokens=128)}
    return Job(output_dir=output, resources=Resources(workers=workers), **defaults | settings)


def result_of(output):
    """Return what a finished output holds, leaving out paths and the wording of messages."""
    manifest = json.loads((output / "manifest.json").read_bytes())
    digest = hashlib.sha256(json.dumps(manifest["shards"], sort_keys=True).encode())
    for shard in manifest["shards"]:
        for name in sorted(shard["files"]):
            digest.update((output / name).read_bytes())

    def log(name):
        return (output / name).read_text().splitlines() if (output / name).exists() else []

    def location(entry):
        return f"{Path(entry['input']).name}:{entry['record']}" if entry else ""

    removed = [json.loads(line) for line in log("removed.log")]
    return {
        "format_version": manifest["format_version"],
        "sha256": digest.hexdigest(),
        "shards": len(manifest["shards"]),
        "splits": manifest["splits"],
        "stopped_by": manifest["stopped_by"],
        "counts": [{key: count for key, count in manifest[name].items() if count} for name in ("skipped", "dropped")],
        "sources": [[source["tokens"], source["read"], source.get("removed")] for source in manifest["sources"]],
        "skipped.log": [Path(line.partition(": ")[0]).name for line in log("skipped.log")],
        "removed.log": [
            f"{entry['transform']} {location(entry)} {location(entry.get('matched'))}" for entry in removed
        ],
    }


def recorded_results():
    """Map each snapshot's archive to the result that its own release gave when it finished the job."""
    return {
        path.with_name(f"{name}.tar.xz"): result
        for path in sorted(FIXTURES.glob("begun_in_format_*/results.json"))
        for name, result in json.loads(path.read_bytes()).items()
    }


@contextmanager
def restored(archive):
    """Unpack a snapshot into a temporary folder, as if it had been made there on this machine."""
    with tempfile.TemporaryDirectory(prefix="tokprep-pin-", dir=RECORDED_FOLDER.parent) as name:
        folder = Path(name)
        assert len(name) == len(str(RECORDED_FOLDER))
        with tarfile.open(archive) as files:
            files.extractall(folder, filter="data")
        for path in files_in(folder):
            path.write_bytes(path.read_bytes().replace(bytes(RECORDED_FOLDER), bytes(folder)))
        for lease in folder.rglob("*.lease"):
            lease.write_text(lease.read_text().replace(RECORDED_HOST, socket.gethostname()))
        for manifest in folder.glob("*/manifest.json"):
            relocate(manifest.parent, RECORDED_FOLDER, folder)  # This brings its checksums up to date.
        yield folder


def files_in(folder):
    """List the files under a folder, at any depth."""
    return sorted(path for path in folder.rglob("*") if path.is_file())


def download(client, bucket, folder):
    """Copy the objects under `out/` in a bucket into a folder's `out/`."""
    for entry in client.list_objects_v2(Bucket=bucket, Prefix="out/")["Contents"]:
        path = folder / entry["Key"]
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(client.get_object(Bucket=bucket, Key=entry["Key"])["Body"].read())


def bucket_environment(endpoint):
    """Return the variables that point boto3 at a stand-in for S3."""
    return {
        "AWS_ACCESS_KEY_ID": "made-up",
        "AWS_SECRET_ACCESS_KEY": "made-up",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": endpoint,
    }
