"""How far a part is, by the work that it has done of the work that it is expected to take."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate

from tokprep.ordering.selector import Reached
from tokprep.ordering.stream import WINDOW_TOKENS
from tokprep.output.plan import Partition
from tokprep.runtime.progress import Progress
from tokprep.spec.resolved import ResolvedJob

_READING = 0.8  # of the work, with encoding; the rest is writing
_BYTES_PER_TOKEN = 4
_COST_OF_UNENCODED = 0.3  # of a byte that a validation set only looks through


class PartProgress:
    def __init__(self, job: ResolvedJob, progress: Progress, partitions: Sequence[Partition]) -> None:
        self._job, self._progress, self._input_bytes = job, progress, cache(self._count_input_bytes)
        work = [1 + self._work(partition) for partition in partitions]
        spans = zip(partitions, accumulate(work, initial=0.0), work, strict=False)
        self._spans, self._total = {one.number: (before, size) for one, before, size in spans}, sum(work)
        self._tokens: dict[int, int] = {}

    def update(self, partition: Partition, look: Callable[[], Reached]) -> None:
        if self._progress.is_due:
            reached, (before, size) = look(), self._spans[partition.number]
            self._tokens[partition.number] = sum(reached.tokens)
            fraction = (before + self._fraction(partition, reached) * size) / self._total
            self._progress.update(sum(self._tokens.values()), fraction)

    def _work(self, partition: Partition) -> float:
        """In bytes of input, as far as that can be told before any is read."""
        job, total = self._job, 0.0
        is_all_read, is_validation = job.shuffle_of(partition).reads_everything, partition.validates is not None
        for number in job.sources_of(partition):
            size = sum(file.size for file in partition.shares[number].files(job.plan.inputs))
            tokens = job.tokens_wanted(partition, number) / (job.spec.val_fraction if is_validation else 1)
            total += size if is_all_read else min(size, tokens * _BYTES_PER_TOKEN)
        return total * (_COST_OF_UNENCODED if is_validation else 1)

    def _fraction(self, partition: Partition, now: Reached) -> float:
        job, sources = self._job, self._job.sources_of(partition)
        input_bytes = self._input_bytes(partition.number)
        if not sum(now.tokens):  # as while it passes over the documents of an earlier phase
            return 0 if partition.max_tokens else max(now.passes)
        per_byte = sum(now.tokens) / max(sum(now.passes[number] * input_bytes[number] for number in sources), 1)
        sizes, per_record = {}, {}  # in tokens
        for number in sources:
            tokens, passes, counts = now.tokens[number], now.passes[number], now.counts[number]
            per_record[number] = counts["tokens"] / max(counts.get("records", 0), 1)
            size = tokens / passes if tokens and passes else input_bytes[number] * per_byte
            sizes[number] = max(min(size, (partition.max_docs or math.inf) * (per_record[number] or math.inf)), 1)
        mix_end = min(sizes[number] * source.max_epochs / source.fraction for number, source in sources.items())
        read = needed = 0.0
        for number, source in sources.items():
            some = min(job.tokens_wanted(partition, number), mix_end * source.fraction)
            some += min(job.extra_documents(partition, number) * per_record[number], WINDOW_TOKENS)
            if job.shuffle_of(partition).reads_everything:
                some = math.ceil(some / sizes[number]) * sizes[number]
            some = max(min(some, sizes[number] * math.ceil(source.max_epochs)), 1)
            read, needed = read + min(now.tokens[number], some), needed + some
        written = max(now.taken / mix_end, now.fractions.get("train" if partition.validates is None else "val", 0))
        if "val" in now.fractions:  # it goes on until it is full, or the sources end
            written = min(written, max(now.fractions["val"], min(now.passes[number] for number in sources)))
        return _READING * read / needed + (1 - _READING) * min(written, 1)

    def _count_input_bytes(self, number: int) -> dict[int, int]:
        job, partition = self._job, self._job.plan.partitions[number]
        return {source: int(job.units(partition, source).starts[-1]) for source in job.sources_of(partition)}
