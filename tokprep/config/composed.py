"""From a composed config to the settings from which `build_stage` makes a job."""

import inspect
from collections.abc import Sequence
from dataclasses import fields
from difflib import get_close_matches
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.errors import MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from tokprep.errors import TokprepError, few, log
from tokprep.reading.output import Output, source_configs
from tokprep.settings import flatten
from tokprep.spec.identity import LOCAL_KEYS
from tokprep.spec.spec import Spec
from tokprep.spec.targets import is_shipped, locate
from tokprep.storage.names import common_folder
from tokprep.storage.splits import splits_of

Settings = dict[str, Any]

PHASE_KEY = "_phase"
"""Tells a task of `resources.tasks` which one it is. Only the sweeper sets it."""

ACTION_KEYS = ("action", "text", "hits", "row", "split", "report", "json", PHASE_KEY)
_JOB_KEYS = [field.name for field in fields(Spec)]
_KIND_KEYS = ("join", "dtype", "where", "keep", "chat", "train_on", "text_key", "on_error", "max_document_bytes")
"""An experiment or a mix may set these for whichever source there is. One to which they do not apply ignores them."""


def job_settings(config: DictConfig, overrides: Sequence[str], loader: ConfigLoader) -> Settings:
    """Any other keys are the user's own, for use in interpolations."""
    for key in set(map(str, config)).difference(_JOB_KEYS, ACTION_KEYS):
        for meant in get_close_matches(key, _JOB_KEYS, 1, cutoff=0.8):
            log.warning(f"{key} is a key of your own, which tokprep does not use. Did you mean {meant}?")
    keys = [str(key) for key in config if key != "hydra"]
    settings: Any = OmegaConf.to_container(OmegaConf.masked_copy(config, keys), resolve=True, throw_on_missing=False)
    if settings["reproduce"]:
        settings = _reproduced(settings, overrides, loader)
    else:
        for group in ("source", "tokenizer", "packer", "sink"):
            if "_target_" in (typed := _typed(overrides, f"{group}.")):  # the option's other keys may not apply
                settings[group] = _accepted(settings[group], droppable=settings[group].keys() - typed)
        settings["source"] = _source(settings["source"], _typed(overrides, "source."), settings["lang"], loader)
    if missing := [key for key, value in flatten(settings).items() if value == "???"]:
        raise TokprepError(f"{missing[0]} is not set. Add {missing[0]}=... to the command.")
    return {"_target_": "tokprep.Job"} | {key: settings[key] for key in _JOB_KEYS if key in settings}


def _typed(overrides: Sequence[str], prefix: str = "") -> set[str]:
    keys = (override.partition("=")[0].lstrip("+~") for override in overrides)
    return {key.removeprefix(prefix) for key in keys if key.startswith(prefix)}


def _source(settings: Settings, typed: set[str], lang: str | None, loader: ConfigLoader) -> Settings:
    settings = {key: value for key, value in settings.items() if key != "suggests"}
    if settings["_target_"] == "tokprep.sources.Mix":
        shared = {key: settings.pop(key) for key in _KIND_KEYS if key in settings}
        shared = {key: value for key, value in shared.items() if value is not None or key == "join"}
        sources = settings["sources"] or {}
        if not isinstance(sources, dict) or not all(isinstance(entry, dict) for entry in sources.values()):
            raise TokprepError(
                "source.sources must name each source, like '{a:{path:a.jsonl,weight:3},b:{path:b.jsonl}}'."
            )
        return settings | {
            "sources": {str(name): _ingredient(name, entry, shared, lang, loader) for name, entry in sources.items()}
        }
    return _accepted(settings, droppable=set(_KIND_KEYS) - typed)


def _accepted(settings: Settings, droppable: set[str]) -> Settings:
    unwanted = droppable - inspect.signature(locate(settings["_target_"])).parameters.keys()
    return {key: value for key, value in settings.items() if key not in unwanted}


def _ingredient(name: str, entry: Settings, shared: Settings, lang: str | None, loader: ConfigLoader) -> Settings:
    own = {key: value for key, value in entry.items() if key not in ("preset", "weight", "max_epochs", "lang")}
    lang = entry.get("lang", lang)
    preset = {} if "_target_" in own else _preset(name, entry.get("preset", "files"), lang, "lang" in entry, loader)
    source = _source(preset | shared | own, set(own), lang, loader)
    return {"_target_": "tokprep.sources.Ingredient", "source": source} | {
        key: entry[key] for key in ("weight", "max_epochs") if key in entry
    }


def _preset(name: str, preset: str, lang: str | None, lang_is_own: bool, loader: ConfigLoader) -> Settings:
    try:
        composed = loader.load_configuration(f"source/{preset}", [], RunMode.RUN).source
    except MissingConfigException:
        options = [option for option in loader.get_group_options("source") if not option.startswith("_")]
        raise TokprepError(
            f"source.sources.{name}: there is no preset {preset}. Choose from: {few(options, 20)}."
        ) from None
    if not lang_is_own and composed.get("languages") not in (None, "many"):
        lang = None  # the job's language is for the sources that have a choice
    settings: Any = OmegaConf.to_container(OmegaConf.create({"lang": lang, "source": composed}).source, resolve=True)
    return settings


def _reproduced(composed: Settings, overrides: Sequence[str], loader: ConfigLoader) -> Settings:
    """An earlier output's config at its commits, with this machine's settings and whatever was typed."""
    manifest = Output.open(composed["reproduce"]).manifest
    settings = manifest.config | {key: composed[key] for key in LOCAL_KEYS}
    settings["tokenizer"]["trust_remote_code"] = False  # that is for the person here to decide
    for entry, source in zip(source_configs(manifest), manifest.sources, strict=True):
        if source.commit and (is_shipped(entry["_target_"]) or "revision" in entry):
            entry["revision"] = source.commit
        paths = [file.path for file in manifest.inputs[slice(*source.inputs)]]
        if manifest.format_version == 1 and entry["_target_"] != "tokprep.sources.Hub" and "split" in entry:
            root = common_folder(paths)  # then, names did not tell splits apart
            if len(splits_of([path.removeprefix(root) for path in paths])) > 1:
                entry["split"] = None
    typed = sorted(key for key in _typed(overrides) if not key.startswith(("hydra", "experiment", *ACTION_KEYS)))
    for key, target in flatten(settings).items():
        vouched = key.partition(".")[0] in (*typed, *LOCAL_KEYS) or key in typed
        if key.endswith("_target_") and not is_shipped(target) and not vouched:
            raise TokprepError(
                f"That output was made with code that is not tokprep's. If you trust it, add {key}={few([target])}."
            )
    for key in typed:
        *parents, last = key.split(".")
        theirs, ours = settings, composed
        for parent in parents:
            theirs, ours = theirs.setdefault(parent, {}), ours[parent]
            if "weight" in theirs and last not in theirs:  # a source of a mix is saved one level down
                theirs = theirs["source"]
        theirs[last] = _source(ours[last], set(), settings["lang"], loader) if key == "source" else ours[last]
        if last == "path" and "revision" in theirs and f"{key.removesuffix(last)}revision" not in typed:
            theirs["revision"] = theirs["revision"] if "hf://" in str(theirs["path"]) else None  # a local copy has none
    return settings
