"""A remote file that reads like a local one, and picks up at the same byte when a connection breaks."""

import io
import os
from collections.abc import Iterator
from functools import cache

import httpx2

from tokprep.errors import TokprepError
from tokprep.inputs import Input
from tokprep.storage import credentials
from tokprep.storage.found import changed, vanished
from tokprep.storage.names import format_of
from tokprep.storage.remote import hf, s3
from tokprep.storage.remote.retries import TRY_LATER, retrying

_MOST_AHEAD_BYTES = 16 << 20


class RemoteFile(io.RawIOBase):
    def __init__(self, file: Input, likely_end: int) -> None:
        self._file, self._likely_end = file, likely_end
        self._position = 0
        self._reads_ahead = format_of(file.name) != "parquet"  # there, what follows a column is another column
        self._streak = 0  # bytes read since the last jump
        self._direct_url: str | None = None  # where the last redirect led; the Hub counts each visit against a limit
        self._response: httpx2.Response | None = None
        self._body: Iterator[bytes] = iter(())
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
        pieces = []
        while self._position < stop:
            pieces.append(retrying(lambda: self._receive(stop), self._file.path))
            self._position += len(pieces[-1])
            self._streak += len(pieces[-1])
        return b"".join(pieces)

    def close(self) -> None:
        self._hang_up()
        super().close()

    def _receive(self, stop: int) -> memoryview:
        """Some bytes from the present position, and none from `stop` on."""
        try:
            whole_file = self._response is not None and self._response.status_code == 200
            if not (self._spare_at == self._position or (whole_file and self._spare_at < self._position)):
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
        except BaseException:
            self._hang_up()
            raise
        piece = self._spare[self._position - self._spare_at : stop - self._spare_at]
        reached = self._position + len(piece)
        self._spare, self._spare_at = self._spare[reached - self._spare_at :], reached
        return piece

    def _request(self, stop: int) -> None:
        self._hang_up()
        # Requests grow as reading goes on, stop at the likely end, and start small again beyond it.
        ahead = min(self._streak, _MOST_AHEAD_BYTES, abs(self._likely_end - self._position)) if self._reads_ahead else 0
        last = min(max(stop, self._position + ahead), self._file.size) - 1
        wanted = {"Range": f"bytes={self._position}-{last}"}
        if self._direct_url:
            url, self._direct_url = self._direct_url, None
            self._response = send(url, wanted)
            if _is_refusal(self._response):  # its signature has run out
                self._hang_up()
            else:
                self._direct_url = url
        if self._response is None:
            url, headers = address(self._file.path)
            self._response = send(url, headers | wanted)
            if self._response.url.netloc != httpx2.URL(url).netloc:
                self._direct_url = str(self._response.url)
        if self._response.status_code in (404, 410):
            raise vanished(self._file)
        if self._response.status_code == 416:
            raise changed(self._file)
        check_status(self._response, self._file.path)
        size, stamp = size_and_stamp(self._response)
        if size not in (None, self._file.size) or (stamp and self._file.stamp and stamp != self._file.stamp):
            raise changed(self._file)
        self._spare_at = self._position if self._response.status_code == 206 else 0  # or it ignored the range
        self._body = self._response.iter_raw()

    def _hang_up(self) -> None:
        if self._response is not None:
            self._response.close()
        self._response, self._body, self._spare, self._spare_at = None, iter(()), memoryview(b""), self._position


def address(path: str) -> tuple[str, dict[str, str]]:
    """The HTTP URL and headers for a path. httpx drops the Authorization header on a redirect to another host."""
    if path.startswith("hf://"):
        return hf.address(path)
    return (s3.signed_url(path) if path.startswith("s3://") else credentials.unmask(path)), {}


def send(url: str, headers: dict[str, str]) -> httpx2.Response:
    client = _client(os.getpid())
    return client.send(client.build_request("GET", url, headers=headers | {"Accept-Encoding": "identity"}), stream=True)


@cache
def _client(process: int) -> httpx2.Client:
    """One for each process: a forked worker must not share its parent's connections."""
    return httpx2.Client(follow_redirects=True, timeout=httpx2.Timeout(60, connect=15))


def check_status(response: httpx2.Response, path: str) -> None:
    if response.status_code in (401, 403):
        raise (
            hf.gated(path)
            if path.startswith("hf://")
            else TokprepError(
                f"{path} refuses access (HTTP {response.status_code}). Check the credentials, or get a fresh link."
            )
        )
    if _is_refusal(response):
        raise TokprepError(f"{path} answers HTTP {response.status_code}. Check source.path.")
    response.raise_for_status()


def _is_refusal(response: httpx2.Response) -> bool:
    return response.is_client_error and response.status_code not in TRY_LATER


def size_and_stamp(response: httpx2.Response) -> tuple[int | None, str]:
    """The size of the whole file, and a mark of its version."""
    size = response.headers.get("Content-Length", "")
    if response.status_code != 200:
        size = response.headers.get("Content-Range", "").rpartition("/")[2]
    stamp = response.headers.get("ETag") or response.headers.get("Last-Modified") or ""
    return int(size) if size.isdigit() else None, stamp
