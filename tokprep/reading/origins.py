"""Traces an entry of an output's index back to its source, its input file and its record.

The index stores only numbers. The manifest has the inputs and the sources that they stand for.
"""

import os
from bisect import bisect_right
from typing import Any, NamedTuple

from tokprep.output import index
from tokprep.output.manifest import Manifest
from tokprep.storage.archives import in_member, member_of
from tokprep.tables import PADDING


def _is_mix(manifest: Manifest) -> bool:
    return manifest.config["source"]["_target_"] == "tokprep.sources.Mix"


def source_configs(manifest: Manifest) -> list[dict[str, Any]]:
    """Return the settings of each of an output's sources, in the order of `manifest.sources`."""
    settings = manifest.config["source"]
    if not _is_mix(manifest):
        return [settings]
    return [settings["sources"][source.name]["source"] for source in manifest.sources]


def source_number(manifest: Manifest, input_number: int) -> int:
    """Return the index in `manifest.sources` of the source that has this input."""
    return bisect_right([source.inputs[1] for source in manifest.sources], input_number)


def input_is_available(manifest: Manifest, input_number: int) -> bool:
    """Tell whether an input is a local file that still has the size it had when the output was built."""
    file = manifest.inputs[input_number]
    return os.path.isfile(file.path) and os.path.getsize(file.path) == file.size


class Origin(NamedTuple):
    """The record from which a segment came."""

    input: str
    record: int  # Counted from 1.
    member: int  # Its number in an archive, or 0.
    after_byte: int  # The byte from which `record` counts. It is 0 unless the input is no longer there.
    kept: dict[str, Any]  # The fields of `source.keep`.
    source: str | None = None  # Its source's name, if the output is a mix.

    def __str__(self) -> str:
        text = index.exact_origin(self.input, in_member(self.member, self.record), 0)
        return f"{text} after byte {self.after_byte}" if self.after_byte else text

    def flat(self) -> dict[str, Any]:
        """Return one dict with the origin and the kept fields. A field whose name is taken gets a prefix.

        A kept field may itself be called `source`. It stays so, and the name of the mix's source is then `mix.source`.

        >>> Origin("a.zip", 7, 2, 0, {"id": "x", "input": "y"}).flat()
        {'input': 'a.zip', 'record': 7, 'member': 2, 'id': 'x', 'kept.input': 'y'}
        """
        fields: dict[str, Any] = {"input": self.input, "record": self.record}
        if self.member:
            fields["member"] = self.member
        if self.after_byte:
            fields["after_byte"] = self.after_byte
        if self.source is not None:
            fields["mix.source" if "source" in self.kept else "source"] = self.source
        for name, value in self.kept.items():
            is_taken = name in ("input", "record", "member", "after_byte")
            fields[f"kept.{name}" if is_taken else name] = value
        return fields


def origin_of(
    manifest: Manifest, input_number: int, record: int, after_byte: int, *, kept: dict[str, Any]
) -> Origin | None:
    """Describe the origin that an entry of the index names, or return None if the entry is padding."""
    if input_number == PADDING:
        return None
    path = manifest.inputs[input_number].path
    member, record = member_of(record)
    if after_byte and input_is_available(manifest, input_number):
        source = source_configs(manifest)[source_number(manifest, input_number)]
        records_are_lines = source["_target_"] != "tokprep.sources.Tokens"
        if records_are_lines:
            record += index.lines_before(path, after_byte)
            after_byte = 0
    source_name = manifest.sources[source_number(manifest, input_number)].name if _is_mix(manifest) else None
    return Origin(path, record, member, after_byte, kept, source_name)
