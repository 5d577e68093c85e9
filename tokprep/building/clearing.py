"""`overwrite=true`: removing what tokprep wrote, and nothing else. It has to work on a folder in any state."""

import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from tokprep.errors import TokprepError, few, log
from tokprep.output import lock
from tokprep.output.journal import JOURNAL, recorded_shards
from tokprep.output.manifest import CONFIG, MANIFEST, SKIPPED, TOKENIZER, Manifest, TooNew
from tokprep.output.plan import PLAN
from tokprep.sinks.base import built_in
from tokprep.storage.durable import WORK, inside
from tokprep.tokenization.resolved import Resolved

Stored = TypeVar("Stored")

_SHARD_NAME = re.compile(r"(train|val)((_\d+)+\..*|\.bin)")


def load_if_sound(load: Callable[[Path], Stored | None], folder: Path) -> Stored | None:
    try:
        return load(folder)
    except TooNew:
        raise
    except TokprepError:
        return None


def check_nothing_in_the_way(folder: Path) -> None:
    names = sorted(path.name for path in folder.iterdir()) if folder.exists() else []
    found = [name for name in names if name in (MANIFEST, CONFIG, SKIPPED, TOKENIZER) or _SHARD_NAME.fullmatch(name)]
    if found and not (folder / WORK).exists():  # or else another part has just begun
        raise TokprepError(f"{folder} holds {few(found, 3)}, which tokprep did not write. Choose another output_dir.")


def clear(folder: Path) -> None:
    """The caller holds the folder's lock. The lists of what to remove go last, in case this is interrupted."""
    has_plan, manifest = (folder / PLAN).exists(), load_if_sound(Manifest.load, folder)
    journals = list(folder.glob(f"{WORK}/*/{JOURNAL}*"))
    if not (has_plan or manifest or journals):
        return
    lock.check_none_runs(folder, lock.names(folder))
    shards = [*(manifest.shards if manifest else ()), *(one for path in journals for one in recorded_shards(path))]
    names = [*(name for shard in shards for name in shard.files), *_indexed_files(folder)]
    names += manifest.other_files if manifest else ()
    paths = [inside(folder, name) for name in names]
    if paths:
        log.info(f"Removing the earlier output in {folder}.")
    if has_plan or journals:
        (folder / MANIFEST).unlink(missing_ok=True)  # it means "complete"
    saved = Resolved.open_if_sound(inside(folder, TOKENIZER))
    for path in [*paths, folder / CONFIG, folder / SKIPPED, *(saved.paths if saved else ())]:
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
    stems = [path.stem for path in folder.glob("index/*.segments") if re.fullmatch(r"(train|val)(_\d+)*", path.stem)]
    suffixes = {suffix for sink in built_in() for suffix in sink.suffixes}
    return [name for stem in stems for name in (*(stem + suffix for suffix in suffixes), f"index/{stem}.segments")]
