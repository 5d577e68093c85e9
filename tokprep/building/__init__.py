"""A folder's life: it is opened, its parts or tasks are run, missing shards are repaired, and it is finished."""

from tokprep.building.result import Result

__all__ = ["Result"]
