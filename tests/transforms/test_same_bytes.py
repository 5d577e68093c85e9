"""With transforms on, nothing is lost uncounted, and no workers, tasks, kills or repairs change a byte."""

import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.building.test_same_bytes import SIZES
from tests.interrupting import crash_and_finish, crashes
from tests.support import (
    FULL,
    build,
    byte_ids,
    contents,
    job,
    jsonl,
    make_texts,
    manifest_of,
    origins_in,
    slow,
    texts_in,
    write,
)
from tests.transforms.planting import SENTINELS, mix, removed_in, restyled, where
from tokprep import TokprepError
from tokprep.packers import BestFit, Concat
from tokprep.runtime import Resources
from tokprep.sinks import Documents
from tokprep.sources import Files
from tokprep.tokenization import Tokenizer
from tokprep.transforms import Decontaminate, Dedup, Drop, Fim, Length, NearDedup, Repeats

A, B = make_texts(40, words=(15, 30)), make_texts(15, 1, words=(15, 30))
ITEM = "what is the sum of seven and five times three"
FILES = {
    "a": [*A[:20], "tiny", *A[5:15], "", *A[20:], *B[10:], "=" * 40, restyled(A[0])],
    "b": [*B[:5], *A[30:], f"So {ITEM}?", *B[5:], *map(restyled, A[22:26]), B[0]],
}
CHOICES = {
    "source": st.sampled_from(["files", "mix"]),
    "shuffle": st.sampled_from(["none", "window", "global"]),
    "packer": st.sampled_from([Concat, BestFit]),
    "limit": st.sampled_from([{}, {}, {"max_tokens": 3000}, {"max_docs": 30}]),
    "val_fraction": st.sampled_from([0, 0.2]),
}


@pytest.fixture(autouse=True)
def _small_windows_and_tables(_work_in_tmp_path, shrink):
    for name, texts in (FILES | {"items": [ITEM]}).items():
        write(f"{name}.jsonl", texts)
    shrink(cleaning_window_documents=7, cleaning_window_tokens=600, dedup_table_bits=7)


def settings_of(source, packer, limit, **others):
    transform = [Dedup(), Length(min_chars=10), NearDedup(), Repeats(), Decontaminate(path="items.jsonl")]
    shape = {"packer": packer(), "seq_len": 64, "shuffle_window": 11, "shard_tokens": 1500}
    source = ["a.jsonl", "b.jsonl"] if source == "files" else mix(a={"weight": 2}, b={"max_epochs": 2.5})
    return {"source": source, "transform": transform, **shape, **limit, **others}


@settings(max_examples=30 if FULL else 8)
@given(chosen=st.fixed_dictionaries(CHOICES))
def test_each_document_is_written_or_counted(chosen):
    folder = build(**settings_of(**chosen), overwrite=True)
    manifest, removed, written = manifest_of(folder), removed_in(folder), Counter()
    for ids, path, record, position in (one for split in manifest["splits"] for one in origins_in(folder, split)):
        if path:
            assert ids == byte_ids([FILES[Path(path).stem][record - 1]])[position : position + len(ids)]
            written[Path(path).stem, record] += len(ids)
    gone = {where(line) for line in removed}
    assert len(gone) == len(removed) and not gone & written.keys()
    assert len({FILES[name][record - 1].lower() for name, record in written}) == len(written)
    for source in manifest["sources"]:
        listed = Counter(line["transform"] for line in removed if line["source"] == source["name"])
        assert listed == Counter(source["removed"])
        assert source["read"]["records"] == source["read"]["documents"] + listed.total() + source["skipped"]["empty"]
    read = sum(source["read"]["tokens"] for source in manifest["sources"])
    assert read == written.total() + sum(manifest["dropped"].values())
    if chosen["source"] == "files" and not chosen["limit"]:
        by_design = {"dedup": 26, "length": 1, "near_dedup": 5, "repeats": 1, "decontaminate": 1}
        assert manifest["sources"][0]["removed"] == by_design


