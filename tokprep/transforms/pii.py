"""The transform `pii`, which masks e-mail addresses and public IPv4 addresses as FineWeb does."""

import re
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network
from itertools import cycle

from tokprep.settings import check_flags
from tokprep.transforms.base import Transform
from tokprep.transforms.documents import Documents

# FineWeb's stand-ins. They are used in turn, from the first in each document.
_EMAIL_MASKS = ("email@example.com", "firstname.lastname@example.org")
_IP_MASKS = ("22.214.171.124", "126.96.36.199", "188.8.131.52", "184.108.40.206", "220.127.116.11", "18.104.22.168")

_OCTET = "(?:25[0-5]|2[0-4][0-9]|[01]?[0-9]{1,2})"
_IP = re.compile(rf"(?:{_OCTET}\.){{3}}{_OCTET}")
_HINT_OF_IP = re.compile(rb"\.[0-9]{1,3}\.[0-9]{1,3}\.[0-9]")  # It starts with a literal, so it is found quickly.

# An address as RFC 5322 has it, without quoted names. Each side of an @ is matched by itself, and only so far that a
# long run of letters cannot take quadratic time.
_ATOM = "[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]++"
_LABEL = "[A-Za-z0-9](?:-*+[A-Za-z0-9])*+"
_BEFORE_AT = re.compile(rf"\b{_ATOM}(?:\.{_ATOM})*+\Z")
_AFTER_AT = re.compile(rf"{_LABEL}(?:\.{_LABEL})+|\[{_IP.pattern}\]")
_MAX_SIDE_CHARACTERS = 256

# Python's own list differs from one version to the next.
_NOT_PUBLIC = [
    IPv4Network(network)
    for network in (
        *("0.0.0.0/8", "10.0.0.0/8", "100.64.0.0/10", "127.0.0.0/8", "169.254.0.0/16", "172.16.0.0/12"),
        *("192.0.0.0/24", "192.0.2.0/24", "192.168.0.0/16", "198.18.0.0/15", "198.51.100.0/24", "203.0.113.0/24"),
        "240.0.0.0/4",
    )
]


@dataclass(kw_only=True)
class Pii(Transform):
    """Replace e-mail addresses and public IPv4 addresses by fixed ones. Nothing else is masked.

    As in FineWeb, two e-mail addresses at example.com and example.org are used in turn, and so are six IP addresses.

    Args:
        emails: Whether to mask e-mail addresses.
        ips: Whether to mask public IPv4 addresses. A version number such as 2.6.32.27 looks like one.
        sources: In a mix, the names of the sources to which this applies. By default, it applies to all.

    Examples:
        >>> keeps_version_numbers = Pii(ips=False)
    """

    emails: bool = True
    ips: bool = True

    name = "pii"
    changes_texts = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_flags("transform.pii.", self)

    @property
    def is_self_contained(self) -> bool:
        return True

    def apply(self, documents: Documents) -> None:
        documents.update_texts([self._mask(text) for text in documents.texts])

    def _mask(self, text: bytes) -> bytes:
        if self.emails and b"@" in text:
            text = _mask_emails(text.decode()).encode()
        if self.ips and _HINT_OF_IP.search(text):
            text = _mask_ips(text.decode()).encode()
        return text


def _mask_emails(text: str) -> str:
    masks = cycle(_EMAIL_MASKS)
    pieces = []
    done = 0
    for at in re.finditer("@", text):
        domain = _AFTER_AT.match(text, at.end(), at.end() + _MAX_SIDE_CHARACTERS)
        name = domain and _BEFORE_AT.search(text, max(done, at.start() - _MAX_SIDE_CHARACTERS), at.start())
        if domain and name:
            pieces += [text[done : name.start()], next(masks)]
            done = domain.end()
    return "".join([*pieces, text[done:]])


def _mask_ips(text: str) -> str:
    masks = cycle(_IP_MASKS)
    return _IP.sub(lambda match: next(masks) if _is_public(match[0]) else match[0], text)


def _is_public(text: str) -> bool:
    try:
        address = IPv4Address(text)
    except ValueError:  # A number has a leading zero.
        return False
    return not any(address in network for network in _NOT_PUBLIC)
