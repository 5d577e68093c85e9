"""Send HTTP requests over kept-alive connections, and retry those that fail.

Every failure becomes one of two errors. A `TransientError` may go away, so `retrying` waits and tries again. A
`TokprepError` will not, and tells the user what to do. Neither quotes the URL of a request, which may be signed.
"""

import logging
import os
import re
import string
import threading
import time
import urllib.request
from base64 import b64encode
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from functools import cache
from html import unescape
from http.cookiejar import CookieJar
from typing import Any, Self, TypeVar
from urllib.parse import quote, unquote_to_bytes, urljoin

import urllib3
from urllib3.util import Url, parse_url

from tokprep.errors import TokprepError, causes, first_line, log, redacted, visible
from tokprep.storage.remote.certificates import CaBundle, check_certificate_error, tls_context

Result = TypeVar("Result")

WAITS_SECONDS = (0.5, 1, 2, 4, 8, 16, 30, 60, 60, 60)
"""The waits between the tries of one request, unless the server asks for longer."""

FIRST_CONTACT_WAITS_SECONDS = WAITS_SECONDS[:3]
"""The waits for a server that has never answered. Its name is more likely wrong than the server down."""

MAX_REDIRECTS = 20

_MAX_WAIT_SECONDS = 3600
_MIN_LOGGED_WAIT_SECONDS = 4
_TIMEOUT = urllib3.Timeout(connect=15, read=60)
_READ_BYTES = 1 << 20  # Large reads fill one buffer in C, which leaves the core to the tokenizer.
_ERROR_BODY_BYTES = 8 << 10
_MAX_HOSTS = 100
_MAX_IDLE_CONNECTIONS_PER_HOST = 512
_NETWORK_REMEDY = (
    "Check the network and any proxy, then run the same command to go on; "
    "or download the files elsewhere and use source=files source.path=FOLDER."
)


@dataclass
class Response:
    """A server's answer. Only a successful one has a body, which the caller has to close."""

    url: str
    status: int
    headers: Mapping[str, str]
    error_code: str = ""  # The service's name for the error, such as "ExpiredToken".
    error_message: str = ""
    body: urllib3.BaseHTTPResponse | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def is_success(self) -> bool:
        return 200 <= self.status < 300

    @property
    def is_range(self) -> bool:
        """Whether the body holds the requested range. A server that ignores ranges sends the whole file."""
        return self.status == 206

    @property
    def is_transient(self) -> bool:
        """Whether the server is busy or broken, so that the same request may succeed later."""
        return self.status in (408, 429) or self.status >= 500

    @property
    def is_refusal(self) -> bool:
        """Whether the request failed, and would fail again."""
        return not (self.is_success or self.is_transient)

    @property
    def reason(self) -> str:
        """The status and the service's own explanation, safe to print.

        >>> Response("", 400, {}, "ExpiredToken", "The provided token has expired.").reason
        'HTTP 400: ExpiredToken: The provided token has expired'
        """
        parts = [f"HTTP {self.status}", self.error_code, self.error_message.strip()]
        text = redacted(": ".join(part for part in parts if part))
        return visible(text[:400].rstrip("."))

    @property
    def redirect_url(self) -> str | None:
        """The absolute URL to which this response redirects, if it does."""
        location = self.headers.get("Location")
        if self.status not in (301, 302, 303, 307, 308) or not location:
            return None
        # Python decodes headers as Latin-1, so this escapes the very bytes that the server sent.
        location = quote(location, safe=string.punctuation, encoding="latin-1")
        try:
            return urljoin(self.url, location)
        except ValueError:
            return location  # The URL is malformed. `send` reports that when it is requested.

    @property
    def file_size(self) -> int | None:
        """The size of the whole file, even if the response holds only a range of it."""
        if self.status == 200:
            size = self.headers.get("Content-Length", "")
        else:
            size = self.headers.get("Content-Range", "").rpartition("/")[2]
        return int(size) if size.isdecimal() else None

    @property
    def stamp(self) -> str:
        """A text that changes when the file does, or "" if the server gives none."""
        return self.headers.get("ETag") or self.headers.get("Last-Modified") or ""

    def read(self) -> bytes:
        """Return the next part of the body, or b"" at its end."""
        if self.body is None:
            return b""
        try:
            return self.body.read(_READ_BYTES, decode_content=False)
        except urllib3.exceptions.HTTPError as error:
            raise TransientError.from_connection(error, host_of(self.url)) from None

    def close(self) -> None:
        """Free the connection. It is used again only if the body was read to its end."""
        if self.body is not None:
            self.body.close()
            self.body.release_conn()


