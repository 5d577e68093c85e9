"""A finished output folder, opened for reading. Nothing in it is ever run as code."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tokprep.arrays import FileArray
from tokprep.errors import TokprepError, few
from tokprep.output import index
from tokprep.output.journal import unfinished_parts
from tokprep.output.manifest import TOKENIZER, Manifest, Shard
from tokprep.output.plan import Plan
from tokprep.settings import absolute
from tokprep.storage.durable import inside
from tokprep.tokenization.resolved import Resolved


@dataclass(frozen=True)
class Folder:
    path: Path
    manifest: Manifest

    @classmethod
    def open(cls, path: str | Path) -> "Folder":
        path = Path(absolute(path))
        if manifest := Manifest.load(path):
            return cls(path, manifest)
        if plan := Plan.load(path):
            parts = f" (missing parts: {few(unfinished_parts(path, plan), 20)})" if plan.config["parts"] > 1 else ""
            raise TokprepError(f"{path} is unfinished{parts}. Run the command that builds it again.")
        problem = "has no manifest.json, so it is no output of tokprep" if path.exists() else "does not exist"
        raise TokprepError(f"{path} {problem}. Check the path.")

    def shards(self, split: str) -> list[Shard]:
        """A split's shards, once their files are known to have the right sizes."""
        if split not in self.manifest.splits:
            raise TokprepError(f"{self.path} has no split named {split}. It has: {few(self.manifest.splits)}.")
        shards = [shard for shard in self.manifest.shards if shard.split == split]
        for name, file in (item for shard in shards for item in shard.files.items()):
            path = inside(self.path, name)
            if not path.exists() or path.stat().st_size != file.size:
                state = "truncated or has the wrong size" if path.exists() else "missing"
                raise TokprepError(f"{path} is {state}. Delete it and run the build command, which makes it again.")
        return shards

    def ids(self, shard: Shard) -> FileArray | None:
        """None if the format does not store them as they are."""
        dtype = np.dtype(self.manifest.dtype).newbyteorder("<")
        return (
            None
            if shard.offset is None
            else FileArray(inside(self.path, shard.file), dtype, shard.offset, shard.length)
        )

    def segments(self, shard: Shard) -> FileArray:
        return FileArray(inside(self.path, shard.index), index.SEGMENT, index.HEADER_BYTES, shard.segments)

    def tokenizer(self) -> Resolved:
        return Resolved.open(inside(self.path, TOKENIZER))
