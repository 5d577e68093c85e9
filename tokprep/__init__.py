"""Turn text corpora into the token files that language models train on.

The public interface is `__all__` here and in `tokprep.sources`, `tokprep.tokenization`, `tokprep.transforms`,
`tokprep.packers`, `tokprep.sinks` and `tokprep.runtime`. Everything else may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tokprep.release import VERSION

if TYPE_CHECKING:
    from tokprep.actions.search import search
    from tokprep.errors import TokprepError
    from tokprep.job import Job
    from tokprep.reading.dataset import TokenDataset
    from tokprep.reading.sampler import TokenSampler

__version__ = VERSION
__all__ = ["Job", "TokenDataset", "TokenSampler", "TokprepError", "search"]

_MODULES = {
    "Job": "tokprep.job",
    "TokenDataset": "tokprep.reading.dataset",
    "TokenSampler": "tokprep.reading.sampler",
    "TokprepError": "tokprep.errors",
    "search": "tokprep.actions.search",
}


def __getattr__(name: str) -> Any:
    # Importing torch takes longer than a small job does, so nothing is imported before it is asked for.
    if name not in _MODULES:
        raise AttributeError(f"module 'tokprep' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)
