"""Rewrite a command line so that Hydra reads it as it was meant.

Hydra's grammar has no room for accents, `=` or `~` in a value, reads `nan`, `2024_10` and `[SEP]` as other types, and
wants `-m` before or after all overrides. This module quotes and reorders the arguments before Hydra sees them. Each
setting's field declares which `Syntax` its value has.
"""

import os
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from hydra.core.override_parser.types import Quote, QuotedString

from tokprep.config.keys import syntax_of
from tokprep.config.mistakes import not_a_setting
from tokprep.settings import Syntax
from tokprep.storage import credentials

SourceKeys = Callable[[str], Collection[object]]
"""A function that returns the keys of an experiment's source, given the experiment's name."""

_FLAGS_WITH_VALUE = {
    *("-c", "--cfg", "-p", "--package"),
    *("-cp", "--config-path", "-cn", "--config-name", "-cd", "--config-dir"),
}
_FLAGS_WITH_OPTIONAL_VALUE = {"-i", "--info"}
_OVERRIDES_THAT_SWEEP = {("resources", "parallel"), ("resources", "slurm"), ("hydra.mode", "MULTIRUN")}
_IMPLIED_SOURCES = {"path": "files", "name": "hub"}  # `source.path=...` alone means `source=files`.

_OVERRIDE = re.compile(r"([+~]{0,2}[\w.@/-]+)=(.*)", re.DOTALL)
_OWN_TRANSFORM = re.compile(r"\+*transform\.([\w-]+)\._target_=")
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""", re.DOTALL)
_NEEDS_NO_QUOTES = re.compile(r"[\w.+*/:${}-]*", re.ASCII)
_SWEEP_FUNCTION = re.compile(r"(choice|range|glob|sort|shuffle|str|int|float)\(.*\)")


@dataclass
class _Command:
    """The arguments of a command line, by kind."""

    flags: list[str] = field(default_factory=list)  # With their values.
    overrides: list[tuple[str, str]] = field(default_factory=list)  # The key and the value of each `KEY=VALUE`.
    deletions: list[str] = field(default_factory=list)  # Each `~KEY`.
    words: list[str] = field(default_factory=list)  # All else, which is a mistake.

    @property
    def keys(self) -> set[str]:
        return {key for key, _ in self.overrides}

    @property
    def is_sweep(self) -> bool:
        has_flag = "-m" in self.flags or "--multirun" in self.flags
        return has_flag or not _OVERRIDES_THAT_SWEEP.isdisjoint(self.overrides)


def rewrite(arguments: list[str], source_keys: SourceKeys = lambda experiment: ()) -> list[str]:
    """Return the arguments to give to Hydra: the flags, the overrides with their values quoted, and the deletions.

    >>> rewrite(["lang=no,nan", "-m", "source.path=~/l'été/a=b", "seq_len=512"])
    ['-m', 'source=files', "lang='no','nan'", "source.path='~/l\\\\'été/a=b'", 'seq_len=512']
    """
    command = _parse(arguments)
    overrides = _implied_source(command, source_keys)

    # Hydra refuses a key that its config lacks, unless it has `++`. It cannot know the keys under these prefixes.
    open_prefixes = ["source.sources", *(f"transform.{name}." for name in own_transforms(arguments))]
    if "reproduce" in command.keys:  # The saved config decides which stages there are.
        open_prefixes += ["source.", "sink.", "packer.", "transform."]

    for key, typed in command.overrides:
        if key == "text":
            overrides.append(f"text={_search_text(typed)}")
            continue
        prefix = "++" if key.startswith(tuple(open_prefixes)) else ""
        syntax = syntax_of(key.rpartition(".")[2].lstrip("+~"))
        overrides.append(f"{prefix}{key}={_rewrite_values(typed, syntax, command.is_sweep)}")
    return command.flags + overrides + command.deletions


def own_transforms(arguments: Sequence[str]) -> list[str]:
    """Return the names of the transforms for which the user has given a `_target_`.

    >>> own_transforms(["transform=[english,dedup]", "transform.english._target_=mine.is_english"])
    ['english']
    """
    return [match[1] for match in map(_OWN_TRANSFORM.match, arguments) if match]


def quoted(text: str) -> str:
    """Return a text in quotes, escaped for Hydra's grammar."""
    return QuotedString(text, Quote.single).with_quotes()


def _parse(arguments: list[str]) -> _Command:
    command = _Command()
    for previous, argument in zip(["", *arguments], arguments, strict=False):
        if argument.startswith("-") or previous in _FLAGS_WITH_VALUE:
            command.flags.append(argument)
        elif match := _OVERRIDE.fullmatch(argument):
            command.overrides.append((match[1], match[2]))
        elif previous in _FLAGS_WITH_OPTIONAL_VALUE:
            command.flags.append(argument)
        elif argument.startswith("~"):
            command.deletions.append(argument)
        else:
            command.words.append(credentials.mask(argument))
    if command.words:
        raise not_a_setting(command.words, command.keys)
    return command


