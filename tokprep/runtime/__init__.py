"""Processes, and what passes between them."""

from tokprep.runtime.resources import Resources, Slurm

__all__ = ["Resources", "Slurm"]
