"""What the partitions of one part share."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tokprep.building.setup import Setup
from tokprep.hashing import fingerprint
from tokprep.output.durable import WORK
from tokprep.runtime.pool import Pool
from tokprep.runtime.spool import Spool


class Workshop:
    """Its workers inherit it, as the first argument of each task."""

    def __init__(self, setup: Setup, spool: Spool) -> None:
        self.setup, self.spool = setup, spool
        self.pool = Pool(setup.job.resources.worker_count, self)


@contextmanager
def open_workshop(setup: Setup, part: int) -> Iterator[Workshop]:
    with Spool(_spool_folder(setup, part), setup.job.resources.worker_count) as spool:
        shop = Workshop(setup, spool)
        with shop.pool:
            yield shop


def _spool_folder(setup: Setup, part: int) -> Path:
    if scratch := setup.job.resources.scratch_folder:
        return scratch / f"tokprep-{fingerprint(str(setup.folder))[:16]}-{part}"
    return setup.folder / WORK / f"spool-{part}"
