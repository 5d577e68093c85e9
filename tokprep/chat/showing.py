"""Shows which tokens are trained, for `action=plan` and `action=inspect`. That is how people spot a bad template."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from tokprep.tables import Array
from tokprep.tokenization.decoder import Decoder

Stretch = dict[str, Any]
"""A run of tokens that are all trained, or all untrained. Its keys are `trained`, `tokens` (a count) and `text`."""


def stretches(ids: Array, mask: Array, decoder: Decoder) -> list[Stretch]:
    """Cut ids wherever their mask changes, and decode each run."""
    changes = np.flatnonzero(mask[1:] != mask[:-1]) + 1
    spans = list(pairwise([0, *changes.tolist(), len(ids)]))
    texts = decoder.decode([ids[start:stop].tolist() for start, stop in spans])
    return [
        {"trained": bool(mask[start]), "tokens": stop - start, "text": text}
        for (start, stop), text in zip(spans, texts, strict=True)
    ]


def bracketed(runs: Sequence[Stretch], longest: int | None = None) -> str:
    """Join runs into one text, with the trained ones in brackets.

    A run of more than `longest` characters loses its middle, as its edges matter most.

    >>> bracketed([{"trained": False, "text": "a long question"}, {"trained": True, "text": "yes"}], 8)
    'a lo…tion⟦yes⟧'
    """
    parts = []
    for run in runs:
        text = run["text"]
        if longest and len(text) > longest:
            text = f"{text[: longest // 2]}…{text[-longest // 2 :]}"
        parts.append(f"⟦{text}⟧" if run["trained"] else text)
    return "".join(parts)
