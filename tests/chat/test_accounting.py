"""Every part of a conversation is in the text or is named, and the mask covers what the model says and nothing else."""

import random
import re
from collections import Counter

import pytest

from tests.chat.talk import reply, user
from tests.chat.test_templates import renderer_of
from tokprep import TokprepError
from tokprep.chat.records import Unusable, read_conversation

PROMPT = "{% if add_generation_prompt %}<assistant>{% endif %}"
CALLS = "{% for c in m.tool_calls %}<call>{{ c.function.name }} {{ c.function.arguments | tojson }}{% endfor %}"


def turns(body="{{ m.content }}", end="</turn>", header="<{{ m.role }}>", only="true"):
    return f"{{% for m in messages if {only} %}}{header}{body}{end}{{% endfor %}}"


def call(name="tide", **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


PLAIN = turns() + PROMPT
CALLING = turns("{{ m.content }}" + CALLS) + PROMPT
QUESTION = user("Low tide?")
RESULT = {"role": "tool", "content": "12:00"}
SYSTEM = {"role": "system", "content": "Be brief."}
EXCHANGE = [QUESTION, reply("At noon.")]
TOOL_USE = [QUESTION, reply("", tool_calls=[call(port="north")]), RESULT, reply("At noon.")]
TOOLS = [{"type": "function", "function": {"name": "tide"}}]


def rendered(template, messages, *, trains_all=False, closes=False, renderer=None, **parts):
    """Return the text with ⟦brackets⟧ around what is trained, and the notes."""
    conversation = read_conversation({"messages": messages, **parts}, [], last_reply_only=False)
    conversation.closes_last_reply = closes
    notes = (renderer or renderer_of(template)).render(conversation, trains_all=trains_all)
    text, edges, _ = conversation.rendered
    for index, edge in reversed(list(enumerate(edges))):
        text = text[:edge] + "⟦⟧"[index % 2].encode() + text[edge:]
    return text.decode(), [note.text for note in notes]


FIRST_CALL_ONLY = CALLING.replace("m.tool_calls", "(m.tool_calls or [])[:1]")
LOSSES = {
    "a call": (PLAIN, TOOL_USE, "tool calls of message 2"),
    "a call that the words mention": (
        PLAIN,
        [QUESTION, reply("I ask tide for north.", tool_calls=[call(port="north")])],
        "tool calls of message 2",
    ),
    "a second, equal call": (
        FIRST_CALL_ONLY,
        [QUESTION, reply("", tool_calls=[call()] * 2)],
        "tool calls of message 2",
    ),
    "arguments": (CALLING.replace("c.function.arguments | tojson", "''"), TOOL_USE, "tool calls of message 2"),
    "words beside a call": (
        turns("{{ '' if m.tool_calls else m.content }}" + CALLS),
        [QUESTION, reply("a", tool_calls=[call()]), RESULT, reply("At noon.")],
        "words of message 2",
    ),
    "a result that the reply quotes": (
        turns("{{ m.content }}" + CALLS, only="m.role != 'tool'"),
        [*TOOL_USE[:2], RESULT | {"content": "Low water is at noon."}, reply("Low water is at noon.")],
        "tool results of message 3",
    ),
    "the start of a reply": (
        turns("{{ m.content.split('|')[-1] }}"),
        [QUESTION, reply("So|noon")],
        "words of message 2",
    ),
    "the end of a question": (turns("{{ m.content[:20] }}"), [user("word " * 9), reply("Yes.")], "words of message 1"),
    "earlier turns": (turns().replace("in messages", "in messages[-2:]"), EXCHANGE * 2, "words of message 1"),
}


@pytest.mark.parametrize("trains_all", [False, True])
@pytest.mark.parametrize("loss", LOSSES)
def test_lost_words_calls_and_results_are_damage(loss, trains_all):
    template, messages, part = LOSSES[loss]
    with pytest.raises(Unusable, match=f"leaves out the {part}; set tokenizer.chat_template"):
        rendered(template, messages, trains_all=trains_all)


def test_a_lost_system_prompt_tool_list_or_reasoning_is_only_noted():
    messages = [
        SYSTEM,
        *TOOL_USE[:3],
        reply("At noon.", reasoning_content="Hm."),
        QUESTION,
        reply("<think>Ah.</think>So."),
    ]
    template = turns("{{ m.content.split('</think>')[-1] }}" + CALLS, only="m.role != 'system'")
    assert rendered(template, messages, tools=TOOLS)[1] == ["reasoning", "system prompt", "tools"]
    complete = "{{ tools | tojson }}" + turns("{{ m.reasoning_content }}{{ m.content }}" + CALLS) + PROMPT
    assert rendered(complete, messages, tools=TOOLS)[1] == []


def test_escaped_words_count_as_found():
    template = turns("{{ m.content | tojson if m.role == 'tool' else m.content }}" + CALLS) + PROMPT
    messages = [
        QUESTION,
        reply("", tool_calls=[call(say='"é"\n<b>')]),
        RESULT | {"content": 'a\n"b"'},
        reply("At noon."),
    ]
    assert rendered(template, messages)[0].endswith('<tool>"a\\n\\"b\\""</turn><assistant>⟦At noon.</turn>⟧')


def test_parts_become_a_text_for_a_role_whose_list_the_template_would_print():
    words = "m.content if m.role == 'tool' or m.content is string else m.content | map(attribute='text') | join"
    result = RESULT | {"content": [{"type": "text", "text": "12:00"}]}
    text, _ = rendered(turns(f"{{{{ {words} }}}}" + CALLS) + PROMPT, [*TOOL_USE[:2], result, TOOL_USE[3]])
    assert "<tool>12:00</turn>" in text


def test_tags_that_miss_a_call_are_damage():
    body = "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}{% endgeneration %}{% else %}{{ m.content }}"
    with pytest.raises(Unusable, match="puts the tool calls of message 2 outside of the reply"):
        rendered(turns(body + "{% endif %}" + CALLS), TOOL_USE)


def test_a_key_of_a_message_is_unused_unless_the_template_reads_it():
    messages = [QUESTION | {"id": 7, "mood": "calm"}, reply("At noon.")]
    assert rendered(turns("{{ m.mood }}{{ m.content }}") + PROMPT, messages)[1] == ["id (in messages)"]


CALL_TEXT = '<call>tide {"port": "north"}'
COUNTDOWN = turns(header="### {{ m.role | upper }} ({{ loop.revindex }} left)\n")


def tagged(reply_text):
    """Return a template whose tags enclose all that it writes for a reply."""
    others = "<{{ m.role }}>{{ m.content }}</turn>"
    body = f"{{% if m.role == 'assistant' %}}{{% generation %}}{reply_text}{{% endgeneration %}}{{% else %}}{others}"
    return turns(body + "{% endif %}", end="", header="")


def call_apart(prints_words):
    """Return a template that gives a reply's calls a turn of their own, before that of its words."""
    calls = "{% if m.tool_calls %}<assistant>" + CALLS + "</turn>{% endif %}"
    words = f"{{% if {prints_words} %}}<{{{{ m.role }}}}>{{{{ m.content or '' }}}}</turn>{{% endif %}}"
    return turns(calls + words, end="", header="") + PROMPT


TAGGED_HEADER = tagged("<assistant>{{ m.content }}" + CALLS + "</turn>") + PROMPT
THOUGHT = [QUESTION, reply("At noon.", thinking="Hm.")]
AFTER_CALL = "<tool>12:00</turn><assistant>⟦At noon.</turn>⟧"
EDGES = {
    "tags around the header": (TAGGED_HEADER, EXCHANGE * 2, "<user>Low tide?</turn><assistant>⟦At noon.</turn>⟧" * 2),
    "tags around the header, with a call": (
        TAGGED_HEADER,
        TOOL_USE,
        f"<user>Low tide?</turn><assistant>⟦{CALL_TEXT}</turn>⟧{AFTER_CALL}",
    ),
    "tags around the headers of consecutive replies": (
        TAGGED_HEADER,
        [*EXCHANGE, reply("Or so.")],
        "<user>Low tide?</turn><assistant>⟦At noon.</turn>⟧<assistant>⟦Or so.</turn>⟧",
    ),
    "tags around a header that reasoning changes": (
        tagged("<assistant>{{ '<think>' ~ m.thinking if m.thinking }}</think>{{ m.content }}</turn>")
        + PROMPT.replace("<assistant>", "<assistant></think>"),
        EXCHANGE + THOUGHT,
        "<user>Low tide?</turn><assistant></think>⟦At noon.</turn>⟧"
        "<user>Low tide?</turn><assistant>⟦<think>Hm.</think>At noon.</turn>⟧",
    ),
    "words in a turn after that of the call": (
        call_apart("m.content is not none"),
        [QUESTION, reply("I look.", tool_calls=[call(port="north")]), RESULT, reply("At noon.")],
        f"<user>Low tide?</turn><assistant>⟦{CALL_TEXT}</turn>⟧<assistant>⟦I look.</turn>⟧{AFTER_CALL}",
    ),
    "an empty turn after a call, unless its content is null": (
        call_apart("m.content is not none"),
        [QUESTION, reply(None, tool_calls=[call(port="north")]), RESULT, reply("At noon.")],
        f"<user>Low tide?</turn><assistant>⟦{CALL_TEXT}</turn>⟧{AFTER_CALL}",
    ),
    "an empty turn after every call": (
        call_apart("true"),
        TOOL_USE,
        f"<user>Low tide?</turn><assistant>⟦{CALL_TEXT}</turn>⟧<assistant></turn>{AFTER_CALL}",
    ),
    "a header that the model writes itself, after a token that does not stop it": (
        turns("{{ m.thinking ~ '</part><assistant>' if m.thinking }}{{ m.content }}") + PROMPT,
        [*THOUGHT, THOUGHT[1]],
        "<user>Low tide?</turn>" + "<assistant>⟦Hm.</part><assistant>At noon.</turn>⟧" * 2,
    ),
    "a result that is spaced by what follows": (
        turns("{{ m.content }}" + CALLS, end="{{ ' ' if m.role == 'tool' and not loop.last }}</turn>") + PROMPT,
        TOOL_USE,
        f"<user>Low tide?</turn><assistant>⟦{CALL_TEXT}</turn>⟧<tool>12:00 </turn><assistant>⟦At noon.</turn>⟧",
    ),
    "words after the result": (
        turns(
            "{{ '' if m.tool_calls else m.content }}" + CALLS,
            end="</turn>{{ loop.previtem.content ~ '</turn>' if m.role == 'tool' }}",
        )
        + PROMPT,
        [QUESTION, reply("I look.", tool_calls=[call(port="north")]), RESULT, reply("At noon.")],
        f"<user>Low tide?</turn><assistant>⟦{CALL_TEXT}</turn>⟧<tool>12:00</turn>⟦I look.</turn>⟧"
        "<assistant>⟦At noon.</turn>⟧",
    ),
    "a prompt that nobody asked for": (
        turns(header="<open><{{ m.role }}>{{ '<say>' if m.role == 'assistant' }}") + "<open><assistant><think>",
        EXCHANGE,
        "<open><user>Low tide?</turn><open><assistant><say>⟦At noon.</turn>⟧<open><assistant><think>",
    ),
    "a prompt that is indented differently": (
        turns(header="    {{ m.role | upper }}: ", end="</turn>{{ '\\n' }}")
        + PROMPT.replace("<assistant>", " ASSISTANT:\n"),
        EXCHANGE,
        "    USER: Low tide?</turn>\n    ASSISTANT: ⟦At noon.</turn>⟧\n",
    ),
    **{
        f"a header that counts, with the prompt {prompt!r}": (
            COUNTDOWN + PROMPT.replace("<assistant>", prompt),
            EXCHANGE * 2,
            "### USER (4 left)\nLow tide?</turn>### ASSISTANT (3 left)\n⟦At noon.</turn>⟧"
            "### USER (2 left)\nLow tide?</turn>### ASSISTANT (1 left)\n⟦At noon.</turn>⟧",
        )
        for prompt in ("", "### ASSISTANT (0 left)\n", "### ASSISTANT:\n")
    },
}


@pytest.mark.parametrize("edge", EDGES)
def test_the_edges_of_a_reply(edge):
    template, messages, text = EDGES[edge]
    renderer_of(template).check(needs_mask=True)
    assert rendered(template, messages) == (text, [])


@pytest.mark.parametrize(
    "template",
    [
        COUNTDOWN + PROMPT.replace("<assistant>", "### ASSISTANT"),
        turns(header="### {{ m.role }} {{ 'I' * loop.index }}: ") + PROMPT.replace("<assistant>", "### assistant:"),
    ],
)
def test_a_template_whose_header_cannot_be_told_from_the_reply_is_refused(template):
    with pytest.raises(TokprepError, match="The replies cannot be told from the rest"):
        renderer_of(template).check(needs_mask=True)


def test_plain_conversations_take_the_short_cut_if_the_tags_enclose_the_header(monkeypatch):
    monkeypatch.setattr("tokprep.chat.rendering.check_text", None)  # Only the longer way calls it.
    assert rendered(TAGGED_HEADER, [user("Où?"), reply("Là.")])[0] == "<user>Où?</turn><assistant>⟦Là.</turn>⟧"


def test_tags_around_whole_conversations_are_obeyed():
    template = turns(header="{% generation %}<{{ m.role }}>", end="</turn>{% endgeneration %}") + PROMPT
    assert rendered(template, EXCHANGE)[0] == "⟦<user>Low tide?</turn><assistant>At noon.</turn>⟧"


def test_a_template_that_needs_tools_is_probed_with_some():
    template = "{% for t in tools %}<offer>{{ t.function.name }}{% endfor %}" + CALLING
    assert renderer_of(template).check(needs_mask=True) == []
    expected = f"<offer>tide<user>Low tide?</turn><assistant>⟦{CALL_TEXT}</turn>⟧"
    expected += "<tool>12:00</turn><assistant>⟦At noon.</turn>⟧"
    assert rendered(template, TOOL_USE, tools=TOOLS) == (expected, [])
    assert rendered(template, TOOL_USE, tools=[{"name": "tide"}]) == (expected, [])


def test_an_open_last_reply_is_closed_with_the_token_that_would_follow():
    template = turns("{{ m.content }}" + CALLS, end="") + PROMPT
    assert rendered(template, EXCHANGE)[0] == "<user>Low tide?<assistant>⟦At noon.⟧"
    assert rendered(template, EXCHANGE, closes=True)[0] == "<user>Low tide?<assistant>⟦At noon.<user>⟧"
    assert rendered(template, TOOL_USE[:2], closes=True)[0] == f"<user>Low tide?<assistant>⟦{CALL_TEXT}<tool>⟧"
    assert rendered(CALLING, EXCHANGE, closes=True) == rendered(CALLING, EXCHANGE)


# Random templates and records. Each template has a twin that writes the brackets itself, which gives the right mask.

HEADERS = [
    "<|ROLE|>",
    "<|start|>ROLE\n",
    "<|start|><|ROLE|>",
    "### ROLE:\n",
    "[ROLE NUMBER] ",
    "<|ROLE|> turn NUMBER\n",
]
DROPPABLE = ["system prompt", "tools", "reasoning", "tool calls", "tool results", "words"]


def random_template(draw, dropped):
    header = draw.choice(HEADERS)
    number = draw.choice(["{{ loop.index }}", "{{ loop.revindex }}"])
    content = draw.choice(["m.content", "m.content | trim"])
    end = draw.choice(["<|end|>", "</s>", "<|done|><|end|>"])
    result_end = draw.choice(["", "{{ '\\n' if not loop.last }}", "</result>"])
    words = f"{{{{ {content} if not m.tool_calls }}}}" if "words" in dropped else f"{{{{ {content} }}}}"
    said = [
        "" if "reasoning" in dropped else "{{ '<think>' ~ m.thinking ~ '</think>' if m.thinking }}",
        words,
        "" if "tool calls" in dropped else CALLS,
    ]
    if draw.random() < 0.3:
        said[1], said[2] = said[2], said[1]
    body = (
        f"{{% if m.role == 'assistant' %}}⟦{''.join(said)}{end}⟧"
        f"{{% elif m.role == 'tool' %}}{{{{ m.content{draw.choice(['', ' | tojson'])} }}}}{result_end}<|end|>"
        f"{{% else %}}{{{{ {content} }}}}<|end|>{{% endif %}}"
    )
    skipped_roles = [role for role, part in (("system", "system prompt"), ("tool", "tool results")) if part in dropped]
    own_header = header.replace("ROLE", "{{ m.role }}").replace("NUMBER", number).replace("\n", "{{ '\\n' }}")
    prompt = header.replace("ROLE", "assistant").replace("NUMBER", "0").replace("\n", "{{ '\\n' }}")
    return (
        ("" if "tools" in dropped else "{{ tools | tojson if tools }}")
        + turns(body, draw.choice(["", "{{ '\\n' }}"]), own_header, f"m.role not in {skipped_roles}")
        + draw.choice([PROMPT.replace("<assistant>", prompt), prompt, ""])
    )


def random_record(draw):
    """Return a record, and the names of the droppable parts that it has."""

    def text():
        return draw.choice(["a", "user", "Hi", "tide", 'Say "é"\nthen stop.', f"Some longer words, {draw.random()}."])

    messages = [{"role": "system", "content": text()}] if draw.random() < 0.4 else []
    for _ in range(draw.randint(1, 3)):
        messages.append(user(text()))
        while draw.random() < 0.3:
            calls = [call(port=text(), day=draw.randint(1, 9)) for _ in range(draw.randint(1, 2))]
            messages.append(reply(draw.choice(["", text()]), tool_calls=calls))
            messages += [{"role": "tool", "content": text()} for _ in calls]
        messages.append(reply(text(), **({"thinking": f"Hm, {draw.random()}."} if draw.random() < 0.3 else {})))
    tools = TOOLS if draw.random() < 0.5 else []
    has_part = {
        "system prompt": messages[0]["role"] == "system",
        "tools": bool(tools),
        "reasoning": any("thinking" in message for message in messages),
        "tool calls": any("tool_calls" in message for message in messages),
        "tool results": any(message["role"] == "tool" for message in messages),
        "words": any("tool_calls" in message and message["content"] for message in messages),
    }
    return messages, tools, {part for part, is_there in has_part.items() if is_there}


def test_random_templates_lose_nothing_in_silence_and_train_only_replies():
    draw = random.Random(0)
    outcomes = Counter()
    for _ in range(120):
        dropped = {part for part in DROPPABLE if draw.random() < 0.2}
        bracketed = random_template(draw, dropped)
        renderer = renderer_of(re.sub("[⟦⟧]", "", bracketed))
        renderer.check(needs_mask=True)
        twin = renderer_of(bracketed)._templates["default"]
        for _ in range(10):
            messages, tools, parts = random_record(draw)
            lost = parts & dropped
            if fatal := lost & {"tool calls", "tool results", "words"}:
                with pytest.raises(Unusable, match=f"leaves out the ({'|'.join(fatal)}) of"):
                    rendered("", messages, renderer=renderer, tools=tools)
            else:
                expected = twin.render(messages, {"tools": tools})
                assert rendered("", messages, renderer=renderer, tools=tools) == (expected, sorted(lost)), bracketed
            outcomes["damaged" if fatal else "noted" if lost else "whole"] += 1
    assert min(outcomes[outcome] for outcome in ("damaged", "noted", "whole")) > 100
