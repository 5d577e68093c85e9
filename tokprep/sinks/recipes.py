"""What several sinks' lines for a trainer have in common."""

from collections.abc import Callable
from pathlib import Path

from tokprep.output.manifest import Manifest


def shard_glob(manifest: Manifest, folder: Path, split: str = "train") -> str:
    """A pattern for the data files of a split, or of one source's validation set, and no others."""
    suffix = Path(manifest.shards[0].file).suffix
    if split not in manifest.splits:  # one source's name may begin with another's
        return f"{folder}/{split}_??????{suffix}"
    if not manifest.mirrors_inputs:
        return f"{folder}/{split}_*{suffix}"
    return f"{folder / split if manifest.config['val_fraction'] else folder}/**/*{suffix}"


def for_each_source(manifest: Manifest, line: Callable[[str], str]) -> list[str]:
    """A line for each source that has its own validation set. `line` gets the name of that, val_SOURCE."""
    return [f"{line(f'val_{source}')}  # validation on {source}" for source in manifest.validated_sources]


def dataset_lines(manifest: Manifest, folder: Path) -> list[str]:
    options = ", seq_len=1024" * (not manifest.seq_len) + ", labels=True, position_ids=True" * manifest.has_mask
    choices = ["", *(f", split='val', source={source!r}" for source in manifest.validated_sources)]
    return [f"tokprep.TokenDataset({str(folder)!r}{options}{choice})" for choice in choices]


def padding_note(manifest: Manifest) -> list[str]:
    padded = manifest.splits["train"].padding and not manifest.has_mask
    return [f"# this reader does not mask padding: ignore id {manifest.tokenizer.pad_id} in the loss"] * bool(padded)