class TransientError(Exception):
    """A failure that may go away, such as a broken connection or a busy server."""

    def __init__(self, host: str, cause: str, response: Response | None = None, remedy: str = _NETWORK_REMEDY) -> None:
        super().__init__(f"{host}: {cause}")
        self.response = response
        self.remedy = remedy

    @classmethod
    def from_response(cls, response: Response) -> "TransientError":
        return cls(host_of(response.url), response.reason, response)

    @classmethod
    def from_connection(cls, error: BaseException, host: str) -> "TransientError":
        """Describe any HTTP library's error by the system error behind it, which quotes no URL."""
        system_errors = [cause for cause in causes(error) if isinstance(cause, OSError) and cause.args]
        if not system_errors:
            return cls(host, "the connection broke")
        return cls(host, system_errors[-1].strerror or first_line(system_errors[-1]))


# Requests


def send(
    url: str,
    headers: Mapping[str, str],
    method: str = "GET",
    *,
    follow_redirects: bool = True,
    ca_bundle: CaBundle | None = None,
) -> Response:
    """Send a request once, and return the response whatever its status.

    A login in the URL is sent as basic authentication. No Authorization header follows a redirect to another server.
    """
    client = _client(os.getpid())
    ca_bundle = ca_bundle or CaBundle.default()
    request_headers = urllib3.HTTPHeaderDict({"Accept": "*/*", "Accept-Encoding": "identity", **headers})
    for _ in range(MAX_REDIRECTS):
        address = _parse(url)
        if address.auth:
            request_headers["Authorization"] = _basic_authorization(address.auth)
        response = client.request(method, address, request_headers, ca_bundle)
        next_url = response.redirect_url
        if not (follow_redirects and next_url):
            return response
        if not (same_origin(url, next_url) or _is_upgrade_to_https(url, next_url)):
            request_headers.discard("Authorization")
        url = next_url
    raise TokprepError(f"{host_of(url)} redirects without end. Check source.path.")


def check_status(response: Response, path: str) -> None:
    """Raise the error that an unsuccessful response stands for. `path` names the file in messages."""
    if response.is_transient:
        raise TransientError.from_response(response)
    if response.status in (401, 403):
        raise TokprepError(f"{path} refuses access ({response.reason}). Check the credentials, or get a fresh link.")
    if response.is_refusal:
        raise TokprepError(f"{path} answers {response.reason}. Check source.path; if it is signed, get a fresh link.")


def host_of(url: str) -> str:
    """Return a URL's host and port, without its login."""
    return _parse(url).netloc or ""


def same_origin(url: str, other_url: str) -> bool:
    """Return whether two URLs have the same scheme, host and port."""
    return _origin(url) == _origin(other_url)


def _origin(url: str) -> tuple[str | None, str | None, int]:
    address = _parse(url)
    default_port = 443 if address.scheme == "https" else 80
    return address.scheme, address.host, address.port or default_port


def _is_upgrade_to_https(url: str, next_url: str) -> bool:
    host = _parse(url).host
    return _origin(url) == ("http", host, 80) and _origin(next_url) == ("https", host, 443)


def _parse(url: str) -> Url:
    with suppress(urllib3.exceptions.LocationValueError):
        address = parse_url(url)
        if address.scheme in ("http", "https") and address.host:
            return address
    shown = visible(redacted(url.partition("?")[0]))
    raise TokprepError(f"{shown} is not a valid http or https URL. Check source.path and any proxy.")


def _basic_authorization(login: str) -> str:
    """Turn the `user:password` of a URL into the value of an authorization header."""
    user, _, password = login.partition(":")
    return "Basic " + b64encode(unquote_to_bytes(f"{user}:{password}")).decode()


class _Client:
    """The connections and cookies of one process. Its threads share them."""

    def __init__(self) -> None:
        self._cookies = CookieJar()
        self._lock = threading.Lock()
        self._managers: dict[tuple[str | None, CaBundle | None], urllib3.PoolManager] = {}
        self._proxies: dict[tuple[str | None, str | None], str | None] = {}  # By scheme and host.

    def request(self, method: str, address: Url, headers: urllib3.HTTPHeaderDict, ca_bundle: CaBundle) -> Response:
        """Send one request, and follow no redirect."""
        url = address._replace(auth=None).url
        manager = self._manager_for(address, ca_bundle)
        cookie_request = urllib.request.Request(url)  # The cookie jar takes only this class.
        self._cookies.add_cookie_header(cookie_request)
        headers = headers | cookie_request.header_items()
        try:
            reply = manager.urlopen(
                method, url, headers=headers, timeout=_TIMEOUT, retries=False, redirect=False, preload_content=False
            )
        except urllib3.exceptions.HTTPError as error:
            host = host_of(url)
            check_certificate_error(error, host, ca_bundle)
            if isinstance(error, urllib3.exceptions.ProxyError) and manager.proxy:
                host = f"the proxy {manager.proxy.netloc}"
            raise TransientError.from_connection(error, host) from None
        self._cookies.extract_cookies(reply, cookie_request)  # type: ignore[arg-type]
        response = Response(url, reply.status, reply.headers, body=reply)
        if not response.is_success:
            _read_error(response, reply)
        return response

    def _manager_for(self, address: Url, ca_bundle: CaBundle) -> urllib3.PoolManager:
        with self._lock:
            server = (address.scheme, address.netloc)
            if server not in self._proxies:
                self._proxies[server] = _proxy_for(address)
            # Loading certificates is slow, and plain HTTP needs none.
            key = (self._proxies[server], ca_bundle if address.scheme == "https" else None)
            if key not in self._managers:
                self._managers[key] = _new_manager(*key)
            return self._managers[key]


