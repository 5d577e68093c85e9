"""A chat template, run by transformers' own function, and so in its sandbox."""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import datetime
from functools import cached_property, partial
from typing import Any

from tokprep.chat.conversation import REASONING_KEYS, Message, Span, Unusable, texts_of
from tokprep.errors import TokprepError, first_line

_TAG = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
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


class Template:
    def __init__(self, source: str, special_tokens: Mapping[str, str], date: str | None) -> None:
        from jinja2 import TemplateSyntaxError
        from transformers.utils.chat_template_utils import _compile_jinja_template

        self.has_tags = bool(_TAG.search(source))
        try:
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
                return function | {"arguments": json.loads(arguments)}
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
