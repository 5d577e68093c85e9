"""The fast engines. They are right only behind the guards of `Encoder`.

A library joins them with a function in `LOADERS`, and a list of the shapes that it may take in `shapes.py`.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import msgspec
import numpy as np

from tokprep.tables import Array
from tokprep.tokenization.engines import definition, open_json
from tokprep.tokenization.patterns import simplified, stays_whole
from tokprep.tokenization.resolved import Resolved
from tokprep.tokenization.shapes import DOCUMENT_END, is_byte_level, steps_of

Encode = Callable[[bytes], Array]
"""From UTF-8 to ids. It raises ValueError for a text that it cannot take."""

CACHE_BYTES = 300 << 20
"""How far an engine's cache of words may grow a process. gigatoken's has no bound of its own."""

_SPARE = np.zeros(1, np.uint32)
_CHECK_EVERY_BYTES = 4 << 20
_NO_FLAGS = dict.fromkeys(("special", "normalized", "single_word", "lstrip", "rstrip"), False)


def _gigatoken(spec: dict[str, Any]) -> Encode:
    import gigatoken

    return gigatoken.Tokenizer.from_json(msgspec.json.encode(spec)).backend.encode


def _fastokens(spec: dict[str, Any]) -> Encode:
    import fastokens

    pre_tokenizer, model = spec["pre_tokenizer"], dict(spec["model"])
    steps, vocabulary = steps_of(pre_tokenizer), _parsed(model["vocab"])
    gaps = set(range(max(vocabulary.values()))) - set(vocabulary.values())  # which it refuses
    model["vocab"] = vocabulary | {f"\0{token}": token for token in gaps}
    if steps[-1]["type"] != "ByteLevel":
        model["merges"] = [pair for pair in _parsed(model["merges"]) if stays_whole("".join(pair), steps)]
    pre_tokenizer = {"type": "Sequence", "pretokenizers": simplified(steps)} if len(steps) > 1 else pre_tokenizer
    spec = spec | {"model": model, "pre_tokenizer": pre_tokenizer, "post_processor": None, "decoder": None}
    with _one_core():
        backend = fastokens.Tokenizer.from_json_str(msgspec.json.encode(spec).decode())
    return lambda text: np.frombuffer(backend.encode_batch_flat([text.decode()])[0], np.uint32).copy()


def _parsed(part: Any) -> Any:
    return msgspec.json.decode(part) if isinstance(part, msgspec.Raw) else part


@contextmanager
def _one_core() -> Iterator[None]:
    """Each core has a worker already. For its patterns, fastokens starts a thread for each core that it first sees."""
    os.environ["FASTOKENS_BPE_THREADS"] = "1"
    if not hasattr(os, "sched_setaffinity"):
        yield
        return
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [sorted(cores)[os.getpid() % len(cores)]])
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


LOADERS: dict[str, Callable[[dict[str, Any]], Encode]] = {"gigatoken": _gigatoken, "fastokens": _fastokens}
"""Each takes the parts of a tokenizer.json. The first engine that passes the guards is used."""


class FastEngine:
    """Gives ids and lengths as `ReferenceEngine` does."""

    def __init__(self, resolved: Resolved, cache_bytes: int = CACHE_BYTES) -> None:
        facts = resolved.facts
        spec = open_json(definition(resolved))
        model, pre_tokenizer = open_json(spec["model"]), msgspec.json.decode(spec["pre_tokenizer"])
        self._name, self._size, self._byte_level = facts.fast_engine, facts.size, is_byte_level(pre_tokenizer)
        # gigatoken has no switch for special tokens in text, but an engine cannot match what it does not know.
        added = msgspec.json.decode(spec["added_tokens"])
        added = [token for token in added if not (token["special"] and facts.split_special_tokens)]
        if self._byte_level:
            added.append({"id": facts.size, "content": DOCUMENT_END, **_NO_FLAGS})
            model["byte_fallback"] = False  # only a missing byte would fall back
        if facts.missing_bytes:
            # They refuse a vocabulary that lacks a byte. Ids past the end stand in, and give such a document away.
            stand_ins = {char: facts.size + number for number, char in enumerate(facts.missing_bytes, 1)}
            model["vocab"] = msgspec.json.decode(model["vocab"]) | stand_ins
        self._spec = spec | {"added_tokens": added, "model": model, "pre_tokenizer": pre_tokenizer}
        self._cache_bytes = cache_bytes
        self._unchecked_bytes = 0
        self._load()

    def encode(self, texts: Sequence[bytes], joined: bytes) -> tuple[Array, Array, Array]:
        """Also gives the documents whose ids are of no use. `joined` has `DOCUMENT_END` after each text."""
        self._bound_cache(len(joined))
        if self._byte_level:
            # An added token parts a text as surely as separate calls do, and spares a call for each document.
            ids = self._attempt(joined)
            marks = np.flatnonzero(ids >= self._size)
            if len(marks) == len(texts) and ids[-1] == self._size:
                return ids, np.diff(marks, prepend=-1), marks[:0]
        documents = list(map(self._attempt, texts))
        lengths = np.fromiter(map(len, documents), np.int64, len(documents)) + 1
        ids = np.concatenate([run for document in documents for run in (document, _SPARE)])
        return ids, lengths, np.searchsorted(np.cumsum(lengths), np.flatnonzero(ids >= self._size), "right")

    def _attempt(self, text: bytes) -> Array:
        try:
            return self._encode(text)
        except ValueError:  # a pattern can run out of stack on a very long word
            return np.array([self._size + 1], np.uint32)

    def _load(self) -> None:
        self._encode = LOADERS[self._name](self._spec)
        self._memory_limit = _private_memory() + self._cache_bytes

    def _bound_cache(self, text_bytes: int) -> None:
        self._unchecked_bytes += text_bytes
        if self._unchecked_bytes < _CHECK_EVERY_BYTES:
            return
        self._unchecked_bytes = 0
        if _private_memory() > self._memory_limit:
            del self._encode  # the only way to free its cache
            self._load()


def _private_memory() -> int:
    """Return the bytes that this process has in memory, without shared memory and mapped files."""
    import psutil

    memory = psutil.Process().memory_info()
    return memory.rss - getattr(memory, "shared", 0)  # Only Linux reports the shared part.
