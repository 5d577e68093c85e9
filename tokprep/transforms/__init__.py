"""The options of the group `transform`, which remove or change documents in the worker that reads them.

`base.py` says what a transform is, `documents.py` what it works on, and `chain.py` runs a job's transforms in order.
`exclusions.py` and `id_transforms.py` have the steps that other settings ask for, such as `val_fraction` and `after`.
"""

from tokprep.transforms.contamination import Decontaminate
from tokprep.transforms.duplicates import Dedup, NearDedup
from tokprep.transforms.filters import Length, Repeats
from tokprep.transforms.function import Function
from tokprep.transforms.infilling import Fim

__all__ = ["Decontaminate", "Dedup", "Fim", "Function", "Length", "NearDedup", "Repeats"]
