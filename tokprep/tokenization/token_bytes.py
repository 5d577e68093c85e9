"""The bytes that each token stands for. Joining them is many times as fast as a tokenizer's own decoder.

Searching an output uses them, and so does finding the tokens that lie in a reply.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import msgspec
import numpy as np

from tokprep.tables import Array
from tokprep.tokenization.engines import definition, load_with_transformers, parse_top_level
from tokprep.tokenization.resolved import Resolved
from tokprep.tokenization.shapes import byte_alphabet, is_byte_level, steps_of

_BYTE_OF = {char: byte for byte, char in enumerate(byte_alphabet())}
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")


class ByteTable:
    """A table from each id to its bytes."""

    def __init__(self, texts: Sequence[str], token_of: Callable[[int], str]) -> None:
        """`texts` has each id decoded. Where that is only part of a character, the bytes come from `token_of`."""
        import pyarrow as pa

        token_bytes = [
            _bytes_of(token_of(token_id), text) if "\ufffd" in text else text.encode()
            for token_id, text in enumerate(texts)
        ]
        offsets = np.cumsum([0, *map(len, token_bytes)], dtype=np.int64)
        # It is made from buffers because `pa.array` imports pandas, which takes longer than a shard does.
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(token_bytes))]
        self._table = pa.Array.from_buffers(pa.large_binary(), len(texts), buffers)

    def join(self, ids: Array) -> tuple[Array, Array]:
        """Return the bytes of some ids, and the offsets at which each token starts and the last one ends."""
        import pyarrow as pa

        if not len(ids):
            return np.empty(0, np.uint8), np.zeros(1, np.int64)
        indexes = pa.Array.from_buffers(pa.from_numpy_dtype(ids.dtype), len(ids), [None, pa.py_buffer(ids)])
        _, offsets_buffer, data_buffer = self._table.take(indexes).buffers()
        offsets = np.frombuffer(offsets_buffer, np.int64, len(ids) + 1)
        return np.frombuffer(data_buffer, np.uint8, offsets[-1]), offsets


class ByteDecoder:
    """Decodes any tokenizer's ids to bytes, as they stand in the middle of a text. Special tokens are included.

    Attributes:
        table: The table of each id's bytes.
        silent_id: An id beyond the vocabulary that has no bytes. Put it in place of a token to hide that.
        is_added: For each id, whether it is an added token.
        adds_space: Whether the tokenizer puts a space before each document.
    """

    def __init__(self, resolved: Resolved, trust_remote_code: bool) -> None:
        self._encode: Callable[[str], list[int]]
        if resolved.facts.needs_transformers:
            auto = load_with_transformers(resolved, trust_remote_code)
            self._encode = partial(auto.encode, add_special_tokens=False, verbose=False)
            decode = partial(auto.decode, clean_up_tokenization_spaces=False)
            token_of = auto.convert_ids_to_tokens
            added_ids = list(auto.added_tokens_decoder)
        else:
            import tokenizers

            backend = tokenizers.Tokenizer.from_file(str(resolved.folder / "tokenizer.json"))
            backend.no_truncation()
            backend.no_padding()
            backend.encode_special_tokens = resolved.facts.split_special_tokens
            self._encode = lambda text: backend.encode(text, add_special_tokens=False).ids
            decode = partial(backend.decode, skip_special_tokens=False)
            token_of = backend.id_to_token
            added_ids = list(backend.get_added_tokens_decoder())

        # A decoder may drop the space of a first token, so each token is decoded after another.
        prefix_ids = self._encode("a")[-1:]
        prefix_length = len(decode(prefix_ids))
        texts = [decode([*prefix_ids, token_id])[prefix_length:] for token_id in range(resolved.facts.size)]
        self.is_added = np.isin(np.arange(len(texts)), added_ids)
        self.silent_id = len(texts)
        self.table = ByteTable([*texts, ""], token_of)
        self.adds_space = self._round_trip("a").startswith(" ")

    def as_stored(self, text: str) -> str:
        """Return a text as its tokens hold it. Some tokenizers change its case, accents or spaces."""
        decoded = self._round_trip(text)
        return text if decoded in (text, " " + text) else decoded.strip()

    def _round_trip(self, text: str) -> str:
        data, _ = self.table.join(np.array(self._encode(text), np.int64))
        return data.tobytes().decode(errors="replace")


def token_sizes(resolved: Resolved) -> Array | None:
    """Return how many bytes each id has, or None if the tokenizer may add or change bytes of a text.

    It may still drop some. But if the sizes of a text's ids add up to the text's, they make up exactly that text. That
    is far quicker to check than joining their bytes.
    """
    spec = parse_top_level(definition(resolved))
    normalizer, pre_tokenizer, added_tokens = (
        msgspec.json.decode(spec[key]) for key in ("normalizer", "pre_tokenizer", "added_tokens")
    )
    model = parse_top_level(spec["model"])
    adds_space = any(step.get("add_prefix_space") for step in steps_of(pre_tokenizer))
    uses_unknown_token = resolved.facts.missing_bytes and msgspec.json.decode(model["unk_token"])
    if steps_of(normalizer) or not is_byte_level(pre_tokenizer) or adds_space or uses_unknown_token:
        return None
    vocabulary = msgspec.json.decode(model["vocab"])
    sizes = np.zeros(resolved.facts.size, np.int64)
    sizes[list(vocabulary.values())] = list(map(len, vocabulary))  # Each character stands for one byte.
    sizes[[token["id"] for token in added_tokens]] = [len(token["content"].encode()) for token in added_tokens]
    return sizes


def _bytes_of(token: str, decoded: str) -> bytes:
    """Read the bytes off a token as the vocabulary writes it, such as `<0xE4>` or `Ã¼`."""
    if match := _BYTE_TOKEN.fullmatch(token):
        return bytes.fromhex(match[1])
    with suppress(KeyError):
        return bytes(_BYTE_OF[char] for char in token)
    return decoded.encode()  # An added token need not be written in the byte alphabet.
