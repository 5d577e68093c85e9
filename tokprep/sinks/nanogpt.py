"""For nanoGPT: bare ids, in one file for each split."""

from dataclasses import dataclass, replace
from pathlib import Path

from tokprep.errors import TokprepError, few, log
from tokprep.output.manifest import Manifest
from tokprep.sinks.base import Sink
from tokprep.sinks.layout import Layout, Request
from tokprep.sinks.raw import RawShard


@dataclass(kw_only=True)
class NanoGpt(Sink):
    """train.bin and val.bin. nanoGPT takes no shards, so `shard_tokens` does not apply."""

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
        lines = [f"--dataset={folder}" + (f" --block_size={manifest.seq_len}" if manifest.seq_len else "")]
        if "val" not in manifest.splits:
            lines.append("# nanoGPT also needs val.bin: build with val_fraction=0.0005")
        if names := [shard.file for shard in manifest.shards if shard.source]:
            lines.append(f"# nanoGPT reads val.bin: link one of {few(names, 6)} to that name, or join them with cat")
        if manifest.tokenizer.size > 50304:
            lines.append(f"# nanoGPT assumes 50,304 ids: add a meta.pkl that has vocab_size={manifest.tokenizer.size}")
        return lines
