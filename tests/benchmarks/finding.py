"""What `source.keep` costs a build, and how fast `action=search` scans against how fast a build writes."""

import json
import os
import shutil

from measuring import run, tokprep

TIMES = 10
LAYOUTS = {"documents": (), "best_fit": ("shuffle=global", "packer=best_fit", "seq_len=2048")}
TEXTS = {"phrase": "in the middle of the night", "word": "the"}


def with_fields(corpus):
    def make(folder):
        for number, name in enumerate(corpus.names("en")):
            records = (
                {"text": text, "id": f"<urn:uuid:{number:08}-{n:027}>", "url": f"https://example.org/{name}/{n}"}
                for n, text in enumerate(corpus.texts(name))
            )
            first = folder / f"00-{number}.jsonl"
            first.write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records))
            for repeat in range(1, TIMES):
                os.link(first, folder / f"{repeat:02}-{number}.jsonl")

    return f"{corpus.once('en-fields', make)}/*.jsonl"


def compare_keeping(benchmark, tokenizer):
    benchmark.resolved(tokenizer)
    plain = benchmark.ours(with_fields(benchmark.corpus), tokenizer)
    commands = {"plain": plain, "keep": [*plain, "source.keep=[id,url]"]}
    benchmark.compare(f"English x {TIMES}", commands, ("keep", "plain"))


def compare_search(benchmark, tokenizer):
    """Both go through the same tokens, so the ratio of their times is that of their speeds."""
    benchmark.resolved(tokenizer)
    pattern, searched = benchmark.corpus.files("en", "jsonl", TIMES), benchmark.work / "searched"
    for layout, settings in LAYOUTS.items():
        run(build := benchmark.ours(pattern, tokenizer, *settings), searched)
        searches = {
            name: tokprep("action=search", f"output_dir={searched}/out", f"text={text}", "json=true")
            for name, text in TEXTS.items()
        }
        for name, text in TEXTS.items():
            count = json.loads(run(searches[name], benchmark.work / name).output)["count"]
            assert count == TIMES * sum(one.count(text) for one in benchmark.corpus.english()), "the counts differ"
        label = f"English x {TIMES}, {layout}"
        benchmark.compare(label, {"build": build, **searches}, *(("build", name) for name in searches))
    shutil.rmtree(searched)
