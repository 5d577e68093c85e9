"""The way from a partition's inputs to its shards. Start with `run` in `flow.py`, which shows all of it.

The code that touches text or ids is in `workers`. The rest runs in the job's own process, on tables alone.
`setup.py` builds all of it from a job. The other modules see only a `PartitionPlan` and a `Machine`.
"""
