"""What opening a folder may have to do to files that are already published. A bucket does each in its own way."""

from collections.abc import Sequence
from pathlib import Path

from tokprep.output.files import OutputFiles
from tokprep.output.journal import Journal, Line, encode
from tokprep.output.raw import RawShards
from tokprep.storage import durable


class Published:
    """The plain case, in which they are in the job's folder. The caller holds that folder's lock."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @property
    def files(self) -> OutputFiles:
        return OutputFiles(self._folder)

    def before_clearing(self) -> None:
        pass

    def remove(self, names: Sequence[str]) -> None:
        paths = [durable.inside(self._folder, name) for name in names]
        for path in paths:
            path.unlink(missing_ok=True)
        durable.sync_existing({path.parent for path in paths})

    def replace_journal(self, journal: Journal, lines: Sequence[Line], raw: RawShards) -> None:
        durable.write(self._folder, str(journal.path.relative_to(self._folder)), b"".join(map(encode, lines)))
