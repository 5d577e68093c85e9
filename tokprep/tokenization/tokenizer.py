"""The settings of the group `tokenizer`. It finds the resolved tokenizer in the cache, or runs `resolver.py`."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from tokprep.errors import TokprepError, few, first_line, log
from tokprep.hashing import checksum, fingerprint
from tokprep.settings import FREE, PATH, TEXT, TEXTS, absolute, cache_root, check_choice, check_flags
from tokprep.tokenization.resolved import RESOLVER_VERSION, Resolved, library_versions, writing_to_cache

DEFAULT_NAME = "openai-community/gpt2"
PROGRESS_PREFIX = "tokprep step: "
"""Marks the lines of the resolver's output that are shown to the user."""

_BUNDLED = {"bytes": Path(__file__).parents[1] / "data" / "bytes"}
_OPTIONAL_LIBRARIES = ("fastokens", "sentencepiece", "tiktoken")
_MAX_TOKENIZER_FILE_BYTES = 256 << 20
_WEIGHTS_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".h5", ".onnx", ".gguf", ".msgpack", ".distcp")
_preparation_seconds: list[float] = []


def seconds_preparing() -> float:
    """Return how long this process has waited for the resolver. That does not count as a job's own time."""
    return sum(_preparation_seconds)


@dataclass(kw_only=True)
class Tokenizer:
    """The tokenizer of a job, with its settings.

    Args:
        name: A Hub id, a folder, or "bytes". It may also be a file: a tokenizer.json, a SentencePiece model, a tiktoken
            file or a tekken.json.
        revision: A branch, tag or commit on the Hub.
        pattern: For a tiktoken file, the regular expression that splits words, or a name such as "cl100k_base".
        add_eos: Whether each document ends with the EOS.
        add_bos: Whether each document starts with the BOS.
        eos_token: The token to use as the EOS, in place of the tokenizer's own.
        extra_tokens: Tokens to add to the vocabulary. Their text in a document always becomes their id.
        special_text: How to encode a special token's text in a document: as plain "text", or as that "token".
        chat_template: A Jinja file, a JSON file or another tokenizer, from which to take the chat template.
        engine: "auto" takes the fastest engine that gives exact ids. "fastokens" prefers that one, and "reference" uses
            no fast engine.
        trust_remote_code: Whether Python code that comes with the tokenizer may run.

    Examples:
        >>> tokenizer = Tokenizer(name="allenai/OLMo-2-1124-7B", extra_tokens=["<tool>"])
    """

    name: str = field(default=DEFAULT_NAME, metadata=TEXT)
    revision: str | None = field(default=None, metadata=TEXT)
    pattern: str | None = None
    add_eos: bool = True
    add_bos: bool = False
    eos_token: str | None = field(default=None, metadata=TEXT)
    extra_tokens: Sequence[str] = field(default=(), metadata=TEXTS)
    special_text: str = "text"
    chat_template: str | None = field(default=None, metadata=PATH)
    engine: str = "auto"
    trust_remote_code: bool = field(default=False, metadata=FREE)

    def __post_init__(self) -> None:
        check_flags("tokenizer.", self)
        check_choice("tokenizer.special_text", self.special_text, ("text", "token"))
        check_choice("tokenizer.engine", self.engine, ("auto", "fastokens", "reference"))
        if not isinstance(self.pattern, str | None) or self.pattern == "":
            raise TokprepError(
                f"tokenizer.pattern={self.pattern} is not a name or a regular expression. "
                "On a command line, quote it twice: \"tokenizer.pattern='...'\"."
            )
        self.name = str(self.name)
        if self.name not in _BUNDLED:
            self.name = _absolute_if_path(self.name)
        if self.chat_template is not None:
            self.chat_template = _absolute_if_path(str(self.chat_template))
        tokens = [self.extra_tokens] if isinstance(self.extra_tokens, str) else self.extra_tokens or ()
        self.extra_tokens = tuple(map(str, tokens))

    def resolve(self, *, for_chat: bool = False) -> Resolved:
        """Return the resolved tokenizer. Unless the cache has it, this takes seconds.

        With `for_chat`, the engines are compared a second time, because conversations match special tokens.
        """
        options = self._resolver_options() | {"for_chat": for_chat}
        entry = self._cache_entry(options)
        resolved = Resolved.open_if_intact(entry) if entry else None
        if not resolved:
            purpose = " for conversations" if for_chat else ""
            log.info(f"Preparing the tokenizer {self.name}{purpose}. Later jobs with the same settings skip this.")
            started = time.monotonic()
            with writing_to_cache():
                resolved = Resolved.open(self._fill_cache(options))
            _preparation_seconds.append(time.monotonic() - started)
            log.info(f"  prepared in {_preparation_seconds[-1]:.1f} s")
        return replace(resolved, template_name=self.chat_template or self.name)

    @property
    def _location(self) -> str:
        """The Hub id or the absolute path from which the tokenizer is loaded."""
        return str(_BUNDLED.get(self.name, self.name))

    def _resolver_options(self) -> dict[str, object]:
        return {
            "pattern": self.pattern,
            "eos_token": self.eos_token,
            "extra_tokens": self.extra_tokens,
            "special_text": self.special_text,
            "trust_remote_code": self.trust_remote_code,
            "chat_templates": self._read_chat_templates(),
            "prefers_fastokens": self.engine == "fastokens",
        }

    def _read_chat_templates(self) -> dict[str, str] | None:
        """Return the templates that `chat_template` names, or None if the tokenizer keeps its own."""
        source = self.chat_template
        if not source:
            return None
        may_be_hub_id = re.fullmatch(r"[\w.-]+/[\w.-]+", source) and not source.endswith(".jinja")
        if not (os.path.exists(source) or may_be_hub_id):
            raise TokprepError(f"tokenizer.chat_template={few([source])} does not exist. Give a file or a tokenizer.")
        try:
            if not os.path.isfile(source):
                other = Tokenizer(name=source, trust_remote_code=self.trust_remote_code)
                templates = chat_templates_in(other.resolve().folder)
            elif source.endswith(".json"):
                templates = _templates_by_name(json.loads(Path(source).read_bytes()).get("chat_template"))
            else:
                templates = _templates_by_name(Path(source).read_text("utf-8-sig"))
        except (ValueError, AttributeError) as error:
            raise TokprepError(f"Cannot read {source}: {first_line(error)}. Save the template as UTF-8 text.") from None
        if not templates:
            raise TokprepError(f"{source} has no chat template. Set tokenizer.chat_template to one that has.")
        return templates

    def _cache_entry(self, options: dict[str, object]) -> Path | None:
        """Return the tokenizer's folder in the cache, or None if it has yet to be downloaded."""
        content = _hash_files(Path(self._location)) if os.path.isabs(self._location) else self._downloaded_commit()
        if not content:
            return None
        key = fingerprint([content, options, library_versions(*_OPTIONAL_LIBRARIES), RESOLVER_VERSION])
        return cache_root() / "tokenizers" / key

    def _downloaded_commit(self) -> list[str] | None:
        """Return the name and the commit at which the Hub's own cache holds this tokenizer. No server is asked."""
        from huggingface_hub.constants import HF_HUB_CACHE

        repository = Path(HF_HUB_CACHE, "models--" + self.name.replace("/", "--"))
        revision = self.revision or "main"
        reference = repository / "refs" / revision
        if reference.is_file():
            return [self.name, reference.read_text()]
        return [self.name, revision] if (repository / "snapshots" / revision).is_dir() else None

    def _fill_cache(self, options: dict[str, object]) -> Path:
        """Resolve the tokenizer into a temporary folder, rename that into the cache, and return its path."""
        root = cache_root() / "tokenizers"
        root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=root, prefix=".") as scratch:
            draft = Path(scratch, "new")
            self._run_resolver(draft, options)
            entry = self._cache_entry(options) or root / fingerprint(scratch)
            if not Resolved.open_if_intact(entry):
                with suppress(FileNotFoundError):
                    entry.rename(Path(scratch, "damaged"))
                try:
                    draft.rename(entry)
                except OSError:
                    if not entry.exists():  # If it does, another job was quicker.
                        raise
        return entry

    def _run_resolver(self, folder: Path, options: dict[str, object]) -> None:
        """Run `resolver.py` in a process of its own, so that no worker inherits transformers' memory or threads."""
        request = {"name": self._location, "revision": self.revision, "folder": str(folder), **options}
        command = [sys.executable, "-P", "-m", "tokprep.tokenization.resolver", str(os.getpid())]
        python_path = os.pathsep.join([str(Path(__file__).parents[2]), *filter(None, sys.path)])
        environment = os.environ | {"PYTHONPATH": python_path}
        last_line = ""
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=environment
        ) as resolver:
            assert resolver.stdin and resolver.stdout
            try:
                with suppress(BrokenPipeError), resolver.stdin:  # If it has ended already, its last line says why.
                    resolver.stdin.write(json.dumps(request).encode())
                for raw_line in resolver.stdout:
                    line = raw_line.decode(errors="replace").strip()
                    if line.startswith(PROGRESS_PREFIX):
                        log.info(f"  {line.removeprefix(PROGRESS_PREFIX)}")
                    elif line:
                        last_line = line
            except BaseException:
                resolver.kill()
                raise
        if resolver.returncode > 0 and last_line:
            raise TokprepError(last_line)
        if resolver.returncode:
            raise TokprepError(f"Loading {self.name} was killed. Run the command again.")


