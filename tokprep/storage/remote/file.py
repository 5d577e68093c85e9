"""A remote file that reads like a local one, and picks up at the same byte when a connection breaks."""

import io
import os
from collections.abc import Iterator
from contextlib import closing, suppress

import httpx2

from tokprep.inputs import Input
from tokprep.storage import credentials
from tokprep.storage.found import changed, vanished
from tokprep.storage.names import format_of
from tokprep.storage.remote import s3
from tokprep.storage.remote.http import Passing, check_status, is_refusal, retrying, same_host, send, size_and_stamp
from tokprep.storage.remote.links import Link, link_of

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


_MOST_REDIRECTS = 10


def request(file: Input, link: Link, start: int, stop: int) -> httpx2.Response:
    """One try. The reply has those bytes, or the whole file if the server ignores ranges."""
    wanted = {"Range": f"bytes={start}-{stop - 1}"}
    if file.path.startswith("hf://"):
        response = _from_hub(file, link, wanted)
    elif file.path.startswith("s3://"):
        response = send(s3.signed_url(file.path), wanted)
    else:
        response = _from_web(credentials.unmask(file.path), link, wanted)
    _check(response, file)
    size, stamp = size_and_stamp(response)
    if size not in (None, file.size) or (stamp and file.stamp and stamp != file.stamp):
        response.close()
        raise changed(file)
    return response


def _from_web(url: str, link: Link, wanted: dict[str, str]) -> httpx2.Response:
    if direct := link.get():
        if not is_refusal(response := send(direct, wanted)):
            return response
        response.close()  # its signature has run out, or was for another range
        link.forget(direct)
    response = send(url, wanted)
    if response.is_success and not same_host(response.url, url):
        link.get(lambda: str(response.url))
    return response


def _from_hub(file: Input, link: Link, wanted: dict[str, str]) -> httpx2.Response:
    from tokprep.storage.remote import hub

    url = link.get(lambda: _resolve(file))
    response = send(url, hub.headers_for(url) | wanted)
    if hub.is_passing(response):
        response.close()
        link.forget(url)
        raise Passing(response)
    return response


def _resolve(file: Input) -> str:
    """Without a range, as the CDN's signature would hold for that one alone."""
    from tokprep.storage.remote import hub

    url = hub.address(file.path)
    for _ in range(_MOST_REDIRECTS):
        with closing(send(url, hub.headers_for(url), "HEAD", follow=False)) as response:
            response.read()
            if not response.next_request:
                _check(response, file)
                break
        if not hub.is_the_hub(url := str(response.next_request.url)):
            break
    return url


def _check(response: httpx2.Response, file: Input) -> None:
    if response.is_success:
        return
    response.close()
    if response.status_code in (404, 410):
        raise vanished(file)
    if response.status_code == 416:
        raise changed(file)
    if file.path.startswith("hf://"):
        from tokprep.storage.remote import hub

        if refusal := hub.refusal(response, hub.Location.parse(file.path).repository):
            raise refusal
    check_status(response, file.path)
