"""Gives a command line to Hydra, which composes the config and calls `run_job` once for each job.

`hydra.main` composes the config twice, because it first has to learn whether the config asks for a sweep. That is a
tenth of a small job's time. So a command without flags is first tried as a single job, which needs one composition.
"""

import argparse
import os
import sys
from contextlib import suppress
from typing import Any

import hydra
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from tokprep.cli.flags import for_hydra
from tokprep.cli.task import run_job
from tokprep.config.location import CONF
from tokprep.config.mistakes import explain


def run_command() -> None:
    """Run the jobs of the command in `sys.argv`."""
    if sys.version_info >= (3, 14):  # Its argparse checks help texts, and Hydra 1.3 has one that is no string.
        argparse.ArgumentParser._check_help = lambda self, action: None
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises its errors, and does not print them itself.
    try:
        sys.argv[1:] = for_hydra(sys.argv[1:])
        with suppress(_NeedsHydraMain):
            return _run_single_job(sys.argv[1:])
        hydra.main(str(CONF), "config", version_base="1.3")(run_job)()
    except (HydraException, OmegaConfBaseException, OSError) as error:
        raise explain(error) from error


class _NeedsHydraMain(Exception):
    """Raised, before anything has run, for a command that has flags, is a sweep, or does not compose."""


def _run_single_job(arguments: list[str]) -> None:
    if any(argument.startswith("-") for argument in arguments):
        raise _NeedsHydraMain
    hydra.version.setbase("1.3")
    app = _SingleJobHydra.create_main_hydra2("tokprep", create_config_search_path(str(CONF)))
    try:
        app.run("config", run_job, arguments)
    finally:
        GlobalHydra.instance().clear()


class _SingleJobHydra(Hydra):
    def compose_config(self, *arguments: Any, **keywords: Any) -> DictConfig:
        try:
            config = super().compose_config(*arguments, **keywords)
        except HydraException:  # An override such as lang=fr,zh is wrong only if the config does not ask for a sweep.
            raise _NeedsHydraMain from None
        if config.hydra.mode == RunMode.MULTIRUN:
            raise _NeedsHydraMain
        return config
