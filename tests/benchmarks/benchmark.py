"""tokprep against its peers, as whole processes in turn on the same cores. docs/benchmarks.md has the method."""

import argparse
import glob
import json
import os
import statistics
import tempfile
from itertools import product
from pathlib import Path

import chatting
import downloads
import experiments
import finding
import nested
import numpy as np
from corpus import Corpus
from measuring import figures, in_turn, on_one_core, peer, report_ratio, run, tokprep

from tokprep.tokenization import Tokenizer
from tokprep.tokenization.engines import definition

GPT2 = "openai-community/gpt2"
SHAPED = ("shuffle=global", "packer=best_fit", "seq_len=4096")


class Benchmark:
    def __init__(self, options):
        self.options, self.work = options, options.work.resolve()
        self.corpus = Corpus(options.corpus.resolve(), self.work / "data")
        self.tokenizers = {"GPT-2": GPT2, "OLMo-2": options.olmo2, "Llama": options.llama}
        self.checkouts = {"tokprep": None} | ({"baseline": options.baseline.resolve()} if options.baseline else {})

    def ours(self, pattern, tokenizer=GPT2, *more, checkout=None):
        # The peers turn the text of a special token into its id, so the ids can be compared only with this setting.
        return tokprep(
            f"source.path={pattern}",
            f"tokenizer.name={tokenizer}",
            "tokenizer.special_text=token",
            "output_dir=out",
            *more,
            checkout=checkout,
        )

    def resolved(self, tokenizer):
        """Warm the tokenizer cache, and give the peers the very tokenizer that AutoTokenizer runs."""
        resolved = Tokenizer(name=tokenizer, special_text="token").resolve()
        (self.work / "tokenizer.json").write_bytes(definition(resolved))
        return resolved.facts, "uint16" if resolved.facts.size <= 65536 else "uint32"

    def compare(self, label, commands, *pairs, repeats=None, **options):
        times = in_turn(commands, self.work, repeats or self.options.repeats, **options)
        for top, bottom in pairs:
            report_ratio(label, times, top, bottom)

    def our_ids(self):
        return np.concatenate([np.load(path) for path in sorted(self.work.glob("tokprep/out/train_*.npy"))])

    def against_bare(self, label, pattern, name="GPT-2"):
        facts, dtype = self.resolved(self.tokenizers[name])
        bare = peer("bare", self.work / "tokenizer.json", facts.eos_id, dtype, pattern)
        self.compare(
            f"{label}, {name}",
            {"tokprep": self.ours(pattern, self.tokenizers[name]), "bare": bare},
            ("tokprep", "bare"),
        )
        assert np.array_equal(self.our_ids(), np.fromfile(self.work / "bare/ids", dtype)), "the ids differ"

    def against_datatrove(self, label, pattern, tokenizer, eos_token):
        _, dtype = self.resolved(tokenizer)
        tasks = len(os.sched_getaffinity(0))
        theirs = peer("datatrove", self.work / "tokenizer.json", eos_token, tasks, pattern)
        commands = {"tokprep": self.ours(pattern, tokenizer), "datatrove": theirs}
        self.compare(label, commands, ("datatrove", "tokprep"), repeats=self.options.slow_repeats)
        # Its tasks take the files in turn, so the documents come in another order.
        found = [
            np.split(np.fromfile(path, dtype), np.fromfile(f"{path}.index", "<u8")[:-1].astype(int))
            for path in self.work.glob("datatrove/tokens/*.ds")
        ]
        ids = self.our_ids()
        ends = np.load(next(self.work.glob("tokprep/out/index/*")))["end"].astype(int)
        assert sorted(map(bytes, np.split(ids, ends[:-1]))) == sorted(bytes(one) for some in found for one in some), (
            "the ids differ"
        )

    def case_datatrove(self):
        self.against_datatrove("English, JSONL, GPT-2", self.corpus.files("en", "jsonl"), GPT2, "<|endoftext|>")

    def case_reference(self):
        pattern = self.corpus.files("en", "jsonl").replace("*", "00-[01]")
        self.against_datatrove("A quarter of English, XLM-R", pattern, "FacebookAI/xlm-roberta-base", "</s>")

    def case_bare(self):
        self.against_bare("English, zstd", self.corpus.files("en", "jsonl.zst"))

    def case_large(self):
        for name, kind in product(self.tokenizers, ("jsonl", "jsonl.zst", "parquet")):
            self.against_bare(f"English x 10, {kind}", self.corpus.files("en", kind, 10), name)

    def case_languages(self):
        for lang, times in (("fr", 8), ("zh", 10)):
            for name in ("GPT-2", "Llama"):
                self.against_bare(f"{lang} x {times}", self.corpus.files(lang, "jsonl", times), name)

    def case_shapes(self):
        self.against_bare("2 million documents of 100 characters", self.corpus.tiny_documents())
        self.against_bare("20,000 files", self.corpus.small_files())

    def case_nested(self):
        nested.compare_all(self, GPT2)

    def case_keep(self):
        finding.compare_keeping(self, GPT2)

    def case_search(self):
        finding.compare_search(self, GPT2)

    def case_chat(self):
        chatting.compare(self)

    def case_memory(self):
        self.resolved(GPT2)
        english, mixed = (
            self.corpus.files("en", "jsonl", 10),
            sorted(glob.glob(self.corpus.files("en", "jsonl.zst", 13))),
        )
        sources = ",".join(f"s{number}:{{path:{path}}}" for number, path in enumerate(mixed[:100]))
        cases = {
            "English": (f"source.path={self.corpus.files('en', 'jsonl')}",),
            "English x 10": (f"source.path={english}",),
            "English x 10, global shuffle and best fit": (f"source.path={english}", *SHAPED),
            "4,096 copies of 250 kB in Parquet": (f"source.path={self.corpus.copies_in_parquet()}",),
            "A mix of 100 sources, 2M tokens": ("source=mix", f"source.sources={{{sources}}}", "max_tokens=2M"),
            "1M skipped records": (f"source.path={self.corpus.damaged()}", "source.on_error=skip"),
        }
        for (label, arguments), (name, checkout) in product(cases.items(), self.checkouts.items()):
            done = run(tokprep(*arguments, "output_dir=out", checkout=checkout), self.work / name, watch=True)
            kept = sum(path.stat().st_size for path in (self.work / name).glob("out/.tokprep/0/*")) / 1e6
            costs = f"{done.memory_mb:.0f} MB at the peak, {done.cpu_seconds:.1f} CPU s, {kept:.1f} MB of journal"
            print(f"{label}, {name}: {costs}", flush=True)

    def case_own_process(self):
        self.resolved(GPT2)
        paths = sorted(glob.glob(self.corpus.files("en", "jsonl", 10)))
        for recipe in ("plain", "shaped", "mix"):
            runs = [figures(self.work / "own", "own_share", recipe, *paths) for _ in range(self.options.repeats)]
            shares = sorted(one["own"] / one["all"] for one in runs)
            spread = f"{shares[0]:.1%} to {shares[-1]:.1%}"
            print(f"Own process, English x 10, {recipe}: {statistics.median(shares):.1%} ({spread})", flush=True)

    def case_replay(self):
        run(self.ours(self.corpus.files("en", "jsonl")), self.work / "lengths")
        index = self.work / "lengths/out/index/train_000000.segments"

        def medians(*arguments):
            runs = [figures(self.work / "replay", *arguments) for _ in range(self.options.repeats)]
            found = {key: statistics.median(one[key] for one in runs) for key in runs[0]}
            tokens = found.pop("tokens")
            wall, cpu = (tokens / found.pop(key) / 1e9 for key in ("seconds", "cpu_seconds"))
            rates = f"{wall:.2f}B tokens a second, {cpu:.2f}B"
            return ", ".join([f"{rates} a CPU second", *(f"{key} {value:.3f} CPU s" for key, value in found.items())])

        for recipe in ("plain", "shaped", "mix"):
            print(f"64 instant workers, {recipe}: {medians('replay', recipe, index, 64)}", flush=True)
        for files, tasks in ((250, 10), (25_000, 1000)):
            print(f"{files:,} files, {tasks:,} tasks: {medians('listing', index, files, tasks)}", flush=True)

    def case_workers(self):
        self.resolved(GPT2)
        pattern = self.corpus.files("en", "jsonl", 10)
        one, two = (self.ours(pattern, GPT2, f"resources.workers={n}") for n in (1, 2))
        commands = {"one": one, "two": two, "one_core": on_one_core(one)}
        self.compare("Workers, English x 10", commands, ("one", "two"), ("one_core", "two"))

    def case_start(self):
        Tokenizer().resolve()
        commands = {"sample": tokprep(), "hydra": peer("hydra_app")}
        self.compare("Start-up", commands, ("sample", "hydra"), repeats=9)
        self.compare("Finished folder", commands, ("sample", "hydra"), repeats=9, keep=True)

    def case_sinks(self):
        self.resolved(GPT2)
        sinks = ["npy", "megatron", "datatrove", "olmo", "llmc", "nanogpt", "parquet"]
        commands = {sink: self.ours(self.corpus.files("en", "jsonl"), GPT2, f"sink={sink}") for sink in sinks}
        self.compare("Sinks", commands, *(("npy", sink) for sink in sinks[1:]))

    def case_order(self):
        self.resolved(GPT2)
        pattern = self.corpus.files("en", "jsonl", 10)
        recipes = {"plain": (), "shaped": SHAPED}
        commands = {
            f"{name} {recipe}": self.ours(pattern, GPT2, *recipes[recipe], checkout=checkout)
            for recipe, (name, checkout) in product(recipes, self.checkouts.items())
        }
        pairs = [(f"{name} shaped", f"{name} plain") for name in self.checkouts]
        pairs += [(f"tokprep {recipe}", f"baseline {recipe}") for recipe in recipes if self.options.baseline]
        self.compare("English x 10", commands, *pairs)
        for seq_len in (2048, 8192):
            commands = {
                p: self.ours(self.corpus.files("en", "jsonl"), GPT2, f"packer={p}", f"seq_len={seq_len}")
                for p in ("concat", "best_fit")
            }
            self.compare(f"seq_len={seq_len}", commands, ("best_fit", "concat"))
            rows = [
                json.loads((self.work / p / "out/manifest.json").read_bytes())["splits"]["train"]["rows"]
                for p in commands
            ]
            print(f"seq_len={seq_len}: best_fit has {rows[1] / rows[0] - 1:.3%} more rows than concat", flush=True)

    def case_plan(self):
        self.resolved(GPT2)
        from tokprep import Job
        from tokprep.sources import Files

        for pattern in (f"{self.corpus.folder}/{name}.jsonl.zst" for name in ("*", "en-*", "fr", "zh")):
            job = Job(source=Files(path=sorted(glob.glob(pattern))), output_dir=self.work / "plan", overwrite=True)
            print(f"plan, {Path(pattern).name}: off by {job.plan().tokens / job.run().tokens - 1:+.1%}", flush=True)

    def case_downloads(self):
        downloads.run_all(self)

    def case_experiments(self):
        if self.options.scripts:
            experiments.compare_all(self)

    def case_dataset(self):
        if self.options.scripts:
            experiments.compare_dataset(self)


if __name__ == "__main__":
    cases = [name.removeprefix("case_") for name in vars(Benchmark) if name.startswith("case_")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a folder with en-*.jsonl.zst, fr.jsonl.zst and zh.jsonl.zst")
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
    parser.add_argument("--olmo2", default="allenai/OLMo-2-1124-13B", help="a Hub id, or an absolute path")
    parser.add_argument("--llama", default="togethercomputer/LLaMA-2-7B-32K", help="a Hub id, or an absolute path")
    parser.add_argument(
        "--scripts", type=Path, help="a folder with the four scripts, each with its name on its first line"
    )
    parser.add_argument("--baseline", type=Path, help="another checkout of tokprep, to compare this one with")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--slow-repeats", type=int, default=3, help="for the cases whose peer takes minutes")
    parser.add_argument("--work", type=Path, default=Path(tempfile.gettempdir(), "tokprep-benchmark"))
    benchmark = Benchmark(parser.parse_args())
    benchmark.work.mkdir(parents=True, exist_ok=True)
    for case in benchmark.options.cases:
        getattr(benchmark, f"case_{case}")()
