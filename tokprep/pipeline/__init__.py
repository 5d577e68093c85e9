"""From a partition's inputs to its shards. `flow.run` shows the whole way.

What touches text or ids is in `workers`. The rest runs in the job's own process, but for the two functions that it
hands to `pool.call` itself: `deferred.save` and `durable.sync_existing`.
"""
