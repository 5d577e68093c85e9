"""Compare tokprep with `apply_chat_template`, on conversations of about 3 kB with loss masks."""

from itertools import cycle, pairwise

import numpy as np
from bench import allow_importing_tests, build_command
from corpus import write_jsonl
from measuring import CORES, call, run

CONVERSATIONS = 60_000
_FILES = 8


def compare_with_chat_template(bench):
    """Time both. tokprep derives the mask from SmolLM2's own template, whereas the peer gets a copy with tags."""
    allow_importing_tests()
    from tests.chat.talk import SMOL, TAGGED

    pattern = _conversation_files(bench.corpus)
    ours = build_command(pattern, "source.chat=true", tokenizer=SMOL)
    run([*ours, "max_docs=1"], bench.work / "tokprep")  # This fills the tokenizer cache.
    batch_sizes = {"one_by_one": 1, "batched": 256}
    peers = {
        name: call("peers.py", "chat_template", SMOL, TAGGED, CORES, size, pattern)
        for name, size in batch_sizes.items()
    }
    pairs = [(name, "tokprep") for name in peers]
    label = f"{CONVERSATIONS:,} conversations"
    bench.compare(label, peers | {"tokprep": ours}, *pairs, repeats=bench.options.slow_repeats)

    theirs = np.concatenate([np.load(path) for path in sorted(bench.work.glob("batched/*.npy"))], axis=1)
    our_mask = np.fromfile(bench.work / "tokprep/out/train_000000.mask", np.uint8)
    assert np.array_equal([bench.ids("tokprep"), our_mask], theirs), "the ids or the masks differ"


def _conversation_files(corpus):
    """Return a glob for English texts that are cut into conversations of one to four exchanges."""

    def write_files(folder):
        texts = [text[:3400] for text in corpus.english() if len(text) >= 2000]
        for file_number in range(_FILES):
            records = (
                _conversation(texts[number % len(texts)], exchanges=1 + number // _FILES % 4)
                for number in range(file_number, CONVERSATIONS, _FILES)
            )
            write_jsonl(folder / f"{file_number}.jsonl", records)

    return f"{corpus.derived(f'chats-{CONVERSATIONS}', write_files)}/*.jsonl"


def _conversation(text, exchanges):
    """Return a record in which the user and the assistant take turns to say equal parts of a text."""
    turns = 2 * exchanges
    cuts = [len(text) * turn // turns for turn in range(turns + 1)]
    roles = cycle(["user", "assistant"])
    return {"messages": [{"role": next(roles), "content": text[start:stop]} for start, stop in pairwise(cuts)]}
