"""`pii` and `domains`."""

import random

import pytest

from tests.support import FULL, build, needs, texts_in, write
from tokprep import TokprepError
from tokprep.sources import Files, Ingredient, Mix
from tokprep.transforms import Domains, Fim, Pii


def test_addresses_are_masked_in_turn_from_the_start_of_each_document():
    cases = {
        "a@b.org, <b.c@d.fr. e@f.de": "email@example.com, <firstname.lastname@example.org. email@example.com",
        "git@host.example": "email@example.com",
        "8.8.8.8 10.0.0.1 192.0.2.1 1.1.1.1": "22.214.171.124 10.0.0.1 192.0.2.1 126.96.36.199",
        "@home a@b 1.2.3": "@home a@b 1.2.3",
        "x-" * 200_000 + " @a.b": "x-" * 200_000 + " @a.b",  # A plain regular expression would take minutes on this.
    }
    assert texts_in(build(write("a.jsonl", list(cases)), transform=["pii"])) == list(cases.values())
    assert texts_in(build(write("b.jsonl", ["a@b.org 8.8.8.8"]), "b", transform=[Pii(ips=False)])) == [
        "email@example.com 8.8.8.8"
    ]


def test_the_masked_texts_are_those_of_datatrove():
    formatter = needs("datatrove.pipeline.formatters.pii").PIIFormatter
    generator = random.Random(0)
    pieces = ["@", "@", ".", ".", ".", "a", "Bc", "-", "_", " ", "é", "+", "[", "]", "8.8.", "10.", "256.", "01", "7"]
    texts = ["".join(generator.choices(pieces, k=40)) for _ in range(20_000 if FULL else 2000)]
    expected = [formatter().format(text) for text in texts]
    assert texts_in(build(write("a.jsonl", texts), transform=["pii"])) == expected
    assert all(sum(mask in text for text in expected) > 20 for mask in ("email@example.com", "22.214.171.124"))


def test_a_domain_blocks_its_host_and_those_below():
    write("blocked.txt", "# opted out\nSpam.example  # all of it\n\nads.shop.example\nbücher.example.\n".encode())
    blocked = ["http://spam.example", "https://me@WWW.spam.example.:8080/a", "spam.example/a?b=http://c.example"]
    blocked += ["https://ads.shop.example/", "https://xn--bcher-kva.example/"]
    others = ["https://nospam.example/", "https://shop.example/spam.example", "http://[", "", None, 7]
    write("a.jsonl", [{"text": f"<{url}>", "meta": {"link": url}} for url in blocked + others])
    domains = Domains(path="blocked.txt", field="meta.link")
    assert texts_in(build(Files(path="a.jsonl", keep=["meta.link"]), transform=[domains])) == [
        f"<{url}>" for url in others
    ]


def test_what_cannot_work_is_refused():
    path = write("a.jsonl", [{"text": "a", "url": "b"}])
    domains = Domains(path=write("blocked.txt", b"a.example\nhttps://b.example/page\n"))
    with pytest.raises(TokprepError, match=r"Add 'source.keep=\[id,url\]'"):
        build(Files(path=path, keep=["id"]), transform=[domains])
    with pytest.raises(TokprepError, match=r"Add 'source.sources.web.keep=\[url\]'"):
        build(Mix(sources={"web": Ingredient(source=Files(path=path))}), transform=[domains])
    with pytest.raises(TokprepError, match=r"has the line 'https://b.example/page', which is no domain"):
        build(Files(path=path, keep=["url"]), transform=[domains])
    with pytest.raises(TokprepError, match="pii comes after fim"):
        build(path, transform=[Fim(), Pii()])
