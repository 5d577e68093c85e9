"""The main job: exact shards, exact budgets, and a folder that knows what it holds."""

import numpy as np
import pytest
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import (
    FULL,
    build,
    byte_ids,
    contents,
    ids_in,
    job,
    make_texts,
    manifest_of,
    origins_in,
    texts_in,
    write,
)
from tokprep import TokprepError
from tokprep.sinks import Megatron, Npy
from tokprep.sources import Files


@settings(max_examples=25 if FULL else 10)
@given(
    st.lists(st.text("abé", min_size=1, max_size=25), min_size=1, max_size=8),
    st.integers(5, 30),
    st.none() | st.integers(1, 5),
    st.none() | st.integers(5, 90),
)
def test_shards_are_the_stream_cut_exactly(texts, shard_tokens, seq_len, max_tokens):
    texts = ["first", *texts]
    path = write("a.jsonl", texts)
    folder = build(path, shard_tokens=shard_tokens, seq_len=seq_len, max_tokens=max_tokens, overwrite=True)
    taken = byte_ids(texts)[:max_tokens]
    kept, size = taken[: len(taken) - len(taken) % (seq_len or 1)], shard_tokens - shard_tokens % (seq_len or 1)
    shards = [np.load(shard).tolist() for shard in sorted(folder.glob("train_*.npy"))]
    assert shards == [kept[start : start + size] for start in range(0, len(kept), size)]
    manifest = manifest_of(folder)
    assert (manifest["tokens"], manifest["dropped"]["short_row"]) == (len(kept), len(taken) - len(kept))
    assert manifest["documents"] == 1 + kept[:-1].count(256)
    assert manifest["stopped_by"] == ("max_tokens" if len(taken) < len(byte_ids(texts)) else None)
    for ids, _, record, position in origins_in(folder):
        assert ids == byte_ids([texts[record - 1]])[position : position + len(ids)]


def test_long_and_exactly_fitting_documents_leave_no_empty_shard():
    folder = build(write("a.jsonl", ["x" * 24, "y" * 9, "z" * 4, "w" * 4]), sink=Megatron(shard_tokens=10))
    assert [path.stat().st_size // 2 for path in sorted(folder.glob("*.bin"))] == [25, 10, 10]


@pytest.mark.parametrize("dtype", ["uint16", "uint32", "int32", "int64"])
def test_a_shard_is_what_numpy_would_save_and_the_manifest_says_so(dtype, tmp_path):
    folder = build(write("a.jsonl", ["ab"]), sink=Npy(dtype=dtype))
    np.save("expected.npy", np.array([97, 98, 256], dtype))
    content, manifest = (folder / "train_000000.npy").read_bytes(), manifest_of(folder)
    assert content == (tmp_path / "expected.npy").read_bytes()
    assert (manifest["format_version"], manifest["dtype"]) == (3, dtype)
    recorded = manifest["shards"][0]["files"]["train_000000.npy"]
    assert recorded == {"size": len(content), "xxh3": xxhash.xxh3_64_hexdigest(content)}


def test_a_source_that_falls_short_is_a_warning_with_both_numbers():
    folder = build(write("a.jsonl", ["abc"]), max_tokens="1k")
    assert manifest_of(folder)["warnings"] == [
        "The source gave 4 tokens, short of max_tokens=1,000. The output is usable. "
        "If you need the full amount, give the job more input."
    ]


def test_max_docs_counts_records_and_max_rows_counts_rows():
    path = write("a.jsonl", ["a", "", "b", "c"])
    assert texts_in(build(path, max_docs=3)) == ["a", "b"]
    assert manifest_of("out")["stopped_by"] == "max_docs"
    assert ids_in(build(path, "rows", seq_len=1, max_rows=3)) == [97, 256, 98]


def test_the_worker_count_changes_no_byte():
    for number in range(40):
        write(f"d/{number}.jsonl", make_texts(3000 if number == 7 else 5, seed=number))
    one, many = (contents(build("d", f"out{n}", workers=n, shard_tokens=100_000, shuffle=True)) for n in (1, 5))
    assert one == many


def test_a_finished_folder_is_left_alone(tmp_path):
    path = write("a.jsonl", ["a"])
    build(path)
    before = {file: file.stat().st_mtime_ns for file in tmp_path.glob("out/**/*")}
    assert job(path).run().was_finished
    path.unlink()
    assert job(path).run().was_finished
    assert before == {file: file.stat().st_mtime_ns for file in tmp_path.glob("out/**/*")}


def test_another_config_is_refused_by_name_and_overwrite_spares_other_files():
    path = write("a.jsonl", make_texts(20))
    folder = build(path, shard_tokens=500)
    write("out/notes.txt", b"mine")
    with pytest.raises(TokprepError, match=r"seq_len was null and is now 8.*overwrite=true"):
        build(path, shard_tokens=500, seq_len=8)
    build(path, sink=Megatron(), overwrite=True)
    assert contents(folder) == contents(build(path, "fresh", sink=Megatron())) | {"notes.txt": b"mine"}


def test_a_first_attempt_that_made_nothing_is_in_nobodys_way():
    path = write("a.jsonl", [{"body": "a"}])
    with pytest.raises(TokprepError, match="text_key"):
        build(path)
    assert texts_in(build(Files(path=path, text_key="body"))) == ["a"]


@pytest.mark.parametrize("overwrite", [False, True])
def test_files_that_tokprep_did_not_write_are_never_replaced(overwrite):
    theirs = write("out/train_000000.npy", b"theirs")
    with pytest.raises(TokprepError, match="did not write"):
        build(write("a.jsonl", ["a"]), overwrite=overwrite)
    assert theirs.read_bytes() == b"theirs"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: write("d/a.jsonl", ["x", "b"]), r"a\.jsonl has changed"),
        (lambda: write("d/a.jsonl", ["a", "b", "appended"]), r"a\.jsonl has changed"),
        (lambda: write("d/a.jsonl", ["a"]), r"a\.jsonl has changed"),
        (lambda: write("d/0.jsonl", ["new"]), r"did not have.*0\.jsonl"),
    ],
)
def test_a_change_to_consumed_input_is_refused(change, message):
    write("d/a.jsonl", ["a", "b"])
    write("d/b.jsonl", ["c", "d"])
    build("d", max_tokens=6)
    write("d/a.jsonl", ["a", "b"])  # only its date changes
    write("d/b.jsonl", ["c", "this was never consumed"])
    assert job("d", max_tokens=6).run().was_finished
    change()
    with pytest.raises(TokprepError, match=message):
        build("d", max_tokens=6)


