"""Makes the copy of a tokenizer that goes into an output. Many trainers still load it with transformers 4.57.

transformers 5 saves a tokenizer_config.json that version 4 cannot read, although it reads version 4's. So the copy has
that file in the older form. Its other files, which decide the ids, are as they were saved.
"""

import json
from collections.abc import Iterator
from typing import Any

import msgspec

from tokprep.hashing import checksum_of_bytes
from tokprep.tokenization.engines import parse_top_level
from tokprep.tokenization.resolved import FACTS, Resolved

_CONFIG = "tokenizer_config.json"
_GENERIC_CLASS = "PreTrainedTokenizerFast"  # It runs tokenizer.json as it is. Both versions know it by this name.


def portable_contents(resolved: Resolved) -> Iterator[tuple[str, bytes]]:
    """Yield the name and the bytes of each file, as `Resolved.contents` does. A copy of a copy has the same bytes."""
    config = json.dumps(_portable_config(resolved), indent=2, sort_keys=True, ensure_ascii=False).encode() + b"\n"
    facts = msgspec.structs.replace(resolved.facts, files=resolved.facts.files | {_CONFIG: checksum_of_bytes(config)})
    replaced = {_CONFIG: config, FACTS: msgspec.json.encode(facts)}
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

    definition = parse_top_level((resolved.folder / "tokenizer.json").read_bytes())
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
