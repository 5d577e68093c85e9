"""The header of a table, and with it the delimiter."""

import csv
import shlex
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from tokprep.inputs import Damage
from tokprep.sources.fields import Fields

_HEADLESS_ROWS = 10
_RARE_DELIMITERS = "|:^~\x01,;\t"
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
    """The delimiter is the one that gives the first rows equally many cells."""
    widths = {one: [len(row) for row in _rows(opening, one)] or [0] for one in delimiters}
    parting = [one for one in delimiters if widths[one][0] > 1]
    steady = [one for one in parting if len(set(widths[one][:_HEADLESS_ROWS])) == 1]
    if len(steady) > 1 and steady[0] != "\t":
        raise Damage(f"its columns may be parted by {' or '.join(map(repr, steady))}; set source.delimiter")
    delimiter = (steady or parting or delimiters)[0]
    names = [str(number) for number in range(1, widths[delimiter][0] + 1)]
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


def _rows(lines: list[str], delimiter: str) -> Iterator[list[str]]:
    with suppress(csv.Error):
        yield from filter(None, csv.reader(lines, delimiter=delimiter))


def _why_not_found(first_line: str, names: list[str], fields: Fields) -> str:
    for delimiter in _RARE_DELIMITERS + " " * (len(names) == 1):
        if fields.text_columns(next(_rows([first_line], delimiter), [])):
            setting = "source.delimiter=" + delimiter.replace("\t", "\\t")
            return f"its columns seem to be parted by {delimiter!r}; set {shlex.quote(setting)}"
    return f"{fields.missing(names)}. {_NO_HEADER}"
