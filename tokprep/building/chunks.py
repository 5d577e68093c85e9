"""What a worker does with a task: encode it a chunk at a time, or find that in the cache, and spool the chunks."""

from collections.abc import Iterator
from itertools import compress

import numpy as np

from tokprep import __version__
from tokprep.batch import ENTRY, Array, Batch, Fate
from tokprep.building.gathering import Start, Task, Texts, read_task
from tokprep.building.setup import Setup
from tokprep.building.workshop import Workshop
from tokprep.errors import TokprepError
from tokprep.hashing import fingerprint, scramble
from tokprep.output.index import exact_origin
from tokprep.runtime.chunk import Chunk
from tokprep.runtime.spool import Spooled
from tokprep.settings import describe
from tokprep.tokenization.encoder import EnginesDisagree

AUDIT_ONE_IN = 2000
_VALIDATION = 0x76616C  # keeps the split apart from every other use of the seed


def spool_task(shop: Workshop, task: Task) -> Iterator[Spooled]:
    for chunk in _cached(shop.setup, task):
        yield shop.spool.put(_adapt(shop.setup, task, chunk))


def shuffle_keys(table: Array, seed: int, epoch: int) -> Array:
    return scramble(seed, epoch, table["input"].astype(np.uint64) << np.uint64(32) | table["piece"], table["ordinal"])


def is_held_out(hashes: Array, seed: int, fraction: float) -> Array:
    return scramble(seed, _VALIDATION, hashes) < np.uint64(int(fraction * 2**64))


def encode(setup: Setup, source: int, found: Texts) -> Chunk:
    table, encoder = found.table, setup.encoder
    kept = np.flatnonzero(table["fate"] == Fate.KEPT)
    texts = found.texts if len(kept) == len(table) else list(compress(found.texts, table["fate"] == Fate.KEPT))
    if setup.is_tokenized(source):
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
    if setup.is_tokenized(task.source) or not has_version:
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
