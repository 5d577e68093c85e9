"""Removing what tokprep has written into an output, and nothing else. It has to work on an output in any state."""

import re
import shutil

from tokprep.building.stored import read_if_intact
from tokprep.errors import TokprepError, few, log
from tokprep.jobspec.resolve import EARLIER_KEYS
from tokprep.output.journal import recorded_shards
from tokprep.output.manifest import CONFIG, MANIFEST, REMOVED, SKIPPED, TOKENIZER, Manifest
from tokprep.output.sidecars import SIDECARS
from tokprep.sinks.base import built_in
from tokprep.storage.fencing import STALLED
from tokprep.storage.store import BLOCK_FOLDERS, PLAN, WORK, OutputStore
from tokprep.tokenization.resolved import Resolved

TASK_LISTS = f"{WORK}/tasks"

_OUR_NAMES = (MANIFEST, CONFIG, SKIPPED, REMOVED, TOKENIZER)
_SHARD_NAME = re.compile(r"(train|val)((_\d+)+\..*|\.bin)")
_INDEX_NAME = re.compile(r"(train(?:_\d+)*|val(?:_[\w-]+)?)\.segments")
_ONLY_WHILE_BUILDING = (f"{BLOCK_FOLDERS}*", f"{WORK}/spill-*", f"{EARLIER_KEYS}*", TASK_LISTS, STALLED)


def check_nothing_in_the_way(store: OutputStore) -> None:
    """Refuse a location that is no output, but has files with names that an output would use."""
    taken = [name for name in store.children() if name in _OUR_NAMES or _SHARD_NAME.fullmatch(name)]
    # Look for the plan after the listing. Another part may just have begun the output, and it writes the plan first.
    if taken and not _has_plan_or_journals(store) and not Manifest.read(store):
        raise TokprepError(f"{store} holds {few(taken, 3)}, which tokprep did not write. Choose another output_dir.")


def clear(store: OutputStore) -> None:
    """Remove an earlier output, if there is one. The caller holds the folder's lease, and knows that no job runs.

    The files that say what to remove go last, in case this is interrupted.
    """
    has_plan_or_journals = _has_plan_or_journals(store)
    if not has_plan_or_journals and read_if_intact(Manifest.read, store) is None:
        return
    names = [name for name in _written_files(store) if store.size(name) is not None]
    if store.children("index"):
        log.info(f"Removing the earlier output in {store}.")
    store.abort_uploads(_written_files(store))
    if has_plan_or_journals:
        store.delete([MANIFEST])  # While the manifest is there, the output would pass for complete.
    store.delete(names)
    remove_temporary_files(store)
    for folder in store.work_folders():
        store.delete_folder(folder)
    store.delete([PLAN])
    store.delete([MANIFEST])  # In a copy without a plan, it was needed until now to say what to remove.


def remove_temporary_files(store: OutputStore) -> None:
    """Remove the folders that a build keeps in its working folder only until it has finished."""
    for pattern in _ONLY_WHILE_BUILDING:
        for path in store.path(WORK).glob(pattern.removeprefix(f"{WORK}/")):
            shutil.rmtree(path, ignore_errors=True)


def _has_plan_or_journals(store: OutputStore) -> bool:
    return store.size(PLAN) is not None or any(name.isdigit() for name in store.children(WORK))


def _written_files(store: OutputStore) -> list[str]:
    """Return every name that tokprep may have published, except for the manifest."""
    names = [CONFIG, SKIPPED, REMOVED]
    if manifest := read_if_intact(Manifest.read, store):
        names += manifest.files
    names += [name for shard in recorded_shards(store) for name in shard.files]
    if tokenizer := Resolved.open_if_intact(store.local_copy(TOKENIZER)):
        names += [f"{TOKENIZER}/{path.relative_to(tokenizer.folder)}" for path in tokenizer.paths]

    # A damaged journal no longer lists its shards. But only tokprep writes an index with a name like train_000000.
    stems = [match[1] for name in store.children("index") if (match := _INDEX_NAME.fullmatch(name))]
    suffixes = {suffix for sink in built_in() for suffix in sink.suffixes}
    names += [stem + suffix for stem in stems for suffix in suffixes]
    names += [sidecar.file_name(stem) for stem in stems for sidecar in reversed(SIDECARS)]
    return names
