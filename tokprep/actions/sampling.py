"""Measuring a source from a few megabytes, taken at even steps through its bytes."""

import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tokprep.batch import ENTRY, Batch, Fate
from tokprep.building.gathering import read_unit
from tokprep.building.setup import Setup
from tokprep.ordering.units import Units, whole
from tokprep.output.index import exact_origin
from tokprep.runtime.pool import Group, Pool
from tokprep.sources import Records, Unit
from tokprep.tokenization.decoder import Decoder

_PLACES = {False: 16, True: 4}  # by whether the source is remote
_BYTES_AT_A_PLACE = 3 << 20
_SLICES, _SLICE_BYTES = 24, 2048  # of each place, for an engine that is slow
_EXAMPLE_TOKENS = 48


@dataclass
class Sample:
    """What one place held. The rates are for each byte of input; None if the source does not tell its position."""

    rates: dict[str, float] | None
    field: str
    example: str | None
    damage: str | None


def measure(setup: Setup, pool: Pool, source: int) -> tuple[dict[str, float] | None, list[Sample]]:
    """Estimated totals of a source: tokens, padded ids, documents, records, text bytes and CPU seconds."""
    planned, inputs = setup.plan.sources[source], setup.plan.inputs
    share = whole(inputs, planned.first, planned.stop)
    units = Units(inputs, share)
    ends, places = np.cumsum(units.sizes), _PLACES[inputs[planned.first].is_remote]
    if len(units) <= places:
        weights = dict(enumerate(units.sizes.tolist()))
    else:
        hits = Counter(np.searchsorted(ends, (np.arange(places) + 0.5) * ends[-1] / places).tolist())
        weights = {place: count * int(ends[-1]) / places for place, count in hits.items()}
    tasks = [
        pool.submit(Group(), _sample, source, share.unit(inputs, *units.ids(place, place + 1))) for place in weights
    ]
    samples: list[Sample] = [pool.next(task) for task in tasks]
    known = [(sample.rates, weight) for sample, weight in zip(samples, weights.values(), strict=True) if sample.rates]
    if not known:
        return None, samples
    scale = int(ends[-1]) / max(sum(weight for _, weight in known), 1)
    return {key: scale * sum(rates[key] * weight for rates, weight in known) for key in known[0][0]}, samples


def _sample(setup: Setup, source: int, unit: Unit) -> Iterator[Sample]:
    started = time.process_time()
    found, counted, input_bytes = _read(setup, source, unit)
    if unit.start and not input_bytes:  # no record starts here, as within a large row group
        unit = unit._replace(start=0)
        found, counted, input_bytes = _read(setup, source, unit)
    reading = (time.process_time() - started) * len(counted) / max(len(found), 1)
    texts = [text for records in counted or found for text in records.texts if text]
    totals, example = _encode(setup, source, texts)
    totals["seconds"] += reading
    totals["records"] = sum(len(set(records.numbers or range(len(records.texts)))) for records in counted)
    fields: Any = getattr(setup.sources[source].source, "fields", None)
    rates = {key: float(total) / input_bytes for key, total in totals.items()} if input_bytes else None
    yield Sample(rates, fields.key_found if fields else "", example, _first_damage(unit, found))


def _first_damage(unit: Unit, found: list[Records]) -> str | None:
    for records in found:
        for place, (fate, cause) in records.skips.items():
            if fate == Fate.DAMAGED:
                number, after_byte = (
                    records.numbers[place] if records.numbers else 1,
                    unit.start * records.from_unit_start,
                )
                return f"{exact_origin(unit.input.path, number, after_byte, records.noun)}: {cause}"
    return None


def _read(setup: Setup, source: int, unit: Unit) -> tuple[list[Records], list[Records], int]:
    """Some records; those of them whose size in the input is known; and that size."""
    found, size = [], 0
    for records in read_unit(setup, source, unit._replace(end=unit.start + unit.input.size)):
        found.append(records)
        size += sum(map(len, records.texts)) + len(records.texts)
        if len(found) > 1 and max(size, records.position - found[0].position) >= _BYTES_AT_A_PLACE:
            break
    else:
        if not unit.start:
            return found, found, unit.input.size
    return found, found[1:], found[-1].position - found[0].position if found else 0


def _encode(setup: Setup, source: int, texts: list[bytes]) -> tuple[dict[str, float], str | None]:
    encoder, seconds = setup.encoder, 0.0
    sizes = np.array([len(text) for text in texts], np.int64)
    if not texts:
        return dict.fromkeys(("tokens", "ids", "documents", "text_bytes", "seconds"), 0.0), None
    if setup.is_tokenized(source):
        lengths, first, sizes = sizes // 4, np.frombuffer(texts[0], "<u4"), sizes * 0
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
        "ids": _packed_size(setup, lengths),
        "documents": len(texts),
        "text_bytes": sizes.sum(),
    }
    (example,) = Decoder(encoder.resolved, encoder.trust_remote_code).decode([first[:_EXAMPLE_TOKENS].tolist()])
    return {key: float(total) for key, total in totals.items()} | {"seconds": seconds}, example


def _slices(texts: list[bytes], sizes: np.ndarray) -> list[bytes]:
    ends = np.cumsum(sizes)
    points = ((np.arange(_SLICES) + 0.5) * ends[-1] / _SLICES).astype(np.int64)
    owners = np.searchsorted(ends, points, "right")
    offsets = points - (ends - sizes)[owners]
    return [
        _clip(texts[owner], max(offset - _SLICE_BYTES // 2, 0)) for owner, offset in zip(owners, offsets, strict=True)
    ]


def _clip(text: bytes, start: int) -> bytes:
    return text[start : start + _SLICE_BYTES].decode(errors="ignore").encode()


def _packed_size(setup: Setup, lengths: np.ndarray) -> int:
    if not (setup.job.packer.pads and setup.layout.row_tokens):
        return int(lengths.sum())
    table = np.zeros(len(lengths), ENTRY)
    table["length"] = lengths
    rows = setup.job.packer.pack(Batch(np.zeros(lengths.sum(), np.uint8), table), setup.layout.row_tokens, 0)
    return sum(len(batch.ids) for batch in rows)
