"""A chat template, run by transformers' own function, and so in its sandbox."""

import json
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property, partial
from typing import Any

import msgspec

from tokprep.chat.cpu_timer import cpu_timer
from tokprep.chat.records import REASONING_KEYS, TOO_DEEP, Conversation, Message, Span, Unusable, texts_of
from tokprep.errors import TokprepError, few, first_line
from tokprep.hashing import fingerprint
from tokprep.storage.nesting import MAX_VALUE_DEPTH, nests_deeper_than
from tokprep.tokenization.resolved import Resolved
from tokprep.tokenization.tokenizer import chat_templates_in

_LIKE_A_TOKEN = re.compile(r"<[|｜][^<>\s'\"]+[|｜]>")


class _Added(msgspec.Struct):
    content: str


class _Definition(msgspec.Struct):
    added_tokens: list[_Added] = []


@dataclass(frozen=True)
class ChatSettings:
    templates: dict[str, str]  # by name
    special_tokens: dict[str, str]  # by the names that a template has for them
    added_tokens: list[str]
    control_tokens: list[str]  # the special ones, but for `tokenizer.extra_tokens` that the template does not write
    keeps_special_text: bool
    name: str = "the tokenizer"  # Where the templates come from, for messages.

    @classmethod
    def of(cls, tokenizer: Resolved) -> "ChatSettings":
        saved, facts = json.loads((tokenizer.folder / "tokenizer_config.json").read_bytes()), tokenizer.facts
        if "default" not in (templates := chat_templates_in(tokenizer.folder)):
            problem = f"has no default among its chat templates ({few(templates)})" if templates else ""
            raise TokprepError(
                f"The tokenizer {problem or 'has no chat template'}, and source.chat needs one. Set "
                "tokenizer.chat_template to a file, or to a tokenizer that has one; or name a chat model's tokenizer."
            )
        definition = tokenizer.folder / "tokenizer.json"
        added = msgspec.json.decode(definition.read_bytes() if definition.exists() else b"{}", type=_Definition)
        return cls(
            templates,
            {key: value for key, value in saved.items() if key.endswith("_token") and isinstance(value, str)},
            [*dict.fromkeys([*(token.content for token in added.added_tokens), *facts.special_tokens])],
            [*facts.special_tokens, *(token for token in facts.extra_tokens if token in templates["default"])],
            facts.split_special_tokens,
            tokenizer.template_name or str(tokenizer.folder),
        )

    @property
    def fingerprint(self) -> str:
        return fingerprint([self.templates, self.special_tokens])

    @property
    def tells_the_date(self) -> bool:
        return any("strftime_now" in source for source in self.templates.values())

    @property
    def lacking_tokens(self) -> list[str]:
        return sorted(set(_LIKE_A_TOKEN.findall(self.templates["default"])).difference(self.added_tokens))[:8]


_TAG = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
_MAX_SECONDS = 5
_MAX_BYTES = 512 << 20
_CHECK_EVERY_SECONDS = 0.05
_ARGUMENTS = '{"place":  "here"}'


