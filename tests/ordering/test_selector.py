"""`Budget` and `Selector` on literal tables."""

import pytest

from tests.ordering.literal import cutter, names, source, table
from tokprep import tables
from tokprep.ordering.mixer import Mixer
from tokprep.ordering.selector import Budget, Selector
from tokprep.output.checkpoint import BudgetState
from tokprep.packers import Concat, Packing, Pad

UNPACKED = Packing(Concat(), row_tokens=None, window=1000, pad_id=0)
PADDED_IN_PAIRS = Packing(Pad(), row_tokens=10, window=2, pad_id=0)


def budget(max_tokens=None, split="train", shards=None, packing=UNPACKED, taken=(0, 0)):
    """Make a budget for two sources, of one input each."""
    return Budget(split, max_tokens, shards or cutter(split=split), packing, [1, 2], BudgetState(list(taken)))


def test_a_budget_cuts_the_document_that_crosses_its_limit():
    train = budget(10)
    documents = table(4, 4, 4, 4)
    assert train.fitting(documents) == 3
    train.take(documents[:3])
    assert train.end_window()["length"].tolist() == [4, 4, 2]
    assert (train.is_open, train.limit_reached, train.fraction) == (False, "max_tokens", 1)
    train.take(documents[3:])
    assert len(train.end_window()) == 0


def test_a_budget_takes_and_counts_only_its_own_split():
    val = budget(7, "val")
    documents = table(50, 4, 50, 4, 4, held_out=[1, 3, 4])
    assert val.fitting(documents) == 4
    val.take(documents[:4])
    assert val.end_window()[["ordinal", "length"]].tolist() == [(1, 4), (3, 3)]
    assert val.limit_reached == "val_tokens"


def test_a_budget_continues_its_count_for_each_source():
    train = budget(40, taken=(5, 6))
    train.take(tables.join([table(2), table(3, 4, source=1)]))
    assert train.end_step() == BudgetState(taken=[7, 13])
    assert train.fraction == 0.5


def test_a_budget_ends_the_step_with_the_document_that_fills_the_shard():
    train = budget(shards=cutter(shard_tokens=10))
    documents = table(4, 4, 4, 4)
    assert train.fitting(documents) == 3
    train.take(documents[:2])
    assert not train.ends_step
    train.take(documents[2:3])
    assert train.ends_step
    assert train.taken == 12


@pytest.mark.parametrize(("packing", "lengths"), [(UNPACKED, [8, 2]), (PADDED_IN_PAIRS, [8, 8])])
def test_max_rows_cuts_a_document_only_if_no_packer_follows(packing, lengths):
    train = budget(shards=cutter(row_tokens=10, max_rows=1), packing=packing)
    train.take(table(8, 8))
    assert train.end_window()["length"].tolist() == lengths


class Run:
    """Runs a selector to its end, and cuts each step into shards as the pipeline does."""

    def __init__(self, sources, budgets, packing=UNPACKED, step_tokens=1000, **sizes):
        self.shortages = []
        self.steps = {split.split: [] for split in budgets}  # For each step with documents, its windows' names.
        mixer = Mixer(sources, dict.fromkeys(range(len(sources)), 1))
        selector = Selector(mixer, budgets, packing, step_tokens, lambda *told: self.shortages.append(told), **sizes)
        self.selections = list(self._cut(selector))
        self.report = selector.report()

    def _cut(self, selector):
        for selection in filter(None, selector.selections()):
            for split in selector.budgets:
                windows = selection.windows[split.split]
                if windows:
                    self.steps[split.split].append(" | ".join(map(names, windows)))
                    documents = tables.join(windows)
                    list(split.shards.cut(documents))
            yield selection


def test_validation_without_a_limit_ends_where_training_ends():
    run = Run([source(table(5, 5, 5, 5, 5, held_out=[1, 3]))], [budget(10), budget(split="val")])
    assert run.steps == {"train": ["a0 a2"], "val": ["a1"]}
    assert run.report.stopped_by == "max_tokens"
    assert run.shortages == []


def test_validation_with_a_limit_reads_on_after_training_has_ended():
    run = Run([source(table(5, 5, 5, 5, 5, 5, held_out=[1, 4, 5]))], [budget(5), budget(10, "val")])
    assert run.steps == {"train": ["a0"], "val": ["a1 a4"]}


def test_a_source_that_runs_out_ends_training_and_validation_goes_on_with_the_other():
    sources = [source(table(5)), source(table(5, 5, 5, 5, source=1, held_out=[2]))]
    run = Run(sources, [budget(100), budget(5, "val")])
    assert run.steps == {"train": ["a0 b0"], "val": ["b2"]}
    assert run.shortages == [(0, 5)]
    assert run.report.sizes == [5, None]


@pytest.mark.parametrize(("max_tokens", "stopped_by"), [(5, "max_tokens"), (9, "max_tokens"), (10, None), (11, None)])
def test_a_limit_is_reported_only_if_it_left_something_out(max_tokens, stopped_by):
    assert Run([source(table(5, 5))], [budget(max_tokens)]).report.stopped_by == stopped_by


@pytest.mark.parametrize(
    ("sizes", "shard_tokens", "steps"),
    [
        ({"step_tokens": 9}, None, ["a0 a1 a2", "a3 a4"]),
        ({"step_documents": 2}, None, ["a0 a1", "a2 a3", "a4"]),
        ({}, 6, ["a0 a1", "a2", "a3 a4"]),
    ],
)
def test_a_step_ends_at_its_size_or_with_a_shard(sizes, shard_tokens, steps):
    run = Run([source(table(4, 4, 4, 4, 4))], [budget(shards=cutter(shard_tokens))], **sizes)
    assert run.steps["train"] == steps
    *earlier, last = run.selections
    assert last.is_last and last.windows == {"train": []}
    assert not any(selection.is_last for selection in earlier)


@pytest.mark.parametrize(
    ("sizes", "steps"),
    [
        ({}, ["a0 a1 | a2 a3 | a4"]),
        ({"step_tokens": 1}, ["a0 a1", "a2 a3", "a4"]),
        ({"checkpoint_seconds": 0}, ["a0 a1", "a2 a3", "a4"]),
    ],
)
def test_a_step_never_ends_within_a_window_of_the_packer(sizes, steps):
    documents = source(table(4, 4, 4, 4, 4), at_a_time=1)
    run = Run([documents], [budget(packing=PADDED_IN_PAIRS)], PADDED_IN_PAIRS, **sizes)
    assert run.steps["train"] == steps


def test_a_selection_has_the_states_from_which_to_continue():
    documents = table(4, 4, 4, 4, 4)
    first = Run([source(documents)], [budget(14)], step_documents=2).selections[0]
    resumed = Run([source(documents, state=first.sources[0])], [budget(14, taken=first.budgets["train"].taken)])
    assert resumed.selections[0].windows["train"][0][["ordinal", "length"]].tolist() == [(2, 4), (3, 2)]


def test_a_repair_stops_reading_after_the_last_wanted_shard():
    run = Run([source(table(4, 4, 4, 4, 4))], [budget(shards=cutter(shard_tokens=4, wanted=[1]))])
    assert run.steps["train"] == ["a0", "a1"]
