"""From a partition's inputs to its shards. `flow.run` shows the whole way.

What is in `workers` runs in a worker. The rest runs in the job's own process, and handles tables alone.
"""
