"""The fast engines for BPE, gigatoken and fastokens. Their ids are right only behind the guards of `Encoder`.

To add such a library, give it a function in `LOADERS`, and list in `shapes.py` the tokenizers that it may take.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import msgspec
import numpy as np

from tokprep.tables import Array
from tokprep.tokenization.engines import definition, parse_top_level
from tokprep.tokenization.patterns import simplified, stays_whole
from tokprep.tokenization.resolved import Resolved
from tokprep.tokenization.shapes import DOCUMENT_END, Spec, is_byte_level, steps_of

Encode = Callable[[bytes], Array]
"""A function from UTF-8 to ids. It raises ValueError for a text that it cannot encode."""

CACHE_BYTES = 300 << 20
"""How much an engine's cache of words may add to a process. gigatoken's has no limit of its own."""

_SPARE_SLOT = np.zeros(1, np.uint32)
_CHECK_EVERY_BYTES = 4 << 20
_NO_FLAGS = dict.fromkeys(("special", "normalized", "single_word", "lstrip", "rstrip"), False)


def _load_gigatoken(spec: Spec) -> Encode:
    import gigatoken

    return gigatoken.Tokenizer.from_json(msgspec.json.encode(spec)).backend.encode


def _load_fastokens(spec: Spec) -> Encode:
    import fastokens

    model = dict(spec["model"])
    vocabulary = _parse_if_raw(model["vocab"])
    unused_ids = set(range(max(vocabulary.values()))) - set(vocabulary.values())  # fastokens refuses such gaps.
    model["vocab"] = vocabulary | {f"\0{token_id}": token_id for token_id in unused_ids}

    pre_tokenizer = spec["pre_tokenizer"]
    steps = steps_of(pre_tokenizer)
    if steps[-1]["type"] != "ByteLevel":
        model["merges"] = [pair for pair in _parse_if_raw(model["merges"]) if stays_whole("".join(pair), steps)]
    if len(steps) > 1:
        pre_tokenizer = {"type": "Sequence", "pretokenizers": simplified(steps)}

    spec = spec | {"model": model, "pre_tokenizer": pre_tokenizer, "post_processor": None, "decoder": None}
    with _on_one_core():
        backend = fastokens.Tokenizer.from_json_str(msgspec.json.encode(spec).decode())
    return lambda text: np.frombuffer(backend.encode_batch_flat([text.decode()])[0], np.uint32).copy()


def _parse_if_raw(part: Any) -> Any:
    return msgspec.json.decode(part) if isinstance(part, msgspec.Raw) else part


@contextmanager
def _on_one_core() -> Iterator[None]:
    """Show fastokens only one core while it loads. It starts a thread for each, and each has a worker already."""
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


LOADERS: dict[str, Callable[[Spec], Encode]] = {"gigatoken": _load_gigatoken, "fastokens": _load_fastokens}
"""The function that loads each library. It takes the parts of a tokenizer.json."""


class FastResult(NamedTuple):
    """The ids and lengths of some texts, with spare slots as `ReferenceEngine` gives them."""

    ids: Array
    lengths: Array
    failed: Array  # The indexes of the texts that the engine could not encode. Their ids are meaningless.


class BpeEngine:
    """Runs gigatoken or fastokens, whichever the resolver has chosen.

    Ids beyond the vocabulary are signals. The first one ends a document, and any other means that encoding failed.
    """

    def __init__(self, resolved: Resolved, cache_bytes: int = CACHE_BYTES) -> None:
        facts = resolved.facts
        spec = parse_top_level(definition(resolved))
        model = parse_top_level(spec["model"])
        pre_tokenizer = msgspec.json.decode(spec["pre_tokenizer"])
        self._name = facts.fast_engine
        self._vocabulary_size = facts.size
        self._is_byte_level = is_byte_level(pre_tokenizer)

        added_tokens = msgspec.json.decode(spec["added_tokens"])
        if facts.split_special_tokens:
            # gigatoken has no switch for this, but an engine cannot match a token that it does not know.
            added_tokens = [token for token in added_tokens if not token["special"]]
        if self._is_byte_level:
            # Texts are encoded as one string, and this token marks where each ends.
            added_tokens.append({"id": facts.size, "content": DOCUMENT_END, **_NO_FLAGS})
            model["byte_fallback"] = False  # A byte that the vocabulary lacks has to get its failure id, below.
        if facts.missing_bytes:
            # The engines refuse a vocabulary that lacks a byte, so each such byte gets an id that signals failure.
            failure_ids = {char: facts.size + number for number, char in enumerate(facts.missing_bytes, 1)}
            model["vocab"] = msgspec.json.decode(model["vocab"]) | failure_ids

        self._spec = spec | {"added_tokens": added_tokens, "model": model, "pre_tokenizer": pre_tokenizer}
        self._cache_bytes = cache_bytes
        self._unchecked_bytes = 0
        self._load()

    def encode(self, texts: Sequence[bytes], joined: bytes) -> FastResult:
        """Encode texts. `joined` has the same texts, with `DOCUMENT_END` after each."""
        self._bound_cache(len(joined))
        if self._is_byte_level:
            # An added token separates texts as surely as separate calls do, and saves a call for each document.
            ids = self._try_to_encode(joined)
            signals = np.flatnonzero(ids >= self._vocabulary_size)
            all_are_document_ends = len(signals) == len(texts) and ids[-1] == self._vocabulary_size
            if all_are_document_ends:
                return FastResult(ids, np.diff(signals, prepend=-1), failed=np.empty(0, np.int64))

        documents = list(map(self._try_to_encode, texts))
        lengths = np.fromiter(map(len, documents), np.int64, len(documents)) + 1
        ids = np.concatenate([piece for document in documents for piece in (document, _SPARE_SLOT)])
        signals = np.flatnonzero(ids >= self._vocabulary_size)
        return FastResult(ids, lengths, failed=np.searchsorted(np.cumsum(lengths), signals, "right"))

    def _try_to_encode(self, text: bytes) -> Array:
        try:
            return self._encode(text)
        except ValueError:  # A pattern can run out of stack on a very long word.
            return np.array([self._vocabulary_size + 1], np.uint32)

    def _load(self) -> None:
        self._encode = LOADERS[self._name](self._spec)
        self._memory_limit = _private_memory() + self._cache_bytes

    def _bound_cache(self, text_bytes: int) -> None:
        """Load the engine again if the process has grown too much. That is the only way to free its cache."""
        self._unchecked_bytes += text_bytes
        if self._unchecked_bytes < _CHECK_EVERY_BYTES:
            return
        self._unchecked_bytes = 0
        if _private_memory() > self._memory_limit:
            del self._encode
            self._load()


def _private_memory() -> int:
    """Return the bytes that this process has in memory, without shared memory and mapped files."""
    import psutil

    memory = psutil.Process().memory_info()
    return memory.rss - getattr(memory, "shared", 0)  # Only Linux reports the shared part.
