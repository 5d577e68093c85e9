"""`after` names earlier outputs whose documents a job leaves out. This module makes the keys that identify them.

A document's key is the hash of its text as it was read, which an output stores for each segment. Sometimes these hashes
cannot be compared: format 1 has none, and a source of tokens has no text. Then the documents' ids are hashed too.

An earlier output may grow. A job then keeps to the *version* of it that existed when the job began. So before an output
grows, it notes its version in its history, with the keys of the shards that growing will replace.
"""

import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from tokprep.building.stored import Conflict
from tokprep.errors import TokprepError, log
from tokprep.hashing import fingerprint
from tokprep.jobspec.resolve import EARLIER_KEYS, ResolvedJob
from tokprep.jobspec.settings import Spec, earlier_outputs, ingredients
from tokprep.ordering.sorting import Sorter
from tokprep.output.checkpoint import SPLITS
from tokprep.output.manifest import MANIFEST, Earlier, Manifest, Shard, TokenizerReport
from tokprep.output.sidecars import HASHES
from tokprep.reading.origins import source_configs
from tokprep.reading.output import Output
from tokprep.reading.readers import SplitReader
from tokprep.runtime.backlog import Backlog
from tokprep.runtime.pool import Pool
from tokprep.sources import Tokens
from tokprep.storage import durable, fencing
from tokprep.storage.labelled_folders import label_as_output
from tokprep.storage.store import WORK
from tokprep.tables import Array
from tokprep.tokenization.resolved import Facts
from tokprep.transforms.exclusions import KEY, keys_of_ids

_HISTORY = f"{WORK}/history"
_TOKENS_PER_CALL = 16 << 20


class _ShardContent(NamedTuple):
    """Identifies a shard by what it holds."""

    split: str
    ids_xxh3: str

    @classmethod
    def of(cls, shard: Shard) -> "_ShardContent":
        return cls(shard.split, shard.ids_xxh3)

    def history_name(self, kind: str) -> str:
        """Return the file in which the history keeps the shard's `hashes` or its `id_keys`."""
        return f"{_HISTORY}/{self.split}-{self.ids_xxh3}.{kind}"


_Version = list[_ShardContent]
"""The shards of a finished output at one time. `Earlier.fingerprint` is the fingerprint of this list."""


def describe_earlier(spec: Spec, tokenizer: TokenizerReport, original: Manifest | None) -> list[Earlier]:
    """Describe the outputs in `after` for a new plan: the version of each, and its rules for holding documents out.

    A job takes each output's current version. If it reproduces an `original`, it takes the same one as the original.
    """
    wanted_versions = [earlier.fingerprint for earlier in original.after or ()] if original else []
    described = []
    for path in earlier_outputs(spec):
        output = _open(path)
        manifest = output.manifest
        by_ids = _must_compare_ids(spec, tokenizer, output)
        hold_out_rules = [manifest.rule]
        for predecessor in manifest.after or ():
            hold_out_rules += predecessor.rules
            if predecessor.path not in earlier_outputs(spec):
                log.warning(
                    f"{output.path} came after {predecessor.path}, whose documents this job may repeat. "
                    "Add that to after=[...]."
                )
        known_versions = (wanted for wanted in wanted_versions if _find_version(output, wanted))
        version = next(known_versions, fingerprint(_current_version(output)))
        active_rules = [rule for rule in dict.fromkeys(hold_out_rules) if rule.fraction]
        described.append(Earlier(path=str(output.path), fingerprint=version, rules=active_rules, by_ids=by_ids))
    return described


def check_unchanged(job: ResolvedJob) -> None:
    """Raise `Conflict` if an earlier output was replaced. One that is gone matters only when its keys are needed."""
    for earlier in job.plan.after:
        try:
            output = _open(earlier.path)
        except TokprepError:
            continue
        if not _find_version(output, earlier.fingerprint):
            raise _has_changed(job, earlier)


