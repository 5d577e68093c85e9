"""`sink=npy`: the ids behind the header of a one-dimensional NumPy array."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from tokprep.output.manifest import Manifest
from tokprep.sinks.base import Request, Sink, TokenFile, sized_array
from tokprep.sinks.raw import Layout, RawShard
from tokprep.sinks.recipes import dataset_lines
from tokprep.storage.arrays import npy_header
from tokprep.storage.byte_ranges import read_range


@dataclass(kw_only=True)
class Npy(Sink):
    """Flat NumPy arrays, for `numpy.load` and `TokenDataset`. This is the default format.

    Args:
        shard_tokens: The most tokens in a shard, as in `"100M"`.
        dtype: `"uint16"`, `"uint32"`, `"int32"` or `"int64"`. `"auto"` takes the first that fits.

    Examples:
        ```python
        Job(source="data/", sink=Npy(shard_tokens="1B"), output_dir="outputs/web").run()
        ```
    """

    format = "npy"
    suffixes = (".npy",)
    describes_itself = True
    takes_mask = True

    def layout(self, request: Request) -> Layout:
        layout = super().layout(request)
        return replace(layout, header_bytes=len(npy_header(layout.dtype, 0)))

    def write(self, shard: RawShard) -> None:
        shard.keep_ids(".npy", npy_header(shard.ids.dtype, len(shard.ids)))

    @classmethod
    def open_file(cls, path: Path, id_bytes: int | None = None) -> TokenFile | None:
        if read_range(path, 0, 6).tobytes() != np.lib.format.MAGIC_PREFIX:
            return None
        mapped = np.load(path, mmap_mode="r", allow_pickle=False)
        if mapped.dtype.kind not in "iu" or not mapped.flags.c_contiguous:
            raise ValueError(f"it holds {mapped.dtype}, where integers in row order should be")
        return TokenFile(sized_array(path, mapped.dtype, mapped.offset, mapped.size))

    def recipe(self, manifest: Manifest, folder: Path) -> list[str]:
        return dataset_lines(manifest, folder)
