"""Compose a config outside of `hydra.main`, and without touching the global Hydra of the program that calls."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.utils import setup_globals
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from tokprep.config.arguments import own_transforms, rewrite
from tokprep.config.composed import Settings, job_settings
from tokprep.config.location import CONF
from tokprep.config.mistakes import explain
from tokprep.errors import TokprepError
from tokprep.jobspec.targets import build_stage


class Composer:
    """A private instance of Hydra's config loader.

    The arguments are the values of `--config-name`, `--config-path` and `--config-dir`.
    """

    def __init__(self, name: str | None = None, path: str | None = None, extra_dir: str | None = None) -> None:
        search_path = create_config_search_path(os.path.abspath(path or CONF))
        if extra_dir:
            search_path.prepend("command-line", f"file://{os.path.abspath(extra_dir)}", SearchPathQuery("schema"))
        self._name = name or "config"
        self.loader = ConfigLoaderImpl(search_path)
        setup_globals()

    def compose(self, overrides: Sequence[str]) -> DictConfig:
        """Compose the config, from overrides that are in Hydra's grammar already."""
        with _as_of_hydra_1_3():
            return self.loader.load_configuration(self._name, list(overrides), RunMode.RUN, from_shell=False)

    def arguments(self, typed: Sequence[str]) -> list[str]:
        """Rewrite a command line for Hydra, and register the user's own transforms that it names."""
        for name in own_transforms(typed):
            # As an empty option of the group, the transform can be listed among the others in `transform=[...]`.
            ConfigStore.instance().store(name, {}, group="transform", package=f"transform.{name}")
        return rewrite(list(typed), lambda experiment: self.compose([f"experiment={experiment}"]).source.keys())

    def settings(self, overrides: Sequence[str]) -> Settings:
        """Return a job's settings, from overrides that are in Hydra's grammar already."""
        with _as_of_hydra_1_3():
            return job_settings(self.compose(overrides), overrides, self.loader)


def settings_from(overrides: Sequence[str]) -> Settings:
    """Return a job's settings, from overrides as they would be typed on a command line."""
    if isinstance(overrides, str) or not all(isinstance(item, str) and not item.startswith("-") for item in overrides):
        raise TokprepError("The overrides must be a list of KEY=VALUE, as in ['source.path=data/', 'sink=megatron'].")
    with _explained():
        composer = Composer()
        return composer.settings(composer.arguments(overrides))


def option(group: str, name: str) -> Any:
    """Build the stage that `GROUP=NAME` chooses, with its defaults."""
    with _explained():
        if group == "transform":
            stage = Composer().compose([f"transform=[{name}]"]).transform[name]
        else:
            stage = Composer().compose([f"{group}={name}"])[group]
        return build_stage(OmegaConf.to_container(stage, resolve=True))


@contextmanager
def _explained() -> Iterator[None]:
    """Turn Hydra's errors into a `TokprepError` with a remedy."""
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        raise explain(error) from error


@contextmanager
def _as_of_hydra_1_3() -> Iterator[None]:
    """Set Hydra's global `version_base` for a while, and then restore that of the calling program."""
    base = version.VersionBase.instance()
    previous = base.version_base
    version.setbase("1.3")
    try:
        yield
    finally:
        base.version_base = previous
