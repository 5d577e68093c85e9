"""FORWARDING STUB."""

from tokprep.transforms.id_transforms import HoldOut, SeparatorFirst, ShuffleKey  # noqa: F401
