"""plan, inspect and verify, on sound, unfinished and damaged folders."""

import gzip
import json
import shutil
from html.parser import HTMLParser
from pathlib import Path

import pytest

from tests.ordering.test_order import mix
from tests.standin_hub import parquet_of
from tests.support import (
    EOS,
    build,
    byte_ids,
    cli,
    contents,
    inspect,
    job,
    jsonl,
    make_texts,
    manifest_of,
    plan,
    slow,
    verify,
    write,
)
from tokprep import TokenDataset, TokprepError, sinks
from tokprep.cli.views import plan_text
from tokprep.packers import BestFit, Pad
from tokprep.sources import Files
from tokprep.tokenization import Tokenizer

TEXTS = make_texts(40)
SINKS = [getattr(sinks, name) for name in "Npy Jsonl Torch Text Megatron Datatrove Olmo Llmc NanoGpt Parquet".split()]  # noqa: SIM905


def unfinished():
    with pytest.raises(TokprepError):
        build(write("a.jsonl", jsonl(TEXTS) + b"broken\n"), shard_tokens=2000)
    return Path("out").absolute()


def flip_a_bit(path):
    content = bytearray(Path(path).read_bytes())
    content[len(content) // 2] ^= 1
    Path(path).write_bytes(content)


def problems(folder):
    return {problem["file"]: problem["problem"] for problem in verify(Path(folder).absolute(), 2)["problems"]}


@pytest.mark.parametrize("sink", SINKS)
@pytest.mark.thinned
def test_every_sink_is_planned_inspected_verified_and_repaired(sink):
    one = job(write("a.jsonl", TEXTS), sink=sink(shard_tokens=2000), seq_len=16)
    assert plan(one)["tokens"] == len(byte_ids(TEXTS)) and not one.folder.exists()
    folder = one.run().folder
    expected, shards = contents(folder), manifest_of(folder)["shards"]
    (row,) = inspect(folder, "train", 0, None)["rows"]
    assert TEXTS[0][:3] in (row.get("text") or row["segments"][0]["text"])
    assert row["segments"][0]["origin"].endswith("a.jsonl, record 1")
    assert verify(folder, 2)["sound"]
    victim = shards[len(shards) // 2]["file"]
    flip_a_bit(folder / victim)
    assert list(problems(folder)) == [victim]
    others = {
        folder / shard["file"]: (folder / shard["file"]).stat().st_ino for shard in shards if shard["file"] != victim
    }
    (folder / victim).unlink()
    one.run()
    assert contents(folder) == expected
    assert others == {path: path.stat().st_ino for path in others}


@pytest.mark.thinned
@pytest.mark.parametrize(
    "settings",
    [
        {"shuffle": "window", "shuffle_window": 7, "val_fraction": 0.3},
        {"shuffle": "global", "packer": BestFit(), "seq_len": 50, "shuffle_window": 7, "val_fraction": 0.3},
        {"parts": 2, "max_tokens": 5000},
    ],
)
def test_missing_shards_come_back_whatever_the_order(settings):
    for number in range(2):
        write(f"d/{number}.jsonl", make_texts(30, number))
    expected = contents(folder := build("d", shard_tokens=500, **settings))
    shards = sorted(folder.glob("*.npy"))
    for path in (shards[0], shards[3], shards[4], shards[-1], folder / "index" / f"{shards[6].stem}.segments"):
        path.unlink()
    shutil.rmtree(folder / "tokenizer")
    assert contents(build("d", shard_tokens=500, **settings)) == expected


@slow
def test_verify_names_each_bad_file_wherever_the_folder_was_moved():
    build(write("a.jsonl", TEXTS), "built", shard_tokens=1000)
    shutil.move("built", "out")
    shutil.rmtree("out/.tokprep")
    Path("a.jsonl").unlink()
    assert json.loads(cli("action=verify", "output_dir=out", "json=true").stdout)["sound"]
    Path("out/train_000000.npy").unlink()
    write("out/train_000001.npy", b"short")
    write("out/train_000099.npy", b"stray")
    for name in ("index/train_000002.segments", "tokenizer/tokenizer.json"):
        flip_a_bit(f"out/{name}")
    done = cli("action=verify", "output_dir=out", ok=False)
    assert [line.split()[0] for line in done.stdout.splitlines()] == [
        *("train_000000.npy", "train_000001.npy", "index/train_000002.segments"),
        *("tokenizer/tokenizer.json", "train_000099.npy"),
    ]
    assert "Delete the bad files" in done.stderr
    with pytest.raises(TokprepError, match="missing"):
        inspect(Path("out").absolute(), "train", None, None)


@pytest.mark.thinned
@pytest.mark.parametrize("dtype", ["uint16", "uint32"])
@pytest.mark.parametrize("tokens", [3, 16, 32, 33, 64])
def test_an_olmo_shard_is_read_rightly_however_much_of_it_is_padding(dtype, tokens):
    text = "x" * (tokens - 1)
    folder = build(write("a.jsonl", [text]), sink=sinks.Olmo(dtype=dtype), packer=Pad(), seq_len=64)
    assert problems(folder) == {}
    (row,) = TokenDataset(folder / "train_000000.npy", 64)  # as a bare file, without the manifest
    assert row["input_ids"].tolist() == byte_ids([text]) + [EOS] * (64 - tokens)


def test_verify_finds_a_changed_manifest():
    folder = build(write("a.jsonl", ["abc"]))
    write("out/manifest.json", (folder / "manifest.json").read_bytes().replace(b'"tokens": 4', b'"tokens": 5', 1))
    assert list(problems(folder)) == ["manifest.json"]


@pytest.mark.parametrize(("wrong_id", "message"), [(65, "encoded again"), (300, "tokenizer only 257")])
def test_verify_finds_wrong_ids_that_have_the_right_checksum(wrong_id, message, monkeypatch):
    def spoil(self, ids, lengths):
        ids[0] = wrong_id
        return frame(self, ids, lengths)

    from tokprep.tokenization.encoder import Encoder

    Tokenizer(name="bytes").resolve()
    frame = Encoder._with_bos_and_eos
    with monkeypatch.context() as patch:
        patch.setattr(Encoder, "_with_bos_and_eos", spoil)
        folder = build(write("a.jsonl", TEXTS))
    assert message in problems(folder)["train_000000.npy"]


@slow
def test_an_unfinished_folder():
    folder = unfinished()
    tokens = len(byte_ids(TEXTS)) // 2000 * 2000
    assert f"{tokens:,} tokens" in cli("action=inspect", "output_dir=out", "report=page.html").stdout
    assert "unfinished" in cli("action=verify", "output_dir=out", ok=False).stderr
    found = plan(job("a.jsonl", shard_tokens=2000))
    assert found["folder_state"] == "unfinished" and "line 41" in found["sources"][0]["damage"]
    flip_a_bit("out/train_000000.npy")
    assert list(problems(folder)) == ["train_000000.npy", "manifest.json"]


def test_inspect_gives_lengths_boundaries_and_origins():
    folder = build(write("a.jsonl", ["a", "", "bcd", "e" * 9]), seq_len=4, packer=Pad(), shard_tokens=8)
    found = inspect(folder, "train", 4, None)
    assert [(bucket["to"], bucket["documents"]) for bucket in found["histogram"]] == [(2, 1), (4, 1), (8, 0), (16, 1)]
    segments = [
        (s["tokens"], s["origin"].rpartition("/")[2], s["position"], s["text"]) for s in found["rows"][0]["segments"]
    ]
    assert segments == [(2, "a.jsonl, record 4", 8, "e<|endoftext|>"), (2, "padding", 0, None)]
    assert (found["skipped"]["empty"], found["splits"]["train"]["padding"]) == (1, 4)
    with pytest.raises(TokprepError, match="has 5"):
        inspect(folder, "train", 5, None)
    (document,) = inspect(build("a.jsonl", "flat", shard_tokens=5), "train", 2, None)["rows"]
    assert "".join(segment["text"] for segment in document["segments"]) == "e" * 9 + "<|endoftext|>"


@slow
def test_corpus_text_stays_text_on_the_terminal_and_on_the_page():
    hostile = "</pre><script>alert(1)</script><img src=x>\x1b[2J\x9b\u202e$\\bad{"
    write("<b>.jsonl", [hostile])
    write("b.jsonl", ["plain" * 99])
    build(mix(**{"<b>": {}, "b": {}}))
    said = cli("action=inspect", "output_dir=out", "row=0", "report=page.html").stdout
    assert "\\x1b[2J\\x9b\\u202e" in said and all(char.isprintable() or char == "\n" for char in said)
    tags, text, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = (
        lambda tag, attributes: tags.append((tag, dict(attributes))),
        text.append,
    )
    parser.feed(Path("page.html").read_text())
    assert [tag for tag, _ in tags].count("svg") == 2
    assert not [tag for tag, attributes in tags if tag in ("script", "img", "b", "link") or "src" in attributes]
    assert "</pre><script>alert(1)</script>" in "".join(text)


@slow
@pytest.mark.thinned
@pytest.mark.parametrize("action", ["inspect", "verify", "search"])
def test_the_names_of_a_damaged_shard_and_its_folder_stay_text_on_the_terminal(action):
    name = "a\x1b[2J\nb"
    write(f"d/{name}.jsonl", ["abc"])
    folder = build("d", "out\x9b", per_file=True)
    arguments = [f"action={action}", f"output_dir='{folder}'", "text=b", "resources.workers=1"]
    said = cli(*arguments).stdout
    write(folder / f"{name}.npy", b"short")
    refusal = cli(*arguments, ok=False).stderr
    assert r"a\x1b[2J\nb.npy" in refusal
    assert (said + refusal).replace("\n", "").isprintable()


@pytest.mark.thinned
@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.parquet"])
def test_plan_estimates_from_a_sample(name, shrink):
    texts = [text * 30 for text in make_texts(1500)]
    content = {"a.jsonl": jsonl, "a.jsonl.gz": lambda t: gzip.compress(jsonl(t), 0), "a.parquet": parquet_of}[name](
        texts
    )
    shrink(sample_bytes=2 << 20)
    found = plan(job(write(name, content), shard_tokens=5_000_000))
    tokens = sum(len(text.encode()) + 1 for text in texts)
    assert found["tokens"] == pytest.approx(tokens, rel=0.1)
    assert found["disk_bytes"] == pytest.approx(2 * tokens, rel=0.1)
    assert (found["shards"], found["sources"][0]["field"], found["engine"]) == (2, "text", "gigatoken")


def test_plan_counts_files_that_are_one_document_each():
    for number in range(137):
        write(f"books/{number}.txt", b"word " * (1 + number**2))
    (source,) = plan(job("books"))["sources"]
    assert source["kinds"] == {"txt": {"files": 137, "documents": 137}}
    assert source["totals"]["read"] == pytest.approx(137)


def test_plan_shows_a_budget_beside_the_size_of_the_source():
    write("a.jsonl", ["a" * 9] * 100)
    assert "  500 of about 1k\n" in plan_text(plan(job("a.jsonl", max_tokens=500)))
    assert "  about 1k\n" in plan_text(plan(job("a.jsonl", max_tokens=5000)))


def test_plan_says_whether_the_budget_and_each_weight_can_be_met():
    write("a.jsonl", ["a" * 9] * 100)
    write("b.jsonl", [{"text": [{"text": "b" * 9}]}] * 10)
    found = plan(job(mix(a={}, b={}), max_tokens=500))
    assert not found["budget_met"]
    assert [(source["met"], source["field"]) for source in found["sources"]] == [(True, "text"), (False, "text[].text")]
    assert plan(job(mix(a={}, b={"max_epochs": 3}), max_tokens=500))["budget_met"]
    with pytest.raises(TokprepError, match="text_key"):
        plan(job(Files(path="a.jsonl", text_key="body")))


@slow
def test_plan_prints_one_table_for_a_sweep():
    lines = cli("action=plan", "tokenizer=gpt2,bytes", "lang=fr,zh", "-m").stdout.strip().splitlines()
    assert len(lines) == 5 and "bytes/token" in lines[0] and "tokenizer=bytes lang=zh" in lines[4]
    assert [path.name for path in Path("outputs").iterdir()] == ["logs"]
