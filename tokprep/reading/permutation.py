"""A seeded order of rows that is computed and not stored. Saved checkpoints depend on it, so it may never change.

A Feistel network permutes all numbers that have a given, even number of bits. A result that is too large for a row goes
through the network again until it fits, which is known as cycle walking.
"""

import numpy as np
from numpy.typing import ArrayLike

from tokprep.hashing import scramble
from tokprep.tables import Array

_ROUNDS = 6
_POWERS_OF_4 = np.array([4**power for power in range(32)], np.uint64)


def permute(positions: Array, rows: ArrayLike, keys: ArrayLike) -> Array:
    """Return the row at each position. `rows` is their number, and a key chooses one of the orders.

    Both `rows` and `keys` may be one value for all positions, or an array with a value for each.

    >>> permute(np.arange(5), rows=5, keys=7).tolist()
    [1, 4, 3, 2, 0]
    """
    limits = np.asarray(rows, np.uint64).reshape(-1)
    half_bits = np.maximum(_POWERS_OF_4.searchsorted(limits), 2).astype(np.uint64)
    round_keys = scramble(np.asarray(keys, np.uint64) + np.arange(_ROUNDS, dtype=np.uint64)[:, None])
    permuted = np.empty(len(positions), np.int64)
    pending = np.arange(len(positions))
    values = positions.astype(np.uint64)
    while len(pending):
        values = _feistel(values, half_bits, round_keys)
        permuted[pending] = values
        too_large = np.flatnonzero(values >= limits)
        pending, values = pending[too_large], values[too_large]
        limits, half_bits, round_keys = (_select(array, too_large) for array in (limits, half_bits, round_keys))
    return permuted


def _feistel(values: Array, half_bits: Array, round_keys: Array) -> Array:
    half_mask = (np.uint64(1) << half_bits) - np.uint64(1)
    left: Array = values >> half_bits
    right: Array = values & half_mask
    for key in round_keys:
        left, right = right, left ^ (scramble(key + right) & half_mask)
    return left << half_bits | right


def _select(array: Array, indexes: Array) -> Array:
    """Take some positions' values from the last axis, unless that has one value for all."""
    return array if array.shape[-1] == 1 else array.take(indexes, axis=-1)
