"""Showing people which tokens are trained. That look is how they catch a bad template."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from tokprep.tables import Array
from tokprep.tokenization.decoder import Decoder

Stretch = dict[str, Any]


def stretches(ids: Array, mask: Array, decoder: Decoder) -> list[Stretch]:
    """Each has the keys `trained`, `tokens` and `text`."""
    edges = [0, *(np.flatnonzero(mask[1:] != mask[:-1]) + 1).tolist(), len(ids)]
    texts = decoder.decode([ids[start:stop].tolist() for start, stop in pairwise(edges)])
    return [
        {"trained": bool(mask[start]), "tokens": stop - start, "text": text}
        for (start, stop), text in zip(pairwise(edges), texts, strict=True)
    ]


def bracketed(found: Sequence[Stretch], longest: int | None = None) -> str:
    """The edges of a stretch matter most, so a long one loses its middle.

    >>> bracketed([{"trained": False, "text": "a long question"}, {"trained": True, "text": "yes"}], 8)
    'a lo…tion⟦yes⟧'
    """

    def shortened(text: str) -> str:
        return f"{text[: longest // 2]}…{text[-longest // 2 :]}" if longest and len(text) > longest else text

    return "".join(("⟦{}⟧" if one["trained"] else "{}").format(shortened(one["text"])) for one in found)