def _implied_source(command: _Command, source_keys: SourceKeys) -> list[str]:
    """Return the override `source=...` that another key implies, as `source.path=...` implies `source=files`.

    Nothing is implied if the command chooses a source, or an experiment whose source already has that key.
    """
    if "source" in command.keys or "reproduce" in command.keys:
        return []
    experiments = [name for key, typed in command.overrides if key == "experiment" for name in _split_at_commas(typed)]
    return [
        f"source={option}"
        for key, option in _IMPLIED_SOURCES.items()
        if f"source.{key}" in command.keys and not any(key in source_keys(name) for name in experiments)
    ]


def _rewrite_values(typed: str, syntax: Syntax, is_sweep: bool) -> str:
    """Rewrite all that follows a key's `=`: one value, or several to sweep over."""
    if typed == "null" or _SWEEP_FUNCTION.fullmatch(typed):
        return typed
    if syntax.is_literal:
        text = _without_quotes(typed).replace("\\n", "\n").replace("\\t", "\t").replace("\\r", "\r")
        return _masked_and_quoted(text)
    # A comma belongs to a path. In a sweep it separates paths, unless a file has that very name.
    if syntax.is_path and (not is_sweep or os.path.exists(os.path.expanduser(typed))):
        return _rewrite_value(typed, syntax)
    return ",".join(_rewrite_value(value, syntax) for value in _split_at_commas(typed))


def _rewrite_value(typed: str, syntax: Syntax) -> str:
    """Rewrite one value, which may be a list or a mapping."""
    stripped = typed.strip()
    if stripped == "null":
        return stripped
    if _QUOTED.fullmatch(stripped):
        is_url = "://" in stripped
        return _masked_and_quoted(stripped[1:-1]) if is_url else stripped
    brackets = stripped[:1] + stripped[-1:]
    if brackets == "{}" and not syntax.is_text:
        return "{" + ",".join(map(_rewrite_mapping_item, _items_within(stripped))) + "}"
    if brackets == "[]" and (syntax.takes_list or not syntax.is_text):
        item_syntax = Syntax(is_text=syntax.is_text)
        return "[" + ",".join(_rewrite_value(item, item_syntax) for item in _items_within(stripped)) + "]"
    if syntax.is_text or not _NEEDS_NO_QUOTES.fullmatch(typed):
        return _masked_and_quoted(typed)
    return typed


def _rewrite_mapping_item(item: str) -> str:
    """Rewrite one `NAME:VALUE` of a mapping."""
    name, _, typed = (part.strip() for part in item.partition(":"))
    return f"{name}:{_rewrite_value(typed, syntax_of(name))}"


def _search_text(typed: str) -> str:
    """Quote a text to search for. It is never a list, a number or an interpolation, and has no secrets to mask."""
    # Escape each `${`, and double the backslashes before it, so that OmegaConf takes both as text.
    without_interpolations = re.sub(r"(\\*)\$\{", r"\1\1\\${", _without_quotes(typed))
    return quoted(without_interpolations)


def _masked_and_quoted(text: str) -> str:
    """Quote a text, and hide the secrets of a URL, as Hydra writes its overrides to logs."""
    return quoted(credentials.mask_typed(text))


def _without_quotes(typed: str) -> str:
    return typed[1:-1] if _QUOTED.fullmatch(typed) else typed


def _items_within(bracketed: str) -> list[str]:
    """Return the items of `[a, b]` or of `{a:1, b:2}`, leaving out empty ones."""
    return [item.strip() for item in _split_at_commas(bracketed[1:-1]) if item.strip()]


def _split_at_commas(text: str) -> list[str]:
    """Split at the commas that are outside all brackets, and outside quotes that enclose a whole item.

    >>> _split_at_commas("a,[b,c],'d,e',l'f,g'")
    ['a', '[b,c]', "'d,e'", "l'f", "g'"]
    """
    items = []
    depth = 0
    item_start = 0
    index = 0
    while index < len(text):
        previous = text[:index].rstrip()[-1:]
        starts_value = previous in ("", ",", ":", "[")  # Elsewhere, a quote is an apostrophe.
        in_quotes = _QUOTED.match(text, index) if starts_value else None
        if in_quotes:
            index = in_quotes.end()
            continue
        if text[index] in "[{(":
            depth += 1
        elif text[index] in "]})":
            depth = max(depth - 1, 0)
        elif text[index] == "," and depth == 0:
            items.append(text[item_start:index])
            item_start = index + 1
        index += 1
    return [*items, text[item_start:]]
