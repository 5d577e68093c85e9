"""Load a tokenizer through transformers, decide which engine may encode for it, and save the result.

This runs as a program. Its argument is the job's process id, the request comes as JSON on standard input, the
steps are told on standard output, and a failure is the last line of standard error.
"""

import ctypes
import errno
import gc
import json
import os
import re
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import tokenizers

from tokprep.errors import TokprepError, explained, first_line
from tokprep.hashing import checksum, fingerprint, quick_fingerprint
from tokprep.tokenization.encoder import Encoder
from tokprep.tokenization.engines import (
    SENTENCEPIECE_FILE,
    ReferenceEngine,
    auto_ids,
    definition,
    open_json,
    parsed_but_for_merges,
)
from tokprep.tokenization.fast import LOADERS
from tokprep.tokenization.native import PATTERNS, Native, holds_ranks, read_native
from tokprep.tokenization.probes import PLAIN_PROBES, everyday_texts, probes
from tokprep.tokenization.resolved import (
    CANNOT_WRITE,
    FACTS,
    Facts,
    Resolved,
    cache_error,
    library_versions,
    writing_to_cache,
)
from tokprep.tokenization.shapes import Spec, byte_alphabet, is_byte_level, why_not_fast
from tokprep.tokenization.tokenizer import STEP, settings_beside
from tokprep.tokenization.unicode_mismatches import mistakes_emoji, suspect_ranges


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


_ENCODING_METHODS = {"__call__", "encode", "_encode_plus", "_batch_encode_plus"}
_DECISIVE = ("added_tokens", "normalizer", "pre_tokenizer", "model")
_PR_SET_PDEATHSIG = 1


def resolve(
    *,
    name: str,
    revision: str | None,
    pattern: str | None,
    folder: str,
    eos_token: str | None,
    extra_tokens: list[str],
    special_text: str,
    trust_remote_code: bool,
    chat_templates: dict[str, str] | None,
    prefers_fastokens: bool,
    for_chat: bool,
) -> None:
    _tell("loading it")
    if not trust_remote_code:
        sys.modules["torch"] = None  # type: ignore[assignment]  # halves the time that importing transformers takes
    settings = _settings(Path(name)) if os.path.isfile(name) else {}
    native = read_native(Path(name), pattern, settings) if os.path.isfile(name) else None
    if pattern and not (native and holds_ranks(Path(name))):
        raise TokprepError(
            f"tokenizer.pattern is for a tiktoken file, and {name} is not one. "
            "Set tokenizer.name to the path of the file itself, or set tokenizer.pattern=null."
        )
    auto = _load(name, revision, trust_remote_code, native, settings)
    native = native or _saved_native(Path(name), auto)
    if chat_templates:
        auto.chat_template = chat_templates["default"] if chat_templates.keys() == {"default"} else chat_templates
    plain_ids = _plain_ids(auto)
    if extra_tokens:
        auto.add_special_tokens({"extra_special_tokens": extra_tokens}, replace_extra_special_tokens=False)
    if eos_token is not None:
        if eos_token not in auto.get_vocab():
            raise TokprepError(
                f"tokenizer.eos_token={eos_token} is not in the vocabulary of {name}. "
                f"Choose one that is, or add it with 'tokenizer.extra_tokens=[{eos_token}]'."
            )
        auto.eos_token = eos_token

    resolved = _save(auto, Path(folder), extra_tokens, native, split_special_tokens=special_text == "text")
    facts, published = resolved.facts, _published_json(name, revision)
    facts.warning = _compare(published, resolved, plain_ids, name) if published else _warn_of_ranks(auto, name)
    facts.commit = published.parent.name if published and not os.path.isabs(name) else None
    _tell("comparing the engines on it")
    if native:
        ReferenceEngine(resolved, trust_remote_code=False)  # names a missing library
    if not facts.why_slow:
        choose_engine(resolved, for_chat=for_chat, prefers_fastokens=prefers_fastokens)
    if auto.chat_template and facts.split_special_tokens and not for_chat:
        facts.why_slow_in_chat = "its saved copy was not prepared for conversations"
    if not native:
        _correct_reference_engine(auto, resolved, name, trust_remote_code)
    Path(folder, FACTS).write_bytes(msgspec.json.encode(facts))


