"""Explain a mistake in a command, or an error of Hydra, in one line that gives the cause and what to type."""

import re
import shlex
from collections import defaultdict
from collections.abc import Collection, Sequence
from difflib import get_close_matches

from omegaconf.errors import InterpolationResolutionError, InterpolationToMissingValueError

from tokprep.config.location import CONF
from tokprep.errors import TokprepError, first_line, from_os_error

_KEYS_OF_ACTIONS = {
    "build": ["source.path"],
    "plan": ["source.path"],
    "inspect": ["output_dir"],
    "verify": ["output_dir"],
    "search": ["output_dir", "text"],
}
"""The keys that the words after an action are taken for, as in `tokprep inspect outputs/a`."""

_PLACEHOLDERS = {"output_dir": "FOLDER", "text": "TEXT"}


def not_a_setting(words: Sequence[str], typed_keys: Collection[str]) -> TokprepError:
    """Explain arguments that lack the form KEY=VALUE. If the first is an action, give the keys that were meant."""
    first, *values = words
    if first in ("help", "version"):
        return TokprepError(f"{first} is a flag. Write: --{first}")
    if first not in _KEYS_OF_ACTIONS:
        return TokprepError(f"{first} is no setting. Write KEY=VALUE, as in source.path=data/; quote a glob.")
    missing_keys = [key for key in _KEYS_OF_ACTIONS[first] if key not in typed_keys]
    settings = {key: _PLACEHOLDERS[key] for key in missing_keys if key in _PLACEHOLDERS}
    settings |= zip(missing_keys, values, strict=False)
    overrides = [f"action={first}", *(f"{key}={value}" for key, value in settings.items())]
    return TokprepError(f"tokprep takes KEY=VALUE and has no subcommands. Write: {shlex.join(overrides)}")


def explain(error: BaseException) -> TokprepError:
    """Return the error to show in place of one from Hydra, OmegaConf or the operating system."""
    if explanation := _unknown_option(error):
        return explanation
    if isinstance(error, InterpolationResolutionError):
        return _failed_interpolation(error)
    text = str(error)
    if match := re.match(r"Could not override '([^']+)'", text):
        return _unknown_key(match[1])
    if match := re.match(r"Ambiguous value for argument '(.*)'", text):
        override = match[1].replace("'", "")
        return TokprepError(f"{override} has several values. Add -m to sweep over them, or write [a,b] for a list.")
    if match := re.match(r"Missing mandatory value: (\S+)", text):
        return TokprepError(f"{match[1]} is not set. Add {match[1]}=... to the command.")
    if isinstance(error, OSError):
        return from_os_error(error)
    return TokprepError(f"{first_line(error)}. See --help for the settings.")


def _unknown_option(error: BaseException) -> TokprepError | None:
    """Explain a `GROUP=NAME` for which the group has no option. Return None for any other error."""
    group, _, name = str(getattr(error, "missing_cfg_file", "")).rpartition("/")
    options = getattr(error, "options", None)
    advice = ""
    if group == "tokenizer":
        advice = " For any other, use tokenizer.name=NAME."
    elif group == "transform":  # For an item of a list, Hydra names no options.
        options = sorted(path.stem for path in CONF.glob("transform/*.yaml"))
        advice = f" For your own, add transform.{name}._target_=MODULE.FUNCTION."
    if not options:
        return None
    return TokprepError(f"{group}={name} is not an option. Choose from: {', '.join(_public(options))}.{advice}")


def _unknown_key(key: str) -> TokprepError:
    """Explain a key that the composed config lacks. It may belong to another option, or be misspelt."""
    options_by_key = _options_by_key()
    options = _public(options_by_key.get(key, []))
    group = key.partition(".")[0]
    if options and group == "transform":
        return TokprepError(f"{key} is set, but that transform is not chosen. Add 'transform=[{options[0]}]'.")
    if options:
        choices = " or ".join(f"{group}={option}" for option in options)
        return TokprepError(f"This {group} has no key {key}. It belongs to {choices}.")
    return TokprepError(f"There is no key {key} here. {_suggestion(key, options_by_key)}")


def _failed_interpolation(error: InterpolationResolutionError) -> TokprepError:
    """Explain a value whose `${...}` cannot be resolved."""
    where = f" in {error.full_key}" if error.full_key else ""  # OmegaConf does not always name the key.
    cause = first_line(error).rpartition("while resolving interpolation: ")[2].strip('"')
    match = re.match(r"(?:Interpolation key '|Missing mandatory value: )([^\s']+)", cause)
    if not match:
        return TokprepError(f"A ${{...}}{where} cannot be resolved ({cause}). Correct it, or write the value itself.")
    key = match[1]
    reference = f"${{{key}}}{where}"
    known_keys = _options_by_key()
    # A known key is absent if its option is not chosen. For example, the default source has no `source.path`.
    if key in known_keys or isinstance(error, InterpolationToMissingValueError):
        return TokprepError(f"{reference} refers to a key that has no value. Add {key}=... to the command.")
    return TokprepError(f"{reference} refers to a key that does not exist. {_suggestion(key, known_keys)}")


def _suggestion(key: str, known_keys: Collection[str]) -> str:
    """Return a sentence that names the known keys which resemble `key`, or else points to the help."""
    with_a_group = [known for known in known_keys if known.endswith(f".{key}")]
    similar = with_a_group or get_close_matches(key, set(known_keys) - {key}, n=2)
    return f"Did you mean {' or '.join(similar)}?" if similar else "See --help."


def _options_by_key() -> dict[str, list[str]]:
    """Map each dotted key in conf/ to the options that have it, such as `source.path` to `files` and `tokens`."""
    import yaml

    options_by_key = defaultdict(list)
    for path in sorted(CONF.glob("**/*.yaml")):
        group, option = path.parent.name, path.stem
        if group == "experiment":
            continue
        if path.parent == CONF:
            prefix = ""
        elif group == "transform":
            prefix = f"transform.{option}."
        else:
            prefix = f"{group}."
        content = yaml.safe_load(path.read_text())
        # If an option's file also sets Hydra's keys, the option's own keys are nested under the name of its group.
        for name in content.get(group, content):
            if not name.startswith("_") and name not in ("defaults", "hydra", "suggests"):
                options_by_key[prefix + name].append(option)
    return options_by_key


def _public(options: list[str]) -> list[str]:
    """Leave out the options whose names start with an underscore, which are not for users to choose."""
    return [option for option in options if not option.startswith("_")]
