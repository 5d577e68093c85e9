"""How far a job has come: for the display while a part runs, and for `action=inspect` on an unfinished output."""

from collections.abc import Callable, Sequence
from functools import cached_property

from tokprep.building.forecast import Forecast, rates_at, rates_so_far
from tokprep.errors import short
from tokprep.jobspec.partitions import PartitionPlan, resolve_roughly
from tokprep.ordering.selector import Reached
from tokprep.output.journal import Journal
from tokprep.output.plan import Plan
from tokprep.pipeline.steps import Steps
from tokprep.runtime.progress import Phase, Progress

_READING_SHARE = 0.8  # The share of the work that is reading and encoding. The rest is writing.
_COST_OF_SKIPPING = 0.3  # The cost of a byte that is read but not encoded, relative to one that is encoded.


class PartProgress:
    """Turns what each partition of a part has reached into one fraction and a phase, and shows those."""

    def __init__(self, display: Progress, partitions: Sequence[PartitionPlan]) -> None:
        self._display = display
        self._partitions = partitions
        self._tokens: dict[int, int] = {}  # By partition number: what the workers have encoded.
        self._taken: dict[int, int] = {}  # Likewise: the tokens that training has taken.
        self._work: dict[int, float] = {}
        self._work_before: dict[int, float] = {}
        self._total_work = 0.0
        for partition in partitions:
            self._work_before[partition.number] = self._total_work
            self._work[partition.number] = _expected_work(partition)
            self._total_work += self._work[partition.number]

    def update(self, partition: PartitionPlan, get_reached: Callable[[], Reached]) -> None:
        """Update the display if it is due. Only then is `get_reached` called."""
        if not self._display.is_due:
            return
        reached = get_reached()
        self._tokens[partition.number] = sum(reached.tokens)
        done = self._work_before[partition.number] + _fraction(partition, reached) * self._work[partition.number]
        self._display.update(sum(self._tokens.values()), done / self._total_work, self._phase(partition, reached))

    def framing(self, steps: Steps) -> Steps:
        """Yield the same steps. Before the first and after the last, when no update comes, say what is going on."""
        self._display.announce("reading the first documents", 0)
        yield from steps
        self._display.announce("finishing the last shards", 0.99)

    def _phase(self, partition: PartitionPlan, reached: Reached) -> Phase:
        """Name what a partition is doing.

        Shuffles, transforms and validation read more than `max_tokens`. So a count is either of the tokens that
        training has taken, which never pass that limit, or is labelled as tokens read.
        """
        tokens_read = sum(self._tokens.values())
        if "train" not in partition.splits:
            return Phase("filling validation", tokens_read, "tokens read")
        self._taken[partition.number] = reached.taken
        if reached.fractions.get("train", 0) >= 1 > reached.fractions.get("val", 1):
            return Phase("filling validation", tokens_read, "tokens read")
        if partition.shuffle.uses_keys and not reached.taken:
            return Phase("reading to shuffle", tokens_read, "tokens read")
        name = "shuffling and writing" if partition.shuffle.reads_everything else "tokenizing"
        return Phase(name, sum(self._taken.values()), self._unit)

    @cached_property
    def _unit(self) -> str:
        """The words after the count of training tokens. They give the limit, if there is just one."""
        limits = [plan.splits["train"].max_tokens for plan in self._partitions if "train" in plan.splits]
        return f"of {short(limits[0])} tokens" if len(limits) == 1 and limits[0] else "tokens"


def fraction_done(plan: Plan, journals: Sequence[Journal]) -> float:
    """Estimate how much of an unfinished output's reading is done, from its plan and journals alone."""
    total = 0.0
    for stored, journal in zip(plan.partitions, journals, strict=True):
        checkpoint = journal.checkpoint
        if journal.is_ordered:
            total += 1
        elif checkpoint:
            tokens = [source.tokens for source in checkpoint.sources]
            partition = resolve_roughly(plan, stored, tokens)
            rates = {source: rates_at(partition, checkpoint, source) for source in partition.read_sources}
            total += Forecast(partition, rates).fraction_read(dict(zip(partition.sources, tokens, strict=True)))
    return total / len(journals)


def _expected_work(partition: PartitionPlan) -> float:
    """Guess a partition's work before anything is read, in bytes of input that are encoded."""
    forecast = Forecast(partition, {})
    size = sum(map(forecast.bytes_read, partition.read_sources))
    return 1 + size * max(partition.encoded_fraction, _COST_OF_SKIPPING)


def _fraction(partition: PartitionPlan, reached: Reached) -> float:
    """Estimate how much of a running partition's work is done."""
    if not sum(reached.tokens):  # It may still be skipping the documents that `after` leaves out.
        return 0 if partition.stored.max_tokens else max(reached.passes)
    forecast = Forecast(partition, rates_so_far(partition, reached))
    scale = 1 / partition.encoded_fraction
    tokens_by_source = zip(partition.sources, reached.tokens, strict=True)
    read = forecast.fraction_read({source: tokens * scale for source, tokens in tokens_by_source})

    leading_split = next(iter(partition.splits))
    written = max(reached.taken * scale / max(forecast.mix_tokens, 1), reached.fractions.get(leading_split, 0))
    if "val" in reached.fractions:  # Validation goes on until it is full, or the sources end.
        passes = min(reached.passes[partition.position_of(source)] for source in partition.read_sources)
        written = min(written, max(reached.fractions["val"], passes))
    return _READING_SHARE * read + (1 - _READING_SHARE) * min(written, 1)
