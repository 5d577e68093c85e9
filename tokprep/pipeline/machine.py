"""What a job sets up on one machine: the store, the pool, and the objects whose methods the workers run."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tokprep.describing import describe
from tokprep.hashing import fingerprint
from tokprep.pipeline.workers.blocks import REFERENCE, BlockWriter
from tokprep.pipeline.workers.cache import Cache
from tokprep.pipeline.workers.encode import ChunkEncoder
from tokprep.pipeline.workers.format import Formatter
from tokprep.pipeline.workers.gather import Gatherer
from tokprep.pipeline.workers.kept import KEPT_REFERENCE
from tokprep.pipeline.workers.pack import WindowPacker
from tokprep.release import VERSION
from tokprep.runtime.pool import Pool
from tokprep.runtime.store import Store
from tokprep.schema import Schema
from tokprep.settings import absolute
from tokprep.sinks import RawShard
from tokprep.spec.resolved import ResolvedJob
from tokprep.storage.durable import WORK
from tokprep.storage.places import output_place, scratch_place
from tokprep.storage.remote import links


@dataclass(frozen=True)
class Machine:
    pool: Pool
    store: Store
    schema: Schema
    block_writer: BlockWriter
    packer: WindowPacker
    gatherer: Gatherer
    formatter: Formatter
    downloads: bool  # ahead of their turn

    def remove_store(self) -> None:
        """The workers do it, as freeing a file's pages takes about as long as writing them."""
        folder = self.store.durable_place.folder
        for call in [self.pool.call(shutil.rmtree, inner, True) for inner in folder.glob("*")]:
            self.pool.next(call)
        shutil.rmtree(folder, ignore_errors=True)


def store_folder(output: Path, part: int) -> Path:
    """Once it exists, the part's blocks are durable, on any number of machines."""
    return output / WORK / f"store-{part}"


@contextmanager
def open_machine(job: ResolvedJob, part: int, name: str) -> Iterator[Machine]:
    """`name` is that of the lock which the caller holds."""
    resources, inputs, folder = job.spec.resources, job.plan.inputs, store_folder(job.folder, part)
    spill = output_place(job.folder / WORK / f"spill-{name}")
    if resources.scratch_folder:
        spill = scratch_place(resources.scratch_folder / f"tokprep-{fingerprint(str(job.folder))[:16]}-{name}")
    store = Store(spill, output_place(folder), resources.worker_count)
    # A user's packer may make any id that the sink holds.
    id_type = job.layout.dtype if job.packing.needs_ids else job.encoder.id_type
    schema = job.transforms.schema(id_type).plus(REFERENCE).plus(KEPT_REFERENCE if job.keeps_fields else ())
    encoder = ChunkEncoder(job.sources, inputs, job.encoder, job.transforms, schema, _cache(job))
    is_global = job.shuffle.reads_everything
    connections = resources.connections_for_a_worker
    downloads = connections > 1 and any(file.is_remote for file in inputs)
    new_writer = _fetching_writer(connections) if downloads else BlockWriter
    writer = new_writer(encoder, job.sources, inputs, store, schema, is_global or folder.exists(), is_global)
    gatherer = Gatherer(store, schema, job.packing.pad_id)
    packer = WindowPacker(job.packing, gatherer, store, schema)
    formatter = _formatter(job)
    methods = writer.blocks, writer.fill, writer.sync, gatherer.write, gatherer.write_deferred
    with store, links.sharing(inputs), Pool(resources.worker_count, *methods, packer.pack, formatter.format) as pool:
        yield Machine(pool, store, schema, writer, packer, gatherer, formatter, downloads)


def _fetching_writer(connections: int) -> Callable[..., BlockWriter]:
    from tokprep.pipeline.workers.fetch import FetchingBlockWriter  # a local job does without the HTTP client

    return partial(FetchingBlockWriter, connections=connections)


def _cache(job: ResolvedJob) -> Cache | None:
    if not job.spec.cache_dir:
        return None
    encoder, facts, schema = job.encoder, job.encoder.resolved.facts, job.transforms.chunk_schema(job.encoder.id_type)
    tokenizer = [facts.hash, facts.eos_id, facts.bos_id, facts.split_special_tokens, facts.extra_tokens, facts.versions]
    framing = [encoder.add_bos, encoder.add_eos, encoder.engine_name, encoder.resolved.correction]
    chat = [job.plan.tokenizer.chat_template or None, job.plan.tokenizer.chat_date or None]
    common = [VERSION, schema.table_type.descr, schema.token_type.descr, tokenizer, framing, chat]
    keys = [
        fingerprint([common, describe(source.stage) | {"on_error": source.replaces}, transforms])
        if not source.is_tokenized
        and (transforms := job.transforms.cache_key(number)) is not None
        and (source.commit or all(file.stamp for file in job.plan.inputs[source.first : source.stop]))
        else None
        for number, source in enumerate(job.sources)
    ]
    return Cache(Path(absolute(job.spec.cache_dir)), keys, job.plan.inputs, schema)


def _formatter(job: ResolvedJob) -> Formatter:
    new_shard = partial(
        RawShard,
        layout=job.layout,
        pads=job.packing.pads,
        inputs=job.plan.inputs,
        subsets=job.subsets(),
        encoder=job.encoder,
        tokenizer_name=job.plan.tokenizer.name,
        threads=job.spec.resources.worker_count,
        format_version=job.plan.format_version,
    )
    return Formatter(job.spec.sink, new_shard)
