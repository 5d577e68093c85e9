"""`sink=llmc`: the ids behind a header of 1,024 bytes."""

import struct
from dataclasses import dataclass, replace
from pathlib import Path

from tokprep.errors import TokprepError
from tokprep.output.manifest import Manifest
from tokprep.sinks.base import Request, Sink, TokenFile, sized_array
from tokprep.sinks.raw import Layout, RawShard
from tokprep.sinks.recipes import padding_note, shard_glob, validation_lines
from tokprep.storage.byte_ranges import read_range

_HEADER = struct.Struct("<3i1012x")  # A magic number, a version, and the number of ids.
_MAGIC_AND_VERSION = {2: (20240520, 1), 4: (20240801, 7)}  # By the size of an id in bytes.
_MAX_BYTES = 2**31 - 1 - _HEADER.size  # llm.c's loader seeks with 32 bits.
_MODDED_SEPARATOR = 50256  # modded-nanogpt knows only GPT-2's EOS.
_MODDED_VAL_TOKENS = 10_485_762  # modded-nanogpt scores 10 x 2^20 tokens, and skips a shard unless it has two more.


@dataclass(kw_only=True)
class Llmc(Sink):
    """Shards for llm.c and modded-nanogpt. The EOS stands before each document, as these trainers expect.

    Args:
        shard_tokens: The most tokens in a shard, as in `"100M"`. A shard holds less than 2 GiB.
        dtype: `"uint16"` or `"uint32"`. `"auto"` takes the first that fits.

    Examples:
        ```python
        Job(source="data/", sink=Llmc(), val_tokens="11M", output_dir="outputs/web").run()
        ```
    """

    format = "llmc"
    suffixes = (".bin",)
    describes_itself = True
    id_types = ("uint16", "uint32")

    def layout(self, request: Request) -> Layout:
        if not (request.add_eos or request.add_bos):
            raise TokprepError("sink=llmc needs a separator before each document. Set tokenizer.add_eos=true.")
        layout = super().layout(request)
        _check_size(layout.shard_tokens or 0, layout.dtype.itemsize)
        return replace(layout, header_bytes=_HEADER.size, separator_first=True)

    def write(self, shard: RawShard) -> None:
        id_bytes = shard.ids.dtype.itemsize
        _check_size(len(shard.ids), id_bytes)
        shard.keep_ids(".bin", _HEADER.pack(*_MAGIC_AND_VERSION[id_bytes], len(shard.ids)))

    @classmethod
    def open_file(cls, path: Path, id_bytes: int | None = None) -> TokenFile | None:
        header = read_range(path, 0, _HEADER.size).tobytes().ljust(_HEADER.size, b"\0")
        magic, version, count = _HEADER.unpack(header)
        for width, expected in _MAGIC_AND_VERSION.items():
            if (magic, version) == expected:
                return TokenFile(sized_array(path, f"<u{width}", _HEADER.size, count), separator_first=True)
        return None

    def recipe(self, manifest: Manifest, folder: Path) -> list[str]:
        values = {split: f'"{shard_glob(manifest, folder, split)}"' for split in manifest.splits}
        if manifest.seq_len:
            values["length"] = str(manifest.seq_len)

        def flags(**names: str) -> str:
            """Return `values` as one trainer's command line. `names` has that trainer's flag for each key."""
            return " ".join(f"{names[key]} {value}" for key, value in values.items())

        for_python = flags(train="--input_bin", val="--input_val_bin", length="--sequence_length")
        if manifest.dtype == "uint32":
            lines = [f"{for_python}  # Pass these to train_llama3.py. The other trainers read no 32-bit ids."]
        else:
            for_c = flags(train="-i", val="-j", length="-t")
            lines = [f"{for_python}  # Pass these to train_gpt2.py.", f"{for_c}  # Or pass these to train_gpt2cu."]
            lines += _validation_note(manifest)
        smallest = min(shard.length for shard in manifest.shards)
        return [
            *lines,
            *validation_lines(manifest, lambda name: f'--input_val_bin "{shard_glob(manifest, folder, name)}"'),
            f"# Keep ranks x batch x length below {smallest:,}, the size of the smallest shard.",
            *padding_note(manifest),
        ]


def _validation_note(manifest: Manifest) -> list[str]:
    """Return a comment if the trainers would find too little validation data."""
    first = next((shard for shard in manifest.shards if shard.split == "val"), None)
    if first is None:
        return ["# For train_gpt2cu or modded-nanogpt, build with val_tokens=11M, as they need validation shards."]
    if manifest.tokenizer.eos_id == _MODDED_SEPARATOR and first.length < _MODDED_VAL_TOKENS:
        need = f"{_MODDED_VAL_TOKENS:,} tokens in {first.file}"
        return [f"# For modded-nanogpt, build with val_tokens=11M, as it needs {need}."]
    return []


def _check_size(tokens: int, id_bytes: int) -> None:
    max_tokens = _MAX_BYTES // id_bytes
    if tokens > max_tokens:
        raise TokprepError(
            f"llm.c reads no shard of over {max_tokens:,} such ids. Set sink.shard_tokens=100M per_file=false."
        )
