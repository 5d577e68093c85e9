"""`TokenMix`, which mixes finished outputs while training, with weights that can change from stage to stage.

The row at a position is computed in three steps, so nothing but the position has to be saved:

1. The weights of the position's stage choose a data set. They also give its *turn*: the number of rows that this data
   set has given so far in the stage.
2. Its rows in earlier stages are added to the turn. Dividing that by its length gives an epoch, and a position in it.
3. The epoch's own permutation gives the row.

For example, if a data set of 100 rows has given 230 before, its next row is number 30 of its third permutation.
"""

import math
import operator
import resource
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from fractions import Fraction
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch.utils.data import Dataset

from tokprep.errors import TokprepError, few
from tokprep.hashing import fingerprint, scramble
from tokprep.reading.dataset import TokenDataset
from tokprep.reading.interleaving import MAX_POSITIONS, Interleaving
from tokprep.reading.permutation import permute
from tokprep.reading.readers import MappedFiles
from tokprep.reading.rows import Item, RowReader
from tokprep.settings import count
from tokprep.tables import Array

_LOOK_AHEAD_POSITIONS = 1 << 14
_MOST_OPEN_FILES = 4096


class _Stage(NamedTuple):
    """Consecutive positions that have the same weights."""

    start: int
    stop: int
    weights: dict[str, int]  # The weights above 0, sorted by name, and scaled to the smallest whole numbers.
    datasets: Array  # The index of each of those data sets in the mix.
    interleaving: Interleaving
    earlier_turns: Array  # How many rows each of those data sets has given in earlier stages.


class _Located(NamedTuple):
    """The data set and the row at each of some positions."""

    datasets: Array
    rows: Array
    starts: list[int]  # Each row's first token, in all data sets joined end to end.


