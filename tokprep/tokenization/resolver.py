"""Loads a tokenizer through transformers, has `engine_checks.py` choose its engine, and saves the result.

`Tokenizer.resolve` runs this as a program. Its argument is the job's process id, and the arguments of `resolve` come as
JSON on standard input. It reports its progress on standard output. If it fails, its last line says why.
"""

import ctypes
import errno
import gc
import json
import os
import re
import signal
import sys
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import tokenizers

from tokprep.errors import TokprepError, causes, explained, first_line
from tokprep.hashing import checksum, fingerprint, quick_fingerprint
from tokprep.tokenization.engine_checks import choose_engine, correct_reference_engine
from tokprep.tokenization.engines import (
    SENTENCEPIECE_FILE,
    ReferenceEngine,
    definition,
    parse_except_merges,
    parse_top_level,
)
from tokprep.tokenization.native import PATTERNS, Native, is_tiktoken_file, read_native
from tokprep.tokenization.probes import PLAIN_PROBES
from tokprep.tokenization.resolved import (
    CANNOT_WRITE,
    FACTS,
    Facts,
    Resolved,
    cache_error,
    library_versions,
    writing_to_cache,
)
from tokprep.tokenization.tokenizer import PROGRESS_PREFIX, config_beside

_ENCODING_METHODS = {"__call__", "encode", "_encode_plus", "_batch_encode_plus"}
_PARTS_THAT_DECIDE_IDS = ("added_tokens", "normalizer", "pre_tokenizer", "model")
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
    """Save a tokenizer and its facts in `folder`. In this module, `auto` is the tokenizer as transformers has it."""
    _report_progress("loading it")
    if not trust_remote_code:
        sys.modules["torch"] = None  # type: ignore[assignment]  # This halves the time to import transformers.
    config = _read_config_beside(Path(name)) if os.path.isfile(name) else {}
    native = read_native(Path(name), pattern, config) if os.path.isfile(name) else None
    if pattern and not (native and is_tiktoken_file(Path(name))):
        raise TokprepError(
            f"tokenizer.pattern is for a tiktoken file, and {name} is not one. "
            "Set tokenizer.name to the path of the file itself, or set tokenizer.pattern=null."
        )
    auto = _load(name, revision, trust_remote_code, native, config)
    native = native or _native_of_saved_copy(Path(name), auto)
    unchanged_ids = _ids_of_plain_probes(auto)

    if chat_templates:
        auto.chat_template = chat_templates["default"] if chat_templates.keys() == {"default"} else chat_templates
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
    facts = resolved.facts
    if published := _published_json(name, revision):
        facts.warning = _warning_if_published_differs(published, resolved, unchanged_ids, name)
        facts.commit = None if os.path.isabs(name) else published.parent.name
    else:
        facts.warning = _warning_if_pattern_is_guessed(auto, name)

    _report_progress("comparing the engines on it")
    if native:
        ReferenceEngine(resolved, trust_remote_code=False)  # This raises if its library is not installed.
    if not facts.why_slow:
        choose_engine(resolved, for_chat=for_chat, prefers_fastokens=prefers_fastokens)
    if auto.chat_template and facts.split_special_tokens and not for_chat:
        facts.why_slow_in_chat = "its saved copy was not prepared for conversations"
    if not native:
        correct_reference_engine(auto, resolved, name, trust_remote_code)
    Path(folder, FACTS).write_bytes(msgspec.json.encode(facts))


def _report_progress(step: str) -> None:
    print(f"\n{PROGRESS_PREFIX}{step}", flush=True)


# Loading


def _load(name: str, revision: str | None, trust_remote_code: bool, native: Native | None, config: Any) -> Any:
    """Load a tokenizer with transformers, and turn any failure into advice."""
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    try:
        if native:
            named_tokens = native.named_tokens | _named_tokens(config)
            return PreTrainedTokenizerFast(tokenizer_object=native.backend, **named_tokens)
        if os.path.isfile(name):
            return PreTrainedTokenizerFast(tokenizer_file=name, **_named_tokens(config))
        load = partial(AutoTokenizer.from_pretrained, name, revision=revision, trust_remote_code=trust_remote_code)
        auto = load()
        if type(auto).__name__ == "MistralCommonBackend":  # It cannot be saved, and comes only with the tekken extra.
            auto = load(mistral_format=False)
    except MemoryError:
        raise
    except Exception as error:
        _raise_if_hub_cache_is_unwritable(error)
        raise TokprepError(_explain_failure_to_load(name, error)) from error
    if len(auto) <= len(auto.all_special_tokens):  # transformers makes up an empty tokenizer from a config alone.
        raise TokprepError(f"{name} holds no vocabulary. Set tokenizer.name to a folder with a tokenizer.json.")
    return auto


