"""The fixtures that type commands."""

from pathlib import Path

import pytest

from tests.advice.inputs import FILES
from tests.advice.terminal import Shell, Terminal
from tests.support import write


@pytest.fixture
def input_files():
    for name, content in FILES.items():
        write(name, content)
    Path("data").symlink_to("d")  # It is the folder in an example.


@pytest.fixture
def terminal(input_files, caplog):
    return Terminal(caplog)


@pytest.fixture
def shell(input_files, caplog):
    return Shell(caplog)
