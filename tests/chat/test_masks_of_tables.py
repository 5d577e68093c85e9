"""`source=tokens` keeps the loss mask that a table has beside its ids."""

import pytest

from tests.chat.talk import masked_in
from tests.standin_hub import parquet_of
from tests.support import build, manifest_of, write
from tokprep import TokprepError
from tokprep.sources import Tokens

IDS = {"input_ids": [1, 2, 3, 4, 0], "attention_mask": [1, 1, 1, 1, 0]}
LABELS = {"labels": [-100, -100, 3, 4, -100]}


@pytest.mark.parametrize(
    "masks",
    [
        LABELS,
        {"assistant_masks": [0, 0, 1, 1, 0]},
        {"completion_mask": [0, 1, 1, 1, 1], "assistant_masks": [1, 0, 1, 1, 1]},
        LABELS | {"completion_mask": [0, 0, 0, 1, 1]},
    ],
)
def test_each_kind_of_mask_is_kept(masks):
    paths = [write("a.jsonl", [IDS | masks]), write("a.parquet", parquet_of([IDS | masks]))]
    assert list(masked_in(build(Tokens(path=paths)))) == [([1, 2, 3, 4], [0, 0, 1, 1])] * 2


def test_a_record_with_nothing_to_train_on_is_counted():
    folder = build(Tokens(path=write("a.jsonl", [IDS | {"labels": [-100] * 5}, IDS | LABELS])))
    assert (manifest_of(folder)["documents"], manifest_of(folder)["skipped"]["untrained"]) == (1, 1)


@pytest.mark.parametrize("labels", [[-100, 3, 4, -100, -100], [3, 4]])
def test_labels_that_do_not_fit_the_ids_are_refused_with_advice_that_works(labels):
    path = write("a.jsonl", [IDS | {"labels": labels}])
    with pytest.raises(TokprepError, match=r"line 1: labels .* set source\.train_on=all"):
        build(Tokens(path=path))
    assert "trained" not in manifest_of(build(Tokens(path=path, train_on="all"), "all"))["counts"]


def test_a_class_label_is_no_mask():
    assert "trained" not in manifest_of(build(Tokens(path=write("a.jsonl", [IDS | {"labels": 1}]))))["counts"]


def test_a_mask_that_the_sample_has_missed_is_warned_of():
    paths = [write(f"{number}.jsonl", [IDS | LABELS if number == 1 else IDS]) for number in range(9)]
    (warning,) = manifest_of(build(Tokens(path=paths)))["warnings"]
    assert "1.jsonl, line 1: A record has a loss mask" in warning


def test_an_output_without_a_mask_gains_none_when_it_grows():
    write("data/a.jsonl", [IDS])
    build(Tokens(path="data"))
    write("data/b.jsonl", [IDS | LABELS])
    manifest = manifest_of(build(Tokens(path="data"), grow=True))
    assert manifest["documents"] == 2 and "trained" not in manifest["counts"]
    assert "b.jsonl, line 1: A record has a loss mask" in manifest["warnings"][0]
