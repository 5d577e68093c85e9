"""What a Python program may give in place of a source."""

import os
from typing import Any

from tokprep.errors import TokprepError, log
from tokprep.sources.files import Files
from tokprep.sources.in_memory import InMemory, is_dataset

_ADVICE = {
    "DatasetDict": "Choose a split, as in data['train']",
    "IterableDataset": "A stream cannot be resumed. Name the data set instead, as in Hub(name=...)",
    "DataFrame": "Give a column, as in frame['text'].to_list()",
}


def as_source(given: Any) -> Any:
    if isinstance(given, str | os.PathLike):
        return Files(path=given)
    if isinstance(given, list | tuple) and given and all(isinstance(item, os.PathLike) for item in given):
        return Files(path=given)
    if (
        isinstance(given, list | tuple)
        and given
        and all(isinstance(one, str) and os.path.lexists(one) for one in given)
    ):
        log.warning("The source's strings are taken as texts. To read the files that they name, give Files(path=...).")
    if isinstance(given, list | tuple) or is_dataset(given):
        return InMemory(data=given)
    if isinstance(given, type) or not (hasattr(given, "listing") or hasattr(given, "sources")):
        kind = type(given).__name__
        advice = _ADVICE.get(kind, "Give a path, a list of strings, a datasets.Dataset, or such as Files(path='data/')")
        raise TokprepError(f"A {'class' if isinstance(given, type) else kind} is no source. {advice}.")
    return given
