"""Gives each conversation its text and its trained spans.

This runs as records are read, so that a conversation which the template refuses, or loses a part of, counts as a
damaged record. `encode.py` tokenizes the result later, after the transforms.
"""

import json
import re
from bisect import bisect_left
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from operator import itemgetter
from typing import Any

from tokprep.chat.accounting import check_mask, check_text
from tokprep.chat.frames import Frame
from tokprep.chat.locating import unused_character
from tokprep.chat.records import STANDARD_KEYS, Conversation, Message, Rendered, Unusable, map_strings
from tokprep.chat.reply_spans import ReplyFinder, byte_offsets, merged
from tokprep.chat.template import ChatSettings, Span, Template, Watchdog, make_message
from tokprep.chat.turn_format import TurnFormat
from tokprep.errors import TokprepError
from tokprep.inputs import LEFT_OUT, UNUSED, Note, Records
from tokprep.tables import Status

_role_of = itemgetter("role")


class Renderer:
    """Gives conversations their text, and the spans of it that are trained."""

    def __init__(self, settings: ChatSettings, date: str | None) -> None:
        self._settings = settings
        self._watchdog = Watchdog(settings.name)
        self._templates = {
            name: Template(settings.templates[name], settings.special_tokens, date, self._watchdog)
            for name in ("default", "tool_use")
            if name in settings.templates
        }
        self._cached_turn_format = lru_cache(64)(self._learn_turn_format)
        self._cached_frame = lru_cache(1024)(self._learn_frame)

    def check(self, *, needs_mask: bool, closes_last_reply: bool = False) -> list[str]:
        """Try the templates before a job starts, and return warnings. One that cannot work is refused."""
        template = self._templates["default"]
        with self._watchdog.watching(), suppress(Unusable):
            messages = [make_message("user", "Hello."), make_message("assistant", "Hello.")]
            template.render(template.adapt(messages), template.required_variables)

        warnings = []
        if missing := self._settings.missing_tokens:
            warnings.append(
                f"The chat template writes {', '.join(missing)}, which the tokenizer takes for plain text. If they are "
                f"meant as tokens, add them with 'tokenizer.extra_tokens=[{','.join(missing)}]'."
            )
        try:
            with self._watchdog.watching():
                turn_format = self._turn_format(template, {})
        except Unusable as error:
            if template.has_exact_tags or not needs_mask:
                return warnings
            raise TokprepError(
                f"The replies cannot be told from the rest, as {error}. Set tokenizer.chat_template to a copy with "
                "{% generation %} and {% endgeneration %} around each reply, or set source.train_on=all."
            ) from None
        if turn_format.is_open_ended and not closes_last_reply:
            which = "the last reply of a conversation" if turn_format.closings else "a reply"
            warning = f"The chat template has no token to end {which}, so the model will not learn to stop there."
            if end := turn_format.missing_end(after_call=False).strip():
                warning += f" To append {end} to the last reply, set source.close_last_reply=true."
            else:
                warning += " Set tokenizer.chat_template to one that ends each reply."
            warnings.append(warning)
        return warnings

    def render_batch(self, records: Records, *, trains_all: bool) -> None:
        """Render the conversations of a batch. One that is unusable, or lacks a reply to train on, is skipped."""
        with self._watchdog.watching():
            self._render_block(records, trains_all=trains_all)

    def _render_block(self, records: Records, *, trains_all: bool) -> None:
        for index, conversation in enumerate(records.texts):
            if not (isinstance(conversation, Conversation) and conversation):
                continue
            if conversation.has_empty_reply:
                records.texts[index] = b""
                records.skips[index] = Status.EMPTY, ""
                continue
            self._watchdog.conversation = conversation
            try:
                notes = self.render(conversation, trains_all=trains_all)
            except Unusable as error:
                records.texts[index] = b""
                records.skips[index] = Status.DAMAGED, str(error)
                continue
            if not conversation.rendered.trained:
                records.texts[index] = b""
                records.skips[index] = Status.UNTRAINED, ""
            elif notes:
                records.notes += [(index, note) for note in notes]

    def render(self, conversation: Conversation, *, trains_all: bool) -> list[Note]:
        """Set `conversation.rendered`, and return notes on what the text lacks. The messages are then deleted."""
        messages = conversation.messages
        variables = conversation.variables

        # Marks around each control token that a message quotes tell it apart from those that the template writes.
        mark = ""
        conversation.has_special_text = self._has_control_token(conversation)
        if conversation.has_special_text and self._settings.keeps_special_text:
            mark = unused_character(conversation.decode())
            add_marks = partial(self._control_token.sub, rf"{mark}\g<0>{mark}")
            messages, variables = map_strings([messages, variables], add_marks)

        template = self._templates["tool_use" if "tools" in variables and "tool_use" in self._templates else "default"]
        if not (conversation.plain_texts and template.takes_strings):
            messages = template.adapt(messages)
            variables = template.adapt_variables(variables)
        text, tagged_spans = template.render_with_tags(messages, variables)
        is_trained = [False] * len(messages) if trains_all else conversation.is_trained

        rendered = None
        notes = []
        if conversation.plain_texts and not (mark or conversation.closes_last_reply):
            frame = self._cached_frame(template, tuple(map(_role_of, messages)), tuple(is_trained))
            rendered = frame and frame.fill(conversation, text, tagged_spans)
        if not rendered:
            get_turn_format = partial(self._turn_format, template, variables)
            finder = ReplyFinder(template, get_turn_format, messages, variables, text, tagged_spans)
            notes = [Note(LEFT_OUT, part) for part in sorted(check_text(finder))]
            notes += [Note(UNUSED, f"{key} (in messages)") for key in _unread_keys(conversation.messages, template)]
            spans = _trained_spans(finder, is_trained)
            if conversation.closes_last_reply and messages[-1]["role"] == "assistant":
                text, spans = _with_closed_reply(finder, spans, is_trained=is_trained[-1])
            rendered = self._in_bytes(text, spans, mark)

        conversation.rendered = rendered._replace(trained=[0, len(rendered.text)]) if trains_all else rendered
        del conversation.messages, conversation.variables, conversation.plain_texts  # A chunk holds thousands.
        return notes

    def _turn_format(self, template: Template, variables: dict[str, Any]) -> TurnFormat:
        """Return a template's turn format. A variable such as `enable_thinking` may change it, and the tools do not."""
        options = {key: value for key, value in variables.items() if key not in ("tools", "documents")}
        return self._cached_turn_format(template, json.dumps(options) if options else "{}")

    def _learn_turn_format(self, template: Template, options_json: str) -> TurnFormat:
        options = json.loads(options_json)
        turn_format = TurnFormat(template, options, self._settings.added_tokens)
        if not template.has_tags:
            _check_edges(template, turn_format, template.required_variables | options)
        return turn_format

    def _learn_frame(self, template: Template, roles: tuple[str, ...], is_trained: tuple[bool, ...]) -> Frame | None:
        return Frame.learn(template, partial(self._turn_format, template, {}), roles, is_trained)

    def _in_bytes(self, text: str, trained_spans: list[Span], mark: str) -> Rendered:
        """Take the marks out of a text, encode it as UTF-8, and convert its spans from characters to bytes."""
        trained = [edge for start, stop in trained_spans if start < stop for edge in (start, stop)]
        literal = []
        if mark:
            quoted_tokens = re.finditer(f"{mark}(?:{self._control_token.pattern}){mark}", text)
            literal = [edge for match in quoted_tokens for edge in match.span()]
            # Each edge moves left by the number of marks before it.
            marks = [match.start() for match in re.finditer(mark, text)]
            trained = [edge - bisect_left(marks, edge) for edge in trained]
            literal = [edge - bisect_left(marks, edge) for edge in literal]
            text = text.replace(mark, "")
        try:
            return Rendered(text.encode(), byte_offsets(text, trained), byte_offsets(text, literal))
        except UnicodeEncodeError:
            raise Unusable("the chat template makes a lone surrogate of it") from None

    def _has_control_token(self, text: bytes) -> bool:
        # Looking for one byte is many times as fast as the pattern.
        return any(map(text.__contains__, self._first_bytes)) and bool(self._encoded_control_token.search(text))

    @cached_property
    def _first_bytes(self) -> set[int]:
        return {token.encode()[0] for token in self._settings.control_tokens}

    @cached_property
    def _control_token(self) -> re.Pattern[str]:
        tokens = sorted(self._settings.control_tokens, key=len, reverse=True)
        return re.compile("|".join(map(re.escape, tokens)) or "(?!)")  # The second pattern never matches.

    @cached_property
    def _encoded_control_token(self) -> re.Pattern[bytes]:
        return re.compile(self._control_token.pattern.encode())


