"""Encoding a sample of an output's documents again, with the reference engine, where their source is still there."""

import os
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from tokprep.chat.rendering import Renderer
from tokprep.chat.settings import ChatSettings
from tokprep.errors import TokprepError
from tokprep.inputs import Records
from tokprep.output import index
from tokprep.output.folder import Folder
from tokprep.output.manifest import Manifest, Shard, SourceReport
from tokprep.runtime.pool import Pool
from tokprep.sinks.stored import has_ids, read_ids
from tokprep.sources import Unit
from tokprep.spec.targets import build_stage
from tokprep.storage.local import local_input
from tokprep.tables import PADDING
from tokprep.tokenization.encoder import Encoder
from tokprep.transforms.base import Context
from tokprep.transforms.chain import Link, Transforms
from tokprep.transforms.documents import Codec

_SHARDS, _SEGMENTS_IN_A_SHARD, _MOST_FILES = 8, 24, 16
_MOST_READ_BYTES = 256 << 20  # to reach a record
_LONGEST_TEXT_BYTES = 256 << 10
_READERS = ("tokprep.sources.Files", "tokprep.sources.Sample")  # a manifest may choose no other code to run
_FIM = "tokprep.transforms.Fim"


class Wanted(NamedTuple):
    file: str
    record: int
    position: int
    ids: list[int]
    seed: int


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
    if not groups and any(_changes(manifest, source.inputs[0]) is None for source in manifest.sources):
        return "not tried, as a transform of your own has changed the texts", []
    if not groups:
        return "not tried, as that needs a built-in source's local text files, in their old size", []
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


def _source_of(manifest: Manifest, number: int) -> SourceReport:
    return next(source for source in manifest.sources if source.inputs[0] <= number < source.inputs[1])


def _changes(manifest: Manifest, number: int) -> dict[str, Any] | None:
    """The transforms that changed documents of an input's source. None if one is a user's, whose code is not run."""
    found = {name: manifest.config["transform"][name] for name in _source_of(manifest, number).changed}
    return found if all(one["_target_"] == _FIM and _is_plain(one) for one in found.values()) else None


def _is_plain(settings: dict[str, Any]) -> bool:
    return not any(isinstance(value, dict) for value in settings.values())


def _source_settings(manifest: Manifest, number: int) -> dict[str, Any] | None:
    """The settings to read an input with, if it can be read again."""
    file, settings = manifest.inputs[number], manifest.config["source"]
    if "sources" in settings:
        settings = settings["sources"][_source_of(manifest, number).name]["source"]
    there = os.path.isfile(file.path) and os.path.getsize(file.path) == file.size
    return settings if settings["_target_"] in _READERS and _is_plain(settings) and there else None


def _choose(folder: Folder, shard: Shard) -> Iterator[tuple[tuple[int, int], Wanted]]:
    segments, config = folder.segments(shard).map(), folder.manifest.config
    seed = folder.manifest.rule.seed if shard.split == "val" and config.get("val_per_source") else config["seed"]
    # An encoded format is read from its start, so there the sample keeps near that.
    reach = len(segments) if shard.offset is not None else min(len(segments), _SEGMENTS_IN_A_SHARD)
    for place in np.unique(np.linspace(0, reach - 1, _SEGMENTS_IN_A_SHARD).astype(int)):
        entry, start = segments[place], int(segments["end"][place - 1]) if place else 0
        number, manifest = int(entry["input"]), folder.manifest
        if number != PADDING and _source_settings(manifest, number) and _changes(manifest, number) is not None:
            ids = read_ids(folder, shard, start, min(int(entry["end"]), start + _LONGEST_TEXT_BYTES)).tolist()
            key = number, int(entry["after_byte"])
            yield key, Wanted(shard.file, int(entry["record"]), int(entry["position"]), ids, seed)


def _compare(
    manifest: Manifest, encoder: Encoder, number: int, after_byte: int, wanted: list[Wanted]
) -> list[tuple[str, str, bool]]:
    path, verdicts = manifest.inputs[number].path, []
    texts = texts_of(manifest, number, after_byte, {item.record for item in wanted})
    if manifest.tokenizer.chat_template:
        renderer = Renderer(ChatSettings.of(encoder.resolved), manifest.tokenizer.chat_date or None)
        found = renderer.render_all(map(Records, texts.values()), trains_all=True)
        texts = {record: records.texts for record, records in zip(texts, found, strict=True)}
    links = [
        Link(1, name, build_stage(one).prepared(Context(name, encoder.resolved)), frozenset([0]))
        for name, one in (_changes(manifest, number) or {}).items()
    ]
    codec = Codec(encoder, lambda entry: path)
    for item in wanted:
        candidates = texts.get(item.record)  # several, where each text of a record is a document
        if candidates is not None and sum(map(len, candidates)) <= _LONGEST_TEXT_BYTES:
            batch = Transforms(links, item.seed).on_texts([text for text in candidates if text], codec, 0)
            if manifest.tokenizer.eos_first:
                batch = batch.move_separator(manifest.tokenizer.eos_id or 0, to_front=True)
            same = any(ids[item.position : item.position + len(item.ids)] == item.ids for ids in batch.tolist())
            verdicts.append((item.file, index.origin(path, item.record, after_byte), same))
    return verdicts


def texts_of(manifest: Manifest, number: int, after_byte: int, records: set[int]) -> dict[int, list[bytes]]:
    """Those records of an input that can be read again."""
    if not (settings := _source_settings(manifest, number)):
        return {}
    file, source = local_input(manifest.inputs[number].path), build_stage(settings)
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
