"""Sets a job up on one machine: the store of blocks, the pool, the workers' objects and the stages.

It is the only module of the pipeline that sees the whole job.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from tokprep.batch import Schema
from tokprep.hashing import fingerprint
from tokprep.jobspec.resolve import ResolvedJob
from tokprep.ordering.dedup_index import DedupIndex
from tokprep.output.describing import describe
from tokprep.output.journal import Journal
from tokprep.output.logs import key_log_name
from tokprep.pipeline.machine import Machine, SliceWriter
from tokprep.pipeline.stages import Stages
from tokprep.pipeline.workers.block_layout import REFERENCE
from tokprep.pipeline.workers.blocks import BlockWriter
from tokprep.pipeline.workers.cache import Cache
from tokprep.pipeline.workers.encode import ChunkEncoder
from tokprep.pipeline.workers.format import Formatter
from tokprep.pipeline.workers.gather import Gatherer
from tokprep.pipeline.workers.kept import KEPT_REFERENCE
from tokprep.pipeline.workers.pack import WindowPacker
from tokprep.pipeline.workers.regroup import Regrouper
from tokprep.runtime.block_store import BlockStore
from tokprep.runtime.pool import Pool
from tokprep.settings import VERSION, absolute
from tokprep.sinks import RawShard
from tokprep.storage.labelled_folders import label_as_output, label_as_scratch
from tokprep.storage.remote import links
from tokprep.storage.store import BLOCK_FOLDERS, WORK


def block_folder(job: ResolvedJob, part: int) -> Path:
    """Return the folder for a part's durable blocks. Once it exists, every machine makes that part's blocks durable."""
    return job.store.path(f"{BLOCK_FOLDERS}{part}")


@contextmanager
def open_machine(job: ResolvedJob, part: int, lease_name: str) -> Iterator[Machine]:
    """Start the workers for a part. The temporary folder is named after the caller's lease, and so is its alone."""
    resources = job.spec.resources
    sizes = resources.sizes
    inputs = job.plan.inputs
    store = _block_store(job, part, lease_name)
    schema = _schema(job)

    connections = resources.connections_for_a_worker
    downloads = connections > 1 and any(file.is_remote for file in inputs)
    new_writer: Callable[..., BlockWriter] = BlockWriter
    if downloads:
        from tokprep.pipeline.workers.fetch import FetchingBlockWriter  # A local job does without the HTTP client.

        new_writer = partial(FetchingBlockWriter, connections=connections)
    writer = new_writer(
        encoder=ChunkEncoder(job.sources, inputs, job.encoder, job.transforms, schema, sizes, _cache(job)),
        sources=job.sources,
        inputs=inputs,
        store=store,
        schema=schema,
        sizes=sizes,
        is_durable=job.shuffle.reads_everything or block_folder(job, part).exists(),
        sorts_by_key=job.shuffle.reads_everything,
    )
    gatherer = Gatherer(store, schema, job.packing.pad_id)
    packer = WindowPacker(job.packing, gatherer, store, schema)
    regrouper = Regrouper(store, gatherer, sizes.read_gap_bytes)
    formatter = _formatter(job)
    worker_methods = (
        writer.blocks,
        writer.encode_portion,
        writer.fill,
        writer.fill_portion,
        writer.sync,
        packer.pack,
        gatherer.write,
        gatherer.write_saved,
        regrouper.list_ranges,
        regrouper.copy,
        regrouper.write,
        formatter.format,
    )
    with store, links.sharing(inputs), Pool(resources.worker_count, *worker_methods) as pool:
        yield Machine(pool, store, schema, sizes, writer, packer, gatherer, regrouper, formatter, downloads)


def make_stages(job: ResolvedJob, machine: Machine, slice_writer: SliceWriter, journals: Sequence[Journal]) -> Stages:
    """Build the stages for one part. `journals` has the journal of each of its partitions."""
    return Stages(
        machine=machine,
        slice_writer=slice_writer,
        sources=job.sources,
        transforms=job.transforms,
        dedup_indexes=_dedup_indexes(job, machine, journals),
        kinds=job.kinds,
        packing=job.packing,
        layout=job.layout,
        is_mix=job.partitioning.is_mix,
        partition_count=max(len(journals), 1),
    )


