"""`sink=nanogpt`: bare ids, in one file for each split."""

from dataclasses import dataclass, replace
from pathlib import Path

from tokprep.errors import TokprepError, few, log
from tokprep.output.manifest import Manifest
from tokprep.sinks.base import Request, Sink
from tokprep.sinks.raw import Layout, RawShard


@dataclass(kw_only=True)
class NanoGpt(Sink):
    """The files train.bin and val.bin, for nanoGPT. For modded-nanogpt, use `Llmc`.

    Args:
        shard_tokens: It has no effect, as nanoGPT reads one file for each split.
        dtype: nanoGPT reads only `"uint16"`.

    Examples:
        ```python
        Job(source="data/", sink=NanoGpt(), val_fraction=0.01, output_dir="outputs/web").run()
        ```
    """

    shard_tokens: int | None = None

    format = "nanogpt"
    suffixes = (".bin",)
    id_types = ("uint16",)
    trainer_cuts_rows = True

    def layout(self, request: Request) -> Layout:
        if request.per_file:
            raise TokprepError("nanoGPT reads one train.bin. Set per_file=false.")
        if self.shard_tokens:
            log.warning("sink.shard_tokens has no effect: nanoGPT reads one train.bin. For shards, set sink=llmc.")
        return replace(super().layout(request), shard_tokens=None, stems={"train": "train", "val": "val"})

    def write(self, shard: RawShard) -> None:
        shard.keep_ids(".bin")

    def recipe(self, manifest: Manifest, folder: Path) -> list[str]:
        arguments = f"--dataset={folder}"
        if manifest.seq_len:
            arguments += f" --block_size={manifest.seq_len}"
        lines = [arguments]
        if "val" not in manifest.splits:
            share = min(manifest.config["val_fraction"] * 10, 0.5) or 0.01  # A share that was set has been too small.
            lines.append(f"# Build with val_fraction={share:g}, as nanoGPT also needs val.bin.")
        if names := [shard.file for shard in manifest.shards if shard.source]:
            lines.append(f"# Make val.bin for nanoGPT: link one of {few(names, 6)} to it, or join them with cat.")
        if manifest.tokenizer.size > 50304:
            lines.append(f"# Add a meta.pkl with vocab_size={manifest.tokenizer.size}, or nanoGPT assumes 50,304 ids.")
        return lines
