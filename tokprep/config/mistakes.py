"""Hydra's errors, as a line with the cause and what to type."""

import re
from difflib import get_close_matches

from tokprep.config.location import CONF
from tokprep.errors import TokprepError, first_line, from_os_error


def explain(error: BaseException) -> TokprepError:
    text = str(error)
    group, _, name = str(getattr(error, "missing_cfg_file", "")).rpartition("/")
    options = getattr(error, "options", None)
    other = " For any other, use tokenizer.name=NAME." if group == "tokenizer" else ""
    if group == "transform":  # for an item of a list, Hydra names no options
        options = sorted(path.stem for path in CONF.glob("transform/*.yaml"))
        other = f" For your own, add transform.{name}._target_=MODULE.FUNCTION."
    if options:
        return TokprepError(f"{group}={name} is not an option. Choose from: {', '.join(_public(options))}.{other}")
    if match := re.match(r"Could not override '([^']+)'", text):
        return _unknown_key(match[1])
    if match := re.match(r"Ambiguous value for argument '(.*)'", text):
        return TokprepError(
            f"{match[1].replace(chr(39), '')} has several values. Add -m to sweep over them, or write [a,b] for a list."
        )
    if match := re.match(r"Missing mandatory value: (\S+)", text):
        return TokprepError(f"{match[1]} is not set. Add {match[1]}=... to the command.")
    if isinstance(error, OSError):
        return from_os_error(error)
    return TokprepError(f"{first_line(error)}. See --help for the settings.")


def _public(options: list[str]) -> list[str]:
    return [option for option in options if not option.startswith("_")]


def _unknown_key(key: str) -> TokprepError:
    import yaml

    homes: dict[str, list[str]] = {}
    for path in sorted(CONF.glob("**/*.yaml")):
        group = "" if path.parent == CONF else f"{path.parent.name}."
        group += f"{path.stem}." * (group == "transform.")
        keys = yaml.safe_load(path.read_text()) if group != "experiment." else {}
        for name in keys.get(path.parent.name, keys):  # some set Hydra's keys too, and so name their group
            if not name.startswith("_") and name not in ("defaults", "hydra", "suggests"):
                homes.setdefault(group + name, []).append(path.stem)
    if options := _public(homes.get(key, [])):
        if (group := key.partition(".")[0]) == "transform":
            return TokprepError(f"{key} is set, but that transform is not chosen. Add 'transform=[{options[0]}]'.")
        return TokprepError(
            f"This {group} has no key {key}. It belongs to {' or '.join(f'{group}={o}' for o in options)}."
        )
    near = [name for name in homes if name.endswith(f".{key}")] or get_close_matches(key, homes.keys() - {key}, n=2)
    return TokprepError(
        f"There is no key {key} here. " + (f"Did you mean {' or '.join(near)}?" if near else "See --help.")
    )
