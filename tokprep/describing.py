"""Describing a stage by its settings, for an output's config and for its identity."""

import dataclasses
import inspect
import operator
import os
import re
import sys
from array import array
from collections import deque
from collections.abc import Mapping, Set
from contextlib import suppress
from datetime import date, time, timedelta
from enum import Enum
from functools import cache, partial
from numbers import Number
from types import CodeType
from typing import Any

import numpy as np
import xxhash

from tokprep.errors import log
from tokprep.hashing import fingerprint
from tokprep.settings import is_free

_CONTENT = "_content_"
_PLAIN = (str, int, float, list, tuple, Mapping, os.PathLike, type(None))
_TOLD_BY_REPR = (Number, range, slice, date, time, timedelta, np.dtype, np.ufunc, operator.itemgetter)


def describe(value: Any, *, identity: bool = False) -> Any:
    """Plain data from which `_target_` builds `value` again.

    With `identity`, keep only what decides an output's bytes and differs from its default. A setting that a
    later release adds then leaves the identity of existing outputs as it was.

    What is no plain data, such as a set, an array or a function, cannot be built again. It leaves a hash, `_content_`.
    """
    return _describe(value, identity, ())


def describe_callable(function: Any, *, identity: bool = False) -> dict[str, Any]:
    """Like `describe`, but a function that can be imported is its own `_target_`, with the keywords bound to it."""
    named, keywords = function, {}
    if isinstance(function, partial) and not function.args:
        named, keywords = function.func, function.keywords
    if not inspect.isfunction(named) or "<" in named.__qualname__:
        return describe(function, identity=identity)
    defaults = {_CONTENT: _hash(named, ())} if identity else {}
    return {"_target_": f"{named.__module__}.{named.__qualname__}", **describe(keywords, identity=identity), **defaults}


def without_contents(described: Any) -> Any:
    """A description, flat or nested, as format 1 has it."""
    if isinstance(described, dict):
        return {key: without_contents(item) for key, item in described.items() if _CONTENT not in key.split(".")}
    return [without_contents(item) for item in described] if isinstance(described, list) else described


def _describe(value: Any, identity: bool, outer: tuple[int, ...]) -> Any:
    if isinstance(value, bool | None):
        return value
    if isinstance(value, str):  # as the very type: YAML takes no subclass, such as a StrEnum or a float of NumPy
        return str.__str__(value)
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if id(value) in outer:  # it holds itself
        return None
    outer = (*outer, id(value))
    if isinstance(value, Mapping):
        return {str(key): _describe(item, identity, outer) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_describe(item, identity, outer) for item in value]
    if hasattr(type(value), "_describe_"):
        return value._describe_(identity)
    return _describe_object(value, identity, outer)


def _describe_object(value: Any, identity: bool, outer: tuple[int, ...]) -> dict[str, Any]:
    if dataclasses.is_dataclass(type(value)):
        fields = [field for field in dataclasses.fields(value) if field.init]
        settings = {field.name: getattr(value, field.name) for field in fields if not identity or _counts(field, value)}
        seen = {field.name for field in dataclasses.fields(value)}
    else:
        settings = {key: item for key, item in getattr(value, "__dict__", {}).items() if isinstance(item, _PLAIN)}
        seen = set(settings)
    described = {"_target_": target_of(type(value)), **_describe(settings, identity, outer)}
    if (content := _content(value, outer)) is not None:
        described[_CONTENT] = _hash(content, outer)
    elif _is_machinery(value):
        _warn_of(target_of(type(value)))
    elif others := _other_settings(value, seen):
        described[_CONTENT] = {key: _hash(item, outer) for key, item in others.items()}
    return described


def _counts(field: "dataclasses.Field[Any]", stage: object) -> bool:
    if is_free(field):
        return False
    with suppress(ValueError, TypeError, RuntimeError):  # an array's comparison is no truth value
        return not operator.eq(getattr(stage, field.name), field.default)
    return True


def _hash(value: Any, outer: tuple[int, ...]) -> str:
    return fingerprint(_describe(value, True, outer))[:16]