def call_of(arguments: Any) -> Message:
    """A made-up reply that calls a tool. Some templates insist on an id of nine characters."""
    call = {"id": "call00001", "type": "function", "function": {"name": "look_up", "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _by_type(is_safe: Callable[[Any, str, Any], bool]) -> Callable[[Any, str, Any], bool]:
    """The sandbox judges an attribute by its name and its owner's type, at length, each time that it is read."""
    verdicts: dict[tuple[type, str], bool] = {}

    def remembered(owner: Any, name: str, value: Any) -> bool:
        if (key := (type(owner), name)) not in verdicts:
            verdicts[key] = is_safe(owner, name, value)
        return verdicts[key]

    return remembered


class _Runaway(BaseException):
    """Stops a template that is over a limit. It is no `Exception`, as Jinja and `Template` catch those."""


class Watchdog:
    """Stops the job when a template loops without end, or fills the memory.

    The conversation does not count as damaged, because a slow machine would then write another output than a quick one.
    """

    def __init__(self, template_name: str) -> None:
        import psutil

        self._current_process = psutil.Process
        self.conversation: Conversation | None = None  # The one being rendered, or None for made-up ones.
        self._template_name = template_name
        self._watched: object = None
        self._start_seconds = 0.0
        self._start_bytes = 0

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Apply the limits within this block. They start afresh whenever `conversation` is set to another."""
        self.conversation = None
        self._watched = self
        try:
            with cpu_timer(self._check, _CHECK_EVERY_SECONDS):
                yield
        except _Runaway as problem:
            raise self._refusal(str(problem)) from None
        except MemoryError:
            raise self._refusal("run out of memory") from None

    def _check(self) -> None:
        conversation = self.conversation
        seconds = time.thread_time()
        memory_bytes = self._current_process().memory_info().rss
        if conversation is not self._watched:
            self._watched = conversation
            self._start_seconds = seconds
            self._start_bytes = memory_bytes

        # A template may rightly take longer for more messages, and for longer ones.
        message_count = len(conversation.wanted) if conversation else 0
        text_bytes = len(conversation or b"")
        max_seconds = _MAX_SECONDS + message_count / 100 + text_bytes / 1e6
        max_bytes = _MAX_BYTES + 100 * text_bytes
        if seconds - self._start_seconds > max_seconds:
            raise _Runaway(f"run for over {max_seconds:.0f} seconds")
        if memory_bytes - self._start_bytes > max_bytes:
            raise _Runaway(f"taken over {max_bytes >> 20:,} MB of memory")

    def _refusal(self, problem: str) -> TokprepError:
        subject = "a short test conversation"
        if self.conversation:
            subject = f"the conversation that begins {self.conversation[:60].decode(errors='ignore')!r}"
        return TokprepError(
            f"The chat template of {self._template_name} has {problem} on {subject}, so it probably loops without end. "
            "Fix it, or set tokenizer.chat_template to another."
        )


class Template:
    def __init__(self, source: str, special_tokens: Mapping[str, str], date: str | None, watchdog: Watchdog) -> None:
        from jinja2 import TemplateSyntaxError
        from transformers.utils.chat_template_utils import _compile_jinja_template

        self.has_tags = bool(_TAG.search(source))
        try:
            with watchdog.watching():  # Jinja works out constant expressions as it compiles.
                self._compiled = _compile_jinja_template(source)
        except TemplateSyntaxError as error:
            raise TokprepError(
                f"The chat template is not valid Jinja, in line {error.lineno}: {first_line(error)}. "
                "Mend it, or set tokenizer.chat_template to another."
            ) from None
        self._compiled.globals = dict(self._compiled.globals)  # each rendering copies them, and a ChainMap is slow
        sandbox = self._compiled.environment
        sandbox.is_safe_attribute = _by_type(partial(type(sandbox).is_safe_attribute, sandbox))
        self.eos_token = special_tokens.get("eos_token")
        self._variables: dict[str, Any] = {"tools": None, "documents": None, **special_tokens}
        if date:
            self._variables["strftime_now"] = datetime.fromisoformat(date).strftime

    def render(self, messages: list[Message], variables: Mapping[str, Any], *, prompts: bool = False) -> str:
        """The messages are `fitted` ones. With `prompts`, the text ends where the model would go on."""
        return self.render_with_tags(messages, variables, prompts=prompts)[0]

    def render_with_tags(
        self, messages: list[Message], variables: Mapping[str, Any], *, prompts: bool = False
    ) -> tuple[str, list[Span]]:
        given = {**self._variables, **variables, "messages": messages, "add_generation_prompt": prompts}
        blocks, spans = list[str](), list[Span]()
        try:
            if not self.has_tags:
                return self._compiled.render(given), spans
            with self._compiled.environment.activate_tracker(blocks, spans):
                blocks.extend(self._compiled.generate(given))
        except MemoryError:
            raise
        except Exception as error:  # a template may fail in any way
            raise Unusable(f"the chat template refuses it ({first_line(error)})") from None
        return "".join(blocks), spans

    def fitted(self, messages: list[Message]) -> list[Message]:
        """In the form that this template prints rightly. One that it does not expect, it would garble or drop."""
        return [*map(self._fitted, messages)]

    def _fitted(self, message: Message) -> Message:
        content, fitted = message.get("content"), dict(message)
        if isinstance(content, list) and not self._takes_parts:
            fitted["content"] = "".join(texts_of(message))
        elif isinstance(content, str) and not self.takes_strings:
            fitted["content"] = [{"type": "text", "text": content}]
        if given := [message[key] for key in REASONING_KEYS if key in message]:  # templates read either name
            fitted["reasoning_content"] = given[0]
            fitted.setdefault("thinking", given[0])
        if "tool_calls" in message:
            fitted["tool_calls"] = [
                call | {"function": self._fitted_call(call["function"])}
                if "function" in call
                else self._fitted_call(call)
                for call in message["tool_calls"]
            ]
        return fitted

    def _fitted_call(self, function: dict[str, Any]) -> dict[str, Any]:
        arguments = function.get("arguments")
        if isinstance(arguments, str) and not self._takes_arguments_as_text:
            with suppress(ValueError):
                return function | {"arguments": _parse_arguments(arguments)}
        if isinstance(arguments, dict) and self._takes_arguments_as_text and not self._takes_arguments_as_data:
            return function | {"arguments": json.dumps(arguments, ensure_ascii=False)}
        return function

    @cached_property
    def takes_strings(self) -> bool:
        return "Some words" in self._tried("Some words") or not self._takes_parts

    @cached_property
    def _takes_parts(self) -> bool:
        text = self._tried([{"type": "text", "text": "Some words"}])
        return text.count("Some words") >= 2 and not re.search("""text["']: """, text)

    @cached_property
    def _takes_arguments_as_text(self) -> bool:
        return _ARGUMENTS in self._tried("Some words", call_of(_ARGUMENTS))

    @cached_property
    def _takes_arguments_as_data(self) -> bool:
        return "here" in (text := self._tried("Some words", call_of(json.loads(_ARGUMENTS)))) and "'here'" not in text

    def _tried(self, content: Any, reply: Message | None = None) -> str:
        with suppress(Unusable):
            return self.render(
                [{"role": "user", "content": content}, reply or {"role": "assistant", "content": content}], {}
            )
        return ""


def _parse_arguments(text: str) -> Any:
    try:
        arguments = json.loads(text)
    except RecursionError:
        raise Unusable(TOO_DEEP) from None
    if nests_deeper_than(arguments, MAX_VALUE_DEPTH):
        raise Unusable(TOO_DEEP)
    return arguments
