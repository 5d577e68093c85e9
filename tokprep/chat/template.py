"""Loads a tokenizer's chat template, and renders conversations with it.

transformers' own function compiles the template, so it runs in the same sandbox as in `apply_chat_template`, and gives
the same text.
"""

import json
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any

import msgspec

from tokprep.chat.cpu_timer import cpu_timer
from tokprep.chat.records import REASONING_KEYS, TOO_DEEP, Conversation, Message, Unusable, as_tool, texts_of
from tokprep.chat.sandbox import compile_template
from tokprep.errors import TokprepError, few, first_line
from tokprep.hashing import fingerprint
from tokprep.storage.nesting import MAX_VALUE_DEPTH, nests_deeper_than
from tokprep.tokenization.resolved import Resolved
from tokprep.tokenization.tokenizer import chat_templates_in

Span = tuple[int, int]
"""The start and the end of a part of a text, in characters."""

PROBE_TOOL = "look_up"
PROBE_CALL_ID = "call00001"  # Some templates insist on nine characters.
_PROBE_FUNCTION = {
    "name": "find_out",
    "description": "Finds out.",
    "parameters": {
        "type": "object",
        "properties": {"topic": {"type": "string", "description": "What about."}},
        "required": ["topic"],
    },
}
_PROBE_WORDS = "Some words"
_PROBE_REPLY = "Other words"
_PROBE_ARGUMENTS = '{"place":  "here"}'  # The two spaces stay only if a template prints the string as it is.

_LOOKS_LIKE_A_TOKEN = re.compile(r"<[|｜][^<>\s'\"]+[|｜]>")
_GENERATION_TAG = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")

_MAX_SECONDS = 5
_MAX_BYTES = 512 << 20
_CHECK_EVERY_SECONDS = 0.05


class _AddedToken(msgspec.Struct):
    content: str


class _TokenizerJson(msgspec.Struct):
    added_tokens: list[_AddedToken] = []


