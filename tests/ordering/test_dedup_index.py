"""The index of keys by which duplicates are found."""

from pathlib import Path

import numpy as np

from tests.ordering.literal import table
from tokprep.ordering import dedup_index
from tokprep.ordering.dedup_index import ABSENT, DedupIndex, KeyMap
from tokprep.storage.byte_ranges import read_records
from tokprep.storage.labelled_folders import label_as_output


def open_index(shape, size=0):
    return DedupIndex(Path("owners/1"), size, shape, label_as_output(Path("keys").absolute()), table_bits=2)


def duplicates(index, documents, keys):
    """Map each duplicate's ordinal to that of its owner."""
    indices, owners = index.claim(documents, np.array(keys, np.uint64))
    return dict(zip(documents["ordinal"][indices].tolist(), owners["ordinal"].tolist(), strict=True))


def test_the_map_of_keys_answers_like_a_dict_through_spills_and_merges():
    keys = np.random.default_rng(0).integers(1, 2**64, 12_000, np.uint64)
    keys[:2] = 1, 2**64 - 1
    key_map = KeyMap(Path("runs"), table_bits=9, pairs_per_write=300)
    for start in range(0, 10_000, 1000):
        key_map.add(keys[start : start + 1000], np.arange(start, start + 1000))
        assert key_map.get(keys).tolist() == [*range(start + 1000), *[ABSENT] * (11_000 - start)]
    assert len(list(Path("runs").iterdir())) == 6  # 39 full tables make 2 runs of 16, 1 of 4 and 3 of 1.


def test_filters_stay_within_their_memory_and_more_of_it_saves_reads(monkeypatch):
    keys = np.random.default_rng(0).integers(1, 2**64, 12_000, np.uint64)
    pages = []
    monkeypatch.setattr(
        dedup_index, "read_records", lambda path, starts, size: pages.extend(starts) or read_records(path, starts, size)
    )
    pages_by_memory = {}
    for filter_bytes in (8, 4000, 100_000):
        key_map = KeyMap(Path(str(filter_bytes)), table_bits=9, filter_bytes=filter_bytes)
        key_map.add(keys[:10_000], np.arange(10_000))
        filter_sizes = [run.filter_words * 8 for level in key_map._levels for run in level]
        assert sum(filter_sizes) <= max(filter_bytes, 8 * len(filter_sizes))
        assert key_map.get(keys[:10_000]).tolist() == list(range(10_000))
        pages.clear()
        assert key_map.get(keys[10_000:]).tolist() == [ABSENT] * 2000
        pages_by_memory[filter_bytes] = len(pages)
    assert pages_by_memory[8] == 6 * 2000  # Each of the 6 runs lets every key pass.
    assert pages_by_memory[4000] < 2 * 2000
    assert pages_by_memory[100_000] < 6 * 2000 * 0.02


def test_hashes_that_agree_in_64_bits_only_are_no_copies():
    assert duplicates(open_index((1, 2)), table(1, 1, 1), [[[7, 1]], [[7, 2]], [[7, 1]]]) == {2: 0}


def test_one_shared_key_makes_a_duplicate_also_when_the_documents_are_read_again():
    documents = table(1, 1, 1, 1)
    keys = [[[5], [6]], [[7], [8]], [[9], [6]], [[9], [0]]]
    index = open_index((2, 1))
    assert duplicates(index, documents[:2], keys[:2]) == {}
    size_at_checkpoint = index.size
    assert duplicates(index, documents[2:], keys[2:]) == {2: 0, 3: 2}
    assert duplicates(open_index((2, 1), size_at_checkpoint), documents, keys) == {2: 0, 3: 2}
