"""Follows a page of the manual as its reader would, and checks what the page shows as printed.

A page is a series of fenced blocks:

- `sh` runs in bash, and `python` runs in this process. A page's Python blocks share their variables.
- `yaml` is saved as the file that its first line names, in a comment.
- `json` is an example of the input, and is only parsed.
- `text` is what the block before it prints. After `sh`, it is an excerpt whose figures may differ, and in which `...`
  stands for text or lines that the page leaves out.
"""

import contextlib
import io
import json
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.support import GPT2, ROOT, command

_FENCED_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
_INSTALLATION = re.compile(r"^python3 -m venv .*pip install [^&]*&& ", re.MULTILINE)
_HASH = re.compile(r"\b[0-9a-f]{8,}\b")
# A number after one of these follows from the command alone, so a page has to show it exactly.
_BEFORE_FIXED_NUMBERS = ("=", "row of ", "rows of ", "--seq-length ", "Launched ")
_NOT_FIXED = "".join(f"(?<!{text})" for text in _BEFORE_FIXED_NUMBERS)
_NUMBER = re.compile(_NOT_FIXED + r"(?<![\w.,])\d+(?:[,.:]\d+)*(?:[kMGT]?B|[kMT])?\b")
_PLURAL = re.compile(r"(N (?:\w+ )?(?:file|shard|row|document|worker))s\b")

# Without a buffer, the lines of stdout and stderr come in the order in which a terminal shows them.
# The functions make `tokprep` and `python run.py` start this checkout, wherever the reader is.
_SHELL_SETUP = f"""
exec 2>&1
export PYTHONUNBUFFERED=1
tokprep() {{ {shlex.join(command())} "$@"; }}
python() {{ {shlex.quote(sys.executable)} {shlex.quote(str(ROOT))}/"$@"; }}
"""


@dataclass
class Step:
    """One block that the reader acts on."""

    language: str
    code: str
    shown: str = ""  # What the page says that it prints.


def steps_of(page):
    """Return a page's steps, in order."""
    steps = []
    for language, content in _FENCED_BLOCK.findall((ROOT / page).read_text()):
        if language == "text":
            steps[-1].shown = content
        else:
            steps.append(Step(language, content))
    return steps


def without_variable_parts(text):
    """Replace what depends on the data, the time or the machine: numbers, hashes, plurals and the width of columns.

    >>> without_variable_parts("  tokens    about 1.2M in 3 shards (uint16), in out-0f8f5887")
    'tokens about N in N shard (uint16), in out-N'
    """
    text = _NUMBER.sub("N", _HASH.sub("0", text))
    text = _PLURAL.sub(r"\1", text)
    return "\n".join(" ".join(line.split()) for line in text.splitlines())


def is_excerpt(shown, printed):
    """Return whether `shown` is a run of whole lines of `printed`, apart from variable parts and `...`.

    >>> printed = "documents  5\\nskipped  nothing\\ntokens  64 in 2 rows of 32"
    >>> is_excerpt("documents  7\\n...\\ntokens  ... 1 row of 32", printed)
    True
    >>> is_excerpt("documents  7\\ntokens  ...", printed), is_excerpt("tokens  64 in 4 rows of 16", printed)
    (False, False)
    """
    pattern = ""
    for line in without_variable_parts(shown).splitlines():
        if line == "...":
            pattern += r"(?:.*\n)*?"
        else:
            pattern += ".*".join(re.escape(part) for part in line.split("...")) + r"\n"
    return re.search(f"^{pattern}", without_variable_parts(printed) + "\n", re.MULTILINE) is not None


def provide_gpt2(gpt2_folder, working_folder):
    """Let the default tokenizer's name mean a local folder, for commands that cannot reach the Hub's models."""
    shutil.copytree(gpt2_folder, working_folder / GPT2)


class Reader:
    """Someone who follows pages in the current folder.

    `run_program` starts a program, given its arguments, and returns what it prints. By default it runs on this machine.
    """

    def __init__(self, run_program=None):
        self._run_program = run_program or _run_here
        self.variables = {}  # Those of the Python blocks.

    def follow(self, steps):
        """Take some steps. Each has to print what the page shows, and no warning that the page hides."""
        for step in steps:
            printed = self.take(step)
            complaint = f"The page shows\n{step.shown}\nbut\n{step.code}\nprints\n{printed}"
            assert is_excerpt(step.shown, printed), complaint
            if step.language == "python" and step.shown:
                assert printed == step.shown, complaint
            assert not re.search("^warning:", printed, re.MULTILINE) or "warning:" in step.shown, complaint

    def take(self, step):
        """Take one step, and return what it prints."""
        actions = {"sh": self._run_shell, "python": self._run_python, "yaml": _save_file, "json": _parse_json}
        return actions[step.language](step.code)

    def _run_shell(self, script):
        # Whoever runs this has installed tokprep and started pytest already.
        script = _INSTALLATION.sub("", script)
        if script.strip() == "pytest":
            return ""
        return self._run_program(["bash", "-ec", _SHELL_SETUP + script])

    def _run_python(self, code):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(code, self.variables)
        return printed.getvalue()


def _run_here(arguments):
    done = subprocess.run(arguments, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout
    return done.stdout


def _save_file(content):
    first_line = content.partition("\n")[0]
    Path(first_line.removeprefix("# ")).write_text(content)
    return ""


def _parse_json(content):
    json.loads(content)
    return ""
