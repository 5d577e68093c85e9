"""A remote file that reads like a local one, and picks up at the same byte when a connection breaks."""

import io
import os
from collections.abc import Iterator
from contextlib import suppress

import httpx2

from tokprep.inputs import Input
from tokprep.storage.names import format_of
from tokprep.storage.remote.links import link_of
from tokprep.storage.remote.retries import retrying
from tokprep.storage.remote.routes import request

_MOST_AHEAD_BYTES = 16 << 20


class RemoteFile(io.RawIOBase):
    """It uses one connection, and only while it is being read."""

    def __init__(self, file: Input, likely_end: int) -> None:
        self._file, self._likely_end, self._link = file, likely_end, link_of(file.path)
        self._position = 0
        self._reads_ahead = format_of(file.name) != "parquet"  # there, what follows a column is another column
        self._streak = 0  # bytes read since the last jump
        self._response: httpx2.Response | None = None
        self._body: Iterator[bytes] = iter(())
        self._body_end = 0
        self._spare, self._spare_at = memoryview(b""), 0  # received, but not yet read

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        target = offset + (0, self._position, self._file.size)[whence]
        if target != self._position:
            self._streak = 0
        self._position = target
        return target

    def read(self, size: int = -1) -> bytes:
        stop = self._file.size if size < 0 else min(self._position + size, self._file.size)
        parts = []
        while self._position < stop:
            parts.append(self._some(stop))
            self._position += len(parts[-1])
            self._streak += len(parts[-1])
        return b"".join(parts)

    def close(self) -> None:
        self._hang_up()
        super().close()

    def _some(self, stop: int) -> memoryview:
        """Some bytes from the present position, and none from `stop` on."""
        return retrying(lambda: self._receive(stop), self._file.path)

    def _receive(self, stop: int) -> memoryview:
        try:
            if not (self._spare_at == self._position or (self._ignores_ranges and self._spare_at < self._position)):
                self._hang_up()
            fresh = False
            while self._spare_at + len(self._spare) <= self._position:
                self._spare_at += len(self._spare)
                self._spare = memoryview(next(self._body, b""))
                if not self._spare:
                    if fresh:
                        raise httpx2.ReadError("the reply ended early")
                    self._request(stop)
                    fresh = True
                elif self._spare_at + len(self._spare) == self._body_end:
                    with suppress(httpx2.TransportError):
                        next(self._body, None)  # only then is the connection free for another request
        except BaseException:
            self._hang_up()
            raise
        part = self._spare[self._position - self._spare_at : stop - self._spare_at]
        reached = self._position + len(part)
        self._spare, self._spare_at = self._spare[reached - self._spare_at :], reached
        return part

    def _request(self, stop: int) -> None:
        self._hang_up()
        # Requests grow as reading goes on, stop at the likely end, and start small again beyond it.
        ahead = min(self._streak, _MOST_AHEAD_BYTES, abs(self._likely_end - self._position)) if self._reads_ahead else 0
        stop = min(max(stop, self._position + ahead), self._file.size)
        self._response = request(self._file, self._link, self._position, stop)
        self._spare_at, self._body_end = (0, self._file.size) if self._ignores_ranges else (self._position, stop)
        self._body = self._response.iter_raw()

    @property
    def _ignores_ranges(self) -> bool:
        return self._response is not None and self._response.status_code != 206

    def _hang_up(self) -> None:
        if self._response is not None:
            self._response.close()
        self._response, self._body, self._spare, self._spare_at = None, iter(()), memoryview(b""), self._position
