"""`sink=olmo`. A shard's `.npy` has bare ids, without NumPy's header.

Its `.csv.gz` has a line for each document: the tokens at which it starts and ends, its id, its input and its record.
"""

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

from tokprep.errors import TokprepError, visible
from tokprep.output.manifest import Manifest
from tokprep.sinks.base import Request, Sink, TokenFile, indexed_file
from tokprep.sinks.raw import Layout, RawShard
from tokprep.sinks.recipes import padding_note, shard_glob, validation_lines
from tokprep.storage.arrays import FileArray
from tokprep.tables import PADDING

_SAMPLE_IDS = 4096


@dataclass(kw_only=True)
class Olmo(Sink):
    """Shards for OLMo-core, as dolma writes them. OLMo finds documents by their EOS, so each must have one.

    Args:
        shard_tokens: The most tokens in a shard, as in `"100M"`.
        dtype: `"uint16"` or `"uint32"`. `"auto"` takes the first that fits.

    Examples:
        ```python
        Job(source="data/", sink=Olmo(), seq_len=2048, output_dir="outputs/web").run()
        ```
    """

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
        with (
            shard.create(".csv.gz").open("wb") as file,
            gzip.GzipFile("", "wb", compresslevel=1, fileobj=file, mtime=0) as compressed,
            io.TextIOWrapper(compressed, encoding="utf-8", newline="") as text,
        ):
            csv.writer(text).writerows(_document_lines(shard))

    @classmethod
    def open_file(cls, path: Path, id_bytes: int | None = None) -> TokenFile | None:
        index = path.with_suffix(".csv.gz")
        if path.suffix != ".npy" or not index.exists():
            return None
        with gzip.open(index) as lines:  # The first two cells of each line are a document's start and end.
            starts_and_ends = (int(cell) for line in lines for cell in line.split(b",", 2)[:2])
            edges = np.fromiter(starts_and_ends, np.int64)
        if not len(edges):
            return None
        documents_end = int(edges[-1])
        tokens = path.stat().st_size // (id_bytes or _infer_id_bytes(path, documents_end))
        return indexed_file(path, np.append(edges, tokens), max(tokens, documents_end))

    def recipe(self, manifest: Manifest, folder: Path) -> list[str]:
        tokenizer = manifest.tokenizer
        pattern = shard_glob(manifest, folder)
        mask_pattern = pattern.removesuffix(".npy") + ".mask"
        masks = f"label_mask_paths=[{mask_pattern!r}], " if manifest.has_mask else ""
        return [
            f"NumpyFSLDatasetConfig.glob({pattern!r}, {masks}sequence_length={manifest.seq_len or 2048}, "
            f"dtype=NumpyDatasetDType.{manifest.dtype}, tokenizer=TokenizerConfig(vocab_size={tokenizer.size}, "
            f"eos_token_id={tokenizer.eos_id}, pad_token_id={tokenizer.pad_id}))",
            *validation_lines(manifest, lambda name: f"paths: {shard_glob(manifest, folder, name)!r}"),
            *padding_note(manifest),
        ]


def _document_lines(shard: RawShard) -> Iterator[tuple[int, int, str, str, int]]:
    """Yield the cells of the table of documents, for each segment that is not padding."""
    all_fields: Iterator[dict[str, Any]] = iter(shard.kept or repeat({}))
    for segments, starts, ends in shard.spans():
        inputs = np.unique(segments["input"]).tolist()
        # OLMo reads the table line by line, so a path must not hold a line break.
        paths = {number: visible(shard.inputs[number].path) for number in inputs if number != PADDING}
        origins = segments[["input", "after_byte", "record"]].tolist()
        for start, end, (input_number, after_byte, record) in zip(starts.tolist(), ends.tolist(), origins, strict=True):
            fields = next(all_fields)
            if input_number == PADDING:
                continue
            document_id = _document_id(fields) or f"doc-{input_number}-{after_byte}-{record}"
            path = f"{paths[input_number]}#byte={after_byte}" if after_byte else paths[input_number]
            yield start, end, document_id, path, record


def _infer_id_bytes(path: Path, documents_end: int) -> int:
    """Work out the width of an id, which neither the file nor its table of documents states.

    Any amount of padding may follow the last document, so the file's size does not tell. The right width is the
    narrowest at which only one repeated id, the padding, follows the last document. With too narrow a width,
    `documents_end` points into the documents, so varied ids follow it.
    """
    size = path.stat().st_size
    widths = [width for width in (2, 4, 8) if size % width == 0 and width * documents_end <= size]
    for width in widths:
        rest = FileArray(path, np.dtype(f"<u{width}"), 0, size // width)[documents_end : documents_end + _SAMPLE_IDS]
        if len(np.unique(rest)) <= 1:
            return width
    return max(widths, default=1)


def _document_id(fields: dict[str, Any]) -> str | None:
    """Return the kept field named `id`, or else the first, in a form that no spreadsheet takes for a formula.

    >>> [_document_id(fields) for fields in ({"url": "u", "id": -7}, {"url": "=1+1"}, {"id": None})]
    ['-7', "'=1+1", None]
    """
    first_value = next(iter(fields.values()), None)
    value = fields.get("id", first_value)
    if value is None:
        return None
    if not isinstance(value, str):
        return visible(msgspec.json.encode(value).decode())
    looks_like_formula = value.startswith(("=", "+", "-", "@"))
    return visible(f"'{value}" if looks_like_formula else value)