def _explain_failure_to_load(name: str, error: Exception) -> str:
    if "trust_remote_code" in str(error):
        return f"The tokenizer {name} runs its own Python code. If you trust it, set tokenizer.trust_remote_code=true."
    problem = f"Cannot load the tokenizer {name}: {first_line(error)}."
    native_files = [file for glob in ("*.model", "*.tiktoken", "tekken.json") for file in Path(name).glob(glob)]
    if native_files:
        return f"{problem} To read its file with the library that it is for, set tokenizer.name={native_files[0]}."
    return (
        f"{problem} Check tokenizer.name and tokenizer.revision, "
        "log in with `hf auth login` if it is gated, or use tokenizer=bytes, which needs no download."
    )


def _raise_if_hub_cache_is_unwritable(error: BaseException | None) -> None:
    """Look through an error and its causes for a failure to write in one of the Hub client's caches."""
    from huggingface_hub.constants import HF_HOME, HF_HUB_CACHE

    for cause in causes(error):  # transformers wraps it in an error of its own.
        if isinstance(cause, OSError) and cause.errno in CANNOT_WRITE and cause.errno != errno.ENOENT:
            path = Path(cause.filename or HF_HUB_CACHE)
            if Path(HF_HUB_CACHE).is_relative_to(path) or path.is_relative_to(HF_HUB_CACHE):
                variable = "HF_HUB_CACHE" if "HF_HUB_CACHE" in os.environ else "HF_HOME"
                raise cache_error(cause, "the Hub's cache", Path(HF_HUB_CACHE), variable) from cause
            if Path(HF_HOME).is_relative_to(path) or path.is_relative_to(HF_HOME):  # It holds a tokenizer's own code.
                raise cache_error(cause, "the Hub's cache", Path(HF_HOME), "HF_HOME") from cause


def _read_config_beside(file: Path) -> dict[str, Any]:
    """Read the tokenizer_config.json beside a tokenizer's file, if there is one. It says which token is the EOS."""
    path = config_beside(file)
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except (ValueError, TypeError) as error:
        raise TokprepError(f"Cannot read {path}: {first_line(error)}. Repair it, or move it away.") from None


def _named_tokens(config: dict[str, Any]) -> dict[str, str]:
    tokens = {key: config[key] for key in ("eos_token", "bos_token", "pad_token") if config.get(key)}
    return {key: token if isinstance(token, str) else token["content"] for key, token in tokens.items()}


def _native_of_saved_copy(folder: Path, auto: Any) -> Native | None:
    """Recognize an output's copy of a native file, so that it keeps its library as the reference engine."""
    saved = Resolved.open_if_intact(folder) if folder.is_absolute() else None
    if not (saved and saved.facts.library):
        return None
    if saved.facts.pattern:
        return Native(auto.backend_tokenizer, pattern=saved.facts.pattern)
    model = (folder / SENTENCEPIECE_FILE).read_bytes()
    return Native(auto.backend_tokenizer, model=model, why_slow=saved.facts.why_slow)


# Warnings


def _warning_if_pattern_is_guessed(auto: Any, name: str) -> str | None:
    file = Path(getattr(auto, "vocab_file", None) or "")
    if not (hasattr(auto, "backend_tokenizer") and file.is_file() and is_tiktoken_file(file)):
        return None
    if json.dumps(PATTERNS["llama3"]).encode() not in auto.backend_tokenizer.pre_tokenizer.__getstate__():
        return None
    return (
        f"{name} has only a tiktoken file, so AutoTokenizer cuts words with Llama 3's pattern. "
        f"If it was trained with another, set tokenizer.name={file} and tokenizer.pattern."
    )


def _published_json(name: str, revision: str | None) -> Path | None:
    """Return the tokenizer.json that came with a tokenizer, if it has one."""
    if os.path.isabs(name):
        path = Path(name, "tokenizer.json")
        return path if path.is_file() else None
    from huggingface_hub import try_to_load_from_cache

    cached = try_to_load_from_cache(name, "tokenizer.json", revision=revision)
    return Path(cached) if isinstance(cached, str) else None


def _ids_of_plain_probes(auto: Any) -> list[list[int]]:
    return [auto.encode(text, add_special_tokens=False) for text in PLAIN_PROBES]


def _warning_if_published_differs(path: Path, resolved: Resolved, probe_ids: list[list[int]], name: str) -> str | None:
    """Compare `AutoTokenizer` with the publisher's file. transformers rebuilds some tokenizers from their class."""
    content = path.read_bytes()
    if not resolved.facts.needs_transformers and _have_the_same_rules(content, definition(resolved)):
        return None  # This saves loading it, which takes a second for a large one.
    published = tokenizers.Tokenizer.from_buffer(content)
    published.no_truncation()
    published.no_padding()
    for text, ids in zip(PLAIN_PROBES, probe_ids, strict=True):
        if ids != published.encode(text, add_special_tokens=False).ids:
            return (
                f"AutoTokenizer and the tokenizer.json of {name} disagree on some texts, such as {text!a}. "
                "tokprep follows AutoTokenizer, so you need not act if you use the model through transformers. "
                "If your code loads that file by itself, set tokenizer.name to the path of tokenizer.json."
            )
    return None


