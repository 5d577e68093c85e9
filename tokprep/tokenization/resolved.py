"""A tokenizer as `AutoTokenizer` built it, saved in a folder that can be used without importing transformers."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Literal

import msgspec

from tokprep.errors import FULL, TokprepError
from tokprep.hashing import checksum
from tokprep.settings import cache_root

CANNOT_WRITE = (*FULL, errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST, errno.ENOENT)
FACTS = "tokprep.json"
RESOLVER_VERSION = 5
"""Raise this when the resolver would come to other facts, so that cached ones are not used."""


class Facts(msgspec.Struct, kw_only=True):
    """What the resolver found out."""

    hash: str  # of everything that decides the ids
    vocabulary_hash: str  # of the map from ids to tokens alone
    size: int  # the largest id, plus one
    eos_id: int | None
    bos_id: int | None
    pad_id: int | None
    special_tokens: list[str]  # the extra tokens aside
    extra_tokens: list[str]
    split_special_tokens: bool
    needs_transformers: bool  # its class does more than tokenizer.json says
    cleans_up_spaces: bool  # when it decodes
    versions: dict[str, str]
    commit: str | None = None
    why_slow: str | None = None  # None if a fast engine may be used
    missing_bytes: list[str] = []  # byte-level tokens that the vocabulary lacks
    suspects: list[tuple[int, int]] = []  # ranges of code points on which the engines may differ
    warning: str | None = None
    files: dict[str, str] = {}  # checksums
    # What it takes to get AutoTokenizer's ids, where loading tokenizer.json is not enough. Format 1 never has one.
    correction: Literal["scores", "transformers"] | msgspec.UnsetType = msgspec.UNSET
    why_slow_in_chat: str | msgspec.UnsetType = msgspec.UNSET  # if only matching special tokens rules that engine out
    engine: str | msgspec.UnsetType = msgspec.UNSET  # the fast one, if it is not gigatoken
    library: str | msgspec.UnsetType = msgspec.UNSET  # the reference engine of a native file
    pattern: str | msgspec.UnsetType = msgspec.UNSET  # for tiktoken

    @property
    def fast_engine(self) -> str:
        return self.engine or "gigatoken"

    @property
    def runs_transformers(self) -> bool:
        return self.needs_transformers or self.correction == "transformers"


@dataclass(frozen=True)
class Resolved:
    folder: Path
    facts: Facts
    template_name: str | None = field(default=None, compare=False)  # The file or tokenizer with its chat template.

    @classmethod
    def open(cls, folder: Path) -> "Resolved":
        if resolved := cls.open_if_sound(folder):
            return resolved
        raise TokprepError(f"The tokenizer in {folder} is missing or damaged. Delete it and run the build command.")

    @classmethod
    def open_if_sound(cls, folder: Path) -> "Resolved | None":
        try:
            facts = msgspec.json.decode((folder / FACTS).read_bytes(), type=Facts)
            sound = all(checksum(folder / Path(name).name) == expected for name, expected in facts.files.items())
        except (OSError, msgspec.DecodeError):
            return None
        return cls(folder, facts) if sound else None

    @property
    def paths(self) -> list[Path]:
        """Its files. The facts vouch for the others, so they come last."""
        return [self.folder / Path(name).name for name in [*self.facts.files, FACTS]]

    def contents(self) -> Iterator[tuple[str, bytes]]:
        """The names and bytes of a copy, in the order of `paths`."""
        yield from ((path.name, path.read_bytes()) for path in self.paths[:-1])
        yield FACTS, msgspec.json.encode(self.facts)

    @property
    def correction(self) -> str | None:
        """If there is one, `uncorrected` may give other ids."""
        return None if self.facts.correction is msgspec.UNSET else self.facts.correction

    def uncorrected(self) -> "Resolved":
        """The tokenizer as it encodes for a folder of format 1."""
        return self._with(correction=msgspec.UNSET, why_slow_in_chat=msgspec.UNSET)

    def for_chat(self) -> "Resolved":
        """The tokenizer of a job with conversations. Its plain texts go to the same engine as those."""
        return self._with(why_slow=self.facts.why_slow or self.facts.why_slow_in_chat or None)

    def matching_special_tokens(self) -> "Resolved":
        """For the text of a chat template, in which they are nothing to count."""
        return self._with(split_special_tokens=False, special_tokens=[])

    def _with(self, **facts: object) -> "Resolved":
        return replace(self, facts=msgspec.structs.replace(self.facts, **facts))

    @property
    def is_current(self) -> bool:
        """Whether the engines were compared in the versions that are installed now."""
        return self.facts.versions == library_versions(*self.facts.versions)


@contextmanager
def writing_to_cache() -> Iterator[None]:
    """Turn a failure to write within the tokenizer cache, or to create its folder, into advice on how to move it."""
    try:
        yield
    except OSError as error:
        root = cache_root()
        path = Path(error.filename or root)
        if error.errno in CANNOT_WRITE and (path.is_relative_to(root) or root.is_relative_to(path)):
            raise cache_error(error, "the tokenizer cache", root, "TOKPREP_CACHE") from error
        raise


def cache_error(error: OSError, cache_name: str, folder: Path, variable: str) -> TokprepError:
    """Say that a cache cannot be written. An environment variable moves it, and no key of the config."""
    problem = "There is no room in" if error.errno in FULL else "Cannot write to"
    return TokprepError(
        f"{problem} {cache_name}, {folder} ({error.strerror}). "
        f"Move it to a folder that you can write to with `export {variable}=FOLDER`, then run the command again."
    )


def library_versions(*more: str) -> dict[str, str]:
    """Of the libraries that have a say in every tokenizer, and of some more."""
    return {name: _version(name) for name in ("gigatoken", "tokenizers", "transformers", *more)}


@cache
def _version(library: str) -> str:
    try:
        return version(library)
    except PackageNotFoundError:
        return ""
