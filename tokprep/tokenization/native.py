"""Reading a SentencePiece model, a tiktoken file or a tekken.json.

Each becomes a tokenizer.json, for decoding and for the fast engines. Its own library stays the judge of the ids.
"""

import base64
import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from tokprep.errors import TokprepError, first_line
from tokprep.tokenization.engines import imported, tiktoken_encoder
from tokprep.tokenization.probes import PLAIN_PROBES
from tokprep.tokenization.shapes import byte_alphabet

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_OTHERS, _SPACES = r" ?[^\s\p{L}\p{N}]+", r"\s+(?!\S)|\s+"
_LLAMA3 = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_OTHERS}[\r\n]*|\s*[\r\n]+|{_SPACES}"
_CASED_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?"
_O200K = rf"{_CASED_WORDS}|\p{{N}}{{1,3}}|{_OTHERS}[\r\n/]*|\s*[\r\n]+|{_SPACES}"
_R50K = rf"'(?:[sdmt]|ll|ve|re)| ?\p{{L}}+| ?\p{{N}}+|{_OTHERS}|{_SPACES}"

PATTERNS = {
    "r50k_base": _R50K,
    "p50k_base": _R50K,
    "cl100k_base": _LLAMA3.replace(r"\s*[\r\n]+", r"\s+$|\s*[\r\n]"),
    "o200k_base": _O200K,
    "llama3": _LLAMA3,
    "llama4": _O200K,
    "qwen2": _LLAMA3.replace("{1,3}", ""),
}

_END_OF_TEXT = {
    ("r50k_base", 50_256): 50_256,
    ("p50k_base", 50_280): 50_256,
    ("cl100k_base", 100_256): 100_257,
    ("o200k_base", 199_998): 199_999,
    ("qwen2", 151_643): 151_643,
}


def special_tokens_of(name: str, ranks: int) -> dict[str, int]:
    """Known only for the vocabulary that a pattern is named after, which its number of ranks tells."""
    return {"<|endoftext|>": _END_OF_TEXT[name, ranks]} if (name, ranks) in _END_OF_TEXT else {}


def for_tokenizer_json(pattern: str) -> str:
    r"""`tokenizers` reads `$` as the end of any line, and `{1,3}+` as one or more groups of up to three.

    >>> print(for_tokenizer_json(r"\p{N}{1,3}+|\s++$|[$]"))
    \p{N}{1,3}|\s++\z|[$]
    """
    return re.sub(r"(?<!\\)\$(?=\||$)", r"\\z", re.sub(r"(?<=\d\})\+(?=\||$)", "", pattern))


_RANK = re.compile(rb"[\w+/]+=* \d+\r?\n")
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = range(1, 6)  # SentencePiece's types of pieces
_UNIGRAM, _BPE = 1, 2
_CHOICES = f"Set tokenizer.pattern to the regular expression that it was trained with, or to {', '.join(PATTERNS)}."


@dataclass
class Native:
    backend: Tokenizer
    named_tokens: dict[str, str] = field(default_factory=dict)  # such as eos_token
    pattern: str | None = None  # for tiktoken
    model: bytes | None = None  # for sentencepiece
    why_slow: str | None = None