class TokenMix(Dataset[dict[str, torch.Tensor]]):
    """The rows of several `TokenDataset`s, mixed by weight and shuffled. `mix[p]` is the row at position p.

    No row is repeated before all of its data set's rows have been used. Adding a stage changes no earlier row.
    Any run of positions within a stage has each data set's share, to within a few rows.

    A process maps at most a quarter as many files as `ulimit -n` allows, and never more than 4,096. With more shards
    than that, reading is slower, so raise the limit or build larger shards.

    Args:
        datasets: The data sets, by name. They must have the same tokenizer, `seq_len` and `position_ids`. If one of
            them has `labels`, every row of the mix gets labels.
        stages: A list of `(rows, weights)`. `weights` maps names to their relative shares of those rows, and a data set
            that it does not name gets none.
        seed: With the stages, this decides the order. It has to be the same on all ranks.
        max_epochs: How many times the stages may go through a data set. It is one number for all, or a dict by name,
            where the default is 1. Stages that need more are refused at the start.

    Examples:
        ```python
        datasets = {"web": TokenDataset("outputs/web"), "code": TokenDataset("outputs/code")}
        mix = TokenMix(datasets, [(900_000, {"web": 9, "code": 1}), (100_000, {"web": 1, "code": 1})])
        loader = DataLoader(mix, batch_size=32, sampler=TokenSampler(mix, shuffle=False))
        ```
    """

    def __init__(
        self,
        datasets: Mapping[str, TokenDataset],
        stages: Sequence[tuple[int, Mapping[str, float]]],
        *,
        seed: int = 42,
        max_epochs: float | Mapping[str, float] = 1,
    ) -> None:
        _check_datasets(datasets)
        self._seed = count("seed", seed, minimum=0)
        self._names = list(datasets)
        self._lengths = np.array([len(dataset) for dataset in datasets.values()])
        name_hashes = np.array([xxhash.xxh3_64_intdigest(name.encode()) for name in datasets], np.uint64)
        # A data set's permutations depend on its name and not its index, so adding another does not change them.
        self._keys = scramble(self._seed, name_hashes)
        self._stages, turns = _plan_stages(_parse_stages(stages, self._names), self._names, self._seed)
        _check_epochs(datasets, turns.tolist(), max_epochs)
        self._stage_stops = [stage.stop for stage in self._stages]
        self._fingerprints = self._fingerprint_stages()

        readers = [dataset._rows for dataset in datasets.values()]
        self._rows = RowReader.joined(readers, MappedFiles(_open_files_limit()))
        self._first_tokens = np.cumsum([0, *(reader.tokens for reader in readers)])
        self._cached_positions = range(0)
        self._cached_rows = self._compute(np.arange(0))
        self._last_position = -1

    def __len__(self) -> int:
        return self._stage_stops[-1]

    def __getitem__(self, position: int) -> dict[str, torch.Tensor]:
        return dict(self.__getitems__([position])[0])

    def __getitems__(self, positions: Sequence[int]) -> list[Item]:
        """Read a whole batch of rows at once. A DataLoader calls this in place of `__getitem__`."""
        located, index = self._look_up(positions)
        return self._rows.read(located.starts[index : index + len(positions)])

    def locate(self, position: int) -> tuple[str, int]:
        """Return the name of the data set that has the row at a position, and the number of that row in it."""
        located, index = self._look_up([position])
        return self._names[located.datasets[index]], int(located.rows[index])

    def _fingerprint_before(self, position: int) -> int:
        """Return a hash of all that decides the rows before a position, for `TokenSampler` to save with it."""
        return self._fingerprints[min(bisect_left(self._stage_stops, position), len(self._stages) - 1)]

    def _fingerprint_stages(self) -> list[int]:
        """Return a hash for each stage, of all that decides its rows and those of earlier stages.

        A stage's own length is left out, as making it longer changes none of its rows.
        """
        lengths = dict(zip(self._names, self._lengths.tolist(), strict=True))
        hashes = [self._seed]
        for stage in self._stages:
            used = {name: [weight, lengths[name]] for name, weight in stage.weights.items()}
            hashes.append(int(fingerprint([hashes[-1], stage.start, used])[:12], 16))  # Any JSON reader holds 48 bits.
        return hashes[1:]

    def _look_up(self, positions: Sequence[int]) -> tuple[_Located, int]:
        """Locate the rows at some positions. Return a table of rows, and the index at which these begin in it.

        Locating one position costs nearly as much as locating thousands. A rank asks for evenly spaced positions, so
        the ones that it will ask for next are located too, and cached.
        """
        wanted = list(positions)
        first = operator.index(wanted[0])
        step = wanted[1] - first if len(wanted) > 1 else first - self._last_position
        self._last_position = first
        index = _index_of_run(wanted, self._cached_positions)
        if index is not None:
            return self._cached_rows, index
        if step > 0 and first >= 0:
            upcoming = range(first, len(self), step)[: max(_LOOK_AHEAD_POSITIONS, len(wanted))]
            is_evenly_spaced = _index_of_run(wanted, upcoming) is not None
            if is_evenly_spaced:
                self._cached_rows = self._compute(np.arange(first, upcoming.stop, step))
                self._cached_positions = upcoming
                return self._cached_rows, 0
        if not -len(self) <= min(wanted) <= max(wanted) < len(self):
            raise IndexError(f"position {max(wanted, key=abs)} is outside a mix of {len(self)} rows")
        from_the_start = [operator.index(position) % len(self) for position in wanted]  # -1 is the last position.
        return self._compute(np.array(from_the_start)), 0

    def _compute(self, positions: Array) -> _Located:
        """Locate the rows at some positions, by the three steps at the top of this module."""
        datasets = np.empty(len(positions), np.int64)
        turns = np.empty(len(positions), np.int64)
        stage_numbers = np.searchsorted(self._stage_stops, positions, "right")
        stages_in_use = np.flatnonzero(np.bincount(stage_numbers))
        for number in stages_in_use:
            stage = self._stages[number]
            in_stage = stage_numbers == number
            sources, stage_turns = stage.interleaving.locate(positions[in_stage] - stage.start)
            datasets[in_stage] = stage.datasets[sources]
            turns[in_stage] = stage.earlier_turns[sources] + stage_turns
        lengths = self._lengths[datasets]
        epochs, positions_in_epoch = np.divmod(turns, lengths)
        rows = permute(positions_in_epoch, lengths, scramble(self._keys[datasets], epochs))
        starts = self._first_tokens[datasets] + rows * self._rows.seq_len
        return _Located(datasets, rows, starts.tolist())


def _index_of_run(wanted: list[int], positions: range) -> int | None:
    """Return the index at which `positions` has all of `wanted` in a row, or None.

    >>> _index_of_run([4, 6], range(0, 10, 2)), _index_of_run([4, 8], range(0, 10, 2))
    (2, None)
    """
    first = int(wanted[0])
    if first not in positions:
        return None
    start = positions.index(first)
    return start if list(positions[start : start + len(wanted)]) == wanted else None


