"""Reads a *native* tokenizer file: a SentencePiece model, a tiktoken file or a tekken.json.

Each is converted to a tokenizer.json, for decoding and for the fast engines. The library that the file was made for
remains the reference engine.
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
from tokprep.tokenization.engines import import_optional, tiktoken_encoder
from tokprep.tokenization.probes import PLAIN_PROBES
from tokprep.tokenization.shapes import byte_alphabet

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_OTHERS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s+(?!\S)|\s+"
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
"""The patterns that `tokenizer.pattern` can name. A tiktoken file does not hold its own."""

# The id of <|endoftext|>, by the pattern's name and the number of ranks in the file.
_END_OF_TEXT = {
    ("r50k_base", 50_256): 50_256,
    ("p50k_base", 50_280): 50_256,
    ("cl100k_base", 100_256): 100_257,
    ("o200k_base", 199_998): 199_999,
    ("qwen2", 151_643): 151_643,
}

_RANK_LINE = re.compile(rb"[\w+/]+=* \d+\r?\n")
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = range(1, 6)  # SentencePiece's types of pieces.
_UNIGRAM, _BPE = 1, 2  # SentencePiece's types of models.
_SET_PATTERN = f"Set tokenizer.pattern to the regular expression that it was trained with, or to {', '.join(PATTERNS)}."


@dataclass
class Native:
    """A native file, converted, with what its own library needs to encode."""

    backend: Tokenizer
    named_tokens: dict[str, str] = field(default_factory=dict)  # Such as eos_token.
    pattern: str | None = None  # Set for tiktoken.
    model: bytes | None = None  # Set for sentencepiece.
    why_slow: str | None = None

    @property
    def library(self) -> str:
        return "tiktoken" if self.pattern else "sentencepiece"


def read_native(path: Path, pattern: str | None, config: Mapping[str, Any]) -> Native | None:
    """Convert a native file, or return None for a tokenizer.json. `config` is the tokenizer_config.json beside it."""
    if is_tiktoken_file(path):
        return _read_tiktoken(path, pattern, config)
    content = path.read_bytes()
    if content.lstrip().startswith(b"{"):
        is_tekken = b'"token_bytes"' in content and b'"default_vocab_size"' in content
        return _read_tekken(path) if is_tekken else None
    if content.startswith(b"\n"):  # In Protocol Buffers, this byte is the tag of the list of pieces.
        return _read_sentencepiece(path, content)
    raise TokprepError(
        f"{path} is not a tokenizer.json, SentencePiece model, tiktoken file or tekken.json. "
        "Set tokenizer.name to one of those, to a folder or to a Hub id."
    )


def is_tiktoken_file(path: Path) -> bool:
    """Tell whether a file's first line is a token in base64 and its rank."""
    with path.open("rb") as file:
        return bool(_RANK_LINE.fullmatch(file.readline(1000)))


def special_tokens_of(pattern_name: str, rank_count: int) -> dict[str, int]:
    """Return the special tokens of a well-known tiktoken vocabulary, which its number of ranks identifies."""
    end_of_text = _END_OF_TEXT.get((pattern_name, rank_count))
    return {"<|endoftext|>": end_of_text} if end_of_text else {}


def for_tokenizer_json(pattern: str) -> str:
    r"""Translate a pattern of tiktoken's into the dialect of `tokenizers`.

    That library reads `$` as the end of any line, and `{1,3}+` as one or more groups of up to three.

    >>> print(for_tokenizer_json(r"\p{N}{1,3}+|\s++$|[$]"))
    \p{N}{1,3}|\s++\z|[$]
    """
    pattern = re.sub(r"(?<=\d\})\+(?=\||$)", "", pattern)
    return re.sub(r"(?<!\\)\$(?=\||$)", r"\\z", pattern)


