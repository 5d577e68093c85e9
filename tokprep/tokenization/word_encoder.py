"""Has the reference engine encode the words that the word cache lacks. That is most of the cache's time.

A text for each word would take twice as long as one text of many words. The difficulty is to tell, in the ids of such a
text, where each word's ids are. There are two ways, and each notices when it fails.
"""

import re
from itertools import chain, product
from string import ascii_letters
from typing import NamedTuple

import numpy as np

from tokprep.tables import Array
from tokprep.tokenization.engines import ReferenceEngine
from tokprep.tokenization.shapes import Spec
from tokprep.tokenization.word_shapes import SPACE_MARK, characters_of_marked_words, drops_white_space


class EncodedWords(NamedTuple):
    """The ids of some words, and the offset in them at which each word ends."""

    ids: Array
    ends: Array


class _Separator(NamedTuple):
    """A rare word that is one token."""

    text: bytes  # It has a line feed on each side.
    token_id: int


class WordEncoder:
    """Gives each of some words the ids that it has as a text of its own.

    Attributes:
        is_marked: Tells whether a word's first token is sure to start with the space mark, as `▁sea` does.
    """

    def __init__(self, reference: ReferenceEngine, spec: Spec, vocabulary_size: int) -> None:
        self._reference = reference
        ignores_spacing = drops_white_space(spec["pre_tokenizer"])
        self._separator = self._find_separator() if ignores_spacing else None
        self._has_mark = np.zeros(vocabulary_size, bool)
        pattern = "(?!)"  # It never matches.
        if characters := characters_of_marked_words(spec):
            leading_space = "[ \n]" if ignores_spacing else " "
            pattern = f"{leading_space}[{re.escape(characters)}]+"
            vocabulary = spec["model"]["vocab"]
            self._has_mark[: len(vocabulary)] = [token.startswith(SPACE_MARK) for token, _score in vocabulary]
        self.is_marked = re.compile(pattern.encode()).fullmatch

    def encode_marked(self, words: list[bytes]) -> EncodedWords:
        """Encode words for which `is_marked` holds. If there are no more marks than words, each mark starts one."""
        ids = self._encode(b"".join(words))
        starts = np.flatnonzero(self._has_mark[ids])
        if len(starts) != len(words):
            return self.encode(words)
        return EncodedWords(ids, np.append(starts[1:], len(ids)))

    def encode(self, words: list[bytes]) -> EncodedWords:
        """Encode any words. If the tokenizer allows it, they go into one text with a separator after each."""
        if self._separator:
            ids = self._encode(self._separator.text.join([*words, b""]))
            is_separator = ids == self._separator.token_id
            separators = np.flatnonzero(is_separator)
            if len(separators) == len(words):  # Otherwise one of the words has the separator's token.
                return EncodedWords(ids[~is_separator], separators - np.arange(len(words)))
        word_ids = self._reference.encode_each([word.decode() for word in words])
        return EncodedWords(np.fromiter(chain.from_iterable(word_ids), np.uint32), np.cumsum(list(map(len, word_ids))))

    def _encode(self, text: bytes) -> Array:
        return np.array(self._reference.encode_one(text.decode()), np.uint32)

    def _find_separator(self) -> _Separator | None:
        """Return the pair of letters that has the highest id, as vocabularies list their rare tokens last."""
        texts = [f"\n{first}{second}\n" for first, second in product(ascii_letters, repeat=2)]
        encoded = zip(self._reference.encode_each(texts), texts, strict=True)
        single_tokens = [(ids[0], text) for ids, text in encoded if len(ids) == 1]
        if not single_tokens:
            return None
        token_id, text = max(single_tokens)
        return _Separator(text.encode(), token_id)