@dataclass(frozen=True)
class ChatSettings:
    """The parts of a tokenizer that matter for conversations."""

    templates: dict[str, str]  # The Jinja sources, by name, such as "default" and "tool_use".
    special_tokens: dict[str, str]  # By the names that a template uses, such as "eos_token".
    added_tokens: list[str]
    control_tokens: list[str]  # The special tokens, and those of `tokenizer.extra_tokens` that the template writes.
    keeps_special_text: bool  # Whether a control token that a message quotes is encoded as plain text.
    name: str = "the tokenizer"  # Where the templates come from, for messages.

    @classmethod
    def of(cls, tokenizer: Resolved) -> "ChatSettings":
        """Read the settings from a tokenizer's saved files. One without a default chat template is refused."""
        templates = chat_templates_in(tokenizer.folder)
        if "default" not in templates:
            problem = "has no chat template"
            if templates:
                problem = f"has no default among its chat templates ({few(templates)})"
            raise TokprepError(
                f"The tokenizer {problem}, and source.chat needs one. Set "
                "tokenizer.chat_template to a file, or to a tokenizer that has one; or name a chat model's tokenizer."
            )

        facts = tokenizer.facts
        config = json.loads((tokenizer.folder / "tokenizer_config.json").read_bytes())
        path = tokenizer.folder / "tokenizer.json"
        definition = msgspec.json.decode(path.read_bytes() if path.exists() else b"{}", type=_TokenizerJson)
        added_tokens = [token.content for token in definition.added_tokens] + facts.special_tokens
        extra_tokens_in_use = [token for token in facts.extra_tokens if token in templates["default"]]
        return cls(
            templates=templates,
            special_tokens={key: text for key, text in config.items() if key.endswith("_token") and type(text) is str},
            added_tokens=list(dict.fromkeys(added_tokens)),
            control_tokens=facts.special_tokens + extra_tokens_in_use,
            keeps_special_text=facts.split_special_tokens,
            name=tokenizer.template_name or str(tokenizer.folder),
        )

    @property
    def fingerprint(self) -> str:
        """A hash by which a resumed job notices that the templates have changed."""
        return fingerprint([self.templates, self.special_tokens])

    @property
    def tells_the_date(self) -> bool:
        """Whether a template prints the current date."""
        return any("strftime_now" in source for source in self.templates.values())

    @property
    def missing_tokens(self) -> list[str]:
        """Up to eight strings such as `<|user|>` that the template writes, and that the tokenizer has no token for."""
        written = set(_LOOKS_LIKE_A_TOKEN.findall(self.templates["default"]))
        return sorted(written.difference(self.added_tokens))[:8]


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
        self._watched: object = None  # What `conversation` was at the last check.
        self._start_seconds = 0.0
        self._start_bytes = 0

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Apply the limits within this block. They start afresh whenever `conversation` is set to another."""
        self.conversation = None
        self._watched = object()  # It differs from anything, so the first check starts the clock.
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
        message_count = len(conversation.is_trained) if conversation else 0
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
    """One compiled chat template.

    Templates differ in the form of message that they expect. The properties that begin with `takes` find that out by
    rendering made-up messages, and `adapt` converts real ones.
    """

    def __init__(self, source: str, special_tokens: Mapping[str, str], date: str | None, watchdog: Watchdog) -> None:
        """Compile a chat template. If it asks for the current time, it gets the day `date`, in ISO format."""
        from jinja2 import TemplateSyntaxError

        try:
            with watchdog.watching():  # Jinja works out constant expressions as it compiles.
                self._compiled = compile_template(source)
        except TemplateSyntaxError as error:
            raise TokprepError(
                f"The chat template is not valid Jinja, in line {error.lineno}: {first_line(error)}. "
                "Fix that line, or set tokenizer.chat_template to another template."
            ) from None

        self.source = source
        self.has_tags = bool(_GENERATION_TAG.search(source))  # Whether it marks its replies with {% generation %}.
        self.eos_token = special_tokens.get("eos_token")
        self._default_variables: dict[str, Any] = {"tools": None, "documents": None, **special_tokens}
        if date:
            self._default_variables["strftime_now"] = datetime.fromisoformat(date).strftime

    def render(self, messages: list[Message], variables: Mapping[str, Any], *, add_prompt: bool = False) -> str:
        """Render messages that have been through `adapt`. With `add_prompt`, the text ends where a reply starts."""
        return self.render_with_tags(messages, variables, add_prompt=add_prompt)[0]

    def render_with_tags(
        self, messages: list[Message], variables: Mapping[str, Any], *, add_prompt: bool = False
    ) -> tuple[str, list[Span]]:
        """Do as `render` does, and also return the spans that lie between `{% generation %}` tags."""
        context = {**self._default_variables, **variables, "messages": messages, "add_generation_prompt": add_prompt}
        blocks: list[str] = []
        spans: list[Span] = []
        try:
            if not self.has_tags:
                return self._compiled.render(context), spans
            with self._compiled.environment.activate_tracker(blocks, spans):
                blocks.extend(self._compiled.generate(context))
        except MemoryError:
            raise
        except Exception as error:  # A template may fail in any way.
            lacks_tools = context["tools"] is None and "'NoneType' object is not iterable" in str(error)
            hint = ", perhaps as it has no tools" if lacks_tools else ""
            raise Unusable(f"the chat template refuses it ({first_line(error)}){hint}") from None
        return "".join(blocks), spans

    def adapt(self, messages: list[Message]) -> list[Message]:
        """Convert messages to the form that this template expects. It would garble or drop any other."""
        return [self._adapt_message(message) for message in messages]

    def adapt_variables(self, variables: dict[str, Any]) -> dict[str, Any]:
        """Wrap each tool that is a bare function as OpenAI does, if this template reads only that form."""
        if "tools" not in variables or self._takes_bare_functions:
            return variables
        return variables | {"tools": [as_tool(tool) for tool in variables["tools"]]}

    @cached_property
    def required_variables(self) -> dict[str, Any]:
        """What made-up conversations have to be rendered with. Some templates fail without tools."""
        messages = [make_message("user", _PROBE_WORDS), make_message("assistant", _PROBE_WORDS)]
        with_tools = {"tools": [as_tool(_PROBE_FUNCTION)]}
        needs_tools = not self._try(messages, {}) and self._try(messages, with_tools)
        return with_tools if needs_tools else {}

    @cached_property
    def has_exact_tags(self) -> bool:
        """Whether the template has `{% generation %}` tags that leave out a reply's header, and so give the mask."""
        return self.has_tags and not self._tags_include_header()

    def _tags_include_header(self) -> bool:
        """Tell whether the tags around a reply also enclose its header, which is a part of the prompt."""
        messages = self.adapt([make_message("user", _PROBE_WORDS), make_message("assistant", _PROBE_REPLY)])
        try:
            text, spans = self.render_with_tags(messages, self.required_variables)
            question = self.render(messages[:1], self.required_variables).rstrip()
            prompt = self.render(messages[:1], self.required_variables, add_prompt=True).rstrip()
        except Unusable:
            return False
        if not spans or prompt == question:
            return False
        start = spans[0][0]
        follows_question = text[:start].rstrip() == question
        return follows_question and bool(text[start:].partition(_PROBE_REPLY)[0].strip())

    def _adapt_message(self, message: Message) -> Message:
        adapted = dict(message)
        content = message.get("content")
        if isinstance(content, list) and message["role"] not in self._roles_with_parts:
            adapted["content"] = "".join(texts_of(message))
        elif isinstance(content, str) and not self.takes_strings and message["role"] in self._roles_with_parts:
            adapted["content"] = [{"type": "text", "text": content}]
        if reasoning := [message[key] for key in REASONING_KEYS if key in message]:  # Templates read either name.
            adapted["reasoning_content"] = reasoning[0]
            adapted.setdefault("thinking", reasoning[0])
        if "tool_calls" in message:
            adapted["tool_calls"] = [self._adapt_call(call) for call in message["tool_calls"]]
            if not content and self._takes_calls_with_null_content:
                adapted["content"] = None
        return adapted

    def _adapt_call(self, call: dict[str, Any]) -> dict[str, Any]:
        if "function" in call:
            return call | {"function": self._adapt_arguments(call["function"])}
        return self._adapt_arguments(call)

    def _adapt_arguments(self, function: dict[str, Any]) -> dict[str, Any]:
        """Return a called function with its arguments as JSON text or as a dict, whichever the template prints."""
        arguments = function.get("arguments")
        if isinstance(arguments, str) and not self._takes_arguments_as_text:
            with suppress(ValueError):
                return function | {"arguments": _parse_arguments(arguments)}
        if isinstance(arguments, dict) and self._takes_arguments_as_text and not self._takes_arguments_as_dict:
            return function | {"arguments": json.dumps(arguments, ensure_ascii=False)}
        return function

    @cached_property
    def takes_strings(self) -> bool:
        """Whether a message's content may be a plain string."""
        return _PROBE_WORDS in self._probe(_PROBE_WORDS) or not self._roles_with_parts

    @cached_property
    def _roles_with_parts(self) -> set[str]:
        """The roles whose content may be a list of parts. For a tool's result, many templates print the list itself."""
        parts = [{"type": "text", "text": _PROBE_WORDS}]

        def prints_words(text: str, times: int) -> bool:
            return text.count(_PROBE_WORDS) >= times and not re.search("""text["']: """, text)

        if not prints_words(self._probe(parts), 2):
            return set()
        question = make_message("user", parts)
        call: Message = probe_call({}) | {"content": [{"type": "text", "text": ""}]}
        conversations = {
            "system": [make_message("system", parts), question],
            "developer": [make_message("developer", parts), question],
            "tool": [question, call, make_message("tool", parts) | {"tool_call_id": PROBE_CALL_ID, "name": PROBE_TOOL}],
        }
        texts = {role: self._try(messages, self.required_variables) for role, messages in conversations.items()}
        return {"user", "assistant", *(role for role, text in texts.items() if prints_words(text, 2))}

    @cached_property
    def _takes_calls_with_null_content(self) -> bool:
        """Whether a call without words needs None as its content, because "" would be printed as a further turn."""
        end_of_turn = self._probe(_PROBE_WORDS).rpartition(_PROBE_WORDS)[2].strip()
        arguments = json.loads(_PROBE_ARGUMENTS) if self._takes_arguments_as_dict else _PROBE_ARGUMENTS
        with_empty = self._probe(_PROBE_WORDS, probe_call(arguments))
        with_null = self._probe(_PROBE_WORDS, probe_call(arguments) | {"content": None})
        has_more_turns = bool(end_of_turn) and with_empty.count(end_of_turn) > with_null.count(end_of_turn)
        return has_more_turns and PROBE_TOOL in with_empty and PROBE_TOOL in with_null

    @cached_property
    def _takes_arguments_as_text(self) -> bool:
        return _PROBE_ARGUMENTS in self._probe(_PROBE_WORDS, probe_call(_PROBE_ARGUMENTS))

    @cached_property
    def _takes_arguments_as_dict(self) -> bool:
        text = self._probe(_PROBE_WORDS, probe_call(json.loads(_PROBE_ARGUMENTS)))
        prints_python_syntax = "'here'" in text
        return "here" in text and not prints_python_syntax

    @cached_property
    def _takes_bare_functions(self) -> bool:
        question = self.adapt([make_message("user", _PROBE_WORDS)])
        return str(_PROBE_FUNCTION["description"]) in self._try(question, {"tools": [_PROBE_FUNCTION]})

    def _probe(self, content: Any, reply: Message | None = None) -> str:
        """Render a user's message and a reply, by default with the same content."""
        messages = [make_message("user", content), reply or make_message("assistant", content)]
        return self._try(messages, self.required_variables)

    def _try(self, messages: list[Message], variables: Mapping[str, Any]) -> str:
        """Render made-up messages. Return "" if the template refuses them."""
        try:
            return self.render(messages, variables)
        except Unusable:
            return ""


def make_message(role: str, content: Any) -> Message:
    return {"role": role, "content": content}


def probe_call(arguments: Any) -> Message:
    """Make up a reply that calls a tool."""
    call = {"id": PROBE_CALL_ID, "type": "function", "function": {"name": PROBE_TOOL, "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _parse_arguments(text: str) -> Any:
    try:
        arguments = json.loads(text)
    except RecursionError:
        raise Unusable(TOO_DEEP) from None
    if nests_deeper_than(arguments, MAX_VALUE_DEPTH):
        raise Unusable(TOO_DEEP)
    return arguments
