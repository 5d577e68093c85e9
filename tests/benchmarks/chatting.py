"""Conversations of about 3 kB, against `apply_chat_template` with masks."""

import json
import os
import sys
from itertools import pairwise

import numpy as np
from measuring import HERE, peer, run

sys.path.insert(0, str(HERE.parents[1]))
from tests.chat.talk import SMOL, TAGGED


def conversations(corpus, count):
    """English, cut into one to four exchanges."""

    def make(folder):
        texts = [text for text in corpus.english() if len(text) >= 2000]
        for part in range(8):
            with (folder / f"{part}.jsonl").open("w") as file:
                for number in range(part, count, 8):
                    text, turns = texts[number % len(texts)][:3400], 2 * (1 + number // 8 % 4)
                    cuts = pairwise(len(text) * turn // turns for turn in range(turns + 1))
                    roles = ["user", "assistant"] * 4
                    messages = [{"role": role, "content": text[a:b]} for role, (a, b) in zip(roles, cuts, strict=False)]
                    file.write(json.dumps({"messages": messages}, ensure_ascii=False) + "\n")

    return f"{corpus.once(f'chats-{count}', make)}/*.jsonl"


def compare(benchmark, count=60_000):
    """tokprep gets SmolLM2's own template, and has to derive the mask. The peer gets a copy with tags."""
    pattern, cores = conversations(benchmark.corpus, count), len(os.sched_getaffinity(0))
    ours = benchmark.ours(pattern, SMOL, "source.chat=true")
    run([*ours, "max_docs=1"], benchmark.work / "tokprep")
    batches = {"one_by_one": 1, "batched": 256}
    commands = {name: peer("chat_template", SMOL, TAGGED, cores, size, pattern) for name, size in batches.items()}
    pairs, repeats = [(name, "tokprep") for name in batches], benchmark.options.slow_repeats
    benchmark.compare(f"{count:,} conversations", commands | {"tokprep": ours}, *pairs, repeats=repeats)
    theirs = np.concatenate([np.load(path) for path in sorted(benchmark.work.glob("batched/*.npy"))], axis=1)
    mask = np.fromfile(benchmark.work / "tokprep/out/train_000000.mask", np.uint8)
    assert np.array_equal([benchmark.our_ids(), mask], theirs), "the ids or the masks differ"