def _read_tiktoken(path: Path, pattern: str | None, config: Mapping[str, Any]) -> Native:
    if pattern is None:
        raise TokprepError(
            f"{path} is a tiktoken file, which does not say how to cut a text into words. {_SET_PATTERN}"
        )
    # tiktoken's own reader would cache the file by its path, and miss a change.
    ranks = {}
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        if not line:
            continue
        try:
            token, rank = line.split()
            ranks[base64.b64decode(token)] = int(rank)
        except ValueError:
            raise TokprepError(f"Line {number} of {path} is not a token and its rank. Get the file again.") from None

    listed = {token["content"]: int(token_id) for token_id, token in config.get("added_tokens_decoder", {}).items()}
    special_ids = listed or special_tokens_of(pattern, len(ranks))
    ids = [*ranks.values(), *special_ids.values()]
    if len(set(ids)) < len(ids) or not all(bytes([byte]) in ranks for byte in range(256)):
        raise TokprepError(
            f"{path} lacks one of the 256 bytes, or has an id twice. "
            "Get the file again, and check added_tokens_decoder in a tokenizer_config.json beside it."
        )
    named_tokens = {"eos_token": "<|endoftext|>"} if "<|endoftext|>" in special_ids else {}
    return _from_ranks(ranks, special_ids, PATTERNS.get(pattern, pattern), named_tokens)


def _read_tekken(path: Path) -> Native:
    module = import_optional("mistral_common.tokens.tokenizers.tekken", "tekken")
    try:
        tekken = module.Tekkenizer.from_file(path)
        config = json.loads(path.read_bytes())["config"]
    except (ValueError, KeyError, AssertionError) as error:
        raise TokprepError(
            f"mistral-common cannot read {path}: {first_line(error)}. Upgrade it, or get the file again."
        ) from None
    special_ids = {tekken.id_to_piece(token_id): token_id for token_id in range(tekken.num_special_tokens)}
    ranks = {tekken.id_to_byte_piece(token_id): token_id for token_id in range(len(special_ids), tekken.n_words)}
    usual_tokens = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    named_tokens = {key: token for key, token in usual_tokens.items() if token in special_ids}
    return _from_ranks(ranks, special_ids, config["pattern"], named_tokens)


def _from_ranks(
    ranks: dict[bytes, int], special_ids: dict[str, int], pattern: str, named_tokens: dict[str, str]
) -> Native:
    """Build a byte-level BPE tokenizer from a vocabulary in tiktoken's form."""
    split = _split_step(pattern)
    alphabet = byte_alphabet()
    vocabulary = {token.decode("latin-1").translate(alphabet): rank for token, rank in ranks.items()}
    merges = sorted(_possible_merges(vocabulary), key=lambda pair: vocabulary[pair[0] + pair[1]])
    backend = Tokenizer(models.BPE(vocabulary | special_ids, merges, ignore_merges=True))
    backend.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(list(special_ids))
    return Native(backend, named_tokens, pattern=pattern)


def _split_step(pattern: str) -> pre_tokenizers.Split:
    """Make the step that splits words by a pattern. One that is invalid, or would drop text, is refused."""
    import_optional("tiktoken", "tiktoken")  # Its absence must not be reported as a bad pattern.
    try:
        encode_to_bytes = tiktoken_encoder(pattern, {char: byte for byte, char in enumerate(byte_alphabet())})
        damaged_text = next((text for text in PLAIN_PROBES if bytes(encode_to_bytes(text)) != text.encode()), None)
        split = pre_tokenizers.Split(Regex(for_tokenizer_json(pattern)), "removed", invert=True)
    except (KeyboardInterrupt, MemoryError):
        raise
    except BaseException as error:  # tiktoken panics on an empty match, and a panic is no `Exception`.
        raise TokprepError(f"Cannot use tokenizer.pattern={pattern}: {first_line(error)}. {_SET_PATTERN}") from None
    if damaged_text:
        raise TokprepError(f"tokenizer.pattern={pattern} would drop part of {damaged_text!a}. {_SET_PATTERN}")
    return split


