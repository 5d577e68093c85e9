"""From ids back to text, as `AutoTokenizer.decode` does it."""

from collections.abc import Sequence

from tokprep.tokenization.engines import load_with_transformers
from tokprep.tokenization.resolved import Resolved


class Decoder:
    def __init__(self, resolved: Resolved, trust_remote_code: bool = False) -> None:
        if resolved.facts.needs_transformers or resolved.facts.cleans_up_spaces:
            self._decode = load_with_transformers(resolved, trust_remote_code).batch_decode
        else:
            import tokenizers

            self._decode = tokenizers.Tokenizer.from_file(str(resolved.folder / "tokenizer.json")).decode_batch

    def decode(self, sequences: Sequence[Sequence[int]], *, skip_special_tokens: bool = False) -> list[str]:
        return self._decode(sequences, skip_special_tokens=skip_special_tokens)
