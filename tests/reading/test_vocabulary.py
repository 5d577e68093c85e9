"""What `TokenDataset` tells of an output's tokenizer, and of a mix's sources."""

import numpy as np
import pytest

from tests.chat.talk import SMOL
from tests.support import GPT2, auto, build, ids_in, slow, write
from tokprep import TokenDataset, TokprepError
from tokprep.sources import Files, Ingredient, Mix
from tokprep.tokenization import Tokenizer

TEXT = "The river, été 河水 🙂\n  Привет 2023"


def assert_as_auto_tokenizer(name, text, extra_bytes=0):
    folder = build(write("a.jsonl", [text]), tokenizer=Tokenizer(name=name))
    dataset, reference = TokenDataset(folder, 1), auto(name)
    assert (dataset.vocab_size, dataset.eos_id) == (len(reference), reference.eos_token_id)
    assert dataset.pad_id == (reference.eos_token_id if reference.pad_token_id is None else reference.pad_token_id)
    assert len(dataset.token_bytes) == len(reference)
    assert not dataset.token_bytes[reference.all_special_ids].any()
    assert dataset.token_bytes[ids_in(folder)].sum() == len(text.encode()) + extra_bytes


def test_byte_level_tokens_add_up_to_the_text(wide):
    assert_as_auto_tokenizer(wide, TEXT)


def test_tokens_with_space_marks_and_byte_fallback_add_up_to_the_text_and_its_prefix_space(llama_like):
    assert_as_auto_tokenizer(llama_like, TEXT, extra_bytes=1)


@slow
@pytest.mark.parametrize(
    ("name", "text", "extra_bytes"), [(GPT2, TEXT, 0), (SMOL, TEXT, 0), ("google-t5/t5-small", "Un été unlikely.", 1)]
)
def test_real_tokenizers(name, text, extra_bytes):
    assert_as_auto_tokenizer(name, text, extra_bytes)


def test_an_unknown_or_mixed_tokenizer_is_an_error_only_when_it_is_asked_for(wide):
    path = write("a.jsonl", [TEXT])
    joined = TokenDataset([build(path, "first"), build(path, "second", tokenizer=wide)], 4)
    np.save("bare.npy", np.arange(8, dtype="u2"))
    for dataset, message in [(joined, "differ in their"), (TokenDataset("bare.npy", 4), "tokenizer is unknown")]:
        assert len(dataset[0]["input_ids"]) == 4
        for attribute in ("vocab_size", "eos_id", "pad_id", "token_bytes"):
            with pytest.raises(TokprepError, match=message):
                getattr(dataset, attribute)


def test_origins_name_a_mixs_source_and_leave_a_kept_field_of_that_name_alone():
    web = write("web.jsonl", ["abc"])
    code = write("code.jsonl", [{"text": "def", "source": "github"}])
    sources = {"web": Ingredient(source=Files(path=web)), "code": Ingredient(source=Files(path=code, keep=["source"]))}
    assert TokenDataset(build(Mix(sources=sources)), 8).origins(0) == [
        {"input": str(web), "record": 1, "source": "web"},
        {"input": str(code), "record": 1, "mix.source": "code", "source": "github"},
    ]
    assert TokenDataset(build(web, "plain"), 4).origins(0) == [{"input": str(web), "record": 1}]
