"""Measure tokprep against its peers, in turn on the same cores. docs/design/benchmarks.md has the method."""

import glob
import statistics
from itertools import product
from pathlib import Path

import chat
import downloads
import engines
import experiments
import keep_and_search
import listings
import many_sources
import mixing
import nested
import numpy as np
from bench import GPT2, build_command, make_parser, run_cases
from measuring import CORES, ROOT, call, medians, megabytes, on_one_core, printed_figures, run, tokprep

from tokprep import Job
from tokprep.sources import Files
from tokprep.tokenization import Tokenizer

SHAPED = ("shuffle=global", "packer=best_fit", "seq_len=4096")
RECIPES = ("plain", "shaped", "mix")  # ordering.py has their settings.
LISTINGS = ((250, 10), (25_000, 1000))  # The numbers of files and of tasks.


def against_datatrove(bench):
    _compare_with_datatrove(bench, "English, JSONL, GPT-2", bench.corpus.files("en", "jsonl"), GPT2, "<|endoftext|>")


def reference_engine(bench):
    """Compare with datatrove on a Unigram tokenizer, which runs on the word cache."""
    two_files = bench.corpus.files("en", "jsonl").replace("*", "00-[01]")
    _compare_with_datatrove(bench, "A quarter of English, XLM-R", two_files, "FacebookAI/xlm-roberta-base", "</s>")


def against_bare_script(bench):
    _compare_with_bare_script(bench, "English, zstd", bench.corpus.files("en", "jsonl.zst"))


def large_inputs(bench):
    for tokenizer, suffix in product(("GPT-2", "OLMo-2", "Llama"), ("jsonl", "jsonl.zst", "parquet")):
        _compare_with_bare_script(bench, f"English x 10, {suffix}", bench.corpus.files("en", suffix, 10), tokenizer)


def other_languages(bench):
    for lang, times in (("fr", 8), ("zh", 10)):
        for tokenizer in ("GPT-2", "Llama"):
            _compare_with_bare_script(bench, f"{lang} x {times}", bench.corpus.files(lang, "jsonl", times), tokenizer)


def small_documents_and_files(bench):
    _compare_with_bare_script(bench, "2 million documents of 100 characters", bench.corpus.tiny_documents())
    _compare_with_bare_script(bench, "20,000 files", bench.corpus.small_files())


def one_file(bench):
    """Compare one compressed file with the same text in many files."""
    bench.prepare_tokenizer()

    def compare(label, suffix, times, *overrides):
        inputs = {"one": bench.corpus.one_file(suffix, times), "many": bench.corpus.files("en", suffix, times)}
        commands = {name: build_command(path, *overrides) for name, path in inputs.items()}
        bench.compare(label, commands, ("one", "many"))
        assert bench.checksums("one") == bench.checksums("many"), "the ids differ"

    compare("English x 10, zstd", "jsonl.zst", 10)
    compare("English x 10, gzip", "jsonl.gz", 10)
    compare("English, zstd, with a slow transform", "jsonl.zst", 1, "transform=gopher_repetition")


def against_baseline(bench):
    """Compare the main jobs with those of another checkout, and both with the bare script."""
    if not bench.options.baseline:
        return
    facts = bench.prepare_tokenizer()
    corpus = bench.corpus
    inputs = {
        "English": corpus.files("en", "jsonl"),
        "French x 8": corpus.files("fr", "jsonl", 8),
        "English x 10": corpus.files("en", "jsonl", 10),
        "2 million documents of 100 characters": corpus.tiny_documents(),
        "20,000 files": corpus.small_files(),
    }
    for label, pattern in inputs.items():
        commands = {name: build_command(pattern, checkout=checkout) for name, checkout in _checkouts(bench).items()}
        commands["bare"] = call("peers.py", "bare", bench.tokenizer_json, facts.eos_id, _id_type(facts), pattern)
        bench.compare(label, commands, ("tokprep", "baseline"), ("tokprep", "bare"))
        assert bench.checksums("tokprep") == bench.checksums("baseline"), "the ids differ"


def memory(bench):
    """Measure the peak memory on inputs that might make it grow."""
    bench.prepare_tokenizer()
    corpus = bench.corpus
    english_x10 = corpus.files("en", "jsonl", 10)
    mixed_files = sorted(glob.glob(corpus.files("en", "jsonl.zst", 13)))[:100]
    sources = ",".join(f"s{number}:{{path:{path}}}" for number, path in enumerate(mixed_files))
    jobs = {
        "English": [f"source.path={corpus.files('en', 'jsonl')}"],
        "English x 10": [f"source.path={english_x10}"],
        "English x 10 in one zstd file": [f"source.path={corpus.one_file('jsonl.zst', 10)}"],
        "English x 10, global shuffle and best fit": [f"source.path={english_x10}", *SHAPED],
        "4,096 copies of 250 kB in Parquet": [f"source.path={corpus.copies_in_parquet()}"],
        "A mix of 100 sources, 2M tokens": ["source=mix", f"source.sources={{{sources}}}", "max_tokens=2M"],
        "1M skipped records": [f"source.path={corpus.damaged()}", "source.on_error=skip"],
    }
    for label, overrides in jobs.items():
        for name, checkout in _checkouts(bench).items():
            folder = bench.work / name
            cost = run(tokprep(*overrides, "output_dir=out", checkout=checkout), folder, measure_memory=True)
            journal_mb = megabytes(folder.glob("out/.tokprep/0/*"))
            costs = f"{cost.memory_mb:.0f} MB at the peak, {cost.cpu_seconds:.1f} CPU s, {journal_mb:.1f} MB of journal"
            print(f"{label}, {name}: {costs}", flush=True)


