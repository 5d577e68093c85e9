"""Helpers that many tests share: to make inputs, to run jobs and commands, and to read outputs without tokprep.

Most tests use `tokenizer=bytes`. Its ids are the text's UTF-8 bytes, so they can be checked by eye.
"""

import importlib
import json
import os
import random
import subprocess
import sys
import time
import types
from functools import cache
from pathlib import Path

import msgspec
import numpy as np
import pytest

import tokprep
from tokprep import Job
from tokprep.runtime import Resources
from tokprep.sinks import Npy
from tokprep.sources import Files
from tokprep.tokenization import Tokenizer

ROOT = Path(__file__).parents[1]
EOS = 256  # Of `tokenizer=bytes`.
GPT2 = "openai-community/gpt2"
FULL = bool(os.environ.get("TOKPREP_FULL_TESTS"))
"""Whether to skip nothing and to try more cases, as CI does."""

slow = pytest.mark.skipif(not FULL, reason="slow: set TOKPREP_FULL_TESTS=1")
_PADDING_INPUT = 2**32 - 1
_WORDS = "the of and river stone été garçon où 河水 今天 naïve 2023 x=1; don't \n \n\n 🙂 Привет"


def make_texts(count, seed=0, words=(3, 60)):
    """Return distinct texts, each starting with its seed and number. `words` is the range of their lengths."""
    generator = random.Random(seed)
    texts = []
    for number in range(count):
        chosen = generator.choices(_WORDS.split(" "), k=generator.randint(*words))
        texts.append(f"{seed}-{number} " + " ".join(chosen))
    return texts


def jsonl(records):
    """Encode records as JSON lines. A string becomes a record with the field `text`."""
    objects = ({"text": record} if isinstance(record, str) else record for record in records)
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in objects).encode()


def write(path, content):
    """Write bytes as they are, or a list as JSON lines, and return the absolute path."""
    path = Path(path).absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else jsonl(content))
    return path


def byte_ids(texts):
    """Return the ids that `tokenizer=bytes` should give for some documents, back to back."""
    return [token for text in texts for token in (*text.encode(), EOS)]


def job(source, out="out", *, shard_tokens=100_000_000, workers=2, **settings):
    """Make a job, by default with `tokenizer=bytes` and `sink=npy`. `source` is a stage, or the paths of files."""
    if isinstance(source, str | Path | list):
        source = Files(path=source)
    settings.setdefault("tokenizer", Tokenizer(name="bytes"))
    settings.setdefault("sink", Npy(shard_tokens=shard_tokens))
    return Job(source=source, output_dir=out, resources=Resources(workers=workers), **settings)


def build(source, out="out", **settings):
    """Run what `job` makes, and return the output's folder."""
    return job(source, out, **settings).run().folder


def ids_in(folder, split="train"):
    """Return the ids of a split's `.npy` shards, back to back."""
    return [token for path in sorted(Path(folder).glob(f"{split}_*.npy")) for token in np.load(path).tolist()]


def texts_in(folder, split="train"):
    """Decode the whole documents of an output that has `tokenizer=bytes` and no padding."""
    ids = np.array(ids_in(folder, split))
    *documents, _unfinished = np.split(ids, np.flatnonzero(ids == EOS) + 1)
    return [bytes(document[:-1].tolist()).decode() for document in documents]


def manifest_of(folder):
    return json.loads(Path(folder, "manifest.json").read_bytes())


def contents(folder):
    """Map the name of each file of an output to its bytes, leaving out the work folder."""
    paths = (path for path in sorted(Path(folder).rglob("*")) if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths if ".tokprep" not in path.parts}


def origins_in(folder, split="train"):
    """Yield each segment's ids, input path (None for padding), record number and position in its document."""
    manifest = manifest_of(folder)

    @cache
    def lines_before(path, byte):
        """Count the lines that start before a byte. The index counts its records from there."""
        return Path(path).read_bytes()[: byte - 1].count(b"\n") + 1 if byte else 0

    for shard in manifest["shards"]:
        if shard["split"] != split:
            continue
        ids = np.load(Path(folder, shard["file"])).tolist()
        start = 0
        for end, record, after_byte, input_number, position in np.load(Path(folder, shard["index"])).tolist():
            path = None if input_number == _PADDING_INPUT else manifest["inputs"][input_number]["path"]
            yield ids[start:end], path, lines_before(path, after_byte) + record, position
            start = end


def command(*arguments):
    """Return the command line that runs this checkout's tokprep."""
    return [sys.executable, str(ROOT / "run.py"), *map(str, arguments)]


def cli(*arguments, ok=True, env=None):
    """Run the command, and check that it succeeds, or with `ok=False` fails, without a traceback."""
    done = subprocess.run(
        command(*arguments), capture_output=True, text=True, env=os.environ | (env or {}), timeout=240
    )
    assert "Traceback" not in done.stderr, done.stderr
    assert (done.returncode == 0) == ok, done.stdout + done.stderr
    return done


def wait_for(condition, seconds=90):
    """Call a function until it returns something true, and return that."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)
    return result


@cache
def auto(name):
    """Load an `AutoTokenizer`, which is the reference for all ids."""
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name)


def auto_ids(name, texts, *, eos=True, split_special_tokens=True):
    """Return the ids that `AutoTokenizer` gives for each text. `name` may also be a loaded tokenizer."""
    tokenizer = auto(name) if isinstance(name, str) else name
    encoded = tokenizer(list(texts), add_special_tokens=False, split_special_tokens=split_special_tokens, verbose=False)
    ending = [tokenizer.eos_token_id] if eos else []
    return [ids + ending for ids in encoded["input_ids"]]


def flat(documents):
    return [token for document in documents for token in document]


def needs(module):
    """Import a trainer's package. If it is missing, skip the test, or in CI fail it."""
    return importlib.import_module(module) if FULL else pytest.importorskip(module)


def mosaic_streaming():
    """Import MosaicML's package `streaming`, as `needs` does."""
    sys.modules.setdefault("streaming.vision", types.ModuleType("vision"))  # The real one needs torchvision.
    return needs("streaming")


def as_json(result):
    """Convert a typed result into the plain data that `json=true` prints."""
    return json.loads(msgspec.json.encode(result))


def inspect(folder, split="train", row=None, seq_len=None):
    return as_json(tokprep.inspect(folder, split=split, row=row, seq_len=seq_len))


def verify(folder, workers=2):
    return as_json(tokprep.verify(folder, workers=workers))


def plan(job):
    return as_json(job.plan())
