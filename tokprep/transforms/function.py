"""A user's own transform."""

import inspect
import re
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import numpy as np

from tokprep.describing import describe, describe_callable
from tokprep.errors import TokprepError, few, first_line
from tokprep.transforms.base import Context, Transform
from tokprep.transforms.documents import Documents


@dataclass
class Function(Transform):
    """`function` gets a text. It gives another text; True to keep this one; or False, None or "" to remove it."""

    function: Callable[[str], str | bool | None]
    _key: str = field(default="", init=False, repr=False, compare=False)

    name = "function"

    @property
    def title(self) -> str:
        named = self.function.func if isinstance(self.function, partial) else self.function
        return re.sub(r"\W", "", getattr(named, "__name__", type(named).__name__))

    def _describe_(self, identity: bool) -> dict[str, Any]:
        """As it is typed: the function is the `_target_`."""
        return describe_callable(self.function, identity=identity) | (
            {} if self.sources is None else {"sources": describe(self.sources)}
        )

    def prepared(self, context: Context) -> Self:
        ready = copy(self)
        ready._key = context.name
        return ready

    def apply(self, documents: Documents) -> None:
        removed, changed = [], {}
        for place, content in enumerate(documents.texts):
            try:
                result = self.function(text := content.decode())
                if not isinstance(result, str | bool | np.bool | None):
                    raise TypeError(f"it gave {few([repr(result)])}, and not a text, True, False or None")
                if not result:
                    removed.append(place)
                elif isinstance(result, str) and result != text:
                    changed[place] = result.encode()
            except Exception as error:
                raise self._failure(error, documents.codec.locate(documents.entries(place))) from None
        documents.set_texts(np.array([*changed], np.int64), [*changed.values()])
        documents.remove(np.array(removed, np.int64))

    def explain(self, match: int) -> tuple[str, None]:
        return f"{self.title} did not keep it", None

    def _failure(self, error: Exception, origin: str) -> TokprepError:
        frames = inspect.getinnerframes(error.__traceback__, 0)[1:2] if error.__traceback__ else []
        line = "".join(f" ({frame.filename}, line {frame.lineno})" for frame in frames)
        return TokprepError(
            f"The transform {self._key} failed on {origin}: {type(error).__name__}: {first_line(error)}{line}. "
            "Mend it, then run the same command to go on."
        )
