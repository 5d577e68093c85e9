"""A finished output folder, opened for reading. Nothing in it is ever run as code."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from tokprep.arrays import FileArray
from tokprep.batch import Array
from tokprep.errors import TokprepError, few
from tokprep.output import index
from tokprep.output.durable import inside
from tokprep.output.journal import unfinished_parts
from tokprep.output.manifest import TOKENIZER, Manifest, Shard
from tokprep.output.plan import Plan
from tokprep.settings import absolute
from tokprep.tokenization.resolved import Resolved


class _Line(msgspec.Struct):
    token_ids: list[int]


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

    @property
    def has_ids(self) -> bool:
        return self.manifest.format in ("parquet", "jsonl") or all(s.offset is not None for s in self.manifest.shards)

    def id_blocks(self, shard: Shard) -> Iterator[Array]:
        path = inside(self.path, shard.file)
        if (ids := self.ids(shard)) is not None:
            yield from ids.blocks()
        elif self.manifest.format == "parquet":
            import pyarrow.parquet as pq

            with pq.ParquetFile(path) as parquet:
                for group in range(parquet.num_row_groups):
                    column = parquet.read_row_group(group, ["input_ids"], use_threads=False).column(0)
                    yield column.combine_chunks().flatten().to_numpy()
        elif self.manifest.format == "jsonl":
            with path.open("rb") as lines:
                yield from (np.array(msgspec.json.decode(line, type=_Line).token_ids, np.int64) for line in lines)

    def read_ids(self, shard: Shard, start: int, stop: int) -> Array:
        if (ids := self.ids(shard)) is not None:
            return ids[start:stop]
        found, reached = [], 0
        for block in self.id_blocks(shard):
            if reached + len(block) > start:
                found.append(block[max(start - reached, 0) : stop - reached])
            if (reached := reached + len(block)) >= stop:
                break
        return np.concatenate(found)

    def segments(self, shard: Shard) -> FileArray:
        return FileArray(inside(self.path, shard.index), index.SEGMENT, index.HEADER_BYTES, shard.segments)

    def tokenizer(self) -> Resolved:
        return Resolved.open(inside(self.path, TOKENIZER))
