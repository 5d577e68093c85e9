"""Measures a source by running the job's real reader, transforms and encoder on a few megabytes of it.

A *sample* is the records that start at one unit. The units lie at even steps through the source's bytes.
"""

import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import NamedTuple, Self

import numpy as np

from tokprep.batch import MASK, Batch
from tokprep.building.forecast import GUESSED_RATES, Rates
from tokprep.building.tuning import Effect, Observation, WatchedDocuments, summarize
from tokprep.chat.showing import Stretch, stretches
from tokprep.inputs import NOT_TRAINED, Note, Records, Share, Unit, Units, share_of_inputs
from tokprep.jobspec.resolve import ResolvedJob
from tokprep.jobspec.settings import chat_sources
from tokprep.jobspec.sources import ResolvedSource, grouped
from tokprep.output.index import exact_origin
from tokprep.output.sidecars import KEPT_ENDS
from tokprep.packers import Packing
from tokprep.pipeline.counts import REMOVED
from tokprep.pipeline.reads import BEGINNING, Read
from tokprep.pipeline.workers.read import read_texts
from tokprep.runtime.pool import Call, Pool
from tokprep.tables import ENTRY, Array, Status
from tokprep.transforms.base import ChunkOrigin
from tokprep.transforms.documents import Codec, Documents, RecordFields, trained_tokens

_SAMPLES_OF_LOCAL = 16
_SAMPLES_OF_REMOTE = 4
_MOST_SEARCHED_BYTES = 128 << 20  # For the start of a record, in the middle of a file.
_EXAMPLE_TOKENS = 48
_BYTES_FOR_SLOW_TRANSFORMS = 4 << 20  # Of all samples of a source together.

# A slow engine gets only excerpts of a sample, or a few whole documents if the transforms need those.
_EXCERPTS = 24
_EXCERPT_BYTES = 2048
_WHOLE_DOCUMENT_BYTES = 256 << 10

# Earlier outputs have often taken just the start of a file. So the search for their documents reads far more.
_EARLIER_UNITS_OF_LOCAL = 64
_EARLIER_UNITS_OF_REMOTE = 8
_EARLIER_BYTES_PER_UNIT = 8 << 20

Totals = dict[str, float]
"""Amounts in a sample or a source. `tokens`, `trained`, `ids` (with padding), `documents` and `text_bytes` are of what
the transforms keep. There are also `records`, the documents `read`, `too_long` and `removed by NAME`, the `kept_bytes`
of kept fields, and CPU `seconds`."""


class ExampleConversation(NamedTuple):
    """A conversation that the plan can show. One with several trained replies shows more of the mask."""

    stretches: list[Stretch]
    has_several_replies: bool


@dataclass
class Measurement:
    """What one sample, or all samples of a source together, have shown."""

    per_byte: Totals | None  # For each byte of input. None if the source does not tell its position.
    notes: dict[Note, str]  # The readers' notes, each with the file in which it was first met.
    example: str | None  # The start of a kept document. It is "" if none is kept, and None if none was read.
    damage: str | None  # The first damaged record.
    is_blocked: bool = False  # Whether the reading had to stop at that.
    conversation: ExampleConversation | None = None  # The example, if it is a conversation.
    documents_per_byte: dict[str, float] = field(default_factory=dict)  # By kind of file.
    fraction_left: float = 1  # Of its text, which no output in `after` holds.
    effects: list[Effect] = field(default_factory=list)  # Of each transform. Only a whole source has them.
    observations: list[Observation] = field(default_factory=list)  # Of each transform. Only one sample has them.
    documents_per_observed: float = 0  # The documents in a byte of input that each observed one stands for.

    def rates(self, val_fraction: float) -> Rates:
        if not self.per_byte:
            return GUESSED_RATES
        tokens = self.per_byte["tokens"]
        return Rates(tokens * self.fraction_left, self.per_byte["records"], tokens * val_fraction)


class _Sample(NamedTuple):
    batches: list[Records]
    measured: list[Records]  # Those of the batches whose size in the input is known.
    input_bytes: int  # That size.


class _Document(NamedTuple):
    text: bytes
    kept_line: bytes
    path: str  # If it is a whole file.


