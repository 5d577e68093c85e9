"""Compare the quality rules with datatrove's, and measure a model's memory. See docs/design/benchmarks.md."""

import json
import statistics
import sys
from dataclasses import replace
from itertools import islice
from pathlib import Path

import pyarrow.parquet as pq
from bench import make_parser, run_cases
from corpus import write_jsonl
from measuring import HERE, megabytes, run, tokprep

from tokprep import Job, transforms
from tokprep.sources import InMemory
from tokprep.transforms.splitter import Segmenter

RULE_SETS = "transform=[gopher_repetition,gopher_quality,c4,fineweb_lines]"
LIMITS_BY_LANGUAGE = {"en": None, "fr": "fra_Latn.yml", "zh": "cmn_Hani.yml", "de": "deu_Latn.yml"}
TRAIN = """import fasttext
model = fasttext.train_supervised("train.txt", wordNgrams=2, dim=100, bucket=2_000_000, epoch=1, thread=1, verbose=0)
model.save_model("model.bin")
"""


def agreement(bench):
    """Count the documents that get datatrove's verdict and text, with its words and with tokprep's own."""
    options = bench.options
    samples = [("corpus", lang, _sample(bench, lang)) for lang in ("en", "fr", "zh")]
    if options.pages:
        pages = [json.loads(line) for line in options.pages.read_text().splitlines()]
        for lang in LIMITS_BY_LANGUAGE:
            samples.append(("pages", lang, [page["text"] for page in pages if page["lang"] == lang]))
    for origin, lang, texts in samples:
        limits_name = LIMITS_BY_LANGUAGE[lang]
        if not texts or (limits_name and not options.limits):
            continue
        limits = options.limits.resolve() / limits_name if limits_name else None
        verdicts, _ = _run_datatrove(bench, texts, limits)
        their_words = {text: words for verdict in verdicts for text, words in verdict["words"].items()}
        shares = []
        for words in (their_words, None):
            left = _run_tokprep(bench, texts, limits, words)
            shares.append(statistics.mean(left.get(index) == verdict["left"] for index, verdict in enumerate(verdicts)))
        kept = sum(verdict["left"] is not None for verdict in verdicts)
        label = f"{origin}, {lang}, {len(texts):,} documents of which datatrove keeps {kept:,}"
        print(f"{label}: {shares[0]:.2%} with the same words, {shares[1]:.2%} with our own", flush=True)


def speed(bench):
    """Compare the CPU time for each byte of text: a whole job on all English, and datatrove's rules on a sample."""
    bench.prepare_tokenizer()
    sample = _sample(bench, "en")
    sample_mb = sum(len(text.encode()) for text in sample) / 1e6
    all_mb = sum(len(text.encode()) for text in bench.corpus.english()) / 1e6
    command = tokprep(f"source.path={bench.corpus.files('en', 'jsonl')}", RULE_SETS, "output_dir=out")
    run(tokprep(), bench.work / "warm")
    ratios = []
    for _ in range(bench.options.repeats):
        ours = all_mb / run(command, bench.work / "tokprep").cpu_seconds
        theirs = sample_mb / _run_datatrove(bench, sample, None)[1]
        ratios.append(ours / theirs)
        print(f"MB per CPU second: tokprep {ours:.2f} on {all_mb:.0f} MB, datatrove {theirs:.3f} on {sample_mb:.1f} MB")
    print(f"tokprep / datatrove = {statistics.median(ratios):.0f} ({min(ratios):.0f} to {max(ratios):.0f})", flush=True)


def memory(bench):
    """Measure a job with two workers and a classifier of DCLM's shape, which is trained on arbitrary labels."""

    def write_files(folder):
        texts = islice(bench.corpus.english(), 2000)
        lines = (f"__label__{'hq' if '“' in text else 'cc'} {' '.join(text.split())}\n" for text in texts)
        (folder / "train.txt").write_text("".join(lines))
        run([sys.executable, "-c", TRAIN], folder, keep_folder=True)

    model = bench.corpus.derived("classifier", write_files) / "model.bin"
    settings = ["transform=[classifier]", f"transform.classifier.model={model}", "transform.classifier.label=hq"]
    settings += [f"source.path={bench.corpus.files('en', 'jsonl')}", "resources.workers=2", "output_dir=out"]
    cost = run(tokprep(*settings, "transform.classifier.min_score=0.2"), bench.work / "memory", measure_memory=True)
    model_mb = megabytes([model])
    print(f"{cost.memory_mb:.0f} MB at the peak: the model's {model_mb:.0f} MB, and {cost.memory_mb - model_mb:.0f} MB")
    print(f"{bench.manifest('memory')['documents']:,} documents kept, in {cost.cpu_seconds:.0f} CPU s", flush=True)


def _sample(bench, lang):
    """Return documents at even steps through a language's files."""
    texts = [text for texts in bench.corpus.texts_by_file(lang) for text in texts]
    return texts[:: len(texts) // bench.options.documents][: bench.options.documents]


def _run_datatrove(bench, texts, limits):
    """Return a verdict for each text, and the CPU seconds of the filters."""
    write_jsonl(bench.work / "texts.jsonl", texts)
    arguments = [HERE / "quality_peers.py", bench.work / "texts.jsonl", "verdicts.jsonl", *filter(None, [limits])]
    output = run([bench.options.peer_python, *map(str, arguments)], bench.work / "datatrove").output
    with (bench.work / "datatrove/verdicts.jsonl").open() as lines:
        return [json.loads(line) for line in lines], json.loads(output.splitlines()[-1])["seconds"]


def _run_tokprep(bench, texts, limits, words_by_text):
    """Map the index of each text that stays to what is left of it. `words_by_text` replaces tokprep's splitter."""
    if limits:
        stages = [transforms.GopherRepetition, transforms.FinewebLines, transforms.GopherQuality]
    else:
        stages = [transforms.GopherRepetition, transforms.GopherQuality, transforms.C4, transforms.FinewebLines]
    if words_by_text:
        stages = [_with_words(stage, words_by_text) for stage in stages]
    source = InMemory(data=[{"text": text, "index": index} for index, text in enumerate(texts)], keep=["index"])
    job = Job(source=source, transform=[stage(limits=limits) for stage in stages], sink="documents")
    folder = replace(job, output_dir=bench.work / "agreement", overwrite=True).run().folder
    return {row["index"]: row["text"] for path in folder.glob("*.parquet") for row in pq.read_table(path).to_pylist()}


def _with_words(stage, words_by_text):
    """Return a rule set that takes the words of whole texts from a mapping. C4 still splits single lines itself."""

    class WithWords(stage):
        def prepared(self, context):
            ready = super().prepared(context)
            own_splitter = ready.splitter

            class Given(Segmenter):
                def segment(self, text):
                    return words_by_text[text] if text in words_by_text else own_splitter.split(text)

            ready.splitter = Given()
            return ready

    return WithWords


CASES = {"agreement": agreement, "speed": speed, "memory": memory}


def main():
    parser = make_parser(__doc__, CASES)
    parser.add_argument("--peer-python", default=sys.executable, help="a Python with datatrove, spaCy and jieba")
    parser.add_argument("--limits", type=Path, help="FineWeb-2's folder `configs`, for other languages than English")
    parser.add_argument("--pages", type=Path, help="a JSONL file of web pages, with the fields text and lang")
    parser.add_argument("--documents", type=int, default=1500, help="how many of each language datatrove gets")
    run_cases(CASES, parser.parse_args())


if __name__ == "__main__":
    main()
