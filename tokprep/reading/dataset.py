"""`TokenDataset`, a map-style torch Dataset over outputs and bare token files."""

import operator
import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import Dataset

from tokprep.errors import TokprepError, explained, few, log
from tokprep.reading.output import Output
from tokprep.reading.readers import MappedFiles, SplitReader
from tokprep.reading.rows import BareFileReader, Item, Reader, RowReader
from tokprep.reading.token_files import check_id_type, is_token_file, open_token_file, with_megatron_suffix
from tokprep.reading.vocabulary import token_lengths
from tokprep.settings import count
from tokprep.storage.arrays import FileArray
from tokprep.storage.discovery import Paths, clean_paths, list_paths
from tokprep.storage.file_choice import FileFilter
from tokprep.storage.input_files import is_output
from tokprep.tables import Array

MOST_OPEN_FILES = 64


class TokenDataset(Dataset[dict[str, torch.Tensor]]):
    """Rows of tokens for training, memory-mapped from an output folder or from bare token files.

    An item is a dict of int64 tensors of the length `seq_len`. It always has `input_ids`. Rows run across the edges of
    files, and only a last short row is left out. A `collate_fn` gets the items as mappings that are not of the type
    `dict`. The data set pickles without its data, and keeps at most 64 files open.

    `vocab_size`, `eos_id`, `pad_id` and `token_bytes` describe the output's tokenizer. They raise an error for bare
    token files, and for several outputs that disagree on them.

    Args:
        path: An output folder, a token file, a folder or glob of token files, or a list of these. A list is
            joined end to end.
        seq_len: The tokens in a row. It defaults to the output's own row length, and bare files need it.
        split: `"train"` or `"val"`.
        source: With `split="val"`, the source of a mix whose own validation set to read.
        dtype: The id type of bare files that have no header or index, such as `"uint16"`.
        labels: Add `labels`: the ids, unshifted, with -100 for padding and for tokens outside the loss mask.
        position_ids: Add `position_ids`, which restart at each document. Each document's first label is then -100.

    Examples:
        ```python
        dataset = TokenDataset("outputs/web", seq_len=1024, labels=True)
        loader = DataLoader(dataset, batch_size=32, sampler=TokenSampler(dataset))
        ```
    """

    def __init__(
        self,
        path: Paths,
        seq_len: int | None = None,
        split: str = "train",
        *,
        source: str | None = None,
        dtype: str | None = None,
        labels: bool = False,
        position_ids: bool = False,
    ) -> None:
        maps = MappedFiles(MOST_OPEN_FILES)
        id_files: list[FileArray] = []
        readers: list[Reader] = []
        self._outputs: list[Output] = []
        self._bare_paths: list[str] = []
        with explained():
            for entry in clean_paths(path):
                _check_is_local(entry)
                if is_output(entry) or os.path.exists(os.path.join(entry, "manifest.json")):
                    output = Output.open(entry)
                    reader = output.split(_set_name(output, split, source), maps)
                    id_files += _id_files_of(reader)
                    readers.append(reader)
                    self._outputs.append(output)
                else:
                    bare_files = _open_bare_files(entry, source, dtype, needs_index=position_ids)
                    id_files += bare_files
                    readers += [BareFileReader(file, maps, reads_index=position_ids) for file in bare_files]
                    self._bare_paths.append(entry)
        if seq_len is None:
            row_lengths = {output.row_length() for output in self._outputs}
            if self._bare_paths or None in row_lengths or len(row_lengths) > 1:
                raise TokprepError(
                    f"{path} has no one row length of its own. Give one, as in TokenDataset(path, seq_len=1024)."
                )
            (seq_len,) = row_lengths
        if any(output.manifest.has_mask for output in self._outputs) and not labels:
            log.warning(f"{path} has conversations. To train on their replies alone, set labels=True.")
        self.seq_len = count("seq_len", seq_len)
        self._rows = RowReader(
            id_files, readers, maps, seq_len=self.seq_len, has_labels=labels, has_positions=position_ids
        )

    def __len__(self) -> int:
        return self._rows.tokens // self.seq_len

    def __getitem__(self, row: int) -> dict[str, torch.Tensor]:
        return dict(self.__getitems__([row])[0])

    def __getitems__(self, rows: Sequence[int]) -> list[Item]:
        """Read a whole batch of rows at once. A DataLoader calls this in place of `__getitem__`."""
        return self._rows.read(self._row_starts(rows))

    @property
    def vocab_size(self) -> int:
        """The largest id of the tokenizer, plus one. A model needs at least this many embeddings."""
        return self._tokenizer_field("size")

    @property
    def eos_id(self) -> int | None:
        """The id of the tokenizer's EOS, or None if it has none."""
        return self._tokenizer_field("eos_id")

    @property
    def pad_id(self) -> int:
        """The id with which rows are padded. It is often the EOS, so find the padding by `labels`."""
        return self._tokenizer_field("pad_id")

    @cached_property
    def token_bytes(self) -> Array:
        """A NumPy array with each id's length in bytes, for a loss in bits per byte. Special tokens have 0.

        It is not available for a tokenizer that is written in Python and has no tokenizer.json.
        """
        self._tokenizer_field("vocabulary_hash")  # All outputs must have the first one's vocabulary.
        with explained():
            return token_lengths(self._outputs[0].tokenizer())

    def origins(self, row: int) -> list[dict[str, Any]]:
        """Tell where each document in a row came from: its `input`, its `record`, and the fields of `source.keep`.

        For example, `[{"input": "/data/a.jsonl", "record": 72, "id": "x"}]`. Padding has None for `input` and
        `record`, and a bare file has None for `record`. In an output of `source=mix`, a document also has the name of
        its `source`. A document from an archive has its `member`. `after_byte` is there if `record` counts from it.

        A kept field named `input`, `record`, `member` or `after_byte` is renamed, as in `kept.input`. If one is named
        `source`, the mix's source is under `mix.source`.
        """
        (row_start,) = self._row_starts([row])
        described: list[dict[str, Any]] = []
        with explained():
            for reader, start, stop in self._rows.reader_ranges(row_start):
                first_segments = reader.segments(start, stop).runs().first_segments
                if isinstance(reader, BareFileReader):
                    described += [{"input": str(reader.path), "record": None} for _ in first_segments]
                    continue
                origins = reader.origins(start, stop)
                for number in first_segments:
                    origin = origins[number]
                    described.append(origin.flat() if origin else {"input": None, "record": None})
        return described

    def _tokenizer_field(self, field: str) -> Any:
        """Return a field of the manifests' `tokenizer`, if all the data has the same."""
        if self._bare_paths:
            raise TokprepError(
                f"{self._bare_paths[0]} is read as bare token files, whose tokenizer is unknown. "
                "Open an output folder, or ask the tokenizer itself."
            )
        paths = {getattr(output.manifest.tokenizer, field): output.path for output in self._outputs}
        if len(paths) > 1:
            raise TokprepError(f"The tokenizers of {few(paths.values())} differ in their {field}. Open each by itself.")
        return next(iter(paths))

    def _row_starts(self, rows: Sequence[int]) -> list[int]:
        """Return the first token of each row. As in a list, negative numbers count from the end."""
        total = len(self)
        if not -total <= min(rows) <= max(rows) < total:
            raise IndexError(f"row {max(rows, key=abs)} is outside a data set of {total} rows")
        return [operator.index(row) % total * self.seq_len for row in rows]


