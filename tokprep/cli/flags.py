"""What Hydra's own flags need, before Hydra sees them."""

import os
from pathlib import Path

from hydra._internal.utils import get_args_parser
from hydra.errors import MissingConfigException

from tokprep.config.arguments import quoted
from tokprep.config.composing import Composer
from tokprep.errors import TokprepError
from tokprep.job import location_of
from tokprep.output.manifest import CONFIG, MANIFEST
from tokprep.spec.targets import build_stage

_OWN_FILE = (
    "Begin a config of your own, such as mine.yaml, with `defaults: [config, _self_]`, "
    "and pass --config-dir FOLDER --config-name mine."
)


def for_hydra(typed: list[str]) -> list[str]:
    flags, _ = get_args_parser().parse_known_args([argument for argument in typed if argument != "--help"])
    composer = Composer(flags.config_name, flags.config_path, flags.config_dir)
    if flags.config_name or flags.config_path:
        _check_own_config(composer, Path(flags.config_path or flags.config_dir or "."), flags.config_name or "config")
    arguments = composer.arguments(typed)
    if flags.config_path:  # Hydra would look for it beside this code
        arguments = ["--config-path", os.path.abspath(flags.config_path), *_without_config_path(arguments)]
    if flags.resolve and not flags.multirun:
        arguments += _default_folder(composer, get_args_parser().parse_args(arguments).overrides)
    return arguments


def _check_own_config(composer: Composer, folder: Path, name: str) -> None:
    if name in (CONFIG, "config") and (folder / MANIFEST).exists():
        raise TokprepError(f"{folder / CONFIG} describes an output. To build that again, run with reproduce={folder}.")
    try:
        is_complete = "action" in composer.compose([])
    except MissingConfigException as error:
        raise TokprepError(
            f"There is no config {error.missing_cfg_file or name} where Hydra looks. {_OWN_FILE}"
        ) from None
    if not is_complete:
        raise TokprepError(f"{folder / name} has only some of tokprep's keys. {_OWN_FILE}")


def _without_config_path(arguments: list[str]) -> list[str]:
    names = ("-cp", "--config-path")
    pairs = zip(["", *arguments], arguments, strict=False)
    return [one for previous, one in pairs if previous not in names and one.partition("=")[0] not in names]


def _default_folder(composer: Composer, overrides: list[str]) -> list[str]:
    """A job that is not complete has none yet, and its config is still worth seeing."""
    try:
        job = build_stage(composer.settings(overrides))
        return [] if job.output_dir else [f"output_dir={quoted(str(location_of(job)))}"]
    except (TokprepError, ValueError):
        return []
