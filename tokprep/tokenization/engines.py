"""The reference engine, which decides what the right ids are.

An engine gives one flat array in which every document is followed by a spare slot, and the documents' lengths with that
slot. The slot usually becomes the EOS, at no cost.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from importlib import import_module
from itertools import chain
from pathlib import Path
from types import ModuleType
from typing import Any

import msgspec
import numpy as np

from tokprep.errors import TokprepError, first_line
from tokprep.tables import Array
from tokprep.tokenization.resolved import Resolved
from tokprep.tokenization.shapes import byte_alphabet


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


SENTENCEPIECE_FILE = "sentencepiece.bin"
"""Under its usual name, transformers would look into it."""

_TO_LATIN_1 = {ord(char): byte for byte, char in enumerate(byte_alphabet())}


def imported(module: str, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError as error:
        raise TokprepError(
            f"A {extra} file needs a library that is not installed ({first_line(error)}). "
            f"Run pip install 'tokprep[{extra}]', or pip install -e '.[{extra}]' in a checkout."
        ) from None


def tiktoken_encoder(pattern: str, vocabulary: Mapping[str, int]) -> Callable[[str], list[int]]:
    """The ids of a byte-level vocabulary are its ranks."""
    ranks = {token.translate(_TO_LATIN_1).encode("latin-1"): rank for token, rank in vocabulary.items()}
    return (
        imported("tiktoken", "tiktoken").Encoding("", pat_str=pattern, mergeable_ranks=ranks, special_tokens={}).encode
    )


class _Model(msgspec.Struct):
    vocab: Any


class _Saved(msgspec.Struct):
    added_tokens: list[dict[str, Any]]
    model: _Model


class Library:
    """Neither library knows the tokens that a job adds, so the text is cut at those, and it encodes the rest."""

    def __init__(self, resolved: Resolved) -> None:
        facts = resolved.facts
        saved = msgspec.json.decode((resolved.folder / "tokenizer.json").read_bytes(), type=_Saved)
        self._ids = {token["content"]: token["id"] for token in saved.added_tokens if token["special"]}
        if facts.pattern:
            ordinary = {token: rank for token, rank in saved.model.vocab.items() if token not in self._ids}
            self._encode = tiktoken_encoder(facts.pattern, ordinary)
        else:
            processor = imported("sentencepiece", "sentencepiece").SentencePieceProcessor
            self._encode = processor(model_file=str(resolved.folder / SENTENCEPIECE_FILE)).encode
        matched = sorted(facts.extra_tokens if facts.split_special_tokens else self._ids, key=len, reverse=True)
        self._cut = re.compile(f"({'|'.join(map(re.escape, matched)) or '(?!)'})").split

    def encode(self, text: str) -> list[int]:
        ids: list[int] = []
        for place, piece in enumerate(self._cut(text)):
            try:
                ids += [self._ids[piece]] if place % 2 else self._encode(piece)
            except ValueError as error:
                raise TokprepError(
                    f"The tokenizer's library cannot encode the text that starts with {piece[:40]!a}: "
                    f"{first_line(error)}. Take that document out of the input."
                ) from None
        return ids