def _tell(step: str) -> None:
    print(f"\n{STEP}{step}", flush=True)


def _load(name: str, revision: str | None, trust_remote_code: bool, native: Native | None, settings: Any) -> Any:
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    try:
        if native:
            return PreTrainedTokenizerFast(
                tokenizer_object=native.backend, **native.named_tokens | _named_tokens(settings)
            )
        if os.path.isfile(name):
            return PreTrainedTokenizerFast(tokenizer_file=name, **_named_tokens(settings))
        load = partial(AutoTokenizer.from_pretrained, name, revision=revision, trust_remote_code=trust_remote_code)
        auto = load()
        if type(auto).__name__ == "MistralCommonBackend":  # it cannot be saved, and comes only with the tekken extra
            auto = load(mistral_format=False)
    except MemoryError:
        raise
    except Exception as error:
        _raise_if_hub_cache_is_unwritable(error)
        if "trust_remote_code" in str(error):
            raise TokprepError(
                f"The tokenizer {name} runs its own Python code. If you trust it, set tokenizer.trust_remote_code=true."
            ) from error
        if files := [*Path(name).glob("*.model"), *Path(name).glob("*.tiktoken"), *Path(name).glob("tekken.json")]:
            raise TokprepError(
                f"Cannot load the tokenizer {name}: {first_line(error)}. "
                f"To read its file with the library that it is for, set tokenizer.name={files[0]}."
            ) from error
        raise TokprepError(
            f"Cannot load the tokenizer {name}: {first_line(error)}. Check tokenizer.name and tokenizer.revision, "
            "log in with `hf auth login` if it is gated, or use tokenizer=bytes, which needs no download."
        ) from error
    if len(auto) <= len(auto.all_special_tokens):  # transformers makes up an empty tokenizer from a config alone
        raise TokprepError(f"{name} holds no vocabulary. Set tokenizer.name to a folder with a tokenizer.json.")
    return auto


def _raise_if_hub_cache_is_unwritable(error: BaseException | None) -> None:
    """Look through an error and its causes for a failure to write in one of the Hub client's caches."""
    from huggingface_hub.constants import HF_HOME, HF_HUB_CACHE

    while error:  # transformers wraps it in an error of its own
        if isinstance(error, OSError) and error.errno in CANNOT_WRITE and error.errno != errno.ENOENT:
            path = Path(error.filename or HF_HUB_CACHE)
            if Path(HF_HUB_CACHE).is_relative_to(path) or path.is_relative_to(HF_HUB_CACHE):
                variable = "HF_HUB_CACHE" if "HF_HUB_CACHE" in os.environ else "HF_HOME"
                raise cache_error(error, "the Hub's cache", Path(HF_HUB_CACHE), variable) from error
            if Path(HF_HOME).is_relative_to(path) or path.is_relative_to(HF_HOME):  # It holds a tokenizer's own code.
                raise cache_error(error, "the Hub's cache", Path(HF_HOME), "HF_HOME") from error
        error = error.__cause__ or error.__context__


def _settings(file: Path) -> dict[str, Any]:
    """A file may not say which token is the EOS; the one beside it does."""
    path = settings_beside(file)
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except (ValueError, TypeError) as error:
        raise TokprepError(f"Cannot read {path}: {first_line(error)}. Repair it, or move it away.") from None


def _saved_native(folder: Path, auto: Any) -> Native | None:
    """An output's copy of a native file keeps its library."""
    if not (folder.is_absolute() and (saved := Resolved.open_if_sound(folder)) and saved.facts.library):
        return None
    facts, backend = saved.facts, auto.backend_tokenizer
    if facts.pattern:
        return Native(backend, pattern=facts.pattern)
    return Native(backend, model=(folder / SENTENCEPIECE_FILE).read_bytes(), why_slow=facts.why_slow)


