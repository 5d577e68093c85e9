"""Compiles a chat template with transformers' own function, and makes its sandbox quicker without changing a result."""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

_ALIAS = "_tokprep_transformers"
_ATTRIBUTES_OF_DICT = frozenset(dir(dict))


def compile_template(source: str) -> Any:
    """Return the `jinja2.Template` that `apply_chat_template` would run."""
    compiled = _chat_template_utils()._compile_jinja_template(source)
    compiled.globals = dict(compiled.globals)  # Each rendering copies them, and a ChainMap is slow.
    sandbox = compiled.environment
    sandbox.is_safe_attribute = _cached_by_type(partial(type(sandbox).is_safe_attribute, sandbox))
    sandbox.getattr = _with_short_cut_for_dicts(sandbox)
    return compiled


@cache
def _chat_template_utils() -> ModuleType:
    """Import transformers' module for chat templates, if possible without the rest of transformers.

    The `__init__.py` of its two parent packages take half a second, as they survey every model. So the module is
    imported below empty packages of another name, which have the same folders.
    """
    spec = find_spec("transformers")
    if spec and spec.origin and "transformers" not in sys.modules:
        root = Path(spec.origin).parent
        for name, folder in {_ALIAS: root, f"{_ALIAS}.utils": root / "utils"}.items():
            sys.modules[name] = ModuleType(name)
            sys.modules[name].__path__ = [str(folder)]
        with suppress(ImportError):  # Another version may need something that those files define.
            return import_module(f"{_ALIAS}.utils.chat_template_utils")
    return import_module("transformers.utils.chat_template_utils")


def _cached_by_type(is_safe: Callable[[Any, str, Any], bool]) -> Callable[[Any, str, Any], bool]:
    """Cache the sandbox's slow check of each attribute. It depends only on the name, and on the object's type."""
    verdicts: dict[tuple[type, str], bool] = {}

    def cached(instance: Any, name: str, value: Any) -> bool:
        key = type(instance), name
        if key not in verdicts:
            verdicts[key] = is_safe(instance, name, value)
        return verdicts[key]

    return cached


def _with_short_cut_for_dicts(sandbox: Any) -> Callable[[Any, str], Any]:
    """Return the sandbox's `getattr`, but quicker for an expression such as `message.role`.

    Jinja tries such a name as an attribute first, and as a key only after an exception. That is half of a rendering's
    time. A plain dict has no attributes but those of its class, so for any other name only the key matters.
    """
    sandboxed_getattr = partial(type(sandbox).getattr, sandbox)

    def getattr_or_item(instance: Any, name: str) -> Any:
        if type(instance) is dict and name not in _ATTRIBUTES_OF_DICT:
            return instance[name] if name in instance else sandbox.undefined(obj=instance, name=name)
        return sandboxed_getattr(instance, name)

    return getattr_or_item
