"""The transform `domains`, which removes the pages of listed web sites."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from dataclasses import field as setting
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

import numpy as np
import xxhash

from tokprep.errors import TokprepError, few
from tokprep.settings import PATHS, TEXT
from tokprep.storage.discovery import Paths
from tokprep.tables import Array
from tokprep.transforms import assets
from tokprep.transforms.base import Context, Transform
from tokprep.transforms.documents import Documents

_DOMAIN = re.compile(r"[\w.-]+")
_LINES_BYTES = 1 << 20


@dataclass(kw_only=True)
class Domains(Transform):
    """Remove each document whose URL has a listed domain as its host, or as a parent of its host.

    Args:
        path: A text file or a URL of one, or a list of those, with a domain on each line. "#" starts a comment.
        field: The field that holds a document's URL. It has to be in `source.keep`.
        sources: In a mix, the names of the sources to which this applies. By default, it applies to all.

    Examples:
        >>> opted_out = Domains(path="opted_out.txt", field="meta.url")
    """

    path: Paths = setting(metadata=PATHS)
    field: str = setting(default="url", metadata=TEXT)

    name = "domains"

    def __post_init__(self) -> None:
        super().__post_init__()
        locations = self.path if isinstance(self.path, list | tuple) else [self.path]
        self.path = self._locations = [assets.clean_location("transform.domains.path", item) for item in locations]
        self.field = str(self.field)
        self._hashes: Array = np.empty(0, np.uint64)  # Of the domains, sorted. `prepared` sets this.

    @property
    def needed_fields(self) -> Sequence[str]:
        return [self.field] if self._locations else []

    def contents(self) -> str:
        return ",".join(map(assets.content_hash, self._files()))

    def prepared(self, context: Context) -> Self:
        ready = copy(self)
        blocks = [block for path in self._files() for block in ready._read_hashes(path)]
        ready._hashes = np.concatenate([np.empty(0, np.uint64), *blocks])
        ready._hashes.sort()
        return ready

    def apply(self, documents: Documents) -> None:
        if not len(self._hashes):
            return
        domains_of_each = [_host_and_parents(fields.get(self.field)) for fields in documents.fields()]
        hashes = _hashes([domain for domains in domains_of_each for domain in domains])
        is_listed = self._hashes.take(self._hashes.searchsorted(hashes), mode="clip") == hashes
        indexes = np.repeat(np.arange(len(documents)), list(map(len, domains_of_each)))
        documents.remove(np.unique(indexes[is_listed]))

    def explain(self, match: int, rule: str) -> tuple[str, None]:
        return f"the domain of its {self.field} is listed", None

    def _files(self) -> list[Path]:
        return [assets.local_file(self.key("path"), location) for location in self._locations]

    def _read_hashes(self, path: Path) -> Iterator[Array]:
        """Yield the hashes of a file's domains, a block at a time. Millions of strings would take far more room."""
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            while lines := file.readlines(_LINES_BYTES):
                entries = list(filter(None, (line.partition("#")[0].strip() for line in lines)))
                if not _DOMAIN.fullmatch("".join(entries) or "-"):
                    wrong = next(entry for entry in entries if not _DOMAIN.fullmatch(entry))
                    raise TokprepError(
                        f"{self.key('path')}: {path} has the line '{few([wrong[:80]])}', which is no domain. "
                        "Give uncompressed text with one domain on each line, such as example.org."
                    )
                yield _hashes(list(map(_standard_form, entries)))


def _host_and_parents(url: object) -> list[str]:
    """Return the domains that would block a URL. Anything that is no URL has none.

    >>> _host_and_parents("https://me@WWW.Example.org:80/a"), _host_and_parents("example.org/a")
    (['www.example.org', 'example.org', 'org'], ['example.org', 'org'])
    """
    if not isinstance(url, str):
        return []
    try:
        host = urlsplit(url if re.match(r"\s*([\w+.-]+:)?//", url) else f"//{url}").hostname
    except ValueError:
        return []
    labels = _standard_form(host).split(".")[-127:] if host else []  # DNS allows no more.
    return [".".join(labels[first:]) for first in range(len(labels))]


def _standard_form(domain: str) -> str:
    """Return a domain in lower case and in ASCII, without dots at its ends."""
    domain = domain.strip(".").lower()
    if not domain.isascii():
        with suppress(UnicodeError):
            return domain.encode("idna").decode()
    return domain


def _hashes(domains: list[str]) -> Array:
    return np.fromiter(map(xxhash.xxh3_64_intdigest, map(str.encode, domains)), np.uint64, len(domains))
