"""The table of fast engines. It is the one place that knows how they differ from each other.

The resolver asks each entry whether it takes a tokenizer, and `Encoder` asks the chosen one to load. To add an engine,
subclass `EngineKind`, and enter it in `FAST_ENGINES`.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from typing import Protocol

from tokprep.tokenization.fast import LOADERS, BpeEngine, FastResult
from tokprep.tokenization.resolved import Facts, Resolved
from tokprep.tokenization.shapes import Spec, byte_alphabet, is_byte_level, why_not_fast
from tokprep.tokenization.unicode_mismatches import bpe_mismatches, differs_on_emoji, word_cache_mismatches
from tokprep.tokenization.word_cache import WordCache
from tokprep.tokenization.word_shapes import why_not_word_by_word

WORD_CACHE = "word cache"


class FastEngine(Protocol):
    """A fast engine that is loaded for one tokenizer."""

    def encode(self, texts: Sequence[bytes], joined: bytes, /) -> FastResult:
        """Encode texts. `joined` has the same texts, with `DOCUMENT_END` after each."""


class EngineKind(ABC):
    """What there is to know about a fast engine before it is loaded. `spec` is always the parsed tokenizer.json."""

    libraries: tuple[str, ...] = ()  # A new version of one of these makes the resolver compare the engines again.
    relies_on_reference = False  # Whether it has the reference engine do part of its work.

    @abstractmethod
    def objection(self, spec: Spec, facts: Facts) -> str | None:
        """Return why the engine may not be used for a tokenizer, or None if it is worth a comparison."""

    @abstractmethod
    def prepare(self, resolved: Resolved, spec: Spec) -> None:
        """Record in a tokenizer's facts what the engine and its guards need to know."""

    @abstractmethod
    def load(self, resolved: Resolved) -> FastEngine:
        """Load the engine for a tokenizer that it has prepared."""


class _BpeKind(EngineKind):
    """One of the libraries in `fast.py`."""

    def __init__(self, library: str) -> None:
        self._library = library
        self.libraries = (library,)

    def objection(self, spec: Spec, facts: Facts) -> str | None:
        return why_not_fast(self._library, spec, facts.split_special_tokens)

    def prepare(self, resolved: Resolved, spec: Spec) -> None:
        facts = resolved.facts
        if is_byte_level(spec["pre_tokenizer"]):
            facts.missing_bytes = [char for char in byte_alphabet() if char not in spec["model"]["vocab"]]
        facts.mismatched_ranges = bpe_mismatches(resolved, spec)

    def load(self, resolved: Resolved) -> FastEngine:
        return BpeEngine(resolved)


class _WordCacheKind(EngineKind):
    """The engine in `word_cache.py`."""

    relies_on_reference = True

    def objection(self, spec: Spec, facts: Facts) -> str | None:
        if facts.library:
            # sentencepiece adds up scores along the whole text, so their rounding can make a word depend on others.
            return f"{facts.library} may not encode each word by itself"
        return why_not_word_by_word(spec, facts.split_special_tokens)

    def prepare(self, resolved: Resolved, spec: Spec) -> None:
        resolved.facts.mismatched_ranges = word_cache_mismatches(resolved, spec)

    def load(self, resolved: Resolved) -> FastEngine:
        return WordCache(resolved)


FAST_ENGINES: dict[str, EngineKind] = {name: _BpeKind(name) for name in LOADERS} | {WORD_CACHE: _WordCacheKind()}
"""The fast engines, in the usual order of preference. Outputs store these names, so they cannot change."""


def best_first(candidates: list[str], spec: Spec, facts: Facts, *, prefers_fastokens: bool) -> list[str]:
    """Return the engines that take a tokenizer, in the order in which the resolver should try them."""
    either_library_will_do = "gigatoken" in candidates and "fastokens" in candidates
    if either_library_will_do and (prefers_fastokens or _is_poor_at_emoji("gigatoken", spec, facts)):
        return ["fastokens", *(name for name in candidates if name != "fastokens")]
    return candidates


def _is_poor_at_emoji(engine: str, spec: Spec, facts: Facts) -> bool:
    """Tell whether an engine splits new emoji wrongly. Much of a corpus of posts would then go to the reference."""
    with suppress(Exception):  # If the engine refuses the tokenizer, the resolver's comparison reports that.
        return differs_on_emoji(engine, spec, facts.pattern or None)
    return True


def closest_engine(spec: Spec, facts: Facts) -> str:
    """Name the engine that is meant for this type of tokenizer. If all object, its objection tells the user most."""
    if spec["model"]["type"] != "BPE" and not facts.library:
        return WORD_CACHE
    return "fastokens" if is_byte_level(spec["pre_tokenizer"]) else "gigatoken"
