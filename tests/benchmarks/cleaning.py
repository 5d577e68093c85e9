"""Measure what the transforms cost, and compare deduplication with datatrove's. See docs/design/benchmarks.md."""

from itertools import chain, islice

import numpy as np
from bench import make_parser, run_cases
from corpus import write_jsonl
from measuring import CORES, call, medians, megabytes, printed_figures, report_ratio, run, time_in_turn, tokprep

TRANSFORMS = ["length", "repeats", "dedup", "near_dedup", "decontaminate", "fim"]
FIM_TOKENS = "tokenizer.extra_tokens=[<fim_prefix>,<fim_suffix>,<fim_middle>]"
BENCHMARK_ITEMS = 50_000
_ITEM_WORDS = 40


def time_ratios(bench):
    """Compare a build with each transform to one without any."""
    options = bench.options
    folder = _distinct_copies(bench.corpus, options.times)
    run(tokprep(FIM_TOKENS), bench.work / "warm")  # These two fill the tokenizer cache.
    run(tokprep(), bench.work / "warm")
    commands = {name: tokprep(*_overrides(bench, folder, name)) for name in ["none", *options.transforms]}
    seconds = time_in_turn(commands, bench.work, options.repeats)
    for name in options.transforms:
        removed = bench.manifest(name)["sources"][0]["removed"][name]
        report_ratio(f"English x {options.times}, {removed:,} removed", seconds, name, "none")


def own_process(bench):
    """Measure the share of the CPU time that the job's own process takes with each transform."""
    folder = _distinct_copies(bench.corpus, bench.options.times)
    for name in ["none", *bench.options.transforms]:
        command = call("cleaning_peers.py", "own_share", *_overrides(bench, folder, name))
        cpu = medians(printed_figures(command, bench.work / name, bench.options.repeats))
        seconds = f"{cpu['own']:.2f} of {cpu['all']:.1f} CPU s"
        print(f"Own process, {name}: {cpu['own'] / cpu['all']:.1%} ({seconds})", flush=True)


def memory(bench):
    """Measure deduplication's memory on many short documents, each of which adds keys."""
    count = bench.options.documents
    for name in _chosen_dedups(bench):
        command = tokprep(*_overrides(bench, _short_documents(bench.corpus, count), name))
        cost = run(command, bench.work / name, measure_memory=True)
        keys_mb = megabytes(bench.work.glob(f"{name}/out/.tokprep/owners/*"))
        costs = f"{cost.memory_mb:.0f} MB at the peak, {cost.cpu_seconds:.0f} CPU s, {keys_mb:.0f} MB of keys"
        print(f"{name}, {bench.manifest(name)['documents']:,} of {count:,} documents kept: {costs}", flush=True)


def against_datatrove(bench):
    """Compare deduplicating and tokenizing with datatrove's doing the same."""
    bench.prepare_tokenizer()
    folder = _with_duplicates(bench.corpus, bench.options.files)
    for name in _chosen_dedups(bench):
        commands = {
            "tokprep": tokprep(*_overrides(bench, folder, name)),
            "datatrove": call("cleaning_peers.py", name, folder, bench.tokenizer_json, CORES),
        }
        seconds = time_in_turn(commands, bench.work, bench.options.repeats)
        ours = bench.manifest("tokprep")["documents"]
        indexes = bench.work.glob("datatrove/tokens/*.ds.index")
        theirs = sum(path.stat().st_size // 8 for path in indexes)  # An index has 8 bytes for each document.
        label = f"{name}, of which tokprep keeps {ours:,} and datatrove {theirs:,}"
        report_ratio(label, seconds, "datatrove", "tokprep")


def _chosen_dedups(bench):
    return [name for name in bench.options.transforms if "dedup" in name]


def _overrides(bench, folder, transform):
    """Return the overrides that build from a folder with one transform, or with "none"."""
    overrides = [f"source.path={folder}", "output_dir=out"]
    if transform != "none":
        overrides.append(f"transform=[{transform}]")
    if transform == "decontaminate":
        overrides.append(f"transform.decontaminate.path={_benchmark_items(bench.corpus)}")
    if transform == "fim":
        overrides.append(FIM_TOKENS)
    return overrides


def _distinct_copies(corpus, times):
    """Return a folder with copies of English that have the same words, but other n-grams.

    The n-th copy of a text has every n-th word in turn. So the second copy of "a b c d" is "a c b d".
    """

    def reordered(text, stride):
        words = text.split(" ")
        return " ".join(chain.from_iterable(words[first::stride] for first in range(stride)))

    def write_files(folder):
        for stride in range(1, times + 1):
            for number, texts in enumerate(corpus.texts_by_file()):
                write_jsonl(folder / f"{stride:02}-{number}.jsonl", (reordered(text, stride) for text in texts))

    return corpus.derived(f"distinct-{times}", write_files)


def _benchmark_items(corpus):
    """Return a folder of items for `decontaminate`. One in 100 quotes the corpus, and the others do so backwards."""

    def write_files(folder):
        words = " ".join(islice(corpus.english(), 0, None, 10)).split()
        items = []
        for number in range(BENCHMARK_ITEMS):
            item_words = words[number * _ITEM_WORDS : (number + 1) * _ITEM_WORDS]
            items.append(" ".join(item_words if number % 100 == 0 else reversed(item_words)))
        write_jsonl(folder / "items.jsonl", items)

    return corpus.derived("items", write_files)


def _with_duplicates(corpus, file_count):
    """Return a folder of English files that end in copies of a tenth of their texts, and near copies of another."""

    def write_files(folder):
        for number, texts in enumerate(corpus.texts_by_file()[:file_count]):
            near_copies = [f"{text} again" for text in texts[1::10]]
            write_jsonl(folder / f"{number}.jsonl", [*texts, *texts[::10], *near_copies])

    return corpus.derived(f"copies-{file_count}", write_files)


def _short_documents(corpus, count):
    """Return a folder of documents that have eight random words each."""

    def write_files(folder):
        sample = " ".join(islice(corpus.english(), 500))
        vocabulary = np.array(sorted({word for word in sample.split() if word.isalpha()}))
        generator = np.random.default_rng(0)
        for number in range(40):
            rows = generator.choice(vocabulary, (count // 40, 8)).tolist()
            write_jsonl(folder / f"{number:02}.jsonl", map(" ".join, rows))

    return corpus.derived(f"short-{count}", write_files)


CASES = {"ratios": time_ratios, "own_process": own_process, "memory": memory, "datatrove": against_datatrove}


def main():
    parser = make_parser(__doc__, CASES)
    parser.add_argument("--transforms", nargs="+", choices=TRANSFORMS, default=TRANSFORMS)
    parser.add_argument("--times", type=int, default=10, help="copies of English, for the cases ratios and own_process")
    parser.add_argument("--documents", type=int, default=20_000_000, help="how many the case memory has")
    parser.add_argument("--files", type=int, default=8, help="how many English files the case datatrove reads")
    run_cases(CASES, parser.parse_args())


if __name__ == "__main__":
    main()
