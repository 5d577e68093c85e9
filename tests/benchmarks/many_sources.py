"""Measure mixes of many small sources, each with its own validation set, from disk and from a stand-in Hub."""

from itertools import islice

from bench import GPT2, allow_importing_tests
from corpus import write_jsonl
from listings import with_empty_caches
from measuring import report_ratio, run, tokprep

DOCUMENTS = 100  # In each source.
DOCUMENT_CHARACTERS = 500
MOST_SOURCES = 1000
SETTINGS = ("val_fraction=0.1", "val_per_source=true", "output_dir=out")


def compare_hundred_with_ten(bench):
    _compare_local(bench, 100, 10)


def compare_thousand_with_hundred(bench):
    """A ratio of 10 or less shows that the time grows no faster than the number of sources."""
    _compare_local(bench, MOST_SOURCES, 100)


def compare_on_hub(bench):
    """Mix all configs of a data set that has FineWeb-2's layout, for two sizes of it, with empty caches."""
    allow_importing_tests()
    from tests.standin_hub import StandinHub, parquet_of

    texts = _texts_by_source(bench.corpus)
    seconds = {}
    with StandinHub() as hub:
        hub.page = 1000
        for count in (MOST_SOURCES, 100):
            files = {f"data/l{number}/train/0.parquet": parquet_of(texts[number]) for number in range(count)}
            configs = {f"l{number}": f"data/l{number}/train/*" for number in range(count)}
            hub.commit("a/many", files, configs)
            entries = {config: f"preset:hub,name:a/many,config:{config}" for config in configs}
            command = _command(entries, "tokenizer=bytes")  # The stand-in has no models.
            cost = run(command, bench.work / "sources", env=with_empty_caches(bench, hub))
            seconds[f"{count} sources"] = [cost.cpu_seconds]
    report_ratio("A mix from the Hub with val_per_source, CPU time", seconds, *seconds)


def _compare_local(bench, *counts):
    bench.prepare_tokenizer()
    commands = {
        f"{count} sources": _command(_local_entries(bench.corpus, count), f"tokenizer.name={GPT2}") for count in counts
    }
    bench.compare("A mix with val_per_source", commands, tuple(commands))


def _command(entries, tokenizer):
    """Return the command that builds a mix. `entries` has the keys of each source, as they are typed."""
    sources = ",".join(f"{name}:{{{keys}}}" for name, keys in entries.items())
    return tokprep("source=mix", f"source.sources={{{sources}}}", tokenizer, *SETTINGS)


def _local_entries(corpus, count):
    def write_files(folder):
        for number, texts in enumerate(_texts_by_source(corpus)):
            write_jsonl(folder / f"{number}.jsonl", texts)

    corpus.derived("sources", write_files)
    return {f"l{number}": f"path:../data/sources/{number}.jsonl" for number in range(count)}


def _texts_by_source(corpus):
    pieces = (
        text[start : start + DOCUMENT_CHARACTERS]
        for text in corpus.english()
        for start in range(0, len(text), DOCUMENT_CHARACTERS)
    )
    return [list(islice(pieces, DOCUMENTS)) for _ in range(MOST_SOURCES)]
