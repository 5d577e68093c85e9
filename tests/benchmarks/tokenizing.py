"""Measure each tokenizer's speed and its time to prepare, in CPU time. docs/design/benchmarks.md has the figures.

    python tests/benchmarks/tokenizing.py CORPUS TOKENIZER... [--baseline CHECKOUT]

CORPUS is a folder with en-0.jsonl.zst and zh.jsonl.zst. A TOKENIZER is a `tokenizer.name`, or FILE@PATTERN for a
tiktoken file. Every measurement has a process of its own, and each round takes all of them in a new order.
"""

import argparse
import json
import os
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from itertools import product
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FAST_ENGINE_BYTES = 20_000_000  # How much text is encoded. For posts, it is a quarter of this.
SLOW_ENGINE_BYTES = 1_000_000
CHUNK_BYTES = 4_000_000
AUDIT_ONE_IN = 2000
EMOJI_BLOCKS = [(0x1F300, 0x1F650), (0x1F680, 0x1F6D9), (0x1F90C, 0x1FA00), (0x1FA70, 0x1FAF9)]  # Up to Unicode 17.


def texts_of(corpus, kind):
    """Yield the texts of a kind, which is `en`, `zh` or `posts`, as UTF-8."""
    import pyarrow

    file = Path(corpus, "zh.jsonl.zst" if kind == "zh" else "en-0.jsonl.zst")
    texts = [json.loads(line)["text"] for line in pyarrow.input_stream(file).read().splitlines()]
    if kind == "posts":
        texts = posts_from(texts)
    return (text.encode() for text in texts if text)


def posts_from(texts):
    """Cut texts into posts, each of 200 characters and ten random emoji."""
    emoji = [chr(code_point) for block in EMOJI_BLOCKS for code_point in range(*block)]
    generator = random.Random(0)
    for text in texts:
        for start in range(0, len(text), 200):
            yield f"{text[start : start + 200]} {''.join(generator.choices(emoji, k=10))}"


def chunks_of(texts, enough_bytes):
    """Group the first texts into chunks, and return those and their total size."""
    chunks = defaultdict(list)
    size = 0
    for text in texts:
        chunks[size // CHUNK_BYTES].append(text)
        size += len(text)
        if size >= enough_bytes:
            break
    return list(chunks.values()), size


def measure(kind, corpus, tokenizer, engine):
    """Take one measurement in this process, and return its figures by their labels."""
    import psutil

    from tokprep.tokenization import Tokenizer
    from tokprep.tokenization.encoder import Encoder

    name, _, pattern = tokenizer.partition("@")
    keys = {"pattern": pattern} if pattern else {}
    resolved = Tokenizer(name=name, engine=engine, **keys).resolve()
    if kind == "prepare":  # A child process has done that.
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return {"prepare s": usage.ru_utime + usage.ru_stime}

    encoder = Encoder(resolved, engine=engine)
    if encoder.why_slow:
        enough_bytes = SLOW_ENGINE_BYTES
    elif kind == "posts":
        enough_bytes = FAST_ENGINE_BYTES // 4
    else:
        enough_bytes = FAST_ENGINE_BYTES
    chunks, size = chunks_of(texts_of(corpus, kind), enough_bytes)

    memory_before = psutil.Process().memory_info().rss
    started = time.process_time()
    encoder.encode([b"a"], audit=[0])  # This loads both engines.
    loaded = time.process_time()
    for chunk in chunks:
        encoder.encode(chunk, audit=range(0, len(chunk), AUDIT_ONE_IN))
    return {
        "engine": encoder.engine_name,
        f"{kind} MB/s": size / 1e6 / (time.process_time() - loaded),
        "load s": loaded - started,
        f"{kind} MB": (psutil.Process().memory_info().rss - memory_before) / 1e6,
    }


def measure_in_new_process(checkout, cache, kind, *arguments):
    """Call `measure` in a new process that imports a checkout's tokprep."""
    environment = {"PYTHONPATH": str(checkout), "TOKPREP_CACHE": str(cache)}
    if kind != "prepare":
        environment["TOKENIZERS_PARALLELISM"] = "false"  # It is so in a worker too.
    command = [sys.executable, __file__, "--measure", json.dumps([kind, *arguments])]
    process = subprocess.run(command, env=os.environ | environment, stdout=subprocess.PIPE, check=True)
    return json.loads(process.stdout.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus")
    parser.add_argument("tokenizers", nargs="+")
    parser.add_argument("--kinds", nargs="+", default=["prepare", "en", "zh"], choices=["prepare", "en", "zh", "posts"])
    parser.add_argument("--baseline", type=Path, help="another checkout to compare with")
    parser.add_argument("--engine", help="a `tokenizer.engine` to compare with auto")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    variants = {"": (ROOT, "auto")}  # The checkout and the engine of each, by its label.
    if options.baseline:
        variants["baseline"] = (options.baseline.resolve(), "auto")
    if options.engine:
        variants[options.engine] = (ROOT, options.engine)
    measurements = list(product(options.tokenizers, variants, options.kinds))
    results = {row: defaultdict(list) for row in product(options.tokenizers, variants)}
    with tempfile.TemporaryDirectory() as shared_cache:
        for number in range(options.rounds):
            for tokenizer, variant, kind in random.Random(number).sample(measurements, len(measurements)):
                checkout, engine = variants[variant]
                cache = tempfile.mkdtemp(dir=shared_cache) if kind == "prepare" else shared_cache
                figures = measure_in_new_process(checkout, cache, kind, options.corpus, tokenizer, engine)
                for label, value in figures.items():
                    results[tokenizer, variant][label].append(value)

    for (tokenizer, variant), figures in results.items():
        engine = figures.pop("engine", [""])[0]
        medians = (f"{label} {statistics.median(values):.1f}" for label, values in sorted(figures.items()))
        print(tokenizer, variant, engine, *medians, sep="  ")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        print(json.dumps(measure(*json.loads(sys.argv[2]))))
    else:
        main()
