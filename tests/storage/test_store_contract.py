"""What every `OutputStore` has to do. A further kind of bucket is one class that passes these tests."""

import shutil
import threading
import time
import uuid
from functools import partial
from pathlib import Path

import boto3
import numpy as np
import pytest
import xxhash

from tests.real_s3 import WEED, seaweedfs
from tests.release.snapshots import bucket_environment
from tests.standin_s3 import standin_s3
from tests.support import FULL, build, contents, job, make_texts, slow, write
from tokprep.sizes import Sizes
from tokprep.storage import locate
from tokprep.storage.bucket import Stat, Versioned
from tokprep.storage.bucket_store import BucketStore
from tokprep.storage.lease import Busy
from tokprep.storage.local_store import LocalStore
from tokprep.storage.s3_store import S3Store

SIZES = Sizes(bucket_heartbeat_seconds=0.1, heartbeat_seconds=0.1, grace_seconds=0.1, download_block_bytes=10)
JOURNAL = ".tokprep/0/journal"


class FlatStore(BucketStore):
    """A made-up service, which keeps each object as a file in one flat folder."""

    _one_at_a_time = threading.Lock()

    def _path(self, name):
        folder = Path(self.location.removeprefix("flat://root"))
        folder.mkdir(parents=True, exist_ok=True)
        return folder / name.replace("/", "|")

    def list_objects(self, prefix):
        names = (path.name.replace("|", "/") for path in self._path("").iterdir())
        objects = {name: self.get_object(name) for name in names if name.startswith(prefix)}
        return {name: Stat(len(stored.content), stored.version) for name, stored in objects.items() if stored}

    def get_object(self, name, span=None):
        try:
            content = self._path(name).read_bytes()
        except FileNotFoundError:
            return None
        return Versioned(content[span.start : span.stop] if span else content, xxhash.xxh3_64_hexdigest(content))

    def put_object(self, name, content):
        draft = self._path("").with_name(uuid.uuid4().hex)
        draft.write_bytes(content)
        draft.replace(self._path(name))

    def put_object_if(self, name, content, version):
        with self._one_at_a_time:
            stored = self.get_object(name)
            if (stored and stored.version) != version:
                return None
            self.put_object(name, content)
            return self.get_object(name).version

    def upload(self, name, path):
        self.put_object(name, path.read_bytes())

    def download(self, name, path):
        path.write_bytes(self.read(name))

    def delete_object(self, name):
        self._path(name).unlink(missing_ok=True)

    def abort_uploads(self, names):
        pass


@pytest.fixture(scope="module")
def moto():
    with standin_s3() as (url, _):
        yield url


@pytest.fixture(scope="module")
def seaweed():
    if not (FULL and WEED):
        pytest.skip("needs TOKPREP_FULL_TESTS=1, and SeaweedFS on PATH")
    with seaweedfs("made-up", "made-up") as url:
        yield url


@pytest.fixture(params=["folder", "flat", "moto", "seaweed"])
def open_store(request, tmp_path, monkeypatch):
    """A function that opens the same output each time, as another machine would."""
    if request.param == "folder":
        return partial(LocalStore, tmp_path / "out", SIZES)
    if request.param == "flat":
        store_type, url = FlatStore, f"flat://root{tmp_path}/objects"
    else:
        for name, value in bucket_environment(request.getfixturevalue(request.param)).items():
            monkeypatch.setenv(name, value)
        bucket = uuid.uuid4().hex
        boto3.client("s3").create_bucket(Bucket=bucket)
        store_type, url = S3Store, f"s3://{bucket}/out"
    return lambda: store_type(url, tmp_path / uuid.uuid4().hex / "out", SIZES)


