"""Gives tests the examples of the reference, so that they run what a reader would type."""

import re
import shlex

from tests.support import ROOT


def example(page, language, heading=None):
    """Return the first block of code in a language on a page of the reference, or the first after a heading."""
    text = (ROOT / "docs/reference" / page).read_text()
    if heading:
        text = text[text.index(f"# {heading}\n") :]
    return re.search(rf"```{language}\n(.*?)```", text, re.DOTALL)[1].replace("\\\n", "")


def arguments_of(command):
    """Return the arguments that a line of shell passes to tokprep."""
    words = shlex.split(command)
    return words[words.index("tokprep") + 1 :]