def write_keys(job: ResolvedJob) -> None:
    """Write the sorted keys of the `after` outputs into the working folder, if they are missing.

    Parts that start together each make them, and the first to end wins.
    """
    target = job.store.path(EARLIER_KEYS)
    if not job.plan.after or target.exists():
        return
    outputs = [_open(earlier.path) for earlier in job.plan.after]
    draft = target.with_name(f"{target.name}-{uuid.uuid4().hex}")
    fencing.make_folder(draft)
    try:
        for split in SPLITS:
            _write_sorted_keys(job, outputs, split, draft / split)
        durable.sync_existing([*draft.iterdir(), draft])
        with suppress(OSError):  # Another part was quicker.
            draft.rename(target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def keep_version(job: ResolvedJob, replaced_shards: Sequence[Shard]) -> None:
    """Add a finished output's version to its history, before it grows. The caller holds the folder's lease."""
    store = job.store
    if store.size(MANIFEST) is None:
        return
    output = Output.open(store)
    replaced = set(map(_ShardContent.of, replaced_shards))
    # These errors mean that a shard is lost. Its keys are gone either way, so that is no reason not to grow.
    with suppress(TokprepError, FileNotFoundError):
        for split in {content.split for content in replaced}:
            _keep_keys(output, split, replaced)
    version = _current_version(output)
    store.write(f"{_HISTORY}/{fingerprint(version)}.json", msgspec.json.encode(version))


def _open(path: str) -> Output:
    try:
        return Output.open(path)
    except TokprepError as error:
        raise TokprepError(f"after needs a finished output. {error}") from None


def _must_compare_ids(spec: Spec, tokenizer: TokenizerReport, output: Output) -> bool:
    """Return whether an earlier output's hashes are not enough. Raise an error if its ids cannot be compared either."""
    manifest = output.manifest
    # For each source of either job, whether it has tokens and not text.
    are_tokens = [isinstance(entry.source, Tokens) for entry in ingredients(spec).values()]
    are_tokens += [config["_target_"] == "tokprep.sources.Tokens" for config in source_configs(manifest)]
    has_tokens = any(are_tokens)
    has_text = not all(are_tokens)
    by_ids = not manifest.compat.has_hashes or (has_tokens and has_text)
    depends_on_vocabulary = by_ids or has_tokens  # The hash of a document of tokens is that of its ids.
    if by_ids and not output.has_ids:
        problem = "are not stored"
    elif depends_on_vocabulary and manifest.tokenizer.vocabulary_hash != tokenizer.vocabulary_hash:
        problem = f"are those of {manifest.tokenizer.name}" if output.has_ids else "are not stored"
    else:
        return by_ids
    if has_tokens:
        cause = "one of the two jobs reads tokens"
        remedy = "Build both from text"
    else:
        cause = "it is of format 1"
        remedy = f"Build it again with reproduce={output.path}, and name that copy in after"
    raise TokprepError(f"{output.path} can be compared only by its ids, as {cause}, and they {problem}. {remedy}.")


def _current_version(output: Output) -> _Version:
    return [_ShardContent.of(shard) for shard in output.manifest.shards]


def _find_version(output: Output, wanted: str) -> _Version | None:
    """Return the present or past version of an output that has this fingerprint, or None if it has had none."""
    for version in (_current_version(output), *_versions_before_generations(output.manifest)):
        if fingerprint(version) == wanted:
            return version
    try:
        return msgspec.json.decode(output.store.read(f"{_HISTORY}/{wanted}.json"), type=_Version)
    except (FileNotFoundError, msgspec.DecodeError):
        return None


def _versions_before_generations(manifest: Manifest) -> Iterator[_Version]:
    """Yield the version before each set of added files. Adding files replaces no shard, so these need no history."""
    for generation in manifest.generations or ():
        older = (shard for shard in manifest.shards if _number_in_name(shard) < generation.shards[shard.split])
        yield [_ShardContent.of(shard) for shard in older]


def _number_in_name(shard: Shard) -> int:
    """Return 7 for the shard train_000007."""
    return int(shard.stem.split("_")[-1])


def _has_changed(job: ResolvedJob, earlier: Earlier) -> Conflict:
    return Conflict(f"{earlier.path} has changed since {job.store} was begun after it", "Restore it")


def _write_sorted_keys(job: ResolvedJob, outputs: Sequence[Output], split: str, path: Path) -> None:
    sorter = Sorter(label_as_output(path.with_name("sort")), job.store.sizes.earlier_keys_in_memory)
    for earlier, output in zip(job.plan.after, outputs, strict=True):
        for keys in _keys_of_version(job, earlier, output, split):
            sorter.add(keys.view([("key", KEY)]))
    with path.open("wb") as file:
        file.writelines(np.unique(table["key"]).data for table in sorter.in_order())


def _keys_of_version(job: ResolvedJob, earlier: Earlier, output: Output, split: str) -> Iterator[Array]:
    """Yield the keys that one split of an earlier output had when the job began.

    Those of shards that were replaced since then come from the output's history, and the rest from its present shards.
    """
    version = _find_version(output, earlier.fingerprint)
    if version is None:
        raise _has_changed(job, earlier)
    wanted = {content for content in version if content.split == split}
    replaced = wanted.difference(_current_version(output))
    kinds = ["hashes", "id_keys"] if earlier.by_ids else ["hashes"]
    for name in (content.history_name(kind) for content in replaced for kind in kinds):
        if output.store.size(name) is None:
            raise _has_changed(job, earlier)
        yield np.frombuffer(output.store.read(name), KEY)
    if wanted == replaced:
        return

    reader = output.split(split)
    numbers = {number for number, shard in enumerate(reader.shards) if _ShardContent.of(shard.entry) in wanted}
    for number in numbers:
        yield from _stored_hashes(reader, number)
    if earlier.by_ids:
        yield from _id_keys_in_workers(reader, output.tokenizer().facts, numbers, job.spec.resources.worker_count)


def _keep_keys(output: Output, split: str, replaced: set[_ShardContent]) -> None:
    """Copy the keys of a split's `replaced` shards into the history."""
    reader = output.split(split)
    for number, shard in enumerate(reader.shards):
        content = _ShardContent.of(shard.entry)
        if content not in replaced:
            continue
        with output.store.writing(content.history_name("hashes")) as file:
            file.writelines(hashes.data for hashes in _stored_hashes(reader, number))
        if output.has_ids:
            start, stop = reader.shard_edges[number : number + 2]
            keys = _id_keys(reader, output.tokenizer().facts, start, stop)
            output.store.write(content.history_name("id_keys"), keys.tobytes())


def _stored_hashes(reader: SplitReader, shard_number: int) -> Iterator[Array]:
    if (hashes := reader.shards[shard_number].sidecars.get(HASHES)) is not None:
        yield from hashes.blocks()


def _id_keys_in_workers(reader: SplitReader, facts: Facts, shard_numbers: set[int], workers: int) -> Iterator[Array]:
    """Yield the hashes of the ids of the documents that begin in some shards of a split."""
    hash_range = partial(_id_keys, reader, facts)
    with Pool(workers, hash_range) as pool:
        backlog = Backlog[None](pool)
        for start, stop in reader.work_ranges(_TOKENS_PER_CALL):
            shard_number = np.searchsorted(reader.shard_edges, start, "right") - 1
            if shard_number in shard_numbers:
                backlog.add(None, [pool.call(hash_range, start, stop)])
                yield from (keys for _, (keys,) in backlog.finished())
        yield from (keys for _, (keys,) in backlog.finished(wait=True))


def _id_keys(reader: SplitReader, facts: Facts, start: int, stop: int) -> Array:
    """Hash the ids of the documents that begin in a range of tokens."""
    keys: list[int] = []
    for documents in reader.documents(start, stop):
        for ids, may_be_cut in documents:
            keys += keys_of_ids(ids, facts, may_be_cut=may_be_cut)
    return np.array(keys, KEY)
