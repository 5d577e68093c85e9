"""Watches the transforms work on a sample, so that `action=plan` can show what each setting does.

Each sample of a source gives an `Observation` of each transform. `summarize` joins those into an `Effect`.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice, zip_longest
from typing import Any, TypeVar

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from tokprep.pipeline.counts import score_histogram
from tokprep.tables import Array
from tokprep.transforms.chain import NamedTransform
from tokprep.transforms.documents import RULE, Documents

_EXAMPLES = 3
_EXAMPLE_CHARACTERS = 300
_CONTEXT_CHARACTERS = 40
_MOST_CHANGES_LOOKED_AT = 20
_MOST_RULES = 50
_KEPT_PERCENTAGES = (90, 75, 50, 25, 10, 5, 1)
_WORD = re.compile(r"\S+")

Item = TypeVar("Item")


class Example(msgspec.Struct):
    """A document that a transform would remove."""

    reason: str
    text: str  # Its first characters, as they reach the transform.
    kept: dict[str, Any]  # The fields of `source.keep`, and the `path` of a file that is one document.


class RuleEffect(msgspec.Struct):
    """What one rule would remove."""

    rule: str  # It is empty for the documents for which the transform names no rule.
    removed: float  # As a fraction of the source's documents.
    examples: list[Example]


class Change(msgspec.Struct):
    """The part of a text at which a transform would first change it."""

    before: str
    after: str


class ScoreEstimate(msgspec.Struct):
    """The scores of the documents that reach a transform."""

    threshold: float  # The lowest with which a document stays.
    documents: int  # How many were scored.
    histogram: list[float]  # Their fraction in each of some equal bins from 0 to 1.
    to_keep: dict[str, float]  # For shares such as "10%", the threshold that keeps that many of the best.


class Effect(msgspec.Struct):
    """What a transform would do to a source."""

    transform: str
    reached: float  # The fraction of the source's documents that come to it.
    changed: float  # The fraction that it changes, whether or not they stay.
    rules: list[RuleEffect]  # The one that removes most comes first.
    changes: list[Change]
    scores: ScoreEstimate | None


@dataclass
class Observation:
    """What a transform has done to one sample."""

    reached: int = 0
    changed: int = 0
    removed: Counter[str] = field(default_factory=Counter)  # By rule.
    examples: dict[str, list[Example]] = field(default_factory=dict)  # By rule.
    changes: list[Change] = field(default_factory=list)
    scores: Array = field(default_factory=lambda: np.empty(0, np.float32))


class WatchedDocuments(Documents):
    """Documents that keep examples of what is done to them."""

    def watch(self, links: Sequence[NamedTransform]) -> None:
        """Get ready for these transforms."""
        self._links = {link.number: link for link in links}
        self._observations = {link.number: Observation() for link in links}
        self._sampled_rows = self.rows

    def observations(self) -> list[Observation]:
        """Return what each transform has done, once all have run."""
        table = self._table.take(self._sampled_rows)
        for number, observation in self._observations.items():
            link = self._links[number]
            is_reached = link.is_reached(table["removed_by"])
            observation.reached = int(is_reached.sum())
            observation.changed = int(np.count_nonzero(table["changed_by"] & 1 << (number - 1)))
            if link.score_column:
                observation.scores = table[link.score_column][is_reached]
        return list(self._observations.values())

    def remove(self, indexes: Array, matches: ArrayLike = 0, rules: Sequence[str] | str = ()) -> None:
        rows = self.rows[indexes].tolist()
        texts = [self.texts[index] for index in indexes.tolist()]
        super().remove(indexes, matches, rules)
        observation = self._observations[self.transform]
        has_rules = RULE.name in (self._table.dtype.names or ())
        for row, text in zip(rows, texts, strict=True):
            rule = self._table[RULE.name][row].decode() if has_rules else ""
            observation.removed[rule] += 1
            if len(observation.examples.setdefault(rule, [])) < _EXAMPLES:
                reason, _ = self._links[self.transform].transform.explain(int(self._table["match"][row]), rule)
                example = Example(reason, text.decode()[:_EXAMPLE_CHARACTERS], self._fields.of(row))
                observation.examples[rule].append(example)

    def set_texts(self, indexes: Array, texts: Sequence[bytes]) -> None:
        pairs = islice(zip(indexes.tolist(), texts, strict=True), _MOST_CHANGES_LOOKED_AT)
        changes = [_first_change(self.texts[index].decode(), text.decode()) for index, text in pairs]
        self._observations[self.transform].changes += changes
        super().set_texts(indexes, texts)


def summarize(
    link: NamedTransform, observations: Sequence[Observation], weights: Sequence[float], documents: float
) -> Effect:
    """Join the samples of a source. Each has the weight of one of its documents, and all together weigh `documents`."""
    fractions = np.array(weights) / documents  # Of the source, that one document of each sample stands for.
    removed = defaultdict[str, float](float)
    for observation, fraction in zip(observations, fractions.tolist(), strict=True):
        for rule, count in observation.removed.items():
            removed[rule] += count * fraction

    def examples_of(rule: str) -> list[Example]:
        return _in_turn(observation.examples.get(rule, []) for observation in observations)[:_EXAMPLES]

    rules = [
        RuleEffect(rule, round(removed[rule], 6), examples_of(rule))
        for rule in sorted(removed, key=lambda rule: (-removed[rule], rule))[:_MOST_RULES]
    ]
    changes = _in_turn(observation.changes for observation in observations)
    return Effect(
        transform=link.name,
        reached=round(float(fractions @ [observation.reached for observation in observations]), 6),
        changed=round(float(fractions @ [observation.changed for observation in observations]), 6),
        rules=rules,
        changes=sorted(changes, key=_is_only_of_spacing)[:_EXAMPLES],
        scores=_score_estimate(link, observations, fractions),
    )


def _score_estimate(
    link: NamedTransform, observations: Sequence[Observation], fractions: Array
) -> ScoreEstimate | None:
    threshold = link.transform.threshold_score
    scores = np.concatenate([observation.scores for observation in observations])
    if threshold is None or not len(scores):
        return None
    weights = np.repeat(fractions, [len(observation.scores) for observation in observations])
    levels = [1 - percentage / 100 for percentage in _KEPT_PERCENTAGES]
    quantiles = np.quantile(scores, levels, weights=weights, method="inverted_cdf").tolist()
    return ScoreEstimate(
        threshold=threshold,
        documents=len(scores),
        histogram=np.round(score_histogram(scores, weights / weights.sum()), 6).tolist(),
        # Scores crowd near 0 and 1, so fewer digits would keep quite another share.
        to_keep={f"{kept}%": float(f"{score:.6g}") for kept, score in zip(_KEPT_PERCENTAGES, quantiles, strict=True)},
    )


def _in_turn(lists: Iterable[list[Item]]) -> list[Item]:
    """Take the first item of each list, then the second of each, and so on."""
    return [item for item in chain.from_iterable(zip_longest(*lists)) if item is not None]


def _first_change(before: str, after: str) -> Change:
    """Cut two texts to where their words first differ, or else their spacing.

    >>> _first_change("a" * 50 + " me@web.org", "a" * 50 + "  [mail]").after
    '…aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa  [mail]'
    """
    ends = (0, 0)  # Of the last word that they have in common.
    for old, new in zip_longest(_WORD.finditer(before), _WORD.finditer(after)):
        if not (old and new and old[0] == new[0]):
            break
        ends = old.end(), new.end()
    else:
        common = next(index for index, (left, right) in enumerate(zip_longest(before, after)) if left != right)
        ends = common, common
    return Change(_excerpt(before, ends[0]), _excerpt(after, ends[1]))


def _excerpt(text: str, position: int) -> str:
    start = max(position - _CONTEXT_CHARACTERS, 0)
    return ("…" if start else "") + text[start : start + _EXAMPLE_CHARACTERS]


def _is_only_of_spacing(change: Change) -> bool:
    before, after = ("".join(text.split()) for text in (change.before, change.after))
    return before[: 2 * _CONTEXT_CHARACTERS] == after[: 2 * _CONTEXT_CHARACTERS]
