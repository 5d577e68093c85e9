"""`Mixer` and `Epochs` on literal tables."""

import random
from itertools import takewhile

import pytest

from tests.ordering.literal import names, source, table
from tokprep import tables
from tokprep.ordering.mixer import Mixer


def drain(mixer, limit=1000):
    """Name the documents of a mix, until a source runs out or `limit` of them are consumed."""
    consumed = tables.EMPTY
    while len(consumed) < limit and (entries := mixer.peek()) is not None:
        entries = entries[: limit - len(consumed)]
        consumed = tables.join([consumed, entries])
        mixer.advance(len(entries))
    return names(consumed)


@pytest.mark.parametrize("at_a_time", [1, 2, 3, 100])
def test_the_source_furthest_behind_its_weight_is_next_wherever_its_tables_end(at_a_time):
    a = source(table(6, 6, 6, 6, 6, 6), at_a_time=at_a_time)
    b = source(table(6, 6, source=1), at_a_time=at_a_time)
    mixer = Mixer([a, b], {0: 2, 1: 1})
    assert drain(mixer) == "a0 b0 a1 a2 b1 a3 a4"
    assert mixer.due == 1
    assert (b.state().size, a.state().size) == (12, None)


@pytest.mark.parametrize("seed", range(5))
def test_many_sources_come_in_the_order_of_their_due_times(seed):
    generator = random.Random(seed)
    weights = {index: generator.choice([1, 2, 4]) for index in range(30)}
    lengths = {index: generator.choices([1, 2, 8], k=20) for index in weights}
    due = sorted((sum(lengths[index][:n]) / weights[index], index, n) for index in weights for n in range(21))
    expected = list(takewhile(lambda document: document[1] < 20, (document[1:] for document in due)))

    sources = [source(table(*lengths[index], source=index), at_a_time=generator.randint(1, 9)) for index in weights]
    mixer = Mixer(sources, weights)
    mixed = []
    while (entries := mixer.peek()) is not None:
        entries = entries[: generator.randint(1, 9)]
        mixed += entries[["input", "ordinal"]].tolist()
        mixer.advance(len(entries))
    assert mixed == expected


def test_shares_are_of_tokens_and_not_of_documents():
    mixer = Mixer([source(table(9, 9)), source(table(3, 3, 3, 3, 3, 3, source=1))], {0: 1, 1: 1})
    assert drain(mixer) == "a0 b0 b1 b2 a1 b3 b4 b5"


def test_documents_for_validation_do_not_count_towards_a_share():
    mixer = Mixer([source(table(5, 50, 5, 5, held_out=[1])), source(table(5, 5, 5, source=1))], {0: 1, 1: 1})
    assert drain(mixer) == "a0 b0 a1 a2 b1 a3 b2"


@pytest.mark.parametrize(
    ("max_epochs", "expected"), [(1, "a0 a1 a2"), (1.5, "a0 a1 a2 a0 a1"), (2, "a0 a1 a2 a0 a1 a2")]
)
def test_a_source_is_repeated_up_to_the_document_that_reaches_max_epochs(max_epochs, expected):
    assert drain(Mixer([source(table(4, 4, 4), max_epochs)], {0: 1})) == expected


def test_an_empty_source_is_not_repeated_for_ever():
    assert drain(Mixer([source(table(), max_epochs=float("inf"))], {0: 1})) == ""


@pytest.mark.parametrize("consumed", range(1, 9))
def test_a_mix_continues_from_the_states_of_its_sources(consumed):
    def mixer(states=(None, None)):
        a = source(table(2, 2, 2, 2, 2, 2), state=states[0])
        b = source(table(3, 5, source=1), max_epochs=2, state=states[1])
        return Mixer([a, b], {0: 1, 1: 1})

    first = mixer()
    head = drain(first, consumed)
    tail = drain(mixer([epochs.state() for epochs in first.sources]))
    assert f"{head} {tail}" == "a0 b0 a1 b1 a2 a3 a4 b0 a5 b1"
