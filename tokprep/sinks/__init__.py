"""The formats that tokprep writes. A sink is cutting rules, plus a pure function from a raw shard to its files."""

from tokprep.sinks.base import Layout, Request, Sink
from tokprep.sinks.flat import Llmc, NanoGpt, Npy, Torch
from tokprep.sinks.indexed import Datatrove, Megatron, Olmo
from tokprep.sinks.raw import RawShard
from tokprep.sinks.tabular import Jsonl, Parquet
from tokprep.sinks.text import Text

__all__ = [
    "Datatrove", "Jsonl", "Layout", "Llmc", "Megatron", "NanoGpt", "Npy", "Olmo", "Parquet", "RawShard", "Request",
    "Sink", "Text", "Torch",
]  # fmt: skip
