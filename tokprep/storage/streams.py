"""Streams of bytes in bounded blocks: read, decompressed, turned into UTF-8 and cut into lines."""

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
HEAD_BYTES = 16 << 10  # by which a file is recognised
BOM = codecs.BOM_UTF8
ByteStream = Iterator[bytes]

_STEP_BYTES = 64 << 10
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16, whose mark it begins with
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# What cannot be decoded becomes invalid UTF-8, which is then reported at its record and spoils no other.
codecs.register_error("tokprep.spoil", lambda error: ("\udcff", error.end))


def _gzip() -> Any:
    from isal import igzip_lib

    return igzip_lib.IgzipDecompressor(flag=igzip_lib.DECOMP_GZIP)


def _zstd() -> Any:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd

    return zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: 31})  # for `zstd --long`


_CODECS: dict[str, Callable[[], Any]] = {
    "gzip": _gzip,
    "zstd": _zstd,
    "xz": lzma.LZMADecompressor,
    "bz2": bz2.BZ2Decompressor,
}
_MAGIC = re.compile(
    rb"(?P<gzip>\x1f\x8b)|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)|(?P<xz>\xfd7zXZ\x00)"
    rb"|(?P<bz2>BZh[1-9](?:1AY&SY|\x17rE8P\x90))"
)


def is_compressed(head: bytes) -> bool:
    return bool(_MAGIC.match(head))


def encoding_of(head: bytes, named: str | None) -> str | None:
    """The encoding to convert from, if any. A byte order mark outranks the setting."""
    if head.startswith(BOM):
        return None
    return next((encoding for mark, encoding in _MARKS.items() if head.startswith(mark)), named)


def plain(file: IO[bytes]) -> ByteStream:
    return iter(lambda: file.read(BLOCK_BYTES), b"")


def whole_lines(file: IO[bytes], start: int, end: int) -> ByteStream:
    r"""The lines that begin at `start` or later, and before `end`.

    >>> import io
    >>> [b"".join(whole_lines(io.BytesIO(b"ab\ncd\nef"), start, start + 3)) for start in (0, 3, 1, 4)]
    [b'ab\n', b'cd\n', b'cd\n', b'ef']
    """
    position = file.seek(max(start - 1, 0))
    searching, in_line = start > 0, False
    while position < end and (block := file.read(min(BLOCK_BYTES, end - position))):
        position += len(block)
        if searching:
            _, newline, block = block.partition(b"\n")
            searching = not newline
        if block:
            in_line = not block.endswith(b"\n")
            yield block
    while in_line and (block := file.read(_STEP_BYTES)):
        rest, newline, _ = block.partition(b"\n")
        in_line = not newline
        yield rest + newline


def decompressed(file: IO[bytes], head: bytes) -> ByteStream:
    """All members or frames of a file. Unlike the libraries' file classes, this hands over what precedes any damage."""
    name = str(_MAGIC.match(head).lastgroup)  # type: ignore[union-attr]
    gathered: list[bytes] = []
    size = 0
    try:
        for block in _members(file, name):
            gathered.append(block)
            if (size := size + len(block)) >= BLOCK_BYTES:
                yield b"".join(gathered)
                gathered, size = [], 0
    except Damage:
        yield b"".join(gathered)
        raise
    yield b"".join(gathered)


def _members(file: IO[bytes], name: str) -> ByteStream:
    data = b""
    while data or (data := file.read(_STEP_BYTES)):
        if not (data := data.lstrip(b"\0")):  # members may be padded
            continue
        decompressor = _CODECS[name]()
        while not decompressor.eof:
            starved = not data and decompressor.needs_input and not (data := file.read(_STEP_BYTES))
            try:
                block = decompressor.decompress(data, BLOCK_BYTES)
            except Exception as error:  # each library has its own class
                raise Damage(f"the {name} data is damaged ({first_line(error)}), so the rest is lost") from None
            if starved and not block and not decompressor.eof:
                raise Damage(f"the {name} data is cut off, so the rest is lost")
            yield block
            data = b""
        data = decompressor.unused_data


