"""Measuring a source from a few megabytes, taken at even steps through its bytes."""

import time
from collections import Counter
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from tokprep.batch import Batch
from tokprep.chat.showing import Stretch, stretches
from tokprep.inputs import NOT_TRAINED, Note, Records, Unit
from tokprep.output.index import exact_origin
from tokprep.packers import Packing
from tokprep.pipeline.cleaner import REMOVED
from tokprep.runtime.pool import Pool
from tokprep.schema import MASK
from tokprep.spec.kinds import grouped
from tokprep.spec.resolved import ResolvedJob, ResolvedSource
from tokprep.spec.spec import chat_sources
from tokprep.tables import ENTRY, Array, Status
from tokprep.transforms.base import Origin
from tokprep.transforms.documents import Codec, trained_tokens
from tokprep.units import Share, Units, whole

_PLACES = {False: 16, True: 4}  # by whether the source is remote
_BYTES_AT_A_PLACE = 3 << 20
_SLICES, _SLICE_BYTES = 24, 2048  # of each place, for an engine that is slow
_SLOW_BYTES = 256 << 10  # of whole documents, where transforms need those
_EXAMPLE_TOKENS = 48


@dataclass
class Measurement:
    """Of one place, or of a whole source."""

    rates: dict[str, float] | None
    """For each byte of input: tokens, padded ids, documents, records, text bytes and CPU seconds.
    Those are of what the transforms keep. For each of them, it also has the documents removed, of
    those `read`.

    None if the source does not tell its position.
    """
    notes: dict[Note, str]  # and where each was first met
    example: str | None
    damage: str | None
    stretches: list[Stretch] | None = None  # of the example, if it is a conversation
    documents_per_byte: dict[str, float] = field(default_factory=dict)  # by kind of file


