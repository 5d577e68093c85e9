"""A job with everything resolved: its tokenizer, its layout and its plan. Workers inherit this."""

import posixpath
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from tokprep.building.identity import ingredients, label_of, reads_text
from tokprep.errors import TokprepError
from tokprep.ordering.units import Units
from tokprep.output.manifest import TokenizerReport
from tokprep.output.plan import Partition, Plan
from tokprep.reading.folder import Folder
from tokprep.runtime.cache import Cache
from tokprep.settings import absolute, describe
from tokprep.sinks import Layout, Request
from tokprep.sources import Ingredient, Mix, Tokens
from tokprep.sources.names import split_name
from tokprep.tokenization import Tokenizer
from tokprep.tokenization.encoder import Encoder
from tokprep.tokenization.resolved import Resolved
from tokprep.tokenization.tokenizer import DEFAULT_NAME

if TYPE_CHECKING:
    from tokprep.job import Job


@dataclass
class Setup:
    job: "Job"
    folder: Path
    encoder: Encoder
    layout: Layout
    plan: Plan

    @cached_property
    def sources(self) -> list[Ingredient]:
        return list(ingredients(self.job).values())

    @cached_property
    def cache(self) -> Cache | None:
        return Cache(Path(absolute(self.job.cache_dir))) if self.job.cache_dir else None

    @cached_property
    def subsets(self) -> list[str]:
        """For each input: its source's name in a mix, or else its top folder."""
        return [
            source.name
            if isinstance(self.job.source, Mix)
            else posixpath.dirname(file.name).partition("/")[0] or posixpath.basename(posixpath.dirname(file.path))
            for source in self.plan.sources
            for file in self.plan.inputs[source.first : source.stop]
        ]

    def is_tokenized(self, source: int) -> bool:
        return isinstance(self.sources[source].source, Tokens)

    def units(self, partition: Partition, source: int, epoch: int = 0) -> Units:
        shuffle = (self.job.seed, epoch) if self.job.shuffle == "window" else None
        return Units(self.plan.inputs, partition.shares[source], shuffle)

    def stem(self, partition: Partition, split: str, number: int) -> str:
        """A shard's name, without its extension."""
        if partition.input is not None:
            name = split_name(self.plan.inputs[partition.input].name)[0] + self.layout.per_file_suffix
            return f"{split}/{name}" if self.job.val_fraction else name
        if self.layout.stems:
            return self.layout.stems[split]
        return f"{split}_{partition.part:04d}_{number:06d}" if self.job.parts > 1 else f"{split}_{number:06d}"


def choose_tokenizer(job: "Job") -> tuple[str, Resolved]:
    """The configured tokenizer; or the one saved with the output to reproduce, or with the tokens to read."""
    sources = [item.source for item in ingredients(job).values()]
    folders = [folder for source in sources if isinstance(source, Tokens) for folder in source.folders()]
    original = Folder.open(absolute(job.reproduce)) if job.reproduce else None
    if original and _same_tokenizer(job, original):
        name, resolved = original.manifest.tokenizer.name, _saved(job.tokenizer, original)
    elif folders and job.tokenizer.name == DEFAULT_NAME and not reads_text(job):
        name, resolved = folders[0].manifest.tokenizer.name, folders[0].tokenizer()
    else:
        name, resolved = job.tokenizer.name, job.tokenizer.resolve()
    for folder in folders:
        if folder.manifest.tokenizer.vocabulary_hash != resolved.facts.vocabulary_hash:
            raise TokprepError(
                f"{folder.path} was made by another tokenizer ({folder.manifest.tokenizer.name}) than {name}, so their "
                "ids cannot go together. Set tokenizer.name to that one, or tokenize the text again."
            )
    return name, resolved


def _same_tokenizer(job: "Job", original: Folder) -> bool:
    keys = ("name", "revision", "eos_token", "extra_tokens", "special_text")
    return all(describe(getattr(job.tokenizer, key)) == original.manifest.config["tokenizer"].get(key) for key in keys)


def _saved(tokenizer: Tokenizer, original: Folder) -> Resolved:
    saved = original.tokenizer()
    if saved.is_current:
        return saved
    # Other versions of the engines are installed here, and have to be compared afresh.
    return replace(tokenizer, name=str(saved.folder), revision=None).resolve()


def make_encoder(job: "Job", resolved: Resolved) -> Encoder:
    settings = job.tokenizer
    add_bos, add_eos = _framing(job)
    return Encoder(resolved, add_bos, add_eos, settings.engine, settings.trust_remote_code)


def _framing(job: "Job") -> tuple[bool, bool]:
    """Whether documents come with a BOS and an EOS. Token folders say so themselves."""
    if isinstance(job.source, Tokens) and (folders := job.source.folders()):
        return folders[0].manifest.tokenizer.add_bos, folders[0].manifest.tokenizer.add_eos
    return job.tokenizer.add_bos, job.tokenizer.add_eos


def make_layout(job: "Job", name: str, encoder: Encoder) -> Layout:
    request = Request(
        seq_len=job.seq_len,
        vocabulary_size=encoder.resolved.facts.size,
        pads=job.packer.pads,
        add_bos=encoder.add_bos,
        add_eos=encoder.add_eos,
        per_file=job.per_file,
        label=label_of(job),
        lang=job.lang,
        model_id=str(job.model_id or name),
    )
    layout = job.sink.layout(request)
    if layout.stems and job.parts > 1:
        raise TokprepError(
            f"sink={job.sink.format} writes one file, which parts cannot share. Set parts=1, or build with sink=npy "
            f"and convert the result with source=tokens source.path=FOLDER sink={job.sink.format}."
        )
    if job.max_rows and not layout.row_tokens:
        raise TokprepError(f"sink={job.sink.format} has no rows for max_rows to count. Use max_tokens.")
    return layout


def report_tokenizer(name: str, encoder: Encoder, layout: Layout) -> TokenizerReport:
    facts = encoder.resolved.facts
    return msgspec.convert(
        {key: getattr(facts, key) for key in ("commit", "hash", "vocabulary_hash", "size", "eos_id", "bos_id")}
        | {
            "name": name,
            "pad_id": next((token for token in (facts.pad_id, facts.eos_id) if token is not None), 0),
            "add_bos": encoder.add_bos,
            "add_eos": encoder.add_eos,
            "eos_first": layout.separator_first and not encoder.add_bos,
        },
        TokenizerReport,
    )
