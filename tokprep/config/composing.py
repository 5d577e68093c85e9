"""Composing a config outside of Hydra's own run, and without touching a program's global Hydra."""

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
from tokprep.spec.targets import build_stage


class Composer:
    def __init__(self, name: str | None = None, path: str | None = None, further: str | None = None) -> None:
        """The arguments are those of `--config-name`, `--config-path` and `--config-dir`."""
        search_path = create_config_search_path(os.path.abspath(path or CONF))
        if further:
            search_path.prepend("command-line", f"file://{os.path.abspath(further)}", SearchPathQuery("schema"))
        self._name, self.loader = name or "config", ConfigLoaderImpl(search_path)
        setup_globals()

    def compose(self, overrides: Sequence[str]) -> DictConfig:
        with _as_of_hydra_1_3():
            return self.loader.load_configuration(self._name, list(overrides), RunMode.RUN, from_shell=False)

    def arguments(self, typed: Sequence[str]) -> list[str]:
        """What Hydra is to get for a command line."""
        for name in own_transforms(typed):  # as options of the group, `transform=[...]` can give them their places
            ConfigStore.instance().store(name, {}, group="transform", package=f"transform.{name}")
        return rewrite(list(typed), lambda experiment: self.compose([f"experiment={experiment}"]).source.keys())

    def settings(self, overrides: Sequence[str]) -> Settings:
        with _as_of_hydra_1_3():
            return job_settings(self.compose(overrides), overrides, self.loader)


def settings_from(overrides: Sequence[str]) -> Settings:
    if isinstance(overrides, str) or not all(isinstance(one, str) and not one.startswith("-") for one in overrides):
        raise TokprepError("The overrides must be a list of KEY=VALUE, as in ['source.path=data/', 'sink=megatron'].")
    with _explained():
        composer = Composer()
        return composer.settings(composer.arguments(overrides))


def option(group: str, name: str) -> Any:
    """The stage that `GROUP=NAME` chooses, with its defaults."""
    with _explained():
        chosen = Composer().compose([f"transform=[{name}]" if group == "transform" else f"{group}={name}"])[group]
        return build_stage(OmegaConf.to_container(chosen[name] if group == "transform" else chosen, resolve=True))


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        raise explain(error) from error


@contextmanager
def _as_of_hydra_1_3() -> Iterator[None]:
    base = version.VersionBase.instance()
    before = base.version_base
    version.setbase("1.3")
    try:
        yield
    finally:
        base.version_base = before
