"""Every message in the source that advises a setting has a test of its own in this package."""

import ast
import importlib
import re
from collections import Counter
from pathlib import Path

from tests.support import ROOT

NO_ADVICE = ["cannot be met with max_epochs="]
"""Messages that only name a setting which the user has given."""

NEVER_SHOWN = [
    "contamination.py: for ids, set source=tokens",  # These words are searched for, and replaced by others.
]
"""Strings that no command or public call shows."""


_GIVES_A_VALUE = r"(?i:\b(set|with|use|as in|like|add|or)\b[^.]{0,40}?(?<![(\w])'?[a-z_.]+=[^ ])"
_COMMAND = r"(^|[.;:,] |or )(?i:set|use|add|raise|lower|drop|write|give|put|pass|name)\b"
_KEY = r"\b(source|tokenizer|sink|packer|transform|resources)\.\w|\w=\S|\b(seq_len|max_\w+|val_\w+|output_dir|parts)\b"
_ADVICE = re.compile(rf"{_GIVES_A_VALUE}|{_COMMAND}[^.]{{0,40}}?({_KEY})")


def messages_with_advice():
    """Yield the file and the text of each string in the source that tells the user to set or change a key."""
    for path in sorted((ROOT / "tokprep").rglob("*.py")):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        docstrings = {id(node.value) for node in nodes if isinstance(node, ast.Expr)}
        pieces = {id(piece) for node in nodes if isinstance(node, ast.JoinedStr) for piece in node.values}
        skipped = docstrings | pieces
        for node in nodes:
            if isinstance(node, ast.JoinedStr):
                text = "".join(piece.value if isinstance(piece, ast.Constant) else "X" for piece in node.values)
            elif isinstance(node, ast.Constant) and id(node) not in skipped:
                text = str(node.value)
            else:
                continue
            if _ADVICE.search(text):
                yield str(path.relative_to(ROOT)), text


def covered_words():
    """Yield the words of each case and test that `for_each` and `follows` have declared."""
    for path in sorted(Path(__file__).parent.glob("test_*.py")):
        for name, test in vars(importlib.import_module(f"{__package__}.{path.stem}")).items():
            if name.startswith("test_"):
                yield from getattr(test, "covers", ())


def test_no_advice_is_left_out():
    """Words that stand in several messages cover them only if as many tests have those words."""
    messages = [f"{path}: {text}" for path, text in messages_with_advice()]
    assert len(messages) > 100
    for words in NO_ADVICE + NEVER_SHOWN:
        (listed,) = [message for message in messages if words in message]
        messages.remove(listed)
    tests_by_words = Counter(covered_words())
    # Words that fit one message go first, so that more general words are left with the messages that they mean.
    for words in sorted(tests_by_words, key=lambda words: sum(words in message for message in messages)):
        if sum(words in message for message in messages) <= tests_by_words[words]:
            messages = [message for message in messages if words not in message]
    assert not messages, "\n".join(messages)