class Sampler:
    """Measures a job's sources in workers. Use it in a `with` block. The keys of `after` have to be written first."""

    def __init__(self, job: ResolvedJob) -> None:
        self._job = job
        self._transforms = job.transforms  # They are prepared before the workers are forked.
        self._codec = Codec(job.encoder, str)
        self._pool = Pool(job.spec.resources.worker_count, self._measure_sample, self._count_new_text)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.__exit__()

    def measure(self, number: int) -> Measurement:
        """Measure the source with this number."""
        source = self._job.sources[number]
        inputs = self._job.plan.inputs
        share = share_of_inputs(inputs, source.first, source.stop, self._job.store.sizes)
        units = Units(inputs, share)
        most_samples = _SAMPLES_OF_REMOTE if inputs[source.first].is_remote else _SAMPLES_OF_LOCAL
        weights = _choose_units(units, most_samples)

        # Each kind of file is looked at, however few its bytes are. Such a sample has no weight in the totals.
        files_by_kind = grouped(inputs[source.first : source.stop])
        is_of_kind = {kind: np.isin(units.inputs - source.first, files) for kind, files in files_by_kind.items()}
        for matches in islice(is_of_kind.values(), most_samples):
            if not matches[list(weights)].any():
                weights[int(matches.argmax())] = 0

        chosen = (share.unit(inputs, *units.ids(index, index + 1)) for index in weights)
        calls = [self._pool.call(self._measure_sample, number, unit, len(weights)) for unit in chosen]
        samples = self._collect(calls)
        known = {index: sample.per_byte for index, sample in zip(weights, samples, strict=False) if sample.per_byte}

        def mean(key: str, indexes: Iterable[int]) -> float:
            return _weighted_mean([(known[index][key], weights[index]) for index in indexes])

        per_byte = {key: mean(key, known) for key in next(iter(known.values()))} if known else None
        documents_per_byte = {}
        for kind, matches in is_of_kind.items():
            sampled = [index for index in known if matches[index]]
            documents_per_byte[kind] = mean("read", sampled)
            documents_in_files = [known[index]["read"] * inputs[units.inputs[index]].size for index in sampled]
            if sampled and np.allclose(documents_in_files, 1):
                # Each file is one document. Counting the files is exact, whereas their sizes may vary widely.
                sizes = units.sizes[matches]
                documents_per_byte[kind] = float(np.count_nonzero(sizes) / sizes.sum())
                if per_byte and len(is_of_kind) == 1:
                    per_byte = _with_document_count(per_byte, documents_per_byte[kind])

        examples = [sample.example for sample in samples if sample.example is not None]
        conversations = [sample.conversation for sample in samples if sample.conversation]
        return Measurement(
            per_byte=per_byte,
            notes={note: path for sample in reversed(samples) for note, path in sample.notes.items()},
            example=max(examples, key=bool, default=None),
            damage=next((sample.damage for sample in samples if sample.damage), None),
            conversation=max(conversations, key=lambda conversation: conversation.has_several_replies, default=None),
            documents_per_byte=documents_per_byte,
            fraction_left=self._fraction_left(number, share, units),
            effects=self._effects(number, samples, weights.values()),
        )

    def _effects(self, number: int, samples: Sequence[Measurement], weights: Iterable[int]) -> list[Effect]:
        """Join what the transforms have done to each sample."""
        observed = [(sample, weight) for sample, weight in zip(samples, weights, strict=False) if sample.observations]
        if not observed:
            return []
        all_observations = [sample.observations for sample, _ in observed]
        document_weights = [sample.documents_per_observed * (weight + 1e-9) for sample, weight in observed]
        documents = float(np.dot(document_weights, [observations[0].reached for observations in all_observations]))
        by_link = zip(self._transforms.of_source(number), zip(*all_observations, strict=True), strict=True)
        return [summarize(link, observations, document_weights, documents) for link, observations in by_link]

    def _collect(self, calls: list[Call]) -> list[Measurement]:
        """Return the samples up to one that is blocked by damage. The later ones may lie within the same huge line."""
        samples: list[Measurement] = []
        for call in calls:
            if samples and samples[-1].is_blocked:
                self._pool.cancel(call)
            else:
                samples.append(self._pool.next(call))
        return samples

    def _fraction_left(self, number: int, share: Share, units: Units) -> float:
        """Estimate the fraction of a source's text that no earlier output holds."""
        job = self._job
        if not job.plan.after:
            return 1
        source = job.sources[number]
        most_units = _EARLIER_UNITS_OF_REMOTE if job.plan.inputs[source.first].is_remote else _EARLIER_UNITS_OF_LOCAL
        weights = _choose_units(units, most_units)
        most_bytes = _EARLIER_BYTES_PER_UNIT * most_units // len(weights)
        if any(earlier.by_ids for earlier in job.plan.after) and not source.is_tokenized:
            most_bytes //= 100 if job.encoder.relies_on_reference else 4  # All of that text has to be encoded.
        reads = (Read(number, 0, share, units.ids(index, index + 1)) for index in weights)
        calls = [self._pool.call(self._count_new_text, read, most_bytes) for read in reads]
        counted = zip(map(self._pool.next, calls), weights.values(), strict=True)
        return _weighted_mean([(new / total, weight) for (new, total), weight in counted if total])

    # Workers run the methods below.

    def _count_new_text(self, read: Read, most_bytes: int) -> tuple[int, int]:
        """Return the bytes of text at the start of a read that no earlier output holds, and all that were looked at."""
        source = self._job.sources[read.source]
        exclusions = self._transforms.exclusions
        assert exclusions
        new_bytes = 0
        total_bytes = 0
        sizes = self._job.store.sizes
        sizes = replace(sizes, chunk_bytes=min(most_bytes, sizes.chunk_bytes))
        for chunk in read_texts(source, self._job.plan.inputs, read, BEGINNING, sizes):
            text_bytes = chunk.table["text_bytes"][chunk.table["text_bytes"] > 0].astype(np.int64)
            documents = Documents(chunk.texts, chunk.table, self._codec, is_tokenized=source.is_tokenized)
            new_bytes += int(text_bytes[~exclusions.are_earlier(documents)].sum())
            total_bytes += int(text_bytes.sum())
            if total_bytes >= most_bytes:
                break
        return new_bytes, total_bytes

    def _measure_sample(self, number: int, unit: Unit, sample_count: int) -> Measurement:
        job = self._job
        source = job.sources[number]
        started = time.process_time()
        sample = _read_sample(source, unit, self._job.store.sizes.sample_bytes)
        if unit.start and not sample.input_bytes:  # No record starts here, as within a large row group.
            unit = unit._replace(start=0)
            sample = _read_sample(source, unit, self._job.store.sizes.sample_bytes)
        reading_seconds = (time.process_time() - started) * len(sample.measured) / max(len(sample.batches), 1)

        documents = _documents_in(sample.measured or sample.batches)
        texts = [document.text for document in documents]
        links = self._transforms.of_source(number)
        totals = self._encode(source, texts)
        totals |= {"read": totals["documents"], "trained": totals["tokens"], "too_long": 0}
        totals |= {REMOVED + link.name: 0 for link in links}
        example = self._decode_start(source, texts[0]) if texts else None
        conversation = None
        observations: list[Observation] = []
        changes_texts = links or job.has_mask or job.overflow or number in chat_sources(job.spec)
        if texts and changes_texts:
            encoding_seconds = totals["seconds"]
            transformed, kept, observations = self._transform(number, documents, unit, sample_count)
            (example,) = self._codec.decode([kept[:1].ids[:_EXAMPLE_TOKENS].tolist()])
            conversation = self._example_conversation(kept)
            totals |= transformed
            totals["seconds"] = max(totals["seconds"], encoding_seconds)
        totals["seconds"] += reading_seconds
        kept_lines = [line for records in sample.measured for line in records.kept or () if line]
        totals["kept_bytes"] = sum(map(len, kept_lines)) + len(kept_lines) * KEPT_ENDS.dtype.itemsize
        totals["records"] = sum(len(set(records.numbers or range(len(records.texts)))) for records in sample.measured)

        size = sample.input_bytes
        return Measurement(
            per_byte={key: float(total) / size for key, total in totals.items()} if size else None,
            notes={note: unit.input.path for records in sample.batches for _, note in records.notes},
            example=example,
            damage=_first_damage(unit, sample.batches),
            is_blocked=any(_blocks_reading(source, records) for records in sample.batches[-1:]),
            conversation=conversation,
            observations=observations,
            documents_per_observed=len(texts) / observations[0].reached / (size or 1) if observations else 0,
        )

    def _encode(self, source: ResolvedSource, texts: list[bytes]) -> Totals:
        """Return the totals of some texts as they were read, without the transforms."""
        sizes = np.array([len(text) for text in texts], np.int64)
        seconds = 0.0
        if source.is_tokenized or not texts:
            lengths = sizes // 4
        else:
            encoder = self._job.encoder
            encoder.encode([_excerpt(texts[0], 0)])  # This loads the engine before the clock starts.
            takes_excerpts = encoder.relies_on_reference and sizes.sum() > _EXCERPTS * _EXCERPT_BYTES
            chosen = _excerpts(texts, sizes) if takes_excerpts else texts
            scale = sizes.sum() / sum(map(len, chosen))
            started = time.process_time()
            lengths = encoder.encode(chosen).table["length"]
            seconds = (time.process_time() - started) * scale
            if takes_excerpts:
                framing = encoder.add_bos + encoder.add_eos
                tokens_per_byte = (lengths - framing).sum() * scale / sizes.sum()
                lengths = np.rint(sizes * tokens_per_byte).astype(np.int64) + framing
        return {
            "tokens": lengths.sum(),
            "ids": _packed_size(self._job.packing, lengths),
            "documents": len(texts),
            "text_bytes": 0 if source.is_tokenized else sizes.sum(),
            "seconds": seconds,
        }

    def _transform(
        self, number: int, sampled: list[_Document], unit: Unit, sample_count: int
    ) -> tuple[Totals, Batch, list[Observation]]:
        """Return the totals after the transforms, the documents that they keep, and what each transform has done.

        A sample shows too few duplicates.
        """
        job = self._job
        source = job.sources[number]
        links = self._transforms.of_source(number)
        size = sum(len(document.text) for document in sampled)
        step = 1
        if any(link.transform.is_slow for link in links):
            step = size * sample_count // _BYTES_FOR_SLOW_TRANSFORMS + 1
        if job.encoder.relies_on_reference and not source.is_tokenized:
            step = size // _WHOLE_DOCUMENT_BYTES + 1
        chosen = sampled[::step]
        texts = [document.text for document in chosen]
        size_scale = size / sum(map(len, texts))
        count_scale = len(sampled) / len(chosen)

        paths = {row: document.path for row, document in enumerate(chosen) if document.path}
        fields = RecordFields([document.kept_line for document in chosen], paths)
        table = self._transforms.sample_table(texts, job.encoder.id_type)
        documents = WatchedDocuments(texts, table, self._codec, is_tokenized=source.is_tokenized, fields=fields)
        documents.watch(links)

        self._codec.locate = lambda entry: f"a document of {unit.input.path}"
        started = time.process_time()
        batch = replace(self._transforms, exclusions=None).apply(documents, number)
        seconds = time.process_time() - started
        too_long = 0
        if job.overflow:
            batch = self._transforms.schema(batch.ids.dtype).conform(batch)
            batch = job.overflow.on_ids(batch, ChunkOrigin(number, Share((0, 0), (0, 0), 0), 0))
            too_long = int(np.count_nonzero(batch.table["overflow"]))

        table = batch.table
        kept = batch.where((table["length"] > 0) & (table["status"] == Status.KEPT))
        totals = {
            "seconds": seconds * size_scale,
            "tokens": len(kept.ids) * size_scale,
            "trained": trained_tokens(kept).sum() * size_scale,
            "ids": _packed_size(job.packing, kept.table["length"]) * size_scale,
            "text_bytes": kept.table["text_bytes"].sum() * size_scale,
            "documents": len(kept) * count_scale,
            "too_long": too_long * count_scale,
        }
        for link in links:
            totals[REMOVED + link.name] = (table["removed_by"] == link.number).sum() * count_scale
        return totals, kept, documents.observations()

    def _example_conversation(self, kept: Batch) -> ExampleConversation | None:
        """Return the first conversation with several trained replies, or else the first one."""
        conversations = kept.where(trained_tokens(kept) < kept.table["length"])
        if not len(conversations):
            return None
        masks = np.split(conversations.columns[MASK.name], conversations.offsets[1:-1])
        with_several_replies = next((index for index, mask in enumerate(masks) if _count_replies(mask) > 1), None)
        index = with_several_replies or 0
        decoded = stretches(conversations[index : index + 1].ids, masks[index], self._codec.decoder)
        return ExampleConversation(decoded, has_several_replies=with_several_replies is not None)

    def _decode_start(self, source: ResolvedSource, text: bytes) -> str:
        if source.is_tokenized:
            ids = np.frombuffer(text, "<u4") & (NOT_TRAINED - 1)
        else:
            ids = self._job.encoder.encode([_excerpt(text, 0)]).ids
        (decoded,) = self._codec.decode([ids[:_EXAMPLE_TOKENS].tolist()])
        return decoded


