"""Sending a part's shards to a bucket, with what another machine would need to go on after them.

A shard is claimed, uploaded, and then recorded in the bucket's journal. That gets a checkpoint only after all shards
which it has closed, and after the work files to which it refers. So whatever the bucket holds can be resumed.
"""

from collections.abc import Callable, Iterable
from pathlib import Path

from tokprep.errors import TokprepError
from tokprep.output.checkpoint import Checkpoint
from tokprep.output.journal import JOURNAL, Finished, Formatted, Journal, Line, encode, recorded_shards
from tokprep.output.mirror import Mirror, pieces, place_of, save_pieces
from tokprep.output.raw import RawShards
from tokprep.output.work_files import OWNERS, shared_work_files, work_files
from tokprep.runtime.backlog import Backlog
from tokprep.runtime.pool import Call, Pool
from tokprep.storage.bucket import Bucket
from tokprep.storage.durable import WORK


class Uploader:
    def __init__(self, mirror: Mirror, pool: Pool, check_lease: Callable[[], None]) -> None:
        """The pool is not the job's own, whose workers should not wait for the network."""
        self._mirror, self._bucket, self._pool, self._check_lease = mirror, mirror.bucket, pool, check_lease
        self._backlog, self._deleting = Backlog[tuple[Journal, Line]](pool), Backlog[None](pool)
        self._saved: dict[Path, int] = {}  # how much the bucket has of each work file, or is getting
        self._unrecorded: list[Line] = []

    def take_over(self, partitions: Iterable[tuple[Journal, RawShards]]) -> None:
        """Remove whatever an earlier start had put into the bucket after its last checkpoints there."""
        mirror, folders, claims = self._mirror, [self._mirror.folder / WORK / OWNERS], list[str]()
        for journal, raw in partitions:
            claims += self._settle_claims(journal)
            folders.append(journal.folder)
            self._saved[journal.path] = journal.path.stat().st_size if journal.path.exists() else 0
            if checkpoint := journal.checkpoint:
                self._saved |= {} if journal.finished else work_files(raw, checkpoint)
                shared = shared_work_files(raw, checkpoint)
                self._saved |= {path: max(size, self._saved.get(path, 0)) for path, size in shared.items()}
        places = {name: place_of(name) for folder in folders for name in mirror.work_objects(folder)}
        stale = [name for name, (file, at) in places.items() if at >= self._saved.get(mirror.folder / file, 0)]
        self._bucket.delete(mirror.forget([*stale, *claims]))

    def save_work(self, workers: Pool, raw: RawShards, checkpoint: Checkpoint) -> list[Call]:
        """These calls have to end before any later shard is formatted, which takes its raw files away."""
        files = shared_work_files(raw, checkpoint) if checkpoint.closed or checkpoint.report else {}
        sizes: dict[str, int] = {}
        for path, size in (files | work_files(raw, checkpoint) if _is_recorded(checkpoint) else files).items():
            sizes |= pieces(self._mirror.name_of(path), self._saved.get(path, 0), size)
            self._saved[path] = size
        self._mirror.note(sizes)
        return [workers.call(save_pieces, self._bucket, self._mirror.folder, sizes)] if sizes else []

    def add(self, journal: Journal, line: Line) -> None:
        """Each line of the local journal comes here, a checkpoint after its shards. Those are in the local folder."""
        calls = []
        if isinstance(line, Formatted):
            for name in line.shard.files.keys() & self._mirror.sizes.keys():
                raise TokprepError(
                    f"{self._bucket / name} is in the way, and tokprep did not write it. "
                    "Move it, and run the command again."
                )
            claim = self._claim(journal, line)
            self._mirror.note({claim: 0})
            calls = [self._pool.call(_upload, self._bucket, self._mirror.folder, line, claim)]
        self._backlog.add((journal, line), calls)
        self.advance()

    def advance(self, *, wait: bool = False) -> None:
        for (journal, line), _ in self._backlog.finished(wait=wait):
            self._unrecorded.append(line)
            if isinstance(line, Formatted):
                self._mirror.note({name: file.size for name, file in line.shard.files.items()})
            elif isinstance(line, Finished):
                self._finish(journal)
            elif _is_recorded(line):
                self._record(journal)
        for _ in self._deleting.finished(wait=wait):
            pass

    def replace(self, journal: Journal, made: Formatted) -> None:
        """Upload a shard that was made again. The journal may have got other checksums for it."""
        self._check_lease()
        self._pool.next(self._pool.call(_upload, self._bucket, self._mirror.folder, made, None))
        self._mirror.note({name: file.size for name, file in made.shard.files.items()})
        if journal.finished:
            self._bucket.upload(self._mirror.name_of(journal.path), journal.path)
        else:
            self._append(journal, [Formatted(number=made.number, shard=made.shard, drafts={})])

    def _settle_claims(self, journal: Journal) -> list[str]:
        """Remove the shards that were claimed but not recorded. Gives the claims."""
        claims = list(journal.folder.glob(f"{JOURNAL}.*"))
        if claimed := {name for claim in claims for shard in recorded_shards(claim) for name in shard.files}:
            self._bucket.abort_uploads(claimed.__contains__)
            self._bucket.delete(self._mirror.forget(claimed.difference(*(shard.files for shard in journal.shards))))
        return list(map(self._mirror.name_of, claims))

    def _record(self, journal: Journal) -> None:
        lines, self._unrecorded = self._unrecorded, []
        self._append(journal, lines)
        done = [line for line in lines if isinstance(line, Formatted)]
        raw_names = tuple(self._mirror.name_of(journal.folder / "{}-{}.".format(*line.id)) for line in done)
        spent = [name for name in self._mirror.work_objects(journal.folder) if name.startswith(raw_names)]
        self._delete([*spent, *(self._claim(journal, line) for line in done)])

    def _append(self, journal: Journal, lines: list[Line]) -> None:
        content, at = b"".join(map(encode, lines)), self._saved[journal.path]
        self._check_lease()
        self._bucket.write(name := f"{self._mirror.name_of(journal.path)}@{at}", content)
        self._mirror.note({name: len(content)})
        self._saved[journal.path] += len(content)

    def _finish(self, journal: Journal) -> None:
        """What is left of the work folder goes up whole, and takes the place of all pieces."""
        self._unrecorded, before = [], self._mirror.work_objects(journal.folder)
        paths = {self._mirror.name_of(path): path for path in sorted(journal.folder.iterdir(), key=journal.path.__eq__)}
        self._check_lease()
        for name, path in paths.items():
            self._bucket.upload(name, path)
            self._mirror.note({name: path.stat().st_size})
        self._delete([name for name in before if name not in paths])

    def _delete(self, names: list[str]) -> None:
        self._deleting.add(None, [self._pool.call(self._bucket.delete, self._mirror.forget(names))])

    def _claim(self, journal: Journal, formatted: Formatted) -> str:
        """It is named like a journal, so that `overwrite` finds it."""
        return "{}.{}-{}".format(self._mirror.name_of(journal.path), *formatted.id)


def _is_recorded(checkpoint: Checkpoint) -> bool:
    """The others go with the next one. The last is followed at once by the whole journal."""
    return bool(checkpoint.closed and not checkpoint.report)


def _upload(bucket: Bucket, folder: Path, formatted: Formatted, claim: str | None) -> None:
    """The data file comes last, so that it never lacks its index."""
    if claim:
        bucket.write(claim, encode(formatted))
    for name in reversed(formatted.shard.files):
        bucket.upload(name, folder / name)
        (folder / name).unlink()
