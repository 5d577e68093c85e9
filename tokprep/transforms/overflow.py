"""FORWARDING STUB."""

from tokprep.transforms.id_transforms import Overflow  # noqa: F401
