"""Decoded rows are AutoTokenizer's strings, wherever a row cuts a character."""

from functools import cache

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from tests.support import GPT2, flat, slow
from tokprep.tokenization import Tokenizer
from tokprep.tokenization.decoder import Decoder


@cache
def decoders(name):
    resolved = Tokenizer(name=name).resolve()
    return Decoder(resolved).for_rows(), AutoTokenizer.from_pretrained(name)


@slow
@pytest.mark.thinned
@pytest.mark.parametrize("name", [GPT2, "EleutherAI/pythia-70m", "llama"])
@given(rows=st.lists(st.lists(st.integers(-30, 300) | st.integers(0, 60_000), max_size=12), min_size=1, max_size=5))
@example(rows=[[]])
@example(rows=[range(-30, 60_000), [-1], [-2], [-3], [-4], [-5]])
def test_rows_decode_as_auto_tokenizer_decodes_them(name, rows, llama_like):
    """The lowest ids are single bytes, and the highest are often added tokens."""
    decode, auto = decoders(llama_like if name == "llama" else name)
    size = len(auto)
    rows = [[number % size for number in row] for row in rows]
    ids, offsets = np.array(flat(rows), np.uint16), np.cumsum([0, *map(len, rows)])
    assert decode(ids, offsets) == [auto.decode(row, skip_special_tokens=True) for row in rows]


@slow
def test_added_tokens_that_are_not_special_stay_in_the_text():
    auto = AutoTokenizer.from_pretrained(GPT2)
    auto.add_tokens(["<|é|>", "a \ufffd b", "\ufffd!", "中 文"])
    auto.save_pretrained("added")
    ids = np.arange(len(auto) - 6, len(auto), dtype=np.uint32)
    (text,) = Decoder(Tokenizer(name="added").resolve()).for_rows()(ids, np.array([0, len(ids)]))
    assert text == auto.decode(ids, skip_special_tokens=True)
    assert text.endswith("a \ufffd b\ufffd!中 文")
