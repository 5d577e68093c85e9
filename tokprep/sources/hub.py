"""The source for data sets on the Hugging Face Hub.

The `datasets` library says which files make up a split. tokprep's own readers then read them, which is much faster. A
file that they cannot read as the data set's card demands is streamed through `datasets` instead.

Each input's `detail` records which of the two applies. For a streamed file, it is a prefix and the config's name, as in
"datasets:en". For any other file, it is the card's reading options as JSON, or empty if there are none.
"""

import dataclasses
import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import cache
from importlib.metadata import version
from itertools import islice
from typing import Any, NamedTuple

from msgspec.structs import replace

from tokprep.errors import TokprepError, few, first_line, log
from tokprep.inputs import Input, Listing, Records, Unit
from tokprep.settings import TEXT
from tokprep.sources.options import FileSource, ReadOptions
from tokprep.sources.readers import FindRanges, may_split, ranges_of, read_unit
from tokprep.sources.readers.collector import Collector
from tokprep.storage.file_names import common_folder, format_of

_STREAMED = "datasets:"
_STREAMED_CSV = "datasets table:"  # Streamed with `na_filter=False`, so that a cell such as NA stays text.
_RECORDS_PER_BATCH = 1000

_first_builders: dict["_Snapshot", Any] = {}
"""A cache of one `DatasetBuilder` for each data set, from which `_builder_of` makes those of its other configs."""

# Each of these codes covers several languages. Corpora mean this one by it, and `langcodes` would choose another.
_PREFERRED_LANGUAGES = {"et": "est", "ff": "fuv", "no": "nob", "ps": "pbt", "qu": "quy", "tl": "tgl", "zh": "zho"}
_SCRIPT_ALIASES = {"Hans": "Hani", "Hant": "Hani", "Kore": "Hang"}
_SCRIPT_NAMES = {"Hans": "Simplified characters", "Hant": "Traditional characters"}


class _Selected(NamedTuple):
    """What a source's settings select of a data set. It is cached, so that later jobs need not ask the Hub."""

    files: list[Input]
    language_note: str


class _Snapshot(NamedTuple):
    """A data set at one commit. What is learnt about it stays true, and so the sources of a mix can share that."""

    endpoint: str
    name: str
    commit: str