class Sampler:
    def __init__(self, job: ResolvedJob) -> None:
        self._sources, self._inputs, self._encoder, self._packing = (
            job.sources,
            job.plan.inputs,
            job.encoder,
            job.packing,
        )
        self._transforms, self._overflow, self._chats = job.transforms, job.overflow, chat_sources(job.spec)
        self._codec = Codec(job.encoder, str)
        self._pool = Pool(job.spec.resources.worker_count, self._measure_place)

    def __enter__(self) -> "Sampler":
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.__exit__()

    def measure(self, source: int) -> Measurement:
        first, stop, inputs = self._sources[source].first, self._sources[source].stop, self._inputs
        share = whole(inputs, first, stop)
        units, places = Units(inputs, share), _PLACES[inputs[first].is_remote]
        weights = dict(enumerate(units.sizes.tolist()))
        if len(units) > places:
            points = (np.arange(places) + 0.5) * units.starts[-1] / places
            weights = Counter(np.searchsorted(units.starts[1:], points).tolist())
        # Each kind of file is looked at, however few its bytes are. Such a place has no weight in the totals.
        kinds = {kind: np.isin(units.inputs - first, files) for kind, files in grouped(inputs[first:stop]).items()}
        for is_of_kind in islice(kinds.values(), places):
            if not is_of_kind[list(weights)].any():
                weights[int(is_of_kind.argmax())] = 0
        chosen = (share.unit(inputs, *units.ids(place, place + 1)) for place in weights)
        calls = [self._pool.call(self._measure_place, source, unit) for unit in chosen]
        found: list[Measurement] = [self._pool.next(call) for call in calls]
        known = {place: one.rates for place, one in zip(weights, found, strict=True) if one.rates}

        def mean(key: str, among: list[int]) -> float:
            shares = [weights[place] + 1e-9 for place in among]
            return float(np.average([known[place][key] for place in among], weights=shares)) if among else 0

        return Measurement(
            rates={key: mean(key, list(known)) for key in next(iter(known.values()))} if known else None,
            documents_per_byte={
                kind: mean("read", [place for place in known if is_of_kind[place]])
                for kind, is_of_kind in kinds.items()
            },
            notes={note: place for one in reversed(found) for note, place in one.notes.items()},
            example=next((one.example for one in found if one.example is not None), None),
            stretches=next((one.stretches for one in found if one.stretches), None),
            damage=next((one.damage for one in found if one.damage), None),
        )

    def _measure_place(self, number: int, unit: Unit) -> Measurement:
        """This runs in a worker."""
        source, started = self._sources[number], time.process_time()
        found, counted, input_bytes = _read(source, unit)
        if unit.start and not input_bytes:  # no record starts here, as within a large row group
            unit = unit._replace(start=0)
            found, counted, input_bytes = _read(source, unit)
        reading = (time.process_time() - started) * len(counted) / max(len(found), 1)
        texts = [text for records in counted or found for text in records.texts if text]
        totals, example = _encode(self._codec, self._packing, texts, is_tokenized=source.is_tokenized)
        totals |= {"read": totals["documents"], "trained": totals["tokens"], "too_long": 0}
        totals |= {REMOVED + link.name: 0 for link in self._transforms.of_source(number)}
        shown = None
        if texts and (
            self._transforms.of_source(number) or self._transforms.has_mask or self._overflow or number in self._chats
        ):
            exact, shown = self._transformed(number, texts, unit, totals["seconds"])
            totals |= exact
        totals["seconds"] += reading
        totals["kept_bytes"] = sum(len(line) + 8 for one in counted for line in one.kept or () if line)  # and its end
        totals["records"] = sum(len(set(records.numbers or range(len(records.texts)))) for records in counted)
        rates = {key: float(total) / input_bytes for key, total in totals.items()} if input_bytes else None
        notes = {note: unit.input.path for records in found for _, note in records.notes}
        return Measurement(rates, notes, example, _first_damage(unit, found), shown)

    def _transformed(
        self, number: int, texts: list[bytes], unit: Unit, seconds: float
    ) -> tuple[dict[str, float], list[Stretch] | None]:
        """The totals as a worker would make them, and a conversation. A sample holds few pairs, so duplicates stay."""
        source, links, size = self._sources[number], self._transforms.of_source(number), sum(map(len, texts))
        some = texts[:: size // _SLOW_BYTES + 1] if self._encoder.why_slow and not source.is_tokenized else texts
        self._codec.locate, started = lambda entry: f"a document of {unit.input.path}", time.process_time()
        batch = self._transforms.on_texts(some, self._codec, number, is_tokenized=source.is_tokenized)
        by_size, by_count = size / sum(map(len, some)), len(texts) / len(some)
        seconds, shown = max((time.process_time() - started) * by_size, seconds), self._first_conversation(batch)
        if self._overflow:
            batch = self._transforms.schema(batch.ids.dtype).conform(batch)
            batch = self._overflow.on_ids(batch, Origin(number, Share((0, 0), (0, 0), 0), 0))
        table = batch.table
        kept = batch.where((table["length"] > 0) & (table["status"] == Status.KEPT))
        return {
            "seconds": seconds,
            "tokens": len(kept.ids) * by_size,
            "trained": trained_tokens(kept).sum() * by_size,
            "ids": _packed_size(self._packing, kept.table["length"]) * by_size,
            "documents": len(kept) * by_count,
            "too_long": np.count_nonzero(table["overflow"]) * by_count if self._overflow else 0,
            "text_bytes": kept.table["text_bytes"].sum() * by_size,
        } | {REMOVED + link.name: (table["removed_by"] == link.number).sum() * by_count for link in links}, shown

    def _first_conversation(self, batch: Batch) -> list[Stretch] | None:
        if not len(first := batch.where(trained_tokens(batch) < batch.table["length"])[:1]):
            return None
        return stretches(first.ids, first.columns[MASK.name], self._codec.decoder)


def _first_damage(unit: Unit, found: list[Records]) -> str | None:
    for records in found:
        for place, (status, cause) in records.skips.items():
            if status == Status.DAMAGED:
                number, after_byte = (
                    records.numbers[place] if records.numbers else 1,
                    unit.start * records.from_unit_start,
                )
                return f"{exact_origin(unit.input.path, number, after_byte, records.noun)}: {cause}"
    return None


def _read(source: ResolvedSource, unit: Unit) -> tuple[list[Records], list[Records], int]:
    """Some records; those of them whose size in the input is known; and that size."""
    found, size = [], 0
    for records in source.read(unit._replace(end=unit.start + unit.input.size)):
        found.append(records)
        size += sum(map(len, records.texts)) + len(records.texts)
        if len(found) > 1 and max(size, records.position - found[0].position) >= _BYTES_AT_A_PLACE:
            break
    else:
        if not unit.start:
            return found, found, unit.input.size
    return found, found[1:], found[-1].position - found[0].position if found else 0


def _encode(
    codec: Codec, packing: Packing, texts: list[bytes], *, is_tokenized: bool
) -> tuple[dict[str, float], str | None]:
    encoder, seconds = codec.encoder, 0.0
    sizes = np.array([len(text) for text in texts], np.int64)
    if not texts:
        return dict.fromkeys(("tokens", "ids", "documents", "text_bytes", "seconds"), 0.0), None
    if is_tokenized:
        lengths, first, sizes = sizes // 4, np.frombuffer(texts[0], "<u4") & (NOT_TRAINED - 1), sizes * 0
    else:
        first = encoder.encode([_clip(texts[0], 0)]).ids  # this also loads the engine, before the clock starts
        chosen = _slices(texts, sizes) if encoder.why_slow and sizes.sum() > _SLICES * _SLICE_BYTES else texts
        started = time.process_time()
        lengths = encoder.encode(chosen).table["length"]
        scale = sizes.sum() / sum(map(len, chosen))
        seconds = (time.process_time() - started) * scale
        if chosen is not texts:
            framing = encoder.add_bos + encoder.add_eos
            lengths = np.rint(sizes * (lengths - framing).sum() * scale / sizes.sum()).astype(np.int64) + framing
    totals = {
        "tokens": lengths.sum(),
        "ids": _packed_size(packing, lengths),
        "documents": len(texts),
        "text_bytes": sizes.sum(),
    }
    (example,) = codec.decode([first[:_EXAMPLE_TOKENS].tolist()])
    return {key: float(total) for key, total in totals.items()} | {"seconds": seconds}, example


def _slices(texts: list[bytes], sizes: Array) -> list[bytes]:
    ends = np.cumsum(sizes)
    points = ((np.arange(_SLICES) + 0.5) * ends[-1] / _SLICES).astype(np.int64)
    owners = np.searchsorted(ends, points, "right")
    offsets = points - (ends - sizes)[owners]
    return [
        _clip(texts[owner], max(offset - _SLICE_BYTES // 2, 0)) for owner, offset in zip(owners, offsets, strict=True)
    ]


def _clip(text: bytes, start: int) -> bytes:
    return text[start : start + _SLICE_BYTES].decode(errors="ignore").encode()


def _packed_size(packing: Packing, lengths: Array) -> int:
    if not (packing.pads and packing.row_tokens and len(lengths)):
        return int(lengths.sum())
    table = np.zeros(len(lengths), ENTRY)
    table["length"] = lengths
    rows = packing.packer.pack(Batch(np.zeros(lengths.sum(), np.uint8), table), packing.row_tokens, 0)
    return sum(len(batch.ids) for batch in rows)
