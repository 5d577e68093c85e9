"""The jobs whose results are pinned. They use public names alone, so that any release can run them."""

import gzip
import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

from tokprep import Job, TokenSampler, sinks
from tokprep.packers import BestFit, Pad
from tokprep.runtime import Resources
from tokprep.sources import Files, Hub, Ingredient, Input, Listing, Mix, Records, Tokens
from tokprep.tokenization import Tokenizer


def lines(name, count, longest=160):
    texts = (hashlib.shake_128(f"{name}{n}".encode()).digest(longest) for n in range(count))
    return "".join(json.dumps({"text": text[1 : 2 + text[0] * longest // 256].hex()}) + "\n" for text in texts).encode()


def write_corpus(folder):
    files = {
        "web/large.jsonl": lines("large", 12_000),  # of many units, and more than one window
        "web/packed.jsonl.gz": gzip.compress(lines("packed", 900), mtime=0, compresslevel=0),
        **{f"web/small{n}.jsonl": lines(f"small{n}", 30) for n in range(5)},
        "code/a.jsonl": lines("code", 1200),
        "tiny/a.jsonl": lines("a", 12, 20) + b'broken\n\n{"text": ""}\n' + lines("c", 18, 20) + b"broken too\n",
        "tiny/b.jsonl": lines("b", 12, 20),
    }
    for name, content in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_bytes(content)


@dataclass
class Ranges:
    """A document for each unit, which names it. So inputs of any size cost nothing."""

    path: str
    size: int
    repeats: int = 1

    def listing(self):
        return Listing(inputs=[Input(path=self.path, size=self.size, splittable=True)])

    def read(self, unit):
        yield Records([f"{unit.start:012}-{unit.end:012} ".encode() * self.repeats])


def mix(corpus, max_epochs=3):
    web, code = (Files(path=f"{corpus}/{name}") for name in ("web", "code"))
    return Mix(
        sources={"web": Ingredient(source=web, weight=3), "code": Ingredient(source=code, max_epochs=max_epochs)}
    )


def job(out, source, workers=2, **settings):
    defaults = {"tokenizer": Tokenizer(name="bytes"), "sink": sinks.Npy(shard_tokens=500_000)}
    return Job(source=source, output_dir=out, resources=Resources(workers=workers), **defaults | settings)


def golden(corpus):
    """Settings by name. `tokens` is where the output of `plain` is expected."""
    web, tokens = Files(path=f"{corpus}/web"), Tokens(path=f"{corpus}/tokens")
    rows = {"seq_len": 128}
    return {
        "plain": {"source": web},
        "window": {"source": web, "shuffle": "window"},
        "small windows": {"source": web, "shuffle": "window", "shuffle_window": 700, "seed": 7, "max_tokens": "1M"},
        "global": {"source": web, "shuffle": "global"},
        "global sample": {"source": web, "shuffle": "global", "max_docs": 9000, "max_tokens": 300_001, **rows},
        "val_fraction": {"source": web, "val_fraction": 0.1, "max_tokens": "1M"},
        "val_tokens": {"source": web, "val_tokens": 9000, "max_tokens": 100_000, "shuffle": "window"},
        "mix": {"source": mix(corpus, 1.5)},
        "mix, window": {"source": mix(corpus), "shuffle": "window", "val_fraction": 0.05, "max_tokens": "2M"},
        "mix, global": {"source": mix(corpus), "shuffle": "global", "val_tokens": 9000, "packer": BestFit(), **rows},
        "mix, max_docs": {"source": mix(corpus), "max_docs": 500, "val_fraction": 0.2},
        "concat": {"source": web, "max_rows": 9000, "val_fraction": 0.1, **rows},
        "best_fit": {"source": web, "packer": BestFit(), **rows},
        "best_fit, max_rows": {
            "source": web,
            "packer": BestFit(),
            "shuffle_window": 900,
            "max_rows": 5000,
            "val_fraction": 0.1,
            **rows,
        },
        "pad": {"source": web, "packer": Pad(), "max_tokens": 700_000, **rows},
        "parts": {"source": web, "parts": 3, "max_tokens": "2M", "shuffle": "window", **rows},
        "parts of a mix": {"source": mix(corpus), "parts": 2, "max_tokens": "1M"},
        "parts of a global shuffle": {"source": tokens, "parts": 3, "shuffle": "global", "val_fraction": 0.1},
        "per_file": {"source": web, "per_file": True, "max_tokens": 50_000, "val_fraction": 0.1},
        "megatron": {"source": web, "sink": sinks.Megatron(shard_tokens=500_000)},
        "datatrove": {"source": web, "sink": sinks.Datatrove(shard_tokens=500_000), **rows},
        "llmc": {"source": web, "sink": sinks.Llmc(shard_tokens=500_000), "shuffle": "global"},
        "nanogpt": {"source": web, "sink": sinks.NanoGpt(), "val_fraction": 0.1},
        "jsonl": {"source": mix(corpus), "sink": sinks.Jsonl(), "max_tokens": 100_000},
        **{
            f"units of {place} {size:,}": {"source": Ranges(path, size), "shuffle": "window"}
            for place, path in (("local", "ranges"), ("remote", "made-up://ranges"))
            for size in (10**6, 50 * 10**6, 400 * 10**6, 3 * 10**9)
        },
        "a window that is full of tokens": {
            "source": Ranges("ranges", 64 << 16, repeats=30_000),
            "shuffle": "window",
            "max_tokens": "5M",
        },
    }


def stored(corpus):
    """The jobs of the folders in tests/fixtures/begun_in_format_1."""
    a, b = Files(path=f"{corpus}/tiny/a.jsonl", on_error="skip"), Files(path=f"{corpus}/tiny/b.jsonl")
    both, small = Files(path=f"{corpus}/tiny", on_error="skip"), {"sink": sinks.Npy(shard_tokens=100)}
    mixed = Mix(sources={"a": Ingredient(source=a), "b": Ingredient(source=b, max_epochs=5)})
    return {
        "window": {"source": both, "shuffle": "window", "shuffle_window": 9, **small},
        "global": {"source": both, "shuffle": "global", **small},
        "mix": {"source": mixed, "shuffle": "window", "val_fraction": 0.2, "max_tokens": 900, **small},
        "parts": {"source": both, "parts": 2, "sink": sinks.Megatron(shard_tokens=100)},
        "labels": {
            "source": both,
            "packer": BestFit(),
            "seq_len": 50,
            "shuffle_window": 9,
            "sink": sinks.Jsonl(shard_tokens=300),
        },
    }


def result_of(folder):
    """The checksums of the data and index files, and what the manifest counts. The first release had no hashes."""
    manifest = json.loads(Path(folder, "manifest.json").read_bytes())
    names = [name for shard in manifest["shards"] for name in shard["files"] if not name.endswith(".hashes")]
    digest = hashlib.sha256()
    for name in names:
        digest.update(name.encode() + Path(folder, name).read_bytes())
    sources = [[one["tokens"], one["epochs"], *one["read"].values()] for one in manifest["sources"]]
    totals = {key: {name: count for name, count in manifest[key].items() if count} for key in ("skipped", "dropped")}
    return {"sha256": digest.hexdigest(), "files": len(names), "sources": sources, **totals} | {
        key: manifest[key] for key in ("tokens", "documents", "stopped_by")
    }


def assert_result(folder, recorded):
    """The first release did not give a source's epochs if it had read to its end, but not used all of it."""
    found = result_of(folder)
    for ours, theirs in zip(found["sources"], recorded["sources"], strict=True):
        if theirs[1] is None and ours[1] is not None and ours[1] <= 1:
            ours[1] = None
    assert found == recorded


def sampler_orders():
    orders = {}
    for rows, seed, epoch in [(10, 42, 0), (1000, 42, 0), (1000, 7, 3), (10**12, 42, 0)]:
        sampler = TokenSampler(range(rows), seed=seed)
        sampler.set_epoch(epoch)
        orders[f"{rows} rows, seed {seed}, epoch {epoch}"] = [row for _, row in zip(range(10), sampler, strict=False)]
    return orders


def folder_names():
    jobs = [Job(**settings) for settings in golden("/corpus").values()]
    hub = Hub(name="oscar-corpus/mOSCAR", languages="many", lang="fr")
    jobs += [Job(), Job(source=hub, lang="fr", label="oscar", max_tokens="100M")]
    jobs += [Job(source=Files(path="https://example.org/a.jsonl?token=abc&v=1"), sink=sinks.Parquet())]
    jobs += [Job(sink=sink()) for sink in (sinks.Olmo, sinks.Text, sinks.Torch)]
    return [one.folder.name for one in jobs]
