"""Assign the mixed documents to training and validation, up to each split's budget.

The selector groups the documents into steps. A step is some megabytes of ids that move on to the shards together,
and a checkpoint can be taken only between two steps.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tokprep import tables
from tokprep.errors import TokprepError
from tokprep.ordering.mixer import Mixer
from tokprep.ordering.shards import ShardCutter
from tokprep.ordering.stream import UNLIMITED, Window
from tokprep.output.checkpoint import BudgetState, Counts, Report, SourceState
from tokprep.packers import Packing
from tokprep.tables import Array

CHECKPOINT_SECONDS = 60
"""A checkpoint follows each shard. Within a long shard, or a long wait for the first, one is taken this often too."""

STEP_DOCUMENTS = 125_000
"""A step ends after this many documents, even if they have few tokens."""


class Budget:
    """Takes one split's documents out of the mix, until it has `max_tokens` or its shards have `max_rows`.

    `source_stops` has, for each source, the index just past its last input. It tells which source a document is from.

    `shards` is a later stage, which the budget only asks how much room is left. Whenever the answer matters, the
    caller has to pass each step to `shards.cut` before the next one begins.
    """

    def __init__(
        self,
        split: str,
        max_tokens: int | None,
        shards: ShardCutter,
        packing: Packing,
        source_stops: Sequence[int],
        state: BudgetState,
        *,
        cuts_documents: bool = True,
    ) -> None:
        self.split = split
        self.shards = shards
        self.closed = state.closed  # Set by the selector if the split ends before it has reached a limit.
        self._cuts_documents = cuts_documents
        self._packing = packing
        self._max_tokens = UNLIMITED if max_tokens is None else max_tokens
        self._source_stops = np.array(source_stops)
        self._taken_by_source = np.array(state.taken, np.int64)
        self._window_tables: list[Array] = []
        self._uncut_tokens = 0  # Taken in this step, so `shards` has not seen them yet.

    @property
    def has_limit(self) -> bool:
        return min(self._max_tokens, self.shards.max_ids) < UNLIMITED

    @property
    def is_open(self) -> bool:
        """Whether it takes more documents."""
        return not self.closed and self.limit_reached is None

    @property
    def limit_reached(self) -> str | None:
        """The config key of the limit that it has reached, or None."""
        if self.taken >= self._max_tokens:
            return "max_tokens" if self.split == "train" else "val_tokens"
        return "max_rows" if self.shards.ids_left <= 0 else None

    @property
    def taken(self) -> int:
        """The tokens that it has taken from all sources."""
        return int(self._taken_by_source.sum())

    @property
    def fraction(self) -> float:
        """The fraction that is used of the limit to which it is nearest."""
        of_tokens = self.taken / max(self._max_tokens, 1)
        of_rows = 1 - self.shards.ids_left / max(self.shards.max_ids, 1)
        return max(of_tokens, of_rows)

    @property
    def ends_step(self) -> bool:
        """Whether this step's documents fill the open shard, or the last row that `max_rows` allows."""
        return bool(self._uncut_tokens) and min(self._room_in_rows, self._room_in_shard) <= 0

    def fitting(self, table: Array) -> int:
        """Count a table's documents up to and including the one that fills this budget or its open shard."""
        lengths = np.where(self._is_in_split(table), table["length"], 0)
        last = int(lengths.cumsum().searchsorted(min(self._room, self._room_in_shard)))
        return min(last + 1, len(table))

    def take(self, table: Array) -> None:
        """Keep this split's documents of a table. The one that crosses the limit is cut there, if it may be."""
        if not self.is_open:
            return
        # A packer may leave out some of what it is given, so `max_rows` is applied after it and not here.
        room = self._max_tokens - self.taken if self._packing.by_window else self._room
        table = tables.where(table, self._is_in_split(table))
        if self._cuts_documents:
            table, _ = tables.split(table, room)
        sources = self._source_stops.searchsorted(table["input"], "right")
        tokens = np.bincount(sources, table["length"]).astype(np.int64)
        self._taken_by_source[: len(tokens)] += tokens
        self._uncut_tokens += int(tokens.sum())
        self._window_tables.append(table)

    def end_window(self) -> Array:
        """Return the documents that it has taken since the last call."""
        taken, self._window_tables = self._window_tables, []
        return tables.join(taken)

    def end_step(self) -> BudgetState:
        """Note that the step's documents go to `shards` now, and return the state for a checkpoint."""
        self._uncut_tokens = 0
        return self.state()

    def state(self) -> BudgetState:
        return BudgetState(self._taken_by_source.tolist(), self.closed)

    @property
    def _room(self) -> int:
        """The tokens left until either limit."""
        return min(self._max_tokens - self.taken, self._room_in_rows)

    @property
    def _room_in_rows(self) -> int:
        """The tokens left until `max_rows`. With padding, that is not known before packing."""
        return UNLIMITED if self._packing.pads else self.shards.ids_left - self._uncut_tokens

    @property
    def _room_in_shard(self) -> int:
        """The tokens left in the open shard. If a packer arranges the documents, that is not known before it has."""
        return UNLIMITED if self._packing.by_window else self.shards.room - self._uncut_tokens

    def _is_in_split(self, table: Array) -> Array:
        return table["held_out"] == (self.split == "val")


