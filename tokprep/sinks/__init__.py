"""The formats that tokprep writes, one to a file.

A sink does three things. Before the job starts, it says how the ids are to be cut into rows and shards. For each full
shard, it turns the bare ids into the format's files. Afterwards, it can read those files back, and tell the user how to
give them to a trainer. `base.py` has that interface, and `raw.py` the shard as a sink gets it.
"""

from tokprep.sinks.base import Request, Sink
from tokprep.sinks.datatrove import Datatrove
from tokprep.sinks.documents import Documents
from tokprep.sinks.jsonl import Jsonl
from tokprep.sinks.litdata import Litdata
from tokprep.sinks.llmc import Llmc
from tokprep.sinks.mds import Mds
from tokprep.sinks.megatron import Megatron
from tokprep.sinks.nanogpt import NanoGpt
from tokprep.sinks.npy import Npy
from tokprep.sinks.olmo import Olmo
from tokprep.sinks.parquet import Parquet
from tokprep.sinks.raw import Layout, RawShard
from tokprep.sinks.text import Text
from tokprep.sinks.torch import Torch

__all__ = [
    "Datatrove", "Documents", "Jsonl", "Layout", "Litdata", "Llmc", "Mds", "Megatron", "NanoGpt", "Npy", "Olmo",
    "Parquet", "RawShard", "Request", "Sink", "Text", "Torch",
]  # fmt: skip
