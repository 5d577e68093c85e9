"""The processes of a job, and what passes between them.

- `resources` says how many workers and connections a job may use. `Resources` and `Slurm` are public.
- `pool` forks the workers and gives them calls, and `worker` is what runs inside each.
- `backlog` keeps the results of such calls in order.
- `block_store` holds the blocks of bytes that workers pass to each other.
- `progress` shows how far a job has come.
"""

from tokprep.runtime.resources import Resources, Slurm

__all__ = ["Resources", "Slurm"]