def test_a_published_file_is_listed_and_read_whole_or_by_ranges(open_store):
    writer = open_store()
    assert not writer.exists()
    writer.publish("index/a.bin", write(writer.folder / ".tokprep/0/draft", bytes(range(40))))
    writer.write("b.txt", b"old")
    writer.write("b.txt", b"newer")
    writer.write(".tokprep/plan.json", b"{}")

    for store in (writer, open_store()):
        store.refresh()
        assert store.exists()
        assert (store.size("index/a.bin"), store.size("b.txt"), store.size("index/a")) == (40, 5, None)
        assert store.children() == [".tokprep", "b.txt", "index"]
        assert (store.children("index"), store.children("absent")) == (["a.bin"], [])
        assert store.names() == ["b.txt", "index/a.bin"]
        assert [store.read("b.txt", *span) for span in [(), (1, 3), (3, 99), (5, 9)]] == [b"newer", b"ew", b"er", b""]
        assert store.array("index/a.bin", np.dtype("u1"), 4, 30)[3:25].tolist() == list(range(7, 29))
        with pytest.raises(FileNotFoundError):
            store.read("absent")
        with store.on_disk(["index/a.bin", "absent"]) as folder:
            assert (folder / "index/a.bin").read_bytes() == bytes(range(40))
        assert (store.local_copy("index") / "a.bin").read_bytes() == bytes(range(40))


def test_a_file_that_was_not_written_to_its_end_does_not_appear(open_store):
    store = open_store()
    store.write("a", b"whole")
    with pytest.raises(ZeroDivisionError), store.writing("a") as file:
        file.write(b"ha")
        raise ZeroDivisionError
    assert open_store().read("a") == b"whole"


def test_deleting_files_and_folders(open_store):
    store = open_store()
    for name in ("a", "ab", "d/a", "d/e/a", "de/a"):
        store.write(name, b"x")
    store.delete(["a", "absent"])
    store.delete_folder("d")
    assert store.names() == open_store().names() == ["ab", "de/a"]


def test_a_store_knows_its_own_location(open_store):
    store = open_store()
    store.write("a", b"x")
    assert store.is_at(f"{store}/") and store.contains(f"{store}/a")
    assert not store.is_at(f"{store}/a") and not store.contains(f"{store}2/a")


def test_another_machine_restores_what_was_saved_of_a_work_file(open_store):
    def restored():
        other = open_store()
        other.restore([JOURNAL])
        return (other.folder / JOURNAL).read_bytes()

    store = open_store()
    write(store.folder / JOURNAL, b"one two")
    store.save_range(JOURNAL, 0, 3)
    store.save_bytes(JOURNAL, b" two", 3)
    assert restored() == b"one two"

    write(store.folder / JOURNAL, b"one")
    store.discard(JOURNAL, {JOURNAL: 3})
    assert restored() == b"one"

    write(store.folder / JOURNAL, b"one three")
    store.save(JOURNAL)
    assert restored() == b"one three"
    assert open_store().size(JOURNAL) == 9


def test_a_lease_has_one_holder_at_a_time(open_store):
    first, second = open_store(), open_store()
    with first.lease("part-0") as held, second.lease("part-1"):
        assert second.lease_names() == ["part-0", "part-1"]
        with pytest.raises(Busy, match="is writing"), second.lease("part-0"):
            pass
        held.check()
    with second.lease("part-0") as held:
        held.check()


def test_a_process_that_waits_for_a_lease_gets_it_when_it_is_released(open_store):
    events = []

    def wait_for_it():
        with open_store().lease("folder", wait=True):
            events.append("taken")

    waiting = threading.Thread(target=wait_for_it)
    with open_store().lease("folder"):
        waiting.start()
        time.sleep(0.3)
        events.append("released")
    waiting.join()
    assert events == ["released", "taken"]


@slow
def test_a_further_kind_of_bucket_needs_only_its_class_and_one_line(monkeypatch, tmp_path):
    monkeypatch.setitem(locate._BUCKETS, "flat", FlatStore)
    url = f"flat://root{tmp_path}/objects"
    settings = {"source": write("a.jsonl", make_texts(100)), "shard_tokens": 4000, "val_fraction": 0.2}
    build(out=url, max_tokens=5000, **settings)
    shutil.rmtree("outputs")
    job(out=url, max_tokens=9000, grow=True, **settings).run()
    store = FlatStore(url)
    assert {name: store.read(name) for name in store.names()} == contents(build(max_tokens=9000, **settings))
