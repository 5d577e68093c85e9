"""The plan shows an example that will be in the output, and the plan and the summary have figures that make sense."""

import pytest

from tests.chat.talk import chat, plain_tokenizer, records, reply, user
from tests.support import job, jsonl, plan, write
from tokprep.cli.summary import contents
from tokprep.cli.views import plan_lines
from tokprep.packers import Pad
from tokprep.reading.output import Output
from tokprep.sources import Files
from tokprep.transforms import Length

SHORT = [user("a"), reply("b")]
LONG = [user("a" * 99), reply("b")]


def planned(source, **settings):
    return dict(plan_lines(plan(job(source, **settings))))


def summary(source, **settings):
    return dict(contents(Output.open(job(source, **settings).run().folder).manifest))


@pytest.mark.parametrize("files", [[["Menu", "A whole page."]], [["Menu"], ["A whole page."]]])
def test_the_example_is_a_document_that_is_kept(files):
    for number, texts in enumerate(files):
        write(f"in/{number}.jsonl", jsonl(texts))
    lines = planned(Files(path="in"), transform=[Length(min_chars=9)])
    assert lines["example"] == "A whole page.<|endoftext|>"
    assert lines["disk"].endswith(" in 1 shard")


def test_a_plan_that_keeps_nothing_says_so_in_place_of_its_figures():
    lines = planned(Files(path=write("a.jsonl", jsonl(["Menu"]))), transform=[Length(min_chars=9)])
    assert lines["tokens"] == "unknown, as no document of the sample is kept"
    assert lines["example"] == "none, as no document of the sample is kept"
    assert not any("about unknown" in text for text in lines.values())


@pytest.mark.thinned
@pytest.mark.parametrize("files", [[[SHORT, LONG * 2, SHORT * 2]], [[SHORT], [LONG * 2], [SHORT * 2]]])
def test_the_example_conversation_has_several_replies_and_fits_in_a_row(files):
    for number, talks in enumerate(files):
        write(f"in/{number}.jsonl", records(talks))
    lines = planned(chat("in"), tokenizer=plain_tokenizer(), seq_len=64, packer=Pad())
    assert lines["⟦trained⟧"] == "[user]a<|endoftext|>[assistant]⟦b<|endoftext|>⟧" * 2


def test_the_conversations_read_include_those_that_are_skipped():
    write("in/a.jsonl", records([SHORT, LONG, LONG, [user("a")]]))
    settings = {"tokenizer": plain_tokenizer(), "seq_len": 64, "packer": Pad()}
    lines = summary(chat("in"), **settings)
    assert lines["read"] == "1 jsonl file (4 documents); field: messages"
    assert (lines["documents"], lines["skipped"]) == ("1", "1 with nothing to train on, 2 longer than a row")

    write("in/b.json", records([SHORT]))
    lines = summary(chat("in"), **settings, out="two kinds")
    assert lines["read"].count("file (1 document)") == 2
    assert lines["read"].endswith("; also 3 skipped documents")