def _count_replies(mask: Array) -> int:
    """Count the runs of trained tokens in a conversation's mask.

    >>> _count_replies(np.array([0, 1, 1, 0, 1])), _count_replies(np.array([1, 0, 1]))
    (2, 2)
    """
    return int(np.count_nonzero(mask > np.append(0, mask[:-1])))


def _choose_units(units: Units, most: int) -> dict[int, int]:
    """Choose units at even steps through the bytes. Map the index of each to its weight in an average."""
    if len(units) <= most:
        return dict(enumerate(units.sizes.tolist()))
    points = (np.arange(most) + 0.5) * units.starts[-1] / most
    return dict(Counter(np.searchsorted(units.starts[1:], points).tolist()))


def _with_document_count(totals: Totals, documents_read: float) -> Totals:
    """Return the totals with all counts of documents scaled, so that the given number of them is read."""
    scale = documents_read / totals["read"]
    counts = [key for key in totals if key in ("records", "read", "documents", "too_long") or key.startswith(REMOVED)]
    return totals | {key: totals[key] * scale for key in counts}


def _weighted_mean(values_and_weights: Sequence[tuple[float, float]]) -> float:
    """Return the mean, or 0 if there are no values. Those of weight 0 count only if there are no others."""
    if not values_and_weights:
        return 0
    values, weights = np.array(values_and_weights).T
    return float(np.average(values, weights=weights + 1e-9))


