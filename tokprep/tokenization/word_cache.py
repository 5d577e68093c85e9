"""A fast engine for tokenizers that encode each word by itself, as most Unigram and WordPiece tokenizers do.

It cuts texts into words, has the reference engine encode each distinct word once, and remembers the ids. A *word* here
starts with the white space or sign before it, so the reference engine sees it as it stands in the text.
`word_shapes.py` says which tokenizers allow this. The ids are right only behind the guards of `Encoder`.
"""

from collections.abc import Callable, Sequence
from itertools import repeat
from typing import TYPE_CHECKING

import numpy as np

from tokprep.tables import Array
from tokprep.tokenization.engines import ReferenceEngine, definition, parse_except_merges
from tokprep.tokenization.fast import CACHE_BYTES, FastResult
from tokprep.tokenization.resolved import Resolved
from tokprep.tokenization.word_encoder import EncodedWords, WordEncoder
from tokprep.tokenization.word_shapes import drops_white_space, punctuation_that_starts_words

if TYPE_CHECKING:
    import pyarrow as pa

_ID_BYTES = 4
_ENTRY_BYTES = 140  # What Python needs for a cached word, beside its bytes and its ids.
_WORDS_PER_CALL = 128  # The reference engine gets this many new words at a time.
_UNKNOWN = -1
_SPACE = ord(" ")
_DELETE = 0x7F

_FindCuts = Callable[[bytes], Array]
"""Given UTF-8, mark each byte at which a word starts."""


class WordCache:
    """Encodes texts word by word, with a cache in front of the reference engine.

    Once the cache is over `cache_bytes`, it starts again from nothing. The frequent words are soon back in it.
    """

    def __init__(self, resolved: Resolved, cache_bytes: int = CACHE_BYTES) -> None:
        spec = parse_except_merges(definition(resolved))
        self._encoder = WordEncoder(ReferenceEngine(resolved, trust_remote_code=False), spec)
        self._find_cuts: _FindCuts = _at_first_spaces
        if drops_white_space(spec["pre_tokenizer"]):
            # Such a tokenizer ends a word at every space and line feed. Cuts at signs too leave fewer distinct words.
            self._find_cuts = _at_any_of(" \n" + punctuation_that_starts_words(spec))
        self._cache_bytes = cache_bytes
        self._known = _KnownWords()

    def encode(self, texts: Sequence[bytes], _joined: bytes = b"") -> FastResult:
        """Encode texts, none of which may be empty."""
        joined = b"".join(texts)
        text_edges = np.cumsum([0, *map(len, texts)])
        is_word_edge = np.append(self._find_cuts(joined), True)
        is_word_edge[text_edges] = True
        word_edges = np.flatnonzero(is_word_edge)  # These are byte offsets. `id_edges` has the same edges in `ids`.

        # Arrow finds the distinct words, so that Python has to look up each only once.
        words = _binary_array(joined, word_edges).dictionary_encode()
        numbers = self._look_up(words.dictionary.to_pylist())
        ids, id_edges = self._known.ids_of(numbers[np.frombuffer(words.indices.buffers()[1], np.int32, len(words))])
        if self._known.size_bytes > self._cache_bytes:
            self._known = _KnownWords()

        document_edges = id_edges[word_edges.searchsorted(text_edges)]
        with_spare_slots = np.insert(ids, document_edges[1:], 0)
        return FastResult(with_spare_slots, np.diff(document_edges) + 1, failed=np.empty(0, np.int64))

    def _look_up(self, words: list[bytes]) -> Array:
        """Return the number in the cache of each of some distinct words. Those that it lacks are encoded and added."""
        numbers = self._known.numbers_of(words)
        unknown = np.flatnonzero(numbers == _UNKNOWN)
        is_plain = np.array([bool(self._encoder.is_plain(words[index])) for index in unknown.tolist()], bool)
        groups = [(unknown[is_plain], self._encoder.encode_plain), (unknown[~is_plain], self._encoder.encode)]
        for group, encode in groups:
            for start in range(0, len(group), _WORDS_PER_CALL):
                indexes = group[start : start + _WORDS_PER_CALL]
                new_words = [words[index] for index in indexes.tolist()]
                numbers[indexes] = self._known.add(new_words, encode(new_words))
        return numbers


class _KnownWords:
    """Words and their ids. The words are numbered in the order in which they were added."""

    def __init__(self) -> None:
        self.size_bytes = 0
        self._numbers: dict[bytes, int] = {}
        self._ids = bytearray()  # Those of all words, as uint32.
        self._edges = bytearray(np.int64(0).tobytes())  # Where each word starts in `_ids` and the last ends, as int64.

    def numbers_of(self, words: list[bytes]) -> Array:
        """Return the number of each word, or `_UNKNOWN`."""
        return np.fromiter(map(self._numbers.get, words, repeat(_UNKNOWN)), np.int64, len(words))

    def add(self, words: list[bytes], encoded: EncodedWords) -> range:
        """Add new words, and return their numbers."""
        numbers = range(len(self._numbers), len(self._numbers) + len(words))
        self._numbers.update(zip(words, numbers, strict=True))
        self._edges += (len(self._ids) + encoded.ends * _ID_BYTES).tobytes()
        self._ids += encoded.ids.tobytes()
        self.size_bytes += sum(map(len, words)) + encoded.ids.nbytes + _ENTRY_BYTES * len(words)
        return numbers

    def ids_of(self, numbers: Array) -> tuple[Array, Array]:
        """Return the ids of a sequence of words, and the offsets at which each word starts and the last one ends."""
        import pyarrow as pa

        indexes = pa.Array.from_buffers(pa.int64(), len(numbers), [None, pa.py_buffer(numbers)])
        _, byte_edges, ids = _binary_array(self._ids, np.frombuffer(self._edges, np.int64)).take(indexes).buffers()
        edges = np.frombuffer(byte_edges, np.int64, len(numbers) + 1) // _ID_BYTES
        return np.frombuffer(ids, np.uint32, edges[-1]), edges


def _at_any_of(characters: str) -> _FindCuts:
    """Return a function that marks each of some ASCII characters."""
    table = bytes(chr(byte) in characters for byte in range(256))
    return lambda text: np.frombuffer(text.translate(table), bool)


def _at_first_spaces(text: bytes) -> Array:
    """Mark each space that follows neither a space nor a control character.

    A tokenizer that keeps white space may shorten a run of it, or make one token of it. So a run has to stay whole.
    """
    current = np.frombuffer(text, np.uint8)
    previous = np.roll(current, 1)
    return (current == _SPACE) & (previous > _SPACE) & (previous != _DELETE)


def _binary_array(data: bytes | bytearray, edges: Array) -> "pa.Array":
    """View bytes as an Arrow array of the pieces between `edges`. `pa.array` would copy them, and import pandas."""
    import pyarrow as pa

    return pa.Array.from_buffers(pa.large_binary(), len(edges) - 1, [None, pa.py_buffer(edges), pa.py_buffer(data)])
