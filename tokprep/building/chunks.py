"""What a worker does with a task: read its units, encode them a chunk at a time, and spool the chunks."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path

import numpy as np
import xxhash

from tokprep import __version__
from tokprep.batch import ENTRY, Array, Batch, Fate, count_up
from tokprep.building.setup import Setup
from tokprep.errors import TokprepError
from tokprep.hashing import fingerprint, scramble
from tokprep.ordering.units import Share, UnitId
from tokprep.output.index import exact_origin
from tokprep.runtime.spool import Chunk, Note, Spooled
from tokprep.settings import describe
from tokprep.sources import Records, Tokens, Unit
from tokprep.tokenization.encoder import EnginesDisagree

CHUNK_BYTES = 4 << 20
CHUNK_ENTRIES = 50_000
AUDIT_ONE_IN = 2000
_VALIDATION = 0x76616C  # keeps the split apart from every other use of the seed

Start = tuple[int, int]
"""A place in a task: which of its units, and the ordinal in it."""


@dataclass(frozen=True)
class Task:
    """One piece of a large input, or a run of small inputs."""

    source: int
    share: Share
    units: list[UnitId]
    first_ordinal: int = 0
    epoch: int = 0


@dataclass
class Texts:
    """A chunk before the tokenizer."""

    texts: list[bytes]
    table: Array
    note: Note


def spool_task(setup: Setup, task: Task, spool: Path) -> Iterator[Spooled]:
    for chunk in _cached(setup, task):
        yield Spooled.put(spool, _adapt(setup, task, chunk))


def read_task(setup: Setup, task: Task, start: Start) -> Iterator[Texts]:
    """The last of these, which may be empty, has no `resume_at`."""
    gathered, done_bytes = _Gathered(), 0
    limit = CHUNK_BYTES // 8 if setup.encoder.why_slow and not is_tokenized(setup, task.source) else CHUNK_BYTES
    for place, unit_id in enumerate(task.units):
        unit = task.share.unit(setup.plan.inputs, unit_id)
        size, ordinal = min(unit.end, unit.input.size) - unit.start, 0
        for records in read_unit(setup, task.source, unit) if place >= start[0] else ():
            skip = max(start[1] - ordinal, 0) if place == start[0] else 0
            gathered.add(records, unit_id, unit.start, ordinal, skip)
            ordinal += len(records.texts)
            # Damage is handed on at once: it may end the job, and what follows it may take long to read.
            if gathered.size >= limit or len(gathered.texts) >= CHUNK_ENTRIES or gathered.causes:
                reached = done_bytes + min(max(records.position - unit.start, 0), size)
                yield gathered.finish(reached, (place, ordinal))
                gathered = _Gathered()
        done_bytes += size
    yield gathered.finish(done_bytes, None)


def read_unit(setup: Setup, source: int, unit: Unit) -> Iterator[Records]:
    stage = setup.sources[source].source
    if isinstance(stage, Tokens):
        return stage.read_ids(unit, setup.encoder.resolved.facts, file_by_file=setup.job.per_file)
    return stage.read(unit)


def is_tokenized(setup: Setup, source: int) -> bool:
    return isinstance(setup.sources[source].source, Tokens)


def shuffle_keys(table: Array, seed: int, epoch: int) -> Array:
    return scramble(seed, epoch, table["input"].astype(np.uint64) << np.uint64(32) | table["piece"], table["ordinal"])


def is_held_out(hashes: Array, seed: int, fraction: float) -> Array:
    return scramble(seed, _VALIDATION, hashes) < np.uint64(int(fraction * 2**64))


def encode(setup: Setup, source: int, found: Texts) -> Chunk:
    table, encoder = found.table, setup.encoder
    kept = np.flatnonzero(table["fate"] == Fate.KEPT)
    texts = found.texts if len(kept) == len(table) else list(compress(found.texts, table["fate"] == Fate.KEPT))
    if is_tokenized(setup, source):
        table["length"], table["text_bytes"] = table["text_bytes"] // 4, 0
        return Chunk(Batch(np.frombuffer(b"".join(texts), "<u4").astype(encoder.id_type), table), found.note)
    # The sample goes by the text, so it is the same in every run. A source's first document is always in it.
    opens_source = (table["input"] == setup.plan.sources[source].first) & (table["piece"] + table["ordinal"] == 0)
    audit = np.flatnonzero(((table["hash"] % AUDIT_ONE_IN == 0) | opens_source)[kept])
    try:
        encoded = encoder.encode(texts, audit.tolist())
    except EnginesDisagree as disagreement:
        entry = table[kept[disagreement.document]]
        raise TokprepError(
            f"gigatoken and the reference engine disagree on {locate(setup, entry)}. "
            "Build again with tokenizer.engine=reference, and please report that document."
        ) from None
    for column in ("length", "special_text"):
        table[column][kept] = encoded.table[column]
    table["fate"][kept[encoded.table["length"] == 0]] = Fate.EMPTY
    return Chunk(Batch(encoded.ids, table), found.note)


def locate(setup: Setup, entry: Array, noun: str = "record") -> str:
    return exact_origin(setup.plan.inputs[entry["input"]].path, int(entry["record"]), int(entry["after_byte"]), noun)


def _cached(setup: Setup, task: Task) -> Iterator[Chunk]:
    """Each cached chunk names the next, so the start of a file is of use even if a budget stopped the rest."""
    start: Start | None = (0, task.first_ordinal)
    cache, key = setup.cache, _cache_key(setup, task) if setup.cache else None
    while cache and key and start and (chunk := cache.get(fingerprint([key, start]))):
        start = chunk.note.resume_at
        yield chunk
    for found in read_task(setup, task, start) if start else ():
        chunk = encode(setup, task.source, found)
        if cache and key:
            cache.put(fingerprint([key, start]), chunk)
        start = chunk.note.resume_at
        yield chunk


def _cache_key(setup: Setup, task: Task) -> str | None:
    inputs = [setup.plan.inputs[number] for number, _ in task.units]
    has_version = setup.plan.sources[task.source].commit or all(file.stamp for file in inputs)
    if is_tokenized(setup, task.source) or not has_version:
        return None
    source, encoder = describe(setup.sources[task.source].source) | {"on_error": None}, setup.encoder
    facts = encoder.resolved.facts
    tokenizer = [facts.hash, facts.eos_id, facts.bos_id, facts.split_special_tokens, facts.extra_tokens, facts.versions]
    files = [(file.path, file.size, file.stamp, file.detail) for file in inputs]
    framing = [encoder.add_bos, encoder.add_eos, encoder.engine_name]
    return fingerprint([__version__, ENTRY.descr, source, tokenizer, framing, files, task.units, task.share.stride])


def _adapt(setup: Setup, task: Task, chunk: Chunk) -> Chunk:
    """Add what depends on the job's later stages, and so stays out of the cache."""
    job, batch = setup.job, chunk.batch
    if job.shuffle != "none":
        batch.table["key"] = shuffle_keys(batch.table, job.seed, task.epoch)
    if task.share.key_range:  # by the first epoch's keys, so that a document stays in one part
        batch = batch.where(task.share.keeps(shuffle_keys(batch.table, job.seed, 0)))
    if job.val_fraction:
        batch.table["held_out"] = is_held_out(batch.table["hash"], job.seed, job.val_fraction)
        if task.epoch:  # only training documents are repeated
            batch.table["fate"][batch.table["held_out"]] = Fate.BLANK
            batch = Batch(batch.where(~batch.table["held_out"]).ids, batch.table)
            batch.table["length"][batch.table["held_out"]] = 0
    if setup.plan.tokenizer.eos_first and setup.plan.tokenizer.eos_id is not None:
        batch = batch.move_separator(setup.plan.tokenizer.eos_id, to_front=True)
    return Chunk(batch, chunk.note)


