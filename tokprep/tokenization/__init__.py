"""From text to exactly the ids that `AutoTokenizer` gives, on the fastest engine that is shown to agree with it."""

from tokprep.tokenization.tokenizer import Tokenizer

__all__ = ["Tokenizer"]
