"""The version of a library, without importing it."""

import sys
from functools import cache
from pathlib import Path


@cache
def installed_version(package: str) -> str:
    # The folder's name has the version. importlib.metadata costs a tenth of a small job's time.
    for entry in sys.path:
        for info in Path(entry).glob(f"{package}-*.dist-info"):
            return info.name.removesuffix(".dist-info").partition("-")[2]
    from importlib.metadata import version

    return version(package)
