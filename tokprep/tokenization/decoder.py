"""Turns ids back into text, as `AutoTokenizer.decode` does."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

from tokprep.batch import cut_into_lists
from tokprep.tables import Array
from tokprep.tokenization.engines import load_with_transformers
from tokprep.tokenization.resolved import Resolved
from tokprep.tokenization.token_bytes import ByteTable


class Decoder:
    """Decodes with the `tokenizers` library, or with transformers where that would give another text."""

    def __init__(self, resolved: Resolved, trust_remote_code: bool = False) -> None:
        self._vocabulary_size = resolved.facts.size
        self._byte_level_backend = None
        if resolved.facts.needs_transformers or resolved.facts.cleans_up_spaces:
            self._decode = load_with_transformers(resolved, trust_remote_code).batch_decode
        else:
            import tokenizers

            backend = tokenizers.Tokenizer.from_file(str(resolved.folder / "tokenizer.json"))
            self._decode = backend.decode_batch
            if isinstance(backend.decoder, tokenizers.decoders.ByteLevel):
                self._byte_level_backend = backend

    def decode(self, sequences: Sequence[Sequence[int]], *, skip_special_tokens: bool = False) -> list[str]:
        """Return the text of each sequence of ids."""
        return self._decode(sequences, skip_special_tokens=skip_special_tokens)

    def for_rows(self) -> Callable[[Array, Array], list[str]]:
        """Return a function that decodes many rows quickly, without their special tokens. Threads may share it.

        It takes the ids of all the rows in one array, and the offsets at which the rows start and end.
        """
        if not self._byte_level_backend:
            return self._decode_rows
        # A byte-level decoder only joins the bytes of each token, which a table does far more quickly.
        token_texts = self.decode([[token_id] for token_id in range(self._vocabulary_size)], skip_special_tokens=True)
        return partial(_decode_with_table, ByteTable(token_texts, self._byte_level_backend.id_to_token))

    def _decode_rows(self, ids: Array, offsets: Array) -> list[str]:
        return self.decode(cut_into_lists(ids, offsets), skip_special_tokens=True)


def _decode_with_table(table: ByteTable, ids: Array, offsets: Array) -> list[str]:
    data, token_starts = table.join(ids)
    row_starts = token_starts[offsets].tolist()
    return [str(data.data[start:stop], errors="replace") for start, stop in pairwise(row_starts)]
