"""Print the figures under Sizing in docs/reference/clusters.md: `python -m tests.benchmarks.sizing`.

Nothing runs at these sizes. The counts come from tokprep's own model and sizes, and from small Bloom filters.

The times in the manual are these counts divided by the following rates. Put in your own for another cluster.

- A core encodes and writes 20M tokens a second, on a fast engine. This was measured on two cores.
- The one process orders 0.5B tokens a second with a global shuffle and best fit, and 1B without. This was measured too.
- The shared file system moves 10 GB and opens 50,000 files a second, for all tasks together. This is assumed. Its
  traffic is the input, plus one write and one read of both the temporary tokens and the shards.
- A small read from a local SSD takes 100 microseconds. This is assumed, and so is that the page cache serves none.
"""

import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from tokprep.building.scale import ShuffledStore, count_blocks
from tokprep.ordering.dedup_index import _PAIR, _RUNS_PER_MERGE, KeyMap, _Run
from tokprep.sizes import DEFAULT_SIZES

TOKENS_PER_DOCUMENT = 1000
INPUT_BYTES_PER_TOKEN = 4.5
ID_BYTES = 2
ENTRY_BYTES = 90
STRIDE = 8 << 20
TASKS_BY_TOKENS = {1e10: 2, 1e11: 8, 1e12: 32, 15e12: 128}
KEYS_PER_DOCUMENT = {"dedup": 1, "near_dedup": 14}


@dataclass
class CountedRun:
    """Stands for a run of dedup's keys, of which only the sizes matter."""

    keys: int
    filter_words: int

    def halve_filter(self):
        self.filter_words //= 2


@cache
def passing_fraction(keys_per_word):
    """Measure the fraction of absent keys that a real filter lets pass."""
    key_count = 1 << 15
    keys = np.random.default_rng(0).integers(1, 2**64, 9 * key_count, np.uint64)
    pairs = np.zeros(key_count, _PAIR)
    pairs["key"] = np.sort(keys[:key_count])
    with tempfile.TemporaryDirectory() as folder:
        run = _Run(Path(folder, "run"), [pairs], key_count, max(round(key_count / keys_per_word), 1))
    words, bits = run._filter_bits(keys[key_count:])
    return np.mean((run._filter[words] & bits) == bits)


def page_reads(keys, memory_bytes):
    """Count the pages that are read in vain while distinct keys are added, by following the runs and their merges."""
    key_map = KeyMap(Path(), table_bits=1, filter_bytes=memory_bytes // 2)
    levels = key_map._levels = [[] for _ in range(16)]
    keys_per_spill = 1 << DEFAULT_SIZES.dedup_table_bits - 1
    reads = 0
    for _ in range(int(keys / keys_per_spill)):
        size = keys_per_spill
        for level in levels:
            level.append(CountedRun(size, key_map._make_room_for_filter(size)))
            if len(level) < _RUNS_PER_MERGE:
                break
            size *= _RUNS_PER_MERGE
            level.clear()
        runs = [run for level in levels for run in level]
        reads += keys_per_spill * sum(passing_fraction(run.keys / run.filter_words) for run in runs)
    return reads


def main():
    for tokens, tasks in TASKS_BY_TOKENS.items():
        documents = tokens / TOKENS_PER_DOCUMENT
        size = tokens * ID_BYTES
        blocks = count_blocks(tokens * INPUT_BYTES_PER_TOKEN, size + documents * ENTRY_BYTES, STRIDE, DEFAULT_SIZES)
        store = ShuffledStore(blocks=blocks, written_bytes=size, written_documents=documents)
        print(f"{tokens:.1e} tokens in {blocks:,} blocks")
        for count in (None, tasks):
            reads = store.reads(DEFAULT_SIZES, count)
            print(f"  shuffle=global, tasks={count}: {reads:.2e} reads of {size / reads / 1000:,.0f} kB")
        for name, keys in KEYS_PER_DOCUMENT.items():
            for memory_gb in (8, 64):
                reads = page_reads(documents * keys, memory_gb * 10**9)
                print(f"  {name}, mem_gb={memory_gb}: {documents * keys:.1e} keys, {reads:.2e} pages read")


if __name__ == "__main__":
    main()
