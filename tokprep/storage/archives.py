"""The members of tar and zip files, without unpacking them to disk."""

import io
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import lru_cache, partial
from typing import IO, Any, cast

from tokprep.errors import first_line
from tokprep.inputs import Damage
from tokprep.storage import streams
from tokprep.storage.file_names import LINK_MARK, archive_type, natural_key

_RECORD_BITS = 40
MOST_MEMBERS = (1 << 63 - _RECORD_BITS) - 2

_MAX_HEADER_BYTES = 1 << 20  # All headers of one tar member together.
_MAX_NAME_LENGTH = 4096
_MAX_UNPACKED_AT_ONCE = 256 << 20

Member = tuple[int, str, int, Callable[[], IO[bytes]]]
"""Its number from 1, its name, its size, and how to open it."""

_FAILURES = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError, ValueError)


def in_member(member: int, record: int) -> int:
    """A record's number in an archive also tells its member."""
    return member << _RECORD_BITS | record


def member_of(record: int) -> tuple[int, int]:
    """The member, or 0 outside archives, and the record in it."""
    return divmod(record, 1 << _RECORD_BITS)


def members(file: IO[bytes], name: str) -> Iterator[Member]:
    """The files: a zip's in natural order, and a tar's as they come. Each can be opened until the next.

    Where the archive is damaged, this raises `Damage`; so does reading a damaged member.
    """
    with _as_damage(f"the {archive_type(name)} is damaged or cut off", ", so the rest is lost"):
        found = _in_zip(file) if archive_type(name) == "zip" else _in_tar(file)
        for number, (member, size, opener) in enumerate(found, 1):
            yield number, member.removeprefix("./"), size, partial(cast(Any, _Content), opener)


@lru_cache(256)
def name_of_member(path: str, member: int) -> str | None:
    with suppress(OSError, Damage), open(path, "rb") as file:
        return next((name for number, name, _, _ in members(file, path) if number == member), None)
    return None


def _in_zip(file: IO[bytes]) -> Iterator[tuple[str, int, Any]]:
    archive = zipfile.ZipFile(file)
    for info in sorted(archive.infolist(), key=lambda info: natural_key(info.filename)):
        if not info.is_dir():
            yield info.filename, info.file_size, partial(_open_in_zip, archive, info)


def _open_in_zip(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> IO[bytes]:
    """Open a member, unless reading one block of it would unpack too much.

    With bzip2 and LZMA, zipfile unpacks all the compressed bytes that it reads, however large the result is.
    """
    if info.compress_type in (zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA):
        blocks = max(info.compress_size // streams.BLOCK_BYTES, 1)
        if info.file_size // blocks > _MAX_UNPACKED_AT_ONCE:
            raise Damage(f"its {info.compress_size:,} bytes unpack to {info.file_size:,} at once; unpack the zip first")
    return archive.open(info)


def _in_tar(file: IO[bytes]) -> Iterator[tuple[str, int, Any]]:
    file.seek(0)
    head = file.read(streams.HEAD_BYTES)
    file.seek(0)
    content: Any = streams.as_file(streams.decompressed(file, head)) if streams.is_compressed(head) else file
    # Zeros are passed over, so that tars which were joined with `cat` are read to the end.
    archive: Any = _Tar(fileobj=content, tarinfo=_StrictHeader, ignore_zeros=True, errors="replace")
    while info := archive.next():
        archive.members.clear()
        if info.isreg():
            yield info.name, info.size, partial(archive.extractfile, info)
        elif not info.isdir():
            yield info.name + LINK_MARK, 0, io.BytesIO


class _Tar(tarfile.TarFile):
    has_end_mark = False


class _StrictHeader(tarfile.TarInfo):
    """A member's header that is checked more strictly than tarfile does.

    tarfile silently takes a damaged or missing header for the archive's end, and it trusts any size that one declares.
    """

    @classmethod
    def fromtarfile(cls, archive: Any) -> Any:
        file = archive.fileobj
        if not isinstance(file, _HeaderReader):  # A header that follows an extended one shares its limit.
            archive.fileobj = _HeaderReader(file, archive.pax_headers)
        try:
            info = super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if isinstance(error, tarfile.EOFHeaderError):  # type: ignore[attr-defined]
                archive.has_end_mark = True
            elif not (archive.has_end_mark and isinstance(error, tarfile.EmptyHeaderError)):  # type: ignore[attr-defined]
                raise tarfile.ReadError(str(error)) from None
            raise
        finally:
            archive.fileobj = file
        if len(info.name) > _MAX_NAME_LENGTH:
            raise tarfile.ReadError(f"a member's name has over {_MAX_NAME_LENGTH:,} characters")
        if info.size < 0:
            raise tarfile.ReadError("a member has a negative size")
        archive.has_end_mark = False
        return info


class _HeaderReader:
    """Stands in for a tar file while one member's headers are parsed, and refuses to read more than the limit."""

    def __init__(self, file: IO[bytes], global_headers: dict[str, str]) -> None:
        self._file = file
        self._bytes_left = _MAX_HEADER_BYTES - sum(len(key) + len(value) for key, value in global_headers.items())

    def read(self, size: int) -> bytes:
        if not 0 <= size <= self._bytes_left:
            raise tarfile.ReadError(f"a member's headers declare over {_MAX_HEADER_BYTES:,} bytes")
        self._bytes_left -= size
        return self._file.read(size)

    def tell(self) -> int:
        return self._file.tell()


class _Content(io.RawIOBase):
    """A member, whose library's errors are `Damage`."""

    def __init__(self, opener: Callable[[], IO[bytes]]) -> None:
        with self._guard():
            self._file = opener()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        with self._guard():
            return self._file.seek(offset, whence)

    def read(self, size: int = -1) -> bytes:
        with self._guard():
            return self._file.read(size)

    def _guard(self) -> AbstractContextManager[None]:
        return _as_damage("the member is damaged, cut off or encrypted")


@contextmanager
def _as_damage(cause: str, consequence: str = "") -> Iterator[None]:
    try:
        yield
    except _FAILURES as error:
        raise Damage(f"{cause} ({first_line(error)}){consequence}") from None
