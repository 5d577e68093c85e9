"""Several sources, interleaved by their shares of the tokens."""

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

_LEAST_WEIGHT = 2.0**-900  # any count of tokens can be divided by it


@dataclass(kw_only=True)
class Ingredient:
    source: Source | Tokens
    weight: float = 1
    max_epochs: float = 1

    def __post_init__(self) -> None:
        self.source = as_source(self.source)


@dataclass(kw_only=True)
class Mix:
    sources: Mapping[str, Ingredient]

    def __post_init__(self) -> None:
        if not self.sources:
            raise TokprepError(
                "source.sources is not set. Write it like "
                "'source.sources={a:{path:a.jsonl,weight:3},fr:{preset:fineweb2,lang:fr,weight:1}}'."
            )
        if not isinstance(self.sources, Mapping):
            raise TokprepError("A mix names its sources, as in Mix(sources={'a': Ingredient(source=..., weight=3)}).")
        self.sources = {
            name: one if isinstance(one, Ingredient) else Ingredient(source=one) for name, one in self.sources.items()
        }
        for name, ingredient in self.sources.items():
            if isinstance(ingredient.source, Mix):
                raise TokprepError(f"source.sources.{name} is itself a mix. List its sources here instead.")
            weight, epochs = ingredient.weight, ingredient.max_epochs
            if not isinstance(weight, int | float) or not 0 <= weight <= sys.float_info.max:
                raise TokprepError(f"source.sources.{name}.weight={weight} must be a finite number, 0 or more.")
            if len(self.sources) > 1 and weight and 1 / weight == math.inf:
                raise TokprepError(
                    f"source.sources.{name}.weight={weight} is too small to compute with. "
                    "Raise it, or set it to 0, which leaves that source out."
                )
            if not isinstance(epochs, int | float) or not 1 <= epochs <= sys.float_info.max:
                raise TokprepError(f"source.sources.{name}.max_epochs={epochs} must be 1 or more, and finite.")
        if not any(ingredient.weight for ingredient in self.sources.values()):
            raise TokprepError("Every source of the mix has the weight 0. Raise one.")
        taken: dict[str, str] = {}
        self.sources = {name: _with_urls_apart(ingredient, taken) for name, ingredient in self.sources.items()}

    def weights(self) -> list[float]:
        """The weights above 0, scaled so that no sum of them and no division by one overflows.

        The scale is a power of two, which changes no rounding and so no order.
        """
        weights = [ingredient.weight for ingredient in self.sources.values() if ingredient.weight]
        _, exponent = math.frexp(max(weights))
        return [max(math.ldexp(weight, -exponent), _LEAST_WEIGHT) for weight in weights]


def _with_urls_apart(ingredient: Ingredient, taken: dict[str, str]) -> Ingredient:
    source = ingredient.source
    if isinstance(source, Files) and (paths := clean_paths(source.path, taken)) != source.path:
        return replace(ingredient, source=replace(source, path=paths))
    return ingredient
