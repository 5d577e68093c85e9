"""The front half of a partition: each source's reader and shuffle, and the mixer over them."""

import shutil
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from tokprep.building.reader import Reader
from tokprep.building.workshop import Workshop
from tokprep.errors import TokprepError
from tokprep.ordering.external import GlobalShuffle
from tokprep.ordering.ledger import Ledger
from tokprep.ordering.mixer import Member, Mixer
from tokprep.ordering.stream import Stream
from tokprep.ordering.window import WindowShuffle
from tokprep.output.journal import Checkpoint
from tokprep.output.plan import Partition


class Intake:
    def __init__(self, shop: Workshop, partition: Partition, folder: Path, checkpoint: Checkpoint | None) -> None:
        self._shop, self._partition, self._folder = shop, partition, folder
        sources = shop.setup.sources
        ledgers = checkpoint.ledgers if checkpoint else [Ledger() for _ in sources]
        self.ledgers = [replace(ledger, digests=[], damage=[]) for ledger in ledgers]
        # For each source: the tallies of its finished epochs, and the state of its member of the mix.
        states = checkpoint.streams if checkpoint else [([], None) for _ in sources]
        self._past: list[list[dict[str, int]]] = [list(past) for past, _ in states]
        self._readers: dict[int, Reader] = {}
        self.mixer = Mixer(
            [
                Member(partial(self._open_epoch, number), source.weight, source.max_epochs, state)
                for number, (source, (_, state)) in enumerate(zip(sources, states, strict=True))
            ]
        )

    @property
    def tokens_read(self) -> int:
        return sum(self._total(source, "tokens") for source in self._readers)

    @property
    def fraction_read(self) -> float:
        """Of the source that will end first."""
        members = zip(self.mixer.members, self._shop.setup.sources, strict=True)
        return max(
            (member.progress.epoch + self._readers[number].feed.fraction) / source.max_epochs
            for number, (member, source) in enumerate(members)
        )

    def tally(self, source: int) -> dict[str, int]:
        """Records are counted in the first epoch; tokens and text in all."""
        return dict(self._epochs(source)[0]) | {key: self._total(source, key) for key in ("tokens", "text_bytes")}

    def state(self) -> list[Any]:
        return list(zip(map(list, self._past), self.mixer.state(), strict=True))

    def has_more(self) -> bool:
        """Whether a budget cut the source short. This looks past the budget, so take the counts first."""
        try:
            while (batch := self.mixer.peek()) is not None and not len(batch):
                pass
        except TokprepError:
            return True
        return batch is not None or len(self.mixer.members) > 1

    def close(self) -> None:
        for reader in self._readers.values():
            reader.feed.close()

    def _epochs(self, source: int) -> list[dict[str, int]]:
        return [*self._past[source], self._readers[source].tally]

    def _total(self, source: int, key: str) -> int:
        return sum(tally.get(key, 0) for tally in self._epochs(source))

    def _open_epoch(self, source: int, epoch: int, state: Any) -> Stream:
        job = self._shop.setup.job
        if previous := self._readers.get(source):
            previous.feed.close()
            self._past[source].append(dict(previous.tally))
            shutil.rmtree(self._shuffle_folder(source, epoch - 1), ignore_errors=True)
        open_reader = partial(self._open_reader, source, epoch)
        if job.shuffle == "window":
            return WindowShuffle(open_reader, job.shuffle_window, state)
        if job.shuffle == "global":
            return GlobalShuffle(
                open_reader, self._shuffle_folder(source, epoch), self._shop.setup.encoder.id_type, state
            )
        return open_reader(state)

    def _open_reader(self, source: int, epoch: int, state: Any) -> Stream:
        ledger = Ledger() if epoch else self.ledgers[source]  # a later epoch reads nothing new
        self._readers[source] = Reader(self._shop, self._partition, source, epoch, state, ledger, self._need(source))
        return self._readers[source]

    def _need(self, source: int) -> float:
        setup, partition = self._shop.setup, self._partition
        row_tokens = None if partition.max_rows is None else partition.max_rows * (setup.layout.row_tokens or 1)
        budgets = [budget for budget in (partition.max_tokens, row_tokens) if budget is not None]
        if not budgets or setup.job.shuffle == "global":
            return float("inf")
        held_out = setup.job.val_fraction
        total = max(min(budgets) / (1 - held_out), (partition.val_tokens or 0) / (held_out or 1))
        return total * setup.sources[source].weight / sum(item.weight for item in setup.sources)

    def _shuffle_folder(self, source: int, epoch: int) -> Path:
        return self._folder / f"shuffle-{source}-{epoch}"
