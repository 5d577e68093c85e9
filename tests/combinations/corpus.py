"""Make random input files and random settings for them, and remember which document is where."""

import csv
import gzip
import json
import random
import zipfile
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tokprep import sinks, transforms
from tokprep.packers import BestFit, Concat, Pad
from tokprep.sources import Files, Ingredient, Mix, Tokens
from tokprep.tokenization import Tokenizer

EOS = 256
MIN_CHARS = 40  # For the transform `length`.
REPEATED = "ab" * 40  # The transform `repeats` removes a document that has this.
CHAT_TEMPLATE = (
    "{% for m in messages %}<{{m.role}}>{{m.content}}</s>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)

_fixed = random.Random(0)
WORDS = ["".join(_fixed.choices("abcdefghijklmnopqrstuvwxyzé", k=_fixed.randint(2, 8))) for _ in range(3000)]
BENCHMARK = [" ".join(_fixed.choices(WORDS, k=15)) for _ in range(3)]

_RECORD_FORMATS = [["jsonl"], ["jsonl", "jsonl.gz", "jsonl.zst", "parquet"]]
_FORMATS = {
    "text": [*_RECORD_FORMATS, ["jsonl", "csv", "json", "parquet"], ["txt"], ["zip"]],
    "chat": _RECORD_FORMATS,
    "tokens": [["npy"]],
}
"""For each kind of source, the sets of file formats that one source may have."""


@dataclass(eq=False)
class Source:
    """What the oracle has to know of a source."""

    name: str
    kind: str  # A key of `_FORMATS`.
    formats: list[str]
    keeps_id: bool
    max_epochs: float = 1


@dataclass(eq=False)
class Document:
    """A text or a conversation. Two with the same text are still two documents."""

    id: int  # These count up in the order of the files and their records.
    source: Source
    text: str  # For a conversation, the text that transforms see.
    turns: list[tuple[str, str]] | None = None  # The role and the content of each.


@dataclass
class InputFile:
    """The documents of one file."""

    records: list[Document | None]  # None stands for a header, or a record that is empty or damaged.
    starts: np.ndarray  # The byte at which each line starts, or in a token file each document's first token.


class Combination:
    """Writes the inputs for a seed into the current folder. `settings` are the arguments of its `Job`."""

    def __init__(self, seed):
        self._random = random.Random(seed)
        self._ids = count()
        self._texts = []
        self._conversations = []
        self._long_fraction = self._random.choice([0, 0.01, 0.1])
        self._has_damage = self._chance(0.25)
        self._keeps_ids = self._chance(0.5)
        self._size = self._random.choice([40, 150, 150, 400, 400, 1500])  # In documents.
        self.train_on = self._random.choice(["assistant", "assistant", "last", "all"])
        self.sources: list[Source] = []
        self.files: dict[str, InputFile] = {}
        self.settings = {"source": self._choose_source()}
        self._characters = sum(len(document.text) for document in self.documents(self.files))
        self._choose_tokenizer()
        self._choose_transforms()
        self._choose_order()
        self._choose_shape()
        self._choose_limits()
        self._choose_partitions()
        self.first_paths = list(self.files)
        self.later_path = self._write_file(self.sources[0], "data/later/0", self._random.choice([5, 200]))

    @property
    def is_mix(self):
        return len(self.sources) > 1

    @property
    def has_chat(self):
        return any(source.kind == "chat" for source in self.sources)

    @property
    def has_mask(self):
        return self.has_chat and self.train_on != "all"

    def documents(self, paths):
        """List the documents of some files, in order."""
        return [document for path in paths for document in self.files[path].records if document]

    def applies(self, transform_name, source):
        """Return whether the job has this transform, and applies it to this source."""
        transform = self.settings["transform"].get(transform_name)
        return transform is not None and source.name in (transform.sources or [source.name])

    def _chance(self, probability):
        return self._random.random() < probability

    def _part_of_corpus(self, *fractions):
        """Return a number of tokens that is one of these fractions of the corpus."""
        return max(20, int(self._characters * self._random.choice(fractions)))

    def _choose_source(self):
        if not self._chance(0.35):
            return self._add_source(
                "source", self._random.choice(["text"] * 4 + ["chat", "chat", "tokens"]), self._size
            )
        ingredients = {}
        for name in "abc"[: self._random.randint(2, 3)]:
            stage = self._add_source(name, self._random.choice(["text"] * 5 + ["chat", "tokens"]), self._size // 2)
            self.sources[-1].max_epochs = self._random.choice([1, 1, 1.5, 3])
            weight = self._random.choice([1, 2, 0.3, 0] if name == "c" else [1, 1, 2, 0.3])
            ingredients[name] = Ingredient(source=stage, weight=weight, max_epochs=self.sources[-1].max_epochs)
        return Mix(sources=ingredients)

    def _add_source(self, name, kind, size):
        """Write a source's files, and return its stage."""
        formats = self._random.choice(_FORMATS[kind])
        source = Source(name, kind, formats, keeps_id=self._keeps_ids and formats not in (["txt"], ["npy"]))
        self.sources.append(source)
        file_count = self._random.choice([1, 2, 3, 6])
        for number in range(file_count):
            documents = max(1, int(size / file_count * self._random.uniform(0.2, 1.8)))
            self._write_file(source, f"data/{name}/{number}", documents)
        folder = str(Path("data", name).absolute())
        if kind == "tokens":
            return Tokens(path=[folder])
        keys = {"on_error": "skip" if self._has_damage else "fail", "keep": ["id"] if source.keeps_id else []}
        if formats == ["txt"]:
            keys["document_per"] = "line"
        if kind == "chat":
            keys.update(chat=True, train_on=self.train_on)
        return Files(path=[folder], **keys)

    def _new_text(self):
        """Make a text that is unlike any other. Some are short, and some are for a transform to remove."""
        is_long = self._chance(self._long_fraction)
        length = self._random.randint(100, 500) if is_long else self._random.choice([1, 6, 12, 20, 30])
        words = [f"u{self._random.getrandbits(40):x}", *self._random.choices(WORDS, k=length)]
        if self._chance(0.06):
            words.append(self._random.choice([self._random.choice(BENCHMARK), REPEATED]))
        return " ".join(words)

    def _new_document(self, source):
        """Make a document, which may be an exact or a near copy of an earlier one."""
        if source.kind == "chat":
            if self._conversations and self._chance(0.1):
                turns = self._random.choice(self._conversations)
            else:
                turns = [(role, self._new_text()) for role in ["user", "assistant"] * self._random.randint(1, 2)]
                self._conversations.append(turns)
            return Document(next(self._ids), source, "\n\n".join(content for _, content in turns), turns)
        if self._texts and self._chance(0.16):
            text = self._random.choice(self._texts) + self._random.choice(["", "", "", "!", " ?"])
        else:
            text = self._new_text()
            self._texts.append(text)
        return Document(next(self._ids), source, text)

    def _write_file(self, source, stem, size):
        """Write a file of new documents in one of the source's formats, and return its path."""
        file_format = self._random.choice(source.formats)
        path = Path(f"{stem}.{file_format}").absolute()
        path.parent.mkdir(parents=True, exist_ok=True)
        documents = [self._new_document(source) for _ in range(size)]
        if file_format == "npy":
            ids = [[*document.text.encode(), EOS] for document in documents]
            np.save(path, np.concatenate(ids).astype("u2"))
            file = InputFile(documents, _starts(ids))
        elif file_format == "txt":
            lines = [f"{document.text}\n".encode() for document in documents]
            path.write_bytes(b"".join(lines))
            file = InputFile(documents, _starts(lines))
        else:
            file = self._write_records(path, file_format, documents)
        self.files[str(path)] = file
        return str(path)

    def _write_records(self, path, file_format, documents):
        """Write documents as records with fields, with a few empty or damaged records between them."""
        records, rows = [], []
        for document in documents:
            if not document.turns and file_format != "csv" and self._chance(0.02):
                records.append(None)
                rows.append({"id": "none", "text": self._random.choice([None, ""])})
            if rows and self._has_damage and file_format.startswith("jsonl") and self._chance(0.01):
                records.append(None)
                rows.append(None)
            records.append(document)
            rows.append(_row(document))
        lines = [json.dumps(row).encode() + b"\n" if row else b'{"text": "broken\n' for row in rows]
        content = b"".join(lines)
        if file_format == "parquet":
            pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=self._random.choice([7, 100, 5000]))
        elif file_format == "csv":
            with path.open("w", newline="", encoding="utf-8") as file:
                writer = csv.DictWriter(file, ["id", "text"])
                writer.writeheader()
                writer.writerows(rows)
            records.insert(0, None)
        elif file_format == "zip":
            with zipfile.ZipFile(path, "w") as archive:
                archive.writestr(zipfile.ZipInfo("member.jsonl"), content)
        elif file_format == "json":
            path.write_text(json.dumps(rows))
        elif file_format == "jsonl.gz":
            path.write_bytes(gzip.compress(content, 1, mtime=0))
        elif file_format == "jsonl.zst":
            path.write_bytes(pa.compress(content, "zstd", asbytes=True))
        else:
            path.write_bytes(content)
        return InputFile(records, _starts(lines))

    def _choose_tokenizer(self):
        template = Path("chat.jinja").absolute()
        template.write_text(CHAT_TEMPLATE)
        self.settings["tokenizer"] = Tokenizer(
            name="bytes",
            extra_tokens=["<fim_prefix>", "<fim_suffix>", "<fim_middle>"],
            chat_template=str(template) if self.has_chat else None,
            add_bos=self._chance(0.1),
        )

    def _choose_transforms(self):
        benchmark = Path("benchmark.jsonl").absolute()
        benchmark.write_text("".join(json.dumps({"text": text}) + "\n" for text in BENCHMARK))
        options = {
            "length": (transforms.Length, {"min_chars": MIN_CHARS}),
            "repeats": (transforms.Repeats, {}),
            "dedup": (transforms.Dedup, {}),
            "near_dedup": (transforms.NearDedup, {}),
            "decontaminate": (transforms.Decontaminate, {"path": str(benchmark)}),
        }
        chosen = self._random.sample(list(options.items()), self._random.choice([0, 0, 1, 1, 2, 3, 5]))
        if self._chance(0.2) and not self.has_chat:
            chosen.append(("fim", (transforms.Fim, {})))
        self.settings["transform"] = {}
        for name, (make, keys) in chosen:
            if self.is_mix and self._chance(0.25):
                keys["sources"] = [
                    source.name for source in self._random.sample(self.sources, self._random.randint(1, 2))
                ]
            self.settings["transform"][name] = make(**keys)

    def _choose_order(self):
        self.settings["shuffle"] = self._random.choice(["none", "window", "global"])
        self.settings["shuffle_window"] = self._random.choice([10_000, self._size // 7, 50])
        self.settings["seed"] = self._random.randint(0, 99)
        if self._chance(0.55):
            self.settings["val_fraction"] = self._random.choice([0.02, 0.1, 0.3])
            if self._chance(0.5):
                self.settings["val_tokens"] = self._part_of_corpus(0.003, 0.02, 0.3)
            self.settings["val_per_source"] = self._chance(0.4)

    def _choose_shape(self):
        packer = self._random.choice([Concat, Concat, BestFit, Pad])
        choices = [sinks.Npy, sinks.Npy, sinks.Npy, sinks.Parquet, sinks.Jsonl, sinks.Olmo, sinks.Mds]
        if not self.has_mask:
            choices += [sinks.Datatrove, sinks.Llmc, sinks.Litdata, sinks.Text]
            if packer is Concat:
                choices += [sinks.Megatron, sinks.NanoGpt]
        sink = self._random.choice(choices)
        seq_len, overflow = 0, "auto"
        if packer is not Concat or sink is sinks.Mds or (sink is not sinks.Megatron and self._chance(0.5)):
            # By default, a conversation that is longer than a row is dropped.
            seq_len = self._random.choice([256, 1024] if self.has_chat else [17, 64, 256, 1024])
            self.settings["seq_len"] = seq_len
            if self._chance(0.4):
                overflow = self._random.choice(["split", "truncate", "drop"])
        keys = {"container": "jsonl"} if sink is sinks.Text else {}
        if self._chance(0.9):
            padding_factor = 3 if packer is Pad and seq_len > 200 else 1
            keys["shard_tokens"] = max(seq_len + 1, padding_factor * self._part_of_corpus(1 / 2, 1 / 4, 1 / 7))
        self.settings.update(packer=packer(overflow=overflow), sink=sink(**keys))

    def _choose_limits(self):
        if "seq_len" in self.settings and self._chance(0.25):
            self.settings["max_rows"] = max(3, self._part_of_corpus(0.05, 0.2, 0.5) // self.settings["seq_len"])
        if self._chance(0.4):
            # A mix is refused if one of its sources runs out before `max_tokens`.
            fractions = (0.05, 0.15) if self.is_mix else (0.05, 0.15, 0.4, 2)
            self.settings["max_tokens"] = self._part_of_corpus(*fractions) + self.settings.get("seq_len", 0)
        if self._chance(0.2):
            self.settings["max_docs"] = int(self._size * self._random.choice([0.1, 0.3, 0.6]))

    def _choose_partitions(self):
        is_global = self.settings["shuffle"] == "global"
        compares_documents = bool({"dedup", "near_dedup"} & self.settings["transform"].keys())
        reads_only_tokens = all(source.kind == "tokens" for source in self.sources)
        has_small_shards = isinstance(self.settings["sink"], sinks.Litdata | sinks.Mds)
        allows_per_file = not (self.is_mix or is_global or has_small_shards or self.settings.get("val_per_source"))
        allows_parts = not compares_documents and (reads_only_tokens or not is_global)
        if allows_per_file and self._chance(0.3):
            self.settings["per_file"] = True
        elif allows_parts and self._chance(0.25):
            self.settings["parts"] = self._random.choice([2, 3])


def _row(document):
    """Return the record of a document."""
    if document.turns:
        return {"id": f"d{document.id}", "messages": [{"role": role, "content": text} for role, text in document.turns]}
    return {"id": f"d{document.id}", "text": document.text}


def _starts(items):
    """Return where each item starts when they are joined, and where the last one ends."""
    return np.cumsum([0, *map(len, items)])
