"""Turn text corpora into the token files that language models train on.

The public interface is `__all__` here and in `tokprep.sources`, `tokprep.tokenization`, `tokprep.transforms`,
`tokprep.packers`, `tokprep.sinks` and `tokprep.runtime`. Everything else may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tokprep.settings import VERSION

if TYPE_CHECKING:
    from tokprep.actions.inspect import inspect
    from tokprep.actions.search import search
    from tokprep.actions.verify import verify
    from tokprep.errors import TokprepError
    from tokprep.job import Job
    from tokprep.reading.dataset import TokenDataset
    from tokprep.reading.mix import TokenMix
    from tokprep.reading.sampler import TokenSampler

__version__ = VERSION
__all__ = ["Job", "TokenDataset", "TokenMix", "TokenSampler", "TokprepError", "inspect", "search", "verify"]

_MODULES = {
    "Job": "tokprep.job",
    "TokenDataset": "tokprep.reading.dataset",
    "TokenMix": "tokprep.reading.mix",
    "TokenSampler": "tokprep.reading.sampler",
    "TokprepError": "tokprep.errors",
    "inspect": "tokprep.actions.inspect",
    "search": "tokprep.actions.search",
    "verify": "tokprep.actions.verify",
}


def __getattr__(name: str) -> Any:
    # Importing torch takes longer than a small job does, so each name is imported only when it is first used.
    if name not in _MODULES:
        raise AttributeError(f"module 'tokprep' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)
