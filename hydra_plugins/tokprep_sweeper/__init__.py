"""Register tokprep's sweeper, which Hydra accepts only from the namespace `hydra_plugins`.

Every Hydra app in the environment imports this module. So the work is in `tokprep.cli.sweep`, which is imported late.
"""

from typing import Any

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper


class TokprepSweeper(BasicSweeper):
    """Extends Hydra's sweeper: it checks all jobs before the launch, runs parts as jobs, and prints a table."""

    def sweep(self, arguments: list[str]) -> Any:
        from tokprep.cli.sweep import run_sweep

        run_sweep(self, [*self._parse_config(), *arguments])
