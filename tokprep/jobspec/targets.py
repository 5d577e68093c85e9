"""Building a stage from its settings, by `_target_`."""

import inspect
import pkgutil
from functools import partial
from typing import Any

from tokprep import packers, sinks, sources, tokenization, transforms
from tokprep.errors import TokprepError, few, first_line
from tokprep.transforms.base import Transform

_PUBLIC = packers, sinks, sources, tokenization, transforms
_SHIPPED = {f"{module.__name__}.{name}" for module in _PUBLIC for name in module.__all__}


def is_shipped(target: object) -> bool:
    """Whether a `_target_` from a saved config is safe to build."""
    return isinstance(target, str) and target in _SHIPPED


def locate(target: str) -> Any:
    try:
        return pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        raise TokprepError(
            f"Cannot find _target_={target}: {first_line(error)}. Is its module on PYTHONPATH?"
        ) from None


def build_stage(settings: Any, key: str = "") -> Any:
    """Like Hydra's `instantiate`, but on plain data: a `${...}` in a saved config is text, and is not looked up."""
    if not isinstance(settings, dict):
        return settings
    arguments = {name: build_stage(value, f"{key}{name}.") for name, value in settings.items() if name != "_target_"}
    if "_target_" not in settings:
        return arguments
    stage = locate(settings["_target_"])
    if key.count(".") == 2 and key.startswith("transform.") and not _is_built_in_transform(stage):
        names = arguments.pop("sources", None)
        if inspect.isclass(stage):
            return transforms.Function(_called(stage, arguments, key), sources=names)
        _check_keys(partial(stage, ""), arguments, key)
        return transforms.Function(partial(stage, **arguments) if arguments else stage, sources=names)
    return _called(stage, arguments, key)


def _is_built_in_transform(stage: Any) -> bool:
    return inspect.isclass(stage) and issubclass(stage, Transform)


def _called(stage: Any, arguments: dict[str, Any], key: str) -> Any:
    _check_keys(stage, arguments, key)
    return stage(**arguments)


def _check_keys(stage: Any, arguments: dict[str, Any], key: str) -> None:
    try:
        signature = inspect.signature(stage)
    except ValueError:  # it is written in C, or takes no text
        return
    try:
        signature.bind(**arguments)
    except TypeError as error:
        place = key.removesuffix(".").removesuffix(".source") or "The config"
        raise TokprepError(f"{place}: {error}. Its keys are: {few(signature.parameters, 30)}.") from None
