"""The reference engine, which decides what the right ids are, and helpers that read a tokenizer.json for any engine.

Every engine returns one flat array in which each document is followed by a *spare slot*, and the documents' lengths
with that slot. The slot usually becomes the EOS, so adding that copies nothing.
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

SENTENCEPIECE_FILE = "sentencepiece.bin"
"""The name of a saved SentencePiece model. Under its usual name, transformers would try to load it."""

_TO_LATIN_1 = {ord(char): byte for byte, char in enumerate(byte_alphabet())}


class ReferenceEngine:
    """Encodes with what `AutoTokenizer` itself runs, or with the library that a native file is for."""

    def __init__(self, resolved: Resolved, trust_remote_code: bool) -> None:
        self._resolved = resolved
        self._facts = resolved.facts
        if self._facts.runs_transformers:
            self._auto = load_with_transformers(resolved, trust_remote_code)
        self._native = _NativeEngine(resolved) if self._facts.library else None

    def encode(self, texts: Sequence[bytes]) -> tuple[Array, Array]:
        """Return the ids of all texts, with a spare slot after each, and their lengths."""
        documents = [[*self.encode_one(text.decode()), 0] for text in texts]
        lengths = np.array([len(document) for document in documents], np.int64)
        return np.fromiter(chain.from_iterable(documents), np.uint32, lengths.sum()), lengths

    def encode_one(self, text: str) -> list[int]:
        """Return the ids of one text, without a spare slot."""
        if self._native:
            return self._native.encode(text)
        if self._facts.runs_transformers:
            return auto_ids(self._auto, text, split_special_tokens=self._facts.split_special_tokens)
        return self.encode_each([text])[0]

    def encode_each(self, texts: list[str]) -> list[list[int]]:
        """Return the ids of each text, in one call to `tokenizers`. The tokenizer must need no other library."""
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)  # It tracks no offsets.
        return [encoding.ids for encoding in encodings]

    def encode_pieces(self, pieces: list[str]) -> list[list[int]]:
        """Return the ids of each piece from the tokenizer's model alone, which neither normalizes nor splits it."""
        tokenize = self._backend.model.tokenize
        return [[token.id for token in tokenize(piece)] for piece in pieces]

    def offsets(self, text: str) -> list[tuple[int, int]]:
        """Return where each token of a text starts and ends, in characters."""
        if not self._facts.runs_transformers:
            encoding = self._backend.encode(text, add_special_tokens=False)
            if self._native and encoding.ids != self._native.encode(text):
                raise TokprepError(
                    f"{self._facts.library} does not tell where its tokens lie in {text[:40]!a}, so no loss mask can "
                    "be made. Set tokenizer.name to the model's Hub id or tokenizer.json, or set source.train_on=all."
                )
            return encoding.offsets
        if not hasattr(self._auto, "backend_tokenizer"):
            raise TokprepError(
                "This Python tokenizer does not tell where its tokens lie in a text, so no loss mask can be made. "
                "Set tokenizer.name to the path of a tokenizer.json, or set source.train_on=all."
            )
        options = {"add_special_tokens": False, "split_special_tokens": self._facts.split_special_tokens}
        return self._auto(text, return_offsets_mapping=True, verbose=False, **options)["offset_mapping"]

    @property
    def _backend(self) -> Any:
        """The `tokenizers.Tokenizer`. Engines share it, so each sets it up again before use."""
        backend = _backend_of(self._resolved)
        backend.encode_special_tokens = self._facts.split_special_tokens
        return backend


def load_before_fork(resolved: Resolved) -> None:
    """Load the reference engine's vocabulary, so that processes which are forked later share one copy of it.

    This is only for `tokenizers`, which starts no thread until it encodes.
    """
    if not (resolved.facts.runs_transformers or resolved.facts.library):
        _backend_of(resolved)


def _backend_of(resolved: Resolved) -> Any:
    facts = resolved.facts
    return _load_backend(resolved.folder, facts.hash, tuple(facts.extra_tokens), facts.correction == "scores")


class _Unigram(msgspec.Struct):
    vocab: list[tuple[str, float]]
    unk_id: int | None
    byte_fallback: bool


@lru_cache(1)
def _load_backend(folder: Path, _hash: str, extra_tokens: tuple[str, ...], corrects_scores: bool) -> Any:
    """Load a `tokenizers.Tokenizer`. It is cached, because a large one takes a second and 150 MB."""
    import tokenizers

    content = _definition(folder, extra_tokens)
    if not corrects_scores:
        return tokenizers.Tokenizer.from_buffer(content)

    # The library's own parser can miss a score's last digit, and then breaks ties in another way. So it gets the other
    # parts with a stand-in for the model, which gives each added token its id.
    parts = parse_top_level(content)
    added_ids = {token["content"]: token["id"] for token in msgspec.json.decode(parts["added_tokens"])}
    stand_in = {"type": "WordLevel", "vocab": added_ids, "unk_token": ""}
    backend = tokenizers.Tokenizer.from_buffer(msgspec.json.encode(parts | {"model": stand_in}))
    model = msgspec.json.decode(parts["model"], type=_Unigram)
    backend.model = tokenizers.models.Unigram(model.vocab, model.unk_id, model.byte_fallback)
    return backend


