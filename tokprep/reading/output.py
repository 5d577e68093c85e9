"""`Output` opens any finished output, in any format, from a folder or a bucket. It never runs anything in one as code.

It reads the manifest, and says what the output holds. `Output.split` gives a `SplitReader` (`readers.py`), which reads
the tokens.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tokprep.errors import TokprepError, few, visible
from tokprep.output.journal import unfinished_parts
from tokprep.output.manifest import TOKENIZER, Manifest, Shard
from tokprep.output.plan import Plan
from tokprep.reading.readers import MappedFiles, SplitReader, sink_of
from tokprep.sinks.base import Sink
from tokprep.storage.local_store import LocalStore
from tokprep.storage.locate import open_store
from tokprep.storage.store import Location, OutputStore
from tokprep.tokenization.resolved import Resolved

NO_WAY_TO_READ = "No source can read its format. For text that a later job can read, build it with sink=documents"

_PACKERS_THAT_KEEP_ORDER = ("tokprep.packers.Concat", "tokprep.packers.Pad")


@dataclass(frozen=True)
class Output:
    """A finished output. For example, `Output.open("out").split("train").read(0, 100).ids` gives its first ids."""

    store: OutputStore
    manifest: Manifest

    @classmethod
    def open(cls, location: Location | OutputStore) -> "Output":
        """Open an output by its path or URL, or say why there is no finished output there."""
        store = open_store(location)
        if manifest := Manifest.read(store):
            return cls(store, manifest)
        if plan := Plan.read(store):
            state = "unfinished"
            if plan.config["parts"] > 1:
                state += f" (missing parts: {few(unfinished_parts(store, plan), 20)})"
            raise TokprepError(f"{store} is {state}. Run the command that builds it again.")
        problem = "has no manifest.json, so it is no output of tokprep" if store.exists() else "does not exist"
        raise TokprepError(f"{store} {problem}. Check the path.")

    @property
    def path(self) -> Path | str:
        """The output's folder, or its URL."""
        return self.store.location

    @cached_property
    def sink(self) -> type[Sink]:
        """The class that reads this format back."""
        return sink_of(self.manifest)

    @cached_property
    def has_ids(self) -> bool:
        """Whether the ids can be read back. `sink=text` does not store them, and a user's sink need not."""
        return self.sink.encodes_ids or all(shard.offset is not None for shard in self.manifest.shards)

    @property
    def has_texts(self) -> bool:
        """Whether the output stores text in place of ids, which `ShardReader.texts` reads."""
        return self.sink.stores_texts

    @property
    def has_text_files(self) -> bool:
        """Whether its shards are tables of text, which `source=files` can read."""
        return self.has_texts and not self.manifest.shards[0].file.endswith(".pt")

    @property
    def scatters_documents(self) -> bool:
        """Whether the packer may have put the pieces of a document into rows that are far apart."""
        return self.manifest.config["packer"]["_target_"] not in _PACKERS_THAT_KEEP_ORDER

    def row_length(self, seq_len: int | None = None) -> int | None:
        """Return the length of the rows that a reader sees, or None if there are none. Ids can be cut to `seq_len`."""
        if seq_len and self.has_ids:
            return seq_len
        return self.manifest.row_tokens or self.manifest.seq_len

    def tokenizer(self) -> Resolved:
        """Load the copy of the tokenizer that is saved in the output."""
        return Resolved.open(self.store.local_copy(TOKENIZER))

    def split(self, name: str, maps: MappedFiles | None = None) -> SplitReader:
        """Open `train`, `val` or `val_SOURCE`, after checking that its files have the right sizes.

        Several readers can share `maps`, and so one limit on open files.
        """
        shards = [shard for shard in self.manifest.shards if name in (shard.split, shard.set_name)]
        if not shards:
            names = dict.fromkeys([*self.manifest.splits, *self.manifest.sets])
            raise TokprepError(f"{self.path} has no split named {name}. It has: {few(names, 20)}.")
        for shard in shards:
            self._check_sizes(shard)
        return SplitReader(self.store, self.manifest, shards, maps)

    @contextmanager
    def local_copy(self, shard: Shard) -> Iterator["Output"]:
        """Give this output with one shard's files on the local disk, for a caller that reads them several times."""
        with self.store.on_disk(shard.files) as copy:
            yield Output(LocalStore(copy), self.manifest)

    def _check_sizes(self, shard: Shard) -> None:
        for name, expected in shard.files.items():
            size = self.store.size(name)
            if size != expected.size:
                state = "missing" if size is None else "truncated or has the wrong size"
                raise TokprepError(
                    f"{self.path}/{visible(name)} is {state}. "
                    "Delete it and run the build command, which makes it again."
                )
