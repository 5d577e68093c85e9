"""Batches whose records have been found but not yet parsed, so that another process can parse them.

Only one process can find the records of a compressed file or a table, and parsing is most of the work of reading. So a
reader may yield `RawRecords` in place of any batch. A source's `read` still gives only parsed batches, through
`ParsedBatches`. A job asks for them `unparsed`, and calls `parsed` in whichever worker encodes them.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from tokprep.inputs import Records
from tokprep.sources.fields import Fields


@dataclass(kw_only=True)
class RawRecords(Records):
    """A batch that has each record's bytes in `texts`, and all else that it needs to parse them. It can be pickled."""

    fields: Fields

    def parse(self) -> Records:
        """Return the records' documents, with the notes and the position that this batch has."""
        records = self._documents()
        records.notes += self.notes
        records.position = self.position
        records.from_unit_start = self.from_unit_start
        return records

    def have_one_entry_each(self) -> bool:
        """Tell, without building any record, whether `parse` is sure to give exactly one entry for each."""
        return self.fields.join is not None

    def _documents(self) -> Records:
        """Parse the records, and number them by `numbers` and `noun`."""
        raise NotImplementedError


class ParsedBatches(Iterator[Records]):
    """An iterator that parses a reader's batches as they are taken."""

    def __init__(self, batches: Iterator[Records]) -> None:
        self.unparsed = batches

    def __next__(self) -> Records:
        return parsed(next(self.unparsed))


def unparsed(batches: Iterator[Records]) -> Iterator[Records]:
    """Given what a source's `read` has returned, leave the parsing to the caller if that is possible."""
    return batches.unparsed if isinstance(batches, ParsedBatches) else batches


def parsed(records: Records) -> Records:
    """Parse a batch if it is raw, and otherwise return it as it is."""
    return records.parse() if isinstance(records, RawRecords) else records


def countable(records: Records) -> Records:
    """Return a batch in a form that has as many texts as `parsed` will give. Parse it only if that is needed."""
    if isinstance(records, RawRecords) and not records.have_one_entry_each():
        return records.parse()
    return records
