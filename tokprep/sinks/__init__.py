"""The formats that tokprep writes, a file for each.

A sink is cutting rules, a pure function from a raw shard to its files, and the way to read those back.
"""

from tokprep.sinks.base import Sink
from tokprep.sinks.datatrove import Datatrove
from tokprep.sinks.jsonl import Jsonl
from tokprep.sinks.layout import Layout, Request
from tokprep.sinks.litdata import Litdata
from tokprep.sinks.llmc import Llmc
from tokprep.sinks.mds import Mds
from tokprep.sinks.megatron import Megatron
from tokprep.sinks.nanogpt import NanoGpt
from tokprep.sinks.npy import Npy
from tokprep.sinks.olmo import Olmo
from tokprep.sinks.parquet import Parquet
from tokprep.sinks.raw import RawShard
from tokprep.sinks.text import Text
from tokprep.sinks.torch import Torch

__all__ = [
    "Datatrove", "Jsonl", "Layout", "Litdata", "Llmc", "Mds", "Megatron", "NanoGpt", "Npy", "Olmo", "Parquet",
    "RawShard", "Request", "Sink", "Text", "Torch",
]  # fmt: skip