def holds_ranks(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(_RANK.fullmatch(file.readline(1000)))


def read_native(path: Path, pattern: str | None, settings: Mapping[str, Any]) -> Native | None:
    """None for a tokenizer.json. `settings` are those of a tokenizer_config.json beside the file."""
    if holds_ranks(path):
        return _tiktoken(path, pattern, settings)
    content = path.read_bytes()
    if content.lstrip().startswith(b"{"):
        return _tekken(path) if b'"token_bytes"' in content and b'"default_vocab_size"' in content else None
    if content.startswith(b"\n"):  # the tag of its list of pieces
        return _sentencepiece(path, content)
    raise TokprepError(
        f"{path} is no tokenizer.json, SentencePiece model, tiktoken file or tekken.json. "
        "Set tokenizer.name to one of those, to a folder or to a Hub id."
    )


def _tiktoken(path: Path, pattern: str | None, settings: Mapping[str, Any]) -> Native:
    if pattern is None:
        raise TokprepError(f"{path} is a tiktoken file, which does not say how to cut a text into words. {_CHOICES}")
    ranks = {}
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        if line:  # tiktoken's own reader would cache the file by its path, and miss a change
            try:
                token, rank = line.split()
                ranks[base64.b64decode(token)] = int(rank)
            except ValueError:
                raise TokprepError(f"Line {number} of {path} is no token and rank. Get the file again.") from None
    listed = {token["content"]: int(rank) for rank, token in settings.get("added_tokens_decoder", {}).items()}
    special = listed or special_tokens_of(pattern, len(ranks))
    ids = [*ranks.values(), *special.values()]
    if len(set(ids)) < len(ids) or not all(bytes([byte]) in ranks for byte in range(256)):
        raise TokprepError(
            f"{path} lacks one of the 256 bytes, or has an id twice. "
            "Get the file again, and check added_tokens_decoder in a tokenizer_config.json beside it."
        )
    eos = {"eos_token": "<|endoftext|>"} if "<|endoftext|>" in special else {}
    return _from_ranks(ranks, special, PATTERNS.get(pattern, pattern), eos)


def _tekken(path: Path) -> Native:
    module = imported("mistral_common.tokens.tokenizers.tekken", "tekken")
    try:
        tekken, config = module.Tekkenizer.from_file(path), json.loads(path.read_bytes())["config"]
    except (ValueError, KeyError, AssertionError) as error:
        raise TokprepError(
            f"mistral-common cannot read {path}: {first_line(error)}. Upgrade it, or get the file again."
        ) from None
    special = {tekken.id_to_piece(token): token for token in range(tekken.num_special_tokens)}
    ranks = {tekken.id_to_byte_piece(token): token for token in range(len(special), tekken.n_words)}
    named = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    return _from_ranks(ranks, special, config["pattern"], {key: one for key, one in named.items() if one in special})


def _from_ranks(ranks: dict[bytes, int], special: dict[str, int], pattern: str, named: dict[str, str]) -> Native:
    alphabet = byte_alphabet()
    vocabulary = {token.decode("latin-1").translate(alphabet): rank for token, rank in ranks.items()}
    imported("tiktoken", "tiktoken")
    try:
        spell = tiktoken_encoder(pattern, {char: byte for byte, char in enumerate(alphabet)})
        lost = next((text for text in PLAIN_PROBES if bytes(spell(text)) != text.encode()), None)
        split = pre_tokenizers.Split(Regex(for_tokenizer_json(pattern)), "removed", invert=True)
    except (KeyboardInterrupt, MemoryError):
        raise
    except BaseException as error:  # tiktoken panics on an empty match
        raise TokprepError(f"Cannot use tokenizer.pattern={pattern}: {first_line(error)}. {_CHOICES}") from None
    if lost:
        raise TokprepError(f"tokenizer.pattern={pattern} would drop part of {lost!a}. {_CHOICES}")
    merges = sorted(_merges(vocabulary), key=lambda pair: vocabulary[pair[0] + pair[1]])
    backend = Tokenizer(models.BPE(vocabulary | special, merges, ignore_merges=True))
    backend.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(list(special))
    return Native(backend, named, pattern=pattern)


def _merges(tokens: Mapping[str, object]) -> Iterator[tuple[str, str]]:
    """Both libraries join any two neighbours that make a token."""
    for token in tokens:
        for cut in range(1, len(token)):
            if token[:cut] in tokens and token[cut:] in tokens:
                yield token[:cut], token[cut:]


def _sentencepiece(path: Path, content: bytes) -> Native:
    processor: Callable[..., Any] = imported("sentencepiece", "sentencepiece").SentencePieceProcessor
    schema = imported("sentencepiece.sentencepiece_model_pb2", "sentencepiece")
    try:
        live = processor(model_proto=content)
    except (RuntimeError, OSError, ValueError) as error:
        raise TokprepError(f"sentencepiece cannot read {path}: {first_line(error)}. Get the file again.") from None
    proto = schema.ModelProto.FromString(content)
    pieces, trainer, rules = proto.pieces, proto.trainer_spec, proto.normalizer_spec
    backend = Tokenizer(_model_of(proto, live.unk_id()))
    steps = [normalizers.Precompiled(rules.precompiled_charsmap)] if rules.precompiled_charsmap else []
    steps += [normalizers.Replace(Regex(r"\A +| +\z| (?= )"), "")] * rules.remove_extra_whitespaces
    steps += [normalizers.Prepend("▁")] * rules.add_dummy_prefix
    backend.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", "▁")])
    undo = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(undo + [decoders.Strip(" ", 1)] * rules.add_dummy_prefix)
    backend.add_special_tokens([one.piece for one in pieces if one.type in (_UNKNOWN, _CONTROL)])
    own = [one.piece.replace("▁", " ") for one in pieces if one.type == _USER_DEFINED]
    backend.add_tokens([AddedToken(piece, normalized=False) for piece in own if " " not in piece])
    ids = {"bos_token": live.bos_id(), "eos_token": live.eos_id(), "pad_token": live.pad_id()}
    named = {key: pieces[token].piece for key, token in ids.items() if token >= 0}
    is_plain = trainer.model_type in (_UNIGRAM, _BPE) and not any(one.type == _UNUSED for one in pieces)
    is_plain &= not any(" " in piece for piece in own) and not trainer.treat_whitespace_as_suffix
    return Native(
        backend, named, model=content, why_slow=None if is_plain else "no tokenizer.json can say what it does"
    )


def _model_of(proto: Any, unknown: int) -> models.Model:
    pieces, byte_fallback = proto.pieces, proto.trainer_spec.byte_fallback
    if proto.trainer_spec.model_type != _BPE:
        return models.Unigram([(one.piece, one.score) for one in pieces], unknown, byte_fallback)
    scores = {one.piece: one.score for one in pieces if one.type == _NORMAL}
    # Among equal scores, as runs of spaces have, SentencePiece joins from the left: the longest piece grows first.
    merges = sorted(_merges(scores), key=lambda pair: (-scores[pair[0] + pair[1]], -len(pair[0]), -len(pair[1])))
    vocabulary = {one.piece: token for token, one in enumerate(pieces)}
    return models.BPE(vocabulary, merges, unk_token=pieces[unknown].piece, fuse_unk=True, byte_fallback=byte_fallback)
