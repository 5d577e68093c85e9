"""Flat tensors."""

import struct
import zipfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from tokprep.output.manifest import Manifest
from tokprep.sinks.base import Sink
from tokprep.sinks.layout import Layout, Request
from tokprep.sinks.raw import RawShard
from tokprep.sinks.recipes import dataset_lines, for_each_source


@dataclass(kw_only=True)
class Torch(Sink):
    """A tensor for `torch.load`. Without `shard_tokens` there is one, named `<label>.<lang>.<split>.<model_id>`."""

    shard_tokens: int | None = None

    format = "torch"
    suffixes = (".pt",)
    is_read_by_glob = False
    takes_mask = True
    id_types = ("int64", "int32")

    def layout(self, request: Request) -> Layout:
        layout = super().layout(request)
        if layout.shard_tokens or request.per_file:
            return layout
        parts = {split: (request.label, request.lang, split, request.model_id) for split in ("train", "val")}
        return replace(layout, stems={split: ".".join(filter(None, parts[split])).replace("/", "_") for split in parts})

    def write(self, shard: RawShard) -> None:
        import torch

        path = shard.create("" if shard.layout.stems else ".pt")
        with path.open("wb") as file:  # given a path, torch would write the draft's name into the archive
            torch.save(torch.from_numpy(np.memmap(shard.ids.path, shard.ids.dtype, "c")), file)
        shard.offset = _storage_offset(path)

    def recipe(self, manifest: Manifest, folder: Path) -> list[str]:
        if manifest.has_mask:
            return dataset_lines(manifest, folder)

        def load(name: str) -> str:
            return f"torch.load({str(folder / manifest.sets[name][0].file)!r}, mmap=True)"

        return [load("train"), *for_each_source(manifest, load)]


def _storage_offset(path: Path) -> int:
    """Where the ids lie in the archive. They can then be mapped, and nothing need ever be unpickled."""
    with zipfile.ZipFile(path) as archive, path.open("rb") as file:
        header_offset = archive.getinfo("archive/data/0").header_offset
        file.seek(header_offset)
        return header_offset + 30 + sum(struct.unpack("<26xHH", file.read(30)))
