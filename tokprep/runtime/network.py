"""Sparing forked workers the system calls that crash them on macOS.

There, HTTP clients ask the system's frameworks for proxies and certificates, and those do not survive a fork. Every
client that tokprep or a library builds (httpx, boto3, requests, aiohttp) looks at the environment first.
"""

import os
import sys

_CERTIFICATES = "/etc/ssl/cert.pem"


def settings_for_workers() -> dict[str, str]:
    """Call it before the fork, and put the result into each worker's environment."""
    if sys.platform != "darwin":
        return {}
    from urllib import request

    settings = {}
    if not request.getproxies_environment():
        settings = {f"{scheme}_proxy": url for scheme, url in request.getproxies().items()}
        settings["no_proxy"] = "localhost,127.0.0.1"  # with any such variable, Python does not ask the system
    if os.path.exists(_CERTIFICATES) and not (os.environ.get("SSL_CERT_FILE") or os.environ.get("SSL_CERT_DIR")):
        settings["SSL_CERT_FILE"] = _CERTIFICATES
    return settings
