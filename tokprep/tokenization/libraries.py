"""sentencepiece and tiktoken, as the reference engines for their own files."""

import re
from collections.abc import Callable, Mapping
from importlib import import_module
from types import ModuleType
from typing import Any

import msgspec

from tokprep.errors import TokprepError, first_line
from tokprep.tokenization.resolved import Resolved
from tokprep.tokenization.shapes import byte_alphabet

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
