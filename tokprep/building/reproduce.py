"""`reproduce` builds an output again from copies of its inputs, and checks that the ids come out the same."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from tokprep.errors import TokprepError, few, log
from tokprep.inputs import Input
from tokprep.output.manifest import Manifest
from tokprep.output.plan import Plan
from tokprep.reading.output import Output
from tokprep.sources import Files, Tokens
from tokprep.storage.file_names import common_folder
from tokprep.storage.store import Location


def inputs_like_the_original(source: object, name: str, inputs: list[Input], original: Manifest) -> list[Input]:
    """Put a source's inputs in the original's order, and mark them to be cut into the same units.

    The marks are needed because a local copy of a remote file would otherwise be cut into units of another size.
    """
    report = next((report for report in original.sources if report.name == name), None)
    originals = original.inputs[slice(*report.inputs)] if report else []
    if original.generations or len(originals) < len(inputs):
        inputs = _match_copies(inputs, [file.path for file in originals]) or inputs
    if len(originals) != len(inputs):
        return inputs
    paths = [file.copy_of or file.path for file in originals]
    if isinstance(source, Files):
        # Each generation's files were cut by themselves, when `grow=true` added them.
        edges = [0, *(generation.first_input for generation in original.generations or ()), len(inputs)]
        return [
            file for start, stop in pairwise(edges) for file in Files.cut_like(inputs[start:stop], paths[start:stop])
        ]
    if isinstance(source, Tokens):
        return [file.cut_like(path) for file, path in zip(inputs, paths, strict=True)]
    return inputs


def config_like_the_original(plan: Plan, original: Manifest) -> dict[str, Any]:
    """Return a plan's config without the keys that its transforms have gained since the original's release.

    If such a key is absent, the transform works as it did in that release. A key that the user has set stays.
    """
    transforms = {}
    for name, settings in plan.config["transform"].items():
        known_then = original.config.get("transform", {}).get(name, settings)
        transforms[name] = {
            key: value
            for key, value in settings.items()
            if key in known_then or f"transform.{name}.{key}" in plan.identity
        }
    return plan.config | {"transform": transforms}


def check_reproduced(manifest: Manifest, location: Location) -> None:
    """Raise an error unless an output has the same ids as the original at `location`."""
    output = Output.open(location)
    original = output.manifest
    shards = sorted(manifest.shards, key=lambda shard: shard.file)
    original_shards = sorted(original.shards, key=lambda shard: shard.file)
    differing = [
        ours.file for ours, theirs in zip(shards, original_shards, strict=False) if ours.ids_xxh3 != theirs.ids_xxh3
    ]
    if not differing and len(shards) == len(original_shards):
        return
    causes = []
    if [file.size for file in manifest.inputs] != [file.size for file in original.inputs]:
        causes.append("the inputs have other sizes")
    if manifest.tokenizer.hash != original.tokenizer.hash:
        causes.append("the tokenizer differs")
    where = f", first differing in {differing[0]}" if differing else ""
    explanation = " and ".join(causes).capitalize() or "Compare the inputs and the two config.yaml files"
    raise TokprepError(
        f"The ids do not match those of {output.path}: {manifest.tokens:,} tokens against {original.tokens:,}{where}. "
        f"{explanation}."
    )


def _match_copies(inputs: list[Input], original_paths: Sequence[str]) -> list[Input] | None:
    """Find a folder among the inputs that has a copy of each original, and return those copies in order."""
    if not original_paths:
        return None
    original_folder = common_folder(list(original_paths))
    names = [path.removeprefix(original_folder) for path in original_paths]
    by_path = {file.path: file for file in inputs}
    folders = [path.removesuffix(names[0]) for path in by_path if path.endswith(f"/{names[0]}")]
    for folder in sorted(folders, key=len):
        if all(folder + name in by_path for name in names):
            copies = [by_path.pop(folder + name) for name in names]
            if by_path:
                log.info(f"Left out, as the original did not read them: {few(by_path, 3)}.")
            return copies
    return None
