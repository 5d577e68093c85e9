"""What the stages of a job share on one machine. `setup.py` builds it."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from tokprep.batch import Schema
from tokprep.ordering.shards import Slice
from tokprep.output.raw import RawShards
from tokprep.pipeline import saved_slices
from tokprep.pipeline.reads import Read
from tokprep.pipeline.workers.blocks import BlockWriter
from tokprep.pipeline.workers.format import Formatter
from tokprep.pipeline.workers.gather import Gatherer
from tokprep.pipeline.workers.pack import WindowPacker
from tokprep.pipeline.workers.regroup import Regrouper
from tokprep.runtime.block_store import BlockStore
from tokprep.runtime.pool import Pool
from tokprep.sizes import Sizes
from tokprep.tokenization.engines import load_before_fork


@dataclass(frozen=True)
class Machine:
    """The pool of workers, the store of blocks, and the objects whose methods the workers run."""

    pool: Pool
    store: BlockStore
    schema: Schema
    sizes: Sizes
    block_writer: BlockWriter
    packer: WindowPacker
    gatherer: Gatherer
    regrouper: Regrouper
    formatter: Formatter
    downloads: bool  # Whether workers start to download a read's inputs before they get to encode it.

    def prepare_to_encode(self, read: Read) -> None:
        """Load the reference engine once for all workers, if they are yet to be forked and the read will need it.

        Where inputs are downloaded, each worker loads it while it waits for its first bytes. A fast engine is always
        left to the workers, as each fills that engine's cache and so would copy its memory anyway.
        """
        encoder = self.block_writer.encoder
        if self.pool.has_forked or self.downloads or encoder.cache or encoder.sources[read.source].is_tokenized:
            return
        load_before_fork(encoder.encoder.resolved)

    def remove_durable_blocks(self) -> None:
        """Delete the durable blocks. The workers do it, as freeing a file's pages takes as long as writing them."""
        folder = self.store.durable.root.folder
        remove = partial(shutil.rmtree, ignore_errors=True)
        calls = [self.pool.call(remove, subfolder) for subfolder in folder.glob("*")]
        for call in calls:
            self.pool.next(call)
        shutil.rmtree(folder, ignore_errors=True)


@dataclass(frozen=True)
class SliceWriter:
    """What becomes of each slice of a shard: it is written now, or saved for a task on another machine to write."""

    write: Callable[[RawShards, Slice], None]  # A worker calls it.
    saves_slices: bool

    @property
    def needs_durable_blocks(self) -> bool:
        """Whether a slice still refers to its blocks after this process has ended, as a saved one does."""
        return self.saves_slices

    @classmethod
    def now(cls, machine: Machine) -> "SliceWriter":
        return cls(machine.gatherer.write, saves_slices=False)

    @classmethod
    def for_tasks(cls) -> "SliceWriter":
        return cls(saved_slices.save, saves_slices=True)
