"""Token files without a manifest: NumPy, llm.c, Megatron, datatrove, OLMo, or ids with no header at all."""

import gzip
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tokprep.arrays import FileArray
from tokprep.batch import Array
from tokprep.errors import TokprepError, first_line
from tokprep.settings import check_choice
from tokprep.sinks.flat import LLMC_HEADER, LLMC_MAGIC
from tokprep.sinks.indexed import MEGATRON_HEADER, MEGATRON_MAGIC, MEGATRON_TYPES

ID_TYPES = ("uint8", "uint16", "uint32", "int32", "int64", "uint64")
_SAMPLE_IDS = 4096


@dataclass(frozen=True)
class TokenFile:
    ids: FileArray
    ends: Array | None = None  # of the documents, if an index has them
    separator_first: bool = False
    dtype_is_given: bool = False  # by the user, and not by the file


def is_token_file(name: str) -> bool:
    return name.lower().endswith((".npy", ".bin", ".ds"))


def open_token_file(path: Path, dtype: str | None, key: str = "source.dtype") -> TokenFile:
    """`dtype` applies only where neither a header nor an index tells. `key` is its name in messages."""
    check_choice(key, dtype, (None, *ID_TYPES))
    if not path.exists() and path.with_name(path.name + ".bin").exists():  # trainers name Megatron files by prefix
        path = path.with_name(path.name + ".bin")
    try:
        for recognise in (_numpy, _llmc, _megatron, _datatrove, _olmo):
            if found := recognise(path):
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


def _array(path: Path, dtype: Any, offset: int, count: int) -> FileArray:
    ids = FileArray(path, np.dtype(dtype), offset, count)
    if (expected := offset + count * ids.dtype.itemsize) != (size := path.stat().st_size):
        raise ValueError(f"it has {size:,} bytes, and should have {expected:,}")
    return ids


def _with_index(path: Path, ends: Array, tokens: int) -> TokenFile:
    """The size of an id follows from the file's size and its count of tokens."""
    width = path.stat().st_size // tokens if tokens else 2
    if width not in (1, 2, 4, 8) or (np.diff(ends) < 0).any():
        raise ValueError("the index does not fit the ids")
    return TokenFile(_array(path, f"<u{width}", 0, tokens), ends[np.diff(ends, prepend=0) > 0])


def _numpy(path: Path) -> TokenFile | None:
    with path.open("rb") as file:
        if file.read(6) != np.lib.format.MAGIC_PREFIX:
            return None
    mapped = np.load(path, mmap_mode="r", allow_pickle=False)
    if mapped.dtype.kind not in "iu" or not mapped.flags.c_contiguous:
        raise ValueError(f"it holds {mapped.dtype}, where integers in row order should be")
    return TokenFile(_array(path, mapped.dtype, mapped.offset, mapped.size))


def _llmc(path: Path) -> TokenFile | None:
    with path.open("rb") as file:
        magic, version, count = LLMC_HEADER.unpack(file.read(LLMC_HEADER.size).ljust(LLMC_HEADER.size, b"\0"))
    width = next((width for width, mark in LLMC_MAGIC.items() if mark == (magic, version)), None)
    return TokenFile(_array(path, f"<u{width}", LLMC_HEADER.size, count), separator_first=True) if width else None


def _megatron(path: Path) -> TokenFile | None:
    if path.suffix != ".bin" or not (index := path.with_suffix(".idx")).exists():
        return None
    with index.open("rb") as file:
        header = file.read(MEGATRON_HEADER.size).ljust(MEGATRON_HEADER.size, b"\0")
        magic, version, code, sequences, entries = MEGATRON_HEADER.unpack(header)
        if (magic, version) != (MEGATRON_MAGIC, 1) or index.stat().st_size < len(header) + 12 * sequences + 8 * entries:
            raise ValueError("the .idx is cut off, or is not Megatron's")
        starts = np.concatenate([[0], np.cumsum(np.fromfile(file, "<i4", sequences), dtype=np.int64)])
        ends = starts[np.fromfile(file, "<i8", entries, offset=8 * sequences)]
    ids = _array(path, np.dtype(MEGATRON_TYPES[code]).newbyteorder("<"), 0, int(starts[-1]))
    return TokenFile(ids, np.setdiff1d(np.append(ends, len(ids)), [0]))


def _datatrove(path: Path) -> TokenFile | None:
    if not (index := path.with_name(path.name + ".index")).exists():
        return None
    ends = np.fromfile(index, "<i8")
    found = _with_index(path, ends, int(ends[-1]) if len(ends) else 0)
    if (metadata := path.with_name(path.name + ".metadata")).exists():
        width = metadata.read_text().partition("\n")[0].partition("|")[2]
        if width and len(found.ids) and int(width) != found.ids.dtype.itemsize:
            raise ValueError("its size does not fit its metadata")
    return found


def _olmo(path: Path) -> TokenFile | None:
    if path.suffix != ".npy" or not (index := path.with_suffix(".csv.gz")).exists():
        return None
    with gzip.open(index) as lines:
        spans = np.fromiter((int(cell) for line in lines for cell in line.split(b",", 2)[:2]), np.int64)
    if not len(spans):
        return None
    last, size = int(spans[-1]), path.stat().st_size
    width = 1 << max(size // max(last, 1), 1).bit_length() - 1  # padding may follow the last document
    return _with_index(path, np.append(spans, size // width), max(size // width, last))
