"""From ids back to text, as `AutoTokenizer.decode` does it."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

from tokprep.batch import cut_into_lists
from tokprep.tables import Array
from tokprep.tokenization.engines import load_with_transformers
from tokprep.tokenization.resolved import Resolved
from tokprep.tokenization.token_bytes import Spellings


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
        if not self._byte_level:
            return self._decode_rows
        # A byte-level decoder only joins each token's bytes.
        alone = self.decode([[token] for token in range(self._size)], skip_special_tokens=True)
        return partial(_decode_bytes, Spellings(alone, self._byte_level.id_to_token))

    def _decode_rows(self, ids: Array, offsets: Array) -> list[str]:
        return self.decode(cut_into_lists(ids, offsets), skip_special_tokens=True)


def _decode_bytes(spellings: Spellings, ids: Array, offsets: Array) -> list[str]:
    data, starts = spellings.join(ids)
    return [str(data.data[start:stop], errors="replace") for start, stop in pairwise(starts[offsets].tolist())]
