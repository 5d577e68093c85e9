"""Checking that a job gave the ids of the output that it was to reproduce."""

from tokprep.errors import TokprepError
from tokprep.output.folder import Folder
from tokprep.output.manifest import Manifest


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
