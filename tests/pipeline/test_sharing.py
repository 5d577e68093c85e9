"""All workers share one file that cannot be cut at any byte, and the output stays what one worker would write."""

import csv
import gzip
import io
import json
import os
import tarfile
import time
from functools import partial
from pathlib import Path

import pytest

from tests.chat.talk import conversations, records
from tests.interrupting import count_encoding, crashes, run_as_tasks, tasks_of
from tests.support import build, contents, job, jsonl, make_texts, origins_in, slow, texts_in, write
from tokprep import TokprepError
from tokprep.pipeline.workers.blocks import BlockWriter
from tokprep.sources import Files, Input, Listing, Records
from tokprep.sources.readers.raw import RawRecords
from tokprep.storage import streams
from tokprep.tokenization import Tokenizer
from tokprep.transforms import Dedup, Function

TEXTS = make_texts(1200)
_BATCH_BYTES = 5000


@pytest.fixture(autouse=True)
def portions(monkeypatch, shrink):
    """Make small files count as long ones. Return a function that counts the portions which workers have encoded."""
    for module in ("storage.streams", "sources.readers.csv"):
        monkeypatch.setattr(f"tokprep.{module}.BLOCK_BYTES", _BATCH_BYTES)
    shrink(small_file_bytes=0, chunk_bytes=8000, durable_portion_bytes=20_000)
    tally = Path("portions").absolute()
    tally.touch()
    encode_portion = BlockWriter.encode_portion

    def counting(self, stored):
        with tally.open("a") as file:
            file.write(".")
        return encode_portion(self, stored)

    monkeypatch.setattr(BlockWriter, "encode_portion", counting)
    return lambda: len(tally.read_text())


def gzipped(content=None, name="a.jsonl.gz"):
    return write(name, gzip.compress(content or jsonl(TEXTS), 1))


def table():
    text = io.StringIO()
    csv.writer(text).writerows([["text"], *([one] for one in TEXTS)])
    return write("a.csv", text.getvalue().encode())


def archive():
    with tarfile.open("a.tar", "w") as tar:
        for number in range(4):
            tar.add(write(f"{number}.jsonl", TEXTS[number * 300 :][:300]), f"{number}.jsonl")
    return "a.tar"


def json_array():
    return write("a.json", json.dumps([{"text": text} for text in TEXTS], indent=1).encode())


def assert_same_as_one_worker(source, **settings):
    shared = build(source, workers=3, **settings)
    assert contents(shared) == contents(build(source, "alone", workers=1, **settings))
    return shared


@pytest.mark.thinned
@pytest.mark.parametrize("make_file", [gzipped, table, archive, json_array])
def test_each_kind_of_file_is_shared(make_file, portions):
    assert texts_in(assert_same_as_one_worker(make_file())) == TEXTS
    assert portions() > 3


def note_process(text):
    Path(f"process-{os.getpid()}").touch()
    time.sleep(0.001)
    return text


def test_every_worker_runs_the_transforms():
    build(gzipped(), workers=3, transform=Function(note_process))
    assert len(list(Path().glob("process-*"))) == 3


@pytest.mark.thinned
@pytest.mark.parametrize("make_file", [gzipped, table, json_array])
def test_the_cutter_parses_no_record_that_it_can_count(make_file, monkeypatch):
    parse = RawRecords.parse

    def counting(self):
        with open(f"parsed-{os.getpid()}", "a") as file:
            file.write("." * len(self.texts))
        return parse(self)

    monkeypatch.setattr(RawRecords, "parse", counting)
    build(make_file(), workers=3, transform=Function(note_process))
    lines_by_process = [len(path.read_text()) for path in Path().glob("parsed-*")]
    assert sum(lines_by_process) == len(TEXTS)
    assert len(lines_by_process) == 3


@slow
@pytest.mark.parametrize(
    "settings",
    [
        {"shuffle": "global", "val_fraction": 0.1},
        {"shuffle": "window", "shuffle_window": 50, "max_tokens": 90_000},
        {"max_docs": 700},
        {"transform": [Dedup()]},
    ],
    ids=["global", "window", "max_docs", "dedup"],
)
def test_lines_with_several_records_or_none_keep_their_places(settings, portions):
    lines = [jsonl([{"text": text, "id": number}]) for number, text in enumerate(TEXTS + TEXTS[:50])]
    for number in (300, 301, 650):
        lines[number] = lines[number].rstrip()  # As after `cat`, where a file lacks its last line feed.
    lines[400:400] = [b"\n", b"broken\n", b'{"text": null}\n', b'{"text": "a"} {}\n']
    assert_same_as_one_worker(Files(path=gzipped(b"".join(lines)), on_error="skip", keep=["id"]), **settings)
    assert portions() > 3


