"""Turns text into exactly the ids that `AutoTokenizer` gives, on the fastest engine that is shown to agree with it.

An *engine* is a library that encodes. The *reference engine* is right by definition, and slow (`engines.py`). A *fast
engine* is used only where it gives the same ids. `engine_table.py` lists those: two libraries for BPE (`fast.py`), and
the word cache (`word_cache.py`, `word_encoder.py`).

A tokenizer is *resolved* once, and the result is cached:

1. `tokenizer.py` has the user's settings. It starts `resolver.py` in a process of its own.
2. The resolver loads the tokenizer with transformers, or with `native.py` if it is another library's file.
3. It chooses a fast engine (`engine_checks.py`). That must know the tokenizer's shape (`shapes.py`, `word_shapes.py`),
   and agree with the reference on test texts (`probes.py`). `unicode_mismatches.py` lists the characters on which the
   two still differ.
4. It saves the tokenizer with these findings, which `resolved.py` reads.

Workers then use `encoder.py`. `decoder.py` and `token_bytes.py` lead from ids back to text.
"""

from tokprep.tokenization.tokenizer import Tokenizer

__all__ = ["Tokenizer"]
