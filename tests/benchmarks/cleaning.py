"""What the transforms cost, and duplicates against datatrove. docs/benchmarks.md has the method."""

import argparse
import json
import os
import statistics
import sys
import tempfile
from itertools import chain, islice
from pathlib import Path

import numpy as np
from corpus import Corpus, write_jsonl
from measuring import HERE, in_turn, report_ratio, run, tokprep

from tokprep.tokenization import Tokenizer
from tokprep.tokenization.engines import definition

TRANSFORMS = ["length", "repeats", "dedup", "near_dedup", "decontaminate", "fim"]
SENTINELS = "tokenizer.extra_tokens=[<fim_prefix>,<fim_suffix>,<fim_middle>]"


class CleaningCorpus(Corpus):
    def distinct(self, times):
        """The n-th copy of a text has every n-th word in turn: the same words, and other n-grams."""

        def strided(text, stride):
            words = text.split(" ")
            return " ".join(chain.from_iterable(words[first::stride] for first in range(stride)))

        def make(folder):
            for stride in range(1, times + 1):
                for number, name in enumerate(self.names("en")):
                    write_jsonl(folder / f"{stride:02}-{number}.jsonl", (strided(t, stride) for t in self.texts(name)))

        return self.once(f"distinct-{times}", make)

    def items(self, count=50_000, size=40):
        """A benchmark, of words from the corpus. One item in 100 has them in their order, and so is found."""

        def make(folder):
            words = " ".join(islice(self.english(), 0, None, 10)).split()
            runs = (words[number * size : (number + 1) * size] for number in range(count))
            write_jsonl(folder / "items.jsonl", (" ".join(one[:: -1 if n % 100 else 1]) for n, one in enumerate(runs)))

        return self.once("items", make)

    def with_copies(self, files):
        """Of each ten documents, the first comes again at the end of its file, and the second with a word more."""

        def make(folder):
            for number, name in enumerate(self.names("en")[:files]):
                texts = self.texts(name)
                write_jsonl(folder / f"{number}.jsonl", [*texts, *texts[::10], *(f"{t} again" for t in texts[1::10])])

        return self.once(f"copies-{files}", make)

    def short_and_distinct(self, count):
        def make(folder):
            words = np.array(sorted({word for word in " ".join(islice(self.english(), 500)).split() if word.isalpha()}))
            generator = np.random.default_rng(0)
            for number in range(40):
                rows = generator.choice(words, (count // 40, 8)).tolist()
                write_jsonl(folder / f"{number:02}.jsonl", map(" ".join, rows))

        return self.once(f"short-{count}", make)


class Benchmark:
    def __init__(self, options):
        self.options, self.work = options, options.work.resolve()
        self.corpus = CleaningCorpus(options.corpus.resolve(), self.work / "data")

    def arguments(self, folder, transform):
        own = {"decontaminate": [f"transform.decontaminate.path={self.corpus.items()}"], "fim": [SENTINELS]}
        chosen = [] if transform == "none" else [f"transform=[{transform}]", *own.get(transform, ())]
        return [f"source.path={folder}", "output_dir=out", *chosen]

    def manifest(self, name):
        return json.loads((self.work / name / "out/manifest.json").read_bytes())

    def case_ratios(self):
        folder, names = self.corpus.distinct(self.options.times), self.options.transforms
        run(tokprep(SENTINELS), self.work / "warm")
        run(tokprep(), self.work / "warm")
        commands = {name: tokprep(*self.arguments(folder, name)) for name in ["none", *names]}
        times = in_turn(commands, self.work, self.options.repeats)
        for name in names:
            removed = self.manifest(name)["sources"][0]["removed"][name]
            report_ratio(f"English x {self.options.times}, {removed:,} removed", times, name, "none")

    def case_own_process(self):
        folder = self.corpus.distinct(self.options.times)
        for name in ["none", *self.options.transforms]:
            command = helper("own_share", *self.arguments(folder, name))
            runs = [
                json.loads(run(command, self.work / name).output.splitlines()[-1]) for _ in range(self.options.repeats)
            ]
            own, total = (statistics.median(one[key] for one in runs) for key in ("own", "all"))
            print(f"Own process, {name}: {own / total:.1%} ({own:.2f} of {total:.1f} CPU s)", flush=True)

    def case_memory(self):
        count = self.options.documents
        for name in (name for name in self.options.transforms if "dedup" in name):
            command = tokprep(*self.arguments(self.corpus.short_and_distinct(count), name))
            done = run(command, self.work / name, watch=True)
            log_mb = sum(path.stat().st_size for path in (self.work / name).glob("out/.tokprep/owners/*")) / 1e6
            costs = f"{done.memory_mb:.0f} MB at the peak, {done.cpu_seconds:.0f} CPU s, {log_mb:.0f} MB of keys"
            print(f"{name}, {self.manifest(name)['documents']:,} of {count:,} documents kept: {costs}", flush=True)

    def case_datatrove(self):
        folder, tokenizer = self.corpus.with_copies(self.options.files), self.work / "tokenizer.json"
        tokenizer.write_bytes(definition(Tokenizer().resolve()))
        for name in (name for name in self.options.transforms if "dedup" in name):
            theirs = helper(name, folder, tokenizer, len(os.sched_getaffinity(0)))
            times = in_turn(
                {"tokprep": tokprep(*self.arguments(folder, name)), "datatrove": theirs},
                self.work,
                self.options.repeats,
            )
            kept = sum(path.stat().st_size // 8 for path in self.work.glob("datatrove/tokens/*.ds.index"))
            label = f"{name}, of which tokprep keeps {self.manifest('tokprep')['documents']:,} and datatrove {kept:,}"
            report_ratio(label, times, "datatrove", "tokprep")


def helper(*arguments):
    return [sys.executable, str(HERE / "cleaning_peers.py"), *map(str, arguments)]


def main():
    cases = [name.removeprefix("case_") for name in vars(Benchmark) if name.startswith("case_")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a folder with en-*.jsonl.zst")
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
    parser.add_argument("--transforms", nargs="+", choices=TRANSFORMS, default=TRANSFORMS)
    parser.add_argument("--times", type=int, default=10, help="copies of English, for the ratios and the own process")
    parser.add_argument("--documents", type=int, default=20_000_000, help="for the memory")
    parser.add_argument("--files", type=int, default=8, help="of English, for datatrove")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--work", type=Path, default=Path(tempfile.gettempdir(), "tokprep-benchmark"))
    benchmark = Benchmark(parser.parse_args())
    benchmark.work.mkdir(parents=True, exist_ok=True)
    for case in benchmark.options.cases:
        getattr(benchmark, f"case_{case}")()


if __name__ == "__main__":
    main()
