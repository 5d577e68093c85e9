"""Where documents come from."""

from tokprep.inputs import Input, Listing, Records, Source, Unit
from tokprep.sources.files import Files, Sample
from tokprep.sources.hub import Hub
from tokprep.sources.in_memory import InMemory
from tokprep.sources.mix import Ingredient, Mix
from tokprep.sources.tokens import Tokens

__all__ = [
    "Files",
    "Hub",
    "InMemory",
    "Ingredient",
    "Input",
    "Listing",
    "Mix",
    "Records",
    "Sample",
    "Source",
    "Tokens",
    "Unit",
]
