"""`sink=documents`: the documents' own text with their kept fields, for other tools or for a later job.

The pipeline moves only ids. So a job with this sink has the tokenizer `bytes`, whose ids are the text's UTF-8.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from tokprep.errors import TokprepError
from tokprep.output.manifest import Manifest
from tokprep.settings import check_choice
from tokprep.sinks.base import Request, Sink
from tokprep.sinks.raw import Layout, RawShard
from tokprep.sinks.recipes import shard_glob

_TEXT = "text"
_TYPE_NAMES = {bool: "bool", int: "int64", float: "float64"}  # Arrow and `datasets` know them by these names.
_SHARDS_WITH = "shards with the column "
"""With `NAME: TYPE`, this is a key of a Parquet shard's counts. The recipe tells from these if the shards agree."""

_ROW_GROUP_BYTES = 16 << 20


@dataclass(kw_only=True)
class Documents(Sink):
    """A table with a record for each document: its exact text in `text`, and the fields of `source.keep`.

    It takes no tokenizer, and so counts each byte of text as a token. A limit on tokens never cuts a document.

    A kept field that is itself named `text` gets the column `kept.text`. In Parquet, a field whose values are all
    integers, all numbers or all booleans gets that type. Any other becomes a string, with lists and objects as JSON.
    Each shard chooses its own types. If they differ, the printed `load_dataset` call has `features` that fit them all.

    Args:
        shard_tokens: The most bytes of text in a shard, as in `"256M"`.
        dtype: It does not change the files, as they have no ids.
        container: `"parquet"` or `"jsonl"`.

    Examples:
        ```python
        Job(source=Files(path="crawl/", keep=["url"]), transform=["c4"], sink=Documents(), output_dir="clean").run()
        ```
    """

    shard_tokens: int | None = 256_000_000
    container: str = "parquet"

    format = "documents"
    suffixes = (".parquet", ".jsonl")
    keeps_documents_whole = True
    stores_texts = True
    stores_exact_text = True
    is_read_from_buckets = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("sink.container", self.container, ("parquet", "jsonl"))

    def layout(self, request: Request) -> Layout:
        if request.seq_len:
            raise TokprepError("sink=documents keeps documents whole. Leave seq_len out, or set sink=text for rows.")
        return replace(super().layout(request), limits_cut_documents=False)

    def write(self, shard: RawShard) -> None:
        path = shard.create(f".{self.container}")
        if self.container == "parquet":
            _write_parquet(shard, path)
            return
        with path.open("wb") as file:
            for texts, all_fields in _blocks(shard):
                for text, fields in zip(texts, all_fields, strict=True):
                    record = {_column_name(name): fields.get(name) for name in shard.kept_names}
                    file.write(msgspec.json.encode({_TEXT: text, **record}) + b"\n")

    @classmethod
    def stored_texts(cls, path: Path) -> Iterator[str]:
        if path.suffix == ".jsonl":
            with path.open("rb") as lines:
                yield from (msgspec.json.decode(line)[_TEXT] for line in lines)
            return
        import pyarrow.parquet as pq

        with pq.ParquetFile(path) as parquet:
            for group in range(parquet.num_row_groups):
                yield from parquet.read_row_group(group, [_TEXT], use_threads=False).column(0).to_pylist()

    def bytes_per_id(self, layout: Layout, vocabulary_size: int, text_bytes: float) -> float:
        return 0.4 if self.container == "parquet" else 1.05  # Parquet is compressed, and JSON has escapes.

    def recipe(self, manifest: Manifest, folder: Path) -> list[str]:
        files = {name: shard_glob(manifest, folder, name) for name in manifest.sets}
        builder = "parquet" if self.container == "parquet" else "json"
        return [f"datasets.load_dataset({builder!r}, data_files={files}{_features_argument(manifest)})"]


def _column_name(field: str) -> str:
    return f"kept.{field}" if field == _TEXT else field