def _warn_of_ranks(auto: Any, name: str) -> str | None:
    file = Path(getattr(auto, "vocab_file", None) or "")
    if not (hasattr(auto, "backend_tokenizer") and file.is_file() and holds_ranks(file)):
        return None
    if json.dumps(PATTERNS["llama3"]).encode() not in auto.backend_tokenizer.pre_tokenizer.__getstate__():
        return None
    return (
        f"{name} has only a tiktoken file, so AutoTokenizer cuts words with Llama 3's pattern. "
        f"If it was trained with another, set tokenizer.name={file} and tokenizer.pattern."
    )


def _named_tokens(saved: dict[str, Any]) -> dict[str, str]:
    tokens = {key: saved[key] for key in ("eos_token", "bos_token", "pad_token") if saved.get(key)}
    return {key: token if isinstance(token, str) else token["content"] for key, token in tokens.items()}


def _published_json(name: str, revision: str | None) -> Path | None:
    if os.path.isabs(name):
        return path if (path := Path(name, "tokenizer.json")).is_file() else None
    from huggingface_hub import try_to_load_from_cache

    cached = try_to_load_from_cache(name, "tokenizer.json", revision=revision)
    return Path(cached) if isinstance(cached, str) else None


def _plain_ids(auto: Any) -> list[list[int]]:
    return [auto.encode(text, add_special_tokens=False) for text in PLAIN_PROBES]


def _compare(path: Path, resolved: Resolved, plain_ids: list[list[int]], name: str) -> str | None:
    """transformers rebuilds some tokenizers by class, and the result can differ from the publisher's file."""
    content = path.read_bytes()
    if not resolved.facts.needs_transformers and _says_the_same(content, definition(resolved)):
        return None  # a large one takes a second to load
    published = tokenizers.Tokenizer.from_buffer(content)
    published.no_truncation()
    published.no_padding()
    for text, ours in zip(PLAIN_PROBES, plain_ids, strict=True):
        if ours != (theirs := published.encode(text, add_special_tokens=False).ids):
            return (
                f"AutoTokenizer and the tokenizer.json of {name} disagree: {text!a} is {ours} against {theirs}. "
                "tokprep follows AutoTokenizer. To follow the file, set tokenizer.name to the path of tokenizer.json."
            )
    return None


def _says_the_same(*saved: bytes) -> bool:
    one, other = (open_json(msgspec.json.format(content, indent=-1)) for content in saved)
    return all(one.get(key) == other[key] for key in _DECISIVE)


def _save(
    auto: Any, folder: Path, extra_tokens: list[str], native: Native | None, *, split_special_tokens: bool
) -> Resolved:
    backend = getattr(auto, "backend_tokenizer", None)
    needs_transformers = backend is None or _changes_encoding(auto)
    model = backend.model if backend else None
    if getattr(model, "dropout", None):
        raise TokprepError("This tokenizer has BPE dropout, so its ids are random. Set dropout to null in its JSON.")
    vocabulary = auto.get_vocab()
    is_bpe = isinstance(model, tokenizers.models.BPE)
    hash_of = quick_fingerprint if is_bpe else fingerprint  # other models may hold floats
    vocabulary_hash = hash_of(vocabulary)
    _write(auto, folder)
    if needs_transformers:
        rules: list[Any] = [type(auto).__name__, _plain_ids(auto)]
    else:
        saved = parsed_but_for_merges((folder / "tokenizer.json").read_bytes())
        rules = [saved[key] for key in _DECISIVE]
    library = "" if not native else "tiktoken" if native.pattern else "sentencepiece"
    if native:
        if native.model:
            (folder / SENTENCEPIECE_FILE).write_bytes(native.model)
        # The scores in its tokenizer.json would not come out the same after saving and loading.
        rules = [saved["added_tokens"], native.pattern or checksum(folder / SENTENCEPIECE_FILE)]
    special = {token.content for token in auto.added_tokens_decoder.values() if token.special}
    facts = Facts(
        hash=hash_of([vocabulary_hash, rules]),
        vocabulary_hash=vocabulary_hash,
        size=max(vocabulary.values()) + 1,
        eos_id=auto.eos_token_id,
        bos_id=auto.bos_token_id,
        pad_id=auto.pad_token_id,
        special_tokens=sorted(special - {"", *extra_tokens}),
        extra_tokens=extra_tokens,
        split_special_tokens=split_special_tokens,
        needs_transformers=needs_transformers,
        cleans_up_spaces=bool(auto.clean_up_tokenization_spaces) and not is_bpe,
        versions=library_versions(*filter(None, [library])),
        files={file.name: checksum(file) for file in sorted(folder.iterdir()) if file.is_file()},
    )
    if native:
        facts.library, facts.pattern, facts.why_slow = library, native.pattern or msgspec.UNSET, native.why_slow
    return Resolved(folder, facts)


