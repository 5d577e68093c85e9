"""FORWARDING STUB."""

from tokprep.ordering.mixer import Epochs

__all__ = ["Epochs"]
