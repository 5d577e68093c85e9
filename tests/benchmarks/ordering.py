"""Measure what the job's own process costs. It orders all documents, so it limits what more workers can gain.

    python ordering.py FUNCTION ARGUMENT...

benchmark.py runs each public function in a process of its own, which prints its figures as JSON.
"""

import json
import os
import sys
import time
from dataclasses import dataclass

import msgspec
import numpy as np

from tokprep import Job
from tokprep.building.apply import open_output
from tokprep.building.part import run_part
from tokprep.building.schedule import TaskId, _assign_encoding, _assigned, _ToEncode, resolve_for_task
from tokprep.hashing import scramble
from tokprep.job import store_of
from tokprep.output.journal import Formatted, load_journals
from tokprep.output.manifest import Shard
from tokprep.packers import BestFit
from tokprep.pipeline.workers.block_layout import Block
from tokprep.pipeline.workers.blocks import BlockWriter
from tokprep.pipeline.workers.format import Formatter
from tokprep.pipeline.workers.gather import Gatherer
from tokprep.pipeline.workers.pack import Packed, WindowPacker
from tokprep.pipeline.workers.read import Annotations, ChunkInfo
from tokprep.runtime import Resources
from tokprep.sources import Files, Ingredient, Input, Listing, Mix, Records
from tokprep.tables import as_bytes, join

SHAPED = {"shuffle": "global", "packer": BestFit(), "seq_len": 4096}
BYTES_PER_TOKEN = 3.75
FILE_BYTES = 2 << 30
REPLAY_FILES = 18  # They hold about 10B tokens.


def own_share(recipe, *paths):
    """Return the CPU seconds that `Job.run()` takes in this process, and in all processes."""
    job = Job(**_settings(recipe, lambda number, count: Files(path=paths[number::count])), output_dir="out")
    before = os.times()
    job.run()
    own_user, own_system, workers_user, workers_system, _ = np.subtract(os.times(), before)
    own = own_user + own_system
    return {"own": own, "all": own + workers_user + workers_system}


def replay(recipe, index_path, workers):
    """Order about 10B tokens with instant workers. The documents have the lengths of those in a shard's index."""
    _make_workers_instant(index_path)
    settings = _settings(recipe, lambda number, count: _MadeUpSource(number, REPLAY_FILES // count))
    return _time_ordering(Job(**settings, resources=Resources(workers=workers), output_dir="out"))


def listing(index_path, files, tasks):
    """For a remote source of many files, time the plan, the assigning of tasks, a task's start, and the ordering."""
    source = _MadeUpSource(0, int(files), scheme="made-up://")
    job = Job(source=source, shuffle="window", resources=Resources(tasks=tasks), output_dir="out")
    job.tokenizer.resolve()
    cpu_seconds = {}

    def timed(name, action):
        started = time.process_time()
        result = action()
        cpu_seconds[name] = time.process_time() - started
        return result

    resolved = timed("plan", lambda: open_output(job, store_of(job)).job)
    timed("assign", lambda: _assign_encoding(resolved, int(tasks)))
    in_task = timed("open", lambda: resolve_for_task(job, store_of(job)))
    timed("own_list", lambda: _assigned(in_task, TaskId("encode", 0), _ToEncode))
    _make_workers_instant(index_path)
    return cpu_seconds | _time_ordering(Job(source=source, shuffle="window", max_tokens="10B", output_dir="budget"))


@dataclass
class _MadeUpSource:
    """Lists files that do not exist. Only the forecast reads any, as instant workers make up their tables."""

    number: int
    files: int
    scheme: str = ""

    def listing(self):
        paths = (f"{self.scheme}corpus/{self.number}/{file:06}.parquet" for file in range(self.files))
        return Listing(inputs=[Input(path=path, name=path, size=FILE_BYTES, splittable=True) for path in paths])

    def read(self, unit):
        for position in range(unit.start, unit.start + unit.size, 1 << 20):
            yield Records([b"some words " * 372] * 256, position=position)


def _settings(recipe, make_source):
    """Return a job's settings for "plain", "shaped" or "mix". `make_source(i, n)` makes the i-th of n sources."""
    if recipe == "mix":
        ingredients = {str(number): Ingredient(source=make_source(number, 3)) for number in range(3)}
        return {"source": Mix(sources=ingredients), **SHAPED}
    if recipe == "shaped":
        return {"source": make_source(0, 1), **SHAPED}
    return {"source": make_source(0, 1)}


def _time_ordering(job):
    """Run a job's only part, and return its tokens and what this process has spent on them."""
    resolved = open_output(job, store_of(job)).job
    started = time.perf_counter()
    started_cpu = time.process_time()
    run_part(resolved, 0)
    costs = {"seconds": time.perf_counter() - started, "cpu_seconds": time.process_time() - started_cpu}
    (journal,) = load_journals(resolved.store, resolved.plan.partitions)
    return {"tokens": sum(journal.checkpoint.budgets["train"].taken), **costs}


def _make_workers_instant(index_path):
    """Patch the workers so that they still get and answer every message, but touch no id."""
    lengths = np.diff(np.load(index_path)["end"].astype(np.int64), prepend=0)
    mean_document_bytes = BYTES_PER_TOKEN * lengths.mean()

    def made_up_table(schema, unit_id, ordinals):
        table = np.zeros(len(ordinals), schema.table_type)
        table["input"], table["piece"] = unit_id
        table["ordinal"] = ordinals
        table["record"] = ordinals
        table["opens_record"] = True
        table["hash"] = scramble(*unit_id, ordinals)
        table["length"] = lengths[table["hash"] % len(lengths)]
        if "key" in table.dtype.names:
            table["key"] = table["hash"]
        return table

    def made_up_blocks(self, read, start, enough_tokens):
        for unit_index, unit_id in enumerate(read.units):
            unit_bytes = read.share.unit(self.inputs, unit_id).size
            block_count = max(round(unit_bytes / (2 * self.sizes.chunk_bytes)), 1)  # A real block has two chunks.
            entries = int(unit_bytes / block_count / mean_document_bytes)
            for number in range(block_count):
                stop = (number + 1) * entries
                table = made_up_table(self.schema, unit_id, np.arange(stop - entries, stop))
                end = (unit_index + 1, 0) if number == block_count - 1 else (unit_index, stop)
                infos = msgspec.msgpack.encode([ChunkInfo(entries, Annotations(), (unit_index + 1) * unit_bytes, end)])
                size = table.nbytes + len(infos)
                stored = self.store.put([as_bytes(table).data, memoryview(infos)], size, is_durable=False)
                yield Block(number=stored, tokens=0, entries=entries, size=size, end=end, is_last=end == read.end)

    def made_up_format(self, raw, extent, stem):
        sizes = {"offset": 0, "length": extent.length, "padding": 0, "segments": 0, "documents": 0}
        shard = Shard(split=extent.split, file=stem, index=stem, ids_xxh3="", files={}, **sizes)
        return Formatted(number=extent.number, shard=shard, drafts={})

    BlockWriter.blocks = made_up_blocks
    WindowPacker.pack = lambda self, windows, is_durable: Packed(join(windows), [])
    Gatherer.write = lambda self, raw, slice_: None
    Formatter.format = made_up_format


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
