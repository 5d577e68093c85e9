"""`ShardCutter` on literal tables."""

from tests.ordering.literal import cutter, table
from tokprep.output.checkpoint import Extent
from tokprep.tables import PADDING


def cut(shards, entries):
    """Return each slice's shard, its offset there, and the lengths of its segments."""
    return [(after.number, after.length, segments["length"].tolist()) for after, segments in shards.cut(entries)]


def closed_lengths(shards):
    return [shard.length for shard in shards.take_closed()]


def test_a_document_is_cut_at_the_end_of_a_shard_and_keeps_its_position():
    shards = cutter(shard_tokens=4)
    slices = list(shards.cut(table(3, 6)))
    assert [segments[["ordinal", "position", "length"]].tolist() for _, segments in slices] == [
        [(0, 0, 3), (1, 0, 1)],
        [(1, 1, 4)],
        [(1, 5, 1)],
    ]
    assert shards.take_closed() == [Extent("train", 0, length=4, segments=2), Extent("train", 1, length=4, segments=1)]
    assert shards.take_closed() == []
    assert shards.room == 3


def test_a_full_shard_is_closed_at_once_and_no_empty_one_follows():
    shards = cutter(shard_tokens=4)
    assert cut(shards, table(1, 3)) == [(0, 0, [1, 3])]
    assert closed_lengths(shards) == [4]
    shards.finish()
    assert closed_lengths(shards) == []


def test_whole_documents_are_never_cut_and_a_huge_one_gets_its_own_shard():
    shards = cutter(shard_tokens=5, whole_documents=True)
    assert cut(shards, table(2, 2, 2, 9, 1, 4)) == [(0, 0, [2, 2]), (1, 0, [2]), (2, 0, [9]), (3, 0, [1, 4])]
    assert closed_lengths(shards) == [4, 2, 9, 5]


def test_the_last_short_row_is_dropped_and_counted():
    shards = cutter(row_tokens=4)
    cut(shards, table(5, 6))
    shards.finish()
    assert closed_lengths(shards) == [8]
    assert shards.state().dropped == {"short_row": 3}


def test_tokens_past_max_rows_are_counted_but_padding_is_not():
    rows = table(4, 3, 1, 2, 2)
    rows["input"][[2, 4]] = PADDING
    shards = cutter(row_tokens=4, max_rows=2)
    assert cut(shards, rows) == [(0, 0, [4, 3, 1])]
    assert shards.ids_left == 0
    assert shards.state().dropped == {"past_max_rows": 2}


def test_a_slice_ends_with_the_segment_that_fills_it():
    assert cut(cutter(slice_bytes=10), table(2, 2, 2, 7, 1)) == [(0, 0, [2, 2, 2]), (0, 6, [7]), (0, 13, [1])]


def test_only_wanted_shards_get_slices():
    shards = cutter(shard_tokens=4, wanted=[1])
    assert cut(shards, table(3, 3)) == [(1, 0, [2])]
    assert not shards.has_all_wanted
    assert cut(shards, table(9)) == [(1, 2, [2])]
    assert [shard.number for shard in shards.take_closed()] == [1]
    assert shards.has_all_wanted


def test_a_saved_state_stays_as_it_was_and_can_be_continued():
    shards = cutter(shard_tokens=4)
    cut(shards, table(5))
    shards.count_packer(-2)
    saved = shards.state()
    cut(shards, table(5))
    shards.count_packer(-1)
    shards.count_packer(7)
    assert (saved.written, saved.dropped, saved.added) == (5, {"by_packer": 2}, 0)
    assert (shards.state().dropped, shards.state().added) == ({"by_packer": 3}, 7)
    assert cut(cutter(shard_tokens=4, state=saved), table(5)) == [(1, 1, [3]), (2, 0, [2])]
