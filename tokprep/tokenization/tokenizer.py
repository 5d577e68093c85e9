"""The tokenizer stage: its settings, and finding its resolved form in the cache."""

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
_BUNDLED = {"bytes": Path(__file__).parents[1] / "data" / "bytes"}
STEP = "tokprep step: "
_LIBRARIES = ("fastokens", "sentencepiece", "tiktoken")
_LARGEST_TOKENIZER_FILE = 256 << 20
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".h5", ".onnx", ".gguf", ".msgpack", ".distcp")
_preparations: list[float] = []


def seconds_preparing() -> float:
    """How long this process has waited for tokenizers to be prepared, which is no part of a job's own time."""
    return sum(_preparations)


@dataclass(kw_only=True)
class Tokenizer:
    """A Hub id, a folder or a tokenizer's file, and how to use it."""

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
        self.name = str(self.name)
        if not isinstance(self.pattern, str | None) or self.pattern == "":
            raise TokprepError(
                f"tokenizer.pattern={self.pattern} is no name or regular expression. "
                "On a command line, quote it twice: \"tokenizer.pattern='...'\"."
            )
        if self.name not in _BUNDLED and (os.path.exists(self.name) or self.name.startswith(("/", "~", "."))):
            self.name = absolute(self.name)
        if self.chat_template is not None:
            is_path = os.path.exists(source := str(self.chat_template)) or source.startswith(("/", "~", "."))
            self.chat_template = absolute(source) if is_path else source
        tokens = [self.extra_tokens] if isinstance(self.extra_tokens, str) else self.extra_tokens or ()
        self.extra_tokens = tuple(map(str, tokens))

    def resolve(self, *, for_chat: bool = False) -> Resolved:
        """Load the tokenizer through transformers, which takes seconds, unless the cache has the result.

        Conversations match special tokens, so their engine has to be loaded and compared a second time.
        """
        options = self._options() | {"for_chat": for_chat}
        if (entry := self._cache_entry(options)) and (resolved := Resolved.open_if_sound(entry)):
            return replace(resolved, template_name=self.chat_template or self.name)
        log.info(f"Preparing the tokenizer {self.name}{' for conversations' * for_chat}. This happens once.")
        started = time.monotonic()
        with writing_to_cache():
            resolved = Resolved.open(self._fill_cache(options))
        _preparations.append(time.monotonic() - started)
        log.info(f"  prepared in {_preparations[-1]:.1f} s")
        return replace(resolved, template_name=self.chat_template or self.name)

    def _fill_cache(self, options: dict[str, object]) -> Path:
        root = cache_root() / "tokenizers"
        root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=root, prefix=".") as scratch:
            draft = Path(scratch, "new")
            self._run_resolver(draft, options)
            entry = self._cache_entry(options) or root / fingerprint(scratch)
            if not Resolved.open_if_sound(entry):
                with suppress(FileNotFoundError):
                    entry.rename(Path(scratch, "damaged"))
                try:
                    draft.rename(entry)
                except OSError:
                    if not entry.exists():  # or else another job was quicker
                        raise
        return entry

    @property
    def _location(self) -> str:
        return str(_BUNDLED.get(self.name, self.name))

    def _options(self) -> dict[str, object]:
        keys = ("pattern", "eos_token", "extra_tokens", "special_text", "trust_remote_code")
        more = {"chat_templates": self._other_templates(), "prefers_fastokens": self.engine == "fastokens"}
        return {key: getattr(self, key) for key in keys} | more

    def _other_templates(self) -> dict[str, str] | None:
        if not (source := self.chat_template):
            return None
        if not (os.path.exists(source) or re.fullmatch(r"[\w.-]+/[\w.-]+", source)) or (
            source.endswith(".jinja") and not os.path.exists(source)
        ):
            raise TokprepError(f"tokenizer.chat_template={few([source])} does not exist. Give a file or a tokenizer.")
        try:
            if not os.path.isfile(source):
                found = chat_templates_in(
                    Tokenizer(name=source, trust_remote_code=self.trust_remote_code).resolve().folder
                )
            elif source.endswith(".json"):
                found = _by_name(json.loads(Path(source).read_bytes()).get("chat_template"))
            else:
                found = _by_name(Path(source).read_text("utf-8-sig"))
        except (ValueError, AttributeError) as error:
            raise TokprepError(f"Cannot read {source}: {first_line(error)}. Save the template as UTF-8 text.") from None
        if not found:
            raise TokprepError(f"{source} has no chat template. Set tokenizer.chat_template to one that has.")
        return found

    def _cache_entry(self, options: dict[str, object]) -> Path | None:
        content = _hash_files(Path(self._location)) if os.path.isabs(self._location) else self._known_commit()
        key = fingerprint([content, options, library_versions(*_LIBRARIES), RESOLVER_VERSION])
        return cache_root() / "tokenizers" / key if content else None

    def _known_commit(self) -> list[str] | None:
        """The commit at which the Hub's own cache holds this tokenizer. Asks no server."""
        from huggingface_hub.constants import HF_HUB_CACHE

        repository = Path(HF_HUB_CACHE, "models--" + self.name.replace("/", "--"))
        revision = self.revision or "main"
        if (reference := repository / "refs" / revision).is_file():
            return [self.name, reference.read_text()]
        return [self.name, revision] if (repository / "snapshots" / revision).is_dir() else None

    def _run_resolver(self, folder: Path, options: dict[str, object]) -> None:
        # In a process of its own, transformers leaves neither its memory nor its threads to the workers.
        request = {"name": self._location, "revision": self.revision, "folder": str(folder), **options}
        command = [sys.executable, "-P", "-m", "tokprep.tokenization.resolver", str(os.getpid())]
        path = os.pathsep.join([str(Path(__file__).parents[2]), *filter(None, sys.path)])
        lines, pipe = [], subprocess.PIPE
        with subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, env=os.environ | {"PYTHONPATH": path}
        ) as resolver:
            assert resolver.stdin and resolver.stdout
            try:
                with suppress(BrokenPipeError), resolver.stdin:  # its last line says why it ended so soon
                    resolver.stdin.write(json.dumps(request).encode())
                for line in filter(None, (raw.decode(errors="replace").strip() for raw in resolver.stdout)):
                    if line.startswith(STEP):
                        log.info(f"  {line.removeprefix(STEP)}")
                    else:
                        lines.append(line)
            except BaseException:
                resolver.kill()
                raise
        if resolver.returncode:
            has_said_why = lines and resolver.returncode > 0
            raise TokprepError(lines[-1] if has_said_why else f"Loading {self.name} was killed. Run the command again.")


def chat_templates_in(resolved_folder: Path) -> dict[str, str]:
    return _by_name(json.loads((resolved_folder / "tokenizer_config.json").read_bytes()).get("chat_template"))


def _by_name(saved: str | list[dict[str, str]] | None) -> dict[str, str]:
    if isinstance(saved, list):
        return {one["name"]: one["template"] for one in saved}
    return {"default": saved} if saved else {}


def _hash_files(path: Path) -> dict[str, str]:
    if not path.exists():
        raise TokprepError(f"tokenizer.name={few([path])} does not exist. Give a folder, a file or a Hub id.")
    files = [path / name for name in os.listdir(path)] if path.is_dir() else [path, settings_beside(path)]
    return {"": str(path.is_dir())} | {
        file.name: checksum(file)
        for file in files
        if file.is_file() and file.suffix not in _WEIGHTS and file.stat().st_size < _LARGEST_TOKENIZER_FILE
    }


def settings_beside(tokenizer_json: Path) -> Path:
    return tokenizer_json.with_name("tokenizer_config.json")
