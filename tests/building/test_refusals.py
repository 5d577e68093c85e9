"""A command that would lose or double data is refused, and has then written nothing."""

import gzip
import shutil
from pathlib import Path

import pytest

from tests.interrupting import tasks_of
from tests.support import build, contents, job, make_texts, manifest_of, slow, texts_in, write
from tokprep import Job, TokprepError
from tokprep.building.launches import OwnLaunch, claim
from tokprep.building.task_status import Task
from tokprep.job import store_of
from tokprep.sources import Files, Ingredient, Mix, Tokens
from tokprep.transforms import Length

TEXTS = make_texts(300)


def everything_in(folder):
    """Return every file's bytes, the hidden ones too, except for the leases."""
    paths = (path for path in Path(folder).rglob("*") if path.is_file() and "locks" not in path.parts)
    return {path: path.read_bytes() for path in paths}


@pytest.mark.thinned
@pytest.mark.parametrize(("source", "output"), [("latest", "out"), ("out", "latest"), ("here/out", "out")])
def test_an_output_is_known_by_any_of_its_paths(source, output):
    before = everything_in(build(write("a.jsonl", TEXTS)))
    Path("latest").symlink_to("out")
    Path("here").symlink_to(".")
    with pytest.raises(TokprepError, match="is inside the output folder"):
        build(Tokens(path=source), output, overwrite=True)
    with pytest.raises(TokprepError, match="after and output_dir name the same folder"):
        build("a.jsonl", output, after=source, overwrite=True)
    with pytest.raises(TokprepError, match="reproduce and output_dir name the same folder"):
        Job.from_overrides([f"reproduce={source}", f"output_dir={output}", "overwrite=true"]).run()
    assert everything_in(Path("out").absolute()) == before


def test_a_link_to_one_of_an_outputs_shards_is_not_overwritten_either():
    build(write("a.jsonl", TEXTS))
    Path("ids.npy").symlink_to("out/train_000000.npy")
    with pytest.raises(TokprepError, match="is inside the output folder"):
        build(Tokens(path="ids.npy"), overwrite=True)
    assert texts_in("out") == TEXTS


@pytest.mark.thinned
@pytest.mark.parametrize("change", [{"max_tokens": 30_000, "grow": True}, {"overwrite": True}, {}])
def test_a_command_that_meets_a_writing_task_leaves_its_job_unharmed(change, shrink):
    shrink(grace_seconds=0.05)
    settings = {"source": write("a.jsonl", TEXTS), "max_tokens": 20_000, "shard_tokens": 3000}
    *before_writing, first_writer, second_writer, finish = tasks_of(job(**settings), 2)
    for task in (*before_writing, first_writer):
        task()
    before = everything_in("out")
    with store_of(job(**settings)).lease("write-0"), pytest.raises(TokprepError, match=r"Another job .* is writing"):
        build(**settings | change)
    assert everything_in("out") == before
    second_writer()
    assert contents(finish().folder) == contents(build(out="expected", **settings))


def test_an_output_is_not_changed_under_tasks_that_are_still_queued():
    build(write("a.jsonl", TEXTS), max_tokens=2000)
    Path("out/train_000000.npy").unlink()
    again = job("a.jsonl", max_tokens=2000)
    higher = job("a.jsonl", max_tokens=3000, grow=True)
    with OwnLaunch(Path("logs")) as first, OwnLaunch(Path("logs")) as second:
        assert claim(again, store_of(again), first).parts == [0]
        first.add([Task(output=str(again.folder), phase="build", part=0)])
        first.end_preparing()
        before = everything_in("out")
        with pytest.raises(TokprepError, match="Tasks are running or queued"):
            claim(higher, store_of(higher), second)
    assert everything_in("out") == before


