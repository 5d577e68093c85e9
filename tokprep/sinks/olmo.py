"""For OLMo-core: bare ids named .npy, and a table of documents, as dolma writes them."""

import csv
import gzip
import io
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import repeat
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from tokprep.arrays import FileArray
from tokprep.errors import TokprepError, visible
from tokprep.output.manifest import Manifest
from tokprep.sinks.base import Sink
from tokprep.sinks.layout import Layout, Request
from tokprep.sinks.raw import RawShard
from tokprep.sinks.recipes import for_each_source, padding_note, shard_glob
from tokprep.sinks.token_file import TokenFile, with_index
from tokprep.tables import PADDING

_ORIGIN = ("input", "after_byte", "record")
_SAMPLE_IDS = 4096


@dataclass(kw_only=True)
class Olmo(Sink):
    format = "olmo"
    suffixes = (".npy", ".csv.gz")
    describes_itself = True
    takes_mask = True
    id_types = ("uint16", "uint32")
    keeps_documents_whole = True

    def layout(self, request: Request) -> Layout:
        if not request.add_eos:
            raise TokprepError("OLMo finds documents by searching for the EOS. Set tokenizer.add_eos=true.")
        return super().layout(request)

    def write(self, shard: RawShard) -> None:
        shard.keep_ids(".npy")
        kept: Iterator[dict[str, Any]] = iter(shard.kept or repeat({}))
        with (
            shard.create(".csv.gz").open("wb") as file,
            gzip.GzipFile("", "wb", compresslevel=1, fileobj=file, mtime=0) as packed,
            io.TextIOWrapper(packed, encoding="utf-8", newline="") as text,
        ):
            for block, starts, ends in shard.spans():
                real = block["input"] != PADDING
                # OLMo reads by physical line, so a path may hold no line break.
                paths = {
                    number: visible(shard.inputs[number].path) for number in np.unique(block["input"][real]).tolist()
                }
                columns = (column.tolist() for column in (starts, ends, *(block[key] for key in _ORIGIN)))
                csv.writer(text).writerows(
                    (
                        start,
                        end,
                        _id_among(fields) or f"doc-{number}-{after}-{record}",
                        paths[number] + f"#byte={after}" * bool(after),
                        record,
                    )
                    for start, end, number, after, record, fields in zip(*columns, kept, strict=False)
                    if number != PADDING
                )

    @classmethod
    def open_file(cls, path: Path, id_bytes: int | None = None) -> TokenFile | None:
        if path.suffix != ".npy" or not (index := path.with_suffix(".csv.gz")).exists():
            return None
        with gzip.open(index) as lines:
            spans = np.fromiter((int(cell) for line in lines for cell in line.split(b",", 2)[:2]), np.int64)
        if not len(spans):
            return None
        documents_end = int(spans[-1])
        tokens = path.stat().st_size // (id_bytes or _infer_id_bytes(path, documents_end))
        return with_index(path, np.append(spans, tokens), max(tokens, documents_end))

    def recipe(self, manifest: Manifest, folder: Path) -> list[str]:
        tokenizer, pattern = manifest.tokenizer, shard_glob(manifest, folder)
        masks = f"label_mask_paths=[{pattern.removesuffix('npy') + 'mask'!r}], " * manifest.has_mask
        return [
            f"NumpyFSLDatasetConfig.glob({pattern!r}, {masks}sequence_length={manifest.seq_len or 2048}, "
            f"dtype=NumpyDatasetDType.{manifest.dtype}, tokenizer=TokenizerConfig(vocab_size={tokenizer.size}, "
            f"eos_token_id={tokenizer.eos_id}, pad_token_id={tokenizer.pad_id}))",
            *for_each_source(manifest, lambda name: f"paths: {shard_glob(manifest, folder, name)!r}"),
            *padding_note(manifest),
        ]


def _infer_id_bytes(path: Path, documents_end: int) -> int:
    """Work out the width of an id, which neither the file nor its table of documents states.

    Any amount of padding may follow the last document, so the file's size does not tell. The right width is the
    narrowest at which one repeated id is all that follows. Read narrower than that, the documents seem to end early,
    and their own ids follow.
    """
    size = path.stat().st_size
    widths = [width for width in (2, 4, 8) if size % width == 0 and width * documents_end <= size]
    for width in widths:
        rest = FileArray(path, np.dtype(f"<u{width}"), 0, size // width)[documents_end : documents_end + _SAMPLE_IDS]
        if len(np.unique(rest)) <= 1:
            return width
    return max(widths, default=1)


def _id_among(fields: dict[str, Any]) -> str | None:
    """The kept field named id, or else the first. A spreadsheet must not take it for a formula.

    >>> [_id_among(fields) for fields in ({"url": "u", "id": -7}, {"url": "=1+1"}, {"id": None})]
    ['-7', "'=1+1", None]
    """
    if not fields or (value := fields.get("id", next(iter(fields.values())))) is None:
        return None
    if isinstance(value, str):
        return "'" * value.startswith(("=", "+", "-", "@")) + visible(value)
    return visible(msgspec.json.encode(value).decode())