@dataclass(kw_only=True)
class Hub(FileSource):
    """A data set on the Hugging Face Hub, which is read in place and need not be downloaded first.

    It also takes the arguments of `Files` that say how to read records, such as `split`, `text_key` and `where`.

    Args:
        name: The data set, as OWNER/NAME.
        config: The config, also called subset. A data set with several needs this or `lang`, unless it has a default.
        lang: A language tag such as "fr" or "zh-TW", which chooses the config of that language.
        languages: "many" if the data set has a config for each language, or else the code of its only language. With
            None, `lang` chooses a config whenever there are several.
        data_dir: A folder of the data set, to read only the files in it.
        revision: A branch, tag or commit. An output records the commit, and keeps to it when it resumes.

    Examples:
        >>> from tokprep import Job
        >>> source = Hub(name="HuggingFaceFW/fineweb-edu", config="sample-10BT")
        >>> job = Job(source=source, max_tokens=100_000_000)
    """

    name: str = field(metadata=TEXT)
    config: str | None = field(default=None, metadata=TEXT)
    lang: str | None = field(default=None, metadata=TEXT)
    languages: str | None = None
    data_dir: str | None = field(default=None, metadata=TEXT)
    revision: str | None = field(default=None, metadata=TEXT)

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
        """List the files of the config and split, at the commit that `revision` points to now."""
        from tokprep.storage.remote import hub  # It is slow to import, and local jobs do not need it.

        commit = hub.commit_of(self.name, self.revision)
        selection = [self.name, commit, self.config, self.lang, self.languages, self.data_dir, self.split]
        key: list[object] = [*selection, version("datasets"), _Selected._fields]
        files, language_note = hub.cached_listing(key, _Selected, lambda: self._list_files(commit))
        if language_note:
            log.info(language_note)
        inputs = [replace(file, splittable=not _is_streamed(file) and may_split(file, self._options)) for file in files]
        return Listing(inputs=inputs, commit=commit)

    def read(self, unit: Unit) -> Iterator[Records]:
        """Yield the records of a unit. This runs in a worker."""
        if _is_streamed(unit.input):
            return self._stream(unit.input)
        return read_unit(unit, self._options_for(unit.input))

    def _ranges_of(self, unit: Unit) -> FindRanges | None:
        """Return the function that finds the bytes to prefetch for a unit, or None if they cannot be foreseen."""
        if _is_streamed(unit.input):
            return None
        return ranges_of(unit, self._options_for(unit.input))

    def _options_for(self, file: Input) -> ReadOptions:
        """Combine the user's reading options with those of the card. The user's delimiter wins."""
        card_options = json.loads(file.detail or "{}")
        fields = self.fields.with_filters(card_options.get("filters", []))
        delimiter = card_options.get("delimiter", "auto") if self.delimiter == "auto" else self.delimiter
        return dataclasses.replace(self._options, fields=fields, delimiter=delimiter)

    # Listing

    def _list_files(self, commit: str) -> _Selected:
        from tokprep.storage.remote import hub

        with hub.logging_slow_listing(self.name):
            builder = hub.call(lambda: self._load_builder(commit), self.name, first_contact=True)
        splits = {str(split): files for split, files in builder.config.data_files.items()}
        if self.split not in splits:
            raise TokprepError(
                f"{self.name} has no split named {self.split}. Set source.split to one of: {few(splits)}."
            )
        paths = [str(path) for path in splits[self.split]]
        root = common_folder(paths)
        sizes = {file.path: file.size for file in hub.files_below(hub.HubPath.parse(root))}
        card_options = _card_options(builder)
        files = [
            Input(
                path=path, size=sizes[path], name=path.removeprefix(root), detail=_detail(path, builder, card_options)
            )
            for path in paths
        ]
        return _Selected(files, self._language_note(commit))

    def _language_note(self, commit: str) -> str:
        """Say which config `lang` has chosen, and which other scripts there are. It is empty if that is obvious."""
        config = self._choose_config(commit)
        if config in (None, self.config, self.lang):
            return ""
        language, _, script = str(config).rpartition("_")
        note = f"lang={self.lang} reads the config {config} of {self.name}"
        note += f", in {_SCRIPT_NAMES[script]}." if script in _SCRIPT_NAMES else "."
        names = _config_names(self._snapshot(commit))
        others = [f"lang={name}" for name in names if name != config and name.rpartition("_")[0] == language]
        return f"{note} For another script, set {' or '.join(others)}." if language and others else note

    def _load_builder(self, commit: str) -> Any:
        """Return the `datasets.DatasetBuilder` of the chosen config, which knows its files and how to read them."""
        from tokprep.storage.remote import hub

        try:
            config = self._choose_config(commit)
            if self.data_dir is None:
                return _builder_of(self._snapshot(commit), config)
            return _import_datasets().load_dataset_builder(self.name, config, data_dir=self.data_dir, revision=commit)
        except RuntimeError as error:
            if "scripts are no longer supported" not in str(error):
                raise
            raise TokprepError(
                f"{self.name} comes with a loading script, which `datasets` no longer runs. Read its files directly: "
                f"source=files 'source.path=hf://datasets/{self.name}/**/*.jsonl*' (see its page for their names)."
            ) from None
        except ValueError as error:
            raise self._config_error(error, commit) from None
        except FileNotFoundError as error:
            # `datasets` raises this for several causes, and names them only in its text.
            if "gated dataset" in str(error):
                hub.check_access(self.name)
            if "LocalEntryNotFoundError" in str(error):  # A download failed. `hub.call` finds out why.
                raise ConnectionError from error
            raise TokprepError(
                f"Found no data in {self.name}: {first_line(error)}. Check source.config and source.data_dir."
            ) from None

    def _choose_config(self, commit: str) -> str | None:
        """Return the config that the user named or that `lang` stands for, or None for the data set's default."""
        if self.config is not None:
            return self.config
        if not self.lang or self.languages not in (None, "many"):
            return None  # This saves asking for the configs' names, which takes as long as the listing itself.
        names = _config_names(self._snapshot(commit))
        if self.languages == "many" or len(names) > 1:
            return config_for(str(self.lang), names, self.name)
        return None

    def _snapshot(self, commit: str) -> _Snapshot:
        return _Snapshot(_import_datasets().config.HF_ENDPOINT, self.name, commit)

    def _config_error(self, error: ValueError, commit: str) -> TokprepError:
        """Explain a ValueError from `datasets`, which usually means that the config is wrong or missing."""
        names = _config_names(self._snapshot(commit))
        config_is_valid = self.config in names or (self.config is None and len(names) == 1)
        if config_is_valid:
            return TokprepError(f"`datasets` cannot open {self.name}: {first_line(error)}.")
        suggestions = get_close_matches(self.config or "", names, n=8, cutoff=0.3) or names
        problem = f"has no config named {self.config}" if self.config else "has several configs"
        return TokprepError(f"{self.name} {problem}. Set source.config to one such as: {few(suggestions)}.")

    # Streaming through `datasets`

    def _stream(self, file: Input) -> Iterator[Records]:
        from tokprep.storage.remote import hub

        records_read = 0
        stream: Iterator[Any] | None = None

        def next_batch() -> list[Any]:
            nonlocal stream
            try:
                if stream is None:
                    stream = islice(self._open_stream(file), records_read, None)
                return list(islice(stream, _RECORDS_PER_BATCH))
            except Exception:
                stream = None  # A retry opens the file again, and skips the records that were read already.
                raise

        collector = Collector(self.fields, "record")
        try:
            while batch := hub.call(next_batch, self.name):
                for record in batch:
                    records_read += 1
                    collector.add(records_read, record)
                yield collector.take()
        except TokprepError:
            raise
        except Exception as error:
            raise TokprepError(
                f"`datasets` cannot read {file.path} after record {records_read}: {first_line(error)}."
            ) from error

    def _open_stream(self, file: Input) -> Iterator[Any]:
        from tokprep.storage.remote import hub

        _prefix, _, config = file.detail.partition(":")
        options = {"na_filter": False} if file.detail.startswith(_STREAMED_CSV) else {}
        dataset = _import_datasets().load_dataset(
            self.name,
            config,
            data_files={self.split: [file.path]},
            split=self.split,
            revision=hub.HubPath.parse(file.path).revision,
            streaming=True,
            **options,
        )
        if dataset.features:
            dataset = dataset.decode(False)  # Images and audio stay bytes.
        return iter(dataset)


