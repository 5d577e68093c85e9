"""Examples of the documents that transforms have removed, for `action=inspect`."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import Any

import msgspec
import numpy as np

from tokprep.actions.contents import Removed
from tokprep.actions.recheck import texts_of
from tokprep.output.folder import Folder
from tokprep.output.manifest import REMOVED
from tokprep.output.removed import origin_of

_FOR_A_TRANSFORM, _MOST_LINES, _CHARACTERS = 3, 1_000_000, 300


class _Line(msgspec.Struct):
    transform: str


def removed_examples(folder: Folder) -> list[Removed]:
    """The first few of each transform. The list holds no text, so that is read from the input, if it is still there."""
    totals = sum((Counter(source.removed) for source in folder.manifest.sources), Counter[str]())
    found: dict[str, list[Removed]] = {name: [] for name in totals}
    wanted = Counter({name: min(total, _FOR_A_TRANSFORM) for name, total in totals.items()})
    for line in islice(_lines(folder), _MOST_LINES):
        if wanted[name := msgspec.json.decode(line, type=_Line).transform]:
            found[name].append(_example(folder, msgspec.json.decode(line)))
            if not (wanted := wanted - Counter([name])):
                break
    return [example for examples in found.values() for example in examples]


def _lines(folder: Folder) -> Iterator[bytes]:
    size, rest = folder.files.size(REMOVED), b""
    for block in folder.files.array(REMOVED, np.dtype(np.uint8), 0, size).blocks() if size else ():
        *lines, rest = (rest + block.tobytes()).split(b"\n")
        yield from lines


def _example(folder: Folder, line: dict[str, Any]) -> Removed:
    number = [file.path for file in folder.manifest.inputs].index(line["input"])
    record, after_byte = line["record"], line.get("after_byte", 0)
    texts = [] if "member" in line else texts_of(folder.manifest, number, after_byte, {record}).get(record, [])
    return Removed(
        transform=line["transform"],
        origin=origin_of(line),
        reason=line["reason"],
        matched=origin_of(line["matched"]) if "matched" in line else None,
        kept=line.get("kept", {}),
        text=texts[0].decode()[:_CHARACTERS] if len(texts) == 1 else None,
    )
