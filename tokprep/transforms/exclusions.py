"""Documents that a read has no use for. They go before any transform, and mostly before the tokenizer too."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import xxhash

from tokprep.arrays import FileArray
from tokprep.output.checkpoint import SPLITS
from tokprep.output.manifest import Earlier, Rule
from tokprep.tables import Array, Status
from tokprep.tokenization.resolved import Facts
from tokprep.transforms.documents import Documents
from tokprep.transforms.id_transforms import holds_out

KEY = np.dtype("<u8")
_SHORTEST_PREFIX = 64  # in tokens


@dataclass(frozen=True)
class Exclusions:
    rule: Rule  # the job's own
    val_per_source: bool
    after: Sequence[Earlier]
    keys_folder: Path  # has a sorted file of keys for each split of the earlier outputs

    @property
    def cache_key(self) -> Any:
        return msgspec.to_builtins([self.rule, self.val_per_source, self.after])

    def apply(self, documents: Documents, *, held_out_only: bool) -> None:
        if held_out_only:
            documents.forget_skipped()  # the training partition counts those
            documents.skip(~holds_out(self.rule, documents.hashes), Status.BLANK)
        elif self.val_per_source:
            documents.skip(holds_out(self.rule, documents.hashes), Status.HELD_OUT)
        if self.after:
            documents.skip(self.are_earlier(documents), Status.EARLIER)

    def are_earlier(self, documents: Documents) -> Array:
        """What an earlier output held out may still be this job's validation."""
        hashes = keys = documents.hashes
        owners = np.arange(len(hashes))
        if any(earlier.by_ids for earlier in self.after):
            facts = documents.codec.encoder.resolved.facts
            pairs = [(place, key) for place, ids in enumerate(documents.runs()) for key in _candidates(ids, facts)]
            owners = np.append(owners, [place for place, _ in pairs]).astype(np.int64)
            keys = np.append(hashes, np.array([key for _, key in pairs], KEY))
        trained, held_out = (np.bincount(owners, _among(keys, one), len(hashes)) > 0 for one in self._keys)
        for rule in {rule for earlier in self.after for rule in earlier.rules}:
            held_out |= holds_out(rule, hashes)
        return trained | (held_out & ~holds_out(self.rule, hashes))

    @cached_property
    def _keys(self) -> list[Array]:
        paths = (self.keys_folder / split for split in SPLITS)
        return [FileArray(path, KEY, 0, path.stat().st_size // KEY.itemsize).map() for path in paths]


def keys_of_ids(ids: Array, facts: Facts, *, may_be_cut: bool) -> Iterator[int]:
    """For a stored document. One that was cut is known by its first 64, 128, 256, ... tokens, as many as it has."""
    body = _body(ids, facts)
    yield xxhash.xxh3_64_intdigest(body.data, seed=1)
    if may_be_cut and len(body) >= _SHORTEST_PREFIX:
        yield xxhash.xxh3_64_intdigest(body[: 1 << (len(body).bit_length() - 1)].data, seed=2)


def _candidates(ids: Array, facts: Facts) -> Iterator[int]:
    """Every key that this document may have left."""
    body = _body(ids, facts)
    yield xxhash.xxh3_64_intdigest(body.data, seed=1)
    for power in range(_SHORTEST_PREFIX.bit_length() - 1, len(body).bit_length()):
        yield xxhash.xxh3_64_intdigest(body[: 1 << power].data, seed=2)


def _body(ids: Array, facts: Facts) -> Array:
    start = int(len(ids) > 1 and ids[0] == facts.bos_id)
    return np.ascontiguousarray(ids[start : len(ids) - int(len(ids) > 0 and ids[-1] == facts.eos_id)], "<u4")


def _among(keys: Array, ordered: Array) -> Array:
    return ordered.take(ordered.searchsorted(keys), mode="clip") == keys if len(ordered) else np.zeros(len(keys), bool)
