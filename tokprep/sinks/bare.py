"""Token files without a manifest: any that a sink recognises, or ids with no header at all."""

import gzip
from pathlib import Path

import numpy as np

from tokprep.arrays import FileArray
from tokprep.errors import TokprepError, first_line
from tokprep.settings import check_choice
from tokprep.sinks.base import built_in
from tokprep.sinks.token_file import TokenFile

ID_TYPES = ("uint8", "uint16", "uint32", "int32", "int64", "uint64")
_SAMPLE_IDS = 4096


def is_token_file(name: str) -> bool:
    return name.lower().endswith((".npy", ".bin", ".ds"))


def open_token_file(path: Path, dtype: str | None, key: str = "source.dtype") -> TokenFile:
    """`dtype` applies only where neither a header nor an index tells. `key` is its name in messages."""
    check_choice(key, dtype, (None, *ID_TYPES))
    if not path.exists() and path.with_name(path.name + ".bin").exists():  # trainers name Megatron files by prefix
        path = path.with_name(path.name + ".bin")
    try:
        for sink in built_in():
            if found := sink.open_file(path):
                return found
    except (ValueError, KeyError, IndexError, EOFError, gzip.BadGzipFile) as error:
        raise TokprepError(f"{path} or its index is damaged ({first_line(error)}). Get it again.") from None
    if path.suffix in (".pt", ".parquet", ".jsonl", ".json", ".idx", ".gz"):
        raise TokprepError(f"{path} is not a bare token file. Name its output folder, or a .npy, .bin or .ds file.")
    if dtype is None:
        raise TokprepError(f"{path} has no header to tell its id type. Set {key} to uint16 or uint32.")
    id_type, size = np.dtype(dtype).newbyteorder("<"), path.stat().st_size
    if size % id_type.itemsize:
        raise TokprepError(f"{path} has {size:,} bytes, which is no whole number of {dtype}. Check {key}.")
    return TokenFile(FileArray(path, id_type, 0, size // id_type.itemsize), dtype_is_given=True)


def check_id_type(file: TokenFile, vocabulary_size: int | None, key: str = "source.dtype") -> None:
    """Catch a wrong id type from a sample. Read too wide, ids are too large; read too narrow, every second is tiny."""
    if not file.dtype_is_given:
        return
    path, name = file.ids.path, file.ids.dtype.name
    starts = sorted({len(file.ids) * step // 8 // 2 * 2 for step in range(4)})
    sample = np.concatenate(
        [(block := file.ids[start : start + _SAMPLE_IDS])[: len(block) // 2 * 2] for start in starts]
    )
    width = file.ids.dtype.itemsize
    if width < 8 and len(sample) >= 16 and sample[1::2].max() <= (3 if width == 2 else 0) < sample[::2].max():
        wider = {1: "uint16", 2: "uint32", 4: "int64"}[width]
        raise TokprepError(f"Read as {name}, every second id of {path} is near zero. Set {key}={wider}.")
    limit = vocabulary_size or 1 << 21
    if width > 2 and len(sample) and np.mean((sample >= limit) | (sample < 0)) > 0.5:
        raise TokprepError(f"Read as {name}, most ids of {path} are far too large. Set {key}=uint{4 * width}.")
