"""Makes the copy of a tokenizer that goes into an output. Many trainers still load it with transformers 4.57.

transformers 5 saves a tokenizer_config.json that version 4 cannot read, although it reads version 4's. So the copy has
that file in the older form.

Version 4 also leaves tokenizer.json to the parser of `tokenizers`, which can miss the last bit of a Unigram model's
score, and then splits a text such as "-------" in another way. So the copy has such a score with other digits, from
which every parser gets the same number. All else that decides the ids is as it was saved.
"""

import json
from collections.abc import Iterator
from typing import Any

import msgspec

from tokprep.errors import log
from tokprep.hashing import checksum_of_bytes
from tokprep.tokenization.engines import parse_top_level
from tokprep.tokenization.resolved import FACTS, Resolved

_CONFIG = "tokenizer_config.json"
_DEFINITION = "tokenizer.json"
_GENERIC_CLASS = "PreTrainedTokenizerFast"  # It runs tokenizer.json as it is. Both versions know it by this name.
_MOST_DECIMALS = 22  # A higher power of ten is not exact as a float.


def portable_contents(resolved: Resolved) -> Iterator[tuple[str, bytes]]:
    """Yield the name and the bytes of each file, as `Resolved.contents` does. A copy of a copy has the same bytes."""
    config = json.dumps(_portable_config(resolved), indent=2, sort_keys=True, ensure_ascii=False).encode() + b"\n"
    replaced = {_CONFIG: config}
    # `correction` says that the job makes up for misread scores. Without it, the job itself misreads them.
    if resolved.correction and (definition := _with_portable_scores(resolved)):
        replaced[_DEFINITION] = definition
    checksums = {name: checksum_of_bytes(content) for name, content in replaced.items()}
    facts = msgspec.structs.replace(resolved.facts, files=resolved.facts.files | checksums)
    replaced[FACTS] = msgspec.json.encode(facts)
    for name, content in resolved.contents():
        yield name, replaced.get(name, content)


def _portable_config(resolved: Resolved) -> dict[str, Any]:
    config = json.loads((resolved.folder / _CONFIG).read_bytes())
    # In version 4, `extra_special_tokens` holds the tokens that have names of their own, such as `image_token`.
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    if named_tokens := config.pop("model_specific_special_tokens", None):
        config["extra_special_tokens"] = named_tokens
    if resolved.facts.needs_transformers:
        return config

    definition = parse_top_level((resolved.folder / _DEFINITION).read_bytes())
    is_bpe = msgspec.json.decode(parse_top_level(definition["model"])["type"]) == "BPE"
    # Version 4 lacks some of the models' own classes, and others change the tokenizer as they load it: Llama's and
    # Gemma's add a BOS. A class stays where it is needed, as for a Unigram model's scores or BERT's token types.
    if config.get("tokenizer_class") == "TokenizersBackend" or (is_bpe and not resolved.facts.runs_transformers):
        config["tokenizer_class"] = _GENERIC_CLASS
        config.setdefault("model_input_names", ["input_ids", "attention_mask"])  # Version 4 would add token types.
    pre_tokenizer = msgspec.json.decode(definition["pre_tokenizer"]) or {}
    if "add_prefix_space" in pre_tokenizer:  # Version 4 overwrites it with the config's, which is false by default.
        config["add_prefix_space"] = pre_tokenizer["add_prefix_space"]
    return config


def _with_portable_scores(resolved: Resolved) -> bytes | None:
    """Return a Unigram model's tokenizer.json with scores that every parser reads alike. Return None for other models.

    For a few numbers there are no such digits. The user then gets a warning.
    """
    definition = parse_top_level((resolved.folder / _DEFINITION).read_bytes())
    model = parse_top_level(definition["model"])
    if msgspec.json.decode(model["type"]) != "Unigram":
        return None
    vocabulary: list[tuple[str, Any]] = msgspec.json.decode(model["vocab"], type=list[tuple[str, float]])
    unfixable = 0
    for index in _misread_indexes([score for _, score in vocabulary]):
        token, score = vocabulary[index]
        text = _portable_number(score)
        unfixable += text is None
        vocabulary[index] = token, msgspec.Raw(text or repr(score))
    if unfixable:
        log.warning(
            f"transformers 4 cannot read the exact scores of {unfixable:,} of this tokenizer's {len(vocabulary):,} "
            "tokens. Where a word has two equally good splits with such a token, it may choose the other one. "
            "To get exactly the output's ids, load the output's tokenizer with transformers 5."
        )
    return msgspec.json.encode(definition | {"model": model | {"vocab": vocabulary}})


def _misread_indexes(numbers: list[float]) -> list[int]:
    """Return the indexes of the numbers whose shortest text `tokenizers` may misread."""
    texts = msgspec.json.encode(numbers).decode().strip("[]").split(",")  # This is far quicker than `repr` of each.
    return [index for index, text in enumerate(texts) if "e" in text or _as_tokenizers_reads(text) != numbers[index]]


def _portable_number(number: float) -> str | None:
    """Return digits that both Python and `tokenizers` parse to this number, or None if there are none.

    >>> _portable_number(-2.0122928619384766)
    '-2.01229286193847656'
    """
    fewest_decimals = len(repr(number).partition(".")[2])
    for decimals in range(fewest_decimals, _MOST_DECIMALS + 1):
        text = f"{number:.{decimals}f}"
        if _as_tokenizers_reads(text) == number == float(text):
            return text
    return None


def _as_tokenizers_reads(text: str) -> float | None:
    """Parse a number without an exponent as `tokenizers` does. Return None if it has too many digits for this method.

    That library reads the digits as a 64-bit integer, converts it to a float, and divides that by a power of ten. So
    it rounds twice, and may miss the last bit:

    >>> _as_tokenizers_reads("-2.0122928619384766") == -2.0122928619384766
    False
    """
    whole, _, decimals = text.partition(".")
    digits = int(whole + decimals)
    return float(digits) / float(10 ** len(decimals)) if abs(digits) < 2**64 else None
