"""Checks which engines give a saved tokenizer's right ids, and records the findings in its facts.

The resolver runs two checks. `choose_engine` compares the fast engines with the reference engine, and takes the first
that agrees. `correct_reference_engine` compares the reference engine with the tokenizer as transformers loaded it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec
import tokenizers

from tokprep.errors import TokprepError, first_line
from tokprep.tokenization.encoder import Encoder
from tokprep.tokenization.engine_table import FAST_ENGINES, EngineKind, best_first, closest_engine
from tokprep.tokenization.engines import (
    ReferenceEngine,
    auto_ids,
    definition,
    parse_except_merges,
)
from tokprep.tokenization.probes import everyday_texts, probes
from tokprep.tokenization.resolved import (
    Resolved,
    library_versions,
)
from tokprep.tokenization.shapes import Spec

# Choosing the fast engine


def choose_engine(resolved: Resolved, *, for_chat: bool, prefers_fastokens: bool = False) -> None:
    """Record in the facts which fast engine to use and what its guards need, or else why none can be used."""
    facts = resolved.facts
    if facts.needs_transformers:
        facts.why_slow = "its class encodes in Python"
        return
    spec = parse_except_merges(definition(resolved))
    objections = {name: engine.objection(spec, facts) for name, engine in FAST_ENGINES.items()}
    candidates = [name for name in FAST_ENGINES if not objections[name]]

    failures = []
    for name in best_first(candidates, spec, facts, prefers_fastokens=prefers_fastokens):
        engine = FAST_ENGINES[name]
        facts.engine = msgspec.UNSET if name == "gigatoken" else name
        if failure := _compare_engines(engine, resolved, spec):
            failures.append(failure)
            continue
        facts.versions |= library_versions(*engine.libraries)
        if for_chat and facts.split_special_tokens:
            in_chat = resolved.matching_special_tokens()
            failure = engine.objection(spec, in_chat.facts) or _compare_engines(engine, in_chat, spec)
            facts.why_slow_in_chat = failure or msgspec.UNSET
        return
    facts.engine = msgspec.UNSET
    facts.mismatched_ranges = []
    facts.why_slow = ", and ".join(failures) or objections[closest_engine(spec, facts)]


def _compare_engines(engine: EngineKind, resolved: Resolved, spec: Spec) -> str | None:
    """Prepare the fast engine that the facts name, and return how it fails on the probes, or None if it passes."""
    facts = resolved.facts
    texts = [text.encode() for text in probes([token["content"] for token in spec["added_tokens"]])]
    try:
        engine.prepare(resolved, spec)
        fast_ids = Encoder(resolved).encode(texts).tolist()
        reference_ids = Encoder(resolved, engine="reference").encode(texts).tolist()
    except (OSError, MemoryError):
        raise  # A problem of the machine's must not be cached as the tokenizer's.
    except Exception as error:
        return f"{facts.fast_engine} refuses it ({first_line(error)[:100]})"
    differing = [
        text for text, fast, reference in zip(texts, fast_ids, reference_ids, strict=True) if fast != reference
    ]
    if not differing:
        return None
    return f"{facts.fast_engine} gives other ids for {min(differing, key=len).decode()[:40]!a}"


# Checking the reference engine


def correct_reference_engine(auto: Any, resolved: Resolved, name: str, trust_remote_code: bool) -> None:
    """Make sure that the saved tokenizer, loaded as a worker loads it, gives the ids of `auto`.

    If it does not, this records a correction in the facts. If none helps, the tokenizer is refused.
    """
    facts = resolved.facts
    texts = everyday_texts() + probes([token.content for token in auto.added_tokens_decoder.values()])
    matches_only_extra_tokens = bool(facts.extra_tokens) and facts.split_special_tokens
    if matches_only_extra_tokens:  # AutoTokenizer cannot do that, so it has no answer for a text that holds one.
        extra_ids = set(auto.convert_tokens_to_ids(facts.extra_tokens))
        encode_matching_all = partial(auto_ids, auto, split_special_tokens=False)
        texts = [text for text in texts if extra_ids.isdisjoint(_ids_or_none(encode_matching_all, text) or ())]
    encode = partial(auto_ids, auto, split_special_tokens=facts.split_special_tokens)
    expected = {text: _ids_or_none(encode, text) for text in sorted(texts, key=len)}

    def shortest_mismatch() -> str | None:
        """Compare with a new engine, which applies whatever `facts.correction` says by now."""
        engine = ReferenceEngine(resolved, trust_remote_code)
        return next((text for text, ids in expected.items() if _ids_or_none(engine.encode_one, text) != ids), None)

    if not facts.needs_transformers:
        if _scores_are_misread(auto, resolved):
            facts.correction = "scores"
        if shortest_mismatch() is None:
            return
        facts.correction = "transformers"
    if matches_only_extra_tokens:
        raise TokprepError(
            "This Python tokenizer cannot match tokenizer.extra_tokens while it leaves other special tokens as text. "
            "Set tokenizer.special_text=token."
        )
    text = shortest_mismatch()
    if text is not None:
        raise TokprepError(
            f"The tokenizer {name} gives other ids for {text[:40]!a} once it is saved and loaded again, so its ids "
            "could not be trusted. Turn off any sampling in it, or set tokenizer.name to the path of a tokenizer.json."
        )


def _ids_or_none(encode: Callable[[str], list[int]], text: str) -> list[int] | None:
    """Encode a text, or return None if the tokenizer refuses it, as one without an unknown token may."""
    try:
        return encode(text)
    except MemoryError:
        raise
    except Exception:
        return None


def _scores_are_misread(auto: Any, resolved: Resolved) -> bool:
    """Tell whether a Unigram model's scores change when `tokenizers` loads them from the saved file."""
    model = auto.backend_tokenizer.model
    if not isinstance(model, tokenizers.models.Unigram):
        return False
    return tokenizers.Tokenizer.from_buffer(definition(resolved)).model.__getstate__() != model.__getstate__()