def _blocks(shard: RawShard) -> Iterator[tuple[list[str], list[dict[str, Any]]]]:
    """Yield the texts and the kept fields of the documents, about a megabyte at a time."""
    all_fields = iter(shard.kept or ())
    decode_rare = None
    for rows in shard.rows():
        if rows.ids.max() < 256:
            content = rows.ids.astype(np.uint8).data
            texts = [str(content[start:stop], "utf-8") for start, stop in pairwise(rows.offsets.tolist())]
        else:  # The texts have extra tokens, such as the sentinels of fim.
            from tokprep.tokenization.decoder import Decoder  # `TokenDataset` imports the sinks, and needs none.

            decode_rare = decode_rare or Decoder(shard.encoder.resolved).decode
            texts = decode_rare(rows.lists(rows.ids))
        yield texts, list(islice(all_fields, len(texts))) or [{}] * len(texts)


def _write_parquet(shard: RawShard, path: Path) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    known_types = _column_types(shard)
    shard.counts.update(f"{_SHARDS_WITH}{_column_name(name)}: {kind or 'null'}" for name, kind in known_types.items())
    types = {name: kind or "string" for name, kind in known_types.items()}
    schema = pa.schema([(_TEXT, "string"), *((_column_name(name), kind) for name, kind in types.items())])
    with pq.ParquetWriter(path, schema, compression="zstd", use_dictionary=False, write_statistics=False) as writer:
        group = []
        for texts, all_fields in _blocks(shard):
            columns = [_cells([fields.get(name) for fields in all_fields], kind) for name, kind in types.items()]
            group.append(pa.record_batch([texts, *columns], schema=schema))
            if sum(batch.nbytes for batch in group) >= _ROW_GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(group))
                group = []
        if group:
            writer.write_table(pa.Table.from_batches(group))


def _column_types(shard: RawShard) -> dict[str, str | None]:
    """Return the type that holds all values of each kept field in a shard, or None if it has no value there."""
    seen: dict[str, set[str]] = {name: set() for name in shard.kept_names}
    for fields in shard.kept or ():
        for name, value in fields.items():
            if value is not None and name in seen:
                is_too_large = type(value) is int and not -(2**63) <= value < 2**63
                seen[name].add("string" if is_too_large else _TYPE_NAMES.get(type(value), "string"))
    return {name: _common_type(kinds) if kinds else None for name, kinds in seen.items()}


def _common_type(kinds: set[str]) -> str:
    """Return a type to which all of these convert.

    >>> _common_type({"int64", "float64"}), _common_type({"int64", "bool"})
    ('float64', 'string')
    """
    if len(kinds) == 1:
        return next(iter(kinds))
    return "float64" if kinds == {"int64", "float64"} else "string"


def _cells(values: Sequence[Any], kind: str) -> Sequence[Any]:
    """Convert values for a column. In one of strings, any other value becomes its JSON."""
    if kind == "float64":
        return [None if value is None else float(value) for value in values]
    if kind == "string":
        return [value if isinstance(value, str | None) else msgspec.json.encode(value).decode() for value in values]
    return values


def _features_argument(manifest: Manifest) -> str:
    """Return the argument that `load_dataset` needs if a column's type differs between shards, or else nothing."""
    kinds: dict[str, set[str]] = {_TEXT: {"string"}}
    for key in manifest.counts:
        if key.startswith(_SHARDS_WITH):
            name, _, kind = key.removeprefix(_SHARDS_WITH).rpartition(": ")
            kinds.setdefault(name, set()).add(kind)
    if all(len(its_kinds) == 1 or its_kinds == {"string", "null"} for its_kinds in kinds.values()):
        return ""
    types = {name: _common_type(its_kinds - {"null"}) for name, its_kinds in kinds.items()}
    return f", features=datasets.Features({{name: datasets.Value(kind) for name, kind in {types}.items()}})"
