"""What makes an output the same output, and what it is called."""

import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tokprep.errors import TokprepError, few
from tokprep.hashing import fingerprint
from tokprep.settings import describe, flatten
from tokprep.sources import Files, Hub, Ingredient, Mix, Tokens
from tokprep.sources.listing import clean_paths, fixed_folder
from tokprep.sources.names import split_name

if TYPE_CHECKING:
    from tokprep.job import Job

LOCAL_KEYS = ("resources", "output_dir", "cache_dir", "collect_dir", "overwrite", "part", "reproduce")
"""Settings that belong to a machine or to one command. They are not saved with an output."""


class Conflict(TokprepError):
    """The folder holds something else than this job would make."""

    def __init__(self, difference: str, undo: str = "Undo that") -> None:
        super().__init__(f"{difference}. {undo}, choose another output_dir, or start again with overwrite=true.")


def reads_text(job: "Job") -> bool:
    """Whether any of its sources needs the tokenizer."""
    return any(not isinstance(item.source, Tokens) for item in ingredients(job).values())


def config_of(job: "Job") -> dict[str, Any]:
    return {key: value for key, value in describe(job).items() if key not in ("_target_", *LOCAL_KEYS)}


def identity_of(job: "Job") -> dict[str, Any]:
    """The settings that decide the bytes, as far as they differ from the defaults."""
    identity = flatten({key: value for key, value in describe(job, identity=True).items() if key != "_target_"})
    if isinstance(job.source, Mix):
        identity["source.sources"] = list(ingredients(job))  # their order settles ties
    return identity


def check_same(job: "Job", identity: dict[str, Any], config: dict[str, Any]) -> None:
    ours = identity_of(job)
    if keys := [key for key in ours | identity if ours.get(key, ...) != identity.get(key, ...)]:
        # Where a stage is of another class, that is the difference, and its other keys follow from it.
        stages = tuple(key.removesuffix("_target_") for key in keys if key.endswith("_target_"))
        keys = [key for key in keys if key.endswith("_target_") or not key.startswith(stages)]
        then, now = flatten(config) | identity, flatten(config_of(job)) | ours
        changes = (f"{key} was {_show(then.get(key))} and is now {_show(now.get(key))}" for key in keys)
        raise Conflict(f"{job.folder} was made with another config: {few(changes, 4)}")


def _show(value: object) -> str:
    return json.dumps(value, ensure_ascii=False).strip('"')


def ingredients(job: "Job") -> dict[str, Ingredient]:
    """Every job is a mix of one or more sources."""
    if isinstance(job.source, Mix):
        return {str(name): ingredient for name, ingredient in job.source.sources.items()}
    return {"source": Ingredient(source=job.source)}


def label_of(job: "Job") -> str:
    if job.label:
        return str(job.label)
    if isinstance(job.source, Hub):
        return job.source.name.rpartition("/")[2]
    if isinstance(job.source, Files | Tokens):
        path = clean_paths(job.source.path)[0]
        return split_name(Path(fixed_folder(path) if "*" in path else path.partition("?")[0]).name)[0] or "files"
    return type(job.source).__name__.lower()


def folder_name(job: "Job") -> str:
    reads_tokens = isinstance(job.source, Tokens)  # they may bring their own tokenizer
    tokenizer = None if reads_tokens else Path(job.tokenizer.name.removesuffix("/tokenizer.json")).name
    words = [label_of(job), job.lang, tokenizer, job.seq_len, job.sink.format, job.reproduce and "reproduced"]
    readable = re.sub(r"[^\w.-]+", "_", "-".join(str(word)[:30] for word in words if word)).lstrip("._")
    return f"{readable}-{fingerprint(identity_of(job))[:8]}"
