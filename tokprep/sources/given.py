"""Turning what a Python program passes as `source=` into a source. A path or a list of texts will do."""

import os
from typing import Any

from tokprep.errors import TokprepError, log
from tokprep.sources.files import Files
from tokprep.sources.in_memory import InMemory, is_dataset

_ADVICE_BY_TYPE = {
    "DatasetDict": "Choose a split, as in data['train']",
    "IterableDataset": "A stream cannot be resumed. Name the data set instead, as in Hub(name=...)",
    "DataFrame": "Give a column, as in frame['text'].to_list()",
}
_GENERAL_ADVICE = "Give a path, a list of strings, a datasets.Dataset, or a source such as Files(path='data/')"


def as_source(given: Any) -> Any:
    """Wrap a path in `Files`, and a list or a data set in `InMemory`. Return a source or a mix as it is."""
    if isinstance(given, str | os.PathLike):
        return Files(path=given)
    if isinstance(given, list | tuple):
        return _source_for_list(given)
    if is_dataset(given):
        return InMemory(data=given)
    is_class = isinstance(given, type)
    if not is_class and (hasattr(given, "listing") or hasattr(given, "sources")):
        return given
    type_name = "class" if is_class else type(given).__name__
    raise TokprepError(f"A {type_name} is no source. {_ADVICE_BY_TYPE.get(type_name, _GENERAL_ADVICE)}.")


def _source_for_list(items: list[Any] | tuple[Any, ...]) -> Files | InMemory:
    if items and all(isinstance(item, os.PathLike) for item in items):
        return Files(path=items)
    if items and all(isinstance(item, str) and os.path.lexists(item) for item in items):
        log.warning("The source's strings are taken as texts. To read the files that they name, give Files(path=...).")
    return InMemory(data=items)
