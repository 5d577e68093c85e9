"""One config gives the same files, whatever the workers, the tasks, the kills and the sizes of things inside."""

import gzip
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.interrupting import crash_and_finish, run_as_tasks, tasks_of
from tests.release import cases
from tests.release.test_pinned import GOLDEN, corpus  # noqa: F401
from tests.standin_hub import parquet_of
from tests.support import FULL, build, contents, job, jsonl, make_texts, slow, write
from tokprep import packers, sinks
from tokprep.runtime import Resources
from tokprep.sources import Files, Ingredient, Mix, Tokens

SINKS = [sinks.Npy, sinks.Jsonl, sinks.Parquet, sinks.Megatron, sinks.Datatrove, sinks.Olmo, sinks.Llmc, sinks.NanoGpt]
SIZES = {
    "chunk_bytes": [300, 5000],
    "chunk_entries": [3, 50_000],
    "durable_block_bytes": [1, 9000],
    "temporary_block_bytes": [1, 9000],
    "least_tokens_per_call": [1, 10_000],
    "step_bytes": [900, 1 << 20],
    "slice_bytes": [900, 1 << 20],
    "sort_in_memory": [30, 1000],
    "sort_bucket_bits": [2, 4],
    "batch_bytes": [2000, 1 << 20],
    "regroup_bytes": [500, 1 << 20],
    "read_gap_bytes": [0, 1000],
    "read_ahead_bytes": [1, 1 << 20],
    "checkpoint_seconds": [0, 60, 60],
    "slots_per_worker": [0, 2],
    "small_file_bytes": [0, 1 << 20],
}


class Backwards:
    """A user's packer whose result would show where its batches end."""

    pads = False

    def pack(self, documents, row_tokens, pad_id):
        yield documents.take(np.arange(len(documents))[::-1][: len(documents) - 1 or 1])


def source_of(kind):
    web, code = Files(path="web", on_error="skip"), Files(path="code.parquet")
    if kind == "mix":
        return Mix(sources={"web": Ingredient(source=web, weight=2), "code": Ingredient(source=code, max_epochs=2.5)})
    return Tokens(path="tokens") if kind == "tokens" else web


@pytest.fixture
def _inputs():
    write("web/a.jsonl", jsonl(make_texts(20)) + b"broken\n" + jsonl(["", *make_texts(10, 1)]))
    write("web/b.jsonl.gz", gzip.compress(jsonl(make_texts(25, 2))))
    write("web/c.jsonl", [{"text": text, "ballast": "x" * 6000} for text in make_texts(30, 3)])  # of three units
    write("code.parquet", parquet_of(make_texts(15, 4)))
    build(source_of("files"), "tokens", shard_tokens=5000)


@slow
@pytest.mark.usefixtures("_inputs")
@settings(max_examples=20 if FULL else 5)
@given(
    source=st.sampled_from(["files", "mix", "mix", "tokens"]),
    sink=st.sampled_from(SINKS),
    packer=st.sampled_from([packers.Concat, packers.BestFit, packers.Pad, Backwards]),
    shuffle=st.sampled_from(["none", "window", "global"]),
    validation=st.sampled_from([{}, {"val_fraction": 0.2}, {"val_fraction": 0.2, "val_tokens": 900}]),
    limit=st.sampled_from([{}, {}, {"max_tokens": 5000}, {"max_rows": 70}, {"max_docs": 40}]),
    apart=st.sampled_from([{}, {}, {}, {"parts": 2}, {"per_file": True}]),
    sizes=st.fixed_dictionaries({name: st.sampled_from(values) for name, values in SIZES.items()}),
    attempts=st.lists(st.tuples(st.integers(1, 3), st.integers(1, 4), st.integers(1, 90)), min_size=1, max_size=3),
    tasks=st.integers(1, 3),
)
def test_any_workers_tasks_and_kills(source, sink, packer, shuffle, validation, limit, apart, sizes, attempts, tasks):
    if sink.trainer_cuts_rows:
        packer, limit = packers.Concat, {} if "max_rows" in limit else limit
    assume(not apart or (source != "mix" and sink is not sinks.NanoGpt))
    assume(not apart or shuffle != "global" or (source == "tokens" and "parts" in apart))
    chosen = {"sink": sink(shard_tokens=4000), "packer": packer(), "shuffle": shuffle, **validation, **limit, **apart}
    chosen |= {"source": source_of(source), "seq_len": 64, "shuffle_window": 11}
    expected = contents(build(out="expected", overwrite=True, workers=1, **chosen))
    shutil.rmtree("out", ignore_errors=True)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Resources, "sizes", replace(Resources().sizes, **sizes))
        crash_and_finish(chosen, attempts, tasks)
    assert contents("out") == expected
    assert not [path for path in Path("out/.tokprep").rglob("*") if path.suffix in (".read", ".npy", ".ids")]


@pytest.mark.parametrize("name", ["small windows", "mix, global", "best_fit, max_rows", "parts of a global shuffle"])
@pytest.mark.thinned
def test_tasks_and_other_chunks_give_the_first_releases_bytes(name, corpus, shrink):  # noqa: F811
    shrink(chunk_bytes=20_011)
    for out, run in (("alone", lambda one: one.run().folder), ("spread", lambda one: run_as_tasks(one, 3))):
        cases.assert_result(run(cases.job(out, **cases.golden(corpus)[name])), GOLDEN["jobs"][name])


@slow
@pytest.mark.usefixtures("_inputs")
@pytest.mark.parametrize("done", range(1, 6))
@pytest.mark.thinned
def test_one_machine_takes_over_after_any_task(done):
    chosen = {"source": source_of("mix"), "sink": sinks.Megatron(shard_tokens=3000), "val_fraction": 0.2}
    for step in tasks_of(job(**chosen), 2)[:done]:
        step()
    assert contents(build(**chosen)) == contents(build(out="expected", **chosen))
