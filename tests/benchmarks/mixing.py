"""Measure `TokenMix`: its rows a second against one `TokenDataset`'s, and its start with very many rows."""

import json
import shutil
import statistics
import tempfile
import time
import tracemalloc
from itertools import islice
from pathlib import Path

from tokprep import Job
from tokprep.sinks import Npy
from tokprep.sources import Tokens

BATCH_ROWS = 32
TIMED_ROWS = 100_000
ROUNDS = 15
OUTPUTS = 100
# The number of outputs, the row length, and whether there are labels.
CASES = [(2, 128, False), (2, 2048, False), (100, 128, False), (100, 2048, False), (100, 2048, True)]


def compare_with_dataset(bench):
    """Time a `DataLoader` over a mix, and one over an output of one shard with as many tokens."""
    import torch

    from tokprep import TokenDataset, TokenMix, TokenSampler

    torch.set_num_threads(1)
    whole = _english(bench)
    for outputs, seq_len, labels in CASES:
        dataset = TokenDataset(whole, seq_len, labels=labels)
        datasets = {path.name: TokenDataset(path, seq_len, labels=labels) for path in _pieces(bench, whole, outputs)}
        weights = {name: 1 / (1 + int(name)) for name in datasets}
        batches = min(TIMED_ROWS // (10 if labels else 1), len(dataset)) // BATCH_ROWS
        mix = TokenMix(datasets, [(10**9, weights)], max_epochs=float("inf"))
        ratios = []
        for _ in range(1 + ROUNDS):
            alone = _seconds_to_load(dataset, TokenSampler(dataset), batches)
            ratios.append(alone / _seconds_to_load(mix, TokenSampler(mix, shuffle=False), batches))
        del ratios[0]  # In that round, both map their files.
        print(
            f"TokenMix of {outputs}, seq_len={seq_len}, labels={labels}: {statistics.median(ratios):.2f} times one "
            f"TokenDataset's rows a second ({min(ratios):.2f} to {max(ratios):.2f})",
            flush=True,
        )


def measure_start(bench):
    """Time the way to the first batch, for 100 outputs and four stages. The outputs' files are sparse."""
    from torch.utils.data import DataLoader

    from tokprep import TokenDataset, TokenMix, TokenSampler

    def first_batch(datasets):
        stage = (sum(map(len, datasets.values())) // 4, dict.fromkeys(datasets, 1))
        mix = TokenMix(datasets, [stage] * 4, max_epochs=2)
        return next(iter(DataLoader(mix, BATCH_ROWS, sampler=TokenSampler(mix, shuffle=False))))

    for rows, shards in [(10**6, 1), (10**10, 1), (10**10, 128)]:
        with tempfile.TemporaryDirectory(dir=bench.work) as scratch:
            folder = _sparse_output(Path(scratch), tokens=rows // OUTPUTS * 128, shards=shards)
            started = time.process_time()
            datasets = {str(number): TokenDataset(folder, 128) for number in range(OUTPUTS)}
            opened = time.process_time()
            first_batch(datasets)
            loaded = time.process_time()
            tracemalloc.start()
            first_batch(datasets)
            peak_bytes = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        print(
            f"{rows:,} rows in {OUTPUTS} outputs of {shards} shard(s): {opened - started:.2f} s to open them, then "
            f"{loaded - opened:.2f} s and {peak_bytes / 1e6:.1f} MB to a mix's first batch",
            flush=True,
        )


def _seconds_to_load(dataset, sampler, batches):
    from torch.utils.data import DataLoader

    started = time.process_time()
    for _ in islice(DataLoader(dataset, BATCH_ROWS, sampler=sampler), batches):
        pass
    return time.process_time() - started


def _english(bench):
    return Job(source=bench.corpus.files("en", "jsonl"), output_dir=bench.work / "mix/whole").run().folder


def _pieces(bench, whole, outputs):
    """Return copies of an output of one shard, which together have as many tokens as the whole one."""
    tokens = json.loads((whole / "manifest.json").read_bytes())["tokens"] // outputs
    folders = [bench.work / f"mix/{outputs}/{number}" for number in range(outputs)]
    Job(source=Tokens(path=whole), max_tokens=tokens, output_dir=folders[0]).run()
    for folder in folders[1:]:
        if not folder.exists():
            shutil.copytree(folders[0], folder, ignore=shutil.ignore_patterns("tokenizer", ".tokprep"))
    return folders


def _sparse_output(scratch, tokens, shards):
    """Build a tiny output of so many shards, and stretch those and their entries in the manifest."""
    job = Job(source=["abcdefg"] * shards, tokenizer="bytes", sink=Npy(shard_tokens=8), output_dir=scratch / "out")
    folder = job.run().folder
    manifest = json.loads((folder / "manifest.json").read_bytes())
    for shard in manifest["shards"]:
        shard["length"] = tokens // shards
        size = shard["files"][shard["file"]]["size"] = shard["offset"] + 2 * shard["length"]
        with (folder / shard["file"]).open("r+b") as file:
            file.truncate(size)
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return folder
