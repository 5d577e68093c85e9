"""Convert the corpus into the shapes that the cases need. Each shape is made once, and kept in the work folder."""

import glob
import gzip
import json
import os
import sys
from functools import cache
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

TINY_DOCUMENTS = 2_000_000
SMALL_FILES = 20_000
PARQUET_COPIES = 4096
DAMAGED_RECORDS = 1_000_000


class Corpus:
    """The texts in `folder`, which has en-*.jsonl.zst, fr.jsonl.zst and zh.jsonl.zst with a field named `text`."""

    def __init__(self, folder, work):
        self.folder = folder
        self.work = work

    def file_names(self, lang):
        return sorted(path.name for path in self.folder.glob(f"{lang}*.jsonl.zst"))

    def texts(self, file_name):
        return _read_texts(self.folder / file_name)

    def texts_by_file(self, lang="en"):
        """Return a list of texts for each of a language's files."""
        return [self.texts(name) for name in self.file_names(lang)]

    def english(self):
        """Yield all English texts."""
        return (text for name in self.file_names("en") for text in self.texts(name))

    def derived(self, name, write_files):
        """Return the work folder's subfolder `name`. Call `write_files(folder)` to fill it, unless that was done."""
        folder = self.work / name
        if not (folder / ".done").exists():
            folder.mkdir(parents=True, exist_ok=True)
            write_files(folder)
            (folder / ".done").touch()
        return folder

    def files(self, lang, suffix, times=1):
        """Return a glob for a language's files as `jsonl`, `jsonl.zst`, `jsonl.gz` or `parquet`, `times` over."""

        def write_files(folder):
            for number, name in enumerate(self.file_names(lang)):
                path = folder / f"00-{number}.{suffix}"
                if suffix == "parquet":
                    pq.write_table(pa.table({"text": self.texts(name)}), path, row_group_size=1000)
                else:
                    path.write_bytes(_convert((self.folder / name).read_bytes(), suffix))
                repeat_file(path, times)

        return f"{self.derived(f'{lang}-{suffix}-{times}', write_files)}/*.{suffix}"

    def one_file(self, suffix, times):
        """Return a single file that has all of `files("en", suffix, times)`."""

        def write_files(folder):
            with (folder / f"a.{suffix}").open("wb") as file:
                for path in sorted(glob.glob(self.files("en", suffix, times))):
                    file.write(Path(path).read_bytes())

        return self.derived(f"one-{suffix}-{times}", write_files) / f"a.{suffix}"

    def tiny_documents(self):
        """Return a glob for eight files of English, cut into documents of 100 characters."""

        def write_files(folder):
            texts = list(self.english()) * 9  # One pass may not give enough.
            pieces = (text[start : start + 100] for text in texts for start in range(0, len(text), 100))
            for number in range(8):
                write_jsonl(folder / f"{number}.jsonl", islice(pieces, TINY_DOCUMENTS // 8))

        return f"{self.derived('tiny', write_files)}/*.jsonl"

    def small_files(self):
        """Return a glob for the English texts, spread over many files."""

        def write_files(folder):
            texts = list(self.english())
            for number in range(SMALL_FILES):
                start = number * len(texts) // SMALL_FILES
                stop = (number + 1) * len(texts) // SMALL_FILES
                write_jsonl(folder / f"{number:05}.jsonl", texts[start:stop])

        return f"{self.derived('small', write_files)}/*.jsonl"

    def copies_in_parquet(self):
        """Return a Parquet file that is small on disk and large in memory: its rows all have one text of 250 kB."""

        def write_files(folder):
            text = "".join(islice(self.english(), 1000))[:250_000]
            column = pa.DictionaryArray.from_arrays([0] * PARQUET_COPIES, [text])
            pq.write_table(pa.table({"text": column}), folder / "a.parquet", compression="zstd", store_schema=False)

        return self.derived("copies", write_files) / "a.parquet"

    def damaged(self):
        """Return a file in which only the first record has the field `text`."""

        def write_files(folder):
            (folder / "a.jsonl").write_text('{"text": "valid"}\n' + '{"body": "in another field"}\n' * DAMAGED_RECORDS)

        return self.derived("damaged", write_files) / "a.jsonl"


def repeat_file(path, times):
    """Give a file named `00-NAME` the hard links `01-NAME` and so on, so that its folder has it `times` over."""
    for copy in range(1, times):
        os.link(path, path.with_name(f"{copy:02}-{path.name.removeprefix('00-')}"))


def write_jsonl(path, records):
    """Write records as JSON lines. A string becomes a record with the field `text`."""
    objects = ({"text": record} if isinstance(record, str) else record for record in records)
    path.write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in objects))


def _convert(compressed, suffix):
    """Turn the content of a `jsonl.zst` file into that of a file with the given suffix."""
    if suffix == "jsonl.zst":
        return compressed
    plain = zstd.decompress(compressed)
    return gzip.compress(plain, 6) if suffix == "jsonl.gz" else plain


@cache
def _read_texts(path):
    return [json.loads(line)["text"] for line in zstd.decompress(path.read_bytes()).splitlines()]
