"""The keys of the config, as the fields of the job and of the built-in stages declare them."""

from collections.abc import Iterator
from dataclasses import Field, dataclass, field, fields, is_dataclass
from functools import cache
from typing import Any

from tokprep import packers, runtime, sinks, sources, tokenization, transforms
from tokprep.jobspec.settings import Spec
from tokprep.settings import PATH, TEXT, Syntax


@dataclass
class _ActionKeys:
    """Declares the keys that say what to do with a job, and are no part of it. conf/config.yaml has their defaults."""

    action: str
    text: str | None
    hits: int
    row: int | None
    split: str = field(metadata=TEXT)
    report: str | None = field(metadata=PATH)
    json: bool


ACTION_KEYS = [setting.name for setting in fields(_ActionKeys)]
JOB_KEYS = [setting.name for setting in fields(Spec)]


def syntax_of(name: str) -> Syntax:
    """Return how the command line reads the value of any key whose last part is `name`.

    The name alone decides, because the stage that will get the value is not known until Hydra has composed the config.

    >>> syntax_of("path").is_path, syntax_of("seq_len").is_text
    (True, False)
    """
    return _syntax_by_name().get(name, Syntax())


def declared_fields() -> Iterator["Field[Any]"]:
    """Yield the fields of the job, of the actions and of every public class of the stages' packages."""
    packages = (sources, tokenization, transforms, packers, sinks, runtime)
    public = [getattr(package, name) for package in packages for name in package.__all__]
    for holder in (Spec, _ActionKeys, *public):
        if is_dataclass(holder):
            yield from fields(holder)


@cache
def _syntax_by_name() -> dict[str, Syntax]:
    return {setting.name: setting.metadata["syntax"] for setting in declared_fields() if "syntax" in setting.metadata}
