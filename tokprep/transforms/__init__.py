"""The options of the group `transform`, which remove or change documents in the worker that reads them.

`base.py` says what a transform is, `documents.py` what it works on, and `chain.py` runs a job's transforms in order.
`rule_set.py` is the base of the quality rules, and `scoring.py` that of the transforms which run a fastText model.
`exclusions.py` and `id_transforms.py` have the steps that other settings ask for, such as `val_fraction` and `after`.
"""

from tokprep.transforms.c4 import C4
from tokprep.transforms.classifier import Classifier
from tokprep.transforms.contamination import Decontaminate
from tokprep.transforms.domains import Domains
from tokprep.transforms.duplicates import Dedup, NearDedup
from tokprep.transforms.filters import Length, Repeats
from tokprep.transforms.fineweb_lines import FinewebLines
from tokprep.transforms.function import Drop, Function
from tokprep.transforms.gopher_quality import GopherQuality
from tokprep.transforms.gopher_repetition import GopherRepetition
from tokprep.transforms.infilling import Fim
from tokprep.transforms.language import Language
from tokprep.transforms.pii import Pii

__all__ = [
    "C4", "Classifier", "Decontaminate", "Dedup", "Domains", "Drop", "Fim", "FinewebLines", "Function", "GopherQuality",
    "GopherRepetition", "Language", "Length", "NearDedup", "Pii", "Repeats",
]  # fmt: skip
