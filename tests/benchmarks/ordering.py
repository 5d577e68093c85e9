"""What the job's own process costs. Each function runs in a process of its own, and prints its figures as JSON."""

import json
import os
import sys
import time
from dataclasses import dataclass

import msgspec
import numpy as np
from tokprep.building.destination import Destination
from tokprep.building.opening import open_as_planned, open_folder

from tokprep import Job
from tokprep.building import assigning
from tokprep.building.part import run_part
from tokprep.hashing import scramble
from tokprep.output.journal import Formatted, Journal
from tokprep.output.manifest import Shard
from tokprep.packers import BestFit
from tokprep.pipeline.workers import blocks, format, gather, pack, read
from tokprep.runtime import Resources
from tokprep.sources import Files, Ingredient, Input, Listing, Mix, Records
from tokprep.tables import as_bytes, join

SHAPED = {"shuffle": "global", "packer": BestFit(), "seq_len": 4096}
BYTES_PER_TOKEN = 3.75


def settings_of(recipe, make_source):
    if recipe != "mix":
        return {"source": make_source(0, 1)} | (SHAPED if recipe == "shaped" else {})
    return {"source": Mix(sources={str(n): Ingredient(source=make_source(n, 3)) for n in range(3)})} | SHAPED


def own_share(recipe, *paths):
    """The CPU time of `Job.run()` in this process, and in its workers."""
    job = Job(**settings_of(recipe, lambda n, count: Files(path=paths[n::count])), output_dir="out")
    before = os.times()
    job.run()
    own_user, own_system, *workers, _ = np.subtract(os.times(), before)
    return {"own": own_user + own_system, "all": own_user + own_system + sum(workers)}


@dataclass
class MadeUp:
    name: int
    files: int
    file_bytes: int
    scheme: str = ""

    def listing(self):
        paths = (f"{self.scheme}corpus/{self.name}/{number:06}.parquet" for number in range(self.files))
        return Listing(inputs=[Input(path=path, name=path, size=self.file_bytes, splittable=True) for path in paths])

    def read(self, unit):
        for position in range(unit.start, unit.start + unit.size, 1 << 20):
            yield Records([b"some words " * 372] * 256, position=position)


def make_workers_instant(lengths):
    """They still get every message and answer it, with tables of real documents' lengths, but they touch no id."""

    def made_up_blocks(self, asked, start, enough_tokens):
        for place, (number, piece) in enumerate(asked.units):
            size = asked.share.unit(self.inputs, (number, piece)).size
            chunks = max(round(size / (2 * read.CHUNK_BYTES)), 1)  # a block has two
            count = int(size / chunks / BYTES_PER_TOKEN / lengths.mean())
            for chunk in range(chunks):
                table = np.zeros(count, self.schema.table_type)
                table["ordinal"] = table["record"] = np.arange(chunk * count, (chunk + 1) * count)
                table["input"], table["piece"], table["opens_record"] = number, piece, True
                table["hash"] = scramble(number, piece, table["ordinal"])
                table["length"] = lengths[table["hash"] % len(lengths)]
                if "key" in table.dtype.names:
                    table["key"] = table["hash"]
                end = (place, (chunk + 1) * count) if chunk + 1 < chunks else (place + 1, 0)
                info = msgspec.msgpack.encode([read.ChunkInfo(count, read.Remarks(), (place + 1) * size, end)])
                parts, block_bytes = [as_bytes(table).data, memoryview(info)], table.nbytes + len(info)
                stored = self.store.put(parts, block_bytes, is_durable=False)
                yield blocks.Block(stored, 0, count, block_bytes, end, is_last=end == asked.end)

    def made_up_format(self, raw, extent, stem):
        sizes = {"offset": 0, "length": extent.length, "padding": 0, "segments": 0, "documents": 0}
        shard = Shard(split=extent.split, file=stem, index=stem, ids_xxh3="", files={}, **sizes)
        return Formatted(number=extent.number, shard=shard, drafts={})

    blocks.BlockWriter.blocks, format.Formatter.format = made_up_blocks, made_up_format
    pack.WindowPacker.pack = lambda self, windows, is_durable: pack.Packed(join(windows), [])
    gather.Gatherer.write = lambda self, raw, piece: None


def _replay(job):
    resolved = open_folder(job, job.folder)
    started, cpu = time.perf_counter(), time.process_time()
    run_part(resolved, 0, Destination(job.folder))
    seconds, cpu = time.perf_counter() - started, time.process_time() - cpu
    tokens = sum(Journal(resolved.plan.partitions[0].work_folder(job.folder)).checkpoint.budgets["train"].taken)
    return {"tokens": tokens, "seconds": seconds, "cpu_seconds": cpu}


def replay(recipe, index, workers):
    """About 10B tokens, whose documents have the lengths of those in a shard's index."""
    make_workers_instant(np.diff(np.load(index)["end"].astype(np.int64), prepend=0))
    settings = settings_of(recipe, lambda name, count: MadeUp(name, 18 // count, 2 << 30))
    return _replay(Job(**settings, resources=Resources(workers=workers), output_dir="out"))


def listing(index, files, tasks):
    """A Hub data set of many 2 GB files: plan it, deal it out, start one task, and order its first 10B tokens."""
    source, found = MadeUp(0, int(files), 2 << 30, "made-up://"), {}
    job = Job(source=source, shuffle="window", resources=Resources(tasks=tasks), output_dir="out")
    job.tokenizer.resolve()

    def timed(name, action):
        started = time.process_time()
        result = action()
        found[name] = time.process_time() - started
        return result

    resolved = timed("plan", lambda: open_folder(job, job.folder))
    timed("assign", lambda: assigning.assign_encoding(resolved, int(tasks)))
    timed("open", lambda: open_as_planned(job, job.folder).subsets())
    timed("own_list", lambda: assigning.assigned(job.folder, "encode", 0, assigning.ToEncode))
    make_workers_instant(np.diff(np.load(index)["end"].astype(np.int64), prepend=0))
    return found | _replay(Job(source=source, shuffle="window", max_tokens="10B", output_dir="budget"))


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
