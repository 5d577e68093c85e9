"""What several sinks' lines for a trainer have in common."""

from pathlib import Path

from tokprep.output.manifest import Manifest


def shard_glob(manifest: Manifest, folder: Path, split: str = "train") -> str:
    """A pattern for a split's data files, and no others."""
    names = [shard.file for shard in manifest.shards if shard.split == split]
    suffix = Path(names[0]).suffix
    if not manifest.mirrors_inputs:
        return f"{folder}/{split}_*{suffix}"
    return f"{folder / split if manifest.config['val_fraction'] else folder}/**/*{suffix}"


def dataset_line(manifest: Manifest, folder: Path) -> str:
    options = ", seq_len=1024" * (not manifest.seq_len) + ", labels=True, position_ids=True" * manifest.has_mask
    return f"tokprep.TokenDataset({str(folder)!r}{options})"


def padding_note(manifest: Manifest) -> list[str]:
    padded = manifest.splits["train"].padding and not manifest.has_mask
    return [f"# this reader does not mask padding: ignore id {manifest.tokenizer.pad_id} in the loss"] * bool(padded)
