"""Holds the reference pages together with the code."""

import re
from importlib import import_module

import pytest

from tests.manual import example
from tests.support import ROOT
from tokprep.output.manifest import Manifest

PUBLIC_MODULES = ["", ".sources", ".tokenization", ".transforms", ".packers", ".sinks", ".runtime"]


def test_the_page_on_python(capsys):
    exec(example("api.md", "python"), variables := {})
    assert capsys.readouterr().out.splitlines()[-1].startswith("And a second one.")
    assert variables["job"].run().tokens == 500


@pytest.mark.parametrize("module", [f"tokprep{suffix}" for suffix in PUBLIC_MODULES])
def test_the_api_reference_has_every_public_name(module):
    pages = "".join(page.read_text() for page in ROOT.glob("docs/reference/api/*.md"))
    documented = set(re.findall(r"^::: (\S+)$", pages, re.MULTILINE))
    assert {f"{module}.{name}" for name in import_module(module).__all__} <= documented


def test_the_reference_describes_every_key_of_the_manifest():
    page = (ROOT / "docs/reference/outputs.md").read_text()
    section = page.split("## The manifest\n")[1].split("\n## ")[0]
    assert set(Manifest.__struct_fields__) <= set(re.findall(r"`(\w+)`", section))


def test_the_pages_that_the_code_names_exist():
    patterns = ["tokprep/**/*.py", "conf/**/*.yaml", "hydra_plugins/**/*.py", "examples/*.py", ".ci/*"]
    texts = [path.read_text() for pattern in patterns for path in ROOT.glob(pattern) if path.is_file()]
    links = {link for text in texts for link in re.findall(r"\b(docs/[\w/-]+\.md)(?:#([\w-]+))?", text)}
    assert links
    for page, anchor in links:
        headings = re.findall(r"^#+ (.+)$", (ROOT / page).read_text(), re.MULTILINE)
        anchors = [re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings]
        assert not anchor or anchor in anchors, (page, anchor)
