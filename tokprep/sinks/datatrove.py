"""datatrove's files, which nanotron reads."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tokprep.errors import visible
from tokprep.output.manifest import TOKENIZER, Manifest
from tokprep.sinks.base import Sink
from tokprep.sinks.raw import RawShard
from tokprep.sinks.recipes import for_each_source, padding_note, shard_glob
from tokprep.sinks.token_file import TokenFile, with_index


@dataclass(kw_only=True)
class Datatrove(Sink):
    """A row has one token more than `seq_len`, as the reader steps by that."""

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
        name, tokens = visible(shard.tokenizer_name).replace("|", "_"), len(shard.ids)
        shard.create(".ds.metadata").write_bytes(
            f"{name}|{shard.ids.dtype.itemsize}\n{tokens}\n{_metric(tokens)}".encode()
        )

    @classmethod
    def open_file(cls, path: Path, id_bytes: int | None = None) -> TokenFile | None:
        if not (index := path.with_name(path.name + ".index")).exists():
            return None
        ends = np.fromfile(index, "<i8")
        found = with_index(path, ends, int(ends[-1]) if len(ends) else 0)
        if (metadata := path.with_name(path.name + ".metadata")).exists():
            width = metadata.read_text().partition("\n")[0].partition("|")[2]
            if width and len(found.ids) and int(width) != found.ids.dtype.itemsize:
                raise ValueError("its size does not fit its metadata")
        return found

    def recipe(self, manifest: Manifest, folder: Path) -> list[str]:
        id_bytes = np.dtype(manifest.dtype).itemsize
        place = shard_glob(manifest, folder).replace("/**", "").rpartition("/")[0]

        def load(name: str) -> str:
            pattern = shard_glob(manifest, folder, name).rpartition("/")[2]
            return (
                f"DatatroveFolderDataset({place!r}, seq_len={manifest.seq_len or 2048}, filename_pattern={pattern!r}, "
                f"token_size={id_bytes})"
            )

        lines = [load("train"), *for_each_source(manifest, load)]
        if not _name_gives_the_tokenizer(manifest):
            return [
                *lines,
                "# nanotron insists on the tokenizer named in .metadata, and that name does not load this one: link "
                "only the training .ds and .ds.index files into a new folder, LINKS",
                f"{{dataset_folder: LINKS, tokenizer_name: {str(folder / TOKENIZER)!r}, "
                f"vocab_size: {manifest.tokenizer.size}, token_size_in_bytes: {id_bytes}}}  # nanotron",
                *padding_note(manifest),
            ]
        if "val" in manifest.splits and not manifest.mirrors_inputs:
            lines.append("# nanotron reads every .ds in its dataset_folder: move val_* elsewhere first")
        return [*lines, f"dataset_folder: {place}  # nanotron", *padding_note(manifest)]


def _name_gives_the_tokenizer(manifest: Manifest) -> bool:
    """Whether `AutoTokenizer` comes to the same vocabulary from the name alone."""
    name, settings = manifest.tokenizer.name, manifest.config["tokenizer"]
    return not (settings["extra_tokens"] or settings["revision"] or name == "bytes" or name.endswith(".json"))


def _metric(tokens: int) -> str:
    """
    >>> [_metric(tokens) for tokens in (18, 1234, 999_999, 10**10)]
    ['18.0 T', '1.23 kT', '1.00 MT', '10.0 GT']
    """
    thousands, shift = divmod(int(f"{tokens:.2e}".partition("e")[2]), 3)
    return f"{tokens / 1000**thousands:.{2 - shift}f} {['', 'k', 'M', 'G', 'T'][thousands]}T"