def _read_sample(source: ResolvedSource, unit: Unit, sample_bytes: int) -> _Sample:
    """Read about `sample_bytes` from the start of a unit, even if that goes past its end."""
    end = unit.start + _MOST_SEARCHED_BYTES if unit.start else unit.input.size
    batches: list[Records] = []
    size = 0
    for records in source.read(unit._replace(end=end)):
        batches.append(records)
        size += sum(map(len, records.texts)) + len(records.texts)
        has_enough = len(batches) > 1 and max(size, records.position - batches[0].position) >= sample_bytes
        if has_enough or _blocks_reading(source, records):
            break
    else:
        if not unit.start:
            return _Sample(batches, batches, unit.input.size)
    # Only the end of each batch is known, so the first one cannot be measured.
    return _Sample(batches, batches[1:], batches[-1].position - batches[0].position if batches else 0)


def _documents_in(batches: list[Records]) -> list[_Document]:
    return [
        _Document(text, records.kept[index] if records.kept else b"", records.path)
        for records in batches
        for index, text in enumerate(records.texts)
        if text
    ]


def _blocks_reading(source: ResolvedSource, records: Records) -> bool:
    """Return whether a batch ends in damage that a build would stop at. What follows may be gigabytes away."""
    status, _ = records.skips.get(len(records.texts) - 1, (Status.KEPT, ""))
    return status == Status.DAMAGED and not source.skips_damage