class TestMovedInputs:
    @pytest.fixture(autouse=True)
    def _built_and_moved(self):
        write("data/a.jsonl", TEXTS[:100])
        write("data/b.jsonl", TEXTS[100:200])
        build("data", shard_tokens=5000)
        Path("data").rename("data2")

    def test_the_advice_adds_no_file_twice(self):
        with pytest.raises(TokprepError, match="grow=true, which adds no file twice"):
            build("data2", shard_tokens=5000)
        assert texts_in(build("data2", shard_tokens=5000, grow=True)) == TEXTS[:200]
        Path("out/train_000001.npy").unlink()
        assert texts_in(build("data2", shard_tokens=5000)) == TEXTS[:200]

    def test_a_renamed_file_is_known_by_its_content_and_a_new_one_is_added(self):
        Path("data2/a.jsonl").rename("data2/z.jsonl")
        write("data2/a.jsonl", TEXTS[200:])
        assert texts_in(build("data2", shard_tokens=5000, grow=True)) == TEXTS

    def test_a_file_that_was_packed_otherwise_gets_a_warning(self, caplog):
        write("data2/a.jsonl.gz", gzip.compress(Path("data2/a.jsonl").read_bytes()))
        Path("data2/a.jsonl").unlink()
        build("data2", shard_tokens=5000, grow=True)
        assert "named like inputs that are gone" in caplog.text

    def test_a_copy_beside_the_original_is_not_added(self):
        shutil.copytree("data2", "data")
        assert texts_in(build("data2", shard_tokens=5000, grow=True)) == TEXTS[:200]

    def test_growing_is_not_advised_where_it_would_be_refused(self):
        Path("data2").rename("data")
        write("other/a.jsonl", TEXTS[200:])
        with pytest.raises(TokprepError, match="It cannot grow either") as refusal:
            build("other", shard_tokens=5000)
        assert "with grow=true" not in str(refusal.value)


def two_sources(small_epochs=1):
    small = Ingredient(source=Files(path=write("small.jsonl", TEXTS[:20])), max_epochs=small_epochs)
    return Mix(sources={"small": small, "large": Ingredient(source=Files(path=write("large.jsonl", TEXTS[20:])))})


@slow
@pytest.mark.thinned
@pytest.mark.parametrize("shard_tokens", [1000, 100_000])
def test_either_advice_for_a_source_that_runs_out_works_as_typed(shard_tokens):
    settings = {"shard_tokens": shard_tokens}
    with pytest.raises(TokprepError, match=r"small runs out.*max_epochs=(\d+).*set max_tokens=(\d+)") as refusal:
        build(two_sources(), max_tokens=20_000, **settings)
    epochs, limit = (
        int(str(refusal.value).split(key)[1].split()[0].rstrip(".,")) for key in ("max_epochs=", "max_tokens=")
    )
    assert Path("out").exists() == (shard_tokens == 1000)  # Without a shard, nothing is left.
    if shard_tokens == 1000:
        shutil.copytree("out", "lower")
    for out, advised in [("out", (epochs, 20_000)), ("lower", (1, limit))]:
        advised_settings = {"source": two_sources(advised[0]), "max_tokens": advised[1], **settings}
        assert contents(build(out=out, **advised_settings)) == contents(build(out=f"fresh_{out}", **advised_settings))


def test_a_mix_that_ends_with_most_of_a_source_unread_says_so():
    (warning,) = manifest_of(build(two_sources()))["warnings"]
    assert "ended when source.sources.small ran out, with most of large unused" in warning
    assert manifest_of(build(two_sources(small_epochs=10), "longer"))["warnings"] == []


def test_a_source_that_a_transform_empties_is_named_with_the_cause():
    settings = {"source": two_sources(), "transform": [Length(min_chars=9999, sources=["small"])]}
    cause = r"source\.sources\.small g[ai]ves? no tokens.*20 removed by length.*Loosen transform\.length"
    with pytest.raises(TokprepError, match=cause):
        build(max_tokens=5000, **settings)
    settings["source"].sources = dict(reversed(settings["source"].sources.items()))
    (warning,) = manifest_of(build(out="no_limit", **settings))["warnings"]
    with pytest.raises(TokprepError, match=cause):
        raise TokprepError(warning)
