"""The reference engine, which decides what the right ids are.

An engine gives one flat array in which every document is followed by a spare slot, and the documents' lengths with that
slot. The slot usually becomes the EOS, at no cost.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from tokprep.errors import TokprepError, first_line
from tokprep.tables import Array
from tokprep.tokenization.libraries import Library
from tokprep.tokenization.resolved import Resolved


def definition(resolved: Resolved) -> bytes:
    """The tokenizer.json to encode with, in which the extra tokens are not special and so are always matched."""
    return _definition(resolved.folder, resolved.facts.extra_tokens)


def _definition(folder: Path, extra_tokens: Sequence[str]) -> bytes:
    saved = (folder / "tokenizer.json").read_bytes()
    if not extra_tokens:
        return saved
    spec = open_json(saved)
    tokens = msgspec.json.decode(spec["added_tokens"])
    for token in tokens:
        token["special"] &= token["content"] not in extra_tokens
    return msgspec.json.encode(spec | {"added_tokens": tokens})


def open_json(json_object: bytes | msgspec.Raw) -> dict[str, Any]:
    """Parse one level of a JSON object, and leave the megabytes below it as they are."""
    return msgspec.json.decode(json_object, type=dict[str, msgspec.Raw])


def parsed_but_for_merges(saved: bytes) -> dict[str, Any]:
    """A tokenizer.json. Its merges are most of it, and stay `msgspec.Raw`."""
    parts = open_json(saved)
    model = {
        key: part if key == "merges" else msgspec.json.decode(part)
        for key, part in open_json(parts.pop("model")).items()
    }
    return {key: msgspec.json.decode(part) for key, part in parts.items()} | {"model": model}


class _Unigram(msgspec.Struct):
    vocab: list[tuple[str, float]]
    unk_id: int | None
    byte_fallback: bool


@lru_cache(1)
def _load_backend(folder: Path, _hash: str, extra_tokens: tuple[str, ...], corrects_scores: bool) -> Any:
    """Kept, as a large one takes a second and 150 MB, and serves whether or not special tokens are matched."""
    import tokenizers

    saved = _definition(folder, extra_tokens)
    backend = tokenizers.Tokenizer.from_buffer(saved)
    if corrects_scores:
        # The library's own parser can miss a score's last digit, and then breaks ties in another way.
        backend.model = tokenizers.models.BPE()  # frees the first model before the second is built
        model = msgspec.json.decode(open_json(saved)["model"], type=_Unigram)
        backend.model = tokenizers.models.Unigram(model.vocab, model.unk_id, model.byte_fallback)
    return backend


class ReferenceEngine:
    """What `AutoTokenizer` itself runs, or the library of a native file."""

    def __init__(self, resolved: Resolved, trust_remote_code: bool) -> None:
        self._folder, self._facts = resolved.folder, resolved.facts
        if self._facts.runs_transformers:
            self._auto = load_with_transformers(resolved, trust_remote_code)
        self._library = Library(resolved) if self._facts.library else None

    @property
    def _backend(self) -> Any:
        facts = self._facts
        extra_tokens, corrects_scores = tuple(facts.extra_tokens), facts.correction == "scores"
        backend = _load_backend(self._folder, facts.hash, extra_tokens, corrects_scores)
        backend.encode_special_tokens = facts.split_special_tokens
        return backend

    def encode(self, texts: Sequence[bytes]) -> tuple[Array, Array]:
        documents = [[*self.encode_one(text.decode()), 0] for text in texts]
        lengths = np.array([len(document) for document in documents], np.int64)
        return np.fromiter(chain.from_iterable(documents), np.uint32, lengths.sum()), lengths

    def encode_one(self, text: str) -> list[int]:
        if self._library:
            return self._library.encode(text)
        if self._facts.runs_transformers:
            return auto_ids(self._auto, text, split_special_tokens=self._facts.split_special_tokens)
        return self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids  # "fast": tracks no offsets

    def offsets(self, text: str) -> list[tuple[int, int]]:
        """Of each token, in characters."""
        if not self._facts.runs_transformers:
            found = self._backend.encode(text, add_special_tokens=False)
            if self._library and found.ids != self._library.encode(text):
                raise TokprepError(
                    f"{self._facts.library} does not tell where its tokens lie in {text[:40]!a}, so no loss mask can "
                    "be made. Set tokenizer.name to the model's Hub id or tokenizer.json, or set source.train_on=all."
                )
            return found.offsets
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
