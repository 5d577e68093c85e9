"""What makes an output the same output, and what it is called."""

import json
import re
from pathlib import Path
from typing import Any

from tokprep.describing import describe, without_contents
from tokprep.errors import TokprepError, few
from tokprep.hashing import fingerprint
from tokprep.output.manifest import Manifest
from tokprep.output.plan import Plan
from tokprep.settings import flatten
from tokprep.sources import Files, Hub, Mix, Tokens
from tokprep.spec.spec import LIMITS, Spec, ingredients, transforms_of
from tokprep.storage.durable import WORK
from tokprep.storage.listing import clean_paths
from tokprep.storage.names import fixed_folder, split_name

LOCAL_KEYS = ("resources", "output_dir", "cache_dir", "collect_dir", "overwrite", "grow", "part", "reproduce")
"""Settings that belong to a machine or to one command. They are not saved with an output."""


class Conflict(TokprepError):
    """The folder holds something else than this job would make."""

    def __init__(self, difference: str, undo: str = "Undo that") -> None:
        super().__init__(f"{difference}. {undo}, choose another output_dir, or start again with overwrite=true.")


def config_of(spec: Spec) -> dict[str, Any]:
    return {key: value for key, value in describe(spec).items() if key not in ("_target_", *LOCAL_KEYS)}


def identity_of(spec: Spec) -> dict[str, Any]:
    """The settings that decide the bytes, as far as they differ from the defaults."""
    identity = flatten({key: value for key, value in describe(spec, identity=True).items() if key != "_target_"})
    if isinstance(spec.source, Mix):
        identity["source.sources"] = list(ingredients(spec))  # their order settles ties
    if transforms := transforms_of(spec):
        identity["transform"] = list(transforms)  # their order
        identity |= {f"transform.{name}.contents": told for name, one in transforms.items() if (told := one.contents())}
    return identity


def in_format(described: dict[str, Any], format_version: int) -> dict[str, Any]:
    return without_contents(described) if format_version == 1 else described


def check_same(spec: Spec, folder: Path, stored: Manifest | Plan) -> None:
    if changed := differences(spec, stored):
        changes = (f"{key} was {_show(then)} and is now {_show(now)}" for key, (then, now) in changed.items())
        difference, undo = f"{folder} was made with another config: {few(changes, 4)}", "Undo that"
        if all(may_grow(key, *pair) for key, pair in changed.items()) and isinstance(stored, Plan):
            undo = "Add to it with grow=true, undo that"
        elif spec.grow:
            difference += f". grow=true takes only higher limits and new files, and needs the output's {WORK} folder"
        raise Conflict(difference, undo)


def differences(spec: Spec, stored: Manifest | Plan) -> dict[str, tuple[Any, Any]]:
    """For each key of the identity that differs: what it was, and what it is."""
    identity, ours = stored.identity, in_format(identity_of(spec), stored.format_version)
    keys = [key for key in ours | identity if ours.get(key, ...) != identity.get(key, ...)]
    # Where a stage is of another class, that is the difference, and its other keys follow from it.
    stages = tuple(key.removesuffix("_target_") for key in keys if key.endswith("_target_"))
    keys = [key for key in keys if key.endswith("_target_") or not key.startswith(stages)]
    then, now = flatten(stored.config) | identity, flatten(config_of(spec)) | ours
    return {key: (then.get(key), now.get(key)) for key in keys}


def may_grow(key: str, then: Any, now: Any) -> bool:
    """Whether `grow=true` takes a change. Validation without a size of its own is not a larger one."""
    if key in LIMITS or re.fullmatch(r"source\.sources\..*\.max_epochs", key):
        return then is not None and (key != "val_tokens" if now is None else now > then)
    return key == "source.path"


def updated_config(stored: dict[str, Any], spec: Spec) -> dict[str, Any]:
    """A stored config with today's values. It gets no keys that its release did not have."""

    def updated(key: str, then: Any, now: Any) -> Any:
        if isinstance(then, dict) and isinstance(now, dict):
            return {name: updated(name, value, now.get(name, value)) for name, value in then.items()}
        return then if isinstance(then, list) and key != "path" else now

    return updated("", stored, config_of(spec))


def _show(value: object) -> str:
    return json.dumps(value, ensure_ascii=False).strip('"')


def label_of(spec: Spec) -> str:
    if spec.label:
        return str(spec.label)
    if isinstance(spec.source, Hub):
        return spec.source.name.rpartition("/")[2]
    if isinstance(spec.source, Files | Tokens):
        path = clean_paths(spec.source.path)[0]
        return split_name(Path(fixed_folder(path) if "*" in path else path.partition("?")[0]).name)[0] or "files"
    return type(spec.source).__name__.lower()


def folder_name(spec: Spec) -> str:
    reads_tokens = isinstance(spec.source, Tokens)  # they may bring their own tokenizer
    tokenizer = None if reads_tokens else Path(spec.tokenizer.name.removesuffix("/tokenizer.json")).name
    words = [label_of(spec), spec.lang, tokenizer, spec.seq_len, spec.sink.format, spec.reproduce and "reproduced"]
    readable = re.sub(r"[^\w.-]+", "_", "-".join(str(word)[:30] for word in words if word)).lstrip("._")
    return f"{readable}-{fingerprint(identity_of(spec))[:8]}"
