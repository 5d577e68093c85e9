"""`after`: the outputs whose documents a job leaves out, and the keys by which it knows those.

A key is the hash that an output has stored for a segment: that of the document as it was read. Where that cannot be
compared, as format 1 has none and a source of tokens has no text, the documents' ids are hashed too.
"""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import numpy as np

from tokprep.errors import TokprepError, log
from tokprep.hashing import fingerprint
from tokprep.inputs import Unit
from tokprep.ordering.sorting import Sorter
from tokprep.output.checkpoint import SPLITS
from tokprep.output.folder import Folder
from tokprep.output.manifest import Earlier, Manifest, Shard, TokenizerReport
from tokprep.output.origins import source_configs
from tokprep.runtime.backlog import Backlog
from tokprep.runtime.pool import Pool
from tokprep.sinks.stored import has_ids
from tokprep.sources import Tokens, token_documents
from tokprep.sources.tokens import input_of
from tokprep.spec.identity import Conflict
from tokprep.spec.resolved import ResolvedJob
from tokprep.spec.spec import Spec, earlier_outputs, ingredients
from tokprep.storage import durable
from tokprep.storage.places import output_place
from tokprep.tables import Array
from tokprep.transforms.exclusions import KEY, keys_of_ids

_SORT_IN_MEMORY = 4_000_000
_UNIT_BYTES = 64 << 20


def describe_earlier(spec: Spec, tokenizer: TokenizerReport) -> list[Earlier]:
    return [_describe(spec, tokenizer, _open(path)) for path in earlier_outputs(spec)]


def check_unchanged(job: ResolvedJob) -> None:
    """One that is gone matters only if its keys are needed."""
    for earlier in job.plan.after:
        try:
            folder = _open(earlier.path)
        except TokprepError:
            continue
        _check_same(job, earlier, folder)


def write_keys(job: ResolvedJob) -> None:
    """Unless they are there. Parts that start together each make them, and the first to end wins."""
    target = job.earlier_keys
    if not job.plan.after or target.exists():
        return
    folders = [(earlier, _open(earlier.path)) for earlier in job.plan.after]
    for earlier, folder in folders:
        _check_same(job, earlier, folder)
    draft = target.with_name(f"{target.name}-{uuid.uuid4().hex}")
    draft.mkdir(parents=True)
    for split in SPLITS:
        sorter = Sorter(output_place(draft / "sort"), _SORT_IN_MEMORY)
        for earlier, folder in (pair for pair in folders if split in pair[1].manifest.splits):
            for keys in _keys(earlier, folder, split, job.spec.resources.worker_count):
                sorter.add(keys.view([("key", KEY)]))
        with (draft / split).open("wb") as file:
            file.writelines(np.unique(table["key"]).data for table in sorter.in_order())
    durable.sync_existing([*draft.iterdir(), draft])
    with suppress(OSError):
        draft.rename(target)
    shutil.rmtree(draft, ignore_errors=True)


def _open(path: str) -> Folder:
    try:
        return Folder.open(path)
    except TokprepError as error:
        raise TokprepError(f"after needs a finished output. {error}") from None


def _describe(spec: Spec, tokenizer: TokenizerReport, folder: Folder) -> Earlier:
    manifest = folder.manifest
    are_tokens = {isinstance(one.source, Tokens) for one in ingredients(spec).values()}
    are_tokens |= {one["_target_"] == "tokprep.sources.Tokens" for one in source_configs(manifest)}
    has_hashes = all(shard.hashes for shard in manifest.shards)
    by_ids = not has_hashes or len(are_tokens) > 1
    has_our_vocabulary = manifest.tokenizer.vocabulary_hash == tokenizer.vocabulary_hash
    if (by_ids and not has_ids(folder)) or ((by_ids or True in are_tokens) and not has_our_vocabulary):
        cause = "one of the two jobs reads tokens" if True in are_tokens else "it is of format 1"
        remedy = (
            "Build both from text"
            if True in are_tokens
            else f"Build it again with reproduce={folder.path}, and name that copy in after"
        )
        fault = f"are those of {manifest.tokenizer.name}" if has_ids(folder) else "are not stored"
        raise TokprepError(f"{folder.path} can be compared only by its ids, as {cause}, and they {fault}. {remedy}.")
    before = manifest.after or []
    for path in {one.path for one in before}.difference(earlier_outputs(spec)):
        log.warning(f"{folder.path} came after {path}, whose documents this job may repeat. Add that to after=[...].")
    rules = [rule for rule in (manifest.rule, *(rule for one in before for rule in one.rules)) if rule.fraction]
    return Earlier(str(folder.path), _fingerprint(manifest), list(dict.fromkeys(rules)), by_ids)


def _fingerprint(manifest: Manifest) -> str:
    return fingerprint([(shard.split, shard.ids_xxh3) for shard in manifest.shards])


def _check_same(job: ResolvedJob, earlier: Earlier, folder: Folder) -> None:
    if _fingerprint(folder.manifest) != earlier.fingerprint:
        raise Conflict(f"{earlier.path} has changed since {job.folder} was begun after it", "Restore it")


def _keys(earlier: Earlier, folder: Folder, split: str, workers: int) -> Iterator[Array]:
    shards = folder.shards(split)
    for hashes in filter(None, map(folder.hashes, shards)):
        yield from hashes.blocks()
    if not earlier.by_ids:
        return
    with Pool(workers, hash_ids := partial(_hash_ids, folder)) as pool:
        backlog = Backlog[None](pool)
        for shard in shards:
            file = input_of(folder, shard)
            stride = _UNIT_BYTES if file.splittable else file.size
            for start in range(0, file.size, stride):
                backlog.add(None, [pool.call(hash_ids, shard, Unit(file, start, start + stride))])
                yield from (keys for _, (keys,) in backlog.finished())
        yield from (keys for _, (keys,) in backlog.finished(wait=True))


def _hash_ids(folder: Folder, shard: Shard, unit: Unit) -> Array:
    """This runs in a worker. Without an EOS to tell, a document may be cut if a row or the split ends with it."""
    manifest, facts = folder.manifest, folder.tokenizer().facts
    told = manifest.tokenizer
    ends_in_eos = told.add_eos and not told.eos_first and not told.chat_template
    found = token_documents.in_output(unit, facts, rejoin=not manifest.mirrors_inputs, keep=(), masks=False)
    documents = [np.frombuffer(text, "<u4") for records in found for text in records.texts if text]
    is_last = unit.end >= unit.input.size and shard == [one for one in manifest.shards if one.split == shard.split][-1]
    keys: list[int] = []
    for number, ids in enumerate(documents, 1):
        at_an_edge = (is_last and number == len(documents)) or not len(ids) % (manifest.row_tokens or len(ids) + 1)
        keys += keys_of_ids(ids, facts, may_be_cut=ids[-1] != facts.eos_id if ends_in_eos else at_an_edge)
    return np.array(keys, KEY)
