"""The stored format of an output: its manifest, plan, journals, index and other sidecars, and work files.

Every field, tag and file name here is read back by later releases, so none may be renamed.
"""
