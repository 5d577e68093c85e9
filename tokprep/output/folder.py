"""A finished output, opened for reading. Nothing in it is ever run as code."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tokprep.arrays import FileArray
from tokprep.errors import TokprepError, few
from tokprep.output import index, kept
from tokprep.output.files import Location, OutputFiles, files_at
from tokprep.output.journal import unfinished_parts
from tokprep.output.manifest import MANIFEST, Manifest, Shard
from tokprep.output.plan import Plan
from tokprep.storage.bucket import Bucket
from tokprep.tokenization.resolved import Resolved


@dataclass(frozen=True)
class Folder:
    files: OutputFiles
    manifest: Manifest

    @classmethod
    def open(cls, location: Location) -> "Folder":
        files = files_at(location)
        with files.on_disk([MANIFEST]) as copy:
            if manifest := Manifest.load(copy):
                return cls(files, manifest)
        with files.journals_on_disk() as copy:
            if plan := Plan.load(copy):
                parts = f" (missing parts: {few(unfinished_parts(copy, plan), 20)})" * (plan.config["parts"] > 1)
                raise TokprepError(f"{files.location} is unfinished{parts}. Run the command that builds it again.")
        problem = "has no manifest.json, so it is no output of tokprep" if files.exists() else "does not exist"
        raise TokprepError(f"{files.location} {problem}. Check the path.")

    @property
    def path(self) -> Path | Bucket:
        return self.files.location

    def shards(self, split: str) -> list[Shard]:
        """Those of a split, or of one source's validation set, once their files are known to have the right sizes."""
        if not (shards := [shard for shard in self.manifest.shards if split in (shard.split, shard.set_name)]):
            names = dict.fromkeys([*self.manifest.splits, *self.manifest.sets])
            raise TokprepError(f"{self.path} has no split named {split}. It has: {few(names, 20)}.")
        for name, file in (item for shard in shards for item in shard.files.items()):
            if (size := self.files.size(name)) != file.size:
                state = "missing" if size is None else "truncated or has the wrong size"
                raise TokprepError(
                    f"{self.path}/{name} is {state}. Delete it and run the build command, which makes it again."
                )
        return shards

    def ids(self, shard: Shard) -> FileArray | None:
        """None if the format does not store them as they are."""
        dtype = np.dtype(self.manifest.dtype).newbyteorder("<")
        return None if shard.offset is None else self.files.array(shard.file, dtype, shard.offset, shard.length)

    def segments(self, shard: Shard) -> FileArray:
        return self.files.array(shard.index, index.SEGMENT, index.HEADER_BYTES, shard.segments)

    @contextmanager
    def on_disk(self, shard: Shard) -> Iterator["Folder"]:
        """For reading one shard many times over."""
        with self.files.on_disk(shard.files) as copy:
            yield Folder(OutputFiles(copy), self.manifest)

    def mask(self, shard: Shard) -> FileArray | None:
        return self.files.array(shard.mask, np.dtype(bool), 0, shard.length) if shard.mask else None

    def hashes(self, shard: Shard) -> FileArray | None:
        return self.files.array(shard.hashes, np.dtype("<u8"), 0, shard.segments) if shard.hashes else None

    def kept_fields(self, shard: Shard) -> kept.KeptFields | None:
        lines, ends = kept.file_names(shard.index)
        if lines not in shard.files:
            return None
        return kept.KeptFields(
            self.files.array(lines, kept.LINE_TYPE, 0, shard.files[lines].size),
            self.files.array(ends, kept.END_TYPE, 0, shard.segments),
        )

    def tokenizer(self) -> Resolved:
        return self.files.tokenizer()
