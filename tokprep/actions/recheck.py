"""Encoding a sample of an output's documents again, with the reference engine, where their source is still there."""

import os
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from tokprep.batch import Batch
from tokprep.errors import TokprepError
from tokprep.output import index
from tokprep.output.folder import Folder
from tokprep.output.manifest import Manifest, Shard
from tokprep.runtime.pool import Pool
from tokprep.sinks.stored import has_ids, read_ids
from tokprep.sources import Unit
from tokprep.spec.targets import build_stage
from tokprep.storage.local import local_input
from tokprep.tables import PADDING
from tokprep.tokenization.encoder import Encoder

_SHARDS, _SEGMENTS_IN_A_SHARD, _MOST_FILES = 8, 24, 16
_MOST_READ_BYTES = 256 << 20  # to reach a record
_LONGEST_TEXT_BYTES = 256 << 10
_READERS = ("tokprep.sources.Files", "tokprep.sources.Sample")  # a manifest may choose no other code to run


class Wanted(NamedTuple):
    file: str
    record: int
    position: int
    ids: list[int]


def recheck(folder: Folder, workers: int, trust_remote_code: bool) -> tuple[str, list[tuple[str, str]]]:
    """Says what was done, and which shards differ."""
    manifest = folder.manifest
    if not has_ids(folder) or (
        folder.tokenizer().facts.runs_transformers and not trust_remote_code and _has_code(folder)
    ):
        return "not tried, as it needs stored ids and a tokenizer that may be run", []
    groups: dict[tuple[int, int], list[Wanted]] = {}
    for shard in _spread(manifest.shards, _SHARDS):
        with folder.on_disk(shard) as local:
            for key, wanted in _choose(local, shard):
                groups.setdefault(key, []).append(wanted)
    if not groups:
        return "not tried, as no local text file of the source is there in its old size", []
    tokenizer = manifest.tokenizer
    encoder = Encoder(folder.tokenizer(), tokenizer.add_bos, tokenizer.add_eos, "reference", trust_remote_code)
    with Pool(workers, compare := partial(_compare, manifest, encoder)) as pool:
        calls = [pool.call(compare, *key, groups[key]) for key in _spread(list(groups), _MOST_FILES)]
        verdicts = [verdict for call in calls for verdict in pool.next(call)]
    problems = {
        file: f"differs from {origin}, encoded again; has that changed?" for file, origin, same in verdicts if not same
    }
    return f"{len(verdicts)} segments encoded again with the reference engine", list(problems.items())


def _has_code(folder: Folder) -> bool:
    return any(name.endswith(".py") for name in folder.manifest.other_files)


def _spread(items: list[Any], most: int) -> list[Any]:
    return [items[place] for place in np.unique(np.linspace(0, len(items) - 1, most).astype(int))]


def _source_settings(manifest: Manifest, number: int) -> dict[str, Any] | None:
    """The settings to read an input with, if it can be read again."""
    file, settings = manifest.inputs[number], manifest.config["source"]
    if "sources" in settings:
        name = next(source.name for source in manifest.sources if source.inputs[0] <= number < source.inputs[1])
        settings = settings["sources"][name]["source"]
    is_plain = not any(isinstance(value, dict) for value in settings.values())
    there = os.path.isfile(file.path) and os.path.getsize(file.path) == file.size
    return settings if settings["_target_"] in _READERS and is_plain and there else None


def _choose(folder: Folder, shard: Shard) -> Iterator[tuple[tuple[int, int], Wanted]]:
    segments = folder.segments(shard).map()
    # An encoded format is read from its start, so there the sample keeps near that.
    reach = len(segments) if shard.offset is not None else min(len(segments), _SEGMENTS_IN_A_SHARD)
    for place in np.unique(np.linspace(0, reach - 1, _SEGMENTS_IN_A_SHARD).astype(int)):
        entry, start = segments[place], int(segments["end"][place - 1]) if place else 0
        if entry["input"] != PADDING and _source_settings(folder.manifest, int(entry["input"])):
            ids = read_ids(folder, shard, start, min(int(entry["end"]), start + _LONGEST_TEXT_BYTES)).tolist()
            key = int(entry["input"]), int(entry["after_byte"])
            yield key, Wanted(shard.file, int(entry["record"]), int(entry["position"]), ids)


def _compare(
    manifest: Manifest, encoder: Encoder, number: int, after_byte: int, wanted: list[Wanted]
) -> list[tuple[str, str, bool]]:
    path, verdicts = manifest.inputs[number].path, []
    texts = _texts(manifest, number, after_byte, {item.record for item in wanted})
    for item in wanted:
        candidates = texts.get(item.record)  # several, where each text of a record is a document
        if candidates is not None and sum(map(len, candidates)) <= _LONGEST_TEXT_BYTES:
            batch: Batch = encoder.encode([text for text in candidates if text])
            if manifest.tokenizer.eos_first:
                batch = batch.move_separator(manifest.tokenizer.eos_id or 0, to_front=True)
            same = any(ids[item.position : item.position + len(item.ids)] == item.ids for ids in batch.tolist())
            verdicts.append((item.file, index.origin(path, item.record, after_byte), same))
    return verdicts


def _texts(manifest: Manifest, number: int, after_byte: int, records: set[int]) -> dict[int, list[bytes]]:
    file = local_input(manifest.inputs[number].path)
    source = build_stage(_source_settings(manifest, number))
    found: dict[int, list[bytes]] = {}
    size = 0
    try:
        for block in source.read(Unit(replace(file, name=os.path.basename(file.path)), after_byte, file.size)):
            for record, text in zip(block.numbers, block.texts, strict=True):
                if record in records:
                    found.setdefault(record, []).append(text)
            size += sum(map(len, block.texts))
            if block.numbers[-1] >= max(records) or size > _MOST_READ_BYTES:
                break
    except (TokprepError, OSError):
        return {}
    return found
