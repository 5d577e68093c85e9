"""An output's *config* is all of its settings. Its *identity* is those that decide its bytes.

Two jobs with the same identity make the same output, so one may resume the other. The default folder is named after it.
"""

import re
from pathlib import Path
from typing import Any, NamedTuple

from tokprep.hashing import fingerprint
from tokprep.jobspec.settings import Spec, ingredients, transforms_of
from tokprep.output.compat import Compat
from tokprep.output.describing import describe, without_contents
from tokprep.output.manifest import Manifest
from tokprep.output.plan import Plan
from tokprep.settings import flatten
from tokprep.sources import Files, Hub, Mix, Tokens
from tokprep.storage.discovery import clean_paths
from tokprep.storage.file_names import fixed_folder, split_name

LOCAL_KEYS = ("resources", "output_dir", "cache_dir", "collect_dir", "overwrite", "grow", "part", "reproduce")
"""Settings that belong to a machine or to one command. They are not saved with an output."""


class Difference(NamedTuple):
    """A setting whose value is not the one with which an output was begun."""

    key: str
    then: Any
    now: Any


def config_of(spec: Spec) -> dict[str, Any]:
    """Return the settings that are saved with an output, as nested plain data."""
    return {key: value for key, value in describe(spec).items() if key not in ("_target_", *LOCAL_KEYS)}


def identity_of(spec: Spec) -> dict[str, Any]:
    """Return the settings that decide the bytes and differ from their defaults, by their dotted keys."""
    identity = flatten({key: value for key, value in describe(spec, identity=True).items() if key != "_target_"})
    if isinstance(spec.source, Mix):
        identity["source.sources"] = list(ingredients(spec))  # Their order settles ties in the mix.
    if transforms := transforms_of(spec):
        identity["transform"] = list(transforms)  # Their order matters too.
    for name, transform in transforms.items():
        if contents := transform.contents():
            identity[f"transform.{name}.contents"] = contents
    return identity


def identity_in_format(spec: Spec, compat: Compat) -> dict[str, Any]:
    """Return the identity as an output of that format version would store it."""
    identity = identity_of(spec)
    return identity if compat.has_content_identity else without_contents(identity)


def differences(spec: Spec, stored: Manifest | Plan) -> list[Difference]:
    """Return the settings in which a job's identity differs from a stored one."""
    identity = identity_in_format(spec, stored.compat)
    absent = object()
    keys = [key for key in identity | stored.identity if identity.get(key, absent) != stored.identity.get(key, absent)]
    # Where a stage is of another class, that is the difference, and its other keys follow from it.
    replaced_stages = tuple(key.removesuffix("_target_") for key in keys if key.endswith("_target_"))
    keys = [key for key in keys if key.endswith("_target_") or not key.startswith(replaced_stages)]
    then = flatten(stored.config) | stored.identity
    now = flatten(config_of(spec)) | identity
    return [Difference(key, then.get(key), now.get(key)) for key in keys]


def updated_config(stored: dict[str, Any], spec: Spec) -> dict[str, Any]:
    """Return a stored config with the job's values. It gets no key that the release which wrote it did not have."""

    def updated(key: str, then: Any, now: Any) -> Any:
        if isinstance(then, dict) and isinstance(now, dict):
            return {name: updated(name, value, now.get(name, value)) for name, value in then.items()}
        # A stored list stays as its release wrote it, except for `source.path`, which `grow=true` may change.
        return then if isinstance(then, list) and key != "path" else now

    return updated("", stored, config_of(spec))


def label_of(spec: Spec) -> str:
    """Return a short name for the job's data, for the names of folders and files."""
    if spec.label:
        return str(spec.label)
    if isinstance(spec.source, Hub):
        return spec.source.name.rpartition("/")[2]
    if isinstance(spec.source, Files | Tokens):
        path = clean_paths(spec.source.path)[0]
        plain_path = fixed_folder(path) if "*" in path else path.partition("?")[0]
        return split_name(Path(plain_path).name).stem or "files"
    return type(spec.source).__name__.lower()


def folder_name(spec: Spec) -> str:
    """Return the name of the default output folder, such as sample-gpt2-npy-a1736217."""
    may_bring_tokenizer = isinstance(spec.source, Tokens)  # Then `spec.tokenizer` may not be the one that is used.
    tokenizer = None if may_bring_tokenizer else Path(spec.tokenizer.name.removesuffix("/tokenizer.json")).name
    words = [label_of(spec), spec.lang, tokenizer, spec.seq_len, spec.sink.format]
    if spec.reproduce:
        words.append("reproduced")
    joined = "-".join(str(word)[:30] for word in words if word)
    readable = re.sub(r"[^\w.-]+", "_", joined).lstrip("._")
    return f"{readable}-{fingerprint(identity_of(spec))[:8]}"
