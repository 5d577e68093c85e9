"""Read a remote file like a local one, and go on at the same byte when a connection breaks."""

import io
import os
from collections.abc import Mapping
from contextlib import suppress

from tokprep.inputs import Input
from tokprep.storage import credentials
from tokprep.storage.file_names import format_of
from tokprep.storage.input_files import changed, vanished
from tokprep.storage.remote import http
from tokprep.storage.remote.http import Response, TransientError
from tokprep.storage.remote.links import Link, link_of

_MAX_READ_AHEAD_BYTES = 16 << 20


class RemoteFile(io.RawIOBase):
    """A seekable, read-only file whose bytes come from range requests. It uses one connection at a time.

    Args:
        file: The file to read. It is an error if the server's size or stamp differs from this one's.
        likely_end: The offset at which the reader will probably stop, so that little is downloaded past it.
    """

    def __init__(self, file: Input, likely_end: int) -> None:
        self._body: _Body | None = None
        self._file = file
        self._likely_end = likely_end
        self._link = link_of(file.path)
        self._position = 0
        self._bytes_since_seek = 0
        # In Parquet, the bytes after a column belong to another column, which may not be wanted.
        self._reads_ahead = format_of(file.name) != "parquet"

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._file.size}
        target = origins[whence] + offset
        if target != self._position:
            self._bytes_since_seek = 0
        self._position = target
        return target

    def read(self, size: int = -1) -> bytes:
        stop = self._file.size if size < 0 else min(self._position + size, self._file.size)
        parts = []
        while self._position < stop:
            part = self._read_part(stop)
            parts.append(part)
            self._position += len(part)
            self._bytes_since_seek += len(part)
        return b"".join(parts)

    def close(self) -> None:
        self._close_body()
        super().close()

    def _read_part(self, stop: int) -> memoryview:
        """Return at least one byte from the current position, and none from `stop` on.

        The count of retries starts afresh with each call, so a download goes on for as long as it makes progress.
        """
        return http.retrying(lambda: self._try_read_part(stop), self._file.path)

    def _try_read_part(self, stop: int) -> memoryview:
        try:
            if self._body and (part := self._body.read(self._position, stop)):
                return part
            self._close_body()
            self._body = self._open_body(stop)
            if part := self._body.read(self._position, stop):
                return part
            raise TransientError(http.host_of(self._body.response.url), "the response ended early")
        except BaseException:
            self._close_body()
            raise

    def _open_body(self, stop: int) -> "_Body":
        """Request the bytes from the current position up to `stop`, and more if they will probably be read."""
        if self._reads_ahead:
            # The longer reading has gone on without a seek, the more is requested. A request stops at `likely_end`,
            # and the requests after that start small again.
            distance_from_end = abs(self._likely_end - self._position)
            read_ahead = min(self._bytes_since_seek, distance_from_end, _MAX_READ_AHEAD_BYTES)
            stop = min(max(stop, self._position + read_ahead), self._file.size)
        response = _request_range(self._file, self._link, self._position, stop)
        self._check_response(response)
        if response.is_range:
            return _Body(response, self._position, stop)
        return _Body(response, 0, self._file.size)

    def _check_response(self, response: Response) -> None:
        """Check a successful response before it is read. A subclass may close it and raise an error."""

    def _close_body(self) -> None:
        if self._body:
            self._body.response.close()
        self._body = None


class _Body:
    """The body of a response, which holds the bytes of a file from `start` up to `end`."""

    def __init__(self, response: Response, start: int, end: int) -> None:
        self.response = response
        self._end = end
        self._buffer = memoryview(b"")  # Bytes that were received but not yet read.
        self._offset = start  # Where in the file the buffer begins.

    def read(self, position: int, stop: int) -> memoryview | None:
        """Return some of the file's bytes from `position` up to `stop`, or None if that needs a new request."""
        # A server that ignores ranges would start at byte 0 again, so skipping forward here is cheaper.
        may_skip = not self.response.is_range
        if position < self._offset or (position > self._offset and not may_skip):
            return None
        while self._offset + len(self._buffer) <= position:
            if not self._refill():
                return None
        skipped = position - self._offset
        part = self._buffer[skipped : stop - self._offset]
        self._buffer = self._buffer[skipped + len(part) :]
        self._offset = position + len(part)
        return part

    def _refill(self) -> bool:
        """Replace the buffer by the next bytes of the body, and return whether there were any."""
        self._offset += len(self._buffer)
        self._buffer = memoryview(self.response.read())
        if self._offset + len(self._buffer) == self._end:
            with suppress(TransientError):
                self.response.read()  # Only a read at the end frees the connection for another request.
        return bool(self._buffer)


def _request_range(file: Input, link: Link, start: int, stop: int) -> Response:
    """Request a range of a file once. The response holds the whole file if the server ignores ranges."""
    headers = {"Range": f"bytes={start}-{stop - 1}"}
    # The modules for the Hub and S3 are imported late, because their libraries are slow to import.
    if file.path.startswith("hf://"):
        from tokprep.storage.remote import hub

        response = hub.download(file.path, link, headers)
        _check_still_there(response, file)
        hub.check_download(response, file.path)
    elif file.path.startswith("s3://"):
        from tokprep.storage.remote import s3

        response = s3.download(file.path, headers)
        _check_still_there(response, file)
        s3.check_download(response, file.path)
    else:
        response = _download_from_web(credentials.unmask(file.path), link, headers)
        _check_still_there(response, file)
        http.check_status(response, file.path)
    has_other_size = response.file_size not in (None, file.size)
    has_other_stamp = response.stamp and file.stamp and response.stamp != file.stamp
    if has_other_size or has_other_stamp:
        response.close()
        raise changed(file)
    return response


def _download_from_web(url: str, link: Link, headers: Mapping[str, str]) -> Response:
    """Request an http(s) URL once. If it redirects to another server, later requests go straight there."""
    if direct_url := link.get():
        response = http.send(direct_url, headers)
        if not response.is_refusal:
            return response
        link.forget(direct_url)  # Its signature has expired, or was for another range.
    response = http.send(url, headers)
    if response.is_success and not http.same_origin(response.url, url):
        link.get_or_find(lambda: response.url)
    return response


def _check_still_there(response: Response, file: Input) -> None:
    """Raise the errors for a file that was deleted or has shrunk since it was listed."""
    if response.status in (404, 410):
        raise vanished(file)
    if response.status == 416:  # The range lies past the file's end.
        raise changed(file)