@cache
def _client(pid: int) -> _Client:
    """Return the client of a process. `pid` is the cache's key, so that a forked worker gets its own connections."""
    # These loggers print URLs, and a program that uses tokprep may show their messages.
    for name in ("httpx2", "urllib3.connection", "urllib3.connectionpool"):
        logging.getLogger(name).addFilter(_redact_record)
    return _Client()


def _redact_record(record: logging.LogRecord) -> bool:
    record.msg = redacted(record.getMessage())
    record.args = None
    return True


def _proxy_for(address: Url) -> str | None:
    """Return the proxy that `http_proxy`, `https_proxy`, `all_proxy` and `no_proxy` choose for an address."""
    proxies = urllib.request.getproxies()
    proxy = proxies.get(str(address.scheme)) or proxies.get("all")
    if not proxy or urllib.request.proxy_bypass(str(address.netloc)):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _new_manager(proxy: str | None, ca_bundle: CaBundle | None) -> urllib3.PoolManager:
    options: dict[str, Any] = {"num_pools": _MAX_HOSTS, "maxsize": _MAX_IDLE_CONNECTIONS_PER_HOST}
    if ca_bundle:
        options["ssl_context"] = tls_context(ca_bundle)
    if not proxy:
        return urllib3.PoolManager(**options)
    if proxy.startswith("socks"):
        try:
            from urllib3.contrib.socks import SOCKSProxyManager
        except ImportError:
            raise TokprepError("A SOCKS proxy needs PySocks. Install it with: pip install PySocks") from None
        return SOCKSProxyManager(proxy, **options)
    if login := _parse(proxy).auth:
        options["proxy_headers"] = {"Proxy-Authorization": _basic_authorization(login)}
    return urllib3.ProxyManager(proxy, **options)


def _read_error(response: Response, reply: urllib3.BaseHTTPResponse) -> None:
    """Take the service's explanation from an unsuccessful response, and close it.

    The Hub explains in two headers, and S3 and its like in XML. The rest of the XML may quote credentials.
    """
    text = ""
    with response, suppress(urllib3.exceptions.HTTPError):
        text = reply.read(_ERROR_BODY_BYTES, decode_content=False).decode(errors="replace")
    response.body = None
    response.error_code = response.headers.get("X-Error-Code") or _xml_field(text, "Code")
    response.error_message = response.headers.get("X-Error-Message") or _xml_field(text, "Message")


def _xml_field(text: str, tag: str) -> str:
    match = re.search(f"<{tag}>([^<]*)</{tag}>", text)
    return unescape(match[1]) if match else ""


# Retries


def retrying(action: Callable[[], Result], what: str, *, first_contact: bool = False) -> Result:
    """Call `action` until it raises no TransientError or ConnectionError, and wait longer each time.

    `what` names the file or service in messages. With `first_contact`, a server that does not answer at all is given
    up after a few seconds.
    """
    tries = 0
    while True:
        try:
            return action()
        except TransientError as error:
            failure = error
        except ConnectionError as error:
            failure = TransientError.from_connection(error, "its server")
        tries += 1
        has_answered = failure.response is not None
        waits = FIRST_CONTACT_WAITS_SECONDS if first_contact and not has_answered else WAITS_SECONDS
        if tries > len(waits):
            raise TokprepError(f"Cannot reach {what} ({failure}, {tries} tries). {failure.remedy}")
        requested_wait = _requested_wait(failure.response) if failure.response else 0
        wait = max(waits[tries - 1], min(requested_wait, _MAX_WAIT_SECONDS))
        _log_retry(f"Cannot reach {what} ({failure}). Trying again in {wait:.0f} s.", wait)
        time.sleep(wait)


_quiet_until = 0.0


def _log_retry(message: str, wait: float) -> None:
    """Log a long wait, but only once for all the threads that wait at the same time."""
    global _quiet_until
    now = time.monotonic()
    if wait >= _MIN_LOGGED_WAIT_SECONDS and now >= _quiet_until:
        _quiet_until = now + wait
        log.info(message)


def _requested_wait(response: Response) -> float:
    """Return the seconds that the server asks us to wait: 0 if it asks nothing, and less if it names a past date."""
    if retry_after := response.headers.get("Retry-After"):
        if retry_after.isdecimal():
            return int(retry_after)
        try:
            return (parsedate_to_datetime(retry_after) - datetime.now(UTC)).total_seconds()
        except (ValueError, TypeError):
            return 0
    if response.status != 429:
        return 0
    from huggingface_hub.utils import parse_ratelimit_headers  # It is slow to import.

    limit = parse_ratelimit_headers(response.headers)
    return limit.reset_in_seconds + 1 if limit else 0  # The Hub gives whole seconds.
