"""`source=tokens`: documents that are ids already, in outputs of tokprep or in token files from other tools.

The package `reading` finds the documents. This module lists the inputs, and turns documents into a source's `Records`.
A document belongs to the unit in which it begins. Tables of ids, such as Parquet files, go through the readers of text.
"""

import glob
import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from tokprep.batch import Batch
from tokprep.errors import TokprepError, few, log, visible
from tokprep.inputs import NOT_TRAINED, Input, Listing, Note, Records, Unit
from tokprep.output.index import exact_origin
from tokprep.output.manifest import Shard
from tokprep.output.sidecars import MASK
from tokprep.reading.output import NO_WAY_TO_READ, Output
from tokprep.reading.readers import SplitReader
from tokprep.reading.token_files import (
    SCAN_TOKENS,
    check_id_type,
    is_token_file,
    open_token_file,
    read_documents,
    with_megatron_suffix,
)
from tokprep.settings import PATHS, TEXT, TEXTS, check_choice
from tokprep.sinks.base import TokenFile
from tokprep.sources.fields import Fields, Unreadable
from tokprep.sources.keep import field_names, not_carried_on
from tokprep.sources.options import ReadOptions
from tokprep.sources.readers import read_unit
from tokprep.storage.discovery import Paths, clean_paths, list_paths
from tokprep.storage.file_choice import FileFilter
from tokprep.storage.file_names import common_folder, format_of, split_name
from tokprep.storage.input_files import changed, check_unchanged, is_output, local_input, vanished
from tokprep.tables import Array, Status
from tokprep.tokenization.resolved import Facts

_INDEX_SUFFIXES = (".idx", ".index", ".metadata", ".csv.gz")
_ID_COLUMNS = ("input_ids", "token_ids")
_ATTENTION_MASK = "attention_mask"
_LABELS = "labels"
_IGNORED_LABEL = -100
_MASK_COLUMNS = (_LABELS, "completion_mask", "assistant_masks")
_TABLES_SAMPLED_FOR_MASKS = 8
_MASK_IS_DROPPED = Note(
    "warning",
    "A record has a loss mask, but this output was begun without one, so all of it is trained. To keep masks, build it "
    "again with overwrite=true, from files that all have one; to drop them on purpose, set source.train_on=all",
)
_LARGEST_RECORD_BYTES = 1 << 30