def _content(value: Any, outer: tuple[int, ...]) -> Any:
    """What tells a value from others of its type, where its attributes do not. It is the same in every process."""
    if isinstance(value, Set):
        return sorted(_hash(item, outer) for item in value)
    if isinstance(value, deque):
        return list(value)
    if isinstance(value, bytes | bytearray | memoryview | array):
        return xxhash.xxh3_128_hexdigest(bytes(value))
    if isinstance(value, re.Pattern):
        return [value.pattern, value.flags]
    if isinstance(value, np.memmap):  # it may be a whole corpus
        return [value.filename, value.shape, value.strides, np.array(value.flat[:4096])]
    if isinstance(value, np.ndarray | np.generic):
        return [str(value.dtype), value.shape, value.tolist() if value.dtype.hasobject else value.tobytes()]
    if isinstance(value, _TOLD_BY_REPR):
        return repr(value)
    library = type(value).__module__.partition(".")[0]
    if library in ("torch", "pandas", "pyarrow") and hasattr(type(value), "__array__"):
        return [value.tolist() if library == "torch" else np.asarray(value)]
    return _code_content(value)


def _code_content(value: Any) -> Any:
    """A function or a class goes by its name, and by the settings that are bound to it."""
    if isinstance(value, partial):
        return [value.func, list(filter(_is_setting, value.args)), _settings_among(value.keywords)]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if not (inspect.isroutine(value) or inspect.isclass(value)) or not hasattr(value, "__qualname__"):
        return None
    bound = [getattr(value, "__self__", None)]
    if inspect.isfunction(value):
        bound = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # it has no value yet
                bound.append(cell.cell_contents)
        bound += [value.__code__] * (value.__name__ == "<lambda>")  # it has no name to go by
    return [getattr(value, "__module__", None), value.__qualname__, list(filter(_is_setting, bound))]


def _other_settings(stage: Any, seen: set[str]) -> dict[str, Any]:
    """The attributes beyond `seen` that may hold an argument of the constructor. The rest follow from those."""
    if isinstance(stage, Enum) or not (parameters := _parameters(type(stage)) - seen):
        return {}
    slots = [name for cls in type(stage).__mro__ for name in vars(cls).get("__slots__", ())]
    names = [name for name in [*getattr(stage, "__dict__", ()), *slots] if not name.startswith("__")]
    namesakes = [name for name in names if name.lstrip("_") in parameters]
    for name in namesakes:
        if not _is_setting(item := getattr(stage, name, None)):
            _warn_of(target_of(type(item)))
    if len(namesakes) >= len(parameters):
        names = namesakes
    elif dataclasses.is_dataclass(stage):
        names = [name for name in names if name in namesakes or not name.startswith("_")]
    return _settings_among({name: getattr(stage, name, None) for name in names if name not in seen})


def _parameters(cls: type) -> set[str]:
    with suppress(ValueError, TypeError):  # a class written in C may have no signature
        parameters = inspect.signature(cls).parameters.values()
        passed_on = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
        return {one.name for one in parameters if not (one.kind in passed_on and dataclasses.is_dataclass(cls))}
    return set()


def _settings_among(named: Mapping[str, Any]) -> dict[str, Any]:
    return {name: item for name, item in named.items() if _is_setting(item)}


def _is_setting(value: Any) -> bool:
    """Whether it is a value. A client, a lock or an open file is equal only to itself, and its state comes and goes."""
    compares = any("__eq__" in vars(cls) for cls in type(value).__mro__[:-1])
    return compares or inspect.isroutine(value) or isinstance(value, (*_PLAIN, *_TOLD_BY_REPR, Enum, type, partial))


def _is_machinery(value: Any) -> bool:
    """Whether it is a library's object that is neither a value nor a stage."""
    if _is_setting(value) or any(hasattr(type(value), method) for method in ("listing", "pack", "layout")):
        return False
    module = type(value).__module__
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return module.partition(".")[0] in sys.stdlib_module_names or "-packages" + os.sep in file


@cache
def _warn_of(kind: str) -> None:
    log.warning(
        f"A stage holds a {kind}, of which tokprep cannot notice every change. "
        "After one that changes the output, build with overwrite=true."
    )


def target_of(stage: type) -> str:
    """A class's public name, which stays the same when its module moves."""
    package, *rest = stage.__module__.split(".")
    return f"{'.'.join([package, *rest[:1]]) if package == 'tokprep' else stage.__module__}.{stage.__qualname__}"
