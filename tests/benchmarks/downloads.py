"""Reading from a far server against reading from disk, and listing a large data set."""

import glob
import hashlib
import json
import shutil
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from far_server import far_away
from measuring import HERE, run, tokprep

GPT2 = "openai-community/gpt2"


def like_fineweb(corpus):
    """English x 10 in four files, with FineWeb's row groups and some of its other columns."""

    def make(folder):
        texts = list(corpus.english())
        ids = [hashlib.sha256(text.encode()).hexdigest() for text in texts]
        table = pa.table({"text": texts, "id": ids, "url": [f"https://example.org/{one[::-1]}" for one in ids]})
        pq.write_table(pa.concat_tables([table] * 3)[: len(texts) * 10 // 4], folder / "0.parquet", row_group_size=1000)
        for number in range(1, 4):
            (folder / f"{number}.parquet").hardlink_to(folder / "0.parquet")

    return f"{corpus.once('fineweb', make)}/*.parquet"


def one_large_zstd(corpus):
    def make(folder):
        frames = b"".join((corpus.folder / name).read_bytes() for name in corpus.names("en"))
        (folder / "all.jsonl.zst").write_bytes(frames * 5)

    return f"{corpus.once('one-zstd', make)}/*.zst"


def inputs(corpus):
    return {
        "English x 10, Parquet like FineWeb's": like_fineweb(corpus),
        "English x 10, 80 zstd files": corpus.files("en", "jsonl.zst", 10),
        "English x 5, one zstd file": one_large_zstd(corpus),
    }


def files(pattern):
    return [Path(path) for path in sorted(glob.glob(pattern))]


def from_afar(benchmark, urls, *more):
    return benchmark.ours(f"[{','.join(urls)}]", GPT2, *more)


def checksums(folder):
    return [shard["ids_xxh3"] for shard in json.loads((folder / "out/manifest.json").read_bytes())["shards"]]


def against_disk(benchmark, label, pattern):
    with far_away(files(pattern)) as (urls, traffic):
        benchmark.compare(label, {"far": from_afar(benchmark, urls), "disk": benchmark.ours(pattern)}, ("far", "disk"))
    assert checksums(benchmark.work / "far") == checksums(benchmark.work / "disk"), "the ids differ"
    runs, size = benchmark.options.repeats, sum(path.stat().st_size for path in files(pattern))
    print(
        f"  a run: {traffic['bytes'] / runs / size:.2f} of {size / 1e6:.0f} MB, "
        f"in {traffic['requests'] // runs} requests on {traffic['connections'] // runs} connections"
    )


def small_budget(benchmark, label, pattern):
    for budget in ("max_tokens=1M", "max_tokens=20M"):
        with far_away(files(pattern)) as (urls, traffic):
            far = run(from_afar(benchmark, urls, budget), benchmark.work / "far")
        disk = run(benchmark.ours(pattern, GPT2, budget), benchmark.work / "disk")
        print(f"{label}, {budget}: {traffic['bytes'] / 1e6:.1f} MB, {far.seconds:.1f} s (disk {disk.seconds:.1f} s)")


def memory(benchmark, label, pattern):
    with far_away(files(pattern)) as (urls, _):
        far = run(from_afar(benchmark, urls), benchmark.work / "far", watch=True)
    disk = run(benchmark.ours(pattern), benchmark.work / "disk", watch=True)
    print(f"{label}, peak memory: far {far.memory_mb:.0f} MB, disk {disk.memory_mb:.0f} MB")


def listing(benchmark, count=28_000):
    """A job of one token, on a stand-in with DCLM's layout: first with an empty cache, and then with what it kept."""
    sys.path.insert(0, str(HERE.parents[1]))
    from tests.standin_hub import StandinHub, parquet_of

    content, cache = parquet_of(["word " * 20_000]), benchmark.work / "listing-cache"
    names = (f"data/global-{n // 2800:02}/local-{n // 280 % 10}/shard_{n % 280:08}.parquet" for n in range(count))
    shutil.rmtree(cache, ignore_errors=True)
    with StandinHub() as hub:
        hub.page = 1000
        hub.commit("a/large", dict.fromkeys(names, content))
        env = hub.env(cache / "hf") | {"TOKPREP_CACHE": str(cache), "HF_HUB_DISABLE_TELEMETRY": "1"}
        run(tokprep("source=sample", "tokenizer=bytes"), benchmark.work / "listing", env=env)
        for label in ("first", "again"):
            hub.requests.clear()
            command = tokprep("source=hub", "source.name=a/large", "tokenizer=bytes", "max_tokens=1")
            done = run(command, benchmark.work / "listing", env=env)
            print(f"{count:,} files, {label}: {done.cpu_seconds:.1f} CPU s, {len(hub.requests)} requests", flush=True)


def run_all(benchmark):
    benchmark.resolved(GPT2)
    for case in (against_disk, small_budget, memory):
        for label, pattern in inputs(benchmark.corpus).items():
            case(benchmark, label, pattern)
    listing(benchmark)