def test_per_file_mirrors_the_tree_limits_each_file_and_picks_up_new_ones():
    write("d/x/a.jsonl", ["aaaa", "bb"])
    write("d/y/b.jsonl", ["c"])
    write("d/y/empty.jsonl", b"")
    folder = build("d", per_file=True, max_tokens=6)
    first = (folder / "x/a.npy").stat().st_ino
    write("d/x/0.jsonl", ["d"])
    build("d", per_file=True, max_tokens=6)
    found = {str(path.relative_to(folder)): np.load(path).tolist() for path in folder.glob("*/*.npy")}
    assert found == {"x/a.npy": byte_ids(["aaaa", "bb"])[:6], "y/b.npy": [99, 256], "x/0.npy": [100, 256]}
    assert (manifest_of(folder)["tokens"], (folder / "x/a.npy").stat().st_ino) == (10, first)


def test_per_file_refuses_two_inputs_with_one_output_name():
    write("d/a.jsonl", ["a"])
    write("d/a.json", ["b"])
    with pytest.raises(TokprepError, match="same output name"):
        build("d", per_file=True)


def test_the_default_folder_depends_on_the_identity_alone():
    def name(source="data/a.jsonl", **settings):
        return job(source, None, **settings).folder.name

    assert name(max_tokens="1k") == name(Files(path="./data/a.jsonl", on_error="skip"), max_tokens=1e3, workers=7)
    assert name(max_tokens="1k") != name(max_tokens="2k")
    assert name(seq_len=8).startswith("a-bytes-8-npy-")


def test_a_file_in_the_way_of_a_shard_is_neither_published_nor_overwritten():
    for name in "abc":
        write(f"d/{name}.jsonl", [name])
    theirs = write("out/a.npy", b"theirs")
    for overwrite in (False, False, True):
        with pytest.raises(TokprepError, match=r"a\.npy is in the way"):
            build("d", per_file=True, overwrite=overwrite)
    assert theirs.read_bytes() == b"theirs"
    theirs.unlink()
    assert np.load(build("d", per_file=True) / "a.npy").tolist() == [97, 256]


def test_per_file_goes_on_when_finished_inputs_were_removed_and_can_be_reproduced():
    first = write("d/b.jsonl", ["b"])
    build("d", per_file=True)
    first.unlink()
    write("d/a.jsonl", b"broken")
    with pytest.raises(TokprepError, match="broken JSON"):
        build("d", per_file=True)
    write("d/a.jsonl", ["a"])
    assert manifest_of(build("d", per_file=True))["documents"] == 2
    write(first, ["b"])
    assert job("d", "again", per_file=True, reproduce="out").run().documents == 2


def test_the_size_limit_cannot_change_once_it_has_skipped_a_record():
    path = write("a.jsonl", ["a", "x" * 99])
    build(Files(path=path, on_error="skip", max_document_bytes=50))
    with pytest.raises(TokprepError, match="max_document_bytes=50"):
        build(Files(path=path, on_error="skip"))
