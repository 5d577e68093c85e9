"""Turn the config that Hydra has composed into plain settings, from which `build_stage` makes a job.

Most keys are copied as they are. Two cases need more. Each source of a mix is expanded from its preset in conf/source.
With `reproduce=`, the settings come from the earlier output, except for the ones that the user has *typed*, which means
given as overrides on the command line.
"""

import inspect
from collections.abc import Sequence
from difflib import get_close_matches
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.errors import MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from tokprep.config.keys import ACTION_KEYS, JOB_KEYS
from tokprep.errors import TokprepError, few, log
from tokprep.jobspec.identity import LOCAL_KEYS
from tokprep.jobspec.targets import is_shipped, locate
from tokprep.output.manifest import Manifest
from tokprep.reading.origins import source_configs
from tokprep.reading.output import Output
from tokprep.settings import flatten
from tokprep.storage.file_names import common_folder, splits_of

Settings = dict[str, Any]

PHASE_KEY = "_phase"
"""Tells a task of `resources.tasks` which one it is. Only the sweeper sets it."""

_SHARED_SOURCE_KEYS = (
    *("join", "dtype", "where", "keep", "chat", "chat_fields", "train_on", "close_last_reply"),
    *("text_key", "on_error", "max_document_bytes"),
)
"""An experiment or a mix may set these for whichever source there is. A source that lacks one of them ignores it."""


class _Presets:
    """The options of the group `source`, for the entries of a mix. Each is loaded once, as Hydra is slow at that."""

    def __init__(self, loader: ConfigLoader) -> None:
        self._loader = loader
        self._loaded: dict[str, DictConfig] = {}

    def of_entry(self, name: str, entry: Settings, job_lang: str | None) -> Settings:
        """Return the settings of the preset that an entry names or implies, for that entry's language."""
        option = str(entry.get("preset", "hub" if "name" in entry else "files"))
        if option not in self._loaded:
            self._loaded[option] = self._load(name, option)
        config = self._loaded[option]
        has_fixed_language = config.source.get("languages") not in (None, "many")
        config.lang = entry.get("lang", None if has_fixed_language else job_lang)
        settings: Any = OmegaConf.to_container(config.source, resolve=True)
        return settings

    def _load(self, name: str, option: str) -> DictConfig:
        """Return a config with the keys `source` and `lang`, as a preset may refer to `${lang}`."""
        try:
            preset = self._loader.load_configuration(f"source/{option}", [], RunMode.RUN).source
        except MissingConfigException:
            options = [other for other in self._loader.get_group_options("source") if not other.startswith("_")]
            raise TokprepError(
                f"source.sources.{name}: there is no preset {option}. Choose from: {few(options, 20)}."
            ) from None
        return OmegaConf.create({"lang": None, "source": preset})


def job_settings(config: DictConfig, overrides: Sequence[str], loader: ConfigLoader) -> Settings:
    """Return the settings of the `Job` that a config describes.

    `overrides` are the ones from which the config was composed. They show which values were typed and are no defaults.
    """
    _warn_of_misspelt_keys(config)
    without_hydra = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
    settings: Any = OmegaConf.to_container(without_hydra, resolve=True, throw_on_missing=False)
    if settings["reproduce"]:
        settings = _reproduced_settings(settings, overrides, loader)
    else:
        for group in ("source", "tokenizer", "packer", "sink"):
            typed_keys = _typed_keys(overrides, f"{group}.")
            if "_target_" in typed_keys:  # The default option's keys may not apply to the user's class.
                settings[group] = _without_unknown_keys(settings[group], settings[group].keys() - typed_keys)
        settings["source"] = _source_settings(
            settings["source"], _typed_keys(overrides, "source."), settings["lang"], _Presets(loader)
        )
    missing = [key for key, value in flatten(settings).items() if value == "???"]
    if missing:
        key = missing[0].replace(".source.", ".")  # In a mix, the user types a source's keys directly in its entry.
        raise TokprepError(f"{key} is not set. Add {key}=... to the command.")
    return {"_target_": "tokprep.Job"} | {key: settings[key] for key in JOB_KEYS if key in settings}


def _warn_of_misspelt_keys(config: DictConfig) -> None:
    """Warn of an unknown key that resembles a known one. Users may add keys of their own, for interpolations."""
    own_keys = set(map(str, config)).difference(JOB_KEYS, ACTION_KEYS, [PHASE_KEY])
    for key in own_keys:
        if similar := get_close_matches(key, JOB_KEYS, n=1, cutoff=0.8):
            log.warning(
                f"{key} is a key of your own, which tokprep does not use. Did you mean {similar[0]}? "
                "If so, correct it and run the command again."
            )


def _typed_keys(overrides: Sequence[str], prefix: str = "") -> set[str]:
    """Return the keys of the overrides that start with `prefix`, with that prefix removed.

    >>> _typed_keys(["+source.up_to=3", "seed=1"], "source.")
    {'up_to'}
    """
    keys = (override.partition("=")[0].lstrip("+~") for override in overrides)
    return {key.removeprefix(prefix) for key in keys if key.startswith(prefix)}