@cache
def _config_names(snapshot: _Snapshot) -> list[str]:
    return _import_datasets().get_dataset_config_names(snapshot.name, revision=snapshot.commit)


def _builder_of(snapshot: _Snapshot, config: str | None) -> Any:
    """Return the `DatasetBuilder` of a config, without parsing the data set's card again for each of its configs.

    A card may describe a thousand configs, and a mix may take them all.
    """
    datasets = _import_datasets()
    first = _first_builders.get(snapshot)
    if first is not None:
        location = {"repo_id": first.repo_id, "base_path": first.base_path, "dataset_name": first.dataset_name}
        return type(first)(config_name=config, info=datasets.DatasetInfo(), **location)
    builder = datasets.load_dataset_builder(snapshot.name, config, revision=snapshot.commit)
    if len(builder.builder_configs) > 1:
        _first_builders[snapshot] = builder
    return builder


def _is_streamed(file: Input) -> bool:
    return file.detail.startswith((_STREAMED, _STREAMED_CSV))


def _detail(path: str, builder: Any, card_options: dict[str, Any] | None) -> str:
    """Return the `detail` of an input, which says how to read it."""
    if card_options is None or not format_of(path):
        prefix = _STREAMED_CSV if builder.name == "csv" else _STREAMED
        return prefix + builder.config.name
    return json.dumps(card_options, default=str) if card_options else ""


