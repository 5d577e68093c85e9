"""A folder that has been damaged, collected from, or sent elsewhere."""

import errno
import os
import shutil
from pathlib import Path

import pytest

from tests.standin_hub import parquet_of
from tests.support import auto_ids, build, cli, contents, flat, ids_in, job, jsonl, make_texts, manifest_of, slow, write
from tokprep import Job, TokprepError
from tokprep.runtime import Resources
from tokprep.sinks import Megatron
from tokprep.sources import Files
from tokprep.tokenization import Tokenizer

TEXTS = make_texts(30)


@pytest.mark.thinned
@pytest.mark.parametrize("name", ["tokenizer/tokenizer.json", "tokenizer/tokprep.json", "config.yaml", "skipped.log"])
def test_a_truncated_side_file_is_made_again_and_never_called_finished(name):
    source = Files(path=write("a.jsonl", jsonl(TEXTS) + b"broken\n"), on_error="skip")
    expected = contents(build(source))
    write(f"out/{name}", expected[name][:-5])
    assert not job(source).run().was_finished
    assert contents("out") == expected
    write(f"out/{name}", expected[name][:-5])
    shutil.rmtree("out/.tokprep")
    with pytest.raises(TokprepError, match=rf"{name}.*overwrite=true"):
        build(source)
    assert contents(build(source, overwrite=True)) == expected


def garble(path):
    lines = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join(b"{garbled\n" if number % 2 == 0 else line for number, line in enumerate(lines)))


@pytest.mark.thinned
@pytest.mark.parametrize("finished", [True, False])
@pytest.mark.parametrize(
    "damage",
    [
        lambda: garble(Path("out/.tokprep/0/journal")),
        lambda: write("out/.tokprep/0/journal", b""),
        lambda: garble(Path("out/.tokprep/plan.json")),
    ],
    ids=["journal", "emptied", "plan"],
)
def test_the_advice_for_a_damaged_journal_or_plan_works(damage, finished):
    path, sink = write("a.jsonl", TEXTS), Megatron(shard_tokens=1000)
    expected = contents(build(path, sink=sink)) | {"train_000001.notes": b"mine"}
    write("out/train_000001.notes", b"mine")
    damage()
    Path("out/train_000002.bin" if finished else "out/manifest.json").unlink()
    before = contents("out")
    with pytest.raises(TokprepError, match=r"is damaged.*overwrite=true"):
        build(path, sink=sink)
    with pytest.raises(TokprepError, match="overwrite=true"):
        build(path, sink=sink, seed=1)
    assert contents("out") == before
    assert contents(build(path, sink=sink, overwrite=True)) == expected


class TestCollecting:
    def test_the_files_outlive_their_output(self):
        expected = contents(build(write("a.jsonl", TEXTS), collect_dir="all"))["train_000000.npy"]
        assert Path("all/out_train_000000.npy").samefile("out/train_000000.npy")
        shutil.rmtree("out")
        assert contents(shutil.copytree("all", "copy", symlinks=True)) == {"out_train_000000.npy": expected}
        assert build("a.jsonl", collect_dir="all") and contents("all") == contents("copy")

    def test_another_file_system_gets_copies(self, monkeypatch):
        def cannot_link(*_):
            raise OSError(errno.EXDEV, "Invalid cross-device link")

        monkeypatch.setattr(os, "link", cannot_link)
        for _ in range(2):
            expected = contents(build(write("a.jsonl", TEXTS), collect_dir="all"))["train_000000.npy"]
            assert contents("all") == {"out_train_000000.npy": expected}

    def test_a_rebuilt_output_replaces_its_own_files_and_the_first_releases_links_but_no_others(self):
        folder = build(write("a.jsonl", TEXTS), shard_tokens=3000)
        Path("all").mkdir()
        Path("all/out_train_000000.npy").symlink_to(folder / "train_000000.npy")
        build("a.jsonl", shard_tokens=3000, collect_dir="all")
        assert [path.is_symlink() for path in Path("all").iterdir()] == [False, False]
        rebuilt = contents(build("a.jsonl", max_tokens=9, collect_dir="all", overwrite=True))
        assert contents("all") == {"out_train_000000.npy": rebuilt["train_000000.npy"]}
        with pytest.raises(TokprepError, match="belongs to something else"):
            build("a.jsonl", "other/out", collect_dir="all")


@slow
@pytest.mark.parametrize(("name", "shuffle"), [("a.jsonl", "window"), ("a.parquet", "global")])
def test_a_shuffled_url_is_reproduced_from_a_local_copy_and_that_again(name, shuffle, hub):
    texts = make_texts(4000)
    hub.plain_files[f"/{name}"] = content = jsonl(texts) if name == "a.jsonl" else parquet_of(texts)
    original = ids_in(build(f"{hub.url}/{name}", "sent", shuffle=shuffle))
    assert ids_in(build(write(name, content), "unaided", shuffle=shuffle)) != original
    assert "the ids match" in cli("reproduce=sent", f"source.path={name}", "output_dir=again").stdout
    assert ids_in(build(name, "third", shuffle=shuffle, reproduce="again")) == original


@pytest.mark.parametrize("place", ["output folder.*output_dir", r"scratch folder.*resources\.scratch"])
def test_a_full_disk_is_named(place, monkeypatch, shrink):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def opening(path, mode="r", *arguments, real=Path.open, **options):
        return (full if "x" in mode and "scratch" in path.parts else real)(path, mode, *arguments, **options)

    tokenizer = Tokenizer(name="bytes")
    tokenizer.resolve()
    shrink(slots_per_worker=0)
    monkeypatch.setattr(*((Path, "open", opening) if "scratch" in place else (os, "posix_fadvise", full)))
    with pytest.raises(TokprepError, match=f"no room in the {place}"):
        Job(tokenizer=tokenizer, resources=Resources(scratch="scratch"), output_dir="out").run()


@slow
def test_a_folder_begun_in_format_1_keeps_its_tokenizers_ids_and_says_so(monkeypatch, caplog):
    from tokenizers import Tokenizer as Backend

    name, texts = "google-t5/t5-small", ["a ------- b"]
    path, tokenizer = write("a.jsonl", b"broken\n"), Tokenizer(name=name)
    with monkeypatch.context() as patch, pytest.raises(TokprepError, match="broken JSON"):
        patch.setattr("tokprep.output.compat.FORMAT_VERSION", 1)
        patch.setattr("tokprep.building.apply.Attempt.withdraw", lambda attempt: None)  # That release left its folder.
        build(path, tokenizer=tokenizer)
    build(write(path, texts), tokenizer=tokenizer)
    as_released = Backend.from_file("out/tokenizer/tokenizer.json").encode(texts[0]).ids
    assert ids_in("out") == as_released != flat(auto_ids(name, texts))
    assert manifest_of("out")["format_version"] == 1 and "overwrite=true" in caplog.text
    assert ids_in(build(path, tokenizer=tokenizer, overwrite=True)) == flat(auto_ids(name, texts))