def _have_the_same_rules(published_json: bytes, saved_json: bytes) -> bool:
    published, saved = (parse_top_level(msgspec.json.format(text, indent=-1)) for text in (published_json, saved_json))
    return all(published.get(key) == saved[key] for key in _PARTS_THAT_DECIDE_IDS)


# Saving


def _save(
    auto: Any, folder: Path, extra_tokens: list[str], native: Native | None, *, split_special_tokens: bool
) -> Resolved:
    """Write the tokenizer's files, and gather the facts that need no comparison of engines."""
    backend = getattr(auto, "backend_tokenizer", None)
    needs_transformers = backend is None or _encodes_in_python(auto)
    model = backend.model if backend else None
    if getattr(model, "dropout", None):
        raise TokprepError("This tokenizer has BPE dropout, so its ids are random. Set dropout to null in its JSON.")
    vocabulary = auto.get_vocab()
    is_bpe = isinstance(model, tokenizers.models.BPE)
    hash_of = quick_fingerprint if is_bpe else fingerprint  # Other models may hold floats, which the quick one cannot.
    vocabulary_hash = hash_of(vocabulary)

    _write_files(auto, folder, native)
    special_tokens = {token.content for token in auto.added_tokens_decoder.values() if token.special}
    facts = Facts(
        hash=hash_of([vocabulary_hash, _rules_to_hash(auto, folder, native, needs_transformers)]),
        vocabulary_hash=vocabulary_hash,
        size=max(vocabulary.values()) + 1,
        eos_id=auto.eos_token_id,
        bos_id=auto.bos_token_id,
        pad_id=auto.pad_token_id,
        special_tokens=sorted(special_tokens - {"", *extra_tokens}),
        extra_tokens=extra_tokens,
        split_special_tokens=split_special_tokens,
        needs_transformers=needs_transformers,
        cleans_up_spaces=bool(auto.clean_up_tokenization_spaces) and not is_bpe,
        versions=library_versions(native.library) if native else library_versions(),
        files={file.name: checksum(file) for file in sorted(folder.iterdir()) if file.is_file()},
    )
    if native:
        facts.library = native.library
        facts.pattern = native.pattern or msgspec.UNSET
        facts.why_slow = native.why_slow
    return Resolved(folder, facts)


def _write_files(auto: Any, folder: Path, native: Native | None) -> None:
    if backend := getattr(auto, "backend_tokenizer", None):
        backend.no_truncation()
        backend.no_padding()
    try:
        auto.save_pretrained(folder, save_jinja_files=False)
    except Exception as error:
        if match := re.search(r"\(os error (\d+)\)", str(error)):  # `tokenizers` raises a bare Exception.
            raise OSError(int(match[1]), os.strerror(int(match[1]))) from error
        raise
    if native and native.model:
        (folder / SENTENCEPIECE_FILE).write_bytes(native.model)


def _rules_to_hash(auto: Any, folder: Path, native: Native | None, needs_transformers: bool) -> list[Any]:
    """Return what decides a tokenizer's ids beside its vocabulary. Outputs store its hash, so it may never change."""
    if needs_transformers:
        return [type(auto).__name__, _ids_of_plain_probes(auto)]
    saved = parse_except_merges((folder / "tokenizer.json").read_bytes())
    if native:  # The scores in its tokenizer.json would not come out the same after saving and loading.
        return [saved["added_tokens"], native.pattern or checksum(folder / SENTENCEPIECE_FILE)]
    return [saved[key] for key in _PARTS_THAT_DECIDE_IDS]


def _encodes_in_python(auto: Any) -> bool:
    """Tell whether a tokenizer's class does more than pass the text to its `tokenizers` backend."""
    own_classes = [
        cls for cls in type(auto).__mro__ if not cls.__module__.startswith("transformers.tokenization_utils")
    ]
    if any(_ENCODING_METHODS & vars(cls).keys() for cls in own_classes):
        return True
    return any(
        auto.encode(text, add_special_tokens=False) != auto.backend_tokenizer.encode(text, add_special_tokens=False).ids
        for text in PLAIN_PROBES
    )


def _exit_with_parent(job_pid: int) -> None:
    """Have Linux kill this process when the job ends, and exit now if it has ended already."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != job_pid:
        sys.exit(1)


if __name__ == "__main__":
    _exit_with_parent(int(sys.argv[1]))
    gc.disable()  # It would walk the lists of a large vocabulary over and over.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    try:
        with explained(), writing_to_cache():
            resolve(**json.load(sys.stdin))
    except TokprepError as failure:
        sys.exit(f"\n{failure}")
    os._exit(0)  # Freeing the vocabularies piece by piece would take a second.