def _open_files_limit() -> int:
    """Return how many files a mix may map at a time. It leaves three quarters of the process's limit to others."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return _MOST_OPEN_FILES if limit == resource.RLIM_INFINITY else min(limit // 4, _MOST_OPEN_FILES)


def _plan_stages(parsed: list[tuple[int, dict[str, int]]], names: list[str], seed: int) -> tuple[list[_Stage], Array]:
    """Lay the stages end to end. Also return how many rows each data set gives in all."""
    numbers = {name: number for number, name in enumerate(names)}
    turns = np.zeros(len(names), np.int64)
    stages = []
    start = 0
    for rows, weights in parsed:
        datasets = np.array([numbers[name] for name in weights])
        interleaving = Interleaving(list(weights.values()), key=int(scramble(seed, start)[0]))
        stages.append(_Stage(start, start + rows, weights, datasets, interleaving, turns[datasets]))
        turns[datasets] += interleaving.turns_before(rows)
        start += rows
    return stages, turns


# Checking the arguments


def _check_datasets(datasets: Mapping[str, TokenDataset]) -> None:
    is_valid = isinstance(datasets, Mapping) and all(
        isinstance(name, str) and isinstance(dataset, TokenDataset) for name, dataset in datasets.items()
    )
    if not (is_valid and datasets):
        raise TokprepError("datasets has to map names to TokenDatasets, as in {'web': TokenDataset('outputs/web')}.")

    (first_name, first), *others = datasets.items()
    for name, dataset in others:
        if dataset.seq_len != first.seq_len:
            raise TokprepError(
                f"{first_name} has rows of {first.seq_len:,} tokens, and {name} of {dataset.seq_len:,}. "
                "Give every TokenDataset the same seq_len."
            )
        if dataset._rows.has_positions != first._rows.has_positions:
            raise TokprepError(f"Only one of {first_name} and {name} has position_ids. Set it for all, or for none.")

    by_vocabulary = {
        output.manifest.tokenizer.vocabulary_hash: f"{name} ({output.manifest.tokenizer.name})"
        for name, dataset in datasets.items()
        for output in dataset._outputs
    }
    if len(by_vocabulary) > 1:
        raise TokprepError(
            f"These were made by tokenizers with different vocabularies: {few(by_vocabulary.values())}. "
            "Their ids cannot go together, so build them with one tokenizer."
        )


def _parse_stages(stages: Any, names: list[str]) -> list[tuple[int, dict[str, int]]]:
    """Return each stage's rows, and its weights in the form of `_Stage.weights`."""
    is_valid = isinstance(stages, Sequence) and all(
        isinstance(stage, Sequence) and len(stage) == 2 and isinstance(stage[1], Mapping) for stage in stages
    )
    if not (is_valid and stages):
        raise TokprepError(f"stages has to be a list of (rows, weights), as in [(1000, {{{names[0]!r}: 1}})].")
    parsed = [
        (count(f"The rows of stages[{number}]", rows), _parse_weights(f"stages[{number}]", weights, names))
        for number, (rows, weights) in enumerate(stages)
    ]
    if sum(rows for rows, _ in parsed) > MAX_POSITIONS:
        raise TokprepError(f"The stages have more than {MAX_POSITIONS:,} rows. Shorten them; they do not count tokens.")
    return parsed


def _parse_weights(label: str, weights: Mapping[str, Any], names: list[str]) -> dict[str, int]:
    _check_names(label, weights, names)
    for name, weight in weights.items():
        if not (_is_number(weight) and 0 <= weight < math.inf):
            raise TokprepError(f"{label} gives {name} the weight {weight!r}. Give a number of 0 or more.")
    # A weight counts as it is written, so that 0.7 and 0.3 give the same order as 7 and 3.
    exact = {name: Fraction(str(weights[name])) for name in sorted(weights) if weights[name]}
    if not exact:
        raise TokprepError(f"{label} has no weight above 0. Give one to a data set.")
    denominator = math.lcm(*(weight.denominator for weight in exact.values()))
    whole = {name: int(weight * denominator) for name, weight in exact.items()}
    common_factor = math.gcd(*whole.values())
    return {name: weight // common_factor for name, weight in whole.items()}


def _check_epochs(
    datasets: Mapping[str, TokenDataset], needed_rows: list[int], max_epochs: float | Mapping[str, float]
) -> None:
    """Refuse stages that need more rows than `max_epochs` allows, and suggest a value that is enough."""
    limits = max_epochs if isinstance(max_epochs, Mapping) else dict.fromkeys(datasets, max_epochs)
    _check_names("max_epochs", limits, list(datasets))
    shortfalls = []
    enough_epochs = dict(limits) if isinstance(max_epochs, Mapping) else {}
    for (name, dataset), needed in zip(datasets.items(), needed_rows, strict=True):
        limit = limits.get(name, 1)
        if not (_is_number(limit) and limit > 0):
            raise TokprepError(f"max_epochs for {name} is {limit!r}. Give a number above 0.")
        if needed and not len(dataset):
            raise TokprepError(f"{name} is shorter than one row of {dataset.seq_len:,} tokens. Leave it out.")
        if needed and needed / len(dataset) > limit:
            shortfalls.append(f"{needed:,} of the {len(dataset):,} rows of {name} (max_epochs {limit})")
            hundredths = math.ceil(Fraction(100 * needed, len(dataset)))
            enough_epochs[name] = hundredths / 100
        elif limit != 1:
            enough_epochs[name] = limit
    if shortfalls:
        raise TokprepError(
            f"The stages take {few(shortfalls)}. "
            f"Shorten them, lower the weight, or allow repeats with max_epochs={enough_epochs}."
        )


def _check_names(label: str, values: Mapping[str, Any], names: list[str]) -> None:
    if unknown := values.keys() - set(names):
        raise TokprepError(f"{label} names {few(sorted(map(str, unknown)))}. The data sets are: {few(names, 20)}.")


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)
