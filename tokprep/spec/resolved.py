"""A job with everything resolved: its tokenizer, its layout, its plan, and an object for each of its options."""

import math
import posixpath
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from tokprep.chat.rendering import Renderer
from tokprep.chat.settings import ChatSettings
from tokprep.inputs import Records, Source, Unit
from tokprep.ordering.shuffles import Shuffle
from tokprep.ordering.stream import CLEANING_WINDOW
from tokprep.output.checkpoint import Checkpoint, Extent
from tokprep.output.manifest import Rule
from tokprep.output.plan import Partition, Plan
from tokprep.output.raw import RawShards
from tokprep.packers import Packing
from tokprep.schema import HASH
from tokprep.sinks import Layout
from tokprep.sources import Files, Mix, Tokens
from tokprep.sources.text_source import TextSource
from tokprep.spec.kinds import Kinds
from tokprep.spec.partitioning import ByFile, ByPart
from tokprep.spec.seeds import seed_warnings
from tokprep.spec.spec import LIMITS, Spec, chat_sources, has_mask, ingredients, overflow_of, shuffle_of, transforms_of
from tokprep.storage import credentials
from tokprep.storage.durable import WORK
from tokprep.tokenization.encoder import Encoder
from tokprep.transforms.base import Context, IdTransform
from tokprep.transforms.builtin import HoldOut, SeparatorFirst, ShuffleKey
from tokprep.transforms.chain import Link, Transforms
from tokprep.transforms.exclusions import Exclusions
from tokprep.transforms.overflow import Overflow
from tokprep.units import Units

EARLIER_KEYS = "earlier"


@dataclass(frozen=True, kw_only=True)
class ResolvedSource:
    name: str
    stage: Source | Tokens
    read: Callable[[Unit], Iterator[Records]]
    first: int  # its inputs are those from this one ...
    stop: int  # ... up to this one
    commit: str | None
    weight: float
    fraction: float  # of all weights
    max_epochs: float

    @property
    def is_tokenized(self) -> bool:
        return isinstance(self.stage, Tokens)

    @property
    def skips_damage(self) -> bool:
        return getattr(self.stage, "on_error", "fail") == "skip"

    @property
    def replaces(self) -> bool:
        return getattr(self.stage, "on_error", "fail") == "replace"

    @property
    def damage_rules(self) -> str:
        """The settings that may change from one start to the next, and that decide what is damage."""
        return f"{getattr(self.stage, 'max_document_bytes', None)} {self.replaces}"


