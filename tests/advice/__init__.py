"""Each message that advises a setting is provoked here, and its advice is typed as it was printed.

`terminal.py` types the commands. `test_completeness.py` finds the messages in the source, and fails if one has no test.
For a new message, add a `Case` to a table. If it takes more than that, write a test with the decorator `follows`.
"""
