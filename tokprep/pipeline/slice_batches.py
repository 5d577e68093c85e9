"""Writes the saved slices of full shards. Those of a global shuffle are taken gigabytes at a time.

A slice of such a shuffle needs a little of every block: at a trillion tokens, one or two documents from each of 30,000
files. But a block is sorted by shuffle key, so the next slice needs the bytes that follow. A *batch* of consecutive
slices therefore needs one long range of each block. Workers read those ranges once, and regroup them in the scratch
folder into a new block for each slice:

    the store                 the scratch folder      the raw shard
    block A:  .. A1 A2 ..     slice 1:  A1 B1 C1      slice 1 in its order, and then slice 2
    block B:  .. B1 B2 ..     slice 2:  A2 B2 C2
    block C:  .. C1 C2 ..

A worker holds only what the batch needs of a *group* of blocks. The job's own process holds only the list of ranges.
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
from tokprep.runtime.pool import Backlog, Pool
from tokprep.tables import Array


def write_saved_slices(machine: Machine, shards: Sequence[tuple[RawShards, Extent]]) -> Iterator[int]:
    """Write each shard's saved slices, if it has any. Yield its index in `shards` when its raw files have them all."""
    pool = machine.pool
    paths_by_shard = [saved_slices.waiting(raw, extent) for raw, extent in shards]
    regrouped = _regroup(machine, chain.from_iterable(paths_by_shard))
    backlog = Backlog[int | None](pool)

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
        groups = ((group,) for group in _group_by_blocks(pieces, machine.sizes.regroup_bytes))
        for _ in _call_each(machine.pool, machine.regrouper.copy, groups):
            pass
        pieces.clear()  # The next batch needs their memory.
        yield from new_blocks


def _batches(machine: Machine, paths: Iterable[Path]) -> Iterator[tuple[list[NewBlocks], list[Piece]]]:
    """Yield the new blocks of as many slices as make a batch, and what those blocks have to hold."""
    store = machine.store
    slices = ((path, NewBlocks(store.reserve(), store.reserve())) for path in paths)
    batch: list[NewBlocks] = []
    pieces: list[Piece] = []
    size = range_count = 0
    for (_, new_blocks), its_pieces in _call_each(machine.pool, machine.regrouper.list_ranges, slices):
        batch.append(new_blocks)
        pieces += its_pieces
        size += sum(int(piece.ranges["size"].sum()) for piece in its_pieces)
        range_count += sum(len(piece.ranges) for piece in its_pieces)
        if size >= machine.sizes.batch_bytes or range_count >= machine.sizes.batch_ranges:
            yield batch, pieces
            batch = []
            pieces = []
            size = range_count = 0
    if batch:
        yield batch, pieces


def _group_by_blocks(pieces: Sequence[Piece], group_bytes: int) -> Iterator[list[Piece]]:
    """Divide the old blocks into groups that give about `group_bytes` each. Yield the pieces that each group fills."""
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
    groups = (np.cumsum(sizes) - sizes) // group_bytes
    return blocks[np.unique(groups, return_index=True)[1]]


def _call_each(
    pool: Pool, function: Callable[..., Any], argument_lists: Iterable[tuple[Any, ...]]
) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Have workers make a few calls at a time. Yield the arguments and the result of each, in order."""
    backlog = Backlog[tuple[Any, ...]](pool)
    for arguments in argument_lists:
        backlog.add(arguments, [pool.call(function, *arguments)])
        yield from ((done, result) for done, (result,) in backlog.finished())
    yield from ((done, result) for done, (result,) in backlog.finished(wait=True))
