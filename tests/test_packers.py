from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokprep.batch import Batch
from tokprep.packers import BestFit, Pad
from tokprep.tables import PADDING


def packed(packer, lengths, width):
    """Each document is its own number, repeated. Padding is 0."""
    batches = list(packer.pack(Batch.of([[number] * length for number, length in enumerate(lengths, 1)]), width, 0))
    return Batch.join(batches).ids.reshape(-1, width), Batch.join(batches)


@pytest.mark.parametrize("packer", [BestFit(), Pad()])
@given(st.lists(st.integers(1, 40), min_size=1, max_size=40), st.integers(1, 16))
def test_no_token_is_dropped_and_only_long_documents_are_cut(packer, lengths, width):
    rows, segments = packed(packer, lengths, width)
    assert Counter(rows[rows > 0].tolist()) == dict(enumerate(lengths, 1))
    for number, length in enumerate(lengths, 1):
        assert (rows == number).any(axis=1).sum() == -(-length // width)
    for run, entry in zip(segments.tolist(), segments.table, strict=True):
        assert len(set(run)) == 1 and (run[0] == 0) == (entry["input"] == PADDING)
        assert entry["position"] % width == 0
    assert isinstance(packer, BestFit) or all(len(set(row) - {0}) == 1 for row in rows.tolist())


@given(st.lists(st.integers(1, 16), min_size=1, max_size=40))
def test_best_fit_needs_as_many_rows_as_the_textbook_algorithm(lengths):
    rooms = []
    for length in sorted(lengths, reverse=True):
        room = min((room for room in rooms if room >= length), default=16)
        if room in rooms:
            rooms.remove(room)
        rooms.append(room - length)
    assert len(packed(BestFit(), lengths, 16)[0]) == len(rooms)


def test_rows_are_not_left_sorted_by_length():
    rows, _ = packed(BestFit(), np.random.default_rng(0).integers(1, 64, 3000).tolist(), 64)
    longest = [np.bincount(row)[1:].max() for row in rows]
    assert abs(np.corrcoef(longest, np.arange(len(rows)))[0, 1]) < 0.1