@dataclass
class _Gathered:
    """Records in plain lists, so that a small file costs no array operations of its own."""

    texts: list[bytes] = field(default_factory=list)
    numbers: list[int] = field(default_factory=list)
    fates: dict[int, Fate] = field(default_factory=dict)
    causes: dict[int, tuple[str, str]] = field(default_factory=dict)
    runs: list[tuple[int, int, int, int, int]] = field(default_factory=list)
    carries_on: list[int] = field(default_factory=list)
    size: int = 0

    def add(self, records: Records, unit_id: UnitId, unit_start: int, ordinal: int, skip: int) -> None:
        if (count := len(records.texts) - skip) <= 0:
            return
        numbers = records.numbers or range(ordinal + 1, ordinal + 1 + len(records.texts))
        shift = len(self.texts) - skip
        for place, (fate, cause) in records.skips.items():
            if place >= skip:
                self.fates[shift + place] = fate
                if fate == Fate.DAMAGED:
                    self.causes[shift + place] = records.noun, cause
        if skip and numbers[skip] == numbers[skip - 1]:
            self.carries_on.append(len(self.texts))
        self.runs.append((*unit_id, unit_start * records.from_unit_start, ordinal + skip, count))
        self.texts += records.texts[skip:]
        self.numbers += numbers[skip:]
        self.size += sum(map(len, records.texts[skip:]))

    def finish(self, consumed: int, resume_at: Start | None) -> Texts:
        total = len(self.texts)
        table = np.zeros(total, ENTRY)
        *columns, counts = np.array(self.runs, np.int64).reshape(-1, 5).T
        for name, column in zip(("input", "piece", "after_byte", "ordinal"), columns, strict=True):
            table[name] = np.repeat(column, counts)
        within = count_up(counts)
        table["ordinal"] += within.astype(np.uint64)
        table["record"] = numbers = np.array(self.numbers, np.int64)
        table["opens_record"] = (within == 0) | (np.diff(numbers, prepend=0) != 0)
        table["opens_record"][self.carries_on] = False
        table["hash"] = np.fromiter(map(xxhash.xxh3_64_intdigest, self.texts), np.uint64, total)
        table["text_bytes"] = np.fromiter(map(len, self.texts), np.int64, total)
        table["fate"] = np.where(table["text_bytes"], Fate.KEPT, Fate.EMPTY)
        table["fate"][list(self.fates)] = list(self.fates.values())
        return Texts(self.texts, table, Note(causes=self.causes, consumed=consumed, resume_at=resume_at))
