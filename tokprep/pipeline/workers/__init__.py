"""The code that touches text and ids, all of which runs in workers.

Before the ordering, `read` collects records into chunks, `encode` turns those into ids or finds them in the `cache`,
and `blocks` puts them into the block store. After it, `pack` lays documents out in rows, `gather` copies their ids
into raw shards, and `format` runs the sink on those.
"""
