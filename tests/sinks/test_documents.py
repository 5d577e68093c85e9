"""`sink=documents`, as `datasets` and a later job read it."""

from pathlib import Path

import datasets
import pytest

import tokprep
from tests.manual import arguments_of, example
from tests.support import auto_ids, build, flat, ids_in, job, make_texts, manifest_of, slow, texts_in, write
from tests.transforms.planting import SENTINELS
from tokprep import Job, TokprepError
from tokprep.reading.output import Output
from tokprep.sinks import Documents, Text
from tokprep.sources import Files, Tokens
from tokprep.tokenization import Tokenizer
from tokprep.transforms import Fim

TEXTS = [*make_texts(30), " a \x00\r\n\u2028e\u0301 <|endoftext|> .", "\ufeff\ufffd", " "]


def loaded(finished_job):
    """Run the line that the summary prints, and return the records of each split."""
    (line,) = finished_job.sink.recipe_at(Output.open(finished_job.folder).manifest, finished_job.folder)
    data = eval(line.removesuffix(")") + ", cache_dir='cache')", {"datasets": datasets})
    return {split: records.to_list() for split, records in data.items()}


@pytest.mark.thinned
@pytest.mark.parametrize("container", ["parquet", "jsonl"])
def test_text_and_fields_come_back_exactly_after_a_shuffle(container):
    write("a.jsonl", [{"body": text, "id": n, "m": {"url": f"u{n}"}, "text": n / 2} for n, text in enumerate(TEXTS)])
    source = Files(path="a.jsonl", text_key="body", keep=["id", "m.url", "text"])
    sink = Documents(container=container, shard_tokens=1500)
    one = Job(source=source, sink=sink, shuffle="global", val_fraction=0.3, output_dir="clean")  # With no tokenizer.
    one.run()
    records = loaded(one)
    expected = [{"text": text, "id": n, "m.url": f"u{n}", "kept.text": n / 2} for n, text in enumerate(TEXTS)]
    assert sorted(records["train"] + records["val"], key=lambda record: record["id"]) == expected
    assert tokprep.verify("clean", workers=1).sound
    assert tokprep.inspect("clean", row=2).rows[0].text == records["train"][2]["text"]
    assert tokprep.search("clean", "<|endoftext|>", workers=1).hits[0].kept["id"] == 30

    for split, its_records in records.items():
        again = build(Files(path="clean", split=split, keep=["m.url"]), split)
        assert texts_in(again) == [record["text"] for record in its_records]
        assert tokprep.inspect(again, row=0).rows[0].segments[0].kept == {"m.url": its_records[0]["m.url"]}


def test_shards_whose_fields_differ_in_type_are_loaded_together():
    values = [{"n": 1, "x": None}, {"n": 2.5, "x": 7, "y": [1]}, {"n": 3, "x": 8, "y": 2**70}]
    write("a.jsonl", [{"text": "abc"} | fields for fields in values])
    one = job(Files(path="a.jsonl", keep=["n", "x", "y"]), sink=Documents(shard_tokens=3))
    one.run()
    columns = [[record[name] for record in loaded(one)["train"]] for name in "nxy"]
    assert columns == [[1, 2.5, 3], [None, 7, 8], [None, "[1]", str(2**70)]]


@slow
def test_a_limit_cuts_no_document_and_can_be_raised():
    path = write("a.jsonl", ["été", "河水", "river", "stone"])
    for limit, expected in ((6, ["été", "河水"]), (8, ["été", "河水"]), (12, ["été", "河水", "river"])):
        folder = build(path, sink=Documents(container="jsonl"), max_tokens=limit, grow=True)
        assert texts_in(build(str(folder), f"back{limit}")) == expected
        assert manifest_of(folder)["tokens"] == len("".join(expected).encode())


@slow
def test_infilled_documents_have_the_text_of_their_sentinels():
    tokenizer = Tokenizer(name="bytes", extra_tokens=SENTINELS)
    one = job(
        write("a.jsonl", ["é 河 abc"]), sink="documents", tokenizer=tokenizer, transform=[Fim(rate=1, spm_rate=0)]
    )
    one.run()
    prefix, _, rest = loaded(one)["train"][0]["text"].removeprefix("<fim_prefix>").partition("<fim_suffix>")
    suffix, middle = rest.split("<fim_middle>")
    assert prefix + middle + suffix == "é 河 abc"


@slow
def test_what_cannot_work_is_refused_with_advice_that_does():
    path = write("a.jsonl", ["a"])
    for source, settings, message in [
        (path, {"seq_len": 8}, "keeps documents whole"),
        (path, {"tokenizer": "olmo2"}, "takes no tokenizer"),
        (Files(path=path, chat=True), {}, "no conversations"),
        (Tokens(path="x"), {}, "set sink=text"),
    ]:
        with pytest.raises(TokprepError, match=message):
            build(source, sink="documents", **settings)
    build(path, "lines", sink=Text(container="jsonl"))
    with pytest.raises(TokprepError, match="set source=files"):
        build(Tokens(path="lines"))
    assert texts_in(build("lines")) == ["a"]
    build(path, "pickled", sink=Text())
    for source in (Tokens(path="pickled"), "pickled"):
        with pytest.raises(TokprepError, match="build it with sink=documents"):
            build(source, "other")


@slow
def test_the_manual_cleans_a_corpus_and_trains_a_tokenizer_on_it():
    texts = make_texts(50, words=(80, 90))
    write("data/a.jsonl", [{"text": text, "id": number} for number, text in enumerate([*texts, "short", texts[0]])])
    clean, tokenize = map(arguments_of, example("formats.md", "sh", "Documents").splitlines())
    Job.from_overrides(clean).run()
    exec(example("formats.md", "python", "Training a tokenizer"), {})
    Job.from_overrides([*tokenize, "tokenizer.name=my_tokenizer"]).run()
    assert ids_in("tokens") == flat(auto_ids(str(Path("my_tokenizer").absolute()), texts))
