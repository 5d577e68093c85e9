"""`sink=torch`: the ids as a one-dimensional tensor, as `torch.save` writes it."""

import struct
import zipfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from tokprep.output.manifest import Manifest
from tokprep.sinks.base import Request, Sink
from tokprep.sinks.raw import Layout, RawShard
from tokprep.sinks.recipes import dataset_lines, validation_lines

_ZIP_MEMBER_HEADER = struct.Struct("<26xHH")  # It ends with the sizes of the name and the extra field that follow it.


@dataclass(kw_only=True)
class Torch(Sink):
    """Flat tensors, for `torch.load` and `TokenDataset`.

    Args:
        shard_tokens: The most tokens in a shard. By default, each split is one file, which is named
            `<label>.<lang>.<split>.<model_id>`.
        dtype: `"int64"` or `"int32"`. `"auto"` takes the first that fits.

    Examples:
        ```python
        Job(source="data/", sink=Torch(dtype="int32"), output_dir="outputs/web").run()
        ```
    """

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
        return replace(layout, stems={split: _file_name(request, split) for split in ("train", "val")})

    def write(self, shard: RawShard) -> None:
        import torch

        path = shard.create("" if shard.layout.stems else ".pt")  # A split's single file has no suffix.
        with path.open("wb") as file:  # Given a path, torch would write the draft's name into the archive.
            torch.save(torch.from_numpy(np.memmap(shard.ids.path, shard.ids.dtype, mode="c")), file)
        shard.offset = _storage_offset(path)

    def recipe(self, manifest: Manifest, folder: Path) -> list[str]:
        if manifest.has_mask:
            return dataset_lines(manifest, folder)

        def load(name: str) -> str:
            return f"torch.load({str(folder / manifest.sets[name][0].file)!r}, mmap=True)"

        return [load("train"), *validation_lines(manifest, load)]


def _file_name(request: Request, split: str) -> str:
    parts = (request.label, request.lang, split, request.model_id)
    return ".".join(part for part in parts if part).replace("/", "_")


def _storage_offset(path: Path) -> int:
    """Return the byte at which the ids start in the zip archive. With that, they can be mapped and never unpickled."""
    with zipfile.ZipFile(path) as archive, path.open("rb") as file:
        header_offset = archive.getinfo("archive/data/0").header_offset
        file.seek(header_offset)
        name_bytes, extra_bytes = _ZIP_MEMBER_HEADER.unpack(file.read(_ZIP_MEMBER_HEADER.size))
    return int(header_offset + _ZIP_MEMBER_HEADER.size + name_bytes + extra_bytes)
