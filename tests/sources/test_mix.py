"""Weights and epochs at the ends of what a float holds."""

import math

import pytest

from tests.support import build, texts_in, write
from tokprep import Job, TokprepError
from tokprep.sources import Files, Hub, Ingredient, Mix


def mix(*weights, **settings):
    sources = (Files(path=write(f"{number}.jsonl", [str(number)] * 3)) for number in range(len(weights)))
    pairs = enumerate(zip(sources, weights, strict=True))
    return Mix(sources={f"s{n}": Ingredient(source=source, weight=weight, **settings) for n, (source, weight) in pairs})


@pytest.mark.parametrize("weight", [1e-320, -1, math.inf, math.nan, 10**400, "3"])
def test_a_weight_that_cannot_work_is_refused(weight):
    with pytest.raises(TokprepError, match=r"source\.sources\.s1\.weight="):
        mix(1, weight)


@pytest.mark.parametrize("epochs", [0.5, math.inf, math.nan, 10**400])
def test_epochs_that_cannot_work_are_refused(epochs):
    with pytest.raises(TokprepError, match=r"source\.sources\.s0\.max_epochs="):
        mix(1, max_epochs=epochs)


def test_extreme_values_that_can_work_do():
    assert texts_in(build(mix(1e-320), "alone")) == ["0"] * 3
    assert texts_in(build(mix(1e-300, 1e-300, max_epochs=1), "tiny")) == ["0", "1"] * 3
    assert mix(1, max_epochs=1e308)


@pytest.mark.parametrize("weights", [(0.7, 0.2), (1e-307, 3e-307), (1.5e308, 1e308), (3, 1)])
def test_scaled_weights_keep_their_ratio_exactly_and_never_overflow(weights):
    first, second = mix(*weights).weights()
    assert first / second == weights[0] / weights[1]
    assert math.isfinite(first + second + 2**63 / first + 2**63 / second)
    assert math.isfinite(2**63 / min(mix(1e308, 1e-308).weights()))


def test_an_entry_with_a_name_is_on_the_hub_and_each_entry_has_its_own_language():
    entries = "a:{name:x/y},fr:{preset:sample,lang:fr},zh:{preset:sample,lang:zh},all:{preset:sample}"
    sources = Job.from_overrides(["source=mix", f"source.sources={{{entries}}}"]).source.sources
    assert sources["a"].source == Hub(name="x/y")
    assert [sources[name].source.lang for name in ("fr", "zh", "all")] == ["fr", "zh", None]
