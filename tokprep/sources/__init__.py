"""Sources: where a job's documents come from.

A source lists its inputs, which are usually files. It then reads their records one *unit* at a time. A unit is an
input, or a range of an input's bytes (see `tokprep.inputs`).

The sources of text share their settings in `options.py`. They parse files with `readers/`, and take the documents out
of each record with `fields.py`.
"""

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
