"""Estimating how much of a source is left `after` earlier outputs.

Those have often taken just the start of a file, so this reads whole units, and far more than the sample for tokens.
"""

import numpy as np

from tokprep.pipeline.reads import BEGINNING, Read
from tokprep.pipeline.workers.read import CHUNK_BYTES, read_texts
from tokprep.runtime.pool import Pool
from tokprep.spec.resolved import ResolvedJob
from tokprep.transforms.documents import Codec, Documents
from tokprep.units import Units, whole

_UNITS = {False: 64, True: 8}  # by whether the source is remote
_BYTES_FOR_A_UNIT = 8 << 20  # a source of few units has the rest of that for them
_SLOWDOWN = {False: 4, True: 100}  # of comparing by ids, by whether the engine is slow


def share_left(job: ResolvedJob, number: int) -> float:
    """Of its text."""
    if not job.plan.after:
        return 1
    source, inputs = job.sources[number], job.plan.inputs
    share, most = whole(inputs, source.first, source.stop), _UNITS[inputs[source.first].is_remote]
    units = Units(inputs, share)
    points = (np.arange(most) + 0.5) * units.starts[-1] / most
    places, weights = np.unique(np.searchsorted(units.starts[1:], points), return_counts=True)
    if len(units) <= most:
        places, weights = np.arange(len(units)), units.sizes
    allowed = _BYTES_FOR_A_UNIT * most // len(places)
    if any(earlier.by_ids for earlier in job.plan.after) and not source.is_tokenized:
        allowed //= _SLOWDOWN[bool(job.encoder.why_slow)]
    exclusions, codec = job.transforms.exclusions, Codec(job.encoder, str)
    assert exclusions

    def measure(place: int) -> tuple[int, int]:
        left = total = 0
        read = Read(number, 0, share, units.ids(place, place + 1))
        for found in read_texts(source, inputs, read, BEGINNING, min(allowed, CHUNK_BYTES)):
            sizes = found.table["text_bytes"][found.table["text_bytes"] > 0].astype(np.int64)
            documents = Documents(found.texts, found.table, codec, is_tokenized=source.is_tokenized)
            left, total = left + int(sizes[~exclusions.are_earlier(documents)].sum()), total + int(sizes.sum())
            if total >= allowed:
                break
        return left, total

    with Pool(job.spec.resources.worker_count, measure) as pool:
        left, total = np.array([pool.next(call) for call in [pool.call(measure, int(one)) for one in places]]).T
    return float(np.average(left / np.maximum(total, 1), weights=weights * (total > 0) + 1e-9))
