"""Describe a stage as plain data, for an output's config and for its identity.

The built-in stages are dataclasses with plain fields, and are easy. Most of this module is for a user's own stage,
which may hold anything. A set, an array or a function that is one of its settings is described by a hash. A client or a
lock is no setting, and is left out. Folder names depend on these descriptions, so they may never change.
"""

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
_IDENTIFIED_BY_REPR = (Number, range, slice, date, time, timedelta, np.dtype, np.ufunc, operator.itemgetter)

_Ancestors = tuple[int, ...]
"""The `id` of each object that contains the one which is being described. They reveal a cycle."""


def describe(value: Any, *, identity: bool = False) -> Any:
    """Return plain data from which `build_stage` can build `value` again.

    With `identity`, keep only the settings that decide an output's bytes and differ from their defaults. A setting
    that a later release adds then leaves the identity of existing outputs as it was.

    Anything that is not plain data, such as a set, cannot be built again. It is described by a hash, `_content_`.

    >>> describe({"sizes": (1, 2), "words": {"a", "b"}})  # doctest: +ELLIPSIS
    {'sizes': [1, 2], 'words': {'_target_': 'builtins.set', '_content_': '...'}}
    """
    return _describe(value, identity, ())


def describe_callable(function: Any, *, identity: bool = False) -> dict[str, Any]:
    """Describe a user's transform. A function that can be imported is its own `_target_`, with its bound keywords."""
    is_partial = isinstance(function, partial) and not function.args
    unbound = function.func if is_partial else function
    keywords = function.keywords if is_partial else {}
    is_importable = inspect.isfunction(unbound) and "<" not in unbound.__qualname__  # As in <lambda> and <locals>.
    if not is_importable:
        return describe(function, identity=identity)
    content = {_CONTENT: _hash(unbound, ())} if identity else {}  # The hash covers the function's default values.
    target = f"{unbound.__module__}.{unbound.__qualname__}"
    return {"_target_": target, **describe(keywords, identity=identity), **content}


def without_contents(described: Any) -> Any:
    """Remove the hashes from a description, flat or nested. Format 1 had none."""
    if isinstance(described, dict):
        return {key: without_contents(item) for key, item in described.items() if _CONTENT not in key.split(".")}
    if isinstance(described, list):
        return [without_contents(item) for item in described]
    return described


def target_of(stage: type) -> str:
    """Return a class's dotted name. For tokprep's own, that is the public one, which stays if the class moves."""
    packages = stage.__module__.split(".")
    if packages[0] == "tokprep":
        packages = packages[:2]
    return ".".join([*packages, stage.__qualname__])


