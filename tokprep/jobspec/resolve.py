"""`ResolvedJob` joins a job's settings with its tokenizer, its plan and its store, and has an object for each option.

`building` works on it. Of `pipeline`, only the set-up in `setup.py` sees it.
"""

import posixpath
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from tokprep.chat.rendering import Renderer
from tokprep.chat.template import ChatSettings
from tokprep.inputs import Records, Source, Unit
from tokprep.jobspec.partitions import Partitioning, PartitionPlan
from tokprep.jobspec.settings import (
    Spec,
    chat_sources,
    has_mask,
    ingredients,
    overflow_of,
    seed_warnings,
    shuffle_of,
    transforms_of,
)
from tokprep.jobspec.sources import Kinds, ResolvedSource
from tokprep.ordering.shuffles import Shuffle
from tokprep.output import sidecars
from tokprep.output.manifest import Rule
from tokprep.output.plan import Plan
from tokprep.output.raw import RawShards
from tokprep.packers import Packing
from tokprep.sinks import Layout
from tokprep.sources import Files, Mix, Tokens
from tokprep.sources.options import TextSource
from tokprep.storage import credentials
from tokprep.storage.store import WORK, OutputStore
from tokprep.tokenization.encoder import Encoder
from tokprep.transforms.base import Context, IdTransform
from tokprep.transforms.chain import NamedTransform, Transforms, languages_of
from tokprep.transforms.exclusions import Exclusions
from tokprep.transforms.id_transforms import HoldOut, Overflow, SeparatorFirst, ShuffleKey

EARLIER_KEYS = f"{WORK}/earlier"
"""The folder with the keys of the documents that `after` leaves out."""


