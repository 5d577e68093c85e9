"""The reader for tar and zip files, whose members are chosen and read like the files of a folder.

It goes through an archive twice, because the choice of members depends on all of their names.
"""

import io
from collections.abc import Iterator
from contextlib import suppress
from typing import IO

from tokprep.errors import TokprepError, few
from tokprep.inputs import Damage, Input, Note, Records, Unit
from tokprep.sources.options import ReadOptions
from tokprep.sources.readers.collector import damaged_records
from tokprep.sources.readers.detect import read_file
from tokprep.storage.archives import MAX_MEMBERS, Member, in_member, members
from tokprep.storage.discovery import OF_THE_SPLIT
from tokprep.storage.file_choice import ChosenFiles, choose_files, no_such_split
from tokprep.storage.file_names import archive_type, is_hidden
from tokprep.tables import Status

_MAX_BYTES_IN_MEMORY = 256 << 20


def read(file: IO[bytes], archive: Input, options: ReadOptions) -> Iterator[Records]:
    """Yield the records of an archive's data files. Each record's number also tells its member."""
    sizes = _member_sizes(file, archive)
    chosen = _choose_members(sizes, archive, options)
    # Each note has to belong to an entry of a batch. So the notes about the whole archive get a blank entry.
    notes = [(0, note) for note in _notes_on_choice(sizes, chosen)]
    yield Records(texts=[b""], numbers=[0], skips={0: (Status.BLANK, "")}, notes=notes)

    chosen_names = set(chosen.names)
    last_member = 0
    try:
        for member in members(file, archive.name):
            last_member = member.number
            if member.name not in chosen_names:
                continue
            for records in _read_member(member, archive, options):
                records.numbers = [in_member(member.number, number) for number in records.numbers or ()]
                records.noun = f"{member.name}, {records.noun}"
                records.from_unit_start = False
                records.position = file.tell()
                yield records
    except Damage as damage:
        lost_member = last_member + 1
        # The member's number also serves as the record's, so that a message says "member N".
        yield damaged_records([in_member(lost_member, lost_member)], str(damage), noun="member")


def _member_sizes(file: IO[bytes], archive: Input) -> dict[str, int]:
    """Return each member's size by its name, as far as the archive can be read."""
    sizes = {}
    with suppress(Damage):  # The second pass reports it, after the members that come before it.
        for member in members(file, archive.name):
            if member.number > MAX_MEMBERS:
                raise TokprepError(f"{archive.path} has over {MAX_MEMBERS:,} members. Split it into several.")
            sizes[member.name] = member.size
    return sizes


def _choose_members(sizes: dict[str, int], archive: Input, options: ReadOptions) -> ChosenFiles:
    visible_sizes = {name: size for name, size in sizes.items() if not any(map(is_hidden, name.split("/")))}
    chosen = choose_files(visible_sizes, options.file_filter, archive.path, by_split=True)
    has_the_split = chosen.has_the_split or archive.detail == OF_THE_SPLIT
    if options.split not in ("train", None) and not has_the_split:
        raise no_such_split(str(options.split), archive.path)
    return chosen


def _notes_on_choice(sizes: dict[str, int], chosen: ChosenFiles) -> Iterator[Note]:
    skipped_names = sorted(sizes.keys() - {*chosen.names, *chosen.other_splits})
    if skipped_names:
        yield Note("passed_over", few(skipped_names, 4))
    if chosen.other_splits:
        yield Note("other_splits", few(chosen.other_splits, 4))
    for warning in chosen.warnings:
        yield Note("warning", warning)


def _read_member(member: Member, archive: Input, options: ReadOptions) -> Iterator[Records]:
    """Yield the records of one member. Damage in it does not stop the reading of the next."""
    path = f"{archive.path}/{member.name}"
    as_input = Input(path=path, name=member.name, size=member.size, stamp=f"{archive.stamp} {member.number}")
    try:
        if archive_type(member.name):
            raise Damage("this is an archive within an archive; unpack the outer one first")
        file = member.open()
        # Parquet and Arrow are read from their end, and a tar can only be read forwards.
        if archive_type(archive.name) == "tar" and options.format_of(as_input) in ("parquet", "arrow"):
            if member.size > _MAX_BYTES_IN_MEMORY:
                raise Damage("this is too large to be read inside a tar; unpack that first")
            file = io.BytesIO(file.read())
        yield from read_file(file, Unit(as_input, 0, member.size), options)
    except Damage as damage:
        yield damaged_records([1], str(damage), "record")
