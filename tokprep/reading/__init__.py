"""Read tokens back: `output` opens tokprep's outputs for `readers`, and `token_files` opens bare files.

`dataset`, `mix` and `sampler` serve both to torch. A trainer's environment has only numpy, torch, msgspec and xxhash,
so this package may need no other library to read local files.
"""
