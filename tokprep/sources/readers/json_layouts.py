"""Telling a person what to set when a JSON value is not one record, but a whole data set."""

from typing import Any

from tokprep.errors import few, visible
from tokprep.sources.fields import is_conversation

MAY_WRAP = "; or if it holds a list of records, set source.records to that list's key"
_DEEPEST_PATH = 3


def explain_layout(record: Any) -> str | None:
    """
    >>> explain_layout({"meta": {}, "response": {"docs": [{"text": "a"}]}}).rpartition(", ")[2]
    'set source.records=response.docs'
    """
    if not isinstance(record, dict) or is_conversation(record):
        return None
    rows = [value.keys() for value in record.values() if isinstance(value, dict)]
    if (
        rows
        and len(rows) == len(record)
        and rows[0]
        and all(keys == rows[0] and all(map(str.isdigit, keys)) for keys in rows)
    ):
        return (
            "this is pandas' default layout, with an object for each column; "
            'save it again with to_json(orient="records", lines=True)'
        )
    if path := _longest_list(record, _DEEPEST_PATH)[1]:
        return (
            f"the text's field is not at the top (found: {few(record)}); for one document of each record, "
            f"set source.text_key; if each item of {visible(path)} is a document, set source.records={visible(path)}"
        )
    return None


def _longest_list(value: Any, depth: int) -> tuple[int, str]:
    """Of objects: its length, and the dotted path to it."""
    if isinstance(value, list):
        return len(value) if value and isinstance(value[0], dict) else 0, ""
    found = (
        [(key, _longest_list(item, depth - 1)) for key, item in value.items()]
        if isinstance(value, dict) and depth
        else []
    )
    return max(
        ((length, f"{key}.{rest}".removesuffix(".")) for key, (length, rest) in found if length), default=(0, "")
    )
