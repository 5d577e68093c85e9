"""Putting the parts back together gives the text."""

from collections import Counter

import numpy as np
import pytest
from transformers import AutoTokenizer

from tests.support import GPT2, auto_ids, build, cli, make_texts, manifest_of, origins_in, slow, verify, write
from tests.transforms.planting import SAMPLE, SENTINELS
from tokprep import TokprepError
from tokprep.sources import Tokens
from tokprep.tokenization import Tokenizer
from tokprep.transforms import Fim

TEXTS = [*SAMPLE, *make_texts(150), "a", "hello", "two  spaces ", "\n\nx", "🙂🙂"]


def taken_apart(ids, prefix, suffix, middle):
    """The layout, and the ids of prefix, middle and suffix. In SPM, nothing parts the first two."""
    if prefix not in ids:
        return "plain", [ids]
    assert ids[0] == prefix and [ids.count(one) for one in (prefix, suffix, middle)] == [1, 1, 1]
    second, third = ids.index(suffix), ids.index(middle)
    return "spm" if second == 1 else "psm", [ids[1:second], ids[third + 1 :], ids[second + 1 : third]]


def documents_in(folder, add_bos=False, add_eos=True):
    tokenizer = AutoTokenizer.from_pretrained(folder / "tokenizer")
    for ids, *_ in origins_in(folder):
        assert (not add_bos or ids[0] == tokenizer.bos_token_id) and (not add_eos or ids[-1] == tokenizer.eos_token_id)
        layout, parts = taken_apart(ids[add_bos : len(ids) - add_eos], *tokenizer.convert_tokens_to_ids(SENTINELS))
        yield layout, parts, tokenizer


def put_back(parts, tokenizer):
    return tokenizer.decode([token for part in parts for token in part])


@slow
@pytest.mark.parametrize(
    ("name", "add_bos", "add_eos", "engine"),
    [("gpt2", False, True, "auto"), ("llama", True, True, "auto"), ("llama", False, False, "reference")],
)
@pytest.mark.thinned
def test_the_parts_give_the_text_back(name, add_bos, add_eos, engine, llama_like):
    name = GPT2 if name == "gpt2" else llama_like
    tokenizer = Tokenizer(name=name, extra_tokens=SENTINELS, add_bos=add_bos, add_eos=add_eos, engine=engine)
    folder = build(write("a.jsonl", TEXTS), tokenizer=tokenizer, transform=[Fim(rate=0.75)])
    documents = list(documents_in(folder, add_bos, add_eos))
    assert [put_back(parts, auto) for _, parts, auto in documents] == TEXTS
    for (layout, parts, _), plain in zip(documents, auto_ids(name, TEXTS, eos=False), strict=True):
        assert layout != "plain" or parts == [plain]
    layouts = Counter(layout for layout, _, _ in documents)
    assert 28 < layouts["plain"] < 63 and 45 < layouts["psm"] < 90  # of 181, within three standard deviations
    assert manifest_of(folder)["sources"][0]["changed"] == {"fim": len(TEXTS) - layouts["plain"]}
    found = verify(folder, 1)
    assert not found["problems"] and "encoded again" in found["sample"]


@slow
def test_cuts_are_even_over_the_characters_and_go_by_text_and_seed():
    texts, tokenizer = [f"{n:03}" + "é" * 97 for n in range(300)], Tokenizer(name="bytes", extra_tokens=SENTINELS)

    def cuts(texts, **settings):
        path, transform = write("a.jsonl", texts), [Fim(rate=1, spm_rate=0)]
        folder = build(path, tokenizer=tokenizer, transform=transform, overwrite=True, **settings)
        return [[len(bytes(part).decode()) for part in parts] for _, parts, _ in documents_in(folder)]

    sizes = cuts(texts)
    assert np.abs(np.mean(sizes, axis=0) - 100 / 3).max() < 4.5
    assert cuts(texts[::-1]) == sizes[::-1] != cuts(texts[::-1], seed=1)


def test_a_text_that_spells_a_sentinel_is_left_alone():
    tokenizer = Tokenizer(name="bytes", extra_tokens=SENTINELS)
    folder = build(write("a.jsonl", ["a<fim_suffix>b", "<fim>"]), tokenizer=tokenizer, transform=[Fim(rate=1)])
    assert [layout == "plain" for layout, _, _ in documents_in(folder)] == [True, False]


@slow
def test_tokens_are_infilled_as_their_texts_would_be(llama_like):
    path, tokenizer = write("a.jsonl", TEXTS), Tokenizer(name=llama_like, extra_tokens=SENTINELS)
    tokens = Tokens(path=build(path, "tokens", tokenizer=tokenizer))
    once, later = (
        [ids for ids, *_ in origins_in(build(source, out, tokenizer=tokenizer, transform=[Fim()]))]
        for source, out in ((path, "once"), (tokens, "later"))
    )
    assert later == once


@slow
def test_the_advice_on_missing_sentinels_works(tmp_path):
    arguments = "tokenizer=bytes", "transform=[fim]", "output_dir=out"
    advice = cli(*arguments, ok=False).stderr.split("'")[1]
    assert "by fim" in cli(*arguments, advice).stdout
    assert [put_back(parts, auto) for _, parts, auto in documents_in(tmp_path / "out")] == SAMPLE


def test_nothing_that_changes_texts_may_follow():
    with pytest.raises(TokprepError, match="lower comes after fim"):
        build("a.jsonl", transform=[Fim(), str.lower])