def _trained_spans(finder: ReplyFinder, is_trained: list[bool]) -> list[Span]:
    """Return the sorted spans of the trained replies, having checked that they hold all that the model says."""
    if finder.template.has_exact_tags and all(is_trained[index] for run in finder.runs for index in run):
        for run in finder.runs:
            check_mask(finder, run, finder.tagged_spans_in(finder.surroundings(run)))
        return merged(finder.tagged_spans)

    spans = []
    for run in finder.runs:
        if trained := [index for index in run if is_trained[index]]:
            run_spans = finder.spans(run, is_trained)
            check_mask(finder, trained, run_spans)
            spans += run_spans
    return merged(spans)


def _with_closed_reply(finder: ReplyFinder, spans: list[Span], *, is_trained: bool) -> tuple[str, list[Span]]:
    """Append the token that ends a turn if the template leaves the last reply open. Return the text and its spans."""
    turn_format = finder.get_turn_format()
    if not turn_format.is_open_ended:
        return finder.text, spans
    text = finder.text + turn_format.missing_end(after_call="tool_calls" in finder.messages[-1])
    if is_trained and spans:
        spans = [*spans[:-1], (spans[-1][0], len(text))]
    return text, spans


def _unread_keys(messages: list[Message], template: Template) -> list[str]:
    """Return the keys of messages that neither tokprep knows, nor the template mentions."""
    keys = {key for message in messages for key in message} - STANDARD_KEYS
    return sorted(key[:40] for key in keys if not re.search(rf"""[.'"]{re.escape(key)}\b""", template.source))


def _check_edges(template: Template, turn_format: TurnFormat, variables: dict[str, Any]) -> None:
    """Raise `Unusable` if what is trained around a reply's words depends on the number of turns.

    Such text is a header's, and not the model's. The last reply may differ from the others, as it often does.
    """
    around_earlier: set[str] = set()
    around_last: set[str] = set()
    for exchanges in (1, 2, 3):
        roles = ("user", "assistant") * exchanges
        messages = template.adapt([make_message(role, f"Message{index}Words") for index, role in enumerate(roles)])
        finder = ReplyFinder(
            template, lambda: turn_format, messages, variables, template.render(messages, variables), []
        )
        spans = _trained_spans(finder, [role == "assistant" for role in roles])
        *earlier, last = (re.sub(r"Message\dWords|\s", "", finder.text[start:stop]) for start, stop in spans)
        around_earlier.update(earlier)
        around_last.add(last)
    if len(around_earlier) > 1 or len(around_last) > 1:
        raise Unusable("what the chat template writes around them changes from turn to turn")
