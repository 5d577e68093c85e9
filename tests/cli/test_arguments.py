"""The command line reads each value as the field of its setting declares."""

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser

from tokprep.config.arguments import rewrite
from tokprep.config.keys import declared_fields, syntax_of


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("seq_len=2048", 2048),
        ("label=2024_10", "2024_10"),
        ("tokenizer.eos_token=[SEP]", "[SEP]"),
        ("tokenizer.extra_tokens=[1,[SEP]]", ["1", "[SEP]"]),
        ("transform.fim.prefix_token={a}", "{a}"),
        ("output_dir=a,b", "a,b"),
        ("report=a,b", "a,b"),
        ("resources.scratch=1e3", "1e3"),
        ("after=[1,2]", ["1", "2"]),
        (r"source.join=,\n", ",\n"),
        ("source.sources={a:{path:[1,2],lang:nan,weight:3}}", {"a": {"path": ["1", "2"], "lang": "nan", "weight": 3}}),
    ],
)
def test_hydra_gets_the_value_that_was_meant(typed, meant):
    (rewritten,) = rewrite([typed])
    assert OverridesParser.create().parse_override(rewritten).value() == meant


def test_settings_of_one_name_declare_one_syntax():
    declaring = [setting for setting in declared_fields() if "syntax" in setting.metadata]
    assert declaring
    assert [setting.name for setting in declaring if setting.metadata["syntax"] != syntax_of(setting.name)] == []
