"""FORWARDING STUB."""

from collections.abc import Iterator
from typing import Any

from tokprep.inputs import Records, Unit
from tokprep.sources.tokens import Tokens


def in_output(unit: Unit, tokenizer: Any, *, rejoin: bool, keep: Any, masks: bool) -> Iterator[Records]:
    return Tokens(path=unit.input.detail, train_on="all").read_ids(unit, tokenizer, file_by_file=not rejoin)
