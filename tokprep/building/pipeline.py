"""Pouring a partition's documents into its lanes, and stopping wherever a checkpoint can be taken."""

import time
from collections.abc import Callable, Container, Iterator, Mapping
from pathlib import Path

from tokprep.building.intake import Intake
from tokprep.building.lane import Lane
from tokprep.building.workshop import Workshop
from tokprep.errors import TokprepError
from tokprep.ordering.stream import Window
from tokprep.output.journal import Checkpoint, Report
from tokprep.output.plan import Partition
from tokprep.sources import Mix

# A checkpoint follows each shard. Within a long shard, or a long wait for the first, one is taken this often too.
CHECKPOINT_TOKENS = 100_000_000
CHECKPOINT_SECONDS = 60


class Pipeline:
    def __init__(
        self,
        shop: Workshop,
        partition: Partition,
        folder: Path,
        start: Checkpoint | None,
        only: Mapping[str, Container[int]] | None = None,
    ) -> None:
        """With `only`, which names shards by split, no others are written."""
        self._setup, self._partition = shop.setup, partition
        splits = ["train", "val"] if shop.setup.job.val_fraction else ["train"]
        states = start.lanes if start else {}
        self._lanes = [
            Lane(shop.setup, partition, split, folder, states.get(split), only.get(split, ()) if only else None)
            for split in splits
        ]
        self._train = self._lanes[0]
        self._intake = Intake(shop, partition, folder, start)

    @property
    def tokens_read(self) -> int:
        return self._intake.tokens_read

    @property
    def fraction(self) -> float:
        if self._setup.job.shuffle == "global":
            return self._intake.fraction_read
        return max(self._intake.fraction_read, self._train.fraction)

    def checkpoints(self, on_step: Callable[[], None]) -> Iterator[Checkpoint]:
        """Run to the end. The files are on disk as each checkpoint says; the last one has the report."""
        often = min(self._setup.layout.shard_tokens or CHECKPOINT_TOKENS, CHECKPOINT_TOKENS)
        tokens, since = self.tokens_read, time.monotonic()
        while self._is_open():
            written = self._pour()
            on_step()
            overdue = self.tokens_read - tokens >= (CHECKPOINT_TOKENS if written else often)
            if (
                any(lane.writer.closed for lane in self._lanes)
                or overdue
                or time.monotonic() - since > CHECKPOINT_SECONDS
            ):
                yield self._checkpoint()
                tokens, since = self.tokens_read, time.monotonic()
        for lane in self._lanes:
            lane.finish()
        last = self._checkpoint()
        last.report = self._report()
        self._intake.close()
        yield last

    def close(self) -> None:
        self._intake.close()
        for lane in self._lanes:
            lane.writer.close_files()

    def _is_open(self) -> bool:
        if not self._train.is_open:
            for lane in self._lanes:
                if not lane.has_budget:  # it ends where training ends
                    lane.close()
        return any(lane.is_open for lane in self._lanes)

    def _pour(self) -> bool:
        """Move one step's documents, or one window's if the packer needs that. Says whether there were any."""
        mixer, moved = self._intake.mixer, False
        window = Window(self._setup.job.shuffle_window)
        while self._is_open() and not window.is_full:
            if (batch := mixer.peek()) is None:
                self._run_out()
                continue
            count = min(lane.room_in(batch) for lane in self._lanes if lane.is_open)
            batch = batch[: min(count, window.room_in(batch)) if self._setup.job.packer.pads else count]
            for lane in self._lanes:
                lane.take(batch)
            mixer.advance(len(batch))
            window.add(batch)
            moved |= bool(len(batch))
            if not (moved and self._setup.job.packer.pads):
                break
        for lane in self._lanes:
            lane.flush()
        return moved

    def _run_out(self) -> None:
        """A source has ended, and training with it. A validation set of fixed size goes on with the others."""
        mixer = self._intake.mixer
        member = mixer.members[mixer.ran_out]
        if self._train.is_open and self._partition.max_tokens and isinstance(self._setup.job.source, Mix):
            name, size = self._setup.plan.sources[mixer.ran_out].name, member.progress.size or 0
            needed = self._partition.max_tokens * member.weight / sum(other.weight for other in mixer.members)
            part = f" in part {self._partition.part}" if self._setup.job.parts > 1 else ""
            repeats = f"allow repeats with max_epochs:{int(needed / size) + 1} in its entry, " if size else ""
            raise TokprepError(
                f"source.sources.{name} runs out{part}: it has {size:,} tokens, and its share of max_tokens is "
                f"{needed:,.0f}. To go on, {repeats}lower its weight, or lower max_tokens."
            )
        self._train.close()
        member.progress.left = True
        if all(other.progress.left for other in mixer.members):
            for lane in self._lanes:
                lane.close()

    def _checkpoint(self) -> Checkpoint:
        closed = [extent for lane in self._lanes for extent in lane.writer.closed]
        for lane in self._lanes:
            lane.writer.closed = []
        return Checkpoint(
            streams=self._intake.state(),
            lanes={lane.split: lane.state() for lane in self._lanes},
            closed=closed,
            ledgers=[ledger.drain() for ledger in self._intake.ledgers],
        )

    def _report(self) -> Report:
        intake, members = self._intake, self._intake.mixer.members
        tallies = [intake.tally(source) for source in range(len(members))]
        sizes = [member.progress.size for member in members]
        stopped_by = "max_docs" if any(tally.get("hit_max_docs") for tally in tallies) else None
        if limit := self._train.limit_reached:
            read_in_vain = sum(tally["tokens"] for tally in tallies) > sum(lane.taken for lane in self._lanes)
            stopped_by = limit if read_in_vain or intake.has_more() else stopped_by
        return Report(tallies=tallies, sizes=sizes, stopped_by=stopped_by)
