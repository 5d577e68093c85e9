"""The sources that read files of text, on disk or behind URLs: `Files`, and the `Sample` that comes with tokprep."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from tokprep.errors import TokprepError
from tokprep.inputs import Input, Listing, Records, Unit
from tokprep.reading.output import NO_WAY_TO_READ, Output
from tokprep.settings import PATHS, TEXT
from tokprep.sources.keep import not_carried_on
from tokprep.sources.options import FileSource, ReadOptions, TextSource
from tokprep.sources.readers import FindRanges, may_split, ranges_of, read_unit
from tokprep.sources.readers.detect import ALONE
from tokprep.storage.discovery import Paths, clean_paths, list_paths
from tokprep.storage.file_choice import FileFilter
from tokprep.storage.file_names import archive_type

_FEW_FILES = 8
_SAMPLE_FOLDER = Path(__file__).parents[1] / "data" / "sample"


@dataclass(kw_only=True)
class Files(FileSource):
    """Files of JSON, Parquet, Arrow, CSV, TSV, WET or plain text, which may be compressed or in archives.

    Args:
        path: A file, a folder, a glob, an https://, s3:// or hf:// URL, or a list of those.
        text_key: The field that holds the text: a key, a dotted path such as "page.body", or a list of those. "auto"
            takes `text`, or else `content`.
        join: What goes between the texts of one record. With None, each text is a document of its own.
        where: A condition that a record has to pass, such as "score >= 3 and meta.lang in [en, fr]".
        keep: Fields to store with each document, such as ["id", "url"].
        chat: Whether the records are conversations, which the tokenizer's chat template renders.
        chat_fields: Where a record has its `messages`, `system`, `prompt`, `input`, `completion` or `tools`, as in
            {"prompt": "question", "system": "meta.persona"}.
        train_on: Which part of a conversation is trained: "assistant" for all replies, "last" or "all".
        close_last_reply: Whether to append the token that ends a turn, where the template leaves the last reply open.
        on_error: What a damaged record does: "fail" stops the job, and "skip" counts it and goes on. "replace" puts
            U+FFFD in the place of invalid Unicode, and stops at other damage.
        max_document_bytes: A larger record counts as damaged.
        split: Which split of a folder to read, where the files' names mark splits. None reads all.
        revision: The branch, tag or commit for hf:// URLs.
        format: "json", "parquet", "arrow", "csv", "tsv", "text" or "wet", for files whose names do not tell.
        encoding: The codec of files without a byte order mark. The default is UTF-8.
        records: In JSON, the dotted path to the list of records, such as "data" for `{"data": [...]}`.
        document_per: In plain text, what makes a document: "file", "line" or "paragraph".
        separator: In plain text, the exact string between documents.
        header: Whether a table has a header. Without one, `text_key` is a column's number, from 1.
        delimiter: The character between a table's cells. "auto" finds a comma, a semicolon or a tab.
        quoted: Whether quotes enclose a table's cells.
        escape: The character that escapes a quote in a table.

    Examples:
        >>> from tokprep import Job
        >>> source = Files(path="data/*.jsonl.gz", text_key=["title", "body"], where="score >= 3")
        >>> job = Job(source=source, output_dir="outputs/web")
    """

    path: Paths = field(metadata=PATHS)
    revision: str | None = field(default=None, metadata=TEXT)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._paths = clean_paths(self.path)
        self.path = self._paths

    def listing(self) -> Listing:
        """List the data files that `path` stands for."""
        paths = self._paths
        if self.revision:
            from tokprep.storage.remote.listing import pin  # Local jobs need no HTTP library.

            paths = pin(paths, self.revision)
        outputs: list[Output] = []

        def files_of_output(path: str) -> list[str]:
            outputs.append(Output.open(path))
            return _text_files(outputs[-1], self.split)

        listing = list_paths(paths, self._options.file_filter, files_of_output=files_of_output)
        if not self.keep:
            listing.warnings += [
                warning for output in outputs for warning in not_carried_on((), str(output.path), output)
            ]
        inputs = [replace(file, splittable=may_split(file, self._options)) for file in listing.inputs]
        listing.inputs = _mark_if_few(inputs)
        return listing

    @staticmethod
    def cut_like(inputs: list[Input], originals: list[str]) -> list[Input]:
        """Mark copies of an output's inputs so that they are cut into the same units as the files at `originals`."""
        return _mark_if_few(list(map(Input.cut_like, inputs, originals)))

    def read(self, unit: Unit) -> Iterator[Records]:
        """Yield the records of a unit. This runs in a worker."""
        return read_unit(unit, self._options)

    def _ranges_of(self, unit: Unit) -> FindRanges:
        """Return the function that finds the bytes to prefetch for a unit."""
        return ranges_of(unit, self._options)


def _text_files(output: Output, split: str | None) -> list[str]:
    """Return the files of an output that a source of text reads. Refuse an output that has none."""
    if not output.has_text_files:
        remedy = "To read its tokens, set source=tokens" if output.has_ids else NO_WAY_TO_READ
        raise TokprepError(f"source.path={output.path} is an output of tokprep. {remedy}.")
    splits = [split] if split else output.manifest.splits
    return [shard.entry.file for name in splits for shard in output.split(name).shards]


def _mark_if_few(inputs: list[Input]) -> list[Input]:
    """If there are few inputs, mark the local ones as `ALONE`, so that workers share their large Parquet row groups."""
    has_few_files = len(inputs) < _FEW_FILES
    marked = []
    for file in inputs:
        if archive_type(file.name):  # An archive needs its `detail` for `discovery.OF_THE_SPLIT`.
            marked.append(file)
        else:
            is_alone = has_few_files and not file.is_cut_as_remote
            marked.append(replace(file, detail=ALONE if is_alone else ""))
    return marked


@dataclass(kw_only=True)
class Sample(TextSource):
    """A few pages in English, French and Chinese that come with tokprep, to try a job without any download.

    It also takes the arguments of `Files` that are about records, such as `where` and `keep`.

    Args:
        lang: "en", "fr" or "zh". None takes all three.

    Examples:
        >>> from tokprep import Job
        >>> job = Job(source=Sample(lang="fr"), output_dir="outputs/sample")
    """

    lang: str | None = field(default=None, metadata=TEXT)

    def __post_init__(self) -> None:
        super().__post_init__()
        languages = sorted(file.stem for file in _SAMPLE_FOLDER.glob("*.jsonl"))
        if self.lang is not None and self.lang not in languages:
            raise TokprepError(
                f"The sample has no lang={self.lang}. Choose from {', '.join(languages)}, or a corpus: source=oscar."
            )

    def listing(self) -> Listing:
        """List the sample's files, of which there is one for each language."""
        path = _SAMPLE_FOLDER / f"{self.lang}.jsonl" if self.lang else _SAMPLE_FOLDER
        return list_paths([str(path)], FileFilter(tests=[]))

    def read(self, unit: Unit) -> Iterator[Records]:
        """Yield the records of a unit. This runs in a worker."""
        return read_unit(unit, ReadOptions(self.fields))
