"""The settings of a mix of several sources. The interleaving itself is done in `tokprep.ordering`."""

import math
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace

from tokprep.errors import TokprepError
from tokprep.inputs import Source
from tokprep.sources.files import Files
from tokprep.sources.given import as_source
from tokprep.sources.tokens import Tokens
from tokprep.storage.discovery import clean_paths

_MIN_WEIGHT = 2.0**-900  # Any count of tokens can be divided by this without overflow.


@dataclass(kw_only=True)
class Ingredient:
    """One source of a `Mix`, with its share.

    Args:
        source: A source, a path, a list of texts, or a `datasets.Dataset`.
        weight: Its share of the mix's tokens, relative to the other weights. 0 leaves the source out.
        max_epochs: How many times the source may be read. It need not be a whole number.

    Examples:
        >>> books = Ingredient(source=Files(path="books/"), weight=1, max_epochs=2.5)
    """

    source: Source | Tokens
    weight: float = 1
    max_epochs: float = 1

    def __post_init__(self) -> None:
        self.source = as_source(self.source)


@dataclass(kw_only=True)
class Mix:
    """Several sources, interleaved so that each has its share of the tokens.

    Args:
        sources: An `Ingredient` for each name. A bare source has the weight 1.

    Examples:
        >>> from tokprep import Job
        >>> web = Ingredient(source=Files(path="web/"), weight=3)
        >>> books = Ingredient(source=Files(path="books/"), weight=1, max_epochs=2)
        >>> job = Job(source=Mix(sources={"web": web, "books": books}), max_tokens=100_000_000)
    """

    sources: Mapping[str, Ingredient]

    def __post_init__(self) -> None:
        if not self.sources:
            raise TokprepError(
                "source.sources is not set. Write it like "
                "'source.sources={a:{path:a.jsonl,weight:3},fr:{preset:fineweb2,lang:fr,weight:1}}'."
            )
        if not isinstance(self.sources, Mapping):
            raise TokprepError("A mix names its sources, as in Mix(sources={'a': Ingredient(source=..., weight=3)}).")
        ingredients = {name: _as_ingredient(given) for name, given in self.sources.items()}
        for name, ingredient in ingredients.items():
            self._check(f"source.sources.{name}", ingredient)
        if not any(ingredient.weight for ingredient in ingredients.values()):
            raise TokprepError("Every source of the mix has the weight 0. Raise one.")
        masked_urls: dict[str, str] = {}
        self.sources = {name: _with_distinct_urls(ingredient, masked_urls) for name, ingredient in ingredients.items()}

    def weights(self) -> list[float]:
        """Return the weights above 0, scaled so that neither their sum nor a division by one of them overflows.

        The scale is a power of two. That changes no rounding, and so it does not change the order of documents.
        """
        weights = [ingredient.weight for ingredient in self.sources.values() if ingredient.weight]
        _, exponent = math.frexp(max(weights))
        return [max(math.ldexp(weight, -exponent), _MIN_WEIGHT) for weight in weights]

    def _check(self, key: str, ingredient: Ingredient) -> None:
        if isinstance(ingredient.source, Mix):
            raise TokprepError(f"{key} is itself a mix. List its sources here instead.")
        weight = ingredient.weight
        if not _is_finite_number(weight, minimum=0):
            raise TokprepError(f"{key}.weight={weight} must be a finite number, 0 or more.")
        if len(self.sources) > 1 and weight and 1 / weight == math.inf:
            raise TokprepError(
                f"{key}.weight={weight} is too small to compute with. "
                "Raise it, or set it to 0, which leaves that source out."
            )
        if not _is_finite_number(ingredient.max_epochs, minimum=1):
            raise TokprepError(f"{key}.max_epochs={ingredient.max_epochs} must be 1 or more, and finite.")


def _as_ingredient(given: Ingredient | Source) -> Ingredient:
    return given if isinstance(given, Ingredient) else Ingredient(source=given)


def _is_finite_number(value: object, minimum: float) -> bool:
    return isinstance(value, int | float) and minimum <= value <= sys.float_info.max


def _with_distinct_urls(ingredient: Ingredient, masked_urls: dict[str, str]) -> Ingredient:
    """Mask the secrets in a source's URLs again, so that its URLs stay distinct from those of earlier sources.

    `masked_urls` maps the masked URLs of the earlier sources to their originals. This source's URLs are added to it.
    """
    source = ingredient.source
    if not isinstance(source, Files):
        return ingredient
    paths = clean_paths(source.path, masked_urls)
    if paths == source.path:
        return ingredient
    return replace(ingredient, source=replace(source, path=paths))
