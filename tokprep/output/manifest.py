"""manifest.json says what a finished output holds. It is written last, so an output that has it is complete."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, TypeVar

import msgspec
import xxhash

from tokprep.errors import TokprepError, first_line
from tokprep.output.compat import Compat, is_too_new
from tokprep.storage.store import OutputStore

MANIFEST = "manifest.json"
CONFIG = "config.yaml"
SKIPPED = "skipped.log"
REMOVED = "removed.log"  # It is JSON Lines, under a name that no trainer's glob takes for a shard.
TOKENIZER = "tokenizer"

_UNSEALED = "0" * 16

Count = Annotated[int, msgspec.Meta(ge=0)]
Versioned = TypeVar("Versioned")


class File(msgspec.Struct):
    """The size in bytes and the checksum of a published file."""

    size: Count
    xxh3: str


class Shard(msgspec.Struct, kw_only=True):
    """One data file, with its sidecars."""

    split: str
    file: str
    index: str
    offset: Count | None  # The byte at which the ids start in the file. None if the format encodes them.
    length: Count  # In ids, with padding.
    padding: Count
    segments: Count
    documents: Count  # The documents that start in this shard.
    ids_xxh3: str  # The checksum of the bare ids, which is the same with any version of any library.
    files: dict[str, File]  # The data file, any others that the format adds, and the sidecars.
    counts: dict[str, int] = {}
    source: str | msgspec.UnsetType = msgspec.UNSET  # With `val_per_source`, the source that this shard validates.

    @property
    def set_name(self) -> str:
        """The set that a trainer reads it in: train, val, or val_SOURCE."""
        return f"{self.split}_{self.source}" if self.source else self.split

    @property
    def stem(self) -> str:
        """Its name without an extension, from which the names of its sidecars follow."""
        return self.index.removeprefix("index/").removesuffix(".segments")

    @property
    def size(self) -> int:
        """The size of the data file in bytes."""
        return self.files[self.file].size


class Split(msgspec.Struct, kw_only=True):
    """The totals of the training or the validation shards."""

    tokens: int
    documents: int
    padding: int
    rows: int | None


class InputFile(msgspec.Struct, omit_defaults=True):
    """A file from which the output was made."""

    path: str
    size: int
    copy_of: str = ""  # It is cut into the same units as the file named here, as when an output is reproduced.


class Kind(msgspec.Struct):
    """How many files of one kind a source has, and how many documents were read from them."""

    files: int
    documents: int  # With those that a transform has removed, but without `SourceReport.skipped_documents`.


class Scores(msgspec.Struct):
    """The scores that a transform has given to the documents which reached it."""

    threshold: float  # The lowest with which a document stays.
    histogram: list[int]  # The documents in each of some equal bins from 0 to 1.


class SourceReport(msgspec.Struct, kw_only=True, omit_defaults=True):
    """What became of one source."""

    name: str
    commit: str | None
    inputs: tuple[int, int]  # A half-open range of the manifest's inputs.
    tokens: int  # The tokens that reached the packer for the training split.
    share: float
    epochs: float | None  # None if its end was not reached.
    read: dict[str, int]
    skipped: dict[str, int]
    passed_over: list[str]  # Files that were found, but are not data.
    other_splits: list[str] = []
    kinds: dict[str, Kind] = {}
    fields: list[str] = []  # The fields that held the text.
    unused: list[str] = []  # The fields of conversations, and the keys of their messages, that were not used.
    removed: dict[str, int] = {}  # Documents, for each transform that applies to it.
    changed: dict[str, int] = {}  # Documents that were kept, for each transform that changed some.
    rules: dict[str, dict[str, int]] = {}  # The removed documents by rule, for each transform that has named some.
    scores: dict[str, Scores] = {}  # For each transform that gives scores.

    @property
    def documents_before_transforms(self) -> int:
        """The documents that reached the transforms, including those that were then too long for a row."""
        return self.read["documents"] + sum(self.removed.values()) + self.skipped.get("too_long", 0)

    @property
    def skipped_documents(self) -> int:
        """The valid documents that were read and then skipped. The counts in `kinds` leave them out.

        Those that are `held_out` are not among them, as the partition that writes the validation set counts them.
        """
        return sum(self.skipped.get(reason, 0) for reason in ("untrained", "too_long", "earlier"))


class TokenizerReport(msgspec.Struct, kw_only=True):
    """The tokenizer with which the output was made, and how documents were framed."""

    name: str
    commit: str | None
    hash: str
    vocabulary_hash: str
    size: int
    eos_id: int | None
    bos_id: int | None
    pad_id: int
    add_bos: bool
    add_eos: bool
    eos_first: bool  # The sink has moved each EOS to the front of its document.
    chat_template: str | msgspec.UnsetType = msgspec.UNSET  # The template's hash, if there are conversations.
    chat_date: str | msgspec.UnsetType = msgspec.UNSET  # The date that the template is given, if it asks for one.


class Rule(msgspec.Struct, frozen=True):
    """A hold-out rule: the seed and the fraction that decide which documents are held out for validation."""

    seed: int
    fraction: float

    @classmethod
    def of(cls, config: Mapping[str, Any], after: Sequence["Earlier"]) -> "Rule":
        """Return a job's rule. Its seed is `val_seed`, or else that of an earlier output's rule, or else `seed`."""
        seeds = [config.get("val_seed"), *(rule.seed for earlier in after for rule in earlier.rules), config["seed"]]
        return cls(next(seed for seed in seeds if seed is not None), config["val_fraction"])


class Earlier(msgspec.Struct):
    """An output that a job comes `after`."""

    path: str
    fingerprint: str  # It identifies the ids that the output had when the job began.
    rules: list[Rule]  # Its own hold-out rule, and those of the outputs that it came after.
    by_ids: bool  # Whether documents have to be compared by their ids, and not only by the hashes of their text.


class Generation(msgspec.Struct):
    """A set of files that `grow=true` has added, and how the output stood before."""

    first_input: int
    limits: dict[str, int | None]  # The config's limits.
    used: dict[str, int]  # How much of each limit was used.
    shards: dict[str, int]  # The next shard's number, by split.


class Manifest(msgspec.Struct, kw_only=True):
    """The content of manifest.json. docs/reference/outputs.md describes each field."""

    format_version: int
    format: str
    dtype: Literal["uint16", "uint32", "int32", "int64"]
    tokens: int
    documents: int
    seq_len: Count | None
    row_tokens: Count | None
    splits: dict[str, Split]
    skipped: dict[str, int]  # Records, by reason.
    dropped: dict[str, int]  # Tokens, by reason.
    counts: dict[str, int]
    stopped_by: str | None  # The limit that cut the source short.
    warnings: list[str]
    tokenizer: TokenizerReport
    engine: str
    versions: dict[str, str]
    sources: list[SourceReport]
    config: dict[str, Any]
    identity: dict[str, Any]
    shards: list[Shard]
    other_files: dict[str, File]
    inputs: list[InputFile]
    after: list[Earlier] | msgspec.UnsetType = msgspec.UNSET
    generations: list[Generation] | msgspec.UnsetType = msgspec.UNSET
    xxh3: str = _UNSEALED  # The checksum of this file, taken with zeros in this field.

    @classmethod
    def read(cls, store: OutputStore) -> "Manifest | None":
        """Return an output's manifest, or None if it has none."""
        return read_versioned(store, MANIFEST, cls, "Choose another folder, or move the file away")

    def encode(self) -> bytes:
        """Return the file's content, sealed with its own checksum."""
        content = msgspec.json.format(msgspec.json.encode(msgspec.structs.replace(self, xxh3=_UNSEALED))) + b"\n"
        return _replace_last(content, _UNSEALED, xxhash.xxh3_64_hexdigest(content))

    def is_sealed(self, content: bytes) -> bool:
        """Return whether the bytes from which this was read are as they were written."""
        return xxhash.xxh3_64_hexdigest(_replace_last(content, self.xxh3 or _UNSEALED, _UNSEALED)) == self.xxh3

    @property
    def compat(self) -> Compat:
        return Compat.of(self.format_version)

    @property
    def rule(self) -> Rule:
        return Rule.of(self.config, self.after or ())

    def seed_of(self, shard: Shard) -> int:
        """Return the seed with which a shard's transforms ran. With `val_per_source`, val has the hold-out rule's."""
        has_own_set = shard.split == "val" and self.config.get("val_per_source")
        return self.rule.seed if has_own_set else self.config["seed"]

    @property
    def sets(self) -> dict[str, list[Shard]]:
        """The shards that a trainer reads together, by `Shard.set_name`."""
        sets: dict[str, list[Shard]] = {}
        for shard in self.shards:
            sets.setdefault(shard.set_name, []).append(shard)
        return sets

    @property
    def validated_sources(self) -> list[str]:
        """The sources of a mix that have a validation set of their own."""
        return list(dict.fromkeys(shard.source for shard in self.shards if shard.source))

    @property
    def has_mask(self) -> bool:
        return "trained" in self.counts

    @property
    def mirrors_inputs(self) -> bool:
        """Whether each shard is named after an input."""
        return bool(self.config["per_file"])

    @property
    def files(self) -> dict[str, File]:
        """Every published file except for the manifest itself."""
        return {name: file for shard in self.shards for name, file in shard.files.items()} | self.other_files


def _replace_last(content: bytes, old: str, new: str) -> bytes:
    return new.encode().join(content.rsplit(old.encode(), 1))


class TooNew(TokprepError):
    """A later release has written the output."""


class _VersionOnly(msgspec.Struct):
    format_version: int


def read_versioned(store: OutputStore, name: str, struct: type[Versioned], remedy: str) -> Versioned | None:
    """Read a JSON file that has a `format_version`, or return None if it is missing.

    If the file is damaged, the error's message ends with `remedy`.
    """
    try:
        content = store.read(name)
        version = msgspec.json.decode(content, type=_VersionOnly).format_version
        if is_too_new(version):
            raise TooNew(f"{store}/{name} has format version {version}, which a later tokprep wrote. Upgrade tokprep.")
        return msgspec.json.decode(content, type=struct)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, RecursionError) as error:
        raise TokprepError(f"{store}/{name} is damaged or not tokprep's ({first_line(error)}). {remedy}.") from None
