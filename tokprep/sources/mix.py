"""Several sources, interleaved by their shares of the tokens."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from tokprep.errors import TokprepError
from tokprep.sources.base import Source
from tokprep.sources.tokens import Tokens


@dataclass(kw_only=True)
class Ingredient:
    source: Source | Tokens
    weight: float = 1
    max_epochs: float = 1


@dataclass(kw_only=True)
class Mix:
    sources: Mapping[str, Ingredient]

    def __post_init__(self) -> None:
        if not self.sources:
            raise TokprepError(
                "source.sources is not set. Write it like "
                "'source.sources={a:{path:a.jsonl,weight:3},fr:{preset:fineweb2,lang:fr,weight:1}}'."
            )
        for name, ingredient in self.sources.items():
            if isinstance(ingredient.source, Mix):
                raise TokprepError(f"source.sources.{name} is itself a mix. List its sources here instead.")
            if not isinstance(ingredient.weight, int | float) or not 0 < ingredient.weight < math.inf:
                raise TokprepError(f"source.sources.{name}.weight={ingredient.weight} must be a number above 0.")
            if not isinstance(ingredient.max_epochs, int | float) or not 1 <= ingredient.max_epochs < math.inf:
                raise TokprepError(f"source.sources.{name}.max_epochs={ingredient.max_epochs} must be 1 or more.")