def _possible_merges(tokens: Mapping[str, object]) -> Iterator[tuple[str, str]]:
    """Yield every pair of tokens that make up a third. tiktoken and sentencepiece merge any such neighbours."""
    for token in tokens:
        for cut in range(1, len(token)):
            if token[:cut] in tokens and token[cut:] in tokens:
                yield token[:cut], token[cut:]


def _read_sentencepiece(path: Path, content: bytes) -> Native:
    load: Callable[..., Any] = import_optional("sentencepiece", "sentencepiece").SentencePieceProcessor
    schema = import_optional("sentencepiece.sentencepiece_model_pb2", "sentencepiece")
    try:
        processor = load(model_proto=content)
    except (RuntimeError, OSError, ValueError) as error:
        raise TokprepError(f"sentencepiece cannot read {path}: {first_line(error)}. Get the file again.") from None
    proto = schema.ModelProto.FromString(content)

    backend = Tokenizer(_sentencepiece_model(proto, processor.unk_id()))
    _add_sentencepiece_steps(backend, proto.normalizer_spec)
    backend.add_special_tokens([entry.piece for entry in proto.pieces if entry.type in (_UNKNOWN, _CONTROL)])
    user_pieces = [entry.piece.replace("▁", " ") for entry in proto.pieces if entry.type == _USER_DEFINED]
    backend.add_tokens([AddedToken(piece, normalized=False) for piece in user_pieces if " " not in piece])

    ids = {"bos_token": processor.bos_id(), "eos_token": processor.eos_id(), "pad_token": processor.pad_id()}
    named_tokens = {key: proto.pieces[token_id].piece for key, token_id in ids.items() if token_id >= 0}
    is_convertible = (
        proto.trainer_spec.model_type in (_UNIGRAM, _BPE)
        and not proto.trainer_spec.treat_whitespace_as_suffix
        and not any(entry.type == _UNUSED for entry in proto.pieces)
        and not any(" " in piece for piece in user_pieces)
    )
    why_slow = None if is_convertible else "no tokenizer.json can say what it does"
    return Native(backend, named_tokens, model=content, why_slow=why_slow)


def _add_sentencepiece_steps(backend: Tokenizer, rules: Any) -> None:
    """Give a tokenizer the normalizer and the decoder that SentencePiece's `normalizer_spec` describes."""
    normalizing = []
    decoding = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if rules.precompiled_charsmap:
        normalizing.append(normalizers.Precompiled(rules.precompiled_charsmap))
    if rules.remove_extra_whitespaces:
        normalizing.append(normalizers.Replace(Regex(r"\A +| +\z| (?= )"), ""))
    if rules.add_dummy_prefix:
        normalizing.append(normalizers.Prepend("▁"))
        decoding.append(decoders.Strip(" ", 1))
    backend.normalizer = normalizers.Sequence([*normalizing, normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence(decoding)


def _sentencepiece_model(proto: Any, unknown_id: int) -> models.Model:
    pieces = proto.pieces
    byte_fallback = proto.trainer_spec.byte_fallback
    if proto.trainer_spec.model_type != _BPE:
        return models.Unigram([(entry.piece, entry.score) for entry in pieces], unknown_id, byte_fallback)
    scores = {entry.piece: entry.score for entry in pieces if entry.type == _NORMAL}

    def priority(pair: tuple[str, str]) -> tuple[float, int, int]:
        # Among equal scores, as runs of spaces have, SentencePiece merges from the left: the longest piece grows first.
        left, right = pair
        return -scores[left + right], -len(left), -len(right)

    merges = sorted(_possible_merges(scores), key=priority)
    vocabulary = {entry.piece: token_id for token_id, entry in enumerate(pieces)}
    unknown_token = pieces[unknown_id].piece
    return models.BPE(vocabulary, merges, unk_token=unknown_token, fuse_unk=True, byte_fallback=byte_fallback)
