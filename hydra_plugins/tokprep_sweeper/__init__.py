"""Hydra takes a sweeper only from this namespace. Every Hydra app imports it, so the work is elsewhere."""

from typing import Any

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper


class TokprepSweeper(BasicSweeper):
    """Hydra's own sweeper, with checks before the launch, parts as jobs, and a table at the end."""

    def sweep(self, arguments: list[str]) -> Any:
        from tokprep.cli.sweep import run_sweep

        run_sweep(self, [*self._parse_config(), *arguments])
