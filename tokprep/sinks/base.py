"""`Sink`, the base class of all formats, with the rules that most of them share."""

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
from tokprep.sinks.raw import Layout, RawShard
from tokprep.storage.arrays import FileArray
from tokprep.tables import Array


@dataclass(frozen=True, kw_only=True)
class Request:
    """The settings of a job that `Sink.layout` may need.

    It has the config keys `seq_len`, `per_file`, `label` and `lang`, and these attributes.

    Attributes:
        vocabulary_size: One more than the largest id.
        pads: Whether the packer fills rows up with padding.
        add_bos: Whether each document starts with a BOS.
        add_eos: Whether each document ends with an EOS.
        model_id: The tokenizer's name, for use in file names.
        has_mask: Whether the ids come with a loss mask.
    """

    seq_len: int | None
    vocabulary_size: int
    pads: bool
    add_bos: bool
    add_eos: bool
    per_file: bool
    label: str
    lang: str | None
    model_id: str
    has_mask: bool = False


@dataclass(frozen=True)
class TokenFile:
    """A file of ids that was opened without a manifest."""

    ids: FileArray
    ends: Array | None = None  # Where each document ends, if the file has an index.
    separator_first: bool = False  # Whether the EOS stands before each document.
    dtype_is_given: bool = False  # Whether the user gave the id type, because the file does not state it.


@dataclass(kw_only=True)
class Sink:
    """The base class of output formats. A subclass implements `write`, and sets the class variables that differ.

    To add settings, make your subclass a `@dataclass(kw_only=True)`.

    Args:
        shard_tokens: The most tokens in a shard, as in `100_000_000` or `"100M"`. With None, there is no limit.
        dtype: The id type, out of `id_types`. `"auto"` takes the first of those that holds the vocabulary.

    Attributes:
        format: The format's name in the manifest. It must not be a built-in sink's.
        id_types: The id types that the format can store. By default, these are uint16, uint32, int32 and int64.
        keeps_documents_whole: Set it to True if, without rows, a shard may end only between documents.
        trainer_cuts_rows: Set it to True to make no rows even with `seq_len`, and to refuse packers that pad.
        extra_row_tokens: A row has `seq_len` plus this many tokens. The default is 0.
        takes_mask: Set it to True if the trainer can use a loss mask.

    Examples:
        ```python
        class Bare(Sink):
            format = "bare"

            def write(self, shard):
                shard.keep_ids(".ids")
        ```
    """

    shard_tokens: int | None = 100_000_000
    dtype: str = "auto"

    format: ClassVar[str] = "custom"
    suffixes: ClassVar[tuple[str, ...]] = ()  # The suffixes of a shard's files.
    id_types: ClassVar[tuple[str, ...]] = ("uint16", "uint32", "int32", "int64")
    keeps_documents_whole: ClassVar[bool] = False
    trainer_cuts_rows: ClassVar[bool] = False
    extra_row_tokens: ClassVar[int] = 0
    takes_mask: ClassVar[bool] = False
    describes_itself: ClassVar[bool] = False  # `open_file` can open a data file without the manifest.
    encodes_ids: ClassVar[bool] = False  # The ids may not be a plain array, and `decode_ids` reads them back.
    stores_texts: ClassVar[bool] = False  # It stores text in place of ids, and `stored_texts` reads that back.
    stores_exact_text: ClassVar[bool] = False  # It takes the bytes of the texts as its ids, and so no tokenizer.
    is_read_by_glob: ClassVar[bool] = True  # The trainer would take any file with the right suffix for a shard.
    is_read_from_buckets: ClassVar[bool] = False  # The trainer can read from a URL.

    def __post_init__(self) -> None:
        self.shard_tokens = optional_count("sink.shard_tokens", self.shard_tokens)

    def layout(self, request: Request) -> Layout:
        """Say how the ids are to be cut. Raise a `TokprepError` for a job that the trainer would misread."""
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
        row_tokens = None
        if request.seq_len and not self.trainer_cuts_rows:
            row_tokens = request.seq_len + self.extra_row_tokens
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
        """Make the shard's files. This runs in a worker, and must write the same bytes if it runs again."""
        raise NotImplementedError

    def index_files(self, manifest: Manifest) -> dict[str, bytes]:
        """Return the content of each file that lists all shards, by name. These are written before the manifest."""
        return {}

    def recipe(self, manifest: Manifest, folder: Path) -> list[str]:
        """Return the arguments or code with which the trainer reads the output. The summary prints these lines.

        `manifest` has the keys of manifest.json as attributes.
        """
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
        """Estimate an id's size on disk, for `action=plan`. `text_bytes` is its average text, or 0 if unknown."""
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
        """Yield the ids of a data file in blocks, if the format `encodes_ids`."""
        return iter(())

    @classmethod
    def stored_texts(cls, path: Path) -> Iterator[str] | None:
        """Yield the text of each row of a data file, or return None if the format does not store text."""
        return None

    def _id_type(self, largest_id: int) -> np.dtype[Any]:
        """Choose the id type, or check the one that the user has chosen."""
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
    """Return the formats of this package. A manifest can choose only among these, so it cannot run other code."""
    children = [child for child in parent.__subclasses__() if child.__module__.startswith(f"{__package__}.")]
    descendants = [sink for child in children for sink in (child, *built_in(child))]
    formats = [sink for sink in descendants if sink.suffixes]  # The others are base classes.
    return sorted(formats, key=lambda sink: sink.format)


def sized_array(path: Path, dtype: Any, offset: int, count: int) -> FileArray:
    """Return the `count` ids from byte `offset` on. Raise a ValueError unless they end where the file ends."""
    ids = FileArray(path, np.dtype(dtype), offset, count)
    size = path.stat().st_size
    if size != ids.end:
        raise ValueError(f"it has {size:,} bytes, and should have {ids.end:,}")
    return ids


def indexed_file(path: Path, ends: Array, tokens: int) -> TokenFile:
    """Open a file of `tokens` ids without a header, whose documents end at `ends`. Its size gives the id type."""
    id_bytes = path.stat().st_size // tokens if tokens else 2
    if id_bytes not in (1, 2, 4, 8) or (np.diff(ends) < 0).any():
        raise ValueError("the index does not fit the ids")
    has_tokens = np.diff(ends, prepend=0) > 0
    return TokenFile(sized_array(path, f"<u{id_bytes}", 0, tokens), ends[has_tokens])