@dataclass(kw_only=True)
class Tokens:
    """A source of documents that are already tokenized. Use it to convert, shuffle or pack them again.

    Args:
        path: An output of tokprep, in a folder or at an `s3://` URL; a token file, or a folder or glob of them; or a
            list of these. Token files are `.npy`, `.bin` and `.ds` files, and tables with a column `input_ids`.
        dtype: The id type of files that have no header or index, such as `"uint16"`.
        split: Which split to read, of an output or among files that are named after splits.
        keep: Which of an output's kept fields to keep again.
        train_on: `"assistant"` keeps the loss mask of an output or a table, and `"all"` drops it.

    Examples:
        ```python
        Job(source=Tokens(path="outputs/first"), sink="megatron", output_dir="outputs/second").run()
        ```
    """

    path: Paths = field(metadata=PATHS)
    dtype: str | None = None
    split: str | None = field(default="train", metadata=TEXT)
    keep: Sequence[str] = field(default=(), metadata=TEXTS)
    train_on: str = "assistant"

    def __post_init__(self) -> None:
        self.path = self._paths = [path.rstrip("/") if "://" in path else path for path in clean_paths(self.path)]
        self.keep = field_names(self.keep)
        check_choice("source.train_on", self.train_on, ("assistant", "all"))
        for path in self._paths:
            names_files = is_token_file(path) or _is_table(path) or glob.has_magic(path)
            if "://" in path and (names_files or not path.startswith("s3://")):
                raise TokprepError(
                    f"Of URLs, source=tokens takes only an output folder of tokprep at s3://. Download {path} first."
                )

    def folders(self) -> list[Output]:
        """Open the paths that are outputs of tokprep. Unlike bare files, they know their tokenizer."""
        return [Output.open(path) for path in self._paths if is_output(path) or "://" in path]

    def has_mask(self) -> bool:
        """Tell whether any output among the paths comes with a loss mask."""
        return self.train_on != "all" and any(output.manifest.has_mask for output in self.folders())

    def tables_have_mask(self) -> bool:
        """Tell whether the first records of a few tables have a loss mask. A job has to know that before it starts."""
        if self.train_on == "all":
            return False
        paths = [path for path in self._paths if not (is_output(path) or "://" in path)]
        tables = [file for path in paths for file in self._list_files(path).inputs if _is_table(file.name)]
        for file in tables[:: len(tables) // _TABLES_SAMPLED_FOR_MASKS + 1]:
            fields = _IdFields(NOT_TRAINED, keeps_mask=True)
            next(read_unit(Unit(file, 0, file.size), ReadOptions(fields)), None)
            if fields.has_seen_mask:
                return True
        return False

    def listing(self) -> Listing:
        """List the shards and token files. Each is named by its path below the folder that all have in common."""
        outputs = {str(output.path): output for output in self.folders()}
        combined = Listing(inputs=[])
        roots = []
        for path in self._paths:
            output = outputs.get(path)
            combined.warnings += not_carried_on(self.keep, path, output)
            if output:
                inputs = self._list_output(output)
                combined.inputs += inputs
                combined.other_splits += _unread_shards(output, inputs)
                roots.append(path + "/")
            else:
                listing = self._list_files(path)
                combined.inputs += listing.inputs
                combined.passed_over += listing.passed_over
                combined.other_splits += listing.other_splits
                combined.warnings += listing.warnings
                roots += [file.path.removesuffix(file.name) for file in listing.inputs]
        root = common_folder(roots)
        combined.inputs = [replace(file, name=file.path.removeprefix(root)) for file in combined.inputs]
        return combined

    def read_ids(self, unit: Unit, tokenizer: Facts, *, file_by_file: bool, has_mask: bool) -> Iterator[Records]:
        """Read a unit as `Source.read` does, but give each document as its ids in little-endian uint32.

        The bit `NOT_TRAINED` is set in the ids that a loss mask leaves out. A document that runs into the next shard
        is joined again, unless `file_by_file` is set. `has_mask` says whether the job's output has a loss mask.
        """
        is_shard_of_output = bool(unit.input.detail)  # See `input_of`.
        if is_shard_of_output:
            all_records = self._read_shard(unit, tokenizer, file_by_file=file_by_file)
        elif _is_table(unit.input.name):
            fields = _IdFields(tokenizer.size, keeps_mask=has_mask, reads_mask=self.train_on != "all")
            all_records = _read_table(unit, fields)
        else:
            all_records = self._read_bare_file(unit, tokenizer)
        try:
            for records in all_records:
                if not unit.input.is_remote:
                    check_unchanged(unit.input, os.stat(unit.input.path))
                yield records
        except FileNotFoundError:
            raise vanished(unit.input) from None

    def _list_output(self, output: Output) -> list[Input]:
        if not output.has_ids:
            remedy = "To read its text, set source=files" if output.has_text_files else NO_WAY_TO_READ
            raise TokprepError(f"{output.path} is {output.manifest.format}, which has no ids to read. {remedy}.")
        if output.manifest.config["packer"]["_target_"] == "tokprep.packers.BestFit":
            log.warning(
                f"{output.path} was packed by best_fit. Its documents that fill over a row come in pieces. "
                "If you need them whole, build from the text, or from an output with packer=concat."
            )
        return [input_of(output, shard.entry) for shard in output.split(self.split or "train").shards]

    def _list_files(self, path: str) -> Listing:
        wanted = FileFilter([is_token_file, _is_table], self.split)
        listing = list_paths([with_megatron_suffix(path)], wanted, into_outputs=True)
        if not _is_table(listing.inputs[0].name):
            open_token_file(Path(listing.inputs[0].path), self.dtype)  # A missing dtype is refused before any work.
        inputs = []
        for file in listing.inputs:
            is_compressed = split_name(file.name).is_compressed
            inputs.append(replace(file, splittable=not is_compressed))
        passed_over = [name for name in listing.passed_over if not name.endswith(_INDEX_SUFFIXES)]
        return replace(listing, inputs=inputs, passed_over=passed_over)

    def _read_shard(self, unit: Unit, tokenizer: Facts, *, file_by_file: bool) -> Iterator[Records]:
        """Read a unit of an output's shard. A record's number is that of its first segment in the shard."""
        split, shard, shard_start = _find_shard(unit.input)
        if file_by_file:
            split = SplitReader(split.store, split.manifest, [shard])
            shard_start = 0
        start, stop = _token_range(unit, shard.length)
        for documents in split.documents(shard_start + start, shard_start + stop):
            records = Records(
                texts=_as_texts(documents.batch, unit, tokenizer, keeps_mask=self.train_on != "all"),
                numbers=(documents.segment_numbers + 1).tolist(),
                position=unit.input.size * documents.end // shard.length,
                noun="document",
            )
            for entry in np.flatnonzero(documents.is_padding).tolist():
                records.texts[entry] = b""
                records.skips[entry] = (Status.BLANK, "")
            if self.keep:
                records.kept = [
                    msgspec.json.encode({name: fields[name] for name in self.keep if name in fields}) + b"\n"
                    for fields in documents.kept_fields()
                ]
            yield records

    def _read_bare_file(self, unit: Unit, tokenizer: Facts) -> Iterator[Records]:
        file = _open_bare_file(unit.input, self.dtype, tokenizer.size)
        start, stop = _token_range(unit, len(file.ids))
        no_eos = Note("warning", _no_eos_warning(len(file.ids), tokenizer.eos_id))
        for documents in read_documents(file, start, stop, eos_id=tokenizer.eos_id, bos_id=tokenizer.bos_id):
            first_number = documents.first_number + 1
            yield Records(
                texts=_as_texts(documents.batch, unit, tokenizer, keeps_mask=False),
                numbers=range(first_number, first_number + len(documents.batch)),
                position=unit.input.size * documents.end // len(file.ids),
                from_unit_start=file.ends is None,
                noun="document",
                notes=[(entry, no_eos) for entry in documents.without_eos],
            )


def input_of(output: Output, shard: Shard) -> Input:
    """Describe a shard as an input. Its `detail` is the output's path, which marks it as more than a bare file."""
    path = f"{output.path}/{shard.file}"
    stored = shard.files[shard.file]
    file = Input(path=path, size=stored.size, stamp=stored.xxh3) if "://" in path else local_input(path)
    return replace(file, splittable=shard.offset is not None, detail=str(output.path))


def _unread_shards(output: Output, inputs: Sequence[Input]) -> list[str]:
    """Return the paths of an output's shards that are not among the inputs, such as those for validation."""
    read = {file.path for file in inputs}
    paths = (f"{output.path}/{shard.file}" for shard in output.manifest.shards)
    return [path for path in paths if path not in read]


def _no_eos_warning(file_tokens: int, eos_id: int | None) -> str:
    eos = "EOS" if eos_id is None else f"EOS (id {eos_id})"
    if file_tokens <= SCAN_TOKENS:
        problem = f"The file has no {eos}, so all of it is read as one document"
    else:
        problem = f"The file has no {eos} in {SCAN_TOKENS:,} ids, so these are read as one document"
    return (
        f"{problem}. If another token separates its documents, name that in tokenizer.eos_token, or fix tokenizer.name"
    )


def _token_range(unit: Unit, file_tokens: int) -> tuple[int, int]:
    """Convert a unit's range of bytes to the same fraction of its file's tokens."""
    size = max(unit.input.size, 1)
    return file_tokens * unit.start // size, min(file_tokens * unit.end // size, file_tokens)


def _as_texts(batch: Batch, unit: Unit, tokenizer: Facts, *, keeps_mask: bool) -> list[bytes]:
    """Check that the ids are in the vocabulary, and return each document's ids as bytes, for `Records.texts`."""
    if not 0 <= batch.ids.min() <= batch.ids.max() < tokenizer.size:
        raise TokprepError(
            f"{unit.input.path} has ids from {batch.ids.min():,} to {batch.ids.max():,}, and the tokenizer has only "
            f"{tokenizer.size:,}. Set tokenizer.name to the one that made the file, and check source.dtype."
        )
    ids = batch.ids.astype("<u4")
    if keeps_mask and MASK.name in batch.columns:
        ids[batch.columns[MASK.name] == 0] |= NOT_TRAINED
    content = ids.tobytes()
    return [content[start:stop] for start, stop in pairwise((batch.offsets * ids.itemsize).tolist())]


@lru_cache(4)
def _open_bare_file(file: Input, dtype: str | None, vocabulary_size: int) -> TokenFile:
    opened = open_token_file(Path(file.path), dtype)
    check_id_type(opened, vocabulary_size)
    return opened


class _ShardInSplit(NamedTuple):
    split: SplitReader
    shard: Shard
    start: int  # In tokens from the start of the split.


def _find_shard(file: Input) -> _ShardInSplit:
    """Find the shard that an input names, and check that it is still the one that was listed."""
    # `version` keys the cache. A local output is opened again when its folder changes. An output in a bucket is opened
    # once in each process, and reading fails if an object has changed since then.
    version = os.getpid() if file.is_remote else os.stat(file.detail).st_mtime_ns
    name = file.path.removeprefix(file.detail + "/")
    located = _shards_by_file(file.detail, version).get(name)
    if located is None or (file.is_remote and located.shard.files[name].xxh3 != file.stamp):
        _shards_by_file.cache_clear()
        raise changed(file)
    return located


@lru_cache(4)
def _shards_by_file(location: str, version: int) -> dict[str, _ShardInSplit]:
    """Open an output and look up all its shards. `version` is only there to renew the cache."""
    output = Output.open(location)
    located = {}
    for name in output.manifest.splits:
        shards = [shard for shard in output.manifest.shards if shard.split == name]
        split = SplitReader(output.store, output.manifest, shards)
        for shard, start in zip(shards, split.shard_edges, strict=False):
            located[shard.file] = _ShardInSplit(split, shard, start)
    return located


# Tables that have a record for each document, with a list of ids


def _is_table(name: str) -> bool:
    return format_of(name) in ("parquet", "arrow", "json")


def _read_table(unit: Unit, fields: "_IdFields") -> Iterator[Records]:
    """Read a unit of a table, and raise an error at a damaged record, which shows that the file was not copied whole.

    Damage to the file as a whole has no record number. It is yielded, and the pipeline stops the job there.
    """
    for records in read_unit(unit, ReadOptions(fields)):
        for entry, (status, cause) in records.skips.items():
            if status == Status.DAMAGED and records.numbers:
                after_byte = unit.start if records.from_unit_start else 0
                origin = exact_origin(unit.input.path, records.numbers[entry], after_byte, records.noun)
                raise TokprepError(visible(f"{origin}: {cause}."))
        # The readers' own warnings are about text.
        records.notes = [(index, note) for index, note in records.notes if note == _MASK_IS_DROPPED]
        yield records


class _IdFields(Fields):
    """Takes a record's ids in place of its text, as little-endian uint32. The attention mask tells what is padding.

    With `keeps_mask`, the ids that the record's loss mask leaves out get the bit `NOT_TRAINED`. Without `reads_mask`,
    that mask is not even looked at.
    """

    plain_keys = ()  # No record is a plain string, so the readers call `documents` for each.

    def __init__(self, vocabulary_size: int, *, keeps_mask: bool, reads_mask: bool = True) -> None:
        super().__init__(_ID_COLUMNS[0], join=None, where=None, max_bytes=_LARGEST_RECORD_BYTES)
        self._vocabulary_size = vocabulary_size
        self._keeps_mask = keeps_mask
        self._mask_columns = _MASK_COLUMNS if reads_mask else ()
        self.has_seen_mask = False

    def text_columns(self, names: Collection[str]) -> list[str]:
        """Return the column of ids, and then any masks."""
        for name in _ID_COLUMNS:
            if name in names:
                return [name, *(mask for mask in (_ATTENTION_MASK, *self._mask_columns) if mask in names)]
        return []

    def missing(self, names: Collection[str]) -> str:
        return f"no field named input_ids (found: {few(names)}); if this is text, set source=files"

    def documents(self, record: Any, notes: list[Note]) -> list[bytes] | Status:
        names = record if isinstance(record, dict) else ()
        columns = self.text_columns(names)
        if not columns:
            raise Unreadable(self.missing(names))
        if record[columns[0]] is None:
            return Status.NULL
        all_ids, is_attended = _ids_and_attention(record, columns[0])
        ids = all_ids[is_attended]
        if len(ids) and not 0 <= ids.min() <= ids.max() < self._vocabulary_size:
            raise Unreadable(
                f"it has ids from {ids.min():,} to {ids.max():,}, and the tokenizer has only "
                f"{self._vocabulary_size:,}; set tokenizer.name to the one that made the file"
            )
        values = ids.astype("<u4")
        # A `labels` that is no list is a class of the whole record.
        masks = {name: record[name] for name in self._mask_columns if isinstance(record.get(name), list)}
        if masks:
            self.has_seen_mask = True
            is_trained = _is_trained(all_ids, masks)[is_attended]
            if not self._keeps_mask:
                notes += [] if is_trained.all() else [_MASK_IS_DROPPED]
            elif len(ids) and not is_trained.any():
                return Status.UNTRAINED
            else:
                values[~is_trained] |= NOT_TRAINED
        return [values.tobytes()]

    def used(self, record: Any) -> Iterator[Note]:
        return iter(())


def _is_trained(ids: Array, masks: dict[str, list[Any]]) -> Array:
    """Tell for each id whether a record trains on it. As in TRL, `labels` decides, or else all other masks together."""
    is_trained = np.ones(len(ids), bool)
    for name, mask in masks.items():
        if len(mask) != len(ids) or not set(map(type, mask)) <= {int, bool}:
            raise Unreadable(f"{name} does not have a number for each id; to ignore it, set source.train_on=all")
        values = np.array(mask)
        if name == _LABELS:
            is_labelled = values != _IGNORED_LABEL
            if (values != ids)[is_labelled].any():
                raise Unreadable(
                    f"labels has values other than its ids and {_IGNORED_LABEL}, as if it were shifted; save it "
                    "unshifted, or to ignore it, set source.train_on=all"
                )
            return is_labelled
        is_trained &= values != 0
    return is_trained


def _ids_and_attention(record: dict[str, Any], column: str) -> tuple[Array, Array]:
    """Return a record's ids, and for each whether it is attended to, and so is not padding."""
    problem = f"{column} is no list of whole numbers, or {_ATTENTION_MASK} has another length; save it again"
    attention_mask = record.get(_ATTENTION_MASK)
    try:
        ids = np.array(record[column])
        is_attended = np.ones(ids.shape, bool) if attention_mask is None else np.array(attention_mask, bool)
    except ValueError:  # It has lists of different lengths within it.
        raise Unreadable(problem) from None
    is_integer = ids.size == 0 or ids.dtype.kind in "iu"
    if ids.ndim != 1 or ids.shape != is_attended.shape or not is_integer:
        raise Unreadable(problem)
    return ids, is_attended
