"""Decides which certificate authorities to trust, and explains a certificate that cannot be verified."""

import os
import ssl
from typing import NamedTuple

import certifi
from urllib3.util.ssl_match_hostname import CertificateError

from tokprep.errors import TokprepError, causes, first_line


class CaBundle(NamedTuple):
    """A file of the certificate authorities to trust, and the environment variable that sets it."""

    variable: str
    path: str | None  # None stands for the system's authorities.

    @classmethod
    def default(cls) -> "CaBundle":
        return cls("SSL_CERT_FILE", os.environ.get("SSL_CERT_FILE") or None)


def tls_context(ca_bundle: CaBundle) -> ssl.SSLContext:
    """Make a TLS context that trusts the authorities in a bundle."""
    try:
        context = ssl.create_default_context(cafile=ca_bundle.path)
    except OSError as error:
        raise TokprepError(
            f"Cannot read certificates from {ca_bundle.path}: {first_line(error)}. "
            f"Set {ca_bundle.variable} to a file of certificates in PEM format."
        ) from None
    # A Python that was built elsewhere, as python.org's and uv's are, may not find the system's file.
    if not (ca_bundle.path or ssl.get_default_verify_paths().cafile):
        context.load_verify_locations(certifi.where())
    return context


def check_certificate_error(error: BaseException | None, host: str, ca_bundle: CaBundle) -> None:
    """Raise a TokprepError if any HTTP library's error comes from a bad certificate, which no retry would fix."""
    for cause in causes(error):
        if isinstance(cause, ssl.SSLCertVerificationError | CertificateError):
            problem = getattr(cause, "verify_message", None) or first_line(cause)
            raise TokprepError(
                f"The TLS certificate of {host} cannot be verified: {problem.rstrip('.')}. If the server or a proxy "
                f"has its own certificate authority, set {ca_bundle.variable} to a PEM file that includes it."
            ) from None
