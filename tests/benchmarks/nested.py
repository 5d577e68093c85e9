"""Compare nested text, several text keys and `source.where` with the same text in a flat Parquet column."""

import pyarrow as pa
import pyarrow.parquet as pq
from bench import build_command
from corpus import repeat_file


def compare_with_flat(bench):
    """Time builds from several schemas, all of which have to give the same ids."""
    bench.prepare_tokenizer()

    def command(make_columns, times, *overrides):
        return build_command(_parquet_files(bench.corpus, make_columns, times), *overrides)

    by_document = {
        "flat": command(flat, 5),
        "nested": command(nested, 5),
        "where": command(scored, 5, "source.where='score >= 1 and language in [en, fr]'"),
        "two_keys": command(titled, 5, "source.text_key=[title,text]"),
    }
    by_line = {"flat": command(lines, 1), "unjoined": command(nested, 1, "source.join=null")}
    for label, commands in (("English x 5", by_document), ("English by lines", by_line)):
        bench.compare(f"{label}, Parquet", commands, *((name, "flat") for name in commands if name != "flat"))
        assert all(bench.checksums(name) == bench.checksums("flat") for name in commands), "the ids differ"


def _parquet_files(corpus, make_columns, times):
    """Return a glob for the English files, with the columns that one of the functions below makes of their texts."""

    def write_files(folder):
        for number, texts in enumerate(corpus.texts_by_file()):
            table = pa.table(make_columns(texts))
            path = folder / f"00-{number}.parquet"
            pq.write_table(table, path, row_group_size=len(table) * 1000 // len(texts))  # That is 1,000 texts.
            repeat_file(path, times)

    return f"{corpus.derived(f'en-{make_columns.__name__}-{times}', write_files)}/*.parquet"


def flat(texts):
    return {"text": texts}


def lines(texts):
    """Make a row of each line."""
    return {"text": [line for text in texts for line in text.split("\n")]}


def nested(texts):
    """Store each text as mOSCAR does: as a list with a record for each line."""
    rows = [
        [{"text": line, "text_idx": f"#{number:06}"} for number, line in enumerate(text.split("\n"))] for text in texts
    ]
    return {"text": rows, "metadata": [{"url": f"https://example.org/{row}"} for row in range(len(texts))]}


def scored(texts):
    """Add two columns for `source.where` to test."""
    scores = [1 + row / len(texts) for row in range(len(texts))]
    return {"text": texts, "score": scores, "language": ["en"] * len(texts)}


def titled(texts):
    """Move each text's first line into a column of its own."""
    columns = {"title": [], "text": []}
    for text in texts:
        title, _, rest = text.partition("\n")
        has_both = bool(title and rest)
        columns["title"].append(title if has_both else None)
        columns["text"].append(rest if has_both else text)
    return columns