def _write(auto: Any, folder: Path) -> None:
    if backend := getattr(auto, "backend_tokenizer", None):
        backend.no_truncation()
        backend.no_padding()
    try:
        auto.save_pretrained(folder, save_jinja_files=False)
    except Exception as error:
        if code := re.search(r"\(os error (\d+)\)", str(error)):  # `tokenizers` raises a bare Exception
            raise OSError(int(code[1]), os.strerror(int(code[1]))) from error
        raise


def _changes_encoding(auto: Any) -> bool:
    """Whether the class does more than hand the text to its `tokenizers` backend."""
    own = [cls for cls in type(auto).__mro__ if not cls.__module__.startswith("transformers.tokenization_utils")]
    return any(_ENCODING_METHODS & vars(cls).keys() for cls in own) or any(
        auto.encode(text, add_special_tokens=False) != auto.backend_tokenizer.encode(text, add_special_tokens=False).ids
        for text in PLAIN_PROBES
    )


def _correct_reference_engine(auto: Any, resolved: Resolved, name: str, trust_remote_code: bool) -> None:
    """See to it that the saved tokenizer, loaded as a worker loads it, gives the ids of the live one."""
    facts = resolved.facts
    texts = everyday_texts() + probes([token.content for token in auto.added_tokens_decoder.values()])
    matches_extras_alone = bool(facts.extra_tokens) and facts.split_special_tokens
    if matches_extras_alone:  # AutoTokenizer cannot, so it has no answer for a text that holds one
        extras = set(auto.convert_tokens_to_ids(facts.extra_tokens))
        matching = partial(auto_ids, auto, split_special_tokens=False)
        texts = [text for text in texts if extras.isdisjoint(_attempt(matching, text) or ())]
    live = partial(auto_ids, auto, split_special_tokens=facts.split_special_tokens)
    expected = {text: _attempt(live, text) for text in sorted(texts, key=len)}

    def mismatch() -> str | None:
        engine = ReferenceEngine(resolved, trust_remote_code)
        return next((text for text, ids in expected.items() if _attempt(engine.encode_one, text) != ids), None)

    if not facts.needs_transformers:
        if _scores_are_misread(auto, resolved):
            facts.correction = "scores"
        if mismatch() is None:
            return
        facts.correction = "transformers"
    if matches_extras_alone:
        raise TokprepError(
            "This Python tokenizer cannot match tokenizer.extra_tokens while it leaves other special tokens as text. "
            "Set tokenizer.special_text=token."
        )
    if (text := mismatch()) is not None:
        raise TokprepError(
            f"The tokenizer {name} gives other ids for {text[:40]!a} once it is saved and loaded again, so its ids "
            "could not be trusted. Turn off any sampling in it, or set tokenizer.name to the path of a tokenizer.json."
        )


def _attempt(encode: Callable[[str], list[int]], text: str) -> list[int] | None:
    """A tokenizer may refuse a text, as one without a token for the unknown does."""
    try:
        return encode(text)
    except MemoryError:
        raise
    except Exception:
        return None


def _scores_are_misread(auto: Any, resolved: Resolved) -> bool:
    live = auto.backend_tokenizer.model
    if not isinstance(live, tokenizers.models.Unigram):
        return False
    return tokenizers.Tokenizer.from_buffer(definition(resolved)).model.__getstate__() != live.__getstate__()


def _die_with(job: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != job:
        sys.exit(1)


if __name__ == "__main__":
    _die_with(int(sys.argv[1]))
    gc.disable()  # it would walk the lists of a large vocabulary over and over
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    try:
        with explained(), writing_to_cache():
            resolve(**json.load(sys.stdin))
    except TokprepError as failure:
        sys.exit(f"\n{failure}")
    os._exit(0)  # freeing the vocabularies piece by piece would take a second
