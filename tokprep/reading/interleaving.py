"""Computes which source a position of a weighted mix takes its row from, without going through earlier positions.

Two sources share the positions like this. If the lighter one has a quarter of the weight, the positions are cut into
*periods* of four, and it gets one position in each, chosen by a hash:

    position   0 1 2 3 | 4 5 6 7 | 8 9 ...
    source     a a b a | b a a a | a a ...
    turn       0 1 0 2 | 1 3 4 5 | 6 7 ...     (A turn counts the positions that a source has had before.)

So each source is within one row of its share at any point. A fixed position in each period would not do: with four
ranks, which each read every fourth position, one rank would get all rows of the lighter source.

More than two sources are the leaves of a binary tree. Each node divides its own turns between its two children in this
way, and is off by less than one turn. The tree is Huffman's, so weights grow quickly towards the root, and a node far
above a source hardly affects it. In all, a source is within a few rows of its share.

Saved checkpoints depend on this order, so it may never change. It uses only those operations on floats that give the
same result on every machine.
"""

import heapq
from collections.abc import Sequence

import numpy as np

from tokprep.hashing import scramble
from tokprep.tables import Array

MAX_POSITIONS = 1 << 48
"""Up to here, a float's rounding error is a small fraction of one position."""

_LONGEST_PERIOD = 1 << 100  # It keeps an absurdly small weight from overflowing a float.


class Interleaving:
    """An endless order of sources that keeps to their weights, which are whole numbers above 0.

    >>> order = Interleaving([3, 1], key=0)
    >>> sources, turns = order.locate(np.arange(8))
    >>> sources.tolist(), turns.tolist()
    ([1, 0, 0, 0, 0, 0, 0, 1], [0, 0, 1, 2, 3, 4, 5, 1])
    >>> order.turns_before(4000).tolist()
    [3000, 1000]
    """

    def __init__(self, weights: Sequence[int], key: int) -> None:
        # The nodes are numbered: first the sources, then each parent after its children, and last the root.
        self._source_count = len(weights)
        # A source has no children, so its entries in these two lists are only placeholders.
        children = [(source, source) for source in range(self._source_count)]
        periods = [0.0] * self._source_count
        subtrees = sorted((weight, source) for source, weight in enumerate(weights))
        while len(subtrees) > 1:
            light_weight, light = heapq.heappop(subtrees)
            heavy_weight, heavy = heapq.heappop(subtrees)
            weight = light_weight + heavy_weight
            heapq.heappush(subtrees, (weight, len(children)))
            children.append((light, heavy))
            capped_weight = min(weight, light_weight * _LONGEST_PERIOD)
            periods.append(capped_weight / light_weight)
        self._light, self._heavy = np.array(children).T
        self._period_lengths = np.array(periods)
        self._keys = scramble(key, np.arange(len(children)))
        self._root = len(children) - 1

    def locate(self, positions: Array) -> tuple[Array, Array]:
        """Return the source at each position, and which of that source's turns it is."""
        nodes = np.full(len(positions), self._root)
        turns = positions.astype(np.int64)
        # Each pass takes the positions that have not reached a source one level down the tree.
        while len(pending := np.flatnonzero(nodes >= self._source_count)):
            parents = nodes[pending]
            parent_turns = turns[pending]
            light_turns, is_light = self._divide_turns(parents, parent_turns)
            nodes[pending] = np.where(is_light, self._light[parents], self._heavy[parents])
            turns[pending] = np.where(is_light, light_turns, parent_turns - light_turns)
        return nodes, turns

    def turns_before(self, position: int) -> Array:
        """Count, for each source, the positions before this one that it gets."""
        turns = np.zeros(self._root + 1, np.int64)
        turns[self._root] = position
        nodes = np.array([self._root])
        while len(parents := nodes[nodes >= self._source_count]):
            light, heavy = self._light[parents], self._heavy[parents]
            turns[light], _ = self._divide_turns(parents, turns[parents])
            turns[heavy] = turns[parents] - turns[light]
            nodes = np.append(light, heavy)
        return turns[: self._source_count]

    def _divide_turns(self, nodes: Array, turns: Array) -> tuple[Array, Array]:
        """Divide turns between the children of nodes. `turns[i]` is a turn of `nodes[i]`.

        Return how many of the node's earlier turns went to its lighter child, and whether this turn goes there too.
        """
        lengths = self._period_lengths[nodes]  # They need not be whole numbers, so a period's edges are rounded.
        period = np.floor((turns + 1) / lengths)  # This is the turn's period, or the next.
        is_next_period = np.floor(period * lengths + 0.5) > turns
        period -= is_next_period
        start = np.floor(period * lengths + 0.5)
        stop = np.floor((period + 1) * lengths + 0.5)
        period_hash = scramble(self._keys[nodes] + period.astype(np.uint64))
        fraction = (period_hash >> np.uint64(12)) * 2.0**-52  # Its top 52 bits, as a number from 0 up to 1.
        light_turn = start + np.floor(fraction * (stop - start))  # The lighter child has one turn in each period.
        earlier_light_turns = period.astype(np.int64) + (light_turn < turns)
        return earlier_light_turns, light_turn == turns
