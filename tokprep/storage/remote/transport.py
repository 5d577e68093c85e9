"""urllib3's connections below an httpx client.

httpx's own parse a body in Python, one packet or TLS record at a time, and copy it four times. urllib3 has the socket
fill a large buffer, which leaves the worker's core to the tokenizer.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import httpx2
import urllib3
from urllib3 import exceptions

_READ_BYTES = 1 << 20
_MOST_HOSTS, _MOST_IDLE = 100, 512  # the latter counts the connections to each
_ERRORS: dict[type[Exception], type[httpx2.TransportError]] = {
    exceptions.NewConnectionError: httpx2.ConnectError,  # before the timeout, of which it is a subclass
    exceptions.ConnectTimeoutError: httpx2.ConnectTimeout,
    exceptions.ReadTimeoutError: httpx2.ReadTimeout,
    exceptions.SSLError: httpx2.ConnectError,
    exceptions.HTTPError: httpx2.ReadError,
}


class Transport(httpx2.BaseTransport):
    """Redirects and retries are left to the caller."""

    def __init__(self) -> None:
        context = httpx2.create_ssl_context()
        self._pools = urllib3.PoolManager(_MOST_HOSTS, maxsize=_MOST_IDLE, ssl_context=context, cert_reqs="REQUIRED")

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        url, timeout = request.url, request.extensions["timeout"]
        with _as_httpx_errors():
            pool = self._pools.connection_from_host(url.raw_host.decode(), url.port, url.scheme)
            reply = pool.urlopen(
                request.method,
                url.raw_path.decode(),
                headers={name.decode(): value.decode("latin-1") for name, value in request.headers.raw},
                timeout=urllib3.Timeout(connect=timeout["connect"], read=timeout["read"]),
                retries=False,
                redirect=False,
                assert_same_host=False,
                preload_content=False,
            )
        headers = [(name.encode("latin-1"), value.encode("latin-1")) for name, value in reply.headers.items()]
        return httpx2.Response(reply.status, headers=headers, stream=_Body(reply))


class _Body(httpx2.SyncByteStream):
    def __init__(self, reply: urllib3.BaseHTTPResponse) -> None:
        self._reply = reply

    def __iter__(self) -> Iterator[bytes]:
        with _as_httpx_errors():
            while part := self._reply.read(_READ_BYTES, decode_content=False):
                yield part

    def close(self) -> None:
        """A connection whose reply was read to its end is back in its pool already."""
        self._reply.close()
        self._reply.release_conn()


@contextmanager
def _as_httpx_errors() -> Iterator[None]:
    try:
        yield
    except exceptions.HTTPError as error:
        kind = next(kind for cause, kind in _ERRORS.items() if isinstance(error, cause))
        raise kind(type(error).__name__) from None  # the message may quote a signed URL
