"""Taking the documents out of a parsed record, whatever format it came in."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from tokprep.errors import few
from tokprep.inputs import Records
from tokprep.settings import FREE, check_choice, count
from tokprep.sources.where import Condition, Incomparable
from tokprep.tables import Status

AUTO_KEYS = ("text", "content")
NOT_UTF8 = "the text has invalid UTF-8 or a lone surrogate; for another encoding, set e.g. source.encoding=cp1252"


@dataclass(kw_only=True)
class TextSource:
    """The settings that all sources of text share."""

    text_key: str = "auto"
    join: str | None = "\n"
    where: str | None = None
    on_error: str = field(default="fail", metadata=FREE)
    max_document_bytes: int = field(default=64 << 20, metadata=FREE)

    def __post_init__(self) -> None:
        check_choice("source.on_error", self.on_error, ("fail", "skip"))
        self.text_key = str(self.text_key)
        self.max_document_bytes = count("source.max_document_bytes", self.max_document_bytes)
        if isinstance(self.where, list):
            self.where = " and ".join(f"({condition})" for condition in self.where)
        self.fields = Fields(self.text_key, self.join, self.where, self.max_document_bytes)


class Unreadable(Exception):
    """One record is damaged. The message is the cause."""


class Fields:
    def __init__(self, text_key: str, join: str | None, where: str | None, max_bytes: int) -> None:
        self.text_key, self.max_bytes = text_key, max_bytes
        self.join = None if join is None else str(join).encode()
        self.condition = Condition(str(where)) if where else None
        self.key_found = ""  # where some record had its text, for `action=plan` to show
        self._path = [] if text_key == "auto" else text_key.split(".")
        self.too_long = f"the record is over {max_bytes:,} bytes; to take it, raise source.max_document_bytes"

    @cached_property
    def plain_keys(self) -> tuple[str, ...]:
        """The keys under which a plain string, in a record that has none of the earlier keys, is all there is to do."""
        return () if self.condition else AUTO_KEYS if self.text_key == "auto" else (self.text_key,)

    def text_columns(self, names: Collection[str]) -> list[str]:
        """Those of a table's columns that may hold the text, the best first."""
        if self.text_key == "auto":
            return _matching(AUTO_KEYS, names)
        return _matching([self.text_key], names) or _matching(self.text_key.split(".")[:1], names)

    def missing(self, names: Collection[str]) -> str:
        wanted = " or ".join(AUTO_KEYS) if self.text_key == "auto" else self.text_key
        found = few(name[:40] for name in names) or "no fields"
        return f"no field named {wanted} (found: {found}); set source.text_key to the one that holds the text"

    def documents(self, record: Any) -> list[bytes] | Status:
        """
        >>> Fields("auto", "+", None, 99).documents({"Text": [{"text": "a"}, {"text": "b"}]})
        [b'a+b']
        """
        try:
            if self.condition and not self.condition(record):
                return Status.FILTERED
            texts = list(self._texts(record, self._path))
        except Incomparable as error:
            raise Unreadable(str(error)) from None
        except UnicodeEncodeError as error:
            # Readers pass invalid bytes on as the surrogates of Python's `surrogateescape`.
            escaped_byte = "\udc80" <= (char := error.object[error.start]) <= "\udcff"
            raise Unreadable(NOT_UTF8 if escaped_byte else f"the text has a lone surrogate, {char!a}") from None
        except UnicodeDecodeError:
            raise Unreadable(NOT_UTF8) from None
        if not texts:
            return Status.NULL
        self.key_found = self.key_found or self._trail(record, self._path).removeprefix(".")
        if sum(map(len, texts)) > self.max_bytes:
            raise Unreadable(self.too_long)
        return texts if self.join is None else [self.join.join(texts) if any(texts) else b""]

    def _texts(self, value: Any, path: list[str]) -> Iterator[bytes]:
        if isinstance(value, dict):
            key, path = self._step(value, path)
            yield from self._texts(value[key], path)
        elif isinstance(value, list):
            for item in value:
                yield from self._texts(item, path)
        elif isinstance(value, str) and not path:
            yield value.encode()
        elif isinstance(value, bytes) and not path:
            value.decode()
            yield value
        elif value is not None and value == value:  # pandas writes a missing text as NaN
            raise Unreadable(f"found {value!r:.40} where the text should be; check source.text_key")

    def _step(self, record: dict[str, Any], path: list[str]) -> tuple[str, list[str]]:
        """The key to follow, and what is left of the path."""
        if path and (whole := _matching([".".join(path)], record)):  # a key may itself have dots
            keys, path = whole, []
        else:
            keys, path = _matching(path[:1] or AUTO_KEYS, record), path[1:]
        if not keys:
            raise Unreadable(self.missing(record))
        return next((key for key in keys if record[key] is not None), keys[0]), path

    def _trail(self, value: Any, path: list[str]) -> str:
        if isinstance(value, list) and value:
            return "[]" + self._trail(value[0], path)
        if isinstance(value, dict):
            key, path = self._step(value, path)
            return f".{key}{self._trail(value[key], path)}"
        return ""


def _matching(wanted: Collection[str], names: Collection[str]) -> list[str]:
    """The names that are wanted, exactly if there are such, or else in another letter case."""
    exact = [key for key in wanted if key in names]
    return exact or [name for key in wanted for name in names if name.strip().lower() == key.lower()]


class Collector:
    """Gathers records one by one, where no faster way applies."""

    def __init__(self, fields: Fields, noun: str) -> None:
        self._fields, self._noun = fields, noun
        self._reset()

    def add(self, number: int, record: Any, hint: str = "") -> None:
        try:
            found = self._fields.documents(record)
        except Unreadable as error:
            return self.skip(number, Status.DAMAGED, f"{error}{hint}")
        except RecursionError:
            return self.skip(number, Status.DAMAGED, f"the record is nested too deeply{hint}")
        if isinstance(found, Status):
            return self.skip(number, found)
        self._texts += found
        self._numbers += [number] * len(found)
        self.size += sum(map(len, found)) + 1
        return None

    def skip(self, number: int, status: Status, cause: str = "") -> None:
        self._skips[len(self._texts)] = status, cause
        self._texts.append(b"")
        self._numbers.append(number)
        self.size += 100

    def take(self) -> Records:
        records = Records(self._texts, self._numbers, self._skips, noun=self._noun)
        self._reset()
        return records

    def _reset(self) -> None:
        self._texts: list[bytes] = []
        self._numbers: list[int] = []
        self._skips: dict[int, tuple[Status, str]] = {}
        self.size = 0
