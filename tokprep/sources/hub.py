"""Data sets on the Hugging Face Hub. `datasets` says which files make up a split, and tokprep's readers read them."""

import copy
import dataclasses
import json
from collections.abc import Iterator
from dataclasses import dataclass
from difflib import get_close_matches
from importlib.metadata import version
from itertools import islice
from typing import Any

from msgspec.structs import replace

from tokprep.errors import TokprepError, few, first_line
from tokprep.inputs import Input, Listing, Records, Unit
from tokprep.sources.languages import config_for
from tokprep.sources.options import FileSource, ReadOptions
from tokprep.sources.readers import may_split, read_unit
from tokprep.sources.readers.collector import Collector
from tokprep.sources.readers.ranges import FindRanges, ranges_of
from tokprep.storage.names import common_folder, format_of

_STREAMED = "datasets:"  # starts the `detail` of a file that only `datasets` can read; the config's name follows
_STREAMED_TABLE = "datasets table:"  # likewise, but a cell such as NA stays text
_RECORDS_AT_ONCE = 1000


@dataclass(kw_only=True)
class Hub(FileSource):
    name: str
    config: str | None = None
    lang: str | None = None
    languages: str | None = None  # "many", with a config for each, or the code of the only one
    data_dir: str | None = None
    revision: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.name:
            raise TokprepError("source.name is not set. Name a Hub data set, as in source.name=HuggingFaceFW/fineweb.")
        if self.lang and self.languages not in (None, "many", self.lang):
            raise TokprepError(f"{self.name} has only lang={self.languages}. For others, use source=fineweb2.")
        if self.languages == "many" and not (self.lang or self.config):
            raise TokprepError(
                f"{self.name} has many languages. Choose one with lang=fr, or several with lang=fr,zh -m."
            )

    def listing(self) -> Listing:
        from tokprep.storage.remote import hub

        commit = hub.commit_of(self.name, self.revision)
        choice = [self.name, commit, self.config, self.lang, self.languages, self.data_dir, self.split]
        inputs = hub.cached_listing([*choice, version("datasets")], lambda: self._list_at(commit))
        inputs = [
            replace(file, splittable=not _is_streamed(file) and may_split(file, self._options)) for file in inputs
        ]
        return Listing(inputs=inputs, commit=commit)

    def _list_at(self, commit: str) -> list[Input]:
        from tokprep.storage.remote import hub

        builder = hub.call(lambda: self._builder(commit), self.name, first_contact=True)
        splits = {str(split): files for split, files in builder.config.data_files.items()}
        if self.split not in splits:
            raise TokprepError(
                f"{self.name} has no split named {self.split}. Set source.split to one of: {few(splits)}."
            )
        paths = [str(path) for path in splits[self.split]]
        root = common_folder(paths)
        sizes = {file.path: file.size for file in hub.files_below(hub.HubPath.parse(root))}
        card, streamed = _card_options(builder), (_STREAMED_TABLE if builder.name == "csv" else _STREAMED)
        as_file = json.dumps(card, default=str) if card else ""
        return [
            Input(
                path=path,
                size=sizes[path],
                name=path.removeprefix(root),
                detail=as_file if card is not None and format_of(path) else streamed + builder.config.name,
            )
            for path in paths
        ]

    def read(self, unit: Unit) -> Iterator[Records]:
        return self._stream(unit.input) if _is_streamed(unit.input) else read_unit(unit, self._options_for(unit.input))

    def _ranges_of(self, unit: Unit) -> FindRanges | None:
        return None if _is_streamed(unit.input) else ranges_of(unit, self._options_for(unit.input))

    def _options_for(self, file: Input) -> ReadOptions:
        card, fields = json.loads(file.detail or "{}"), copy.copy(self.fields)
        fields.filters = card.get("filters", [])
        delimiter = card.get("delimiter", "auto") if self.delimiter == "auto" else self.delimiter
        return dataclasses.replace(self._options, fields=fields, delimiter=delimiter)

    def _builder(self, commit: str) -> Any:
        from tokprep.storage.remote import hub

        datasets = _import_datasets()
        try:
            config = self.config
            if config is None:
                config = self._choose_config(datasets.get_dataset_config_names(self.name, revision=commit))
            return datasets.load_dataset_builder(self.name, config, data_dir=self.data_dir, revision=commit)
        except RuntimeError as error:
            if "scripts are no longer supported" not in str(error):
                raise
            raise TokprepError(
                f"{self.name} comes with a loading script, which `datasets` no longer runs. Read its files directly: "
                f"source=files 'source.path=hf://datasets/{self.name}/**/*.jsonl*' (see its page for their names)."
            ) from None
        except ValueError as error:
            names = datasets.get_dataset_config_names(self.name, revision=commit)
            if self.config in names or (self.config is None and len(names) == 1):
                raise TokprepError(f"`datasets` cannot open {self.name}: {first_line(error)}.") from None
            near = get_close_matches(self.config or "", names, n=8, cutoff=0.3) or names
            problem = f"has no config named {self.config}" if self.config else "has several configs"
            raise TokprepError(f"{self.name} {problem}. Set source.config to one such as: {few(near)}.") from None
        except FileNotFoundError as error:
            # `datasets` raises this for several causes, and keeps only their text.
            if "gated dataset" in str(error):
                hub.check_access(self.name)
            if "LocalEntryNotFoundError" in str(error):
                raise ConnectionError from error
            raise TokprepError(
                f"Found no data in {self.name}: {first_line(error)}. Check source.config and source.data_dir."
            ) from None

    def _choose_config(self, names: Any) -> str | None:
        by_language = self.languages == "many" or (self.languages is None and len(names) > 1)
        return config_for(str(self.lang), names, self.name) if self.lang and by_language else None

    def _stream(self, file: Input) -> Iterator[Records]:
        from tokprep.storage.remote import hub

        done, rows = 0, None

        def fetch() -> Any:
            nonlocal rows
            try:
                rows = rows or islice(self._open_stream(file, hub.HubPath.parse(file.path).revision), done, None)
                return [*islice(rows, _RECORDS_AT_ONCE)]
            except Exception:
                rows = None  # a retry opens the file again, and passes over what was handed on
                raise

        collector = Collector(self.fields, "record")
        try:
            while found := hub.call(fetch, self.name):
                for record in found:
                    collector.add(done := done + 1, record)
                yield collector.take()
        except TokprepError:
            raise
        except Exception as error:
            raise TokprepError(
                f"`datasets` cannot read {file.path} after record {done}: {first_line(error)}."
            ) from error

    def _open_stream(self, file: Input, commit: str | None) -> Iterator[Any]:
        config, files = file.detail.partition(":")[2], {self.split: [file.path]}
        options = {"na_filter": False} if file.detail.startswith(_STREAMED_TABLE) else {}
        stream = _import_datasets().load_dataset(
            self.name, config, data_files=files, split=self.split, revision=commit, streaming=True, **options
        )
        return iter(stream.decode(False) if stream.features else stream)


def _is_streamed(file: Input) -> bool:
    return file.detail.startswith((_STREAMED, _STREAMED_TABLE))


def _card_options(builder: Any) -> dict[str, Any] | None:
    """What tokprep's readers must know of a data set's card; None if it asks for something that they cannot do."""
    config = builder.config
    if builder.name == "csv":
        usual, delimiter = type(config)().pd_read_csv_kwargs, config.pd_read_csv_kwargs["sep"]
        if len(delimiter) > 1 or config.pd_read_csv_kwargs | {"sep": usual["sep"]} != usual:
            return None
        return {} if delimiter == usual["sep"] else {"delimiter": delimiter}
    if builder.name == "parquet" and config.filters:
        return {"filters": config.filters}
    return {} if builder.name in ("parquet", "arrow") or (builder.name == "json" and not config.field) else None


def _import_datasets() -> Any:
    import datasets

    datasets.config.USE_PARQUET_EXPORT = False  # it would ask a second server for column types, which are not needed
    datasets.disable_progress_bars()
    return datasets
