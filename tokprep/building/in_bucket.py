"""`output_dir=s3://...`: the job works in a local mirror of the bucket, and holds leases there in place of locks."""

import shutil
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from tokprep.building.clearing import check_names_are_free, written_files
from tokprep.building.destination import Destination
from tokprep.building.opening import open_folder
from tokprep.building.published import Published
from tokprep.errors import log
from tokprep.output import lock
from tokprep.output.files import BucketFiles, OutputFiles
from tokprep.output.journal import JOURNAL, Journal, Line
from tokprep.output.lease import LEASES, Lease
from tokprep.output.manifest import MANIFEST
from tokprep.output.mirror import Mirror, pieces, save_pieces
from tokprep.output.plan import PLAN, Plan
from tokprep.output.raw import RawShards
from tokprep.output.work_files import OWNERS
from tokprep.pipeline.upload import Uploader
from tokprep.runtime.pool import Pool
from tokprep.spec.identity import differences
from tokprep.spec.resolved import ResolvedJob
from tokprep.spec.spec import Spec
from tokprep.storage.bucket import Bucket, side_by_side
from tokprep.storage.durable import WORK
from tokprep.storage.places import scratch_place

_WORKERS_FOR_AN_UPLOADER = 8


class InBucket(Destination):
    def __init__(self, bucket: Bucket, folder: Path) -> None:
        """The folder's parent is for this job alone too."""
        super().__init__(folder)
        self.location, self._bucket, self._mirror = str(bucket), bucket, Mirror(bucket, folder)

    @contextmanager
    def in_use(self) -> Iterator[Self]:
        home, named_for = self.folder.parent, self._bucket.named_for
        with named_for(home), named_for(self.folder), scratch_place(home).named_in_errors(), lock.Lock(home, "mirror"):
            try:
                if not (owner := home / "owner").exists():  # it outlives a kill, so a rerun here need not wait
                    owner.write_text(uuid.uuid4().hex)
                self._owner = owner.read_text()
                self._mirror.pull_shared()
                yield self
            finally:
                if not any(self.folder.glob(f"{WORK}/store-*")):
                    shutil.rmtree(home, ignore_errors=True)

    def size(self, name: str) -> int | None:
        return self._mirror.sizes.get(name)

    def open(self, spec: Spec) -> ResolvedJob:
        plan = Plan.load(self.folder)
        if spec.part is not None and plan and not (spec.grow and differences(spec, plan)):  # it changes nothing shared
            self._pull_work(plan, spec.part)
            return open_folder(spec, self.folder)
        with self._lease("folder", wait=True):
            self._mirror.pull_shared()
            folders = {(self.folder / name).parent for name in self._work_objects()}
            self._mirror.pull_work(folders - {self.folder / WORK, self.folder / WORK / OWNERS})
            job = open_folder(
                spec, self.folder, _Objects(self._mirror, lambda: self._clear(spec), self._check_none_runs)
            )
            if PLAN in self._mirror.unpushed():
                self._check_none_runs()
            self._mirror.push_shared()
        return job

    @contextmanager
    def running(self, job: ResolvedJob, part: int) -> Iterator[Uploader]:
        uploaders = max(job.spec.resources.worker_count // _WORKERS_FOR_AN_UPLOADER, 2)
        with self._lease(lock.part_name(part)) as lease, Pool(uploaders) as pool:
            self._mirror.refresh()
            if not self._mirror.has_same_plan():
                raise lock.Busy(f"Another job has changed the plan of {self._bucket}. Run this command again.")
            self._pull_work(job.plan, part)
            self._mirror.pull_work([self.folder / WORK / OWNERS])
            yield Uploader(self._mirror, pool, lease.check)

    def unfinished_parts(self, plan: Plan) -> list[int]:
        self._mirror.refresh()
        journals = {self._mirror.name_of(one.work_folder(self.folder) / JOURNAL): one.part for one in plan.partitions}
        if parts := {part for name, part in journals.items() if name not in self._mirror.sizes}:  # it is still pieces
            return sorted(parts)
        self._pull_work(plan, None)
        return super().unfinished_parts(plan)

    @contextmanager
    def finishing(self) -> Iterator[None]:
        yield
        with self._lease("folder", wait=True):
            self._mirror.push_shared()

    def _lease(self, name: str, *, wait: bool = False) -> Lease:
        return Lease(self._bucket, name, self._owner, wait=wait)

    def _pull_work(self, plan: Plan, part: int | None) -> None:
        self._mirror.pull_work(one.work_folder(self.folder) for one in plan.partitions if part in (None, one.part))

    def _work_objects(self) -> list[str]:
        others = (LEASES, f"{WORK}/{lock.LOCKS}/", f"{WORK}/store-")  # a local output may have been copied here
        return [name for name in self._mirror.sizes if name.startswith(f"{WORK}/") and not name.startswith(others)]

    def _check_none_runs(self) -> None:
        def outwait(name: str) -> None:
            with self._lease(name.removeprefix(LEASES)):
                pass

        side_by_side(outwait, self._bucket.objects(LEASES + lock.part_name(0).removesuffix("0")))

    def _clear(self, spec: Spec) -> None:
        """As in a folder, the lists of what to remove go last."""
        mirror, work = self._mirror, self._work_objects()
        if not work and not (spec.overwrite and MANIFEST in mirror.sizes):
            check_names_are_free(self._bucket, {name.partition("/")[0] for name in mirror.sizes})
            return
        self._check_none_runs()
        names = written_files(self.folder)
        log.info(f"Removing the earlier output in {self._bucket}.")
        self._bucket.abort_uploads({*names, *work}.__contains__)
        for some in ([MANIFEST] * bool(work), names, set(work) - {PLAN}, [PLAN, MANIFEST]):
            self._bucket.delete(mirror.forget(some))


class _Objects(Published):
    def __init__(self, mirror: Mirror, clear: Callable[[], None], check_none_runs: Callable[[], None]) -> None:
        super().__init__(mirror.folder)
        self._mirror, self._clear, self._check_none_runs = mirror, clear, check_none_runs

    @property
    def files(self) -> OutputFiles:
        return BucketFiles(self._mirror.bucket)

    def before_clearing(self) -> None:
        self._clear()

    def remove(self, names: Sequence[str]) -> None:
        if MANIFEST in names:
            self._check_none_runs()
        super().remove(names)
        self._mirror.bucket.delete(self._mirror.forget(names))

    def replace_journal(self, journal: Journal, lines: Sequence[Line], raw: RawShards) -> None:
        """The pieces of the old one are first joined into one, so that it can give way in a single step."""
        mirror, whole = self._mirror, self._mirror.name_of(journal.path)
        mirror.bucket.upload(first := f"{whole}@0", journal.path)
        for name in mirror.work_objects(journal.folder):
            if name.startswith(f"{whole}@") and name != first:
                mirror.bucket.delete(mirror.forget([name]))
        super().replace_journal(journal, lines, raw)
        checkpoint, sizes = Journal(journal.folder).checkpoint, {first: journal.path.stat().st_size}
        shards = [state.open_shard for state in checkpoint.shards.values()] if checkpoint else []
        reopened = (shard for shard in shards if (shard.split, shard.number) in journal.formatted)
        for array in (array for shard in reopened for array in raw.arrays(shard).values() if array.path.exists()):
            save_pieces(mirror.bucket, mirror.folder, saved := pieces(mirror.name_of(array.path), 0, array.end))
            sizes |= saved
        mirror.bucket.upload(first, journal.path)
        mirror.note(sizes)
        mirror.bucket.delete(mirror.forget([whole]))