@dataclass
class Selection:
    """The documents of one step, and where the sources and budgets stand after them."""

    windows: dict[str, list[Array]]  # For each split, a table for each window of the packer.
    sources: list[SourceState]
    budgets: dict[str, BudgetState]
    spent_blocks: list[int] = field(default_factory=list)  # No later step refers to these blocks of the store.
    is_overdue: bool = False  # Whether it is time for a checkpoint, even if no shard is full.
    is_last: bool = False


class Reached(NamedTuple):
    """How far a partition has come, for a progress display."""

    tokens: Sequence[int]  # For each source, the tokens received from the workers.
    passes: Sequence[float]  # For each source, how many epochs those make.
    counts: Sequence[Counts]  # For each source, the totals of its records.
    taken: int  # The tokens that the leading budget has taken.
    fractions: dict[str, float]  # For each split that has a limit, how much of that is used.


class Selector:
    """Feeds the mix to the budgets, and yields what they have taken one step at a time.

    The first budget leads: it is training's, unless the partition makes only a validation set. A budget without a
    limit of its own ends where the leading one ends. If a source runs out before that, `on_shortage` is called with
    the source's index and its size in tokens, and may raise an error.

    A step ends after `step_tokens` or `step_documents`, with a shard, or after `checkpoint_seconds`. Where the steps
    end has no effect on the output.

    No step can end within a packer's window. But with `waits_for_whole_sources`, the window's next document may be
    hours away. During that wait, empty selections repeat the states of the last step, so that there are checkpoints.
    """

    def __init__(
        self,
        mixer: Mixer,
        budgets: Sequence[Budget],
        packing: Packing,
        step_tokens: int,
        on_shortage: Callable[[int, int], None],
        *,
        step_documents: int = STEP_DOCUMENTS,
        checkpoint_seconds: float = CHECKPOINT_SECONDS,
        waits_for_whole_sources: bool = False,
    ) -> None:
        self.budgets = budgets
        self._leading = budgets[0]
        self._mixer = mixer
        self._packing = packing
        self._on_shortage = on_shortage
        self._step_tokens = step_tokens
        self._step_documents = step_documents
        self._checkpoint_seconds = checkpoint_seconds
        self._waits_for_whole_sources = waits_for_whole_sources
        self._source_states = [source.state() for source in mixer.sources]  # At the end of the last step.
        self._budget_states = {budget.split: budget.state() for budget in budgets}
        self._begin_step()

    @property
    def needs_each_step_cut(self) -> bool:
        """Whether it has to know how many rows a step made before it can go on, as it does with `max_rows`."""
        return self._leading.shards.max_ids < UNLIMITED

    def selections(self) -> Iterator[Selection | None]:
        """Yield each step's selection, and None in between so that the caller can attend to other work.

        The last selection has no documents. It only marks the end.
        """
        checkpoint_time = time.monotonic() + self._checkpoint_seconds
        while True:
            self._close_followers()
            if not self._wants_more():
                break
            is_waiting = not self._take_some()
            is_overdue = time.monotonic() >= checkpoint_time
            if self._step_ends(is_overdue):
                yield self._end_step(is_overdue=is_overdue)
            elif is_overdue and is_waiting and self._waits_for_whole_sources:
                # A global shuffle is still reading. An empty selection lets the caller save a checkpoint of that.
                no_windows: dict[str, list[Array]] = {budget.split: [] for budget in self.budgets}
                yield Selection(no_windows, self._source_states, self._budget_states, is_overdue=True)
            else:
                yield None
                continue
            if is_overdue:
                checkpoint_time = time.monotonic() + self._checkpoint_seconds
        if not self._step.is_empty:
            yield self._end_step()
        yield self._end_step(is_last=True)

    def reached(self) -> Reached:
        """Return how far the partition has come."""
        sources = self._mixer.sources
        tokens, passes = zip(*(source.progress() for source in sources), strict=True)
        fractions = {budget.split: budget.fraction for budget in self.budgets if budget.has_limit}
        return Reached(tokens, passes, [source.counts() for source in sources], self._leading.taken, fractions)

    def report(self) -> Report:
        """Return how the reading ended. This may read past the budget, so call it after the last selection."""
        sources = self._mixer.sources
        counts = [source.counts() for source in sources]
        if len(sources) > 1:
            for source in sources:
                source.look_for_end()
        sizes = [source.current.size for source in sources]
        return Report(counts=counts, sizes=sizes, stopped_by=self._stopped_by(counts))

    def close(self) -> list[int]:
        """Stop the workers' reading, and return the blocks that no selection has listed as spent."""
        return [block for source in self._mixer.sources for block in source.close()]

    def _close_followers(self) -> None:
        """Once the leading budget has ended, close those that have no limit of their own."""
        if not self._leading.is_open:
            for budget in self.budgets:
                if not budget.has_limit:
                    budget.closed = True

    def _wants_more(self) -> bool:
        has_open_budget = any(budget.is_open for budget in self.budgets)
        return has_open_budget and not all(budget.shards.has_all_wanted for budget in self.budgets)

    def _take_some(self) -> bool:
        """Give the budgets the next documents, up to the first point at which a window, step or budget is full.

        Returns False if the mix has none yet.
        """
        table = self._mixer.peek()
        if table is None:
            self._end_due_source()
            return True
        if not len(table):
            return False
        # A step cannot end within a window of the packer.
        table = self._window.fitting(table) if self._packing.by_window else self._step.fitting(table)
        table = table[: min(budget.fitting(table) for budget in self.budgets if budget.is_open)]
        for budget in self.budgets:
            budget.take(table)
        self._mixer.advance(len(table))
        self._step.add(table)
        self._window.add(table)
        if self._packing.by_window and self._window.is_full:
            self._end_window()
        return True

    def _end_due_source(self) -> None:
        """End training, as a source has run out. A validation set of a fixed size goes on with the other sources."""
        state = self._mixer.sources[self._mixer.due].current
        if self._leading.is_open:
            self._on_shortage(self._mixer.due, state.size or 0)
        self._leading.closed = True
        state.ran_out = True
        if all(source.current.ran_out for source in self._mixer.sources):
            for budget in self.budgets:
                budget.closed = True

    def _step_ends(self, is_overdue: bool) -> bool:
        if any(budget.ends_step for budget in self.budgets):
            return True
        if not self._packing.by_window:
            return is_overdue or self._step.is_full
        must_count_rows = self.needs_each_step_cut and not self._step.is_empty
        return self._window.is_empty and (is_overdue or self._step.is_full or must_count_rows)

    def _begin_step(self) -> None:
        self._step = Window(self._step_documents, self._step_tokens)
        self._window = Window(self._packing.window)
        self._ended_windows: dict[str, list[Array]] = {budget.split: [] for budget in self.budgets}

    def _end_window(self) -> None:
        for budget in self.budgets:
            table = budget.end_window()
            if len(table):
                self._ended_windows[budget.split].append(table)
        self._window = Window(self._packing.window)

    def _end_step(self, *, is_overdue: bool = False, is_last: bool = False) -> Selection:
        self._end_window()
        self._source_states = [source.state() for source in self._mixer.sources]
        self._budget_states = {budget.split: budget.end_step() for budget in self.budgets}
        selection = Selection(
            windows=self._ended_windows,
            sources=self._source_states,
            budgets=self._budget_states,
            spent_blocks=[block for source in self._mixer.sources for block in source.spent_blocks()],
            is_overdue=is_overdue,
            is_last=is_last,
        )
        self._begin_step()
        return selection

    def _stopped_by(self, counts: list[Counts]) -> str | None:
        """Return the config key of the limit that left some of the input unused, or None."""
        limit = self._leading.limit_reached
        if limit:
            tokens_read = sum(source["tokens"] for source in counts)
            tokens_taken = sum(budget.taken for budget in self.budgets)
            if tokens_read > tokens_taken or self._has_more():
                return limit
        return "max_docs" if any(source.get("hit_max_docs") for source in counts) else None

    def _has_more(self) -> bool:
        """Return whether there is input past the budget. A damaged record counts, and so do a mix's other sources."""
        try:
            table = self._mixer.peek()
            while table is not None and not len(table):
                table = self._mixer.peek()
        except TokprepError:
            return True
        return table is not None or len(self._mixer.sources) > 1