def own_process(bench):
    """Measure the share of the CPU time that the job's own process takes, which more workers cannot reduce."""
    bench.prepare_tokenizer()
    paths = sorted(glob.glob(bench.corpus.files("en", "jsonl", 10)))
    for recipe in RECIPES:
        command = call("ordering.py", "own_share", recipe, *paths)
        runs = printed_figures(command, bench.work / "own", bench.options.repeats)
        shares = [figures["own"] / figures["all"] for figures in runs]
        spread = f"{min(shares):.1%} to {max(shares):.1%}"
        print(f"Own process, English x 10, {recipe}: {statistics.median(shares):.1%} ({spread})", flush=True)


def instant_workers(bench):
    """Measure how many tokens a second the job's own process could order if its workers took no time."""
    run(build_command(bench.corpus.files("en", "jsonl")), bench.work / "lengths")
    index = bench.work / "lengths/out/index/train_000000.segments"  # It gives the lengths of real documents.

    def report(label, *arguments):
        runs = printed_figures(call("ordering.py", *arguments), bench.work / "replay", bench.options.repeats)
        figures = medians(runs)
        billions = figures.pop("tokens") / 1e9
        by_wall_time = billions / figures.pop("seconds")
        by_cpu_time = billions / figures.pop("cpu_seconds")
        steps = "".join(f", {step} {seconds:.3f} CPU s" for step, seconds in figures.items())
        print(f"{label}: {by_wall_time:.2f}B tokens a second, {by_cpu_time:.2f}B a CPU second{steps}", flush=True)

    for recipe in RECIPES:
        report(f"64 instant workers, {recipe}", "replay", recipe, index, 64)
    for files, tasks in LISTINGS:
        report(f"{files:,} files, {tasks:,} tasks", "listing", index, files, tasks)


def workers(bench):
    """Compare two workers with one. The job with one worker runs both on all cores and on one."""
    bench.prepare_tokenizer()
    pattern = bench.corpus.files("en", "jsonl", 10)
    one_worker = build_command(pattern, "resources.workers=1")
    two_workers = build_command(pattern, "resources.workers=2")
    commands = {"one": one_worker, "two": two_workers, "one_core": on_one_core(one_worker)}
    bench.compare("Workers, English x 10", commands, ("one", "two"), ("one_core", "two"))


def start_up(bench):
    """Compare the default job, new and already finished, with a Hydra app that does nothing."""
    Tokenizer().resolve()
    commands = {"sample": tokprep(), "hydra": call("peers.py", "hydra_app")}
    bench.compare("Start-up", commands, ("sample", "hydra"), repeats=9)
    bench.compare("Finished folder", commands, ("sample", "hydra"), repeats=9, keep_folder=True)


def sinks(bench):
    """Compare each sink with `npy`."""
    bench.prepare_tokenizer()
    others = ["megatron", "datatrove", "olmo", "llmc", "nanogpt", "parquet"]
    commands = {sink: build_command(bench.corpus.files("en", "jsonl"), f"sink={sink}") for sink in ["npy", *others]}
    bench.compare("Sinks", commands, *(("npy", sink) for sink in others))


def shuffling_and_packing(bench):
    """Compare a shaped job with a plain one, both with those of the baseline, and `best_fit` with `concat`."""
    bench.prepare_tokenizer()
    checkouts = _checkouts(bench)
    recipes = {"plain": (), "shaped": SHAPED}
    commands = {
        f"{name} {recipe}": build_command(bench.corpus.files("en", "jsonl", 10), *overrides, checkout=checkout)
        for recipe, overrides in recipes.items()
        for name, checkout in checkouts.items()
    }
    pairs = [(f"{name} shaped", f"{name} plain") for name in checkouts]
    if "baseline" in checkouts:
        pairs += [(f"tokprep {recipe}", f"baseline {recipe}") for recipe in recipes]
    bench.compare("English x 10", commands, *pairs)

    for seq_len in (2048, 8192):
        commands = {
            packer: build_command(bench.corpus.files("en", "jsonl"), f"packer={packer}", f"seq_len={seq_len}")
            for packer in ("concat", "best_fit")
        }
        bench.compare(f"seq_len={seq_len}", commands, ("best_fit", "concat"))
        rows = {packer: bench.manifest(packer)["splits"]["train"]["rows"] for packer in commands}
        excess = rows["best_fit"] / rows["concat"] - 1
        print(f"seq_len={seq_len}: best_fit has {excess:.3%} more rows than concat", flush=True)


