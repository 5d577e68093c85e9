"""Writes the saved slices of full shards. For a global shuffle, it first regroups their ids, to need far fewer reads.

A slice of such a shuffle needs a little of every block: at a trillion tokens, one or two documents from each of 30,000
files. But a block is sorted by shuffle key, so the next slice needs the bytes that follow. A *batch* of consecutive
slices therefore needs one long range of each block. Workers read those ranges once, and regroup them in the scratch
folder into a new block for each slice:

    the store                 the scratch folder      the raw shard
    block A:  .. A1 A2 ..     slice 1:  A1 B1 C1      slice 1 in its order, and then slice 2
    block B:  .. B1 B2 ..     slice 2:  A2 B2 C2
    block C:  .. C1 C2 ..

To bound memory, the old blocks are divided into *groups*, and a worker copies the batch's ranges of one group at a
time. The main process holds only the list of ranges.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from tokprep.output.checkpoint import Extent
from tokprep.output.raw import RawShards
from tokprep.pipeline import saved_slices
from tokprep.pipeline.machine import Machine
from tokprep.pipeline.workers.regroup import NewBlocks, Piece
from tokprep.runtime.backlog import Backlog
from tokprep.runtime.pool import Pool
from tokprep.tables import Array


def write_saved_slices(machine: Machine, shards: Sequence[tuple[RawShards, Extent]]) -> Iterator[int]:
    """Write each shard's saved slices, if it has any. Yield the shard's index in `shards` once all are written."""
    pool = machine.pool
    paths_by_shard = [saved_slices.waiting(raw, extent) for raw, extent in shards]
    regrouped = _regroup(machine, chain.from_iterable(paths_by_shard))  # This does nothing until `next` is called.
    backlog = Backlog[int | None](pool)  # It holds None for each slice, and a shard's index after its last slice.

    def finished_shards(*, wait: bool) -> Iterator[int]:
        return (index for index, _ in backlog.finished(wait=wait) if index is not None)

    for index, ((raw, _), paths) in enumerate(zip(shards, paths_by_shard, strict=True)):
        for path in paths:
            if machine.block_writer.sorts_by_key:
                call = pool.call(machine.regrouper.write, raw, path, next(regrouped))
            else:
                call = pool.call(machine.gatherer.write_saved, raw, path)
            backlog.add(None, [call])
            yield from finished_shards(wait=False)
        backlog.add(index)
    yield from finished_shards(wait=True)


def _regroup(machine: Machine, paths: Iterable[Path]) -> Iterator[NewBlocks]:
    """Yield the new blocks of each saved slice. A batch is copied when its first slice is asked for."""
    for new_blocks, pieces in _batches(machine, paths):
        argument_lists = ((group,) for group in _group_by_blocks(pieces, machine.sizes.regroup_bytes))
        for _ in _call_each(machine.pool, machine.regrouper.copy, argument_lists):
            pass  # The copies return nothing, and only have to finish.
        pieces.clear()  # The next batch needs their memory.
        yield from new_blocks


def _batches(machine: Machine, paths: Iterable[Path]) -> Iterator[tuple[list[NewBlocks], list[Piece]]]:
    """Group saved slices into batches. Yield each batch's new blocks, and the pieces to copy into those."""
    store = machine.store
    slices = ((path, NewBlocks(store.reserve(), store.reserve())) for path in paths)
    batch: list[NewBlocks] = []
    pieces: list[Piece] = []
    size = range_count = 0
    for (_, new_blocks), slice_pieces in _call_each(machine.pool, machine.regrouper.list_ranges, slices):
        batch.append(new_blocks)
        pieces += slice_pieces
        size += sum(int(piece.ranges["size"].sum()) for piece in slice_pieces)
        range_count += sum(len(piece.ranges) for piece in slice_pieces)
        if size >= machine.sizes.batch_bytes or range_count >= machine.sizes.batch_ranges:
            yield batch, pieces
            batch = []
            pieces = []
            size = range_count = 0
    if batch:
        yield batch, pieces


def _group_by_blocks(pieces: Sequence[Piece], group_bytes: int) -> Iterator[list[Piece]]:
    """Cut the pieces by the old blocks that they come from, into groups of about `group_bytes`. Yield each group."""
    first_blocks = _first_blocks_of_groups(pieces, group_bytes)
    groups = defaultdict[int, list[Piece]](list)
    for ranges, new_block, _ in pieces:
        edges = [*ranges["block"].searchsorted(first_blocks).tolist(), len(ranges)]
        bytes_before = np.cumsum(ranges["size"]) - ranges["size"]
        for group, (first, stop) in enumerate(pairwise(edges)):
            if first < stop:
                groups[group].append(Piece(ranges[first:stop], new_block, int(bytes_before[first])))
    return iter(groups.values())


def _first_blocks_of_groups(pieces: Sequence[Piece], group_bytes: int) -> Array:
    """Return the lowest block number in each group, in ascending order."""
    blocks = np.empty(0, np.uint64)
    for piece in pieces:
        blocks = np.union1d(blocks, piece.ranges["block"])
    sizes = np.zeros(len(blocks), np.int64)
    for piece in pieces:
        np.add.at(sizes, blocks.searchsorted(piece.ranges["block"]), piece.ranges["size"])
    bytes_before = np.cumsum(sizes) - sizes
    groups = bytes_before // group_bytes
    _, first_of_each_group = np.unique(groups, return_index=True)
    return blocks[first_of_each_group]


def _call_each(
    pool: Pool, function: Callable[..., Any], argument_lists: Iterable[tuple[Any, ...]]
) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Have workers make a few calls at a time. Yield the arguments and the result of each, in order."""
    backlog = Backlog[tuple[Any, ...]](pool)
    for arguments in argument_lists:
        backlog.add(arguments, [pool.call(function, *arguments)])
        yield from ((done, result) for done, (result,) in backlog.finished())
    yield from ((done, result) for done, (result,) in backlog.finished(wait=True))
