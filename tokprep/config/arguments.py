"""Making a command line mean what was typed.

Hydra's grammar has no room for accents, `=` or `~` in a value, reads `nan`, `2024_10` and `[SEP]` as other types, and
wants `-m` before or after all overrides. This quotes and reorders the arguments before Hydra sees them.
"""

import os
import re
from collections.abc import Callable, Collection, Sequence

from hydra.core.override_parser.types import Quote, QuotedString

from tokprep.errors import TokprepError
from tokprep.storage import credentials

_PATH_KEYS = {
    "path",
    "output_dir",
    "cache_dir",
    "collect_dir",
    "reproduce",
    "report",
    "scratch",
    "chat_template",
    "after",
}
_TEXT_KEYS = _PATH_KEYS | {
    *("lang", "label", "model_id", "name", "config", "data_dir", "split", "revision", "text_key", "where", "records"),
    *("keep", "encoding", "eos_token", "extra_tokens", "partition", "account"),
    *("prefix_token", "suffix_token", "middle_token"),
}
_LITERAL_KEYS = {
    "join",
    "separator",
    "delimiter",
    "escape",
}  # one text each, commas and all, in which \n, \r and \t count
_TEXT_KEYS |= _LITERAL_KEYS
_LIST_KEYS = {"path", "after", "extra_tokens", "text_key", "keep"}
_FLAGS_WITH_VALUE = {
    "-c",
    "--cfg",
    "-p",
    "--package",
    "-cp",
    "--config-path",
    "-cn",
    "--config-name",
    "-cd",
    "--config-dir",
}
_IMPLIED_SOURCES = {"path": "files", "name": "hub"}
_OVERRIDE = re.compile(r"([+~]{0,2}[\w.@/-]+)=(.*)", re.DOTALL)
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""", re.DOTALL)
_SWEEP_FUNCTION = re.compile(r"(choice|range|glob|sort|shuffle|str|int|float)\(.*\)")


def rewrite(arguments: list[str], source_keys: Callable[[str], Collection[object]] = lambda name: ()) -> list[str]:
    """`source_keys` gives those of an experiment's source.

    >>> rewrite(["lang=no,nan", "-m", "source.path=~/l'été/a=b", "seq_len=512"])
    ['-m', 'source=files', "lang='no','nan'", "source.path='~/l\\\\'été/a=b'", 'seq_len=512']
    """
    flags, overrides, deletions = [], [], []
    for previous, argument in zip(["", *arguments], arguments, strict=False):
        match = None if argument.startswith("-") or previous in _FLAGS_WITH_VALUE else _OVERRIDE.fullmatch(argument)
        if match:
            overrides.append((match[1], match[2]))
        elif argument.startswith("-") or previous in (*_FLAGS_WITH_VALUE, "-i", "--info"):
            flags.append(argument)
        elif argument.startswith("~"):
            deletions.append(argument)
        else:
            raise TokprepError(
                f"{credentials.mask(argument)} is no setting. Write KEY=VALUE, as in source.path=data/; quote a glob."
            )
    keys = {key for key, _ in overrides}
    sweeping = bool({"-m", "--multirun"} & set(flags)) or any(_starts_sweep(*pair) for pair in overrides)
    rewritten = []
    experiments = [name for key, value in overrides if key == "experiment" for name in _split(value)]
    for key, option in () if keys & {"source", "reproduce"} else _IMPLIED_SOURCES.items():
        if f"source.{key}" in keys and not any(key in source_keys(name) for name in experiments):
            rewritten.append(f"source={option}")
    for key, value in overrides:
        if key == "text":
            rewritten.append(f"text={_verbatim(value)}")
            continue
        # The saved config decides which stages there are, so Hydra cannot know their keys.
        unknown = "reproduce" in keys and key.startswith(("source.", "sink.", "packer.", "transform."))
        # Hydra refuses new keys in a mapping, and the sources of a mix are just that.
        unknown |= key.startswith(("source.sources", *(f"transform.{name}." for name in own_transforms(arguments))))
        rewritten.append(f"{'++' * unknown}{key}={_values(key.rpartition('.')[2].lstrip('+~'), value, sweeping)}")
    return flags + rewritten + deletions


def own_transforms(arguments: Sequence[str]) -> list[str]:
    """
    >>> own_transforms(["transform=[english,dedup]", "transform.english._target_=mine.is_english"])
    ['english']
    """
    return [match[1] for argument in arguments if (match := re.match(r"\+*transform\.([\w-]+)\._target_=", argument))]


def _starts_sweep(key: str, value: str) -> bool:
    return (key, value) in {("resources", "parallel"), ("resources", "slurm"), ("hydra.mode", "MULTIRUN")}


def _values(key: str, typed: str, sweeping: bool) -> str:
    """One value, or several to sweep over."""
    if _SWEEP_FUNCTION.fullmatch(typed):
        return typed
    if key in _LITERAL_KEYS:
        text = typed[1:-1] if _QUOTED.fullmatch(typed) else typed
        return typed if typed == "null" else _quote(text.replace("\\n", "\n").replace("\\t", "\t").replace("\\r", "\r"))
    items = _split(typed)
    # A comma belongs to a path, except in a sweep, and there too if that path exists.
    if key in _PATH_KEYS and (not sweeping or os.path.exists(os.path.expanduser(typed))):
        items = [typed]
    return ",".join(_value(key, item) for item in items)


def _verbatim(typed: str) -> str:
    """A text to search for is never a list, a number or an interpolation, and has no secrets to mask."""
    text = typed[1:-1] if _QUOTED.fullmatch(typed) else typed
    return quoted(re.sub(r"(\\*)\$\{", r"\1\1\\${", text))


def _value(key: str, typed: str) -> str:
    bare = typed.strip()
    if _QUOTED.fullmatch(bare):
        return _quote(bare[1:-1]) if "://" in bare else bare
    if bare == "null":
        return bare
    if bare.startswith("{") and bare.endswith("}") and key not in _TEXT_KEYS:
        pairs = (item.partition(":") for item in _split(bare[1:-1]) if item.strip())
        return "{" + ",".join(f"{name.strip()}:{_value(name.strip(), item.strip())}" for name, _, item in pairs) + "}"
    if bare.startswith("[") and bare.endswith("]") and (key in _LIST_KEYS or key not in _TEXT_KEYS):
        items = [item.strip() for item in _split(bare[1:-1]) if item.strip()]
        return "[" + ",".join(_value("name" if key in _TEXT_KEYS else "", item) for item in items) + "]"
    return _quote(typed) if key in _TEXT_KEYS or not re.fullmatch(r"[\w.+*/:${}-]*", typed, re.ASCII) else typed


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _quote(text: str) -> str:
    return quoted(credentials.mask_typed(text))


def _split(text: str) -> list[str]:
    """Split at the commas that are outside all brackets, and outside quotes that enclose a whole item.

    >>> _split("a,[b,c],'d,e',l'f,g'")
    ['a', '[b,c]', "'d,e'", "l'f", "g'"]
    """
    items, depth, start, place = [], 0, 0, 0
    while place < len(text):
        if text[:place].rstrip()[-1:] in ("", *",:[") and (in_quotes := _QUOTED.match(text, place)):
            place = in_quotes.end()
            continue
        depth = max(depth + (text[place] in "[{(") - (text[place] in "]})"), 0)
        if text[place] == "," and not depth:
            items.append(text[start:place])
            start = place + 1
        place += 1
    return [*items, text[start:]]