@slow
@settings(max_examples=25 if FULL else 4)
@given(
    chosen=st.fixed_dictionaries(CHOICES | {"per_file": st.sampled_from([False, False, True])}),
    sizes=st.fixed_dictionaries({name: st.sampled_from(values) for name, values in SIZES.items()}),
    attempts=st.lists(st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(8, 90)), min_size=1, max_size=3),
    tasks=st.integers(1, 2),
    lost=st.integers(0, 5),
)
def test_any_workers_tasks_kills_and_repairs(chosen, sizes, attempts, tasks, lost):
    assume(not chosen["per_file"] or (chosen["source"] == "files" and chosen["shuffle"] != "global"))
    chosen = settings_of(**chosen, tokenizer=Tokenizer(name="bytes", extra_tokens=SENTINELS))
    chosen["transform"].append(Fim())
    expected = contents(build(out="expected", overwrite=True, workers=1, **chosen))
    shutil.rmtree("out", ignore_errors=True)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Resources, "sizes", replace(Resources().sizes, **sizes))
        crash_and_finish(chosen, attempts, tasks)
        assert contents("out") == expected
        shards = sorted(Path("out").rglob("*.npy"))
        shards[lost % len(shards)].unlink()
        Path("out/removed.log").unlink(missing_ok=True)  # a budget may end before the first removal
        job(workers=1, **chosen).run()
    assert contents("out") == expected


@slow
@pytest.mark.parametrize("shuffle", ["none", "window", "global"])
@pytest.mark.thinned
def test_crash_after_crash_in_a_mix(shuffle, shrink):
    shrink(checkpoint_seconds=0)
    chosen = settings_of("mix", Concat, {}, shuffle=shuffle)
    expected, attempts = contents(build(out="expected", **chosen)), 0
    while crashes(job(workers=1 + attempts % 2, **chosen).run, 12 + attempts):
        attempts += 1
    assert attempts > 2
    assert contents("out") == expected


def by_length(text):
    return len(text) % 3 == 0 or Drop(f"length {len(text)}")


@slow
@pytest.mark.parametrize("shuffle", ["global", "none", "window"])
@pytest.mark.thinned
def test_rules_are_counted_and_documents_written_the_same_after_crashes(shuffle, shrink):
    sink = Documents(shard_tokens=700)
    chosen = {"source": mix(a={"weight": 2}, b={"max_epochs": 2.5}), "transform": [Dedup(), by_length], "sink": sink}
    chosen |= {"shuffle": shuffle, "shuffle_window": 11, "val_fraction": 0.2, "max_tokens": 1500}
    expected = contents(build(out="expected", **chosen))
    shrink(checkpoint_seconds=0, chunk_bytes=500)
    attempts = 0
    while crashes(job(workers=1 + attempts % 2, **chosen).run, 15 + 5 * attempts):
        attempts += 1
    assert attempts > 1
    assert contents("out") == expected
    source = manifest_of("out")["sources"][0]
    assert sum(source["rules"]["by_length"].values()) == source["removed"]["by_length"]
    assert all(("rule" in line) == (line["transform"] == "by_length") for line in removed_in("out"))
    Path("out/train_000001.parquet").unlink()
    assert contents(build(**chosen)) == expected


def test_damage_stops_the_job_only_if_it_is_reached_and_going_on_lists_each_copy_once():
    write("c.jsonl", jsonl([A[0], A[1], A[0], A[2]]) + b"broken\n" + jsonl([A[1], A[3]]))
    settings = {"transform": [Dedup()], "shard_tokens": 100}
    assert texts_in(build("c.jsonl", "few", max_tokens=len(byte_ids(A[:2])), **settings)) == A[:2]
    with pytest.raises(TokprepError, match="line 5"):
        build("c.jsonl", **settings)
    assert texts_in(build(Files(path="c.jsonl", on_error="skip"), **settings)) == A[:4]
    assert [line["record"] for line in removed_in("out")] == [3, 6]
