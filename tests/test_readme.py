"""Checks the README's links. `test_guides.py` runs its first command, and MkDocs checks the links under docs/."""

import re

from tests.support import ROOT

README = (ROOT / "README.md").read_text()


def test_its_links_lead_somewhere():
    links = re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", README)
    assert links
    for path, anchor in links:
        page = (ROOT / (path or "README.md")).read_text()
        assert not anchor or f"# {anchor.replace('-', ' ')}\n" in page.lower(), (path, anchor)
    assert (ROOT / re.search(r'<img src="(.*?)"', README)[1]).is_file()


def test_it_links_to_every_page_of_the_manual():
    pages = [path.relative_to(ROOT) for path in ROOT.glob("docs/*/*.md")]
    assert pages
    assert [page for page in pages if f"({page})" not in README] == []
