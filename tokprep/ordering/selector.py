"""Dealing the mix out to the splits, a step at a time."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tokprep.errors import TokprepError
from tokprep.ordering.budget import Budget
from tokprep.ordering.mixer import Mixer
from tokprep.ordering.stream import UNLIMITED, Window
from tokprep.output.checkpoint import BudgetState, Counts, Report, SourceState
from tokprep.packers import Packing
from tokprep.tables import Array

CHECKPOINT_SECONDS = 60
"""A checkpoint follows each shard. Within a long shard, or a long wait for the first, one is taken this often too."""

_STEP_DOCUMENTS = 125_000


@dataclass
class Selection:
    """The documents of one step, and where the sources and budgets stand after them."""

    windows: dict[str, list[Array]]  # by split
    sources: list[SourceState]
    budgets: dict[str, BudgetState]
    spent_blocks: list[int] = field(default_factory=list)
    is_overdue: bool = False  # for a checkpoint
    is_last: bool = False


class Reached(NamedTuple):
    """How far a partition is. It is only for show."""

    tokens: Sequence[int]  # that have come from the workers, by source, like the next two
    passes: Sequence[float]
    counts: Sequence[Counts]
    taken: int  # by the first split
    fractions: dict[str, float]  # of each split that has a limit


class Selector:
    def __init__(
        self,
        mixer: Mixer,
        budgets: Sequence[Budget],
        packing: Packing,
        step_tokens: int,
        on_shortage: Callable[[int, int], None],
    ) -> None:
        """The first budget leads. `on_shortage` gets a source that ran out before that one did, and its size."""
        self._mixer, self.budgets, self._train, self._on_shortage = mixer, budgets, budgets[0], on_shortage
        self._packing, self._step_tokens = packing, step_tokens
        self._begin_step()

    @property
    def needs_each_step_cut(self) -> bool:
        """Whether it can go on only once it knows how many rows the last step made."""
        return self._train.shards.max_ids < UNLIMITED

    def selections(self) -> Iterator[Selection | None]:
        """None stands for progress within a step."""
        due = time.monotonic() + CHECKPOINT_SECONDS
        while self._is_open():
            self._take_some()
            is_overdue = time.monotonic() >= due
            if not self._step_ends(is_overdue):
                yield None
                continue
            yield self._end_step(is_overdue=is_overdue)
            due = time.monotonic() + CHECKPOINT_SECONDS if is_overdue else due
        if not self._step.is_empty:
            yield self._end_step()
        yield self._end_step(is_last=True)

    def reached(self) -> Reached:
        sources = self._mixer.sources
        tokens, passes = zip(*(source.progress() for source in sources), strict=True)
        limited = {budget.split: budget.fraction for budget in self.budgets if budget.has_limit}
        return Reached(tokens, passes, [source.counts() for source in sources], self._train.taken, limited)

    def report(self) -> Report:
        """This may look past the budget, so take all states first."""
        counts = [source.counts() for source in self._mixer.sources]
        for source in self._mixer.sources if len(self._mixer.sources) > 1 else ():
            source.look_for_end()
        sizes = [source.now.size for source in self._mixer.sources]
        stopped_by = "max_docs" if any(one.get("hit_max_docs") for one in counts) else None
        if limit := self._train.limit_reached:
            read_in_vain = sum(one["tokens"] for one in counts) > sum(budget.taken for budget in self.budgets)
            stopped_by = limit if read_in_vain or self._has_more() else stopped_by
        return Report(counts=counts, sizes=sizes, stopped_by=stopped_by)

    def close(self) -> list[int]:
        """Stop the workers' reading. Gives the blocks that no step has named."""
        return [block for source in self._mixer.sources for block in source.close()]

    def _is_open(self) -> bool:
        if not self._train.is_open:
            for budget in self.budgets:
                budget.closed |= not budget.has_limit  # it ends where training ends
        return any(budget.is_open for budget in self.budgets) and not all(
            budget.shards.has_all_wanted for budget in self.budgets
        )

    def _take_some(self) -> None:
        if (table := self._mixer.peek()) is None:
            self._run_out()
        elif len(table):
            table = (self._window if self._packing.by_window else self._step).fitting(table)
            table = table[: min(budget.fitting(table) for budget in self.budgets if budget.is_open)]
            for budget in self.budgets:
                budget.take(table)
            self._mixer.advance(len(table))
            self._step.add(table)
            self._window.add(table)
            if self._packing.by_window and self._window.is_full:
                self._end_window()

    def _run_out(self) -> None:
        """A source has ended, and training with it. A validation set of fixed size goes on with the others."""
        source = self._mixer.sources[self._mixer.due].now
        if self._train.is_open:
            self._on_shortage(self._mixer.due, source.size or 0)
        self._train.closed = source.ran_out = True
        if all(other.now.ran_out for other in self._mixer.sources):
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
        self._step, self._window = Window(_STEP_DOCUMENTS, self._step_tokens), Window(self._packing.window)
        self._windows: dict[str, list[Array]] = {budget.split: [] for budget in self.budgets}

    def _end_window(self) -> None:
        for budget in self.budgets:
            if len(table := budget.end_window()):
                self._windows[budget.split].append(table)
        self._window = Window(self._packing.window)

    def _end_step(self, *, is_overdue: bool = False, is_last: bool = False) -> Selection:
        self._end_window()
        selection = Selection(
            windows=self._windows,
            sources=[source.state() for source in self._mixer.sources],
            budgets={budget.split: budget.end_step() for budget in self.budgets},
            spent_blocks=[block for source in self._mixer.sources for block in source.spent_blocks()],
            is_overdue=is_overdue,
            is_last=is_last,
        )
        self._begin_step()
        return selection

    def _has_more(self) -> bool:
        """Whether a budget cut the source short."""
        try:
            while (table := self._mixer.peek()) is not None and not len(table):
                pass
        except TokprepError:
            return True
        return table is not None or len(self._mixer.sources) > 1
