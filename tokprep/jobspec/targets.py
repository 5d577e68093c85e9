"""Builds a stage from its settings, in which `_target_` is the dotted name of a class or a function."""

import inspect
import pkgutil
from functools import partial
from typing import Any

from tokprep import packers, sinks, sources, tokenization, transforms
from tokprep.errors import TokprepError, few, first_line
from tokprep.transforms.base import Transform
from tokprep.transforms.function import takes_fields

_PUBLIC = packers, sinks, sources, tokenization, transforms
_SHIPPED = {f"{module.__name__}.{name}" for module in _PUBLIC for name in module.__all__}


def is_shipped(target: object) -> bool:
    """Return whether a `_target_` is one of tokprep's public names, and so is safe to build from a saved config."""
    return isinstance(target, str) and target in _SHIPPED


def locate(target: str) -> Any:
    """Import and return the object that a dotted name stands for."""
    try:
        return pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        raise TokprepError(
            f"Cannot find _target_={target}: {first_line(error)}. Is its module on PYTHONPATH?"
        ) from None


def build_stage(settings: Any, key: str = "") -> Any:
    """Build the object that some settings describe, and those nested in it.

    This is like Hydra's `instantiate`, but on plain data: a `${...}` in a saved config is text, and is not looked up.
    `key` says where in the config the settings are, with a final dot, as in "transform.length.".
    """
    if not isinstance(settings, dict):
        return settings
    arguments = {name: build_stage(value, f"{key}{name}.") for name, value in settings.items() if name != "_target_"}
    if "_target_" not in settings:
        return arguments
    stage = locate(settings["_target_"])
    is_transform = key.startswith("transform.") and key.count(".") == 2  # It is not just an argument of one.
    if is_transform and not _is_built_in_transform(stage):
        # A user's function, or an instance of a user's class, is wrapped in `Function`, which takes `sources`.
        names = arguments.pop("sources", None)
        if inspect.isclass(stage):
            return transforms.Function(_construct(stage, arguments, key), sources=names)
        fields: dict[str, Any] = {"fields": {}} if takes_fields(stage) else {}
        _check_keys(partial(stage, ""), fields | arguments, key)  # The "" stands for the text.
        return transforms.Function(partial(stage, **arguments) if arguments else stage, sources=names)
    return _construct(stage, arguments, key)


def _is_built_in_transform(stage: Any) -> bool:
    return inspect.isclass(stage) and issubclass(stage, Transform)


def _construct(stage: Any, arguments: dict[str, Any], key: str) -> Any:
    _check_keys(stage, arguments, key)
    return stage(**arguments)


def _check_keys(stage: Any, arguments: dict[str, Any], key: str) -> None:
    """Refuse arguments that a class or function does not take, or that lack one which it needs."""
    try:
        signature = inspect.signature(stage)
    except ValueError:  # It is written in C, or it is a function that has no parameter for the text.
        return
    try:
        signature.bind(**arguments)
    except TypeError as error:
        section = key.removesuffix(".").removesuffix(".source") or "The config"
        raise TokprepError(f"{section}: {error}. Its keys are: {few(signature.parameters, 30)}.") from None
