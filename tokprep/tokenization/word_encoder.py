"""Has the reference engine encode the words that the word cache lacks. That is most of the cache's time.

Passing each word through all of the tokenizer's steps is slow. There are two quicker ways. A word that no step would
change goes straight to the model. Other words go into one text, with a separator that shows where each one ends.
"""

import re
from itertools import chain, product
from string import ascii_letters
from typing import NamedTuple

import numpy as np

from tokprep.tables import Array
from tokprep.tokenization.engines import ReferenceEngine
from tokprep.tokenization.shapes import Spec
from tokprep.tokenization.word_shapes import SPACE_MARK, characters_of_plain_words, drops_white_space


class EncodedWords(NamedTuple):
    """The ids of some words, and the offset in them at which each word ends."""

    ids: Array
    ends: Array

    @classmethod
    def of(cls, word_ids: list[list[int]]) -> "EncodedWords":
        return cls(np.fromiter(chain.from_iterable(word_ids), np.uint32), np.cumsum(list(map(len, word_ids))))


class _Separator(NamedTuple):
    """A rare word that is one token."""

    text: bytes  # It has a line feed on each side.
    token_id: int


class WordEncoder:
    """Gives each of some words the ids that it has as a text of its own.

    Attributes:
        is_plain: Tells whether a word reaches the tokenizer's model as it is, but for a mark in place of its space.
    """

    def __init__(self, reference: ReferenceEngine, spec: Spec) -> None:
        self._reference = reference
        ignores_spacing = drops_white_space(spec["pre_tokenizer"])
        self._separator = self._find_separator() if ignores_spacing else None
        pattern = "(?!)"  # It never matches.
        if characters := characters_of_plain_words(spec):
            leading_space = "[ \n]" if ignores_spacing else " "
            pattern = f"{leading_space}[{re.escape(characters)}]+"
        self.is_plain = re.compile(pattern.encode()).fullmatch

    def encode_plain(self, words: list[bytes]) -> EncodedWords:
        """Encode words for which `is_plain` holds. They go straight to the model."""
        return EncodedWords.of(self._reference.encode_pieces([SPACE_MARK + word[1:].decode() for word in words]))

    def encode(self, words: list[bytes]) -> EncodedWords:
        """Encode any words. If the tokenizer allows it, they go into one text with a separator after each."""
        if self._separator:
            text = self._separator.text.join([*words, b""]).decode()
            ids = np.array(self._reference.encode_one(text), np.uint32)
            is_separator = ids == self._separator.token_id
            separators = np.flatnonzero(is_separator)
            if len(separators) == len(words):  # Otherwise one of the words has the separator's token.
                return EncodedWords(ids[~is_separator], separators - np.arange(len(words)))
        return EncodedWords.of(self._reference.encode_each([word.decode() for word in words]))

    def _find_separator(self) -> _Separator | None:
        """Return the pair of letters that has the highest id, as vocabularies list their rare tokens last."""
        texts = [f"\n{first}{second}\n" for first, second in product(ascii_letters, repeat=2)]
        encoded = zip(self._reference.encode_each(texts), texts, strict=True)
        single_tokens = [(ids[0], text) for ids, text in encoded if len(ids) == 1]
        if not single_tokens:
            return None
        token_id, text = max(single_tokens)
        return _Separator(text.encode(), token_id)
