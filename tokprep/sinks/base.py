"""What a job asks of a sink, and the rules that most sinks share."""

import os
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from tokprep.errors import TokprepError
from tokprep.output.manifest import Manifest
from tokprep.settings import check_choice, optional_count
from tokprep.sinks.layout import Layout, Request
from tokprep.sinks.raw import RawShard
from tokprep.sinks.token_file import TokenFile
from tokprep.tables import Array


@dataclass(kw_only=True)
class Sink:
    """A subclass sets the class variables that differ, and implements `write`."""

    shard_tokens: int | None = 100_000_000
    dtype: str = "auto"

    format: ClassVar[str] = "custom"
    suffixes: ClassVar[tuple[str, ...]] = ()  # of a shard's files
    id_types: ClassVar[tuple[str, ...]] = ("uint16", "uint32", "int32", "int64")  # `auto` takes the first that fits
    keeps_documents_whole: ClassVar[bool] = False  # when there are no rows
    trainer_cuts_rows: ClassVar[bool] = False
    extra_row_tokens: ClassVar[int] = 0
    takes_mask: ClassVar[bool] = False  # its reader can leave out of the loss what is not a reply
    describes_itself: ClassVar[bool] = False  # so that `open_file` needs no manifest
    encodes_ids: ClassVar[bool] = False  # so that `decode_ids` has to read them back
    is_read_by_glob: ClassVar[bool] = True  # so that any file with its suffix would be taken for a shard
    is_read_from_buckets: ClassVar[bool] = False  # so that its recipe holds for a URL too

    def __post_init__(self) -> None:
        self.shard_tokens = optional_count("sink.shard_tokens", self.shard_tokens)

    def layout(self, request: Request) -> Layout:
        """Refuse here what the format's reader would misread."""
        if self.trainer_cuts_rows and request.pads:
            raise TokprepError(
                f"The reader of sink={self.format} cuts rows by itself, so it would break packed rows and train on "
                "their padding. Set packer=concat, or choose a sink that keeps rows, such as npy or parquet."
            )
        if request.has_mask and not self.takes_mask:
            raise TokprepError(
                f"The reader of sink={self.format} takes no loss mask, so it would train on every turn. Choose "
                "parquet, jsonl, npy, olmo or mds; or set source.train_on=all."
            )
        row_tokens = request.seq_len + self.extra_row_tokens if request.seq_len and not self.trainer_cuts_rows else None
        shard_tokens = None if request.per_file else self.shard_tokens
        if shard_tokens and row_tokens:
            if shard_tokens < row_tokens:
                raise TokprepError(
                    f"sink.shard_tokens={shard_tokens} is less than a row. Set it to {row_tokens} or more."
                )
            shard_tokens -= shard_tokens % row_tokens
        return Layout(
            dtype=self._id_type(request.vocabulary_size - 1),
            row_tokens=row_tokens,
            shard_tokens=shard_tokens,
            whole_documents=self.keeps_documents_whole and not row_tokens,
        )

    def write(self, shard: RawShard) -> None:
        """Make the shard's files. This runs in a worker, and again after a crash."""
        raise NotImplementedError

    def index_files(self, manifest: Manifest) -> dict[str, bytes]:
        """Files that list all shards, by name. They are written just before the manifest."""
        return {}

    def recipe(self, manifest: Manifest, folder: Path) -> list[str]:
        """The lines to give the trainer."""
        return []

    def recipe_at(self, manifest: Manifest, location: Path | str) -> list[str]:
        """Return the recipe for an output in a folder, or at a URL.

        If the trainer cannot read from a URL, the first line downloads the output, and the others name that copy.
        """
        if isinstance(location, Path) or self.is_read_from_buckets:
            return self.recipe(manifest, location)  # type: ignore[arg-type]
        copy = _unused_folder(location.rpartition("/")[2])
        return [shlex.join(["aws", "s3", "sync", location, str(copy)]), *self.recipe(manifest, copy)]

    def bytes_per_id(self, layout: Layout, vocabulary_size: int, text_bytes: float) -> float:
        """For `action=plan`. `text_bytes` is what an id stands for on average, or 0 if that is unknown."""
        return layout.dtype.itemsize

    @classmethod
    def open_file(cls, path: Path, id_bytes: int | None = None) -> TokenFile | None:
        """Open a data file by its own header or index, as its trainer would, or return None if it has another format.

        `id_bytes` is the width of an id, if the caller knows it. Only a format that does not state the width uses it.
        A damaged file raises a ValueError.
        """
        return None

    @classmethod
    def decode_ids(cls, path: Path) -> Iterator[Array]:
        return iter(())

    @classmethod
    def stored_texts(cls, path: Path) -> Iterator[str] | None:
        """A text for each row, if that is what the format holds."""
        return None

    def _id_type(self, largest_id: int) -> np.dtype[Any]:
        fitting = [name for name in self.id_types if largest_id <= np.iinfo(name).max]
        if not fitting:
            raise TokprepError(
                f"sink={self.format} holds only {self.id_types[-1]}, and this tokenizer has ids up to {largest_id:,}. "
                "Choose a smaller tokenizer, such as gpt2, or another sink."
            )
        if self.dtype in ("uint8", "int8", "int16", *self.id_types) and largest_id > np.iinfo(self.dtype).max:
            raise TokprepError(f"Ids up to {largest_id:,} do not fit in {self.dtype}. Set sink.dtype={fitting[0]}.")
        check_choice("sink.dtype", self.dtype, ("auto", *self.id_types))
        return np.dtype(fitting[0] if self.dtype == "auto" else self.dtype).newbyteorder("<")


def _unused_folder(name: str) -> Path:
    """Choose outputs/NAME, or else outputs/NAME-2 and so on, so that a download overwrites nothing."""
    folder = Path("outputs", name).absolute()
    number = 1
    while os.path.lexists(folder):
        number += 1
        folder = Path("outputs", f"{name}-{number}").absolute()
    return folder


def built_in(parent: type[Sink] = Sink) -> list[type[Sink]]:
    """The sinks of this package. No other code is ever chosen by what a folder says of itself."""
    children = [child for child in parent.__subclasses__() if child.__module__.startswith(f"{__package__}.")]
    found = [sink for child in children for sink in (child, *built_in(child)) if sink.suffixes]
    return sorted(found, key=lambda sink: sink.format)