def _describe(value: Any, identity: bool, ancestors: _Ancestors) -> Any:
    if isinstance(value, bool | None):
        return value
    # YAML takes no subclass, such as a StrEnum or a float of NumPy. So these are converted to the base type.
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int):
        return int(value)
    if isinstance(value, float):
        return float(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if id(value) in ancestors:  # It contains itself.
        return None
    ancestors = (*ancestors, id(value))
    if isinstance(value, Mapping):
        return {str(key): _describe(item, identity, ancestors) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_describe(item, identity, ancestors) for item in value]
    if hasattr(type(value), "_describe_"):
        return value._describe_(identity)
    return _describe_object(value, identity, ancestors)


def _describe_object(value: Any, identity: bool, ancestors: _Ancestors) -> dict[str, Any]:
    """Describe an object by its class, by its fields or plain attributes, and by hashes of its other settings."""
    if dataclasses.is_dataclass(type(value)):
        fields = [field for field in dataclasses.fields(value) if field.init]
        if identity:
            fields = [field for field in fields if _is_part_of_identity(field, value)]
        settings = {field.name: getattr(value, field.name) for field in fields}
        covered = {field.name for field in dataclasses.fields(value)}
    else:
        settings = {key: item for key, item in getattr(value, "__dict__", {}).items() if isinstance(item, _PLAIN)}
        covered = set(settings)
    described = {"_target_": target_of(type(value)), **_describe(settings, identity, ancestors)}
    content = _content(value, ancestors)
    if content is not None:
        described[_CONTENT] = _hash(content, ancestors)
    elif _is_opaque(value):
        _warn_of_opaque(target_of(type(value)))
    elif others := _other_settings(value, covered):
        described[_CONTENT] = {key: _hash(item, ancestors) for key, item in others.items()}
    return described


def _is_part_of_identity(field: "dataclasses.Field[Any]", stage: object) -> bool:
    """Return whether a field decides the output's bytes and differs from its default."""
    if is_free(field):
        return False
    with suppress(ValueError, TypeError, RuntimeError):  # Comparing an array gives no truth value.
        return not operator.eq(getattr(stage, field.name), field.default)
    return True


def _hash(value: Any, ancestors: _Ancestors) -> str:
    return fingerprint(_describe(value, True, ancestors))[:16]


def _content(value: Any, ancestors: _Ancestors) -> Any:
    """Return the data that identifies a set, an array, a function or the like, and None for any other value.

    Such values have no attributes that would identify them. The result is the same in every process.
    """
    if isinstance(value, Set):
        return sorted(_hash(item, ancestors) for item in value)
    if isinstance(value, deque):
        return list(value)
    if isinstance(value, bytes | bytearray | memoryview | array):
        return xxhash.xxh3_128_hexdigest(bytes(value))
    if isinstance(value, re.Pattern):
        return [value.pattern, value.flags]
    if isinstance(value, np.memmap):  # It may be a whole corpus, so only its start is read.
        return [value.filename, value.shape, value.strides, np.array(value.flat[:4096])]
    if isinstance(value, np.ndarray | np.generic):
        return [str(value.dtype), value.shape, value.tolist() if value.dtype.hasobject else value.tobytes()]
    if isinstance(value, _IDENTIFIED_BY_REPR):
        return repr(value)
    library = type(value).__module__.partition(".")[0]
    if library in ("torch", "pandas", "pyarrow") and hasattr(type(value), "__array__"):
        return [value.tolist() if library == "torch" else np.asarray(value)]
    return _code_content(value)


def _code_content(value: Any) -> Any:
    """Identify a function or a class by its name and the settings that are bound to it. Return None for any other."""
    if isinstance(value, partial):
        return [value.func, list(filter(_is_setting, value.args)), _settings_among(value.keywords)]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    is_code = inspect.isroutine(value) or inspect.isclass(value)
    if not is_code or not hasattr(value, "__qualname__"):
        return None
    bound_settings = list(filter(_is_setting, _bound_values(value)))
    return [getattr(value, "__module__", None), value.__qualname__, bound_settings]


def _bound_values(function: Any) -> list[Any]:
    """Return a function's default values and those of its closure, or a method's object."""
    if not inspect.isfunction(function):
        return [getattr(function, "__self__", None)]
    values = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable has no value yet.
            values.append(cell.cell_contents)
    if function.__name__ == "<lambda>":  # It has no name to identify it, so its code has to.
        values.append(function.__code__)
    return values


def _other_settings(stage: Any, covered: set[str]) -> dict[str, Any]:
    """Return the attributes that may hold an argument of the constructor, except those whose names are `covered`.

    If each parameter has an attribute of its name, with or without an underscore, the other attributes are taken to
    follow from those. Otherwise, any attribute might hold an argument.
    """
    if isinstance(stage, Enum):
        return {}
    parameters = _parameter_names(type(stage)) - covered
    if not parameters:
        return {}
    slots = [name for cls in type(stage).__mro__ for name in vars(cls).get("__slots__", ())]
    attributes = [name for name in [*getattr(stage, "__dict__", ()), *slots] if not name.startswith("__")]
    named_as_parameters = [name for name in attributes if name.lstrip("_") in parameters]
    for name in named_as_parameters:
        argument = getattr(stage, name, None)
        if not _is_setting(argument):
            _warn_of_opaque(target_of(type(argument)))
    if len(named_as_parameters) >= len(parameters):
        attributes = named_as_parameters
    elif dataclasses.is_dataclass(stage):
        attributes = [name for name in attributes if name in named_as_parameters or not name.startswith("_")]
    return _settings_among({name: getattr(stage, name, None) for name in attributes if name not in covered})


def _parameter_names(cls: type) -> set[str]:
    """Return the names of a constructor's parameters. A dataclass's `*args` and `**kwargs` only fill its fields."""
    try:
        parameters = inspect.signature(cls).parameters.values()
    except (ValueError, TypeError):  # A class that is written in C may have no signature.
        return set()
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    ignored_kinds = variadic if dataclasses.is_dataclass(cls) else ()
    return {parameter.name for parameter in parameters if parameter.kind not in ignored_kinds}


def _settings_among(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if _is_setting(value)}


def _is_setting(value: Any) -> bool:
    """Return whether an object can be a setting: it is data or code, or its class defines `==`.

    A client, a lock or an open file is not. It equals only itself, and its state differs from run to run.
    """
    defines_equality = any("__eq__" in vars(cls) for cls in type(value).__mro__[:-1])
    is_code = inspect.isroutine(value) or isinstance(value, type | partial)
    return defines_equality or is_code or isinstance(value, (*_PLAIN, *_IDENTIFIED_BY_REPR, Enum))


def _is_opaque(value: Any) -> bool:
    """Return whether an object comes from a library and is neither a setting nor a stage, as a client does."""
    # These methods mark a source, a packer and a sink.
    is_stage = any(hasattr(type(value), method) for method in ("listing", "pack", "layout"))
    if _is_setting(value) or is_stage:
        return False
    module = type(value).__module__
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    is_installed = "-packages" + os.sep in file  # As in site-packages and dist-packages.
    return is_installed or module.partition(".")[0] in sys.stdlib_module_names


@cache
def _warn_of_opaque(class_name: str) -> None:
    """Warn, once for each class, that the identity does not cover an object."""
    log.warning(
        f"A stage holds a {class_name}, of which tokprep cannot notice every change. "
        "After one that changes the output, build with overwrite=true."
    )
