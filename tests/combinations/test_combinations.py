"""A few seeds of the random combinations, with each kind of follow-up. The package's docstring says how to run more."""

from pathlib import Path

import numpy as np
import pytest

from tests.combinations import oracle
from tests.combinations.corpus import Combination
from tests.combinations.running import run_trial, s3_environment
from tests.combinations.trial import FOLLOW_UPS
from tests.support import FULL
from tokprep import Job
from tokprep.sinks import Npy


@pytest.fixture(scope="module")
def s3_variables():
    with s3_environment() as variables:
        yield variables


@pytest.mark.thinned
@pytest.mark.parametrize("seed", range(len(FOLLOW_UPS) * (4 if FULL else 1)))
def test_kills_change_nothing_and_the_oracle_agrees(seed, s3_variables, monkeypatch):
    for name, value in s3_variables.items():
        monkeypatch.setenv(name, value)
    run_trial(seed)  # Its assertions are in `trial` and `oracle`.


def test_the_oracle_notices_a_wrong_id_and_a_lost_file():
    combination = Combination(56)  # It has one source, no transforms and no rows.
    settings = combination.settings | {"sink": Npy()}
    settings = {key: settings[key] for key in ("source", "tokenizer", "transform", "packer", "sink", "shuffle")}
    Job(output_dir="out", **settings).run()
    oracle.check(oracle.Output("out", combination), settings, combination.first_paths)
    with pytest.raises(AssertionError, match="documents are lost"):
        oracle.check(oracle.Output("out", combination), settings, [*combination.first_paths, combination.later_path])
    np.load(Path("out/train_000000.npy"), mmap_mode="r+")[5] ^= 1
    with pytest.raises(AssertionError, match="wrong ids"):
        oracle.check(oracle.Output("out", combination), settings, combination.first_paths)