def _first_damage(unit: Unit, batches: list[Records]) -> str | None:
    """Describe the first damaged record, if there is one."""
    for records in batches:
        for index, (status, cause) in records.skips.items():
            if status == Status.DAMAGED:
                number = records.numbers[index] if records.numbers else 1
                after_byte = unit.start if records.from_unit_start else 0
                return f"{exact_origin(unit.input.path, number, after_byte, records.noun)}: {cause}"
    return None


def _excerpts(texts: list[bytes], sizes: Array) -> list[bytes]:
    """Return excerpts at even steps through the texts' bytes."""
    ends = np.cumsum(sizes)
    points = ((np.arange(_EXCERPTS) + 0.5) * ends[-1] / _EXCERPTS).astype(np.int64)
    indexes = np.searchsorted(ends, points, "right")
    middles = points - (ends - sizes)[indexes]
    pairs = zip(indexes, middles, strict=True)
    return [_excerpt(texts[index], max(middle - _EXCERPT_BYTES // 2, 0)) for index, middle in pairs]


def _excerpt(text: bytes, start: int) -> bytes:
    """Return some bytes from `start` on, without any half characters at their ends."""
    return text[start : start + _EXCERPT_BYTES].decode(errors="ignore").encode()


def _packed_size(packing: Packing, lengths: Array) -> int:
    """Return how many ids, with padding, the packer makes of documents of these lengths."""
    if not (packing.pads and packing.row_tokens and len(lengths)):
        return int(lengths.sum())
    table = np.zeros(len(lengths), ENTRY)
    table["length"] = lengths
    rows = packing.packer.pack(Batch(np.zeros(lengths.sum(), np.uint8), table), packing.row_tokens, 0)
    return sum(len(batch.ids) for batch in rows)