def _block_store(job: ResolvedJob, part: int, lease_name: str) -> BlockStore:
    resources = job.spec.resources
    if resources.scratch_folder:
        spill = label_as_scratch(resources.scratch_folder / f"tokprep-{fingerprint(str(job.folder))[:16]}-{lease_name}")
    else:
        spill = label_as_output(job.store.path(f"{WORK}/spill-{lease_name}"))
    durable_root = label_as_output(block_folder(job, part))
    return BlockStore(spill, durable_root, resources.worker_count, resources.sizes.slots_per_worker)


def _schema(job: ResolvedJob) -> Schema:
    """Return the columns that the job's blocks have."""
    id_type = job.layout.dtype if job.packing.needs_ids else job.encoder.id_type  # A user's packer may make any id.
    schema = job.transforms.schema(id_type).plus(REFERENCE)
    return schema.plus(KEPT_REFERENCE) if job.keeps_fields else schema


def _dedup_indexes(job: ResolvedJob, machine: Machine, journals: Sequence[Journal]) -> dict[int, DedupIndex]:
    """Load the index of each transform that finds duplicates. Such a job has only one part."""
    shapes = job.transforms.key_shapes
    all_keys_per_document = sum(keys for keys, _ in shapes.values())
    filter_bytes = job.spec.resources.memory_bytes // 2  # The rest is for the workers, and for the page cache.
    indexes = {}
    for number, shape in shapes.items():
        # The partitions append to one log, one after another. So the largest committed length is the latest.
        sizes = [journal.checkpoint.owners[number] for journal in journals if journal.checkpoint]
        indexes[number] = DedupIndex(
            job.store.path(key_log_name(number)),
            max(sizes, default=0),
            shape,
            machine.store.spill / f"keys-{number}",
            table_bits=machine.sizes.dedup_table_bits,
            filter_bytes=filter_bytes * shape[0] // all_keys_per_document,
        )
    return indexes


def _cache(job: ResolvedJob) -> Cache | None:
    if not job.spec.cache_dir:
        return None
    schema = job.transforms.chunk_schema(job.encoder.id_type)
    keys = [_cache_key(job, number, schema) for number in range(len(job.sources))]
    return Cache(Path(absolute(job.spec.cache_dir)), keys, job.plan.inputs, schema)


def _cache_key(job: ResolvedJob, number: int, schema: Schema) -> str | None:
    """Hash all that decides a source's chunks, except for its inputs. Return None if they should not be cached."""
    source = job.sources[number]
    transforms = job.transforms.cache_key(number)
    changes_can_be_seen = source.commit or all(file.stamp for file in job.plan.inputs[source.first : source.stop])
    if source.is_tokenized or transforms is None or not changes_can_be_seen:
        return None
    encoder = job.encoder
    facts = encoder.resolved.facts
    return fingerprint(
        {
            "layout": [VERSION, schema.table_type.descr, schema.token_type.descr],
            "vocabulary": [facts.hash, facts.eos_id, facts.bos_id, facts.split_special_tokens, facts.extra_tokens],
            "engine": [encoder.engine_name, encoder.resolved.correction, facts.versions],
            "framing": [encoder.add_bos, encoder.add_eos],
            "chat": [job.plan.tokenizer.chat_template or None, job.plan.tokenizer.chat_date or None],
            "source": describe(source.stage) | {"on_error": source.replaces},
            "transforms": transforms,
        }
    )


def _formatter(job: ResolvedJob) -> Formatter:
    new_shard = partial(
        RawShard,
        layout=job.layout,
        kept_names=job.kept_names,
        pads=job.packing.pads,
        inputs=job.plan.inputs,
        subsets=job.subsets(),
        encoder=job.encoder,
        tokenizer_name=job.plan.tokenizer.name,
        threads=job.spec.resources.worker_count,
        format_version=job.plan.format_version,
    )
    return Formatter(job.spec.sink, new_shard)
