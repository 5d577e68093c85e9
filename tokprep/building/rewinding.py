"""Taking a partition back to the last checkpoint that is the same under other limits.

From there, it goes on as a fresh build would. The shards that cannot change stay, also those that lie ahead of that
checkpoint. One that was open at the checkpoint, and does change, gets its raw files back from its published ones.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from tokprep.arrays import FileArray
from tokprep.building.published import Published
from tokprep.hashing import checksum
from tokprep.output import index, kept
from tokprep.output.checkpoint import SPLITS, Checkpoint, Extent
from tokprep.output.journal import Formatted, Journal
from tokprep.output.manifest import Shard
from tokprep.output.plan import Partition
from tokprep.output.raw import RawShards
from tokprep.schema import HASH, MASK
from tokprep.spec.resolved import ResolvedJob
from tokprep.storage import durable
from tokprep.tables import Array, as_bytes


@dataclass(frozen=True)
class Change:
    old: Partition
    new: Partition
    more_epochs: bool

    @property
    def more_records(self) -> bool:
        return self.old.max_docs != self.new.max_docs

    @property
    def only_lengthens(self) -> bool:
        """Whether each split's documents begin as they did."""
        is_lower = _least(self.old.max_tokens, self.new.max_tokens) != self.old.max_tokens
        return not (self.more_records or self.more_epochs or is_lower)


@dataclass(frozen=True)
class Rewind:
    journal: Journal
    raw: RawShards
    checkpoints: list[Checkpoint]  # that stay
    staying: dict[str, int]  # how many shards, by split

    def carry_out(self, published: Published) -> None:
        """In between, the journal is that of an output which has lost some shards."""
        stays = [one for one in self.journal.formatted.values() if one.number < self.staying[one.shard.split]]
        going = [one for one in self.journal.formatted.values() if one.number >= self.staying[one.shard.split]]
        published.remove([name for one in going for name in one.shard.files])
        published.replace_journal(self.journal, [*self.checkpoints, *stays], self.raw)


def start_over(job: ResolvedJob, journal: Journal) -> Rewind | None:
    journal.take_over_tasks()
    return Rewind(journal, job.raw_shards(journal.folder), [], dict.fromkeys(SPLITS, 0)) if journal.checkpoint else None


def plan_rewind(job: ResolvedJob, journal: Journal, change: Change, published: Published) -> Rewind | None:
    """None if the change makes no difference to what it has done."""
    journal.take_over_tasks()
    history, raw = list(journal.checkpoints()), job.raw_shards(journal.folder)
    affected = [_affected(job, one, history[-1], change) for one in history]
    if not any(affected):
        return None
    staying = {}
    for split in history[0].shards:
        same = [one for one, _ in takewhile(lambda pair: split not in pair[1], zip(history, affected, strict=True))]  # noqa: B023
        staying[split] = same[-1].shards[split].open_shard.number if same else 0
        if change.only_lengthens and not (job.packing.by_window or job.layout.whole_documents):
            full = takewhile(lambda one: one.length == job.layout.shard_tokens, _shards(journal, split))
            staying[split] = max(staying[split], len(list(full)))
    checkpoints = history[: next(place for place, splits in enumerate(affected) if splits)]
    has_ended = history[-1].report is not None
    while checkpoints and not all(
        _reopen(job, raw, extent, journal.formatted.get((extent.split, extent.number)), published, has_ended)
        for extent in (state.open_shard for state in checkpoints[-1].shards.values())
        if extent.length and extent.number >= min(staying[extent.split], journal.made(extent.split))
    ):
        checkpoints.pop()
    return Rewind(journal, raw, checkpoints, staying)


def _affected(job: ResolvedJob, checkpoint: Checkpoint, last: Checkpoint, change: Change) -> set[str]:
    """The splits on which the old limits may have had an effect by then."""
    for source in job.sources_of(change.new):
        was_cut = not last.report or last.report.counts[source].get("hit_max_docs")
        if change.more_records and was_cut and checkpoint.consumed[source].front == last.consumed[source].front:
            return set(checkpoint.shards)
        if change.more_epochs and change.new.validates is None and checkpoint.sources[source].ran_out:
            return set(checkpoint.shards)
    found = set()
    for split, state in checkpoint.shards.items():
        reached = sum(checkpoint.budgets[split].taken), state.written // (job.layout.row_tokens or 1)
        for count, old, new in zip(reached, change.old.limits(split), change.new.limits(split), strict=True):
            if old != new and count >= (_least(old, new) or 0):
                found.add(split)
    # Without a size of its own, validation ends where training does.
    return set(checkpoint.shards) if "train" in found and change.new.val_tokens is None else found


def _least(*limits: int | None) -> int | None:
    return min((limit for limit in limits if limit is not None), default=None)


def _shards(journal: Journal, split: str) -> Iterator[Shard]:
    return (journal.formatted[split, number].shard for number in range(journal.made(split)))


def _reopen(
    job: ResolvedJob, raw: RawShards, extent: Extent, formatted: Formatted | None, published: Published, has_ended: bool
) -> bool:
    """Says whether the shard's raw files now hold `extent`."""
    if not formatted:
        return not has_ended  # or else its tokens were a last short row
    shard, arrays = formatted.shard, raw.arrays(extent)
    lines, ends = kept.file_names(shard.index)
    names = {"ids": shard.file, "segments": shard.index, MASK.name: shard.mask, HASH.name: shard.hashes}
    names |= {kept.LINES: lines, kept.ENDS: ends}
    has_ids = shard.offset is not None or job.spec.sink.encodes_ids
    if not has_ids or shard.length < extent.length or not all(map(names.get, arrays)):
        return False
    with published.files.on_disk(shard.files) as folder:
        paths = {name: durable.inside(folder, name) for name in shard.files}
        if not all(path.exists() and checksum(path) == shard.files[name].xxh3 for name, path in paths.items()):
            return False
        for key, array in arrays.items():
            path, offset = paths[str(names[key])], {"ids": shard.offset, "segments": index.HEADER_BYTES}.get(key, 0)
            is_encoded = offset is None
            _fill(array, job.spec.sink.decode_ids(path) if is_encoded else _blocks(path, array, offset or 0))
    durable.sync(raw.folder)
    return True


def _blocks(path: Path, like: FileArray, offset: int) -> Iterator[Array]:
    return FileArray(path, like.dtype, offset, like.count).blocks()


def _fill(array: FileArray, blocks: Iterator[Array]) -> None:
    array.path.unlink(missing_ok=True)
    with array.path.open("wb") as file:
        file.seek(array.offset)
        file.writelines(as_bytes(block.astype(array.dtype, copy=False)).data for block in blocks)
        file.truncate(array.end)
    durable.sync(array.path)
