"""Choosing a tokenizer's fast engine: the first whose list has its shape, and that gives the reference's ids."""

from contextlib import suppress

import msgspec

from tokprep.errors import first_line
from tokprep.tokenization.encoder import Encoder
from tokprep.tokenization.engines import definition, parsed_but_for_merges
from tokprep.tokenization.fast import LOADERS
from tokprep.tokenization.probes import probes
from tokprep.tokenization.resolved import Resolved, library_versions
from tokprep.tokenization.shapes import Spec, byte_alphabet, is_byte_level, why_not_fast
from tokprep.tokenization.suspects import mistakes_emoji, suspect_ranges


def choose_engine(resolved: Resolved, *, for_chat: bool, prefers_fastokens: bool = False) -> None:
    """Fill in the facts that the guards need, or say in `why_slow` why no fast engine can be used."""
    facts = resolved.facts
    if facts.needs_transformers:
        facts.why_slow = "its class encodes in Python"
        return
    spec = parsed_but_for_merges(definition(resolved))
    reasons = {engine: why_not_fast(engine, spec, facts.split_special_tokens) for engine in LOADERS}
    byte_level, engines = is_byte_level(spec["pre_tokenizer"]), [one for one in LOADERS if not reasons[one]]
    if byte_level and engines:
        facts.missing_bytes = [char for char in byte_alphabet() if char not in spec["model"]["vocab"]]
    failures = []
    if len(engines) > 1 and (prefers_fastokens or _is_passed_over(engines[0], resolved, spec)):
        engines.reverse()
    for engine in engines:
        facts.engine = msgspec.UNSET if engine == "gigatoken" else engine
        if not (failure := _why_it_fails(resolved, spec)):
            facts.versions |= library_versions(engine)
            if for_chat and facts.split_special_tokens:
                failure = why_not_fast(engine, spec, False) or _why_it_fails(resolved.matching_special_tokens(), spec)
                facts.why_slow_in_chat = failure or msgspec.UNSET
            return
        failures.append(failure)
    facts.engine, facts.suspects = msgspec.UNSET, []
    facts.why_slow = ", and ".join(failures) or reasons["fastokens" if byte_level else "gigatoken"]


def _is_passed_over(engine: str, resolved: Resolved, spec: Spec) -> bool:
    """An engine that cuts new emoji wrongly would hand the reference much of a corpus of posts."""
    with suppress(Exception):  # a refusal is told when the engine is tried
        return mistakes_emoji(engine, spec, resolved.facts.pattern or None)
    return True


def _why_it_fails(resolved: Resolved, spec: Spec) -> str | None:
    facts = resolved.facts
    texts = [text.encode() for text in probes([token["content"] for token in spec["added_tokens"]])]
    try:
        facts.suspects = suspect_ranges(facts.fast_engine, spec, facts.pattern or None)
        fast, reference = (Encoder(resolved, engine=engine).encode(texts).tolist() for engine in ("auto", "reference"))
    except (OSError, MemoryError):
        raise  # the machine's trouble must not be cached as the tokenizer's
    except Exception as error:
        return f"{facts.fast_engine} refuses it ({first_line(error)[:100]})"
    differing = [text for text, ours, theirs in zip(texts, fast, reference, strict=True) if ours != theirs]
    return f"{facts.fast_engine} gives other ids for {min(differing, key=len).decode()[:40]!a}" if differing else None