def _without_unknown_keys(stage: Settings, optional_keys: set[str]) -> Settings:
    """Return a stage's settings without the `optional_keys` that its class does not take."""
    parameters = inspect.signature(locate(stage["_target_"])).parameters
    return {key: value for key, value in stage.items() if key in parameters or key not in optional_keys}


def _source_settings(source: Settings, typed_keys: set[str], lang: str | None, presets: _Presets) -> Settings:
    """Return the arguments of a source's class. A key that was typed stays, so that the class can refuse it."""
    source = {key: value for key, value in source.items() if key != "suggests"}
    if source["_target_"] != "tokprep.sources.Mix":
        return _without_unknown_keys(source, optional_keys=set(_SHARED_SOURCE_KEYS) - typed_keys)

    shared = {key: source.pop(key) for key in _SHARED_SOURCE_KEYS if key in source}
    # Null means that the mix does not set a key. The exception is `join`, for which null is a real setting.
    shared = {key: value for key, value in shared.items() if value is not None or key == "join"}
    entries = source["sources"] or {}
    if not isinstance(entries, dict) or not all(isinstance(entry, dict) for entry in entries.values()):
        raise TokprepError("source.sources must name each source, like '{a:{path:a.jsonl,weight:3},b:{path:b.jsonl}}'.")
    ingredients = {str(name): _ingredient(name, entry, shared, lang, presets) for name, entry in entries.items()}
    return source | {"sources": ingredients}


def _ingredient(name: str, entry: Settings, shared: Settings, job_lang: str | None, presets: _Presets) -> Settings:
    """Expand an entry of a mix. Its own keys override the mix's `shared` keys, which override the preset's keys."""
    own = {key: value for key, value in entry.items() if key not in ("preset", "weight", "max_epochs", "lang")}
    preset = {} if "_target_" in own else presets.of_entry(name, entry, job_lang)
    source = _source_settings(preset | shared | own, set(own), entry.get("lang", job_lang), presets)
    amounts: Settings = {key: entry[key] for key in ("weight", "max_epochs") if key in entry}
    return {"_target_": "tokprep.sources.Ingredient", "source": source, **amounts}


def _reproduced_settings(composed: Settings, overrides: Sequence[str], loader: ConfigLoader) -> Settings:
    """Return an earlier output's settings. The `LOCAL_KEYS` and the typed keys get their values from `composed`."""
    manifest = Output.open(composed["reproduce"]).manifest
    _pin_sources(manifest)
    settings = manifest.config | {key: composed[key] for key in LOCAL_KEYS}
    settings["tokenizer"]["trust_remote_code"] = False  # Only the person who runs this command may allow that.
    other_prefixes = ("hydra", "experiment", PHASE_KEY, *ACTION_KEYS)
    typed_keys = sorted(key for key in _typed_keys(overrides) if not key.startswith(other_prefixes))
    _refuse_untrusted_code(settings, typed_keys)

    for key in typed_keys:
        *parents, name = key.split(".")
        saved_stage, typed_stage = _stages_at(parents, name, settings, composed)
        if key == "source":
            saved_stage[name] = _source_settings(typed_stage[name], set(), settings["lang"], _Presets(loader))
        else:
            saved_stage[name] = typed_stage[name]
        is_moved_off_the_hub = name == "path" and "hf://" not in str(saved_stage["path"])
        is_revision_typed = ".".join([*parents, "revision"]) in typed_keys
        if is_moved_off_the_hub and "revision" in saved_stage and not is_revision_typed:
            saved_stage["revision"] = None  # A local copy has no commits.
    return settings


def _pin_sources(manifest: Manifest) -> None:
    """Change a manifest's config so that its sources list the same files as when the output was built."""
    for config, report in zip(source_configs(manifest), manifest.sources, strict=True):
        if report.commit and (is_shipped(config["_target_"]) or "revision" in config):
            config["revision"] = report.commit
        if manifest.format_version == 1 and config["_target_"] != "tokprep.sources.Hub" and "split" in config:
            # Format 1 read all of a folder's files, even if their names mark other splits.
            paths = [file.path for file in manifest.inputs[slice(*report.inputs)]]
            root = common_folder(paths)
            if len(splits_of([path.removeprefix(root) for path in paths])) > 1:
                config["split"] = None


def _refuse_untrusted_code(settings: Settings, typed_keys: Sequence[str]) -> None:
    """Refuse a saved `_target_` that is not tokprep's own, unless the user has typed it or replaced its stage."""
    for key, target in flatten(settings).items():
        group = key.partition(".")[0]
        is_users_choice = key in typed_keys or group in typed_keys or group in LOCAL_KEYS
        if key.endswith("_target_") and not is_shipped(target) and not is_users_choice:
            raise TokprepError(
                f"That output was made with code that is not tokprep's. If you trust it, add {key}={few([target])}."
            )


def _stages_at(parents: Sequence[str], name: str, saved: Settings, composed: Settings) -> tuple[Settings, Settings]:
    """Follow the first parts of a dotted key into both configs, and return the two mappings that hold `name`."""
    for parent in parents:
        saved = saved.setdefault(parent, {})
        composed = composed[parent]
        is_ingredient = "weight" in saved
        # In a mix, the user types `source.sources.a.path`, but the output has saved `source.sources.a.source.path`.
        if is_ingredient and name not in saved:
            saved = saved["source"]
    return saved, composed
