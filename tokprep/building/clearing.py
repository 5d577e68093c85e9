"""`overwrite=true`: removing what tokprep wrote, and nothing else. It has to work on a folder in any state."""

import re
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from tokprep.errors import TokprepError, few, log
from tokprep.output import kept, lock
from tokprep.output.journal import JOURNAL, recorded_shards
from tokprep.output.manifest import CONFIG, HASHES, MANIFEST, REMOVED, SKIPPED, TOKENIZER, Manifest, TooNew
from tokprep.output.plan import PLAN
from tokprep.schema import MASK
from tokprep.sinks.base import built_in
from tokprep.storage.bucket import Bucket
from tokprep.storage.durable import WORK, inside
from tokprep.tokenization.resolved import Resolved

Stored = TypeVar("Stored")

_SHARD_NAME = re.compile(r"(train|val)((_\d+)+\..*|\.bin)")
_STEM = re.compile(r"train(_\d+)*|val(_[\w-]+)?")


def load_if_sound(load: Callable[[Path], Stored | None], folder: Path) -> Stored | None:
    try:
        return load(folder)
    except TooNew:
        raise
    except TokprepError:
        return None


def check_nothing_in_the_way(folder: Path) -> None:
    names = [path.name for path in folder.iterdir()] if folder.exists() else []
    if not (folder / WORK).exists():  # or else another part has just begun
        check_names_are_free(folder, names)


def check_names_are_free(output: Path | Bucket, names: Iterable[str]) -> None:
    ours = MANIFEST, CONFIG, SKIPPED, REMOVED, TOKENIZER
    if found := [name for name in names if name in ours or _SHARD_NAME.fullmatch(name)]:
        raise TokprepError(
            f"{output} holds {few(sorted(found), 3)}, which tokprep did not write. Choose another output_dir."
        )


def written_files(folder: Path) -> list[str]:
    """Whatever tokprep may have put outside the hidden folder, but for the manifest."""
    manifest, saved = load_if_sound(Manifest.load, folder), Resolved.open_if_sound(inside(folder, TOKENIZER))
    shards = (shard for path in folder.glob(f"{WORK}/*/{JOURNAL}*") for shard in recorded_shards(path))
    names = [*(manifest.files if manifest else ()), *(name for shard in shards for name in shard.files)]
    names += [str(path.relative_to(folder)) for path in (saved.paths if saved else ())]
    return [*names, *_indexed_files(folder), CONFIG, SKIPPED, REMOVED]


def clear(folder: Path) -> None:
    """The caller holds the folder's lock. The lists of what to remove go last, in case this is interrupted."""
    has_lists = (folder / PLAN).exists() or any(folder.glob(f"{WORK}/*/{JOURNAL}*"))
    if not has_lists and load_if_sound(Manifest.load, folder) is None:
        return
    lock.check_none_runs(folder, lock.names(folder))
    paths = [inside(folder, name) for name in written_files(folder)]
    if any(folder.glob("index/*")):
        log.info(f"Removing the earlier output in {folder}.")
    if has_lists:
        (folder / MANIFEST).unlink(missing_ok=True)  # it means "complete"
    for path in paths:
        path.unlink(missing_ok=True)
        for parent in path.relative_to(folder).parents[:-1]:
            with suppress(OSError):  # it holds something else
                (folder / parent).rmdir()
    for work in inside(folder, WORK).iterdir():
        if work.is_dir() and work.name != lock.LOCKS:
            shutil.rmtree(work)
    for last in (PLAN, MANIFEST):
        (folder / last).unlink(missing_ok=True)


def _indexed_files(folder: Path) -> list[str]:
    """Shards that a damaged journal no longer lists. Only tokprep puts an index beside a name like train_000000."""
    stems = [path.stem for path in folder.glob("index/*.segments") if _STEM.fullmatch(path.stem)]
    suffixes = {suffix for sink in built_in() for suffix in sink.suffixes} | {f".{MASK.name}"}
    indexes = [f"index/{stem}.{suffix}" for stem in stems for suffix in (kept.LINES, kept.ENDS, HASHES, "segments")]
    return [stem + suffix for stem in stems for suffix in suffixes] + indexes
