"""Which source each position of a weighted mix takes its row from, computed without going through the earlier ones.

Two sources share the positions like this. If the lighter one has a quarter of the weight, the positions are cut into
*periods* of four, and it gets one position in each, chosen by a hash:

    position   0 1 2 3 | 4 5 6 7 | 8 9 ...
    source     a a b a | b a a a | a a ...
    turn       0 1 0 2 | 1 3 4 5 | 6 7 ...     (A turn counts the positions that a source has had before.)

So each source is within one row of its share at any point. Without the hash, some ranks would never see the lighter
source, as the ranks take the positions in turn too.

More sources form a binary tree, in which each node shares out its own turns in this way. It is Huffman's tree, where
weights grow quickly towards the root. So the errors of all nodes above a source add up to a few of its rows.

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
        self._sources = len(weights)  # The nodes below this number are the sources, and the last node is the root.
        children = [(source, source) for source in range(self._sources)]
        periods = [0.0] * self._sources
        subtrees = sorted((weight, source) for source, weight in enumerate(weights))
        while len(subtrees) > 1:
            light_weight, light = heapq.heappop(subtrees)
            heavy_weight, heavy = heapq.heappop(subtrees)
            weight = light_weight + heavy_weight
            heapq.heappush(subtrees, (weight, len(children)))
            children.append((light, heavy))
            periods.append(min(weight, light_weight * _LONGEST_PERIOD) / light_weight)
        self._light, self._heavy = np.array(children).T
        self._periods = np.array(periods)
        self._keys = scramble(key, np.arange(len(children)))
        self._root = len(children) - 1

    def locate(self, positions: Array) -> tuple[Array, Array]:
        """Return the source at each position, and which of that source's turns it is."""
        nodes = np.full(len(positions), self._root)
        turns = positions.astype(np.int64)
        while len(pending := np.flatnonzero(nodes >= self._sources)):
            parents, parent_turns = nodes[pending], turns[pending]
            light_turns, is_light = self._share_out(parents, parent_turns)
            nodes[pending] = np.where(is_light, self._light[parents], self._heavy[parents])
            turns[pending] = np.where(is_light, light_turns, parent_turns - light_turns)
        return nodes, turns

    def turns_before(self, position: int) -> Array:
        """Return how many of the positions below this one each source has."""
        turns = np.zeros(self._root + 1, np.int64)
        turns[self._root] = position
        nodes = np.array([self._root])
        while len(parents := nodes[nodes >= self._sources]):
            light, heavy = self._light[parents], self._heavy[parents]
            turns[light], _ = self._share_out(parents, turns[parents])
            turns[heavy] = turns[parents] - turns[light]
            nodes = np.append(light, heavy)
        return turns[: self._sources]

    def _share_out(self, nodes: Array, turns: Array) -> tuple[Array, Array]:
        """For a turn of each node, return how many earlier ones went to its lighter child, and whether this does."""
        lengths = self._periods[nodes]  # They need not be whole numbers, so a period's edges are rounded.
        period = np.floor((turns + 1) / lengths)  # This is the turn's period, or the next.
        period -= np.floor(period * lengths + 0.5) > turns
        start = np.floor(period * lengths + 0.5)
        stop = np.floor((period + 1) * lengths + 0.5)
        fraction = (scramble(self._keys[nodes] + period.astype(np.uint64)) >> np.uint64(12)) * 2.0**-52
        chosen = start + np.floor(fraction * (stop - start))
        return period.astype(np.int64) + (chosen < turns), chosen == turns
