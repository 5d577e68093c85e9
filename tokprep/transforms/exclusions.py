"""Skips the documents that belong elsewhere: to another split with `val_per_source`, or to an output of `after`.

This runs before any transform, and as a rule before the tokenizer. An earlier output's documents are known by their
*keys*. A key is the hash of a document's text, or of its ids if that output has stored no hashes.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import xxhash

from tokprep.output.checkpoint import SPLITS
from tokprep.output.manifest import Earlier, Rule
from tokprep.storage.arrays import FileArray
from tokprep.tables import Array, Status
from tokprep.tokenization.resolved import Facts
from tokprep.transforms.documents import Documents
from tokprep.transforms.id_transforms import holds_out

KEY = np.dtype("<u8")
_MIN_PREFIX_TOKENS = 64
_WHOLE_SEED = 1
_PREFIX_SEED = 2


@dataclass(frozen=True)
class Exclusions:
    """The settings by which a job leaves documents to another split or another output."""

    rule: Rule  # How this job chooses its validation documents.
    val_per_source: bool
    after: Sequence[Earlier]
    keys_folder: Path  # It has a sorted file of keys for each split of the earlier outputs.

    @property
    def cache_key(self) -> Any:
        return msgspec.to_builtins([self.rule, self.val_per_source, self.after])

    def apply(self, documents: Documents, *, held_out_only: bool) -> None:
        """Skip what is excluded. `held_out_only` is for a read that gathers one source's validation documents."""
        if held_out_only:
            documents.forget_skipped()  # The training partition counts those.
            # It counts the training documents too. `BLANK` is the status that no count includes.
            documents.skip(~holds_out(self.rule, documents.hashes), Status.BLANK)
        elif self.val_per_source:
            documents.skip(holds_out(self.rule, documents.hashes), Status.HELD_OUT)
        if self.after:
            documents.skip(self.are_earlier(documents), Status.EARLIER)

    def are_earlier(self, documents: Documents) -> Array:
        """Tell for each document whether an earlier output rules it out.

        One that it trained on is always ruled out. One that it held out may still be in this job's validation split.
        """
        hashes = documents.hashes
        keys, document_of_key = self._keys_of(documents)
        was_trained, was_held_out = (
            np.bincount(document_of_key, _is_in_sorted(keys, earlier_keys), len(hashes)) > 0
            for earlier_keys in self._earlier_keys
        )
        for rule in {rule for earlier in self.after for rule in earlier.rules}:
            was_held_out |= holds_out(rule, hashes)
        return was_trained | (was_held_out & ~holds_out(self.rule, hashes))

    def _keys_of(self, documents: Documents) -> tuple[Array, Array]:
        """Return every key by which an earlier output may know these documents, and the document of each key."""
        keys = documents.hashes
        indexes = np.arange(len(keys))
        if not any(earlier.by_ids for earlier in self.after):
            return keys, indexes
        facts = documents.codec.encoder.resolved.facts
        id_keys = [list(_possible_keys(ids, facts)) for ids in documents.ids_of_each()]
        keys = np.append(keys, np.array([key for own_keys in id_keys for key in own_keys], KEY))
        return keys, np.append(indexes, np.repeat(indexes, np.fromiter(map(len, id_keys), np.int64)))

    @cached_property
    def _earlier_keys(self) -> list[Array]:
        """The sorted keys of the earlier outputs' training split, and those of their validation split."""
        paths = (self.keys_folder / split for split in SPLITS)
        return [FileArray(path, KEY, 0, path.stat().st_size // KEY.itemsize).map() for path in paths]


def keys_of_ids(ids: Array, facts: Facts, *, may_be_cut: bool) -> Iterator[int]:
    """Yield the keys of a stored document.

    One that may have been cut short also gets a key for its first 64, 128, 256, ... tokens, as many as it has.
    """
    body = _without_bos_and_eos(ids, facts)
    yield xxhash.xxh3_64_intdigest(body.data, seed=_WHOLE_SEED)
    if may_be_cut and len(body) >= _MIN_PREFIX_TOKENS:
        prefix_tokens = 1 << (len(body).bit_length() - 1)
        yield xxhash.xxh3_64_intdigest(body[:prefix_tokens].data, seed=_PREFIX_SEED)


def _possible_keys(ids: Array, facts: Facts) -> Iterator[int]:
    """Yield every key that `keys_of_ids` may have given to this document, wherever it was cut."""
    body = _without_bos_and_eos(ids, facts)
    yield xxhash.xxh3_64_intdigest(body.data, seed=_WHOLE_SEED)
    prefix_tokens = _MIN_PREFIX_TOKENS
    while prefix_tokens <= len(body):
        yield xxhash.xxh3_64_intdigest(body[:prefix_tokens].data, seed=_PREFIX_SEED)
        prefix_tokens *= 2


def _without_bos_and_eos(ids: Array, facts: Facts) -> Array:
    start = 1 if len(ids) > 1 and ids[0] == facts.bos_id else 0
    stop = len(ids) - 1 if len(ids) > 0 and ids[-1] == facts.eos_id else len(ids)
    return np.ascontiguousarray(ids[start:stop], "<u4")


def _is_in_sorted(keys: Array, sorted_keys: Array) -> Array:
    if not len(sorted_keys):
        return np.zeros(len(keys), bool)
    return sorted_keys.take(sorted_keys.searchsorted(keys), mode="clip") == keys