@dataclass(frozen=True)
class ResolvedJob:
    """A job that is ready to run."""

    spec: Spec
    store: OutputStore
    encoder: Encoder
    layout: Layout
    plan: Plan

    @property
    def folder(self) -> Path:
        """The local folder in which it works."""
        return self.store.folder

    @cached_property
    def sources(self) -> list[ResolvedSource]:
        entries = ingredients(self.spec).values()
        mix = self.spec.source if isinstance(self.spec.source, Mix) else None
        weights = mix.weights() if mix else [1.0]
        weights += [0.0] * (len(entries) - len(weights))  # For the sources that only give a validation set.
        total_weight = sum(weights)
        return [
            ResolvedSource(
                name=planned.name,
                title=f"source.sources.{planned.name}" if mix else "The source",
                stage=entry.source,
                read_unit=self._reader_for(entry.source),
                render=self._renderer_for(entry.source),
                first=planned.first,
                stop=planned.stop,
                commit=planned.commit,
                weight=weight,
                fraction=weight / total_weight,
                max_epochs=entry.max_epochs,
            )
            for entry, weight, planned in zip(entries, weights, self.plan.sources, strict=True)
        ]

    @cached_property
    def partitioning(self) -> Partitioning:
        names = list(ingredients(self.spec))
        transformed = {
            number
            for transform in transforms_of(self.spec).values()
            for number in _source_numbers(transform.sources, names)
        }
        return Partitioning(self.spec, self.layout, self.sources, transformed)

    @cached_property
    def partitions(self) -> list[PartitionPlan]:
        return [self.partitioning.resolve(self.plan, partition) for partition in self.plan.partitions]

    def partitions_in(self, part: int | None) -> list[PartitionPlan]:
        """Return the partitions of one part, or for None all of them."""
        return [partition for partition in self.partitions if part in (None, partition.part)]

    @property
    def may_stop_early(self) -> bool:
        """Whether the job may end before it has read all of its inputs, or has to read some of them twice."""
        spec = self.spec
        return len(self.sources) > 1 or bool(spec.max_tokens or spec.max_rows or spec.max_docs or spec.val_per_source)

    @cached_property
    def shuffle(self) -> Shuffle:
        return shuffle_of(self.spec)

    @cached_property
    def packing(self) -> Packing:
        return Packing(self.spec.packer, self.layout.row_tokens, self.spec.shuffle_window, self.plan.tokenizer.pad_id)

    @cached_property
    def transforms(self) -> Transforms:
        """The user's transforms, prepared, and those that other settings ask for."""
        spec = self.spec
        names = list(ingredients(spec))
        links = []
        chain = transforms_of(spec)
        for number, (name, transform) in enumerate(chain.items(), 1):
            languages = languages_of(transform.sources or names, chain.values(), spec.lang)
            context = Context(name, self.encoder.resolved, self.plan.config["transform"][name], spec.lang, languages)
            links.append(
                NamedTransform(number, name, transform.prepared(context), _source_numbers(transform.sources, names))
            )
        exclusions = None
        if spec.val_per_source or spec.after:
            exclusions = Exclusions(self.rule, spec.val_per_source, self.plan.after, self.folder / EARLIER_KEYS)
        return Transforms(
            links, spec.seed, self._id_transforms(), self.has_mask, exclusions, self.plan.compat.counts_rules
        )

    @property
    def rule(self) -> Rule:
        """Which documents are held out for validation."""
        return Rule.of(self.plan.config, self.plan.after)

    @cached_property
    def has_mask(self) -> bool:
        return has_mask(self.spec) or self.plan.tables_have_mask

    @property
    def has_older_conversations(self) -> bool:
        """Whether the output may hold conversations that an earlier release has read or masked differently."""
        return bool(chat_sources(self.spec)) and not self.plan.compat.has_checked_conversations

    @cached_property
    def overflow(self) -> Overflow | None:
        """The transform for documents that are longer than a row, or None if those are just split."""
        choice = overflow_of(self.spec)
        chats = chat_sources(self.spec)
        has_rows_of_conversations = self.layout.row_tokens and (chats or self.has_mask)
        if choice == "split" or (choice == "auto" and not has_rows_of_conversations):
            return None
        return Overflow(choice, self.layout.row_tokens or self.spec.seq_len or 0, chats.keys())

    @cached_property
    def warnings(self) -> list[str]:
        """The warnings about the job's settings. Asking for them also refuses a chat template that cannot work."""
        return [*self._chat_warnings(), *seed_warnings(self.spec, self.rule, self.plan.after)]

    @property
    def kept_names(self) -> list[str]:
        """The fields that any source keeps."""
        stages = [source.stage for source in self.sources if isinstance(source.stage, TextSource | Tokens)]
        return list(dict.fromkeys(name for stage in stages for name in stage.keep))

    @property
    def keeps_fields(self) -> bool:
        return bool(self.kept_names)

    @cached_property
    def sidecars(self) -> list[sidecars.Sidecar]:
        """The sidecars that its shards get."""
        filled = {sidecars.SEGMENTS.name}
        filled.update(column.name for column in self.transforms.schema(self.layout.dtype).columns)
        if self.plan.compat.has_hashes:
            filled.add(sidecars.HASHES.name)
        if self.keeps_fields:
            filled.update([sidecars.KEPT_LINES.name, sidecars.KEPT_ENDS.name])
        return [sidecar for sidecar in sidecars.SIDECARS if sidecar.name in filled]

    def raw_shards(self, work_folder: Path) -> RawShards:
        return RawShards(work_folder, self.layout.dtype, self.layout.header_bytes, self.sidecars)

    @cached_property
    def kinds(self) -> Kinds:
        return Kinds(self.plan.inputs)

    def subsets(self) -> list[str]:
        """Return a name for each input's subset of the corpus: its source in a mix, or else its top folder."""
        if isinstance(self.spec.source, Mix):
            return [source.name for source in self.sources for _ in range(source.first, source.stop)]
        return [
            posixpath.dirname(file.name).partition("/")[0] or posixpath.basename(posixpath.dirname(file.path))
            for file in self.plan.inputs
        ]

    def _id_transforms(self) -> list[IdTransform]:
        """Return the built-in transforms that run on each chunk's ids, in their order."""
        tokenizer = self.plan.tokenizer
        transforms: list[IdTransform] = []
        if self.shuffle.uses_keys:
            transforms.append(ShuffleKey(self.spec.seed))
        transforms.append(HoldOut(self.rule))
        if tokenizer.eos_first and tokenizer.eos_id is not None:
            transforms.append(SeparatorFirst(tokenizer.eos_id))
        if self.overflow:
            transforms.append(self.overflow)
        return transforms

    def _chat_warnings(self) -> list[str]:
        if not (chats := chat_sources(self.spec).values()):
            return []
        warnings = self._renderer.check(
            needs_mask=any(source.train_on != "all" for source in chats),
            closes_last_reply=all(source.close_last_reply for source in chats),
        )
        if self.has_mask and self.layout.row_tokens and not self.packing.pads:
            warnings.append(
                "This packer cuts conversations at the edges of rows. To keep them whole, set packer=best_fit."
            )
        return warnings

    @cached_property
    def _renderer(self) -> Renderer:
        return Renderer(ChatSettings.of(self.encoder.resolved), self.plan.tokenizer.chat_date or None)

    def _renderer_for(self, stage: Source | Tokens) -> Callable[[Records], None] | None:
        if isinstance(stage, TextSource) and stage.chat:
            return partial(self._renderer.render_batch, trains_all=stage.train_on == "all")
        return None

    def _reader_for(self, stage: Source | Tokens) -> Callable[[Unit], Iterator[Records]]:
        """Return the function that yields the batches of one unit of a source."""
        if isinstance(stage, Files):
            # Listing a source registers the secrets in its URLs. A part may list nothing, so that is done here too.
            credentials.use(stage.path)  # type: ignore[arg-type]
        if isinstance(stage, Tokens):
            facts = self.encoder.resolved.facts
            return partial(stage.read_ids, tokenizer=facts, file_by_file=self.spec.per_file, has_mask=self.has_mask)
        return stage.read


def _source_numbers(chosen: Sequence[str] | None, names: Sequence[str]) -> frozenset[int]:
    """Return the numbers of the sources that a transform's `sources` names. None stands for all."""
    return frozenset(number for number, name in enumerate(names) if chosen is None or name in chosen)
