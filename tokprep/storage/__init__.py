"""Files, local and remote: finding and reading a job's inputs, and storing its output.

For inputs, `discovery.py` turns `source.path` into a list of files, `streams.py` and `archives.py` give their bytes,
and `remote/` downloads them. For outputs, `store.py` defines what a folder and a bucket both have to do.
"""
