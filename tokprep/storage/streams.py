"""Streams of bytes in bounded blocks: read, decompressed, converted to UTF-8 and cut into lines.

The readers of text formats are built from these steps. A stream is an iterator of blocks, each of about `BLOCK_BYTES`
or less, so no step holds a whole file. A stream that breaks first yields all that it could read, and then raises
`Damage`.
"""

import bz2
import codecs
import io
import lzma
import re
import sys
from collections.abc import Callable, Iterator
from itertools import chain
from typing import IO, Any

from tokprep.errors import first_line
from tokprep.inputs import Damage

BLOCK_BYTES = 1 << 20
HEAD_BYTES = 16 << 10  # A file's format is recognised from this much of its start.
BOM = codecs.BOM_UTF8
ByteStream = Iterator[bytes]

_SMALL_READ_BYTES = 64 << 10
_ENCODINGS_BY_MARK = {
    codecs.BOM_UTF32_LE: "utf-32",  # This comes first, because it begins with the mark of UTF-16.
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# Bytes that cannot be decoded become invalid UTF-8. That is reported at their own record, and harms no other.
_MARK_AS_INVALID = "tokprep.mark_as_invalid"
codecs.register_error(_MARK_AS_INVALID, lambda error: ("\udcff", error.end))


def _gzip_decompressor() -> Any:
    from isal import igzip_lib

    return igzip_lib.IgzipDecompressor(flag=igzip_lib.DECOMP_GZIP)


def _zstd_decompressor() -> Any:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd

    return zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: 31})  # For `zstd --long`.


_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "gzip": _gzip_decompressor,
    "zstd": _zstd_decompressor,
    "xz": lzma.LZMADecompressor,
    "bz2": bz2.BZ2Decompressor,
}
_COMPRESSION_MAGIC = re.compile(
    rb"(?P<gzip>\x1f\x8b)"
    rb"|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)"  # An ordinary frame, or a skippable one.
    rb"|(?P<xz>\xfd7zXZ\x00)"
    rb"|(?P<bz2>BZh[1-9](?:1AY&SY|\x17rE8P\x90))"  # A block, or the end of an empty stream.
)


def is_compressed(head: bytes) -> bool:
    """Tell from a file's first bytes whether it is compressed with gzip, zstd, xz or bz2."""
    return bool(_COMPRESSION_MAGIC.match(head))


def encoding_of(head: bytes, setting: str | None) -> str | None:
    """Return the encoding to convert a file from, or None for UTF-8. A byte order mark overrides the setting."""
    if head.startswith(BOM):
        return None
    for mark, encoding in _ENCODINGS_BY_MARK.items():
        if head.startswith(mark):
            return encoding
    return setting


def blocks(file: IO[bytes]) -> ByteStream:
    """Yield a file's bytes as they are, from its current position on."""
    return iter(lambda: file.read(BLOCK_BYTES), b"")


def whole_lines(file: IO[bytes], start: int, end: int) -> ByteStream:
    r"""Yield the bytes of the lines that begin at `start` or later, and before `end`.

    >>> file = io.BytesIO(b"ab\ncd\nef")
    >>> [b"".join(whole_lines(file, start, start + 3)) for start in (0, 3, 1, 4)]
    [b'ab\n', b'cd\n', b'cd\n', b'ef']
    """
    position = file.seek(max(start - 1, 0))  # The byte before `start` tells whether a line begins there.
    is_before_first_line = start > 0
    is_within_line = False
    while position < end:
        block = file.read(min(BLOCK_BYTES, end - position))
        if not block:
            break
        position += len(block)
        if is_before_first_line:
            _, newline, block = block.partition(b"\n")
            is_before_first_line = not newline
        if block:
            is_within_line = not block.endswith(b"\n")
            yield block
    while is_within_line:  # Finish the last line, which runs past `end`.
        block = file.read(_SMALL_READ_BYTES)
        if not block:
            break
        rest, newline, _ = block.partition(b"\n")
        is_within_line = not newline
        yield rest + newline


