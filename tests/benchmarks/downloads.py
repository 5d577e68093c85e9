"""Compare reading from a slow server with reading from disk."""

import glob
import hashlib
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from bench import build_command
from measuring import megabytes, run
from slow_server import serving_slowly

PARQUET = "English x 10, Parquet like FineWeb's"


def measure_all(bench):
    bench.prepare_tokenizer()
    patterns = {
        PARQUET: _like_fineweb(bench.corpus),
        "English x 10, 80 zstd files": bench.corpus.files("en", "jsonl.zst", 10),
        "English x 5, one zstd file": _one_large_zstd(bench.corpus),
    }
    for measure in (_compare_time, _compare_small_budgets, _compare_memory):
        for label, pattern in patterns.items():
            measure(bench, label, pattern)


def compare_parquet(bench):
    """Run only the first comparison of `measure_all`."""
    bench.prepare_tokenizer()
    _compare_time(bench, PARQUET, _like_fineweb(bench.corpus))


def _like_fineweb(corpus):
    """Return a glob for English x 10 in four files, with FineWeb's row groups and some of its other columns."""

    def write_files(folder):
        texts = list(corpus.english())
        ids = [hashlib.sha256(text.encode()).hexdigest() for text in texts]
        urls = [f"https://example.org/{digest[::-1]}" for digest in ids]
        table = pa.table({"text": texts, "id": ids, "url": urls})
        pq.write_table(pa.concat_tables([table] * 3)[: len(texts) * 10 // 4], folder / "0.parquet", row_group_size=1000)
        for number in range(1, 4):
            (folder / f"{number}.parquet").hardlink_to(folder / "0.parquet")

    return f"{corpus.derived('fineweb', write_files)}/*.parquet"


def _one_large_zstd(corpus):
    """Return a glob for English x 5 in one file, which only one worker can read."""

    def write_files(folder):
        frames = b"".join((corpus.folder / name).read_bytes() for name in corpus.file_names("en"))
        (folder / "all.jsonl.zst").write_bytes(frames * 5)

    return f"{corpus.derived('one-zstd', write_files)}/*.zst"


def _paths(pattern):
    return [Path(path) for path in sorted(glob.glob(pattern))]


@contextmanager
def _remote_build(pattern, *overrides):
    """Serve some files. Yield the command that builds from their URLs, and the server's count of its traffic."""
    with serving_slowly(_paths(pattern)) as (urls, traffic):
        yield build_command(f"[{','.join(urls)}]", *overrides), traffic


def _compare_time(bench, label, pattern):
    with _remote_build(pattern) as (command, traffic):
        bench.compare(label, {"remote": command, "disk": build_command(pattern)}, ("remote", "disk"))
    assert bench.checksums("remote") == bench.checksums("disk"), "the ids differ"
    runs = bench.options.repeats
    input_mb = megabytes(_paths(pattern))
    fetched_mb = traffic["bytes"] / runs / 1e6
    print(
        f"  a run: {fetched_mb / input_mb:.2f} of {input_mb:.0f} MB, "
        f"in {traffic['requests'] // runs} requests on {traffic['connections'] // runs} connections"
    )


def _compare_small_budgets(bench, label, pattern):
    """Measure how much a job fetches when it needs only the start of its input."""
    for budget in ("max_tokens=1M", "max_tokens=20M"):
        with _remote_build(pattern, budget) as (command, traffic):
            remote = run(command, bench.work / "remote")
        disk = run(build_command(pattern, budget), bench.work / "disk")
        print(f"{label}, {budget}: {traffic['bytes'] / 1e6:.1f} MB, {remote.seconds:.1f} s (disk {disk.seconds:.1f} s)")


def _compare_memory(bench, label, pattern):
    with _remote_build(pattern) as (command, _):
        remote = run(command, bench.work / "remote", measure_memory=True)
    disk = run(build_command(pattern), bench.work / "disk", measure_memory=True)
    print(f"{label}, peak memory: remote {remote.memory_mb:.0f} MB, disk {disk.memory_mb:.0f} MB")