@dataclass(frozen=True)
class ResolvedJob:
    spec: Spec
    folder: Path
    encoder: Encoder
    layout: Layout
    plan: Plan

    @cached_property
    def sources(self) -> list[ResolvedSource]:
        entries = ingredients(self.spec).values()
        weights = self.spec.source.weights() if isinstance(self.spec.source, Mix) else [1.0]
        weights += [0.0] * (len(entries) - len(weights))
        return [
            ResolvedSource(
                name=planned.name,
                stage=entry.source,
                read=self._reader(entry.source),
                first=planned.first,
                stop=planned.stop,
                commit=planned.commit,
                weight=weight,
                fraction=weight / sum(weights),
                max_epochs=entry.max_epochs,
            )
            for entry, weight, planned in zip(entries, weights, self.plan.sources, strict=True)
        ]

    @cached_property
    def shuffle(self) -> Shuffle:
        return shuffle_of(self.spec)

    @cached_property
    def transforms(self) -> Transforms:
        spec, tokenizer = self.spec, self.plan.tokenizer
        of_ids: list[IdTransform] = [ShuffleKey(spec.seed)] if self.shuffle.uses_keys else []
        of_ids.append(HoldOut(self.rule))
        if tokenizer.eos_first and tokenizer.eos_id is not None:
            of_ids.append(SeparatorFirst(tokenizer.eos_id))
        of_ids += [self.overflow] if self.overflow else []
        chosen = []
        for number, (name, transform) in enumerate(transforms_of(spec).items(), 1):
            names = transform.sources
            sources = frozenset(place for place, one in enumerate(ingredients(spec)) if names is None or one in names)
            ready = transform.prepared(Context(name, self.encoder.resolved))
            chosen.append(Link(number, name, ready, sources))
        exclusions = Exclusions(self.rule, spec.val_per_source, self.plan.after, self.earlier_keys)
        return Transforms(
            chosen, spec.seed, of_ids, self.has_mask, exclusions if spec.val_per_source or spec.after else None
        )

    @property
    def rule(self) -> Rule:
        return Rule.of(self.plan.config, self.plan.after)

    @property
    def earlier_keys(self) -> Path:
        return self.folder / WORK / EARLIER_KEYS

    @property
    def warnings(self) -> list[str]:
        """About its settings."""
        return [*self.chat_warnings, *seed_warnings(self.spec, self.rule, self.plan.after)]

    @cached_property
    def has_mask(self) -> bool:
        return has_mask(self.spec)

    @cached_property
    def overflow(self) -> Overflow | None:
        choice, row_tokens, chats = overflow_of(self.spec), self.layout.row_tokens, chat_sources(self.spec)
        if choice == "split" or (choice == "auto" and not (row_tokens and (chats or self.has_mask))):
            return None
        return Overflow(choice, row_tokens or self.spec.seq_len or 0, chats.keys())

    @cached_property
    def chat_warnings(self) -> list[str]:
        if not (chats := chat_sources(self.spec).values()):
            return []
        warnings = self._renderer.check(needs_mask=any(source.train_on != "all" for source in chats))
        if self.has_mask and self.layout.row_tokens and not self.packing.pads:
            warnings.append(
                "This packer cuts conversations at the edges of rows. To keep them whole, set packer=best_fit."
            )
        return warnings

    @cached_property
    def _renderer(self) -> Renderer:
        return Renderer(ChatSettings.of(self.encoder.resolved), self.plan.tokenizer.chat_date or None)

    @cached_property
    def packing(self) -> Packing:
        return Packing(self.spec.packer, self.layout.row_tokens, self.spec.shuffle_window, self.plan.tokenizer.pad_id)

    @cached_property
    def partitioning(self) -> ByPart | ByFile:
        spec = self.spec
        limits = {key: getattr(spec, key) for key in LIMITS}
        if spec.per_file:
            return ByFile(spec.parts, limits, self.layout, bool(spec.val_fraction))
        by_key, is_mix = self.shuffle.reads_everything, isinstance(spec.source, Mix)
        trained = sum(source.weight > 0 for source in self.sources)
        return ByPart(spec.parts, limits, self.layout, by_key, is_mix, trained, spec.val_per_source)

    def sources_of(self, partition: Partition) -> dict[int, ResolvedSource]:
        """Those that it reads, by their numbers. A source's own validation set takes one pass over it."""
        if (number := partition.validates) is not None:
            return {number: replace(self.sources[number], weight=1, fraction=1, max_epochs=1)}
        return {number: source for number, source in enumerate(self.sources) if source.weight}

    def shuffle_of(self, partition: Partition) -> Shuffle:
        return self.shuffle if partition.validates is None else Shuffle(0, 0)

    def first_checkpoint(self, partition: Partition) -> Checkpoint:
        splits = ["train"] if partition.validates is None else ["val"]
        splits += ["val"] if self.spec.val_fraction and not self.spec.val_per_source else []
        checkpoint, read = Checkpoint.first(len(self.sources), splits), self.sources_of(partition)
        for number, state in enumerate(checkpoint.sources):
            state.ran_out = number not in read
        return checkpoint

    @property
    def keeps_fields(self) -> bool:
        return any(isinstance(one.stage, TextSource | Tokens) and one.stage.keep for one in self.sources)

    @property
    def stops_early(self) -> bool:
        """Whether it may end before it has read all of its inputs."""
        spec = self.spec
        return len(self.sources) > 1 or bool(spec.max_tokens or spec.max_rows or spec.max_docs or spec.val_per_source)

    def units(self, partition: Partition, source: int, epoch: int = 0) -> Units:
        return Units(self.plan.inputs, partition.shares[source], self.shuffle_of(partition).unit_order(epoch))

    def tokens_wanted(self, partition: Partition, source: int) -> float:
        """About the most that a partition's limits will take from a source, in all of its epochs."""
        if partition.validates is not None:
            return math.inf if partition.val_tokens is None else partition.val_tokens
        in_rows = None if partition.max_rows is None else partition.max_rows * (self.layout.row_tokens or 1)
        training = min((limit for limit in (partition.max_tokens, in_rows) if limit is not None), default=math.inf)
        held_out = self.spec.val_fraction
        total = max(training / (1 - held_out), (partition.val_tokens or 0) / (held_out or 1))
        return total * self.sources[source].fraction

    def extra_documents(self, partition: Partition, source: int) -> int:
        """How far a source may be read beyond what is asked of it."""
        return self.shuffle_of(partition).extra_documents + CLEANING_WINDOW[0] * bool(self.transforms.of_source(source))

    def raw_shards(self, work_folder: Path) -> RawShards:
        columns = [column for column in self.transforms.schema(self.layout.dtype).columns if column.for_sink]
        columns += [HASH] if self.plan.format_version > 1 else []
        return RawShards(work_folder, self.layout.dtype, self.layout.header_bytes, columns, self.keeps_fields)

    def stem(self, partition: Partition, shard: Extent) -> str:
        return self.partitioning.stem(self.plan, partition, shard)

    def subsets(self) -> list[str]:
        """For each input: its source's name in a mix, or else its top folder."""
        return [
            source.name
            if isinstance(self.spec.source, Mix)
            else posixpath.dirname(file.name).partition("/")[0] or posixpath.basename(posixpath.dirname(file.path))
            for source in self.sources
            for file in self.plan.inputs[source.first : source.stop]
        ]

    @cached_property
    def kinds(self) -> Kinds:
        return Kinds(self.plan.inputs)

    def _reader(self, stage: Source | Tokens) -> Callable[[Unit], Iterator[Records]]:
        if isinstance(stage, Files):  # a part that lists nothing needs this job's secrets too, and not another's
            credentials.use(stage.path)  # type: ignore[arg-type]
        if isinstance(stage, Tokens):
            facts = self.encoder.resolved.facts
            return partial(stage.read_ids, tokenizer=facts, file_by_file=self.spec.per_file)
        if isinstance(stage, TextSource) and stage.chat:
            render, read = partial(self._renderer.render_all, trains_all=stage.train_on == "all"), stage.read
            return lambda unit: render(read(unit))
        return stage.read
