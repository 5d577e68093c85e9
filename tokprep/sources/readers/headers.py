"""The header of a table, and with it the delimiter."""

import csv
import shlex
from contextlib import suppress
from typing import NamedTuple

from tokprep.inputs import Damage
from tokprep.sources.fields import Fields

_RARE_DELIMITERS = "|:^~\x01"
_NO_HEADER = "If the table has no header, set source.header=false, and source.text_key to the column's number, from 1"


class Header(NamedTuple):
    line: int  # 0 if there is none
    delimiter: str
    names: list[str]


def find_header(opening: list[str], fields: Fields, delimiters: str) -> Header:
    """The first line that names the text column. Whatever is above it is a title."""
    candidates, widest = [], list[str]()
    for number, line in enumerate(opening, 1):
        for delimiter in delimiters:
            with suppress(csv.Error):
                cells = [
                    cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
                ]
                while cells and not cells[-1]:
                    cells.pop()
                if columns := fields.text_columns(cells):
                    candidates.append((number, delimiter, cells, columns))
                if not widest or (len(widest) == 1 and len(cells) > 1):
                    widest = cells
        if any(len(cells) > 1 for _, _, cells, _ in candidates):
            break
    if not candidates:
        raise Damage(_why_not_found(opening[0], widest, fields))
    number, delimiter, cells, columns = candidates[0]
    if len(cells) == 1:  # it is a title if a fuller header follows at once, and its own delimiter shows in its row
        nearby = [found for found in candidates if found[0] <= number + 2 and len(found[2]) > 1]
        same_line = [found for found in candidates if found[0] == number and found[1] in opening[number - 1]]
        number, delimiter, cells, columns = (nearby or same_line or candidates)[0]
    if cells.count(columns[0]) > 1:
        raise Damage(f"two columns are named {columns[0]}; rename the one that is not the text")
    return Header(number, delimiter, cells)


def number_columns(opening: list[str], fields: Fields, delimiters: str) -> Header:
    """The first row tells how many there are."""
    rows = {delimiter: _first_row(opening, delimiter) for delimiter in delimiters}
    delimiter = next((delimiter for delimiter in delimiters if len(rows[delimiter]) > 1), delimiters[0])
    names = [str(number) for number in range(1, len(rows[delimiter]) + 1)]
    if names == ["1"] and fields.keys == ["auto"]:
        names = ["text"]
    if not fields.text_columns(names):
        raise Damage(
            f"its first row has {len(names)} cell(s) between {delimiter!r}; "
            "set source.text_key to the number of the one that holds the text, and check source.delimiter"
        )
    return Header(0, delimiter, names)


def doubt_about(header: Header, *, has_title: bool, fields: Fields) -> str | None:
    """A warning, if the line that was taken for the header may be a row."""
    if has_title:
        return f"Line {header.line} was taken as the header, and the lines above it as a title. {_NO_HEADER}"
    if header.line and any(key.isdigit() for key in fields.keys):
        return f"Line {header.line} was taken as the header, as it has a cell {fields.keys[0]}. {_NO_HEADER}"
    return None


def _first_row(opening: list[str], delimiter: str) -> list[str]:
    with suppress(csv.Error):
        return next(filter(None, csv.reader(opening, delimiter=delimiter)), [])
    return []


def _why_not_found(first_line: str, names: list[str], fields: Fields) -> str:
    for delimiter in _RARE_DELIMITERS + " " * (len(names) == 1):
        if fields.text_columns(_first_row([first_line], delimiter)):
            return f"its columns seem to be parted by {delimiter!r}; set {shlex.quote(f'source.delimiter={delimiter}')}"
    return f"{fields.missing(names)}. {_NO_HEADER}"