def plan_accuracy(bench):
    """Compare the tokens that `action=plan` estimates with those that the job then writes."""
    bench.prepare_tokenizer()
    for stem in ("*", "en-*", "fr", "zh"):
        pattern = f"{stem}.jsonl.zst"
        paths = sorted(glob.glob(f"{bench.corpus.folder}/{pattern}"))
        job = Job(source=Files(path=paths), output_dir=bench.work / "plan", overwrite=True)
        print(f"plan, {pattern}: off by {job.plan().tokens / job.run().tokens - 1:+.1%}", flush=True)


def _checkouts(bench):
    """Return the checkouts of tokprep to measure, by name."""
    baseline = bench.options.baseline
    return {"tokprep": ROOT, "baseline": baseline.resolve()} if baseline else {"tokprep": ROOT}


def _id_type(facts):
    return "uint16" if facts.size <= 65536 else "uint32"


def _compare_with_bare_script(bench, label, pattern, tokenizer_label="GPT-2"):
    tokenizer = {"GPT-2": GPT2, "OLMo-2": bench.options.olmo2, "Llama": bench.options.llama}[tokenizer_label]
    facts = bench.prepare_tokenizer(tokenizer)
    dtype = _id_type(facts)
    commands = {
        "tokprep": build_command(pattern, tokenizer=tokenizer),
        "bare": call("peers.py", "bare", bench.tokenizer_json, facts.eos_id, dtype, pattern),
    }
    bench.compare(f"{label}, {tokenizer_label}", commands, ("tokprep", "bare"))
    assert np.array_equal(bench.ids("tokprep"), np.fromfile(bench.work / "bare/ids", dtype)), "the ids differ"


def _compare_with_datatrove(bench, label, pattern, tokenizer, eos_token):
    dtype = _id_type(bench.prepare_tokenizer(tokenizer))
    commands = {
        "tokprep": build_command(pattern, tokenizer=tokenizer),
        "datatrove": call("peers.py", "datatrove", bench.tokenizer_json, eos_token, CORES, pattern),
    }
    bench.compare(label, commands, ("datatrove", "tokprep"), repeats=bench.options.slow_repeats)

    our_index = np.load(bench.work / "tokprep/out/index/train_000000.segments")
    ours = _documents(bench.ids("tokprep"), our_index["end"])
    theirs = []
    for path in bench.work.glob("datatrove/tokens/*.ds"):
        theirs += _documents(np.fromfile(path, dtype), np.fromfile(f"{path}.index", "<u8"))
    # datatrove's tasks take the files in turn, so its documents come in another order.
    assert sorted(ours) == sorted(theirs), "the ids differ"


def _documents(ids, ends):
    """Cut ids into documents, and return the bytes of each."""
    return [bytes(document) for document in np.split(ids, ends[:-1].astype(int))]


CASES = {
    "datatrove": against_datatrove,
    "reference": reference_engine,
    "word_cache": engines.word_cache_on_english,
    "word_cache_chinese": engines.word_cache_on_chinese,
    "bare": against_bare_script,
    "large": large_inputs,
    "languages": other_languages,
    "shapes": small_documents_and_files,
    "one_file": one_file,
    "baseline": against_baseline,
    "nested": nested.compare_with_flat,
    "keep": keep_and_search.compare_keeping,
    "search": keep_and_search.compare_search,
    "chat": chat.compare_with_chat_template,
    "short_chat": chat.compare_on_short_conversations,
    "memory": memory,
    "own_process": own_process,
    "replay": instant_workers,
    "workers": workers,
    "start": start_up,
    "sinks": sinks,
    "order": shuffling_and_packing,
    "plan": plan_accuracy,
    "downloads": downloads.measure_all,
    "experiments": experiments.compare_with_scripts,
    "dataset": experiments.compare_dataset,
    "mix": mixing.compare_with_dataset,
    "mix_start": mixing.measure_start,
    "sources": many_sources.compare_hundred_with_ten,
    "thousand_sources": many_sources.compare_thousand_with_hundred,
    "hub_sources": many_sources.compare_on_hub,
    "listing": listings.compare_local,
    "hub_listing": listings.compare_on_hub,
    "remote_parquet": downloads.compare_parquet,
}


def main():
    parser = make_parser(__doc__, CASES)
    parser.add_argument("--olmo2", default="allenai/OLMo-2-1124-13B", help="a Hub id, or an absolute path")
    parser.add_argument("--llama", default="togethercomputer/LLaMA-2-7B-32K", help="a Hub id, or an absolute path")
    parser.add_argument(
        "--scripts", type=Path, help="a folder with the four scripts, each with its name on its first line"
    )
    parser.add_argument("--baseline", type=Path, help="another checkout of tokprep, to compare this one with")
    parser.add_argument("--slow-repeats", type=int, default=3, help="for the cases whose peer takes minutes")
    run_cases(CASES, parser.parse_args())


if __name__ == "__main__":
    main()
