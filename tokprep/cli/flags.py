"""Prepare a command line for Hydra, and check Hydra's own flags, such as `--config-name` and `--resolve`."""

import os
from pathlib import Path

from hydra._internal.utils import get_args_parser
from hydra.errors import MissingConfigException

from tokprep.config.arguments import quoted
from tokprep.config.composing import Composer
from tokprep.errors import TokprepError
from tokprep.job import location_of
from tokprep.jobspec.targets import build_stage
from tokprep.output.manifest import CONFIG, MANIFEST

_OWN_CONFIG_ADVICE = (
    "Begin a config of your own, such as mine.yaml, with `defaults: [config, _self_]`, "
    "and pass --config-dir FOLDER --config-name mine."
)


def for_hydra(typed: list[str]) -> list[str]:
    """Return the arguments that Hydra gets in place of those that were typed."""
    flags, _ = get_args_parser().parse_known_args(typed)
    composer = Composer(flags.config_name, flags.config_path, flags.config_dir)
    if flags.config_name or flags.config_path:
        _check_own_config(composer, Path(flags.config_path or flags.config_dir or "."), flags.config_name or "config")
    arguments = composer.arguments(typed)
    if flags.config_path:  # Hydra would take a relative path as relative to this package.
        arguments = ["--config-path", os.path.abspath(flags.config_path), *_without_config_path(arguments)]
    if flags.resolve and not flags.multirun:
        arguments += _default_output_dir(composer, get_args_parser().parse_args(arguments).overrides)
    return arguments


def _check_own_config(composer: Composer, folder: Path, name: str) -> None:
    """Refuse a main config that is missing, that lacks tokprep's keys, or that is an output's config.yaml."""
    if name in (CONFIG, "config") and (folder / MANIFEST).exists():
        raise TokprepError(f"{folder / CONFIG} describes an output. To build that again, run with reproduce={folder}.")
    try:
        is_complete = "action" in composer.compose([])
    except MissingConfigException as error:
        raise TokprepError(
            f"There is no config {error.missing_cfg_file or name} where Hydra looks. {_OWN_CONFIG_ADVICE}"
        ) from None
    if not is_complete:
        raise TokprepError(f"{folder / name} has only some of tokprep's keys. {_OWN_CONFIG_ADVICE}")


def _without_config_path(arguments: list[str]) -> list[str]:
    """Remove `--config-path FOLDER` or `--config-path=FOLDER`."""
    spellings = ("-cp", "--config-path")
    return [
        argument
        for previous, argument in zip(["", *arguments], arguments, strict=False)
        if previous not in spellings and argument.partition("=")[0] not in spellings
    ]


def _default_output_dir(composer: Composer, overrides: list[str]) -> list[str]:
    """Return an override that makes `--resolve` show the default output folder.

    Return none if the settings are incomplete or wrong. The config is still worth seeing then.
    """
    try:
        job = build_stage(composer.settings(overrides))
        return [] if job.output_dir else [f"output_dir={quoted(str(location_of(job)))}"]
    except (TokprepError, ValueError):
        return []
