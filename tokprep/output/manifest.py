"""manifest.json: what a finished output holds. It is written last, and means "complete"."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec
import xxhash

from tokprep.errors import TokprepError, first_line
from tokprep.output.compat import FORMAT_VERSION, Compat

MANIFEST = "manifest.json"
CONFIG = "config.yaml"
SKIPPED = "skipped.log"
REMOVED = "removed.log"  # JSON Lines, under a name that no trainer's glob takes for a shard
TOKENIZER = "tokenizer"
HASHES = "hashes"  # a suffix
_UNSEALED = "0" * 16

Count = Annotated[int, msgspec.Meta(ge=0)]
Stored = TypeVar("Stored")


class File(msgspec.Struct):
    size: Count
    xxh3: str


class Shard(msgspec.Struct, kw_only=True):
    split: str
    file: str
    index: str
    offset: Count | None  # of the ids in the file, in bytes; None if they are encoded
    length: Count  # in ids, with padding
    padding: Count
    segments: Count
    documents: Count  # that start in it
    ids_xxh3: str  # of the ids as `dtype`, which is the same in any version of any library
    files: dict[str, File]  # the two above, and any that the format adds
    counts: dict[str, int] = {}
    source: str | msgspec.UnsetType = msgspec.UNSET  # of a mix, if this is of its own validation set

    @property
    def set_name(self) -> str:
        """train, val, or val_SOURCE"""
        return f"{self.split}_{self.source}" if self.source else self.split

    @property
    def stem(self) -> str:
        """Its name without an extension, from which the names of its sidecars follow."""
        return self.index.removeprefix("index/").removesuffix(".segments")

    @property
    def hashes(self) -> str | None:
        """The file with a hash of each segment's document, as that was read. Format 1 has none."""
        return name if (name := self.index.removesuffix("segments") + HASHES) in self.files else None

    @property
    def mask(self) -> str | None:
        """The file with a byte for each id, 1 if it is trained. Only an output with conversations has those."""
        return next((name for name in self.files if name.endswith(".mask")), None) if "trained" in self.counts else None

    @property
    def size(self) -> int:
        """Of the data file."""
        return self.files[self.file].size


class Split(msgspec.Struct, kw_only=True):
    tokens: int
    documents: int
    padding: int
    rows: int | None


class InputFile(msgspec.Struct, omit_defaults=True):
    path: str
    size: int
    copy_of: str = ""  # the input of a reproduced output like which it was cut


class Kind(msgspec.Struct):
    files: int
    documents: int  # that were read


class SourceReport(msgspec.Struct, kw_only=True, omit_defaults=True):
    name: str
    commit: str | None
    inputs: tuple[int, int]  # a half-open range of the manifest's inputs
    tokens: int  # that reached the packer for the training split
    share: float
    epochs: float | None  # None if its end was not reached
    read: dict[str, int]
    skipped: dict[str, int]
    passed_over: list[str]
    other_splits: list[str] = []
    kinds: dict[str, Kind] = {}  # of file
    fields: list[str] = []  # that held the text
    removed: dict[str, int] = {}  # documents, by each transform that applies to it
    changed: dict[str, int] = {}  # of those that were kept


class TokenizerReport(msgspec.Struct, kw_only=True):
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
    eos_first: bool  # the sink has moved each EOS to the front of its document
    # Only if there are conversations: a hash of the template, and the date that it is told, should it ask.
    chat_template: str | msgspec.UnsetType = msgspec.UNSET
    chat_date: str | msgspec.UnsetType = msgspec.UNSET


class Rule(msgspec.Struct, frozen=True):
    """Which documents are held out for validation."""

    seed: int
    fraction: float

    @classmethod
    def of(cls, config: Mapping[str, Any], after: Sequence["Earlier"]) -> "Rule":
        seeds = [config.get("val_seed"), *(rule.seed for earlier in after for rule in earlier.rules), config["seed"]]
        return cls(next(seed for seed in seeds if seed is not None), config["val_fraction"])


class Earlier(msgspec.Struct):
    """An output that a job comes `after`."""

    path: str
    fingerprint: str  # of its ids
    rules: list[Rule]  # its own, and those that it has kept to
    by_ids: bool  # whether documents have to be compared by their ids


class Generation(msgspec.Struct):
    """Files that `grow=true` has added, and how the output stood before."""

    first_input: int
    limits: dict[str, int | None]  # of the config
    used: dict[str, int]  # of each limit
    shards: dict[str, int]  # the next number, by split


class Manifest(msgspec.Struct, kw_only=True):
    format_version: int
    format: str
    dtype: Literal["uint16", "uint32", "int32", "int64"]
    tokens: int
    documents: int
    seq_len: Count | None
    row_tokens: Count | None
    splits: dict[str, Split]
    skipped: dict[str, int]  # records
    dropped: dict[str, int]  # tokens
    counts: dict[str, int]
    stopped_by: str | None  # the limit that cut the source short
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
    xxh3: str = _UNSEALED  # of this file, with zeros here

    @classmethod
    def load(cls, folder: Path) -> "Manifest | None":
        return load_versioned(folder / MANIFEST, cls, "Choose another folder, or move the file away")

    def encode(self) -> bytes:
        content = msgspec.json.format(msgspec.json.encode(msgspec.structs.replace(self, xxh3=_UNSEALED))) + b"\n"
        return _replace_last(content, _UNSEALED, xxhash.xxh3_64_hexdigest(content))

    def is_sealed(self, content: bytes) -> bool:
        """Whether the bytes from which this was loaded are as they were written."""
        return xxhash.xxh3_64_hexdigest(_replace_last(content, self.xxh3 or _UNSEALED, _UNSEALED)) == self.xxh3

    @property
    def compat(self) -> Compat:
        return Compat.of(self.format_version)

    def seed_of(self, shard: Shard) -> int:
        """Return the seed with which a shard's transforms ran. A source's own validation set has the rule's."""
        has_own_set = shard.split == "val" and self.config.get("val_per_source")
        return self.rule.seed if has_own_set else self.config["seed"]

    @property
    def rule(self) -> Rule:
        return Rule.of(self.config, self.after or ())

    @property
    def sets(self) -> dict[str, list[Shard]]:
        """The shards that a trainer takes together, by `Shard.set_name`."""
        found: dict[str, list[Shard]] = {}
        for shard in self.shards:
            found.setdefault(shard.set_name, []).append(shard)
        return found

    @property
    def validated_sources(self) -> list[str]:
        """Those of a mix that have a validation set of their own."""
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
        return {name: file for shard in self.shards for name, file in shard.files.items()} | self.other_files


def _replace_last(content: bytes, old: str, new: str) -> bytes:
    return new.encode().join(content.rsplit(old.encode(), 1))


class TooNew(TokprepError):
    pass


class _Versioned(msgspec.Struct):
    format_version: int


def load_versioned(path: Path, kind: type[Stored], remedy: str) -> Stored | None:
    try:
        content = path.read_bytes()
        if (version := msgspec.json.decode(content, type=_Versioned).format_version) > FORMAT_VERSION:
            raise TooNew(f"{path} has format version {version}, which a later tokprep wrote. Upgrade tokprep.")
        return msgspec.json.decode(content, type=kind)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, RecursionError) as error:
        raise TokprepError(f"{path} is damaged or not tokprep's ({first_line(error)}). {remedy}.") from None
