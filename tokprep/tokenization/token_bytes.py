"""The bytes that each token stands for. Joining them is many times as fast as a tokenizer's own decoder."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import msgspec
import numpy as np

from tokprep.tables import Array
from tokprep.tokenization.engines import definition, load_with_transformers, open_json
from tokprep.tokenization.resolved import Resolved
from tokprep.tokenization.shapes import byte_alphabet, is_byte_level, steps_of

_BYTE_OF = {char: byte for byte, char in enumerate(byte_alphabet())}
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")


class Spellings:
    def __init__(self, texts: Sequence[str], token_of: Callable[[int], str]) -> None:
        """`texts` has each id decoded. That shows its bytes, unless they are only part of a character."""
        import pyarrow as pa

        self.each = spellings = [
            _bytes_of(token_of(token), text) if "\ufffd" in text else text.encode() for token, text in enumerate(texts)
        ]
        offsets = np.cumsum([0, *map(len, spellings)], dtype=np.int64)
        # From buffers, because `pa.array` imports pandas, which takes longer than a shard does.
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(spellings))]
        self._table = pa.Array.from_buffers(pa.large_binary(), len(texts), buffers)

    def join(self, ids: Array) -> tuple[Array, Array]:
        """The bytes; and where each id's start, and the last one's end."""
        import pyarrow as pa

        if not len(ids):
            return np.empty(0, np.uint8), np.zeros(1, np.int64)
        places = pa.Array.from_buffers(pa.from_numpy_dtype(ids.dtype), len(ids), [None, pa.py_buffer(ids)])
        _, ends, data = self._table.take(places).buffers()
        offsets = np.frombuffer(ends, np.int64, len(ids) + 1)
        return np.frombuffer(data, np.uint8, offsets[-1]), offsets


class Speller:
    """Spells any tokenizer's ids as they stand in the middle of a text, special tokens included."""

    def __init__(self, resolved: Resolved, trust_remote_code: bool) -> None:
        self._encode: Callable[[str], list[int]]
        if resolved.facts.needs_transformers:
            auto = load_with_transformers(resolved, trust_remote_code)
            self._encode = partial(auto.encode, add_special_tokens=False, verbose=False)
            decode, token_of = partial(auto.decode, clean_up_tokenization_spaces=False), auto.convert_ids_to_tokens
            added = auto.added_tokens_decoder
        else:
            import tokenizers

            backend = tokenizers.Tokenizer.from_file(str(resolved.folder / "tokenizer.json"))
            backend.no_truncation()
            backend.no_padding()
            backend.encode_special_tokens = resolved.facts.split_special_tokens
            self._encode = lambda text: backend.encode(text, add_special_tokens=False).ids
            decode, token_of = partial(backend.decode, skip_special_tokens=False), backend.id_to_token
            added = backend.get_added_tokens_decoder()
        # A decoder may drop a first token's space, so each token is decoded after another.
        letter = self._encode("a")[-1:]
        before = len(decode(letter))
        texts = [decode([*letter, token])[before:] for token in range(resolved.facts.size)]
        self.is_added = np.isin(np.arange(len(texts)), list(added))
        self.silent_id = len(texts)
        self.spellings = Spellings([*texts, ""], token_of)
        self.adds_space = self._round_trip("a").startswith(" ")  # at the start of each document

    def as_stored(self, text: str) -> str:
        """What the tokenizer makes of a text. Most leave it as it is, but some change its case, accents or spaces."""
        found = self._round_trip(text)
        return text if found in (text, " " + text) else found.strip()

    def _round_trip(self, text: str) -> str:
        return self.spellings.join(np.array(self._encode(text), np.int64))[0].tobytes().decode(errors="replace")


def token_sizes(resolved: Resolved) -> Array | None:
    """The bytes of each id, for a fast tokenizer that may drop bytes of a text, but never adds or changes any.

    Then ids whose sizes add up to their text's spell it, which is far quicker to see than by joining them.
    """
    spec = open_json(definition(resolved))
    normalizer, pre_tokenizer, added = (
        msgspec.json.decode(spec[key]) for key in ("normalizer", "pre_tokenizer", "added_tokens")
    )
    model = open_json(spec["model"])
    adds_space = any(step.get("add_prefix_space") for step in steps_of(pre_tokenizer))
    has_stand_in = resolved.facts.missing_bytes and msgspec.json.decode(model["unk_token"])
    if steps_of(normalizer) or not is_byte_level(pre_tokenizer) or adds_space or has_stand_in:
        return None
    vocabulary, sizes = msgspec.json.decode(model["vocab"]), np.zeros(resolved.facts.size, np.int64)
    sizes[list(vocabulary.values())] = list(map(len, vocabulary))
    sizes[[token["id"] for token in added]] = [len(token["content"].encode()) for token in added]
    return sizes


def _bytes_of(token: str, text: str) -> bytes:
    """An added token need not be written in the byte alphabet, and then it stands for itself."""
    if byte := _BYTE_TOKEN.fullmatch(token):
        return bytes.fromhex(byte[1])
    with suppress(KeyError):
        return bytes(_BYTE_OF[char] for char in token)
    return text.encode()