def _set_name(output: Output, split: str, source: str | None) -> str:
    if source is None:
        return split
    if split != "val" or source not in output.manifest.validated_sources:
        raise _no_such_source(str(output.path), output.manifest.validated_sources)
    return f"val_{source}"


def _id_files_of(reader: SplitReader) -> list[FileArray]:
    id_files = [shard.ids for shard in reader.shards if shard.ids is not None]
    if len(id_files) < len(reader.shards):
        raise TokprepError(
            f"{reader.store.location} is {reader.manifest.format}, which cannot be mapped. Open it with that "
            "format's reader, such as `datasets` for parquet and jsonl, or build with sink=npy."
        )
    return id_files


def _open_bare_files(path: str, source: str | None, dtype: str | None, *, needs_index: bool) -> list[FileArray]:
    if source is not None:
        raise _no_such_source(path, [])
    listing = list_paths([with_megatron_suffix(path)], FileFilter([is_token_file], split=None), into_outputs=True)
    id_files = []
    for listed in listing.inputs:
        file = open_token_file(Path(listed.path), dtype, "dtype")
        check_id_type(file, None, "dtype")
        if needs_index and file.ends is None:
            raise TokprepError(
                f"{listed.path} has no index of documents, which position_ids needs. Open its output folder."
            )
        id_files.append(file.ids)
    return id_files


def _check_is_local(path: str) -> None:
    if "://" in path:
        raise TokprepError(
            f"TokenDataset maps local files, and {path} is a URL. Copy it to a disk first, as with `aws s3 sync`; "
            "or build with sink=mds or sink=litdata, whose readers stream from buckets."
        )


def _no_such_source(path: str, sources: list[str]) -> TokprepError:
    if not sources:
        return TokprepError(f"{path} has no validation set for each source. Build a mix with val_per_source=true.")
    return TokprepError(f"source goes with split='val', and {path} has those of: {few(sources, 20)}.")
