"""The engines that turn UTF-8 into ids.

Each gives one flat array in which every document is followed by a spare slot, and the documents' lengths with that
slot. The slot usually becomes the EOS, at no cost.
"""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import msgspec
import numpy as np

from tokprep.errors import TokprepError, first_line
from tokprep.tables import Array
from tokprep.tokenization.resolved import Resolved

DOCUMENT_END = "\x1e\x00tokprep\x1f"
"""Joins documents. No end of it is also a beginning of it, so no text beside it can move a match."""

CACHE_BYTES = 300 << 20
"""How far gigatoken's cache of words may grow a process. It has no bound of its own."""

_SPARE = np.zeros(1, np.uint32)
_CHECK_EVERY_BYTES = 4 << 20


def definition(resolved: Resolved) -> bytes:
    """The tokenizer.json to encode with, in which the extra tokens are not special and so are always matched."""
    saved = (resolved.folder / "tokenizer.json").read_bytes()
    if not resolved.facts.extra_tokens:
        return saved
    spec = _open(saved)
    tokens = msgspec.json.decode(spec["added_tokens"])
    for token in tokens:
        token["special"] &= token["content"] not in resolved.facts.extra_tokens
    return msgspec.json.encode(spec | {"added_tokens": tokens})


def _open(json_object: bytes | msgspec.Raw) -> dict[str, Any]:
    """Parse one level of a JSON object, and leave the megabytes below it as they are."""
    return msgspec.json.decode(json_object, type=dict[str, msgspec.Raw])


class _Unigram(msgspec.Struct):
    vocab: list[tuple[str, float]]
    unk_id: int | None
    byte_fallback: bool


class ReferenceEngine:
    """What `AutoTokenizer` itself runs."""

    def __init__(self, resolved: Resolved, trust_remote_code: bool) -> None:
        self._facts = resolved.facts
        if self._facts.runs_transformers:
            self._auto = load_with_transformers(resolved, trust_remote_code)
        else:
            import tokenizers

            saved = definition(resolved)
            self._backend = tokenizers.Tokenizer.from_buffer(saved)
            self._backend.encode_special_tokens = self._facts.split_special_tokens
            if self._facts.correction == "scores":
                # The library's own parser can miss a score's last digit, and then breaks ties in another way.
                self._backend.model = tokenizers.models.BPE()  # frees the first model before the second is built
                model = msgspec.json.decode(_open(saved)["model"], type=_Unigram)
                self._backend.model = tokenizers.models.Unigram(model.vocab, model.unk_id, model.byte_fallback)

    def encode(self, texts: Sequence[bytes]) -> tuple[Array, Array]:
        documents = [[*self.encode_one(text.decode()), 0] for text in texts]
        lengths = np.array([len(document) for document in documents], np.int64)
        return np.fromiter(chain.from_iterable(documents), np.uint32, lengths.sum()), lengths

    def encode_one(self, text: str) -> list[int]:
        if self._facts.runs_transformers:
            return auto_ids(self._auto, text, split_special_tokens=self._facts.split_special_tokens)
        return self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids  # "fast": tracks no offsets

    def offsets(self, text: str) -> list[tuple[int, int]]:
        """Of each token, in characters."""
        if not self._facts.runs_transformers:
            return self._backend.encode(text, add_special_tokens=False).offsets
        if not hasattr(self._auto, "backend_tokenizer"):
            raise TokprepError(
                "This Python tokenizer does not tell where its tokens lie in a text, so no loss mask can be made. "
                "Set tokenizer.name to the path of a tokenizer.json, or set source.train_on=all."
            )
        options = {"add_special_tokens": False, "split_special_tokens": self._facts.split_special_tokens}
        return self._auto(text, return_offsets_mapping=True, verbose=False, **options)["offset_mapping"]


def auto_ids(auto: Any, text: str, *, split_special_tokens: bool) -> list[int]:
    return auto(text, add_special_tokens=False, split_special_tokens=split_special_tokens, verbose=False)["input_ids"]


def load_with_transformers(resolved: Resolved, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(resolved.folder, trust_remote_code=trust_remote_code)
    except (ValueError, OSError, ImportError) as error:
        raise TokprepError(
            f"Cannot load the tokenizer in {resolved.folder}: {first_line(error)}. "
            "If it comes with Python code that you trust, set tokenizer.trust_remote_code=true."
        ) from error


class FastEngine:
    """gigatoken. It is right only behind the guards of `Encoder`."""

    def __init__(self, resolved: Resolved) -> None:
        import psutil

        facts = resolved.facts
        spec = _open(definition(resolved))
        model = _open(spec["model"])
        self._size = facts.size
        self._byte_level = not msgspec.json.decode(model["byte_fallback"])
        # gigatoken has no switch for special tokens in text, but it cannot match what it does not know.
        added = msgspec.json.decode(spec["added_tokens"])
        added = [token for token in added if not (token["special"] and facts.split_special_tokens)]
        if self._byte_level:
            added.append({"id": facts.size, "content": DOCUMENT_END})
        if facts.missing_bytes:
            # It refuses a vocabulary that lacks a byte. Ids past the end stand in, and give such a document away.
            stand_ins = {char: facts.size + number for number, char in enumerate(facts.missing_bytes, 1)}
            model["vocab"] = msgspec.json.decode(model["vocab"]) | stand_ins
        self._json = msgspec.json.encode(spec | {"added_tokens": added, "model": model})
        self._load()
        self._process = psutil.Process()
        self._memory_limit = self._process.memory_info().rss + CACHE_BYTES
        self._unchecked_bytes = 0

    def encode(self, texts: Sequence[bytes], joined: bytes) -> tuple[Array, Array, Array]:
        """Also gives the documents whose ids are of no use. `joined` has `DOCUMENT_END` after each text."""
        self._bound_cache(len(joined))
        if self._byte_level:
            # An added token parts a text as surely as separate calls do, and spares a call for each document.
            ids = self._backend.encode(joined)
            marks = np.flatnonzero(ids >= self._size)
            if len(marks) == len(texts):
                return ids, np.diff(marks, prepend=-1), marks[:0]
        documents = list(map(self._backend.encode, texts))
        lengths = np.fromiter(map(len, documents), np.int64, len(documents)) + 1
        ids = np.concatenate([run for document in documents for run in (document, _SPARE)])
        return ids, lengths, np.searchsorted(np.cumsum(lengths), np.flatnonzero(ids >= self._size), "right")

    def _load(self) -> None:
        import gigatoken

        self._backend = gigatoken.Tokenizer.from_json(self._json).backend

    def _bound_cache(self, text_bytes: int) -> None:
        self._unchecked_bytes += text_bytes
        if self._unchecked_bytes < _CHECK_EVERY_BYTES:
            return
        self._unchecked_bytes = 0
        if self._process.memory_info().rss > self._memory_limit:
            del self._backend  # the only way to free its cache
            self._load()
            self._unchecked_bytes = -4 * _CHECK_EVERY_BYTES  # the allocator may keep the memory: do not reload for that
