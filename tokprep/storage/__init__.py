"""Files, local and remote: finding and reading a job's inputs, and storing its output.

For inputs, `discovery.py` finds the files of `source.path`, and `file_choice.py` picks the data among them.
`streams.py` and `archives.py` give their bytes, and `remote/` downloads them. For outputs, `store.py` defines what a
folder and a bucket both have to do.
"""
