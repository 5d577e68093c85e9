"""Estimates the two loads that more machines do not lighten: on the one ordering process, and on the file system.

It gives the warnings for very large jobs, and the figures under Sizing in docs/reference/clusters.md.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tokprep.building.forecast import Forecast, Rates
from tokprep.jobspec.resolve import ResolvedJob
from tokprep.ordering.dedup_index import FILTER_BYTES_PER_KEY, RUN_BYTES_PER_KEY
from tokprep.pipeline.reads import durable_read_bytes
from tokprep.sizes import Sizes

_SEE_DOCS = "See Sizing in docs/reference/clusters.md."
_DENSE_RATES = Rates(tokens=1, records=0.03)  # For each byte of a compressed file of single sentences.


@dataclass(frozen=True, kw_only=True)
class ShuffledStore:
    """The size of a global shuffle: how many blocks it stores, and how much it writes from them into shards."""

    blocks: float  # How many hold one epoch of all sources. A slice needs a little of every block.
    written_bytes: float
    written_documents: float

    def reads(self, sizes: Sizes, tasks: int | None) -> float:
        """Estimate how many reads of blocks it takes to write the shards. `tasks` is None in a build without tasks.

        Each read opens a file. A build without tasks reads every block for each slice. A task reads every block for
        each batch of slices (`pipeline/slice_batches.py`). Neither needs more than one read for each document.
        """
        slices = math.ceil(self.written_bytes / sizes.slice_bytes)
        ranges = min(slices * self.blocks, self.written_documents)
        if tasks is None:
            return ranges
        batches = max(self.written_bytes / sizes.batch_bytes, ranges / sizes.batch_ranges)
        batches_per_task = math.ceil(batches / tasks)
        return min(tasks * batches_per_task * self.blocks, ranges)


def count_blocks(input_bytes: float, store_bytes: float, stride: int, sizes: Sizes) -> int:
    """Estimate the blocks of a source whose ids and tables take `store_bytes`. `stride` is the size of its units."""
    reads = math.ceil(input_bytes / durable_read_bytes(int(input_bytes), stride))
    blocks_per_read = math.ceil(store_bytes / max(reads, 1) / sizes.durable_block_bytes)
    return reads * blocks_per_read


def may_be_large(job: ResolvedJob) -> bool:
    """Return whether a job would get a warning if its input were very dense. Only then is it worth a sample."""
    return bool(scale_warnings(job, dict.fromkeys(range(len(job.sources)), _DENSE_RATES)))


def scale_warnings(job: ResolvedJob, rates: Mapping[int, Rates]) -> list[str]:
    """Warn of a job that is so large that its ordering or its reads will take most of the time."""
    sizes = job.spec.resources.sizes
    has_tasks = job.spec.resources.tasks > 1
    forecasts = [Forecast(partition, rates) for partition in job.partitions]
    warnings = []

    keys = _dedup_keys(job, forecasts)
    if keys > sizes.many_dedup_keys:
        warnings.append(
            f"One process has to look up about {keys:,.0f} keys for duplicates, which may take hours or days. "
            f"Give it {keys * RUN_BYTES_PER_KEY / 1e9:,.0f} GB of resources.scratch on a local SSD, "
            f"and {math.ceil(2 * keys * FILTER_BYTES_PER_KEY / 1e9):,} GB of memory or more. {_SEE_DOCS}"
        )
    documents = sum(
        forecast.rates_of(source).records * forecast.bytes_read(source)
        for forecast in forecasts
        for source in forecast.partition.read_sources
    )
    if has_tasks and documents > sizes.many_documents:
        warnings.append(
            f"One task has to order about {documents:,.0f} documents while the others wait, which may take hours. "
            f"If the job needs neither dedup nor shuffle=global, use parts instead of resources.tasks. {_SEE_DOCS}"
        )
    reads = store_reads(job, forecasts)
    if reads > sizes.many_reads:
        remedy = "Shuffle less at a time" if has_tasks else "Use resources.tasks, which needs far fewer"
        warnings.append(
            f"shuffle=global will open and read its work files about {reads:,.0f} times, "
            f"which a shared file system may take hours for. {remedy}, or set shuffle=window. {_SEE_DOCS}"
        )
    return warnings


def store_reads(job: ResolvedJob, forecasts: Sequence[Forecast]) -> float:
    """Return how many reads the global shuffles of these partitions take to write their shards."""
    resources = job.spec.resources
    stores = [_shuffled_store(job, forecast) for forecast in forecasts if forecast.partition.shuffle.reads_everything]
    all_bytes = max(sum(store.written_bytes for store in stores), 1)
    reads = 0.0
    for store in stores:
        tasks_of_partition = max(round(resources.tasks * store.written_bytes / all_bytes), 1)
        reads += store.reads(resources.sizes, tasks_of_partition if resources.tasks > 1 else None)
    return reads


def _shuffled_store(job: ResolvedJob, forecast: Forecast) -> ShuffledStore:
    partition = forecast.partition
    schema = job.transforms.schema(job.encoder.id_type)
    blocks = written_tokens = written_documents = 0.0
    for source, plan in partition.read_sources.items():
        rates = forecast.rates_of(source)
        input_bytes = forecast.epoch_bytes(source)
        tokens_bytes = input_bytes * rates.tokens * schema.token_type.itemsize * partition.encoded_fraction
        table_bytes = input_bytes * rates.records * schema.table_type.itemsize
        blocks += count_blocks(input_bytes, tokens_bytes + table_bytes, plan.share.stride, job.spec.resources.sizes)
        tokens = forecast.tokens_used(source) * partition.encoded_fraction
        written_tokens += tokens
        written_documents += tokens * rates.records / rates.tokens
    written_bytes = written_tokens * schema.token_type.itemsize
    return ShuffledStore(blocks=blocks, written_bytes=written_bytes, written_documents=written_documents)


def _dedup_keys(job: ResolvedJob, forecasts: Sequence[Forecast]) -> float:
    """Count the keys of all documents that are read, as if none were a duplicate. A later epoch adds none."""
    keys = 0.0
    for forecast in forecasts:
        for source in forecast.partition.read_sources:
            input_bytes = min(forecast.bytes_read(source), forecast.epoch_bytes(source))
            documents = input_bytes * forecast.rates_of(source).records * forecast.partition.encoded_fraction
            keys += documents * job.transforms.keys_per_document(source)
    return keys
