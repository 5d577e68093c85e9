"""Requests on kept-alive connections, and what their answers mean."""

import logging
import os
import threading
from functools import cache
from urllib.request import getproxies

import httpcore2
import httpx2

from tokprep.errors import TokprepError, redacted
from tokprep.storage.remote.retries import TRY_LATER
from tokprep.storage.remote.transport import Transport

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
