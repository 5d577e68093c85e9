"""Requests on kept-alive connections, and what their answers mean."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from functools import cache
from typing import TypeVar
from urllib.request import getproxies

import httpcore2
import httpx2
import urllib3
from huggingface_hub.errors import OfflineModeIsEnabled
from urllib3 import exceptions

from tokprep.errors import TokprepError, log, redacted

Result = TypeVar("Result")

WAITS_SECONDS = (0.5, 1, 2, 4, 8, 16, 30, 60, 60, 60)
"""Between the tries of one request, unless the server names a wait. A request that gains bytes starts afresh."""

FIRST_CONTACT_WAITS_SECONDS = WAITS_SECONDS[:3]
"""For a server that has never answered, which more likely has the wrong name than a bad minute."""

TRY_LATER = (408, 429)
_LONGEST_WAIT_SECONDS = 3600
_quiet_until = 0.0


class Passing(Exception):
    """A refusal that is worth another try, whatever its status."""

    def __init__(self, response: httpx2.Response) -> None:
        self.response = response


def retrying(action: Callable[[], Result], what: str, *, first_contact: bool = False) -> Result:
    tries = 0
    while True:
        try:
            return action()
        except Exception as error:
            failure = next((cause for cause in causes(error) if _may_pass(cause)), None)
            if failure is None:
                raise
            response = getattr(failure, "response", None)
            waits = FIRST_CONTACT_WAITS_SECONDS if first_contact and response is None else WAITS_SECONDS
            # The library's own message may quote a signed URL.
            cause = type(failure).__name__ if response is None else f"HTTP {response.status_code}"
            if tries >= len(waits):
                raise TokprepError(
                    f"Cannot reach {what} ({cause}, {tries + 1} tries). Check the network and any proxy, then run the "
                    "same command to go on; or download the files elsewhere and use source=files source.path=FOLDER."
                ) from None
            wait = max(waits[tries], min(_named_wait(response), _LONGEST_WAIT_SECONDS))
            if wait >= 4:
                _announce(f"{cause} from {what}. Trying again in {wait:.0f} s.", wait)
            time.sleep(wait)
            tries += 1


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """The Hub's clients wrap one error in another."""
    while error is not None:
        yield error
        error = error.__cause__


def status_of(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _announce(message: str, wait: float) -> None:
    """Once for all of this process's connections."""
    global _quiet_until
    if time.monotonic() >= _quiet_until:
        _quiet_until = time.monotonic() + wait
        log.info(message)


def _may_pass(error: BaseException) -> bool:
    status = status_of(error)
    broken = isinstance(error, httpx2.TransportError | ConnectionError) and not isinstance(error, OfflineModeIsEnabled)
    return broken or isinstance(error, Passing) or status in TRY_LATER or (status or 0) >= 500


def _named_wait(response: httpx2.Response | None) -> float:
    if response is None:
        return 0
    if after := response.headers.get("Retry-After"):
        try:
            return int(after) if after.isdigit() else (parsedate_to_datetime(after) - datetime.now(UTC)).total_seconds()
        except (ValueError, TypeError):
            return 0
    from huggingface_hub.utils import parse_ratelimit_headers  # slow to import

    limit = parse_ratelimit_headers(response.headers)  # the Hub's own header, in whole seconds
    return limit.reset_in_seconds + 1 if limit and response.status_code == 429 else 0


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


_locks: dict[int, threading.Lock] = {}  # by process, as a fork may catch one held


def send(url: str, headers: dict[str, str], method: str = "GET", *, follow: bool = True) -> httpx2.Response:
    """The connection is used again only if the body is read to its end.

    httpx drops the Authorization header on a redirect to another host.
    """
    with _locks.setdefault(os.getpid(), threading.Lock()):
        client = _client(os.getpid())
    request = client.build_request(method, url, headers=headers | {"Accept-Encoding": "identity"})
    return client.send(request, stream=True, follow_redirects=follow)


def check_status(response: httpx2.Response, path: str) -> None:
    """Only a failure that may pass is left to the library, whose message quotes the signed URL."""
    if response.is_success:
        return
    response.close()
    if response.status_code in (401, 403):
        raise TokprepError(
            f"{path} refuses access (HTTP {response.status_code}). Check the credentials, or get a fresh link."
        )
    if is_refusal(response):
        raise TokprepError(f"{path} answers HTTP {response.status_code}. Check source.path.")
    response.raise_for_status()


def is_refusal(response: httpx2.Response) -> bool:
    return 300 <= response.status_code < 500 and response.status_code not in TRY_LATER


def same_host(one: httpx2.URL | str, other: httpx2.URL | str) -> bool:
    one, other = httpx2.URL(one), httpx2.URL(other)
    return (one.scheme, one.netloc) == (other.scheme, other.netloc)


def size_and_stamp(response: httpx2.Response) -> tuple[int | None, str]:
    """The size of the whole file, and a mark of its version."""
    size = response.headers.get("Content-Length", "")
    if response.status_code != 200:
        size = response.headers.get("Content-Range", "").rpartition("/")[2]
    stamp = response.headers.get("ETag") or response.headers.get("Last-Modified") or ""
    return int(size) if size.isdigit() else None, stamp


@cache
def _client(process: int) -> httpx2.Client:
    """One for each process: a forked worker must not share its parent's connections."""
    for name in ("httpx2", "urllib3.connection", "urllib3.connectionpool"):  # they log URLs, which a program may show
        logging.getLogger(name).addFilter(_without_secrets)
    timeout = httpx2.Timeout(60, connect=15)
    if not getproxies().keys() & {"http", "https", "all"}:
        return httpx2.Client(timeout=timeout, transport=Transport())
    # httpx follows the environment's proxies only with its own connections.
    httpcore2.HTTP11Connection.READ_NUM_BYTES = 1 << 20  # for each read, a thread has to wait for the GIL
    limits = httpx2.Limits(max_connections=None, max_keepalive_connections=None, keepalive_expiry=30)
    return httpx2.Client(timeout=timeout, limits=limits)


def _without_secrets(record: logging.LogRecord) -> bool:
    record.msg, record.args = redacted(record.getMessage()), None
    return True
