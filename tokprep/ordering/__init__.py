"""The order of documents, from tables alone. All of this runs in the job's own process, and never sees an id.

stream -> shuffles -> epochs -> mixer -> selector, with a budget for each split -> shards
"""