def _card_options(builder: Any) -> dict[str, Any] | None:
    """Return the reading options in a data set's card, or None if tokprep's readers cannot follow them."""
    config = builder.config
    if builder.name == "csv":
        return _csv_options(config)
    if builder.name == "parquet":
        return {"filters": config.filters} if config.filters else {}
    if builder.name == "arrow" or (builder.name == "json" and not config.field):
        return {}
    return None


def _csv_options(config: Any) -> dict[str, Any] | None:
    """Return a CSV config's options, or None if it changes anything except the delimiter."""
    options = config.pd_read_csv_kwargs
    defaults = type(config)().pd_read_csv_kwargs
    if options == defaults:
        return {}
    delimiter = options["sep"]
    if len(delimiter) <= 1 and options == defaults | {"sep": delimiter}:
        return {"delimiter": delimiter}
    return None


def _import_datasets() -> Any:
    import datasets

    datasets.config.USE_PARQUET_EXPORT = False  # It would ask a second server for column types, which we do not need.
    datasets.disable_progress_bars()
    return datasets


# Languages


def config_for(lang: str, configs: Collection[str], corpus: str) -> str:
    """Return the config for a language tag. Corpora usually name theirs by an ISO 639-3 code and a script.

    >>> config_for("zh-CN", ["fra_Latn", "cmn_Hani"], "a corpus"), config_for("fra", ["fra_Latn"], "a corpus")
    ('cmn_Hani', 'fra_Latn')
    """
    configs_by_lower_case = {config.lower(): config for config in configs}
    for spelling in (lang.lower().replace("-", "_"), lang.lower()):
        if spelling in configs_by_lower_case:
            return configs_by_lower_case[spelling]
    configs_of_language = [config for config in configs if config.rpartition("_")[0] == lang.lower()]
    if len(configs_of_language) == 1:
        return configs_of_language[0]
    # If the corpus has this code in several scripts, the user has to choose.
    likely_names = [] if configs_of_language else likely_language_names(lang)
    for name in likely_names:
        if name.lower() in configs_by_lower_case:
            return configs_by_lower_case[name.lower()]

    similar = configs_of_language
    for name in [*likely_names, lang]:
        similar += get_close_matches(name, configs, n=5, cutoff=0.3)
    message = f"{corpus} has no lang={lang}. The nearest are: {few(dict.fromkeys(similar or configs))}."
    if "eng_Latn" in likely_names:
        message += " For English, use source=fineweb."
    raise TokprepError(message)


def likely_language_names(lang: str) -> list[str]:
    """Return the names that a corpus may have for a language tag, best first.

    A code that covers several languages stands for the standard written one.

    >>> likely_language_names("ar")
    ['arb_Arab', 'ara_Arab']
    """
    import langcodes
    from langcodes.data_dicts import NORMALIZED_MACROLANGUAGES

    try:
        as_typed = langcodes.get(lang, normalize=False)
        normalized = langcodes.get(lang)
        standard_codes = [code for code, family in NORMALIZED_MACROLANGUAGES.items() if family == normalized.language]
        codes = [*standard_codes, normalized.to_alpha3()]
    except (LookupError, ValueError):
        return []
    if as_typed.language in _PREFERRED_LANGUAGES:
        codes.insert(0, _PREFERRED_LANGUAGES[as_typed.language])
    usual_script = str(normalized.maximize().script)
    scripts = [usual_script, _SCRIPT_ALIASES.get(usual_script, usual_script)]
    return list(dict.fromkeys(f"{code}_{script}" for script in scripts for code in codes))
