"""Measure what `source.keep` adds to a build, and compare the speed of `action=search` with that of a build."""

import json
import shutil

from bench import build_command
from corpus import repeat_file, write_jsonl
from measuring import run, tokprep

TIMES = 10  # How often the English files are repeated.
LAYOUTS = {"documents": (), "best_fit": ("shuffle=global", "packer=best_fit", "seq_len=2048")}
SEARCH_TEXTS = {"phrase": "in the middle of the night", "word": "the"}


def compare_keeping(bench):
    """Compare a build that keeps two fields with one that keeps none."""
    bench.prepare_tokenizer()
    plain = build_command(_files_with_fields(bench.corpus))
    commands = {"plain": plain, "keep": [*plain, "source.keep=[id,url]"]}
    bench.compare(f"English x {TIMES}", commands, ("keep", "plain"))


def compare_search(bench):
    """Compare searches with the build of their output. All go through the same tokens."""
    bench.prepare_tokenizer()
    folder = bench.work / "searched"
    searches = {
        name: tokprep("action=search", f"output_dir={folder}/out", f"text={text}", "json=true")
        for name, text in SEARCH_TEXTS.items()
    }
    for layout, overrides in LAYOUTS.items():
        build = build_command(bench.corpus.files("en", "jsonl", TIMES), *overrides)
        run(build, folder)
        for name, text in SEARCH_TEXTS.items():
            count = json.loads(run(searches[name], bench.work / name).output)["count"]
            expected = TIMES * sum(document.count(text) for document in bench.corpus.english())
            assert count == expected, "the counts differ"
        pairs = [("build", name) for name in searches]
        bench.compare(f"English x {TIMES}, {layout}", {"build": build, **searches}, *pairs)
    shutil.rmtree(folder)


def _files_with_fields(corpus):
    """Return a glob for the English files, with an `id` and a `url` in each record."""

    def write_files(folder):
        for number, name in enumerate(corpus.file_names("en")):
            records = (
                {"text": text, "id": f"<urn:uuid:{number:08}-{row:027}>", "url": f"https://example.org/{name}/{row}"}
                for row, text in enumerate(corpus.texts(name))
            )
            path = folder / f"00-{number}.jsonl"
            write_jsonl(path, records)
            repeat_file(path, TIMES)

    return f"{corpus.derived('en-fields', write_files)}/*.jsonl"
