"""Typing a command, and taking the advice out of what it says."""

import re
import shlex
import shutil
import subprocess
from collections.abc import Callable
from typing import NamedTuple
from unittest.mock import patch

import pytest

from tests import support
from tokprep import Job, TokprepError
from tokprep.cli.summary import summarize
from tokprep.output.compat import FORMAT_VERSION

_USUAL_SETTINGS = "source.path=a.jsonl tokenizer=bytes output_dir=out resources.workers=1"


class Case(NamedTuple):
    """A command, and the advice that it gets."""

    command: str
    says: str  # Some words of the advice, as they stand in the source.
    follow: str  # The keys whose values are taken from the message. Alternatives have " | " between them.
    built: str | None = None  # A command that is run first.
    then: Callable[[], object] = lambda: None  # What happens between the two commands.
    fill: tuple[str, str] = ("", "")  # A placeholder in the message, and what the user writes for it.
    format_version: int = FORMAT_VERSION  # The version in which `built` begins its output.


def for_each(cases):
    """Run a test for each `Case`, and tell the completeness test which messages those cover."""

    def decorate(test):
        test.covers = [case.says for case in cases]
        return pytest.mark.parametrize("case", cases, ids=test.covers)(test)

    return decorate


def follows(words):
    """Declare that a test follows the advice which has these words. The test gets them as `says`.

    Such a test takes several steps, so it counts as slow.
    """

    def decorate(test):
        test.covers = [words]
        return support.slow(pytest.mark.parametrize("says", [words], ids=[""])(test))

    return decorate


def advised(message, keys):
    """Return the last setting of each key in a message, as it was printed. `KEY@0` takes the first instead.

    `KEY=VALUE` is for a value that the message leaves to the user, and is returned as it is. So is `-KEY`.
    """
    return " ".join(_find_setting(message, key) for key in keys.split())


def _find_setting(message, key):
    if key.startswith("-"):
        return key
    if "=" in key:
        assert key.lstrip("'").partition("=")[0] in message, f"{key} is not named in: {message}"
        return key
    key, _, index = key.partition("@")
    settings = re.findall(rf"'{key}=[^']*'|(?<![\w.']){key}=[^\s,;)]*[^\s,;).]", message)
    assert settings, f"{key} is not in: {message}"
    return settings[int(index or -1)]


def arguments(command):
    """Return the usual settings with those of a command on top. `-KEY` leaves a key out, and flags come last."""
    settings = {}
    flags = []
    for argument in shlex.split(f"{_USUAL_SETTINGS} {command}"):
        key = argument.partition("=")[0]
        if argument == "-m" or argument.startswith("--"):
            flags.append(argument)
        elif key.startswith("-"):
            settings.pop(key[1:], None)
        else:
            settings.pop(key, None)
            settings[key] = argument
    return [*settings.values(), *flags]


class Terminal:
    """Types builds in this process, on top of `source.path=a.jsonl tokenizer=bytes output_dir=out`."""

    def __init__(self, caplog):
        self._caplog = caplog

    def run(self, command):
        """Return whether a command succeeded, and all that it said."""
        self._caplog.clear()
        try:
            job = Job.from_overrides(arguments(command))
            summary = summarize(job, job.run(), 1)  # This also logs the manifest's warnings.
        except TokprepError as error:
            return False, f"{self._caplog.text}\n{error}"
        return True, f"{self._caplog.text}\n{summary}"

    def provoke(self, command, says):
        """Check that a command says some words, and return all that it said."""
        _, message = self.run(command)
        assert says in message, message
        return message

    def succeed(self, command, without=None):
        """Check that a command succeeds, and no longer says the words `without`. Return all that it said."""
        has_succeeded, message = self.run(command)
        assert has_succeeded, f"{command}: {message}"
        assert without is None or without not in message, f"{command}: {message}"
        return message

    def follow(self, case):
        """Provoke a case's message, and check that each alternative of its advice helps."""
        for alternative in case.follow.split(" | "):
            shutil.rmtree("out", ignore_errors=True)
            if case.built is not None:
                with patch("tokprep.output.compat.FORMAT_VERSION", case.format_version):
                    self.succeed(case.built)
            case.then()
            was_only_a_warning, message = self.run(case.command)
            assert case.says in message, message
            if was_only_a_warning and "overwrite" not in alternative:
                shutil.rmtree("out")  # Other settings make another output, as they would get another default folder.
            advice = advised(message.replace(*case.fill), alternative)
            self.succeed(f"{case.command} {advice}", without=case.says)


class Shell(Terminal):
    """Types commands in a process of their own. That is slower, but it also runs actions, flags and launchers."""

    def run(self, command):
        done = subprocess.run(support.command(*arguments(command)), capture_output=True, text=True, timeout=240)
        return done.returncode == 0, done.stderr + done.stdout
