"""`sink=datatrove`. A shard is three files.

`.ds` has bare ids. `.ds.index` has the end of each document as a uint64. `.ds.metadata` has three lines: the
tokenizer's name and an id's size, the number of tokens, and that number in short.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tokprep.errors import visible
from tokprep.output.manifest import TOKENIZER, Manifest
from tokprep.sinks.base import Sink, TokenFile, indexed_file
from tokprep.sinks.raw import RawShard
from tokprep.sinks.recipes import padding_note, shard_glob, validation_lines

_FOR_NANOTRON = "Put this in nanotron's config."


@dataclass(kw_only=True)
class Datatrove(Sink):
    """datatrove's files, which nanotron reads. A row has `seq_len` + 1 tokens, as that is what their reader steps by.

    Args:
        shard_tokens: The most tokens in a shard, as in `"100M"`.
        dtype: `"uint16"` or `"uint32"`. `"auto"` takes the first that fits.

    Examples:
        ```python
        Job(source="data/", sink=Datatrove(), seq_len=2048, output_dir="outputs/web").run()
        ```
    """

    format = "datatrove"
    suffixes = (".ds", ".ds.index", ".ds.metadata")
    describes_itself = True
    id_types = ("uint16", "uint32")
    keeps_documents_whole = True
    extra_row_tokens = 1

    def write(self, shard: RawShard) -> None:
        shard.keep_ids(".ds")
        with shard.create(".ds.index").open("wb") as file:
            file.writelines(ends.astype("<u8").data for _, _, ends in shard.spans())
        tokenizer_name = visible(shard.tokenizer_name).replace("|", "_")
        tokens = len(shard.ids)
        metadata = f"{tokenizer_name}|{shard.ids.dtype.itemsize}\n{tokens}\n{_with_metric_prefix(tokens)}"
        shard.create(".ds.metadata").write_bytes(metadata.encode())

    @classmethod
    def open_file(cls, path: Path, id_bytes: int | None = None) -> TokenFile | None:
        index = path.with_name(path.name + ".index")
        if not index.exists():
            return None
        ends = np.fromfile(index, "<i8")
        file = indexed_file(path, ends, tokens=int(ends[-1]) if len(ends) else 0)
        metadata = path.with_name(path.name + ".metadata")
        if metadata.exists():
            first_line = metadata.read_text().partition("\n")[0]
            _tokenizer_name, _, stated_id_bytes = first_line.partition("|")
            if stated_id_bytes and len(file.ids) and int(stated_id_bytes) != file.ids.dtype.itemsize:
                raise ValueError("its size does not fit its metadata")
        return file

    def recipe(self, manifest: Manifest, folder: Path) -> list[str]:
        id_bytes = np.dtype(manifest.dtype).itemsize
        train_folder = shard_glob(manifest, folder).replace("/**", "").rpartition("/")[0]

        def load(name: str) -> str:
            pattern = shard_glob(manifest, folder, name).rpartition("/")[2]
            return (
                f"DatatroveFolderDataset({train_folder!r}, seq_len={manifest.seq_len or 2048}, "
                f"filename_pattern={pattern!r}, token_size={id_bytes})"
            )

        lines = [load("train"), *validation_lines(manifest, load)]
        if not _name_loads_the_tokenizer(manifest):
            lines += [
                "# For nanotron, link only the training .ds and .ds.index files into a new folder, LINKS. Leave "
                ".metadata out, because the name in it does not load this tokenizer.",
                f"{{dataset_folder: LINKS, tokenizer_name: {str(folder / TOKENIZER)!r}, "
                f"vocab_size: {manifest.tokenizer.size}, token_size_in_bytes: {id_bytes}}}  # {_FOR_NANOTRON}",
            ]
        elif "val" in manifest.splits and not manifest.mirrors_inputs:
            lines += [
                "# For nanotron, link the train_* files into a new folder, LINKS, or it trains on val_* too.",
                f"dataset_folder: LINKS  # {_FOR_NANOTRON}",
            ]
        else:
            lines.append(f"dataset_folder: {train_folder}  # {_FOR_NANOTRON}")
        return lines + padding_note(manifest)


def _name_loads_the_tokenizer(manifest: Manifest) -> bool:
    """Tell whether `AutoTokenizer` would load the same vocabulary from the tokenizer's name alone."""
    name = manifest.tokenizer.name
    settings = manifest.config["tokenizer"]
    return not (settings["extra_tokens"] or settings["revision"] or name == "bytes" or name.endswith(".json"))


def _with_metric_prefix(tokens: int) -> str:
    """Format a number of tokens as datatrove does, with three digits.

    >>> [_with_metric_prefix(tokens) for tokens in (18, 1234, 999_999, 10**10)]
    ['18.0 T', '1.23 kT', '1.00 MT', '10.0 GT']
    """
    exponent = int(f"{tokens:.2e}".partition("e")[2])  # Rounding first makes 999,999 count as a million.
    thousands = exponent // 3
    decimals = 2 - exponent % 3
    prefix = ["", "k", "M", "G", "T"][thousands]
    return f"{tokens / 1000**thousands:.{decimals}f} {prefix}T"