class _AsFile(io.RawIOBase):
    """It can go forwards at will, and back by a little: enough to look at the head of something."""

    def __init__(self, stream: ByteStream) -> None:
        self._stream, self._held, self._held_at, self._position = stream, b"", 0, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + self._position * (whence == io.SEEK_CUR)
        assert whence != io.SEEK_END and self._position >= self._held_at
        return self._position

    def read(self, size: int = -1) -> bytes:
        assert size >= 0
        while (
            self._held_at + len(self._held) < self._position + size and (block := next(self._stream, None)) is not None
        ):
            done = min(max(self._position - self._held_at - _STEP_BYTES, 0), len(self._held))
            self._held, self._held_at = self._held[done:] + block, self._held_at + done
        found = self._held[(start := self._position - self._held_at) : start + size]
        self._position += len(found)
        return found


def as_file(stream: ByteStream) -> IO[bytes]:
    return _AsFile(stream)  # type: ignore[return-value]


def transcoded(stream: ByteStream, encoding: str) -> ByteStream:
    for text in codecs.iterdecode(stream, encoding, "tokprep.spoil"):
        yield text.encode(errors="surrogateescape")


def without_bom(stream: ByteStream) -> ByteStream:
    yield next(stream, b"").removeprefix(BOM)
    yield from stream


def peek(stream: ByteStream, size: int) -> tuple[bytes, ByteStream]:
    """The first bytes of a stream, and the whole stream again."""
    first = next(stream, b"")
    return first[:size], chain([first], stream)


def line_end(stream: ByteStream, limit: int) -> tuple[bytes, ByteStream]:
    r"""A line feed, unless the file has none: old Macs, and Excel on new ones, end lines with a carriage return.

    >>> [line_end(iter([b"a\rb", rest]), limit=9)[0] for rest in (b"\n", b"c")]
    [b'\n', b'\r']
    """
    held: list[bytes] = []
    try:
        for block in stream:
            held.append(block)
            if b"\n" in block or (limit := limit - len(block)) < 0:
                break
    except Damage as damage:
        stream = _raising(damage)
    has_only_returns = any(b"\r" in block for block in held) and b"\n" not in held[-1]
    return b"\r" if has_only_returns else b"\n", chain(held, stream)


def _raising(damage: Damage) -> ByteStream:
    yield from ()
    raise damage


def never_within(stream: ByteStream, separator: bytes) -> ByteStream:
    """The same bytes, in blocks that cut no separator in two."""
    carried = b""
    for block in stream:
        block = carried + block
        stop = len(block) - min(len(block.split(separator)[-1]), len(separator) - 1)
        yield block[:stop]
        carried = block[stop:]
    yield carried


def lines(stream: ByteStream, limit: int, end: bytes = b"\n") -> Iterator[list[bytes] | None]:
    r"""Lists of lines, each with an end. A line over `limit` without it comes as None, as soon as that is known.

    >>> list(lines(iter([b"a\nb", b"c\nlong", b"er\nd"]), limit=4))
    [[b'a\n'], [b'bc\n'], None, [b'd\n']]
    """
    pending: list[bytes] = []
    pending_bytes = 0
    for block in stream:
        ended, rest = _split(block, end)
        if ended:
            if pending_bytes > limit:  # reported already
                del ended[0]
            else:
                ended[0] = b"".join([*pending, ended[0]])
            yield from _within(ended, limit + len(end)) if pending_bytes + len(block) > limit else [ended]
            pending, pending_bytes = [], 0
        if pending_bytes <= limit:
            pending.append(rest)
            if (pending_bytes := pending_bytes + len(rest)) > limit:
                pending = []
                yield None
    if 0 < pending_bytes <= limit:
        yield [b"".join([*pending, end])]


def _split(block: bytes, end: bytes) -> tuple[list[bytes], bytes]:
    """The lines that end in a block, and what is left of it."""
    if end != b"\n":
        *ended, rest = block.split(end)
        return [line + end for line in ended], rest
    ended = io.BytesIO(block).readlines()  # four times as fast as `split`
    return ended, ended.pop() if block and not block.endswith(end) else b""


def _within(found: list[bytes], limit: int) -> Iterator[list[bytes] | None]:
    start = 0
    for stop in [place for place, line in enumerate(found) if len(line) > limit]:
        yield from [found[start:stop], None] if stop > start else [None]
        start = stop + 1
    if found[start:]:
        yield found[start:]