def load_with_transformers(resolved: Resolved, trust_remote_code: bool) -> Any:
    """Load a saved tokenizer with `AutoTokenizer`. Importing that takes seconds."""
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(resolved.folder, trust_remote_code=trust_remote_code)
    except (ValueError, OSError, ImportError) as error:
        raise TokprepError(
            f"Cannot load the tokenizer in {resolved.folder}: {first_line(error)}. "
            "If it comes with Python code that you trust, set tokenizer.trust_remote_code=true."
        ) from error


def auto_ids(auto: Any, text: str, *, split_special_tokens: bool) -> list[int]:
    """Encode a text with a tokenizer of transformers, without BOS and EOS."""
    return auto(text, add_special_tokens=False, split_special_tokens=split_special_tokens, verbose=False)["input_ids"]


class _Model(msgspec.Struct):
    vocab: Any


class _TokenizerJson(msgspec.Struct):
    added_tokens: list[dict[str, Any]]
    model: _Model


class _NativeEngine:
    """Encodes with tiktoken or sentencepiece.

    Neither knows the tokens that a job adds. So the text is split at those, and the library encodes the pieces.
    """

    def __init__(self, resolved: Resolved) -> None:
        facts = resolved.facts
        saved = msgspec.json.decode((resolved.folder / "tokenizer.json").read_bytes(), type=_TokenizerJson)
        self._special_ids = {token["content"]: token["id"] for token in saved.added_tokens if token["special"]}
        if facts.pattern:
            ordinary = {token: rank for token, rank in saved.model.vocab.items() if token not in self._special_ids}
            self._encode = tiktoken_encoder(facts.pattern, ordinary)
        else:
            processor = import_optional("sentencepiece", "sentencepiece").SentencePieceProcessor
            self._encode = processor(model_file=str(resolved.folder / SENTENCEPIECE_FILE)).encode
        matched = facts.extra_tokens if facts.split_special_tokens else list(self._special_ids)
        alternatives = "|".join(map(re.escape, sorted(matched, key=len, reverse=True)))
        self._added_token = re.compile(f"({alternatives or '(?!)'})")  # The second pattern never matches.

    def encode(self, text: str) -> list[int]:
        ids: list[int] = []
        for index, piece in enumerate(self._added_token.split(text)):
            is_added_token = index % 2 == 1
            try:
                ids += [self._special_ids[piece]] if is_added_token else self._encode(piece)
            except ValueError as error:
                raise TokprepError(
                    f"The tokenizer's library cannot encode the text that starts with {piece[:40]!a}: "
                    f"{first_line(error)}. Take that document out of the input."
                ) from None
        return ids


def tiktoken_encoder(pattern: str, vocabulary: Mapping[str, int]) -> Callable[[str], list[int]]:
    """Return tiktoken's `encode` for a byte-level vocabulary, whose ids serve as the ranks of its merges."""
    ranks = {token.translate(_TO_LATIN_1).encode("latin-1"): rank for token, rank in vocabulary.items()}
    tiktoken = import_optional("tiktoken", "tiktoken")
    return tiktoken.Encoding("", pat_str=pattern, mergeable_ranks=ranks, special_tokens={}).encode


def import_optional(module: str, extra: str) -> ModuleType:
    """Import a module, or say which extra of tokprep installs it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise TokprepError(
            f"A {extra} file needs a library that is not installed ({first_line(error)}). "
            f"Run pip install 'tokprep[{extra}]', or pip install -e '.[{extra}]' in a checkout."
        ) from None


def definition(resolved: Resolved) -> bytes:
    """Return the tokenizer.json to encode with. Its extra tokens are not special, so they are always matched."""
    return _definition(resolved.folder, resolved.facts.extra_tokens)


def _definition(folder: Path, extra_tokens: Sequence[str]) -> bytes:
    content = (folder / "tokenizer.json").read_bytes()
    if not extra_tokens:
        return content
    parts = parse_top_level(content)
    added_tokens = msgspec.json.decode(parts["added_tokens"])
    for token in added_tokens:
        if token["content"] in extra_tokens:
            token["special"] = False
    return msgspec.json.encode(parts | {"added_tokens": added_tokens})


def parse_top_level(json_object: bytes | msgspec.Raw) -> dict[str, Any]:
    """Parse one level of a JSON object. Its values, which may have megabytes, stay `msgspec.Raw`."""
    return msgspec.json.decode(json_object, type=dict[str, msgspec.Raw])


def parse_except_merges(content: bytes) -> dict[str, Any]:
    """Parse a tokenizer.json. Its merges are most of it, and stay `msgspec.Raw`."""
    parts = parse_top_level(content)
    model = {
        key: part if key == "merges" else msgspec.json.decode(part)
        for key, part in parse_top_level(parts.pop("model")).items()
    }
    return {key: msgspec.json.decode(part) for key, part in parts.items()} | {"model": model}
