"""Documents that are ids already: outputs of tokprep, and token files from elsewhere."""

import glob
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from tokprep.errors import TokprepError, log
from tokprep.inputs import Input, Listing, Records, Unit
from tokprep.output.folder import Folder
from tokprep.output.manifest import Shard
from tokprep.settings import check_choice
from tokprep.sinks.bare import is_token_file, open_token_file
from tokprep.sinks.stored import has_ids
from tokprep.sources import token_documents
from tokprep.sources.keep import field_names, not_carried_on
from tokprep.sources.token_tables import in_table, is_table
from tokprep.storage.choosing import Wanted
from tokprep.storage.found import vanished
from tokprep.storage.listing import Paths, clean_paths, list_paths
from tokprep.storage.local import check_unchanged, is_output, local_input
from tokprep.storage.names import common_folder, split_name
from tokprep.tokenization.resolved import Facts


@dataclass(kw_only=True)
class Tokens:
    """An output folder, token files (a path, a folder or a glob), or a list of these."""

    path: Paths
    dtype: str | None = None
    split: str | None = "train"
    keep: Sequence[str] = ()
    train_on: str = "assistant"  # as an output's mask has it

    def __post_init__(self) -> None:
        self.path = self._paths = [path.rstrip("/") if "://" in path else path for path in clean_paths(self.path)]
        self.keep = field_names(self.keep)
        check_choice("source.train_on", self.train_on, ("assistant", "all"))
        for path in (path for path in self._paths if "://" in path):
            if not path.startswith("s3://") or is_token_file(path) or is_table(path) or glob.has_magic(path):
                raise TokprepError(
                    f"Of URLs, source=tokens takes only an output folder of tokprep at s3://. Download {path} first."
                )

    def folders(self) -> list[Folder]:
        """The outputs of tokprep among the paths, which know their tokenizer."""
        return [Folder.open(path) for path in self._paths if is_output(path) or "://" in path]

    def has_mask(self) -> bool:
        return self.train_on != "all" and any(folder.manifest.has_mask for folder in self.folders())

    def listing(self) -> Listing:
        folders = {str(folder.path): folder for folder in self.folders()}
        inputs: list[Input] = []
        passed_over, roots, other_splits, warnings = [], [], list[str](), list[str]()
        for path in self._paths:
            warnings += not_carried_on(self.keep, path, folders.get(path))
            if folder := folders.get(path):
                if not has_ids(folder):
                    raise TokprepError(
                        f"{path} is {folder.manifest.format}, which has no ids to read. Tokenize it again."
                    )
                if folder.manifest.config["packer"]["_target_"] == "tokprep.packers.BestFit":
                    log.warning(f"{path} was packed by best_fit. Its documents that fill over a row come in pieces.")
                roots.append(path + "/")
                inputs += [input_of(folder, shard) for shard in folder.shards(self.split or "train")]
                continue
            is_prefix = not os.path.exists(path) and os.path.exists(path + ".bin")  # as Megatron names its files
            listing = list_paths(
                [path + ".bin" * is_prefix], Wanted([is_token_file, is_table], self.split), into_outputs=True
            )
            roots += [file.path.removesuffix(file.name) for file in listing.inputs]
            inputs += [replace(file, splittable=not split_name(file.name)[2]) for file in listing.inputs]
            indexes = (".idx", ".index", ".metadata", ".csv.gz")
            passed_over += [name for name in listing.passed_over if not name.endswith(indexes)]
            other_splits, warnings = other_splits + listing.other_splits, warnings + listing.warnings
            if not is_table(listing.inputs[0].name):
                open_token_file(Path(listing.inputs[0].path), self.dtype)  # so that a missing dtype shows at once
        root = common_folder(roots)
        return Listing(
            inputs=[replace(file, name=file.path.removeprefix(root)) for file in inputs],
            passed_over=passed_over,
            other_splits=other_splits,
            warnings=warnings,
        )

    def read_ids(self, unit: Unit, tokenizer: Facts, *, file_by_file: bool) -> Iterator[Records]:
        """Like `Source.read`, but each text is a document's ids as little-endian uint32, with `NOT_TRAINED` set
        in those that a mask leaves out.

        A document that runs into the next shard is joined again, unless `file_by_file`.
        """
        if unit.input.detail:
            masks = self.train_on != "all"
            found = token_documents.in_output(unit, tokenizer, rejoin=not file_by_file, keep=self.keep, masks=masks)
        elif is_table(unit.input.name):
            found = in_table(unit, tokenizer.size)
        else:
            found = token_documents.in_bare_file(unit, tokenizer, self.dtype)
        try:
            for records in found:
                if not unit.input.is_remote:
                    check_unchanged(unit.input, os.stat(unit.input.path))
                yield records
        except FileNotFoundError:
            raise vanished(unit.input) from None


def input_of(folder: Folder, shard: Shard) -> Input:
    path, stored = f"{folder.path}/{shard.file}", shard.files[shard.file]
    file = Input(path=path, size=stored.size, stamp=stored.xxh3) if "://" in path else local_input(path)
    return replace(file, splittable=shard.offset is not None, detail=str(folder.path))
