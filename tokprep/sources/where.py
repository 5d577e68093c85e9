"""`source.where`: comparisons on a record's fields. They are parsed, and never run as code."""

import ast
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

from tokprep.errors import TokprepError
from tokprep.tables import Array

_OPERATORS: dict[type[ast.cmpop], Callable[[Any, Any], bool]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda value, options: value in options,
    ast.NotIn: lambda value, options: value not in options,
}
_WORDS = {"true": True, "false": False, "null": None}
_STRING_OR_LONE_EQUALS = re.compile(r"""("[^"]*"|'[^']*')|(?<![<>=!])=(?!=)""")
_LONGEST = 10_000


class Incomparable(Exception):
    pass


@dataclass(slots=True)
class Comparison:
    path: list[str]
    compare: Callable[[Any, Any], bool]
    expected: Any

    def of_one(self, value: Any) -> bool:
        for key in self.path:
            value = value.get(key) if isinstance(value, dict) else None
        return self.holds_for(value)

    def holds_for(self, value: Any) -> bool:
        example = self.expected[0] if isinstance(self.expected, list) else self.expected
        if value is None and example is not None:
            return False
        try:
            if isinstance(value, str) and isinstance(example, int | float):  # every cell of a CSV file is a string
                if not value.strip():
                    return False
                value = _WORDS[value.lower()] if isinstance(example, bool) else float(value)
            elif isinstance(example, str) and not isinstance(value, str):
                value = str(value)
            return self.compare(value, self.expected)
        except (TypeError, ValueError, KeyError):
            found = f"{'.'.join(self.path)}={value!r:.40}"
            raise Incomparable(f"source.where cannot compare {found} with {self.expected!r}") from None


Masks = Callable[[Comparison], Array]


class _Test(NamedTuple):
    of_one: Callable[[Any], bool]
    of_many: Callable[[Masks], Array]


class Condition:
    """A field that is missing or null passes no comparison, except one with `null`.

    >>> keep = Condition("score >= 3 and meta.lang in [en, 'fr']")
    >>> keep({"score": 4, "meta": {"lang": "fr"}}), keep({"score": "2.5", "meta": {"lang": "fr"}}), keep({})
    (True, False, False)
    """

    def __init__(self, text: str) -> None:
        self.fields: list[str] = []
        self.optional_fields: set[str] = set()  # Those compared with null, which the user knows may be missing.
        try:
            if len(text) > _LONGEST:
                raise ValueError
            source = _STRING_OR_LONE_EQUALS.sub(lambda match: match[1] or "==", text.strip())
            self._test = self._compile(ast.parse(source, mode="eval").body)
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            raise TokprepError(
                f"source.where={text[:200]} is not a comparison of a field with a value. "
                "Write it like \"int_score>=3 and language in [en, 'pt-BR']\"."
            ) from None

    def __call__(self, record: Any) -> bool:
        return self._test.of_one(record)

    def of_many(self, masks: Masks) -> Array:
        """Which of some records pass, given which of them pass each comparison."""
        return self._test.of_many(masks)

    def _compile(self, node: ast.expr) -> _Test:
        match node:
            case ast.BoolOp(op, values):
                tests = [self._compile(value) for value in values]
                combine, merge = (all, operator.and_) if isinstance(op, ast.And) else (any, operator.or_)
                return _Test(
                    lambda record: combine(test.of_one(record) for test in tests),
                    lambda masks: reduce(merge, (test.of_many(masks) for test in tests)),
                )
            case ast.UnaryOp(ast.Not(), operand):
                test = self._compile(operand)
                return _Test(lambda record: not test.of_one(record), lambda masks: ~test.of_many(masks))
            case ast.Compare(left, [op], [right]) if type(op) in _OPERATORS:
                path, expected = _path(left), _literal(right)
                if isinstance(op, ast.In | ast.NotIn) != isinstance(expected, list):
                    raise ValueError
                self.fields.append(".".join(path))
                if expected is None:
                    self.optional_fields.add(".".join(path))
                comparison = Comparison(path, _OPERATORS[type(op)], expected)
                return _Test(comparison.of_one, lambda masks: masks(comparison))
        raise ValueError


def _path(node: ast.expr) -> list[str]:
    match node:
        case ast.Name(name):
            return [name]
        case ast.Attribute(parent, name):
            return [*_path(parent), name]
    raise ValueError


def _literal(node: ast.expr) -> Any:
    match node:
        case ast.Name(word):
            return _WORDS.get(word, word)
        case ast.List(items) | ast.Tuple(items) if items:
            return [_literal(item) for item in items]
        case ast.Constant(str() | int() | float() | None as value):
            return value
        case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
            return -number
    raise ValueError
