"""Whole documents out of token files, for `source=tokens`. A document belongs to the unit in which it starts."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from pathlib import Path

import msgspec
import numpy as np

from tokprep.arrays import BLOCK_ITEMS
from tokprep.batch import Batch
from tokprep.errors import TokprepError
from tokprep.inputs import NOT_TRAINED, Input, Records, Unit
from tokprep.output import index
from tokprep.output.folder import Folder
from tokprep.output.kept import KeptFields
from tokprep.output.manifest import Shard
from tokprep.sinks.bare import check_id_type, open_token_file
from tokprep.sinks.stored import id_blocks, read_ids
from tokprep.sinks.token_file import TokenFile
from tokprep.storage.found import changed
from tokprep.tables import ENTRY, PADDING, Array, Status
from tokprep.tokenization.resolved import Facts

LONGEST_RUN_TOKENS = 1 << 22
"""In a file with no index, a stretch of this many ids without an EOS ends a document too."""


def in_bare_file(unit: Unit, tokenizer: Facts, dtype: str | None) -> Iterator[Records]:
    file = _open_bare(unit.input, dtype, tokenizer.size)
    start, stop = _token_range(unit, len(file.ids))
    if file.ends is None:
        edges, first = _edges_at_separators(file, tokenizer, start, stop), 0
    else:
        first, last = (int(np.searchsorted(file.ends, token)) + 1 if token else 0 for token in (start, stop))
        edges = np.append(file.ends[first - 1] if first else 0, file.ends[first:last])
    moved = tokenizer.eos_id if file.separator_first else None
    for records in _records(unit, tokenizer, lambda a, b: file.ids[a:b], edges, len(file.ids), first, moved):
        records.from_unit_start = file.ends is None
        yield records


def in_output(unit: Unit, tokenizer: Facts, *, rejoin: bool, keep: Sequence[str], masks: bool) -> Iterator[Records]:
    folder, shards = _open_output(unit.input)
    shard, *later = shards[1:]
    segments = folder.segments(shard).map()
    start, stop = _token_range(unit, shard.length)
    first, last = (index.first_ending_after(segments, token - 1) + 1 if token else 0 for token in (start, stop))
    # Rows and shards cut documents into segments. Those that carry on a document are joined to it.
    while 0 < last < len(segments) and _carries_on(segments, last):
        last += 1
    while first < last and (_carries_on(segments, first) if first else rejoin and _spills(folder, shards[0], shard)):
        first += 1
    if first >= last:
        return
    chosen = segments[first:last]
    edges = np.append(segments["end"][first - 1] if first else 0, chosen["end"]).astype(np.int64)
    opens = np.flatnonzero(np.append(True, ~index.continues(chosen[:-1], np.diff(edges)[:-1], chosen[1:])))
    edges, is_padding = np.append(edges[opens], edges[-1]), chosen["input"][opens] == PADDING
    stored = folder.ids(shard) or np.concatenate(list(id_blocks(folder, shard))).astype(np.uint32)
    spill = [*_spill(folder, shard, later)] if rejoin and last == len(segments) else []
    edges[-1] += sum(length for _, length in spill)

    def marked(ids: Array, owner: Shard, begin: int) -> Array:
        if not masks or (mask := folder.mask(owner)) is None:
            return ids
        return np.where(mask[begin : begin + len(ids)], ids, ids.astype(np.uint32) | NOT_TRAINED)

    def read(begin: int, end: int) -> Array:
        rest = [marked(read_ids(folder, one, 0, length), one, 0) for one, length in spill if end > shard.length]
        return np.concatenate([marked(stored[begin:end], shard, begin), *rest])

    moved = folder.manifest.tokenizer.eos_id if folder.manifest.tokenizer.eos_first else None
    numbers, kept = first + opens + 1, folder.kept_fields(shard) if keep else None
    for records in _records(unit, tokenizer, read, edges, shard.length, 0, moved, is_marked=folder.manifest.has_mask):
        places = np.array(records.numbers) - 1
        for place in np.flatnonzero(is_padding[places]).tolist():
            records.texts[place], records.skips[place] = b"", (Status.BLANK, "")
        records.numbers = numbers[places].tolist()
        records.kept = _kept_lines(kept, records.numbers, keep) if kept else None
        yield records


def _kept_lines(kept: KeptFields, numbers: Sequence[int], names: Sequence[str]) -> list[bytes]:
    """`numbers` count segments from 1."""
    stored = kept[numbers[0] - 1 : numbers[-1]]
    chosen = (stored[number - numbers[0]] for number in numbers)
    return [msgspec.json.encode({name: one[name] for name in names if name in one}) + b"\n" for one in chosen]


def _records(
    unit: Unit,
    tokenizer: Facts,
    read: Callable[[int, int], Array],
    edges: Array,
    file_tokens: int,
    before: int,
    separator_in_front: int | None,
    *,
    is_marked: bool = False,
) -> Iterator[Records]:
    first = 0
    while first < len(edges) - 1:
        stop = min(int(np.searchsorted(edges, edges[first] + BLOCK_ITEMS // 4)), len(edges) - 1)
        stored = read(int(edges[first]), int(edges[stop]))
        ids = stored.astype(np.uint32) & (NOT_TRAINED - 1) if is_marked else stored
        if not 0 <= ids.min() <= ids.max() < tokenizer.size:
            raise TokprepError(
                f"{unit.input.path} has ids from {ids.min():,} to {ids.max():,}, and the tokenizer has only "
                f"{tokenizer.size:,}. Set tokenizer.name to the one that made the file, and check source.dtype."
            )
        table = np.zeros(stop - first, ENTRY)
        table["length"] = np.diff(edges[first : stop + 1])
        batch = Batch(stored.astype("<u4"), table)
        if separator_in_front is not None:
            batch = batch.move_separator(separator_in_front, to_front=False)
        data, cuts = batch.ids.tobytes(), (batch.offsets * 4).tolist()
        texts = [data[begin:end] for begin, end in pairwise(cuts)]
        position = unit.input.size * int(edges[stop]) // file_tokens
        yield Records(texts, range(before + first + 1, before + stop + 1), position=position, noun="document")
        first = stop


def _token_range(unit: Unit, tokens: int) -> tuple[int, int]:
    size = max(unit.input.size, 1)
    return tokens * unit.start // size, min(tokens * unit.end // size, tokens)


@lru_cache(4)
def _open_bare(file: Input, dtype: str | None, vocabulary_size: int) -> TokenFile:
    opened = open_token_file(Path(file.path), dtype)
    check_id_type(opened, vocabulary_size)
    return opened


def _edges_at_separators(file: TokenFile, tokenizer: Facts, start: int, stop: int) -> Array:
    """The starts of the documents from `start` up to `stop`, and the end of the last."""
    separators = [tokenizer.eos_id, tokenizer.bos_id] if file.separator_first else [tokenizer.eos_id]
    found = [np.zeros(int(start == 0), np.int64)]
    for block in range(max(start - 1, 0) // LONGEST_RUN_TOKENS * LONGEST_RUN_TOKENS, len(file.ids), LONGEST_RUN_TOKENS):
        ids = file.ids[block : block + LONGEST_RUN_TOKENS]
        marks = np.flatnonzero(np.isin(ids, [token for token in separators if token is not None]))
        found.append(block + (marks + (not file.separator_first) if len(marks) else np.array([len(ids)])))
        if found[-1][-1] >= stop:
            break
    edges = np.unique(np.concatenate([*found, [len(file.ids)]]))
    return edges[np.searchsorted(edges, start) : np.searchsorted(edges, stop) + 1]


@lru_cache(4)
def _folder(path: str, stamp: int) -> tuple[Folder, dict[str, int]]:
    folder = Folder.open(path)
    return folder, {shard.file: place for place, shard in enumerate(folder.manifest.shards)}


def _open_output(file: Input) -> tuple[Folder, list[Shard]]:
    """The folder; the shard before this input's, or that one again if there is none; that one; and the later ones."""
    # A bucket is opened once by each process, which then reads those versions of its objects or fails.
    folder, places = _folder(file.detail, os.getpid() if file.is_remote else os.stat(file.detail).st_mtime_ns)
    place = places.get(name := file.path.removeprefix(file.detail + "/"))
    if place is None or (file.is_remote and folder.manifest.shards[place].files[name].xxh3 != file.stamp):
        _folder.cache_clear()
        raise changed(file)
    return folder, [folder.manifest.shards[max(place - 1, 0)], *folder.manifest.shards[place:]]


def _carries_on(segments: Array, place: int) -> bool:
    length = segments["end"][place - 1] - (segments["end"][place - 2] if place > 1 else 0)
    return bool(index.continues(segments[place - 1], length, segments[place]))


def _spills(folder: Folder, earlier: Shard, later: Shard) -> bool:
    """Whether a document runs from one shard into the other."""
    if earlier is later or earlier.split != later.split:
        return False
    last_two = folder.segments(earlier)[-2:]
    length = np.diff(last_two["end"].astype(np.int64), prepend=0)[-1:]
    return bool(index.continues(last_two[-1:], length, folder.segments(later)[:1])[0])


def _spill(folder: Folder, shard: Shard, later: list[Shard]) -> Iterator[tuple[Shard, int]]:
    """The shards that hold the rest of this one's last document, and how many of its tokens."""
    for following in later:
        if not _spills(folder, shard, following):
            return
        segments, count = folder.segments(following).map(), 1
        while count < len(segments) and _carries_on(segments, count):
            count += 1
        yield following, int(segments["end"][count - 1])
        if count < len(segments):
            return
        shard = following