def test_each_text_of_a_record_can_be_a_document(portions):
    pairs = [{"text": TEXTS[start : start + 2]} for start in range(0, len(TEXTS), 2)]
    folder = assert_same_as_one_worker(Files(path=gzipped(jsonl(pairs)), join=None))
    assert [line for _, _, line, _ in origins_in(folder)] == [number // 2 + 1 for number in range(len(TEXTS))]
    assert portions() > 3


@slow
@pytest.mark.parametrize("name", ["chats.jsonl.gz", "chats.json.gz"])
def test_conversations_are_shared(name, portions):
    chats = records(conversations(400))
    content = jsonl(chats) if "jsonl" in name else json.dumps(chats).encode()
    template = "{% for message in messages %}<{{ message.role }}>{{ message.content }}{{ eos_token }}{% endfor %}"
    tokenizer = Tokenizer(name="bytes", chat_template=str(write("template.jinja", template.encode())))
    assert_same_as_one_worker(Files(path=gzipped(content, name), chat=True), tokenizer=tokenizer, shuffle="global")
    assert portions() > 3


def test_a_condition_goes_along_to_the_worker_that_parses(portions):
    path = gzipped(jsonl([{"text": text, "score": number % 3} for number, text in enumerate(TEXTS)]))
    assert texts_in(build(Files(path=path, where="score==1"), workers=3)) == TEXTS[1::3]
    assert portions() > 3


class Shouting(Files):
    def read(self, unit):
        for batch in super().read(unit):
            yield Records([text.upper() for text in batch.texts])


def test_a_subclass_gets_parsed_batches_from_the_read_that_it_overrides(portions):
    assert texts_in(build(Shouting(path=gzipped()), workers=3)) == [text.encode().upper().decode() for text in TEXTS]
    assert portions() > 3


class ReusesItsList:
    def listing(self):
        return Listing(inputs=[Input(path="all", size=1 << 20)])

    def read(self, unit):
        batch = []
        for start in range(0, len(TEXTS), 5):
            batch[:] = [text.encode() for text in TEXTS[start : start + 5]]
            yield Records(batch)


def test_a_source_may_fill_the_same_list_for_each_batch(portions):
    assert texts_in(build(ReusesItsList(), workers=3)) == TEXTS
    assert portions() > 3


def test_damage_is_reported_at_its_line():
    with pytest.raises(TokprepError, match="line 901: broken JSON"):
        build(gzipped(jsonl(TEXTS[:900]) + b"broken\n" + jsonl(TEXTS[900:]) + b"{}\n"), workers=3)


@slow
def test_a_broken_row_of_a_shared_table_takes_no_other_with_it(portions):
    rows = [f'{number},"{number}\n{text}"\n' for number, text in enumerate(text.replace('"', "") for text in TEXTS)]
    rows[500], rows[900] = "one,cell,too many\n", '900,"closed"early\n'
    path = write("a.csv", "".join(["id,text\n", *rows]).encode())
    folder = assert_same_as_one_worker(Files(path=path, on_error="skip"))
    assert [int(text.partition("\n")[0]) for text in texts_in(folder)] == sorted({*range(len(TEXTS))} - {500, 900})
    assert portions() > 3
    line = 2 + "".join(rows[:500]).count("\n")
    with pytest.raises(TokprepError, match=f"line {line}: it has 3 cells"):
        build(path, "failing", workers=3)


def test_a_file_that_is_cut_off_gives_what_came_before(portions):
    path = write("a.jsonl.gz", gzipped().read_bytes()[:-2000])
    folder = assert_same_as_one_worker(Files(path=path, on_error="skip"))
    assert "cut off" in (folder / "skipped.log").read_text()
    assert portions() > 3


def test_the_files_after_a_shared_one_are_read(portions):
    for number in range(3):
        gzipped(jsonl(TEXTS[number * 400 :][:400]), f"data/{number}.jsonl.gz")
    assert texts_in(build("data", workers=3)) == TEXTS
    assert portions() > 3


def test_the_cache_serves_what_was_shared(monkeypatch):
    encoded = count_encoding(monkeypatch)
    build(gzipped(), "first", workers=3, cache_dir="cache")
    assert encoded() == len(TEXTS)
    assert texts_in(build("a.jsonl.gz", workers=3, cache_dir="cache")) == TEXTS
    assert encoded() == 0


@slow
def test_a_task_shares_its_file_and_leaves_nothing_to_encode(monkeypatch, portions):
    encoded = count_encoding(monkeypatch)
    folder = run_as_tasks(job(gzipped(), workers=3, shuffle="global"), 2)
    assert encoded() == len(TEXTS)
    assert portions() > 3
    assert contents(folder) == contents(build("a.jsonl.gz", "alone", workers=1, shuffle="global"))


def test_a_task_stops_sharing_when_it_has_enough(monkeypatch):
    encoded = count_encoding(monkeypatch)
    for task in tasks_of(job(gzipped(jsonl(make_texts(6000))), workers=3, max_tokens=100_000), 2):
        task()
    assert encoded() < 3000


@pytest.mark.parametrize("shuffle", ["none", "global"])
def test_a_killed_job_resumes_within_the_file(shuffle):
    settings = {"source": gzipped(), "shuffle": shuffle, "shard_tokens": 30_000}
    for step in (15, 30):
        assert crashes(partial(build, workers=3, **settings), step, workers_too=True)
    assert contents(build(workers=2, **settings)) == contents(build(out="alone", workers=1, **settings))


def test_a_file_that_changes_while_it_is_shared_is_refused(monkeypatch):
    path = gzipped()
    lines = streams.lines

    def touching(*arguments):
        for number, batch in enumerate(lines(*arguments)):
            if number == 20:
                os.utime(path, (0, 0))
            yield batch

    monkeypatch.setattr(streams, "lines", touching)
    with pytest.raises(TokprepError, match="changed"):
        build(path, workers=3)
