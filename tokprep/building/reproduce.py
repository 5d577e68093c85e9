"""`reproduce`: reading copies of an output's inputs as that read them, and checking that the ids came out the same."""

from collections.abc import Sequence
from itertools import pairwise

from tokprep.errors import TokprepError, few, log
from tokprep.inputs import Input
from tokprep.output.folder import Folder
from tokprep.output.manifest import Manifest
from tokprep.sources import Files, Tokens
from tokprep.storage.names import common_folder


def like_the_original(source: object, name: str, inputs: list[Input], original: Manifest) -> list[Input]:
    """A source's inputs in the original's order, and cut as they were: remote ones are cut differently."""
    reported = next((one for one in original.sources if one.name == name), None)
    theirs = original.inputs[slice(*reported.inputs)] if reported else []
    if original.generations or len(theirs) < len(inputs):
        inputs = _matched(inputs, [file.path for file in theirs]) or inputs
    paths = [file.copy_of or file.path for file in theirs]
    if len(theirs) == len(inputs) and isinstance(source, Files):
        edges = pairwise([0, *(generation.first_input for generation in original.generations or ()), len(inputs)])
        return [file for first, stop in edges for file in Files.cut_like(inputs[first:stop], paths[first:stop])]
    return (
        list(map(Input.cut_like, inputs, paths))
        if len(theirs) == len(inputs) and isinstance(source, Tokens)
        else inputs
    )


def _matched(inputs: list[Input], paths: Sequence[str]) -> list[Input] | None:
    """For each path, the input that has its place in a copy of their folder."""
    if not paths:
        return None
    root, by_path = common_folder(list(paths)), {file.path: file for file in inputs}
    names = [path.removeprefix(root) for path in paths]
    for copy in sorted((path.removesuffix(names[0]) for path in by_path if path.endswith(f"/{names[0]}")), key=len):
        if all(copy + name in by_path for name in names):
            found = [by_path.pop(copy + name) for name in names]
            if by_path:
                log.info(f"Left out, as the original did not read them: {few(by_path, 3)}.")
            return found
    return None


def check_reproduced(ours: Manifest, original: Folder) -> None:
    theirs = original.manifest
    pairs = zip(*(sorted(one.shards, key=lambda shard: shard.file) for one in (ours, theirs)), strict=False)
    first = next((mine.file for mine, other in pairs if mine.ids_xxh3 != other.ids_xxh3), None)
    if first or len(ours.shards) != len(theirs.shards):
        causes = ["the inputs have other sizes"] * (
            [file.size for file in ours.inputs] != [file.size for file in theirs.inputs]
        )
        causes += ["the tokenizer differs"] * (ours.tokenizer.hash != theirs.tokenizer.hash)
        raise TokprepError(
            f"The ids do not match those of {original.path}: {ours.tokens:,} tokens against {theirs.tokens:,}"
            f"{f', first differing in {first}' if first else ''}. "
            f"{' and '.join(causes).capitalize() or 'Compare the inputs and the two config.yaml files'}."
        )
