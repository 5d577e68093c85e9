"""`Forecast` says how much of each source a partition will need, from the `Rates` at which the sources give tokens.

It only ever steers and informs: no byte of an output depends on it. Its users differ in where their rates come from:

    action=plan and the assignment of tasks    a sample (`sampling.py`)
    the display of a running job               what the workers have encoded so far (`rates_so_far`)
    action=inspect on an unfinished output     the last checkpoint (`rates_at`)
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tokprep.jobspec.partitions import PartitionPlan
from tokprep.ordering.selector import Reached
from tokprep.ordering.stream import WINDOW_TOKENS
from tokprep.output.checkpoint import Checkpoint

_USUAL_COMPRESSION = 3  # Bytes of text for each byte of a file that cannot be split, and so is probably compressed.


class Rates(NamedTuple):
    """What a source gives for each byte of its input."""

    tokens: float  # The tokens that the transforms and `after` leave, with the held-out ones.
    records: float
    held_out_tokens: float = 0


GUESSED_RATES = Rates(tokens=0.25, records=0.0005)
"""The rates of ordinary English web pages, for a source of which nothing is known."""


@dataclass(frozen=True)
class Forecast:
    """What one partition is expected to read and to write.

    For example, a mix has 1,000 tokens of a and 9,000 of b, with equal weights and no limit. Then a ends the mix, at
    2,000 tokens, and 1,000 of each source are read.
    """

    partition: PartitionPlan
    rates: Mapping[int, Rates]  # By source number. A source that is missing here has `GUESSED_RATES`.

    def rates_of(self, source: int) -> Rates:
        rates = self.rates.get(source)
        return rates if rates and rates.tokens and rates.records else GUESSED_RATES

    def epoch_bytes(self, source: int) -> float:
        """Return the bytes of input that one epoch of a source reads. `max_docs` may end it early."""
        size = self.partition.input_bytes[source]
        if self.partition.max_docs is None:
            return size
        return min(size, self.partition.max_docs / self.rates_of(source).records)

    def epoch_tokens(self, source: int) -> float:
        return self.epoch_bytes(source) * self.rates_of(source).tokens

    @cached_property
    def mix_tokens(self) -> float:
        """The tokens that all sources together have given when the first of them runs out."""
        sources = self.partition.read_sources
        return min(
            self.epoch_tokens(number) * source.max_epochs / source.fraction for number, source in sources.items()
        )

    def tokens_used(self, source: int) -> float:
        """Return the tokens that the mix draws from a source, until a limit is met or a source runs out."""
        plan = self.partition.sources[source]
        return min(plan.tokens_wanted / self.partition.encoded_fraction, self.mix_tokens * plan.fraction)

    def tokens_read(self, source: int) -> float:
        """Return the tokens that have to be read of a source. Shuffles and transforms read further than the mix."""
        plan = self.partition.sources[source]
        rates = self.rates_of(source)
        epoch_tokens = self.epoch_tokens(source)
        tokens = self.tokens_used(source)
        if self.partition.shuffle.reads_everything and epoch_tokens:
            epochs_begun = max(math.ceil(0.999 * tokens / epoch_tokens), 1)  # The factor absorbs rounding errors.
            return epochs_begun * epoch_tokens
        tokens += min(plan.extra_documents * rates.tokens / rates.records, WINDOW_TOKENS)
        return min(tokens, epoch_tokens * math.ceil(plan.max_epochs))

    def bytes_read(self, source: int) -> float:
        """Return the bytes of input that have to be read of a source, in all epochs together."""
        return self.tokens_read(source) / self.rates_of(source).tokens

    def tokens_written(self, tokens_per_row: float) -> dict[str, float]:
        """Return the tokens that each split gets. `tokens_per_row` is a row's average, without its padding."""
        partition = self.partition
        available = math.inf  # The training tokens that the mix gives before a source runs out.
        held_out = 0.0  # The tokens that are held out for each training token.
        for number, source in partition.read_sources.items():
            rates = self.rates_of(number)
            training_rate = max(rates.tokens - rates.held_out_tokens, 0)
            available = min(available, self.epoch_bytes(number) * training_rate * source.max_epochs / source.fraction)
            held_out += source.fraction * rates.held_out_tokens / (training_rate or math.inf)
        tokens = {}
        if train := partition.splits.get("train"):
            in_rows = math.inf if train.max_rows is None else train.max_rows * tokens_per_row
            tokens["train"] = min(available, in_rows, math.inf if train.max_tokens is None else train.max_tokens)
        if val := partition.splits.get("val"):
            if val.max_tokens is None:  # It ends where training does.
                tokens["val"] = tokens.get("train", available) * held_out
            else:
                tokens["val"] = min(val.max_tokens, available * held_out)
        return tokens

    def fraction_read(self, tokens_so_far: Mapping[int, float]) -> float:
        """Return how much of the reading is done, given the tokens that each source has given."""
        needed = {source: max(self.tokens_read(source), 1) for source in self.partition.read_sources}
        return sum(min(tokens_so_far[source], tokens) for source, tokens in needed.items()) / sum(needed.values())


def rates_so_far(partition: PartitionPlan, reached: Reached) -> dict[int, Rates]:
    """Return the rates that a running partition has met. A source that has given nothing yet gets the average."""
    bytes_read = {
        source: reached.passes[partition.position_of(source)] * size for source, size in partition.input_bytes.items()
    }
    average_token_rate = sum(reached.tokens) / max(sum(bytes_read.values()), 1)
    all_records = sum(counts.get("records", 0) for counts in reached.counts)
    average_records_per_token = all_records / max(sum(counts["tokens"] for counts in reached.counts), 1)
    rates = {}
    for source, size in bytes_read.items():
        position = partition.position_of(source)
        token_rate = reached.tokens[position] / size if size and reached.tokens[position] else average_token_rate
        counts = reached.counts[position]
        records_per_token = counts.get("records", 0) / max(counts["tokens"], 1) or average_records_per_token
        record_rate = (token_rate * records_per_token) or GUESSED_RATES.records
        rates[source] = Rates(token_rate / partition.encoded_fraction, record_rate)
    return rates


def rates_at(partition: PartitionPlan, checkpoint: Checkpoint, source: int) -> Rates:
    """Return a source's rates up to a checkpoint, in its first epoch."""
    position = partition.position_of(source)
    state = checkpoint.sources[position]
    consumed = checkpoint.consumed[position]
    counts = checkpoint.report.counts[position] if checkpoint.report else state.stream.reader.counts
    if state.size is not None:
        all_bytes = max(partition.input_bytes[source], 1)
        return Rates(state.size / all_bytes, (state.earlier_epochs or counts).get("records", 0) / all_bytes)
    if consumed.front is None or not counts.get("tokens"):
        return GUESSED_RATES
    units = partition.units(source)
    index = units.index_of(consumed.front.unit_id) or 0
    # A checkpoint does not say how far into its unit the reader is. The size of the text so far gives an idea.
    compression = 1 if partition.inputs[consumed.front.input].splittable else _USUAL_COMPRESSION
    size_of_text = counts.get("text_bytes", 0) / compression
    unit_start, unit_end = units.starts[index : index + 2].tolist()
    bytes_read = min(max(size_of_text, unit_start), unit_end)  # The reader is somewhere within that unit.
    bytes_read = max(bytes_read, 1)
    return Rates(counts["tokens"] / bytes_read, counts.get("records", 0) / bytes_read)
