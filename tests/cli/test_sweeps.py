import json
import re
from pathlib import Path

import pytest

from tests.interrupting import count_encoding
from tests.support import build, byte_ids, cli, contents, ids_in, jsonl, make_texts, slow, texts_in, write
from tokprep.sinks import Llmc
from tokprep.sources import Files
from tokprep.tokenization import Tokenizer


@slow
@pytest.mark.parametrize("resources", ["local", "parallel"])
def test_one_failing_job_does_not_stop_the_others(resources):
    write("en.jsonl", ["hello"])
    write("no.jsonl", b"broken\n")
    write("fr.jsonl", ["salut"])
    arguments = ("source.path=${lang}.jsonl", "-m", "lang=en,no,xx,fr", "tokenizer=bytes", "output_dir=out/${lang}")
    done = cli(*arguments, f"resources={resources}", "collect_dir=all", ok=False)
    assert (texts_in("out/en"), texts_in("out/fr")) == (["hello"], ["salut"])
    table = [line.split(None, 1) for line in done.stdout.splitlines() if line.startswith("  lang=")]
    assert [name for name, _ in table] == ["lang=en", "lang=no", "lang=xx", "lang=fr"]
    assert table[0][1].split() == ["6", "out/en"]
    assert "no.jsonl, line 1" in table[1][1] and "Nothing matches" in table[2][1]
    collected = {path.name: path.read_bytes() for path in Path("all").iterdir()}
    assert collected == {
        f"{lang}_train_000000.npy": contents(f"out/{lang}")["train_000000.npy"] for lang in ("en", "fr")
    }


@slow
@pytest.mark.parametrize("resources", ["local", pytest.param("parallel", marks=slow)])
def test_each_summary_names_its_job(resources):
    write("a.jsonl", ["ab", "cd"])
    printed = cli("source.path=a.jsonl", "tokenizer=bytes", "max_docs=1,2", f"resources={resources}", "-m").stdout
    summaries = re.findall(r"Job (\d) of 2: (\S+)\nFinished in .*\n +documents +(\d)", printed)
    assert summaries == [("1", "max_docs=1", "1"), ("2", "max_docs=2", "2")]


@slow
@pytest.mark.parametrize("resources", ["local", pytest.param("parallel", marks=slow)])
def test_a_single_job_ends_with_its_summary_and_no_table(resources):
    printed = cli("tokenizer=bytes", f"resources={resources}", "-m").stdout.splitlines()
    assert printed[0].startswith("Finished in") and printed[-1].startswith("  to read it")


@slow
def test_the_table_and_the_summaries_give_the_same_removed_share():
    write("a.jsonl", ["a", "fits", "is longer than a row", "is longer than a row, too"])
    rows = ("seq_len=8,9", "packer=pad", "packer.overflow=drop")
    one_of_four = ("transform=[length]", "transform.length.min_chars=2")
    printed = cli("source.path=a.jsonl", "tokenizer=bytes", *rows, *one_of_four, "-m").stdout
    assert re.findall(r"1 by length \((\S+)\)", printed) == ["25.0%", "25.0%"]
    assert re.findall(r"^  seq_len=\d +(\S+)", printed, re.MULTILINE) == ["25.0%", "25.0%"]


@slow
def test_jobs_that_would_share_a_folder_are_refused_before_any_runs():
    done = cli("tokenizer=bytes", "seq_len=4,8", "output_dir=out", "-m", ok=False)
    assert "would share" in done.stderr and "${seq_len}" in done.stderr
    assert not Path("out").exists()


@slow
def test_a_sweep_over_what_follows_the_tokenizer_reads_its_source_once(hub):
    texts = make_texts(3000)
    hub.plain_files["/a.jsonl"] = jsonl(texts)
    done = cli(f"source.path={hub.url}/a.jsonl", "tokenizer=bytes", "seq_len=1,7", "sink=npy,llmc", "json=true", "-m")
    rows = json.loads(done.stdout)
    assert len({row["folder"] for row in rows}) == 4
    assert ids_in(rows[0]["folder"]) == byte_ids(texts)
    assert hub.bytes_sent("a.jsonl") < 1.1 * len(jsonl(texts))
    assert not list(Path("outputs").glob(".*"))


class TestTheTokenCache:
    @pytest.fixture
    def encoded(self, monkeypatch):
        return count_encoding(monkeypatch)

    def test_it_serves_later_jobs_with_the_same_bytes(self, encoded):
        path = write("a.jsonl", make_texts(2000))
        settings = {"sink": Llmc(), "shuffle": "window", "val_fraction": 0.1}
        expected = contents(build(path, "uncached", **settings))
        build(path, "first", cache_dir="cache")
        assert encoded() == 4000
        assert contents(build(path, cache_dir="cache", **settings)) == expected
        assert encoded() == 0

    @slow
    def test_stale_and_damaged_entries_are_not_used(self, encoded):
        path = write("a.jsonl", [{"text": "abc", "other": "xyz"}])
        build(path, "first", cache_dir="cache")
        (entry,) = Path("cache").glob("*/" + "?" * 16)  # The block, and not its receipt.
        entry.write_bytes(entry.read_bytes().replace(b"a\0b\0", b"a\0B\0"))
        assert texts_in(build(path, "damaged", cache_dir="cache")) == ["abc"]
        assert texts_in(build(Files(path=path, text_key="other"), "key", cache_dir="cache")) == ["xyz"]
        assert ids_in(build(path, "eos", cache_dir="cache", tokenizer=Tokenizer(name="bytes", add_eos=False))) == [
            *b"abc"
        ]
        write(path, [{"text": "abd", "other": "xyz"}])
        assert texts_in(build(path, "stale", cache_dir="cache")) == ["abd"]
        assert encoded() == 5

    @slow
    def test_the_start_of_a_compressed_file_is_kept_and_gone_on_from(self, encoded, shrink):
        import gzip

        texts = make_texts(20_000)
        path = write("a.jsonl.gz", gzip.compress(jsonl(texts), 1))
        shrink(chunk_bytes=1 << 20)
        build(path, "first", cache_dir="cache")
        entries = sorted(Path("cache").glob("*/*.read"), key=lambda entry: entry.stat().st_mtime_ns)
        entries[1].unlink()
        encoded()
        assert texts_in(build(path, cache_dir="cache")) == texts
        assert 0 < encoded() < len(texts)