def decompressed(file: IO[bytes], head: bytes) -> ByteStream:
    """Yield the decompressed bytes of a file that begins with `head`.

    Unlike the libraries' file classes, this yields everything that precedes any damage.
    """
    magic = _COMPRESSION_MAGIC.match(head)
    assert magic and magic.lastgroup
    pieces: list[bytes] = []
    size = 0
    try:
        for piece in _decompress_frames(file, magic.lastgroup):
            pieces.append(piece)
            size += len(piece)
            if size >= BLOCK_BYTES:
                yield b"".join(pieces)
                pieces = []
                size = 0
    except Damage:
        yield b"".join(pieces)
        raise
    yield b"".join(pieces)


def _decompress_frames(file: IO[bytes], compression: str) -> ByteStream:
    """Decompress each of the frames (gzip calls them members) that follow each other in a file."""
    data = b""
    while True:
        data = data or file.read(_SMALL_READ_BYTES)
        if not data:
            return
        data = data.lstrip(b"\0")  # Frames may be padded with zeros.
        if not data:
            continue
        decompressor = _DECOMPRESSORS[compression]()
        while not decompressor.eof:
            is_out_of_input = False
            if not data and decompressor.needs_input:
                data = file.read(_SMALL_READ_BYTES)
                is_out_of_input = not data
            try:
                piece = decompressor.decompress(data, BLOCK_BYTES)
            except Exception as error:  # Each library has its own class of error.
                raise Damage(f"the {compression} data is damaged ({first_line(error)}), so the rest is lost") from None
            if is_out_of_input and not piece and not decompressor.eof:
                raise Damage(f"the {compression} data is cut off, so the rest is lost")
            yield piece
            data = b""
        data = decompressor.unused_data


def as_file(stream: ByteStream) -> IO[bytes]:
    """Wrap a stream for a library that needs a file. The file can seek forwards freely, and back by up to 64 KiB."""
    return _StreamFile(stream)  # type: ignore[return-value]


class _StreamFile(io.RawIOBase):
    def __init__(self, stream: ByteStream) -> None:
        self._stream = stream
        self._buffer = b""
        self._buffer_start = 0  # The position of the buffer's first byte in the stream.
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        assert whence != io.SEEK_END
        self._position = self._position + offset if whence == io.SEEK_CUR else offset
        assert self._position >= self._buffer_start
        return self._position

    def read(self, size: int = -1) -> bytes:
        assert size >= 0
        while self._buffer_start + len(self._buffer) < self._position + size:
            block = next(self._stream, None)
            if block is None:
                break
            bytes_behind = self._position - self._buffer_start
            dropped_bytes = min(max(bytes_behind - _SMALL_READ_BYTES, 0), len(self._buffer))
            self._buffer = self._buffer[dropped_bytes:] + block
            self._buffer_start += dropped_bytes
        start = self._position - self._buffer_start
        data = self._buffer[start : start + size]
        self._position += len(data)
        return data


def transcoded(stream: ByteStream, encoding: str) -> ByteStream:
    """Convert a stream from `encoding` to UTF-8."""
    for text in codecs.iterdecode(stream, encoding, _MARK_AS_INVALID):
        yield text.encode(errors="surrogateescape")


def without_bom(stream: ByteStream) -> ByteStream:
    """Drop the UTF-8 byte order mark at the start of a stream, if it has one."""
    yield next(stream, b"").removeprefix(BOM)
    yield from stream


def peek(stream: ByteStream, size: int) -> tuple[bytes, ByteStream]:
    """Return up to `size` bytes of a stream's first block, and a stream that still has all the bytes."""
    first_block = next(stream, b"")
    return first_block[:size], chain([first_block], stream)