def chat_templates_in(resolved_folder: Path) -> dict[str, str]:
    """Return the chat templates of a resolved tokenizer, by their names."""
    config = json.loads((resolved_folder / "tokenizer_config.json").read_bytes())
    return _templates_by_name(config.get("chat_template"))


def config_beside(tokenizer_file: Path) -> Path:
    """Return the path at which a tokenizer's file may have its tokenizer_config.json."""
    return tokenizer_file.with_name("tokenizer_config.json")


def _templates_by_name(saved: str | list[dict[str, str]] | None) -> dict[str, str]:
    if isinstance(saved, list):
        return {entry["name"]: entry["template"] for entry in saved}
    return {"default": saved} if saved else {}


def _absolute_if_path(name: str) -> str:
    is_path = os.path.exists(name) or name.startswith(("/", "~", "."))
    return absolute(name) if is_path else name


def _hash_files(path: Path) -> dict[str, str]:
    """Return the checksums of a local tokenizer's files. A model's weights in the same folder are skipped."""
    if not path.exists():
        raise TokprepError(f"tokenizer.name={few([path])} does not exist. Give a folder, a file or a Hub id.")
    files = [path / name for name in os.listdir(path)] if path.is_dir() else [path, config_beside(path)]
    checksums = {
        file.name: checksum(file)
        for file in files
        if file.is_file() and file.suffix not in _WEIGHTS_SUFFIXES and file.stat().st_size < _MAX_TOKENIZER_FILE_BYTES
    }
    return {"": str(path.is_dir())} | checksums  # A folder is loaded differently from a file in it.
