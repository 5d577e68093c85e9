"""Where a finished output's segments came from."""

import os
from typing import Any, NamedTuple

from tokprep.output import index
from tokprep.output.folder import Folder
from tokprep.output.manifest import Manifest, Shard
from tokprep.storage.archives import in_member, member_of
from tokprep.tables import PADDING


class Origin(NamedTuple):
    input: str
    record: int  # counted from 1
    member: int  # its number in an archive, or 0
    after_byte: int  # from which `record` counts, if the input is not at hand to count from its top
    kept: dict[str, Any]

    def __str__(self) -> str:
        return index.exact_origin(self.input, in_member(self.member, self.record), 0) + (
            f" after byte {self.after_byte}" if self.after_byte else ""
        )

    def flat(self) -> dict[str, Any]:
        """
        >>> Origin("a.zip", 7, 2, 0, {"id": "x", "input": "y"}).flat()
        {'input': 'a.zip', 'record': 7, 'member': 2, 'id': 'x', 'kept.input': 'y'}
        """
        taken = self._fields[:-1]
        place = {key: value for key, value in zip(taken, self, strict=False) if value or key == "record"}
        return place | {f"kept.{name}" if name in taken else name: value for name, value in self.kept.items()}


def origins_of(folder: Folder, shard: Shard, first: int, stop: int) -> list[Origin | None]:
    """Of some segments of a shard. Padding has none."""
    kept, segments = folder.kept_fields(shard), folder.segments(shard)[first:stop]
    places = segments[["input", "record", "after_byte"]].tolist()
    return [
        None if place[0] == PADDING else _origin(folder.manifest, *place, kept=fields)
        for place, fields in zip(places, kept[first:stop] if kept else [{} for _ in places], strict=True)
    ]


def source_configs(manifest: Manifest) -> list[dict[str, Any]]:
    """The settings of each of its sources."""
    settings = manifest.config["source"]
    is_mix = settings["_target_"] == "tokprep.sources.Mix"
    return [settings["sources"][source.name]["source"] for source in manifest.sources] if is_mix else [settings]


def _origin(manifest: Manifest, number: int, record: int, after_byte: int, *, kept: dict[str, Any]) -> Origin:
    file, (member, record) = manifest.inputs[number], member_of(record)
    if after_byte and os.path.isfile(file.path) and os.path.getsize(file.path) == file.size:
        sources = zip(manifest.sources, source_configs(manifest), strict=True)
        settings = next(settings for source, settings in sources if number < source.inputs[1])
        if settings["_target_"] != "tokprep.sources.Tokens":  # whose records are no lines
            record, after_byte = record + index.lines_before(file.path, after_byte), 0
    return Origin(file.path, record, member, after_byte, kept)