def detect_line_end(stream: ByteStream, limit: int) -> tuple[bytes, ByteStream]:
    r"""Return the byte that ends the lines of a stream, and a stream that still has all the bytes.

    That is a line feed, unless the first `limit` bytes have carriage returns and no line feed. Old Macs wrote such
    files, and Excel on new ones does.

    >>> [detect_line_end(iter([b"a\rb", rest]), limit=9)[0] for rest in (b"\n", b"c")]
    [b'\n', b'\r']
    """
    seen_blocks: list[bytes] = []
    seen_bytes = 0
    try:
        for block in stream:
            seen_blocks.append(block)
            seen_bytes += len(block)
            if b"\n" in block or seen_bytes > limit:
                break
    except Damage as damage:
        stream = _raising(damage)  # The caller gets the blocks before the damage first.
    has_only_returns = any(b"\r" in block for block in seen_blocks) and b"\n" not in seen_blocks[-1]
    line_end = b"\r" if has_only_returns else b"\n"
    return line_end, chain(seen_blocks, stream)


def _raising(damage: Damage) -> ByteStream:
    """Make a stream that raises `damage` when it is first read."""
    yield from ()
    raise damage


def with_whole_separators(stream: ByteStream, separator: bytes) -> ByteStream:
    """Yield the same bytes, in blocks that cut no separator in two.

    >>> list(with_whole_separators(iter([b"a-", b"-b--"]), b"--"))
    [b'a', b'--b--', b'']
    """
    carried = b""
    for block in stream:
        block = carried + block
        after_last_separator = block.split(separator)[-1]
        # The block's last bytes may be the start of a separator, so they are carried over to the next block.
        stop = len(block) - min(len(after_last_separator), len(separator) - 1)
        yield block[:stop]
        carried = block[stop:]
    yield carried


def lines(stream: ByteStream, limit: int, end: bytes = b"\n") -> Iterator[list[bytes] | None]:
    r"""Yield the lines of a stream in lists. Each line ends with `end`, even the last.

    A line of over `limit` bytes, not counting its end, is never held whole. None is yielded in its place, as soon as
    the line is known to be too long.

    >>> list(lines(iter([b"a\nb", b"c\nlong", b"er\nd"]), limit=4))
    [[b'a\n'], [b'bc\n'], None, [b'd\n']]
    """
    pending: list[bytes] = []  # The pieces of a line that began in an earlier block.
    pending_bytes = 0
    for block in stream:
        complete_lines, rest = _split_block(block, end)
        if complete_lines:
            if pending_bytes > limit:  # The first line ends one that was already reported as too long.
                del complete_lines[0]
            else:
                complete_lines[0] = b"".join([*pending, complete_lines[0]])
            if pending_bytes + len(block) > limit:
                yield from _replace_long_lines(complete_lines, limit + len(end))
            else:
                yield complete_lines
            pending = []
            pending_bytes = 0
        if pending_bytes <= limit:
            pending.append(rest)
            pending_bytes += len(rest)
            if pending_bytes > limit:
                pending = []
                yield None
    if 0 < pending_bytes <= limit:
        yield [b"".join([*pending, end])]


def _split_block(block: bytes, end: bytes) -> tuple[list[bytes], bytes]:
    """Return the lines that end in a block, and the bytes after the last of them."""
    if end != b"\n":
        *complete_lines, rest = block.split(end)
        return [line + end for line in complete_lines], rest
    complete_lines = io.BytesIO(block).readlines()  # This is four times as fast as `split`.
    rest = complete_lines.pop() if block and not block.endswith(end) else b""
    return complete_lines, rest


def _replace_long_lines(some_lines: list[bytes], limit: int) -> Iterator[list[bytes] | None]:
    """Yield the runs of lines that have at most `limit` bytes each, and None for each longer line."""
    start = 0
    for index, line in enumerate(some_lines):
        if len(line) > limit:
            if index > start:
                yield some_lines[start:index]
            yield None
            start = index + 1
    if start < len(some_lines):
        yield some_lines[start:]
