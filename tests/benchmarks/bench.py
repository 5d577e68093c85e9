"""What all cases of benchmark.py and cleaning.py share. A case is a function that gets a `Bench` and prints figures."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from corpus import Corpus
from measuring import ROOT, report_ratio, time_in_turn, tokprep

from tokprep.tokenization import Tokenizer
from tokprep.tokenization.engines import definition

GPT2 = "openai-community/gpt2"


class Bench:
    """The options of the command line, the corpus, and the work folder, in which each command has a subfolder."""

    def __init__(self, options):
        self.options = options
        self.work = options.work.resolve()
        self.corpus = Corpus(options.corpus.resolve(), self.work / "data")
        self.tokenizer_json = self.work / "tokenizer.json"

    def prepare_tokenizer(self, name=GPT2):
        """Fill tokprep's tokenizer cache, so that no timed run has to, and return the tokenizer's facts.

        This also writes `tokenizer_json`, from which peers load the very tokenizer that `AutoTokenizer` runs.
        """
        resolved = Tokenizer(name=name, special_text="token").resolve()
        self.tokenizer_json.write_bytes(definition(resolved))
        return resolved.facts

    def compare(self, label, commands, *pairs, repeats=None, **options):
        """Time named commands in turn, and print the ratio of times for each pair of names."""
        seconds = time_in_turn(commands, self.work, repeats or self.options.repeats, **options)
        for numerator, denominator in pairs:
            report_ratio(label, seconds, numerator, denominator)

    def manifest(self, name):
        """Return the manifest that the command of this name has written."""
        return json.loads((self.work / name / "out/manifest.json").read_bytes())

    def checksums(self, name):
        """Return the checksum of each shard's ids that the command of this name has written."""
        return tuple(shard["ids_xxh3"] for shard in self.manifest(name)["shards"])

    def ids(self, name):
        """Return the training ids that the command of this name has written."""
        return np.concatenate([np.load(path) for path in sorted(self.work.glob(f"{name}/out/train_*.npy"))])


def build_command(path, *overrides, tokenizer=GPT2, checkout=ROOT):
    """Return the command that builds `out` from the files at `path`."""
    # The peers turn the text of a special token into its id, so the ids can be compared only if tokprep does too.
    settings = [f"source.path={path}", f"tokenizer.name={tokenizer}", "tokenizer.special_text=token", "output_dir=out"]
    return tokprep(*settings, *overrides, checkout=checkout)


def allow_importing_tests():
    """Put the checkout on `sys.path`. A script has only its own folder there."""
    sys.path.insert(0, str(ROOT))


def make_parser(description, cases):
    """Return a parser with the options that `Bench` and `run_cases` need. `cases` maps names to functions."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("corpus", type=Path, help="a folder with en-*.jsonl.zst, fr.jsonl.zst and zh.jsonl.zst")
    parser.add_argument("--cases", nargs="+", choices=list(cases), default=list(cases))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--work", type=Path, default=Path(tempfile.gettempdir(), "tokprep-benchmark"))
    return parser


def run_cases(cases, options):
    """Run the cases that the command line has chosen."""
    bench = Bench(options)
    bench.work.mkdir(parents=True, exist_ok=True)
    for name in options.cases:
        cases[name](bench)
