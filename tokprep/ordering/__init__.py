"""Decide the order of the documents, and which of them go into which shard.

All of this runs in the job's own process. It works on tables (see `tables.py`), and never sees a token id.
A document passes through the modules in this order:

    stream       The interface of one pass over a source.
    dedup_index  Finds the first document that had a key, so that later copies can be removed.
    shuffles     Put a source's documents into a random order, with the help of `sorting` and `saved_sorts`.
    mixer        Repeats each source for its epochs, and interleaves the sources by their weights.
    selector     Assigns the documents to training and validation, up to each one's budget.
    shards       Cuts each split into shards.
"""
