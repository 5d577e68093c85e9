"""The code that touches text and ids, all of which runs in workers.

before the ordering:  read -> encode (or cache) -> blocks
after it:             pack -> gather -> format
"""
