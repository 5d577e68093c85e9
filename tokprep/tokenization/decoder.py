"""From ids back to text, as `AutoTokenizer.decode` does it."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

import numpy as np

from tokprep.batch import cut_into_lists
from tokprep.tables import Array
from tokprep.tokenization.engines import load_with_transformers
from tokprep.tokenization.resolved import Resolved
from tokprep.tokenization.shapes import byte_alphabet

_BYTE_OF = {char: byte for byte, char in enumerate(byte_alphabet())}


class Decoder:
    def __init__(self, resolved: Resolved, trust_remote_code: bool = False) -> None:
        self._size, self._byte_level = resolved.facts.size, None
        if resolved.facts.needs_transformers or resolved.facts.cleans_up_spaces:
            self._decode = load_with_transformers(resolved, trust_remote_code).batch_decode
        else:
            import tokenizers

            backend = tokenizers.Tokenizer.from_file(str(resolved.folder / "tokenizer.json"))
            self._decode = backend.decode_batch
            if isinstance(backend.decoder, tokenizers.decoders.ByteLevel):
                self._byte_level = backend

    def decode(self, sequences: Sequence[Sequence[int]], *, skip_special_tokens: bool = False) -> list[str]:
        return self._decode(sequences, skip_special_tokens=skip_special_tokens)

    def for_rows(self) -> Callable[[Array, Array], list[str]]:
        """A function from ids and the rows' offsets in them to texts without special tokens. Threads may share it."""
        return _ByteTable(self._byte_level, self._size).decode if self._byte_level else self._decode_rows

    def _decode_rows(self, ids: Array, offsets: Array) -> list[str]:
        return self.decode(cut_into_lists(ids, offsets), skip_special_tokens=True)


class _ByteTable:
    """A byte-level decoder only joins each token's bytes. Arrow does that many times as fast."""

    def __init__(self, backend: Any, size: int) -> None:
        import pyarrow as pa

        # A token decoded alone shows its bytes, unless they are only part of a character.
        alone = backend.decode_batch([[token] for token in range(size)], skip_special_tokens=True)
        spellings = [
            _bytes_of(backend.id_to_token(token)) if "\ufffd" in text else text.encode()
            for token, text in enumerate(alone)
        ]
        offsets = np.cumsum([0, *map(len, spellings)], dtype=np.int64)
        # From buffers, because `pa.array` imports pandas, which takes longer than a shard does.
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(spellings))]
        self._table = pa.Array.from_buffers(pa.large_binary(), size, buffers)

    def decode(self, ids: Array, offsets: Array) -> list[str]:
        import pyarrow as pa

        places = pa.Array.from_buffers(pa.from_numpy_dtype(ids.dtype), len(ids), [None, pa.py_buffer(ids)])
        _, ends, data = self._table.take(places).buffers()
        view, edges = memoryview(data), np.frombuffer(ends, np.int64)[offsets].tolist()
        return [str(view[start:stop], errors="replace") for start, stop in pairwise(edges)]


def _bytes_of(token: str) -> bytes:
    """An added token need not be written in the byte alphabet, and then it stands for itself."""
    with suppress(KeyError):
        return bytes(_BYTE_OF[char] for char in token)
    return token.encode()
