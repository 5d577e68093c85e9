"""`--help`, `--version` and the reference of keys, which have to agree with conf/ and with the code."""

import os
import subprocess
import sys
import tomllib

import pytest
import yaml

from tests.cli.keys_page import PAGE, page_text
from tests.support import ROOT, cli, command
from tokprep.cli.help import help_text, sections
from tokprep.config.arguments import rewrite
from tokprep.errors import TokprepError
from tokprep.jobspec.targets import locate
from tokprep.sources import Files, Ingredient

DESCRIBED = {setting: text for section in sections() for setting, text in section.settings.items()}
OPTION_FILES = sorted(ROOT.glob("conf/*/*.yaml"))
GROUPS = {path.parent.name for path in OPTION_FILES}
SHOWN_DEFAULTS = {key: value for key, value in (setting.split("=", 1) for setting in DESCRIBED) if key not in GROUPS}


def keys_in(path):
    """Return the dotted keys that a file of conf/ declares, with their defaults."""
    group = path.parent.name
    content = yaml.safe_load(path.read_text())
    content = content.get("resources", content)
    prefix = {"conf": "", "transform": f"transform.{path.stem}."}.get(group, f"{group}.")
    if group == "transform":  # A quality rule's `auto` stands for a number in the code.
        content |= {name: rule.default for name, rule in getattr(locate(content["_target_"]), "rules", {}).items()}
    not_keys = {"_target_", "defaults", "hydra", "suggests", "transform"}
    return {prefix + name: value for name, value in content.items() if name not in not_keys}


def as_described(key):
    """Return the key under which another is described. A few descriptions stand for the same key of many stages."""
    name = key.rpartition(".")[2]
    if key in SHOWN_DEFAULTS:
        return key
    return (
        f"source.{name}"
        if key.startswith("transform.decontaminate.") and name != "sources"
        else f"transform.NAME.{name}"
    )


def as_typed(value):
    if value == "???":
        return "REQUIRED"
    if value is None or str(value).startswith("${"):  # Each interpolation leads to null by default.
        return "null"
    return str(value).lower() if isinstance(value, bool) else str(value).replace("\n", "\\n")


def test_every_key_is_described_with_its_default():
    entry = Ingredient(source=Files(path="a"))  # No file of conf/ has the keys of a mix's entry.
    entry_defaults = {"preset": "files", "weight": f"{entry.weight:g}", "max_epochs": f"{entry.max_epochs:g}"}
    defaults = {f"source.sources.NAME.{name}": {value} for name, value in entry_defaults.items()}
    for path in [ROOT / "conf/config.yaml", *OPTION_FILES]:
        if path.parent.name != "experiment":
            for key, value in keys_in(path).items():
                defaults.setdefault(as_described(key), set()).add(as_typed(value))
    assert defaults.keys() == SHOWN_DEFAULTS.keys()
    assert {key: shown for key, shown in SHOWN_DEFAULTS.items() if shown not in defaults[key]} == {}


@pytest.mark.parametrize("path", OPTION_FILES, ids=lambda path: f"{path.parent.name}={path.stem}")
def test_every_option_is_described(path):
    group, option = path.parent.name, path.stem
    content = yaml.safe_load(path.read_text())
    if group == "transform":
        assert f"transform=[{option}]" in DESCRIBED
    elif group in ("source", "tokenizer"):
        facts = [content.get("name"), content.get("config"), content.get("suggests", {}).get("max_tokens")]
        assert all(fact in DESCRIBED[f"{group}={option}"] for fact in facts if fact not in (None, "???", option))
    else:
        (description,) = (text for setting, text in DESCRIBED.items() if setting.startswith(f"{group}="))
        assert f"`{option}`" in description
    if group == "sink" and content["shard_tokens"] != SHOWN_DEFAULTS["sink.shard_tokens"]:
        clauses = DESCRIBED["sink.shard_tokens=100M"].split(",")
        assert any(f"`{option}`" in clause and (content["shard_tokens"] or "one file") in clause for clause in clauses)


def test_the_reference_page_is_up_to_date():
    assert PAGE.read_text() == page_text(), "Run: python -m tests.cli.keys_page"


@pytest.mark.parametrize("arguments", ["--help", "-h", "sink=parquet --help"])
def test_help_has_a_line_for_each_setting(arguments):
    text = cli(*arguments.split()).stdout
    lines = {tuple(line.split(maxsplit=1)) for line in text.splitlines()}
    assert set(DESCRIBED.items()) <= lines
    assert "source=oscar lang=fr,zh -m" in text
    assert "${" not in text and "_target_" not in text


@pytest.mark.parametrize("columns", [90, 140])
def test_help_fits_a_terminal(columns, monkeypatch):
    unwrapped = help_text()
    monkeypatch.setenv("COLUMNS", str(columns))
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert max(map(len, help_text().splitlines())) <= columns
    assert help_text().split() == unwrapped.split()


def test_version_is_the_packages():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert cli("--version").stdout == f"tokprep {version}\n"


@pytest.mark.parametrize("flag", ["--help", "--version"])
def test_help_and_version_load_no_large_library(flag):
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    report = subprocess.run(command(flag), capture_output=True, text=True, env=environment, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in report.splitlines()}
    assert "tokprep.cli" in imported
    assert imported.isdisjoint({"hydra", "omegaconf", "numpy", "yaml"})


@pytest.mark.parametrize(
    ("typed", "advice"),
    [
        (["inspect", "outputs/a"], "action=inspect output_dir=outputs/a"),
        (["verify", "my out", "json=true"], "action=verify 'output_dir=my out'"),
        (["inspect"], "action=inspect output_dir=FOLDER"),
        (["inspect", "output_dir=a"], "action=inspect"),
        (["search", "outputs/a", "river"], "action=search output_dir=outputs/a text=river"),
        (["search", "outputs/a"], "action=search output_dir=outputs/a text=TEXT"),
        (["plan", "data/"], "action=plan source.path=data/"),
        (["plan", "source=dclm"], "action=plan"),
        (["help"], "--help"),
    ],
)
def test_a_subcommand_is_answered_with_the_keys_to_type(typed, advice):
    with pytest.raises(TokprepError) as refusal:
        rewrite(typed)
    assert str(refusal.value).endswith(f": {advice}")
