"""What a job asks of a sink, and the rules that most sinks share."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from tokprep.errors import TokprepError
from tokprep.settings import check_choice, optional_count

if TYPE_CHECKING:
    from tokprep.output.manifest import Manifest
    from tokprep.sinks.raw import RawShard


@dataclass(frozen=True, kw_only=True)
class Request:
    """What a sink may need to know of its job."""

    seq_len: int | None
    vocabulary_size: int
    pads: bool
    add_bos: bool
    add_eos: bool
    per_file: bool
    label: str
    lang: str | None
    model_id: str


@dataclass(frozen=True, kw_only=True)
class Layout:
    """How the ids are to be cut."""

    dtype: np.dtype[Any]
    row_tokens: int | None
    shard_tokens: int | None  # None for no limit
    whole_documents: bool = False  # in each shard
    header_bytes: int = 0  # room to leave for `RawShard.keep_ids`
    separator_first: bool = False
    stems: Mapping[str, str] | None = None  # by split, for a format that has one file for each
    per_file_suffix: str = ""


@dataclass(kw_only=True)
class Sink:
    """A subclass sets the class variables that differ, and implements `write`."""

    shard_tokens: int | None = 100_000_000
    dtype: str = "auto"

    format: ClassVar[str] = "custom"
    id_types: ClassVar[tuple[str, ...]] = ("uint16", "uint32", "int32", "int64")  # `auto` takes the first that fits
    keeps_documents_whole: ClassVar[bool] = False  # when there are no rows
    trainer_cuts_rows: ClassVar[bool] = False
    extra_row_tokens: ClassVar[int] = 0

    def __post_init__(self) -> None:
        self.shard_tokens = optional_count("sink.shard_tokens", self.shard_tokens)

    def layout(self, request: Request) -> Layout:
        """Refuse here what the format's reader would misread."""
        if self.trainer_cuts_rows and request.pads:
            raise TokprepError(
                f"The reader of sink={self.format} cuts rows by itself, so it would break packed rows and train on "
                "their padding. Set packer=concat, or choose a sink that keeps rows, such as npy or parquet."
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

    def write(self, shard: "RawShard") -> None:
        """Make the shard's files. This runs in a worker, and again after a crash."""
        raise NotImplementedError

    def recipe(self, manifest: "Manifest", folder: Path) -> list[str]:
        """The lines to give the trainer."""
        return []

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


def shard_glob(manifest: "Manifest", folder: Path, split: str = "train") -> str:
    """A pattern for a split's data files, and no others."""
    names = [shard.file for shard in manifest.shards if shard.split == split]
    suffix = Path(names[0]).suffix
    if not manifest.config["per_file"]:
        return f"{folder}/{split}_*{suffix}"
    return f"{folder / split if manifest.config['val_fraction'] else folder}/**/*{suffix}"


def padding_note(manifest: "Manifest") -> list[str]:
    padded = manifest.splits["train"].padding
    return [f"# this reader does not mask padding: ignore id {manifest.tokenizer.pad_id} in the loss"] * bool(padded)
