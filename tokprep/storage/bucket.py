"""The requests that tokprep makes to a service that stores objects. A subclass makes them to one kind of service."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

Item = TypeVar("Item")

REQUESTS_AT_ONCE = 8


class Stat(NamedTuple):
    """What a listing says of an object."""

    size: int
    version: str  # It changes with the content, like an ETag. It is empty if this process has just written the object.
    modified: float | None = None  # In seconds since 1970.


class Versioned(NamedTuple):
    """The content of a small object, and its version."""

    content: bytes
    version: str


class Bucket(ABC):
    """The objects below one URL, by their names relative to it. `str` of a bucket gives that URL."""

    @abstractmethod
    def list_objects(self, prefix: str) -> dict[str, Stat]:
        """Return the objects whose names start with `prefix`."""

    @abstractmethod
    def get_object(self, name: str, span: range | None = None) -> Versioned | None:
        """Return an object or a range of its bytes, or None if it is missing."""

    @abstractmethod
    def put_object(self, name: str, content: bytes) -> None:
        """Write a small object."""

    @abstractmethod
    def put_object_if(self, name: str, content: bytes, version: str | None) -> str | None:
        """Write an object only if it still has this `version`. With None, write it only if it does not exist.

        Return its new version, or None if the condition did not hold.
        """

    @abstractmethod
    def upload(self, name: str, path: Path) -> None:
        """Write an object of any size from a file. It appears whole or not at all."""

    @abstractmethod
    def download(self, name: str, path: Path) -> None:
        """Copy an object of any size to a file, which appears whole or not at all."""

    @abstractmethod
    def delete_object(self, name: str) -> None:
        """Delete an object, if it exists."""


def in_parallel(request: Callable[[Item], object], items: Iterable[Item]) -> None:
    """Make a request for each item, several at a time."""
    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as threads:
        list(threads.map(request, items))
