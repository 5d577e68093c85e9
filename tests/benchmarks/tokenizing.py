"""Each tokenizer's engine, speed and time to prepare, in CPU time. It gives the figures of docs/tokenizers.md.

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
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FAST_BYTES, SLOW_BYTES, CHUNK_BYTES = 20_000_000, 1_000_000, 4_000_000
AUDIT_ONE_IN = 2000


def texts_of(corpus, kind):
    """A post is 200 characters of English and ten emoji, each as likely as another, those of Unicode 17 included."""
    import pyarrow

    file = Path(corpus, "zh.jsonl.zst" if kind == "zh" else "en-0.jsonl.zst")
    texts = [json.loads(line)["text"] for line in pyarrow.input_stream(file).read().splitlines()]
    if kind == "posts":
        blocks = [(0x1F300, 0x1F650), (0x1F680, 0x1F6D9), (0x1F90C, 0x1FA00), (0x1FA70, 0x1FAF9)]
        emoji, choose = [chr(point) for block in blocks for point in range(*block)], random.Random(0).choices
        starts = ((text, start) for text in texts for start in range(0, len(text), 200))
        texts = (f"{text[start : start + 200]} {''.join(choose(emoji, k=10))}" for text, start in starts)
    return (text.encode() for text in texts if text)


def chunks_of(texts, most_bytes):
    chunks, size = defaultdict(list), 0
    for text in texts:
        chunks[size // CHUNK_BYTES].append(text)
        if (size := size + len(text)) >= most_bytes:
            break
    return list(chunks.values()), size


def measure(kind, corpus, tokenizer, engine):
    """Runs in the process of one measurement, with the tokprep that is to be measured."""
    import psutil

    from tokprep.tokenization import Tokenizer
    from tokprep.tokenization.encoder import Encoder

    name, _, pattern = tokenizer.partition("@")
    resolved = Tokenizer(name=name, engine=engine, **{"pattern": pattern} if pattern else {}).resolve()
    if kind == "prepare":
        return {"prepare s": sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])}
    encoder = Encoder(resolved, engine=engine)
    chunks, size = chunks_of(
        texts_of(corpus, kind), SLOW_BYTES if encoder.why_slow else FAST_BYTES // (1 + 3 * (kind == "posts"))
    )
    memory, started = psutil.Process().memory_info().rss, time.process_time()
    encoder.encode([b"a"], audit=[0])  # loads both engines
    loaded = time.process_time()
    for chunk in chunks:
        encoder.encode(chunk, audit=range(0, len(chunk), AUDIT_ONE_IN))
    found = {"engine": encoder.engine_name, f"{kind} MB/s": size / 1e6 / (time.process_time() - loaded)}
    return found | {"load s": loaded - started, f"{kind} MB": (psutil.Process().memory_info().rss - memory) / 1e6}


def in_process(checkout, cache, *arguments):
    environment = {"PYTHONPATH": str(checkout), "TOKPREP_CACHE": str(cache)}
    if arguments[0] != "prepare":
        environment["TOKENIZERS_PARALLELISM"] = "false"  # as in a worker
    command = [sys.executable, __file__, "--measure", json.dumps(arguments)]
    done = subprocess.run(command, env=os.environ | environment, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus")
    parser.add_argument("tokenizers", nargs="+")
    parser.add_argument("--kinds", nargs="+", default=["prepare", "en", "zh"], choices=["prepare", "en", "zh", "posts"])
    parser.add_argument("--baseline", type=Path, help="another checkout to compare with")
    parser.add_argument("--engine", help="a `tokenizer.engine` to compare with auto")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    sides = {"": (ROOT, "auto")}
    sides |= {"baseline": (options.baseline.resolve(), "auto")} if options.baseline else {}
    sides |= {options.engine: (ROOT, options.engine)} if options.engine else {}
    cases = [(tokenizer, side, kind) for tokenizer in options.tokenizers for side in sides for kind in options.kinds]
    found = {case[:2]: defaultdict(list) for case in cases}
    with tempfile.TemporaryDirectory() as scratch:
        for number in range(options.rounds):
            for tokenizer, side, kind in random.Random(number).sample(cases, len(cases)):
                checkout, engine = sides[side]
                cache = tempfile.mkdtemp(dir=scratch) if kind == "prepare" else scratch
                for key, value in in_process(checkout, cache, kind, options.corpus, tokenizer, engine).items():
                    found[tokenizer, side][key].append(value)
    for (tokenizer, side), figures in found.items():
        engine = figures.pop("engine", [""])[0]
        medians = (f"{key} {statistics.median(values):.1f}" for key, values in sorted(figures.items()))
        print(tokenizer, side, engine, *medians, sep="  ")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        print(json.dumps(measure(*json.loads(sys.argv[2]))))
    else:
        main()
