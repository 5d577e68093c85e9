"""Make the text of `--help` from keys.toml.

This module imports nothing of Hydra or of the stages, so that the help appears at once.
"""

import shutil
import sys
import textwrap
import tomllib
from pathlib import Path
from typing import NamedTuple

_INTRODUCTION = """\
tokprep turns text corpora into the token files that language models train on.

Usage: tokprep [KEY=VALUE ...] [FLAG ...]
In a checkout, `python run.py` does the same. Each key is shown with its default.
"""

_FLAGS = {
    "-m": "Run a job for each combination of values, as in seq_len=512,1024.",
    "--cfg job --resolve": "Print the settings that the command would use.",
    "--config-dir FOLDER": "Also look for config files in this folder.",
    "--config-name NAME": "Take the settings from NAME.yaml, which begins with `defaults: [config, _self_]`.",
    "--version": "Print tokprep's version.",
    "--hydra-help": "List the other flags of Hydra, the library that reads the command line.",
}

_EXAMPLES = """\
Examples
  tokprep source.path=data/ action=plan
  tokprep source.path=data/ tokenizer.name=EleutherAI/pythia-70m sink=megatron
  tokprep source.path=data/ 'transform=[length,dedup]' seq_len=2048
  tokprep source=oscar lang=fr,zh -m
  tokprep source=fineweb_edu shuffle=global resources=slurm resources.tasks=32
  tokprep action=inspect output_dir=outputs/NAME

To find a key, try: tokprep --help | grep shuffle
"""

_INDENT = "  "
_NARROWEST_DESCRIPTION = 40  # If less than this is left beside the keys, descriptions go below them.
_DESCRIPTION_BELOW_COLUMN = 8


class Section(NamedTuple):
    """The settings that serve one purpose."""

    title: str
    note: str  # It introduces the settings, and may be empty.
    settings: dict[str, str]  # Maps KEY=DEFAULT or GROUP=OPTION to its description, in Markdown.


def sections() -> list[Section]:
    """Read the descriptions of all settings."""
    tables = tomllib.loads(Path(__file__).with_name("keys.toml").read_text(encoding="utf-8"))
    return [Section(title, table.pop("note", ""), table) for title, table in tables.items()]


def help_text() -> str:
    """Return the help. It is wrapped for a terminal. For a pipe, each key stays on one line, which suits grep."""
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize
    blocks = [_format_section(section, width) for section in (*sections(), Section("Flags", "", _FLAGS))]
    return "\n".join([_INTRODUCTION, _EXAMPLES, *blocks]).rstrip()


def _format_section(section: Section, width: int) -> str:
    lines = [section.title, *_wrap(section.note, len(_INDENT), width)]
    column = len(_INDENT) + max(map(len, section.settings)) + 2
    for setting, description in section.settings.items():
        start = _INDENT + setting
        if width - column < _NARROWEST_DESCRIPTION:
            lines += [start, *_wrap(description, _DESCRIPTION_BELOW_COLUMN, width)]
        else:
            first, *rest = _wrap(description, column, width)
            lines += [start + first[len(start) :], *rest]
    return "\n".join(lines) + "\n"


def _wrap(text: str, column: int, width: int) -> list[str]:
    """Break a text into lines that start at a column."""
    indent = " " * column
    return textwrap.wrap(text, width, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False)
