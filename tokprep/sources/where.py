"""`source.where`: a condition on a record's fields.

The text is parsed with Python's `ast`, and never run as code. It becomes a tree of `and`, `or` and `not` whose leaves
each compare a field with a value. The tree can test one record, or a whole batch of a table's rows.
"""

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
_KEYWORDS = {"true": True, "false": False, "null": None}
_STRING_OR_SINGLE_EQUALS = re.compile(r"""(?P<string>"[^"]*"|'[^']*')|(?<![<>=!])=(?!=)""")
_MAX_LENGTH = 10_000


class Incomparable(Exception):
    """A record's value cannot be compared with the condition's, as a list cannot with a number."""


@dataclass(slots=True)
class Comparison:
    """The comparison of one field with a value, such as `meta.score >= 3`."""

    path: list[str]
    compare: Callable[[Any, Any], bool]
    expected: Any  # A list for `in` and `not in`.

    def holds_for_record(self, record: Any) -> bool:
        value = record
        for key in self.path:
            value = value.get(key) if isinstance(value, dict) else None
        return self.holds_for(value)

    def holds_for(self, value: Any) -> bool:
        """Compare a field's value, after converting it between string and number to match the expected value."""
        example = self.expected[0] if isinstance(self.expected, list) else self.expected
        if value is None and example is not None:
            return False
        try:
            if isinstance(value, str) and isinstance(example, int | float):  # Every cell of a CSV file is a string.
                if not value.strip():
                    return False
                value = _KEYWORDS[value.lower()] if isinstance(example, bool) else float(value)
            elif isinstance(example, str) and not isinstance(value, str):
                value = str(value)
            return self.compare(value, self.expected)
        except (TypeError, ValueError, KeyError):
            field = ".".join(self.path)
            raise Incomparable(f"source.where cannot compare {field}={value!r:.40} with {self.expected!r}") from None


MaskOf = Callable[[Comparison], Array]
"""Given a comparison, return a mask of the rows of some batch that pass it."""


class _Test(NamedTuple):
    """A part of a condition, in a form for one record and in a form for a batch."""

    test_record: Callable[[Any], bool]
    test_batch: Callable[[MaskOf], Array]


class Condition:
    """A parsed `source.where`. Call it with a record to see whether that passes.

    A field that is missing or null passes no comparison, except one with `null`.

    >>> passes = Condition("score >= 3 and meta.lang in [en, 'fr']")
    >>> passes({"score": 4, "meta": {"lang": "fr"}}), passes({"score": "2.5", "meta": {"lang": "fr"}}), passes({})
    (True, False, False)
    """

    def __init__(self, text: str) -> None:
        self.fields: list[str] = []  # The dotted path of each comparison's field.
        self.optional_fields: set[str] = set()  # Fields that are compared with null, and so may well be missing.
        try:
            self._test = self._compile(_parse(text))
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            raise TokprepError(
                f"source.where={text[:200]} is not a comparison of a field with a value. "
                "Write it like \"int_score>=3 and language in [en, 'pt-BR']\"."
            ) from None

    def __call__(self, record: Any) -> bool:
        return self._test.test_record(record)

    def test_batch(self, mask_of: MaskOf) -> Array:
        """Return a mask of the rows of a batch that pass, given a way to get that mask for each comparison."""
        return self._test.test_batch(mask_of)

    def _compile(self, node: ast.expr) -> _Test:
        """Turn an expression into a test. Anything that a condition may not contain raises a ValueError."""
        match node:
            case ast.BoolOp(ast.And(), operands):
                return _combine(list(map(self._compile, operands)), all, operator.and_)
            case ast.BoolOp(ast.Or(), operands):
                return _combine(list(map(self._compile, operands)), any, operator.or_)
            case ast.UnaryOp(ast.Not(), operand):
                test = self._compile(operand)
                return _Test(lambda record: not test.test_record(record), lambda mask_of: ~test.test_batch(mask_of))
            case ast.Compare(left, [comparison_operator], [right]) if type(comparison_operator) in _OPERATORS:
                comparison = self._comparison(left, comparison_operator, right)
                return _Test(comparison.holds_for_record, lambda mask_of: mask_of(comparison))
        raise ValueError

    def _comparison(self, left: ast.expr, comparison_operator: ast.cmpop, right: ast.expr) -> Comparison:
        path = _field_path(left)
        expected = _literal(right)
        needs_list = isinstance(comparison_operator, ast.In | ast.NotIn)
        if needs_list != isinstance(expected, list):
            raise ValueError
        field = ".".join(path)
        self.fields.append(field)
        if expected is None:
            self.optional_fields.add(field)
        return Comparison(path, _OPERATORS[type(comparison_operator)], expected)


def _parse(text: str) -> ast.expr:
    """Parse a condition as a Python expression, in which `=` may stand for `==`."""
    if len(text) > _MAX_LENGTH:
        raise ValueError
    expression = _STRING_OR_SINGLE_EQUALS.sub(lambda match: match["string"] or "==", text.strip())
    return ast.parse(expression, mode="eval").body


def _combine(
    tests: list[_Test], combine_results: Callable[[Any], bool], combine_masks: Callable[[Array, Array], Array]
) -> _Test:
    return _Test(
        lambda record: combine_results(test.test_record(record) for test in tests),
        lambda mask_of: reduce(combine_masks, (test.test_batch(mask_of) for test in tests)),
    )


def _field_path(node: ast.expr) -> list[str]:
    match node:
        case ast.Name(name):
            return [name]
        case ast.Attribute(parent, name):
            return [*_field_path(parent), name]
    raise ValueError


def _literal(node: ast.expr) -> Any:
    """Return the value on the right of a comparison. A bare word is a string, except for true, false and null."""
    match node:
        case ast.Name(word):
            return _KEYWORDS.get(word, word)
        case ast.List(items) | ast.Tuple(items) if items:
            return [_literal(item) for item in items]
        case ast.Constant(str() | int() | float() | None as value):
            return value
        case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
            return -number
    raise ValueError
