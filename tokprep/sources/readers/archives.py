"""tar and zip, whose members are read as the files of a folder are."""

import io
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import IO

from tokprep.errors import TokprepError, few
from tokprep.inputs import Damage, Input, Note, Records, Unit
from tokprep.sources.options import ReadOptions
from tokprep.storage.archives import MAX_MEMBERS, in_member, members
from tokprep.storage.discovery import OF_THE_SPLIT, choose_files, no_such_split
from tokprep.storage.file_names import archive_type, is_hidden
from tokprep.tables import Status

_LARGEST_HELD_BYTES = 256 << 20

ReadFile = Callable[[IO[bytes], Unit, ReadOptions], Iterator[Records]]


def read(file: IO[bytes], archive: Input, options: ReadOptions, read_file: ReadFile) -> Iterator[Records]:
    """This goes through the archive twice, as the choice of members depends on all of their names."""
    sizes: dict[str, int] = {}
    with suppress(Damage):  # it is met again, after the members before it
        for number, name, size, _ in members(file, archive.name):
            sizes[name] = size
            if number > MAX_MEMBERS:
                raise TokprepError(f"{archive.path} has over {MAX_MEMBERS:,} members. Split it into several.")
    visible = {name: size for name, size in sizes.items() if not any(map(is_hidden, name.split("/")))}
    choice = choose_files(visible, options.wanted, archive.path, by_split=True)
    chosen = set(choice.names)
    left_out = {
        "passed_over": sorted(sizes.keys() - chosen - {*choice.other_splits}),
        "other_splits": choice.other_splits,
    }
    notes = [Note(kind, few(names, 4)) for kind, names in left_out.items() if names]
    notes += [Note("warning", warning) for warning in choice.warnings]
    if not (choice.has_the_split or options.split in ("train", None) or archive.detail == OF_THE_SPLIT):
        raise no_such_split(str(options.split), archive.path)
    yield Records([b""], [0], {0: (Status.BLANK, "")}, notes=[(0, note) for note in notes])
    number = 0
    try:
        for number, name, size, content in members(file, archive.name):
            inner = Input(path=f"{archive.path}/{name}", name=name, size=size, stamp=f"{archive.stamp} {number}")
            for records in _read_member(content, inner, archive, options, read_file) if name in chosen else ():
                records.numbers = [in_member(number, record) for record in records.numbers or ()]
                records.noun, records.from_unit_start, records.position = f"{name}, {records.noun}", False, file.tell()
                yield records
    except Damage as damage:
        yield _damaged(in_member(number + 1, number + 1), damage, "member")


def _read_member(
    content: Callable[[], IO[bytes]], inner: Input, archive: Input, options: ReadOptions, read_file: ReadFile
) -> Iterator[Records]:
    try:
        if archive_type(inner.name):
            raise Damage("this is an archive within an archive; unpack the outer one first")
        file = content()
        if archive_type(archive.name) == "tar" and options.format_of(inner) in ("parquet", "arrow"):
            if inner.size > _LARGEST_HELD_BYTES:  # it is read from its end, and a tar only forwards
                raise Damage("this is too large to be read inside a tar; unpack that first")
            file = io.BytesIO(file.read())
        yield from read_file(file, Unit(inner, 0, inner.size), options)
    except Damage as damage:
        yield _damaged(1, damage, "record")


def _damaged(number: int, damage: Damage, noun: str) -> Records:
    return Records([b""], [number], {0: (Status.DAMAGED, str(damage))}, noun=noun)
