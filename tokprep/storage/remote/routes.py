"""Asking for a range of a file, in the way that its kind of URL needs."""

from contextlib import closing

import httpx2

from tokprep.inputs import Input
from tokprep.storage import credentials
from tokprep.storage.found import changed, vanished
from tokprep.storage.remote import s3
from tokprep.storage.remote.http import check_status, is_refusal, same_host, send, size_and_stamp
from tokprep.storage.remote.links import Link
from tokprep.storage.remote.retries import Passing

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
    from tokprep.storage.remote import hf

    url = link.get(lambda: _resolve(file))
    response = send(url, hf.headers_for(url) | wanted)
    if hf.is_passing(response):
        response.close()
        link.forget(url)
        raise Passing(response)
    return response


def _resolve(file: Input) -> str:
    """Without a range, as the CDN's signature would hold for that one alone."""
    from tokprep.storage.remote import hf

    url = hf.address(file.path)
    for _ in range(_MOST_REDIRECTS):
        with closing(send(url, hf.headers_for(url), "HEAD", follow=False)) as response:
            response.read()
            if not response.next_request:
                _check(response, file)
                break
        if not hf.is_the_hub(url := str(response.next_request.url)):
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
        from tokprep.storage.remote import hf

        if refusal := hf.refusal(response, hf.Location.parse(file.path).repository):
            raise refusal
    check_status(response, file.path)
