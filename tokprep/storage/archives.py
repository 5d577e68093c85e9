"""Opening the members of tar and zip files, without unpacking them to disk.

`sources/readers/archives.py` chooses among the members and parses them. The index stores a record of an archive as one
number that also tells its member, and this module packs and unpacks those numbers.
"""

import io
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import lru_cache, partial
from typing import IO, Any, NamedTuple, cast

from tokprep.errors import first_line
from tokprep.inputs import Damage
from tokprep.storage import streams
from tokprep.storage.file_names import LINK_MARK, archive_type, natural_key

_RECORD_BITS = 40  # These low bits hold a record's position in its member. The bits above hold the member's number.
MAX_MEMBERS = (1 << (63 - _RECORD_BITS)) - 2

_MAX_HEADER_BYTES = 1 << 20  # All headers of one tar member together.
_MAX_NAME_LENGTH = 4096
_MAX_UNPACKED_AT_ONCE = 256 << 20
_LIBRARY_ERRORS = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError, ValueError)


class Member(NamedTuple):
    """A file in an archive."""

    number: int  # Counted from 1.
    name: str
    size: int  # In bytes, unpacked.
    open: Callable[[], IO[bytes]]  # Works only until the next member is taken.


def in_member(member: int, record: int) -> int:
    """Combine a member's number and a record's number within that member into one number.

    >>> member_of(in_member(3, 7))
    (3, 7)
    """
    return member << _RECORD_BITS | record


def member_of(record: int) -> tuple[int, int]:
    """Undo `in_member`: return the member's number, which is 0 outside archives, and the record's number in it."""
    return divmod(record, 1 << _RECORD_BITS)


def members(file: IO[bytes], name: str) -> Iterator[Member]:
    """Yield the files of the archive called `name`: a zip's in natural order, and a tar's in the stored order.

    This raises `Damage` where the archive is damaged. So does reading a damaged member.
    """
    kind = archive_type(name)
    with _errors_as_damage(f"the {kind} is damaged or cut off", ", so the rest is lost"):
        for member in _zip_members(file) if kind == "zip" else _tar_members(file):
            open_member = partial(cast(Any, _MemberFile), member.open)
            yield Member(member.number, member.name.removeprefix("./"), member.size, open_member)


@lru_cache(256)
def name_of_member(path: str, number: int) -> str | None:
    """Look up a member's name in a local archive. Return None if the archive cannot be read that far."""
    with suppress(OSError, Damage), open(path, "rb") as file:
        for member in members(file, path):
            if member.number == number:
                return member.name
    return None


def _zip_members(file: IO[bytes]) -> Iterator[Member]:
    archive = zipfile.ZipFile(file)
    infos = [info for info in archive.infolist() if not info.is_dir()]
    infos.sort(key=lambda info: natural_key(info.filename))
    for number, info in enumerate(infos, 1):
        yield Member(number, info.filename, info.file_size, partial(_open_in_zip, archive, info))


def _open_in_zip(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> IO[bytes]:
    """Open a member, unless reading one block of it would unpack too much.

    With bzip2 and LZMA, zipfile unpacks all the compressed bytes that it reads, however large the result is.
    """
    if info.compress_type in (zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA):
        blocks = max(info.compress_size // streams.BLOCK_BYTES, 1)
        if info.file_size // blocks > _MAX_UNPACKED_AT_ONCE:
            raise Damage(f"its {info.compress_size:,} bytes unpack to {info.file_size:,} at once; unpack the zip first")
    return archive.open(info)


def _tar_members(file: IO[bytes]) -> Iterator[Member]:
    file.seek(0)
    head = file.read(streams.HEAD_BYTES)
    file.seek(0)
    content: Any = streams.as_file(streams.decompressed(file, head)) if streams.is_compressed(head) else file
    # With `ignore_zeros`, tars that were joined with `cat` are read to the end.
    archive: Any = _Tar(fileobj=content, tarinfo=_StrictHeader, ignore_zeros=True, errors="replace")
    number = 0
    while info := archive.next():
        archive.members.clear()  # tarfile would keep every header in memory.
        if info.isdir():
            continue
        number += 1
        if info.isreg():
            yield Member(number, info.name, info.size, partial(archive.extractfile, info))
        else:
            yield Member(number, info.name + LINK_MARK, 0, io.BytesIO)


class _Tar(tarfile.TarFile):
    has_end_mark = False  # The last block that was read is all zeros, so the file may end here.


class _StrictHeader(tarfile.TarInfo):
    """A member's header that is checked more strictly than tarfile does.

    tarfile silently takes a damaged or missing header for the archive's end, and it trusts any size that one declares.
    """

    @classmethod
    def fromtarfile(cls, archive: Any) -> Any:
        file = archive.fileobj
        # After an extended header, tarfile calls this again for the next one. Both count towards one size limit.
        if not isinstance(file, _HeaderReader):
            archive.fileobj = _HeaderReader(file, archive.pax_headers)
        try:
            info = super().fromtarfile(archive)
        except tarfile.EOFHeaderError:  # type: ignore[attr-defined]
            archive.has_end_mark = True
            raise
        except tarfile.HeaderError as error:
            is_end_of_file = isinstance(error, tarfile.EmptyHeaderError)  # type: ignore[attr-defined]
            if is_end_of_file and archive.has_end_mark:
                raise
            raise tarfile.ReadError(str(error)) from None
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


class _MemberFile(io.RawIOBase):
    """An open member, which raises `Damage` in place of the errors of tarfile, zipfile and the decompressors."""

    def __init__(self, open_member: Callable[[], IO[bytes]]) -> None:
        with self._guard():
            self._file = open_member()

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
        return _errors_as_damage("the member is damaged, cut off or encrypted")


@contextmanager
def _errors_as_damage(cause: str, consequence: str = "") -> Iterator[None]:
    try:
        yield
    except _LIBRARY_ERRORS as error:
        raise Damage(f"{cause} ({first_line(error)}){consequence}") from None
