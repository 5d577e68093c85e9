"""Input past a stated limit is refused or left out, quickly and in little memory."""

import pytest

from tests.support import build, inspect, manifest_of, write
from tokprep.sources import Files


def nested(depth, opening, closing):
    return opening * depth + b"1" + closing * depth


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("deep", nested(101, b"[", b"]")),
        ("deep", nested(990, b"[", b"]")),
        ("deep", nested(990, b'{"a":', b"}")),
        ("deep.a", b"[" * 990 + b'{"a": 1}' + b"]" * 990),
    ],
    ids=["101 lists", "990 lists", "990 objects", "a path through lists"],
)
def test_a_kept_field_that_is_nested_too_deeply_is_left_out_with_a_warning(name, value):
    path = write("a.jsonl", b'{"text": "a", "id": 7, "deep": %s}\n' % value)
    folder = build(Files(path=path, keep=["id", name]), workers=1)
    assert inspect(folder, row=0)["rows"][0]["segments"][0]["kept"] == {"id": 7}
    (warning,) = manifest_of(folder)["warnings"]
    assert f"line 1: A record's field {name} is nested over 100 levels deep" in warning


def test_a_kept_field_may_have_a_hundred_levels():
    expected = 1
    for _ in range(100):
        expected = [expected]
    folder = build(Files(path=write("a.jsonl", [{"text": "a", "deep": expected}]), keep="deep"), workers=1)
    assert inspect(folder, row=0)["rows"][0]["segments"][0]["kept"] == {"deep": expected}
