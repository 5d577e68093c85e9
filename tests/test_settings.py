"""What of a user's stage goes into an output's identity."""

import re
import subprocess
import sys
import threading
from collections import deque
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from enum import Enum, IntEnum, StrEnum
from functools import partial
from typing import Any

import httpx2
import numpy as np
import pytest
import yaml

from tests.support import ROOT, job, slow, texts_in
from tokprep import TokprepError
from tokprep.output.describing import describe, without_contents
from tokprep.settings import flatten
from tokprep.sinks import Npy
from tokprep.sources import Input, Listing, Records

Colour, Level, Mode = Enum("Colour", "RED BLUE"), IntEnum("Level", "LOW HIGH"), StrEnum("Mode", "FAST SLOW")


class Words:
    def listing(self):
        return Listing(inputs=[Input(path="words", size=1)])

    def read(self, unit):
        yield Records([str(word).encode() for word in sorted(self.setting)])


@dataclass
class Field(Words):
    setting: Any = None


class Attribute(Words):
    def __init__(self, setting):
        self.setting = setting


class Renamed(Words):
    def __init__(self, setting):
        self._kept = setting


class Slotted:
    __slots__ = ("setting",)

    def __init__(self, setting):
        self.setting = setting


class Inheriting(Npy):
    def __init__(self, setting, **others):
        super().__init__(**others)
        self.setting = setting


class Connected(Words):
    def __init__(self, pattern, client=None):
        self.pattern, self.client = pattern, client
        self.regex, self.lock, self.seen, self.reader = re.compile(pattern), threading.Lock(), set(), self.read


def longer_than(size):
    return lambda text: len(text) > size


PAIRS = {
    "set": lambda: ({"a", "b"}, {"a", "c"}),
    "sets in a list": lambda: ([frozenset({1})], [frozenset({2})]),
    "array": lambda: (np.arange(5000), np.where(np.arange(5000) == 2500, 0, np.arange(5000))),
    "shape": lambda: (np.zeros((2, 3)), np.zeros((3, 2))),
    "array of objects": lambda: (np.array(["a", None]), np.array(["b", None])),
    "NumPy integer": lambda: (np.int64(1), np.int64(2)),
    "NumPy float": lambda: (np.float64(1), np.float64(2)),
    "bytes": lambda: (b"a", b"b"),
    "enum": lambda: (Colour.RED, Colour.BLUE),
    "integer enum": lambda: (Level.LOW, Level.HIGH),
    "string enum": lambda: (Mode.FAST, Mode.SLOW),
    "pattern": lambda: (re.compile("a"), re.compile("a", re.IGNORECASE)),
    "function": lambda: (str.upper, str.lower),
    "lambda": lambda: (lambda text: text + "a", lambda text: text + "b"),
    "closure": lambda: (longer_than(1), longer_than(2)),
    "partial": lambda: (partial(round, ndigits=1), partial(round, ndigits=2)),
    "method": lambda: (re.compile("a").match, re.compile("b").match),
    "class": lambda: (Field, Attribute),
    "range": lambda: (range(1), range(2)),
    "date": lambda: (date(2020, 1, 1), date(2020, 1, 2)),
    "decimal": lambda: (Decimal(1), Decimal(2)),
    "deque": lambda: (deque("a"), deque("b")),
    "nested": lambda: (Field(Attribute({1})), Field(Attribute({2}))),
}


@pytest.mark.parametrize("stage", [Field, Attribute, Renamed, Slotted, Inheriting])
@pytest.mark.parametrize("kind", PAIRS)
def test_another_value_is_another_identity_and_an_equal_one_is_not(stage, kind):
    one, other, again, _ = (describe(stage(value), identity=True) for value in (*PAIRS[kind](), *PAIRS[kind]()))
    assert again == one != other
    assert yaml.safe_load(yaml.safe_dump(one)) == one


@slow
def test_identities_are_the_same_in_every_process():
    code = "from tests.test_settings import *; print(describe([Field({*'abcdefgh'}), [v() for v in PAIRS.values()]]))"
    runs = ({"PYTHONPATH": str(ROOT), "PYTHONHASHSEED": seed} for seed in "12")
    first, second = (subprocess.check_output([sys.executable, "-c", code], env=env) for env in runs)
    assert first == second


@pytest.mark.parametrize("container", [set, np.array])
def test_a_job_with_a_changed_value_is_not_already_finished(container):
    assert texts_in(job(Field(container([1, 2]))).run().folder) == ["1", "2"]
    assert job(Field(container([1, 2]))).run().was_finished
    with pytest.raises(TokprepError, match=r"another config: source\.setting"):
        job(Field(container([1, 3]))).run()


def test_clients_locks_and_what_follows_from_the_arguments_stay_out(caplog):
    with httpx2.Client() as client:
        described = describe(Connected("a+", client), identity=True)
        as_field = describe(Field(client), identity=True)
    assert described == {"_target_": "tests.test_settings.Connected", "pattern": "a+"}
    assert as_field == without_contents(as_field)
    assert "httpx2.Client" in caplog.text and "lock" not in caplog.text


def test_without_contents_an_identity_is_the_first_releases():
    released = {"_target_": "tests.test_settings.Field", "setting": [{"_target_": "builtins.set"}]}
    assert without_contents(describe(Field([{1}]), identity=True)) == released
    assert without_contents(flatten(describe(Renamed({1})))) == {"_target_": "tests.test_settings.Renamed"}


def test_a_stage_may_hold_itself():
    stage = Field()
    stage.setting = [stage, stage.read, lambda: stage]
    assert describe(stage) == describe(stage)
