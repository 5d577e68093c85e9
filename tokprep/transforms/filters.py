"""Removing documents for their size, or for a run of repeated tokens."""

from dataclasses import dataclass

import numpy as np

from tokprep.settings import count, optional_count
from tokprep.tables import Array
from tokprep.transforms.base import Transform
from tokprep.transforms.documents import Documents

_LIMITS = ("min_chars", "max_chars", "min_tokens", "max_tokens")
_DEFAULT_MIN_CHARS = 200
_MOST_PERIOD = 1000


@dataclass(kw_only=True)
class Length(Transform):
    """A document of just a limit's size stays. With no limit given, `min_chars` is 200."""

    min_chars: int | None = None
    max_chars: int | None = None
    min_tokens: int | None = None
    max_tokens: int | None = None

    name = "length"

    def __post_init__(self) -> None:
        super().__post_init__()
        for key in _LIMITS:
            setattr(self, key, optional_count(f"transform.length.{key}", getattr(self, key), int("max" in key)))
        for least, most in (_LIMITS[:2], _LIMITS[2:]):
            if (getattr(self, least) or 0) > (getattr(self, most) or np.inf):
                raise self.invalid(least, f"is above {most}, so no document would stay. Lower it")
        if all("min" in key and limit < 2 for key, limit in self._limits.items()):
            raise self.invalid(next(iter(self._limits)), "would remove nothing. Raise it")

    @property
    def _limits(self) -> dict[str, int]:
        limits = {key: limit for key in _LIMITS if (limit := getattr(self, key)) is not None}
        return limits or {"min_chars": _DEFAULT_MIN_CHARS}

    def apply(self, documents: Documents) -> None:
        for key, limit in self._limits.items():
            sizes = _characters(documents.texts, limit, key) if "chars" in key else _tokens(documents)
            places = np.flatnonzero(sizes < limit if "min" in key else sizes > limit)
            documents.remove(places, sizes[places] * len(_LIMITS) + _LIMITS.index(key))

    def explain(self, match: int) -> tuple[str, None]:
        size, key = match // len(_LIMITS), _LIMITS[match % len(_LIMITS)]
        return f"{size} {'characters' if 'chars' in key else 'tokens'}, against {key}={self._limits[key]}", None


def _characters(texts: list[bytes], limit: int, key: str) -> Array:
    """Or the bytes, of a text that those show to be within the limit."""
    sizes = np.fromiter(map(len, texts), np.int64, len(texts))
    doubtful = np.flatnonzero(sizes // 4 < limit if "min" in key else sizes > limit)
    sizes[doubtful] = [len(texts[place].decode()) for place in doubtful.tolist()]
    return sizes


def _tokens(documents: Documents) -> Array:
    _, starts, stops = documents.bodies()
    return stops - starts


@dataclass(kw_only=True)
class Repeats(Transform):
    """OLMo 2's rule: a document goes if some tokens, up to `max_period` of them, come `count` times in a row."""

    max_period: int = 13
    count: int = 32

    name = "repeats"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.max_period = count("transform.repeats.max_period", self.max_period)
        self.count = count("transform.repeats.count", self.count, minimum=2)
        if self.max_period > _MOST_PERIOD:
            raise self.invalid("max_period", f"is too slow, as each period is a pass. Choose up to {_MOST_PERIOD}")

    def apply(self, documents: Documents) -> None:
        ids, starts, stops = documents.bodies()
        matches = np.zeros(len(documents), np.int64)
        for period in range(min(self.max_period, len(ids) // self.count), 0, -1):  # the shortest is reported
            same, needed = np.flatnonzero(ids[period:] == ids[:-period]), (self.count - 1) * period
            lasts = same[needed - 1 :]
            runs = lasts[lasts - same[: len(lasts)] == needed - 1] - (needed - 1)
            owners = starts.searchsorted(runs, "right") - 1
            inside = (owners >= 0) & (runs + needed + period <= stops[owners])
            owners, firsts = np.unique(owners[inside], return_index=True)
            matches[owners] = (runs[inside][firsts] - starts[owners]) << 16 | period
        places = np.flatnonzero(matches)
        documents.remove(places, matches[places])

    def explain(self, match: int) -> tuple[str, None]:
        start, period = divmod(match, 1 << 16)
        return f"{period} token(s) come {self.count} times in a row, from token {start}", None
