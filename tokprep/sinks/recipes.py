"""Pieces that several sinks' recipes share. A recipe is the lines that tell a trainer how to read an output."""

from collections.abc import Callable
from pathlib import Path

from tokprep.output.manifest import Manifest


def shard_glob(manifest: Manifest, folder: Path, name: str = "train") -> str:
    """Return a pattern that matches the data files of `train`, `val` or `val_SOURCE`, and no others."""
    suffix = Path(manifest.shards[0].file).suffix
    if name not in manifest.splits:  # With a *, val_web would match the shards of val_web_code too.
        return f"{folder}/{name}_??????{suffix}"
    if not manifest.mirrors_inputs:
        return f"{folder}/{name}_*{suffix}"
    split_folder = folder / name if manifest.config["val_fraction"] else folder
    return f"{split_folder}/**/*{suffix}"


def validation_lines(manifest: Manifest, line: Callable[[str], str]) -> list[str]:
    """Return a line for each source that has its own validation set. `line` gets that set's name, `val_SOURCE`."""
    return [f"{line(f'val_{source}')}  # Use this to validate on {source}." for source in manifest.validated_sources]


def dataset_lines(manifest: Manifest, folder: Path) -> list[str]:
    """Return the calls of `TokenDataset` for the training split, and for each source's own validation set."""
    arguments = repr(str(folder))
    if not manifest.seq_len:
        arguments += ", seq_len=1024"
    if manifest.has_mask:
        arguments += ", labels=True, position_ids=True"
    lines = [f"tokprep.TokenDataset({arguments})"]
    for source in manifest.validated_sources:
        lines.append(f"tokprep.TokenDataset({arguments}, split='val', source={source!r})")
    return lines


def padding_note(manifest: Manifest) -> list[str]:
    """Return a comment for a trainer that would train on the output's padding, if it has any."""
    if manifest.has_mask or not manifest.splits["train"].padding:
        return []
    return [f"# Ignore id {manifest.tokenizer.pad_id} in the loss, because this reader does not mask padding."]
