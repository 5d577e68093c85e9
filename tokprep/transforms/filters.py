"""The transforms `length` and `repeats`, which remove documents for their size or for a run of repeated tokens."""

from dataclasses import dataclass

import numpy as np

from tokprep.settings import count, optional_count
from tokprep.tables import Array
from tokprep.transforms.base import Transform
from tokprep.transforms.documents import Documents

_LIMITS = ("min_chars", "max_chars", "min_tokens", "max_tokens")
_DEFAULT_MIN_CHARS = 200
_MAX_PERIOD = 1000
_PERIOD_BITS = 16  # A match of `Repeats` holds where the run starts, and in its lowest bits the period.


@dataclass(kw_only=True)
class Length(Transform):
    """Remove the documents that are too short or too long. One that is exactly at a limit stays.

    Args:
        min_chars: The fewest characters that a document may have. If no limit at all is given, this is 200.
        max_chars: The most characters.
        min_tokens: The fewest tokens, not counting BOS and EOS.
        max_tokens: The most tokens.
        sources: In a mix, the names of the sources to which this applies. By default, it applies to all.

    Examples:
        >>> neither_stubs_nor_books = Length(min_chars=500, max_tokens=100_000)
    """

    min_chars: int | None = None
    max_chars: int | None = None
    min_tokens: int | None = None
    max_tokens: int | None = None

    name = "length"

    def __post_init__(self) -> None:
        super().__post_init__()
        for key in _LIMITS:
            lowest_allowed = 1 if key.startswith("max") else 0
            setattr(self, key, optional_count(f"transform.length.{key}", getattr(self, key), lowest_allowed))
        for min_key, max_key in (_LIMITS[:2], _LIMITS[2:]):
            if (getattr(self, min_key) or 0) > (getattr(self, max_key) or np.inf):
                raise self.invalid(min_key, f"is above {max_key}, so no document would stay. Lower it")
        if all(key.startswith("min") and limit < 2 for key, limit in self._limits.items()):
            raise self.invalid(next(iter(self._limits)), "would remove nothing. Raise it")

    @property
    def _limits(self) -> dict[str, int]:
        limits = {key: getattr(self, key) for key in _LIMITS if getattr(self, key) is not None}
        return limits or {"min_chars": _DEFAULT_MIN_CHARS}

    def apply(self, documents: Documents) -> None:
        for key, limit in self._limits.items():
            is_minimum = key.startswith("min")
            if key.endswith("chars"):
                sizes = _count_characters(documents.texts, limit, is_minimum=is_minimum)
            else:
                bodies = documents.bodies()
                sizes = bodies.stops - bodies.starts
            indexes = np.flatnonzero(sizes < limit if is_minimum else sizes > limit)
            documents.remove(indexes, sizes[indexes] * len(_LIMITS) + _LIMITS.index(key))

    def explain(self, match: int, rule: str) -> tuple[str, None]:
        size, key_index = divmod(match, len(_LIMITS))
        key = _LIMITS[key_index]
        unit = "characters" if key.endswith("chars") else "tokens"
        return f"{size} {unit}, against {key}={self._limits[key]}", None


def _count_characters(texts: list[bytes], limit: int, *, is_minimum: bool) -> Array:
    """Count the characters of each text that may break a limit. For the others, return their size in bytes.

    A character has one to four bytes, so most texts are seen to be within the limit without being decoded.
    """
    sizes = np.fromiter(map(len, texts), np.int64, len(texts))
    may_break_limit = np.flatnonzero(sizes // 4 < limit if is_minimum else sizes > limit)
    sizes[may_break_limit] = [len(texts[index].decode()) for index in may_break_limit.tolist()]
    return sizes


@dataclass(kw_only=True)
class Repeats(Transform):
    """Remove the documents in which the same few tokens come many times in a row. This is OLMo 2's rule.

    Args:
        max_period: The most tokens that the repeated sequence may have.
        count: How many times in a row it has to come.
        sources: In a mix, the names of the sources to which this applies. By default, it applies to all.

    Examples:
        >>> stricter = Repeats(max_period=20, count=16)
    """

    max_period: int = 13
    count: int = 32

    name = "repeats"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.max_period = count("transform.repeats.max_period", self.max_period)
        self.count = count("transform.repeats.count", self.count, minimum=2)
        if self.max_period > _MAX_PERIOD:
            raise self.invalid("max_period", f"is too slow, as each period is a pass. Choose up to {_MAX_PERIOD}")

    def apply(self, documents: Documents) -> None:
        ids, starts, stops = documents.bodies()
        matches = np.zeros(len(documents), np.int64)
        longest_period = min(self.max_period, len(ids) // self.count)
        for period in range(longest_period, 0, -1):  # The shortest period comes last, so it is the one reported.
            run_starts = _starts_of_runs(ids, period, self.count)
            indexes = starts.searchsorted(run_starts, "right") - 1
            is_in_one_document = (indexes >= 0) & (run_starts + period * self.count <= stops[indexes])
            indexes, first_runs = np.unique(indexes[is_in_one_document], return_index=True)
            positions = run_starts[is_in_one_document][first_runs] - starts[indexes]
            matches[indexes] = positions << _PERIOD_BITS | period
        removed = np.flatnonzero(matches)
        documents.remove(removed, matches[removed])

    def explain(self, match: int, rule: str) -> tuple[str, None]:
        start, period = divmod(match, 1 << _PERIOD_BITS)
        return f"{period} token(s) come {self.count} times in a row, from token {start}", None


def _starts_of_runs(ids: Array, period: int, repetitions: int) -> Array:
    """Return each position from which `period` ids come `repetitions` times in a row.

    >>> _starts_of_runs(np.array([9, 1, 2, 1, 2, 1, 2, 1]), period=2, repetitions=3).tolist()
    [1, 2]
    """
    # In a run, each id equals the one a period later, at this many consecutive positions.
    needed = (repetitions - 1) * period
    equal_positions = np.flatnonzero(ids[period:] == ids[:-period])
    lasts = equal_positions[needed - 1 :]
    firsts = equal_positions[: len(lasts)]
    return firsts[lasts - firsts == needed - 1]
