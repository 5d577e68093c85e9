"""What is done to each document in the worker that reads it: the options of `transform`."""

from tokprep.transforms.contamination import Decontaminate
from tokprep.transforms.duplicates import Dedup, NearDedup
from tokprep.transforms.filters import Length, Repeats
from tokprep.transforms.function import Function
from tokprep.transforms.infilling import Fim

__all__ = ["Decontaminate", "Dedup", "Fim", "Function", "Length", "NearDedup", "Repeats"]
