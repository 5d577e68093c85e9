"""`sink=text`: rows that are decoded back to text."""

import pickle
import pickletools
import struct
import zipfile
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from tokprep.output.manifest import Manifest
from tokprep.settings import check_choice
from tokprep.sinks.base import Request, Sink
from tokprep.sinks.raw import Layout, RawShard


@dataclass(kw_only=True)
class Text(Sink):
    """Text in place of ids: a decoded string for each row, or for each document if there are no rows.

    Args:
        shard_tokens: The most tokens in a shard, as in `"100M"`.
        dtype: It does not change the files, as they have no ids.
        container: `"pt"` for a list of strings that `torch.load` reads, or `"jsonl"` for lines like `{"text": "..."}`.

    Examples:
        ```python
        Job(source="data/", sink=Text(container="jsonl"), seq_len=512, output_dir="outputs/web").run()
        ```
    """

    container: str = "pt"

    format = "text"
    suffixes = (".pt", ".jsonl")
    keeps_documents_whole = True
    stores_texts = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("sink.container", self.container, ("pt", "jsonl"))

    def layout(self, request: Request) -> Layout:
        suffix = f"_seq_len_{request.seq_len}" if request.seq_len else ""
        return replace(super().layout(request), per_file_suffix=suffix)

    def write(self, shard: RawShard) -> None:
        path = shard.create(f".{self.container}")
        if self.container == "pt":
            _save_strings(_decode(shard), path)
            return
        with path.open("wb") as file:
            file.writelines(msgspec.json.encode({"text": text}) + b"\n" for text in _decode(shard))

    @classmethod
    def stored_texts(cls, path: Path) -> Iterator[str]:
        if path.suffix == ".jsonl":
            with path.open("rb") as lines:
                yield from (msgspec.json.decode(line)["text"] for line in lines)
            return
        with zipfile.ZipFile(path) as archive, archive.open("archive/data.pkl") as pickled:
            # This lists the pickle's instructions, and carries out none of them.
            for _opcode, argument, _position in pickletools.genops(pickled):
                if isinstance(argument, str):
                    yield argument

    def bytes_per_id(self, layout: Layout, vocabulary_size: int, text_bytes: float) -> float:
        return text_bytes or 4

    def recipe(self, manifest: Manifest, folder: Path) -> list[str]:
        if self.container != "pt":
            return []
        return [f"torch.load({str(folder / manifest.shards[0].file)!r})"]


def _decode(shard: RawShard) -> Iterator[str]:
    """Yield the text of each row, and count the rows that start or end in the middle of a character."""
    shard.counts["rows_that_cut_a_character"] = 0
    for texts in _decode_in_threads(shard):
        cut_rows = sum(text.startswith("\ufffd") or text.endswith("\ufffd") for text in texts)
        shard.counts["rows_that_cut_a_character"] += cut_rows
        yield from texts


def _decode_in_threads(shard: RawShard) -> Iterator[list[str]]:
    """Yield the texts of each block of rows, in order. Threads help, as decoding releases the GIL."""
    from tokprep.tokenization.decoder import Decoder  # `TokenDataset` imports the sinks, and needs no tokenizer.

    decode = Decoder(shard.encoder.resolved, shard.encoder.trust_remote_code).for_rows()
    pending: deque[Future[list[str]]] = deque()
    with ThreadPoolExecutor(shard.threads) as threads:
        for rows in shard.rows():
            pending.append(threads.submit(decode, rows.ids, rows.offsets))
            if len(pending) > shard.threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _save_strings(texts: Iterator[str], path: Path) -> None:
    """Write a list of strings for `torch.load`, one at a time. `torch.save` would need all of them in memory."""
    with zipfile.ZipFile(path, "w") as archive:
        with archive.open(zipfile.ZipInfo("archive/data.pkl"), "w", force_zip64=True) as member:
            member.write(pickle.PROTO + b"\2" + pickle.EMPTY_LIST)
            for text in texts:
                data = text.encode()
                member.write(pickle.BINUNICODE + struct.pack("<I", len(data)) + data + pickle.APPEND)
            member.write(pickle.STOP)
        archive.writestr(zipfile.ZipInfo("archive/version"), "3\n")
