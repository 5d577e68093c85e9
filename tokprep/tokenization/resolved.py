"""A resolved tokenizer: the files that `AutoTokenizer` has saved, and what the resolver has found out about them.

It lies in a folder of the cache, and each output has a copy. Using it needs no import of transformers, as a rule.
"""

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
RESOLVER_VERSION = 7
"""Raise this when the resolver would find other facts, so that cached ones are not used."""


class Facts(msgspec.Struct, kw_only=True):
    """What the resolver has found out about a tokenizer. Outputs store this, so a field's stored name cannot change."""

    hash: str  # A hash of everything that decides the ids.
    vocabulary_hash: str  # A hash of the map from ids to tokens alone.
    size: int  # The largest id, plus one.
    eos_id: int | None
    bos_id: int | None
    pad_id: int | None
    special_tokens: list[str]  # Without the extra tokens.
    extra_tokens: list[str]  # Those of `tokenizer.extra_tokens`.
    split_special_tokens: bool  # Whether a special token's text in a document is encoded as plain text.
    needs_transformers: bool  # Whether its class does more than tokenizer.json says.
    cleans_up_spaces: bool  # Whether transformers removes spaces before punctuation when it decodes.
    versions: dict[str, str]  # The versions of the libraries that were compared.
    commit: str | None = None  # The commit of its repository on the Hub.
    why_slow: str | None = None  # Why no fast engine may be used, or None if one may.
    missing_bytes: list[str] = []  # The single bytes for which a byte-level vocabulary has no token.
    # The code points on which the engines may differ, as half-open ranges.
    mismatched_ranges: list[tuple[int, int]] = msgspec.field(default=[], name="suspects")
    warning: str | None = None
    files: dict[str, str] = {}  # The checksum of each other file in the folder.
    # What it takes to get AutoTokenizer's ids, where loading tokenizer.json is not enough. Format 1 never has this.
    correction: Literal["scores", "transformers"] | msgspec.UnsetType = msgspec.UNSET
    why_slow_in_chat: str | msgspec.UnsetType = msgspec.UNSET  # Why the fast engine may not match special tokens.
    engine: str | msgspec.UnsetType = msgspec.UNSET  # The fast engine, if it is not gigatoken.
    library: str | msgspec.UnsetType = msgspec.UNSET  # The reference engine of a native file.
    pattern: str | msgspec.UnsetType = msgspec.UNSET  # The regular expression by which tiktoken splits words.

    @property
    def fast_engine(self) -> str:
        return self.engine or "gigatoken"

    @property
    def runs_transformers(self) -> bool:
        """Whether the reference engine has to encode with transformers, and not with `tokenizers` alone."""
        return self.needs_transformers or self.correction == "transformers"


@dataclass(frozen=True)
class Resolved:
    """A saved tokenizer's folder, with its facts."""

    folder: Path
    facts: Facts
    template_name: str | None = field(default=None, compare=False)  # The file or tokenizer with its chat template.

    @classmethod
    def open(cls, folder: Path) -> "Resolved":
        """Open a saved tokenizer. It is an error if a file is missing or damaged."""
        if resolved := cls.open_if_intact(folder):
            return resolved
        raise TokprepError(f"The tokenizer in {folder} is missing or damaged. Delete it and run the build command.")

    @classmethod
    def open_if_intact(cls, folder: Path) -> "Resolved | None":
        """Open a saved tokenizer, or return None if a file is missing or damaged."""
        try:
            facts = msgspec.json.decode((folder / FACTS).read_bytes(), type=Facts)
            is_intact = all(checksum(folder / Path(name).name) == expected for name, expected in facts.files.items())
        except (OSError, msgspec.DecodeError):
            return None
        return cls(folder, facts) if is_intact else None

    @property
    def paths(self) -> list[Path]:
        """The tokenizer's files. The facts come last, so a copy that was interrupted lacks them and does not open."""
        return [self.folder / Path(name).name for name in [*self.facts.files, FACTS]]

    def contents(self) -> Iterator[tuple[str, bytes]]:
        """Yield the name and the bytes of each file that a copy needs, in the order of `paths`."""
        yield from ((path.name, path.read_bytes()) for path in self.paths[:-1])
        yield FACTS, msgspec.json.encode(self.facts)

    @property
    def correction(self) -> str | None:
        """The correction that the facts name, or None. If there is one, `uncorrected` may give other ids."""
        return None if self.facts.correction is msgspec.UNSET else self.facts.correction

    @property
    def is_current(self) -> bool:
        """Whether the engines were compared in the versions that are installed now."""
        return self.facts.versions == library_versions(*self.facts.versions)

    def uncorrected(self) -> "Resolved":
        """Return the tokenizer as it encodes for an output of format 1."""
        return self._with(correction=msgspec.UNSET, why_slow_in_chat=msgspec.UNSET)

    def for_chat(self) -> "Resolved":
        """Return the tokenizer for a job with conversations. Its plain texts go to the same engine as those."""
        return self._with(why_slow=self.facts.why_slow or self.facts.why_slow_in_chat or None)

    def matching_special_tokens(self) -> "Resolved":
        """Return the tokenizer for a chat template's text. It gives special tokens their ids, and counts none."""
        return self._with(split_special_tokens=False, special_tokens=[])

    def _with(self, **facts: object) -> "Resolved":
        return replace(self, facts=msgspec.structs.replace(self.facts, **facts))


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
    """Return the installed versions of the libraries that every tokenizer depends on, and of `more`."""
    return {name: _version(name) for name in ("gigatoken", "tokenizers", "transformers", *more)}


@cache
def _version(library: str) -> str:
    try:
        return version(library)
    except PackageNotFoundError:
        return ""
