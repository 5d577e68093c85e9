"""What many tests share. Most use `tokenizer=bytes`, whose ids can be checked by eye."""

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
EOS = 256
GPT2 = "openai-community/gpt2"
FULL = bool(os.environ.get("TOKPREP_FULL_TESTS"))
"""CI sets it. It then skips nothing, and tries more cases."""
slow = pytest.mark.skipif(not FULL, reason="slow: set TOKPREP_FULL_TESTS=1")
_WORDS = "the of and river stone été garçon où 河水 今天 naïve 2023 x=1; don't \n \n\n 🙂 Привет"


def make_texts(count, seed=0, words=(3, 60)):
    """Distinct texts, each starting with its number."""
    generator = random.Random(seed)
    return [
        f"{seed}-{n} " + " ".join(generator.choices(_WORDS.split(" "), k=generator.randint(*words)))
        for n in range(count)
    ]


def jsonl(records):
    lines = (json.dumps({"text": r} if isinstance(r, str) else r, ensure_ascii=False) + "\n" for r in records)
    return "".join(lines).encode()


def write(path, content):
    """Write bytes as they are, and a list as JSONL."""
    path = Path(path).absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else jsonl(content))
    return path


def byte_ids(texts):
    return [token for text in texts for token in (*text.encode(), EOS)]


def job(source, out="out", *, shard_tokens=100_000_000, workers=2, **settings):
    if isinstance(source, str | Path | list):
        source = Files(path=source)
    settings.setdefault("tokenizer", Tokenizer(name="bytes"))
    settings.setdefault("sink", Npy(shard_tokens=shard_tokens))
    return Job(source=source, output_dir=out, resources=Resources(workers=workers), **settings)


def build(source, out="out", **settings):
    return job(source, out, **settings).run().folder


def ids_in(folder, split="train"):
    return [token for path in sorted(Path(folder).glob(f"{split}_*.npy")) for token in np.load(path).tolist()]


def texts_in(folder, split="train"):
    """The whole documents of an unpacked output of the bytes tokenizer."""
    ids = np.array(ids_in(folder, split))
    return [bytes(run[:-1].tolist()).decode() for run in np.split(ids, np.flatnonzero(ids == EOS) + 1)[:-1]]


def manifest_of(folder):
    return json.loads(Path(folder, "manifest.json").read_bytes())


def contents(folder):
    """Every file outside the hidden work folder."""
    paths = (path for path in sorted(Path(folder).rglob("*")) if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths if ".tokprep" not in path.parts}


def origins_in(folder, split="train"):
    """For each segment: its ids, its input's path (None for padding), its record and its position."""
    manifest = manifest_of(folder)
    lines_before = cache(lambda path, byte: Path(path).read_bytes()[: byte - 1].count(b"\n") + 1 if byte else 0)
    for shard in (shard for shard in manifest["shards"] if shard["split"] == split):
        ids, start = np.load(Path(folder, shard["file"])).tolist(), 0
        for end, record, after_byte, number, position in np.load(Path(folder, shard["index"])).tolist():
            path = manifest["inputs"][number]["path"] if number != 2**32 - 1 else None
            yield ids[start:end], path, lines_before(path, after_byte) + record, position
            start = end


def command(*arguments):
    return [sys.executable, str(ROOT / "run.py"), *map(str, arguments)]


def cli(*arguments, ok=True, env=None):
    done = subprocess.run(
        command(*arguments), capture_output=True, text=True, env=os.environ | (env or {}), timeout=240
    )
    assert "Traceback" not in done.stderr, done.stderr
    assert (done.returncode == 0) == ok, done.stdout + done.stderr
    return done


def wait_for(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)
    return found


@cache
def auto(name):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name)


def auto_ids(name, texts, *, eos=True, split_special_tokens=True):
    tokenizer = auto(name) if isinstance(name, str) else name
    encoded = tokenizer(list(texts), add_special_tokens=False, split_special_tokens=split_special_tokens, verbose=False)
    return [ids + [tokenizer.eos_token_id] * eos for ids in encoded["input_ids"]]


def flat(documents):
    return [token for document in documents for token in document]


def needs(module):
    """A trainer's own package. CI installs them all, and may skip none."""
    return __import__(module, fromlist=["_"]) if FULL else pytest.importorskip(module)


def mosaic_streaming():
    sys.modules.setdefault("streaming.vision", types.ModuleType("vision"))  # it would need torchvision
    return needs("streaming")


def as_json(result):
    """A typed result, as `json=true` prints it."""
    return json.loads(msgspec.json.encode(result))


def inspect(folder, split="train", row=None, seq_len=None):
    return as_json(tokprep.inspect(folder, split=split, row=row, seq_len=seq_len))


def verify(folder, workers=2):
    return as_json(tokprep.verify(folder, workers=workers))


def plan(job):
    return as_json(job.plan())
