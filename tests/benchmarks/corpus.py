"""The corpus in the shapes that the cases need. Each is made once, in the work folder."""

import json
import os
import sys
from functools import cache
from itertools import islice

import pyarrow as pa
import pyarrow.parquet as pq

zstd = __import__("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd", fromlist=["_"])


class Corpus:
    """`folder` has en-*.jsonl.zst, fr.jsonl.zst and zh.jsonl.zst, with a field named `text`."""

    def __init__(self, folder, work):
        self.folder, self.work = folder, work

    @cache  # noqa: B019
    def texts(self, name):
        return [json.loads(line)["text"] for line in self._plain(self.folder / name).splitlines()]

    def names(self, lang):
        return sorted(path.name for path in self.folder.glob(f"{lang}*.jsonl.zst"))

    def files(self, lang, kind, times=1):
        """A glob for the language's files as jsonl, jsonl.zst or parquet, repeated."""

        def make(folder):
            for number, name in enumerate(self.names(lang)):
                first = folder / f"00-{number}.{kind}"
                if kind == "parquet":
                    pq.write_table(pa.table({"text": self.texts(name)}), first, row_group_size=1000)
                else:
                    first.write_bytes(
                        self._plain(self.folder / name) if kind == "jsonl" else (self.folder / name).read_bytes()
                    )
                for repeat in range(1, times):
                    os.link(first, folder / f"{repeat:02}-{number}.{kind}")

        return f"{self.once(f'{lang}-{kind}-{times}', make)}/*.{kind}"

    def english(self):
        return (text for name in self.names("en") for text in self.texts(name))

    def tiny_documents(self, count=2_000_000, size=100):
        def make(folder):
            pieces = (
                text[n : n + size] for _ in range(9) for text in self.english() for n in range(0, len(text), size)
            )
            for number in range(8):
                write_jsonl(folder / f"{number}.jsonl", islice(pieces, count // 8))

        return f"{self.once('tiny', make)}/*.jsonl"

    def small_files(self, count=20_000):
        def make(folder):
            texts = list(self.english())
            for number in range(count):
                write_jsonl(
                    folder / f"{number:05}.jsonl",
                    texts[number * len(texts) // count : (number + 1) * len(texts) // count],
                )

        return f"{self.once('small', make)}/*.jsonl"

    def copies_in_parquet(self):
        def make(folder):
            text = "".join(islice(self.english(), 1000))[:250_000]
            column = pa.DictionaryArray.from_arrays([0] * 4096, [text])
            pq.write_table(pa.table({"text": column}), folder / "a.parquet", compression="zstd", store_schema=False)

        return self.once("copies", make) / "a.parquet"

    def damaged(self, count=1_000_000):
        def make(folder):
            (folder / "a.jsonl").write_text('{"text": "sound"}\n' + '{"body": "in another field"}\n' * count)

        return self.once("damaged", make) / "a.jsonl"

    def once(self, name, make):
        folder = self.work / name
        if not (folder / ".done").exists():
            folder.mkdir(parents=True, exist_ok=True)
            make(folder)
            (folder / ".done").touch()
        return folder

    def _plain(self, path):
        return zstd.decompress(path.read_bytes())


def write_jsonl(path, texts):
    path.write_text("".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts))
