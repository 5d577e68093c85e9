"""The shapes in which people keep conversations."""

import csv
import json
from pathlib import Path

import pytest

from tests.chat.talk import PLAIN, chat, plain_tokenizer, records, reply, shown_in, user
from tests.standin_hub import parquet_of
from tests.support import build, jsonl, manifest_of, texts_in, write
from tokprep import TokprepError
from tokprep.sources import Files, Hub

TALK = [user("a"), reply("b"), user("c"), reply("d")]
BOTH, LAST = "[user]a$[assistant]{b$}[user]c$[assistant]{d$}", "[user]a$[assistant]b$[user]c$[assistant]{d$}"
SHARED = [{"from": who, "value": text} for who, text in zip(["human", "gpt"] * 2, "abcd", strict=True)]
SHAPES = {
    "messages": ({"messages": TALK}, BOTH),
    "as text": ({"messages": json.dumps(TALK)}, BOTH),
    "parts": ({"messages": [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in TALK]}, BOTH),
    "weights": ({"messages": [TALK[0], TALK[1] | {"weight": 0}, TALK[2], TALK[3] | {"weight": 1}]}, LAST),
    "sharegpt": ({"conversations": SHARED, "system": "s"}, "[system]s$" + BOTH),
    "completion": ({"prompt": "a", "completion": "b"}, "[user]a$[assistant]{b$}"),
    "lists": ({"prompt": TALK[:3], "completion": TALK[3:]}, LAST),
    "alpaca": ({"instruction": "a", "input": "i", "output": "b"}, "[user]a\n\ni$[assistant]{b$}"),
    "history": ({"instruction": "c", "input": "", "output": "d", "history": [["a", "b"]]}, BOTH),
}
CALLING = PLAIN.replace(
    "{{ m.content }}", "{{ m.content }}{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}"
)


def shown(path, template=PLAIN, **settings):
    return shown_in(build(chat(path, **settings), tokenizer=plain_tokenizer(template), overwrite=True, workers=1))


@pytest.mark.thinned
@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_from_json_and_parquet(shape):
    record, text = SHAPES[shape]
    assert shown(write("a.jsonl", [record])) == shown(write("a.parquet", parquet_of([record]))) == [text]


def test_a_csv_the_hub_and_a_field_of_another_name(here):
    with open("a.csv", "w", newline="") as file:
        csv.writer(file).writerows([["id", "messages"], [1, json.dumps(TALK)]])
    assert shown("a.csv") == shown(write("b.jsonl", [{"chosen": TALK}]), text_key="chosen") == [BOTH]
    assert shown(write("c.jsonl", [{"q": "a", "r": "b"}]), text_key=["q", "r"]) == ["[user]a$[assistant]{b$}"]
    here.commit("a/b", {"train.parquet": parquet_of(records([TALK]))})
    assert shown_in(build(Hub(name="a/b", chat=True, train_on="last"), "hub", tokenizer=plain_tokenizer())) == [LAST]


def test_tool_calls_come_out_the_same_however_they_are_saved():
    def talk(arguments):
        call = {"function": {"name": "f", "arguments": arguments}}
        return [user("a"), reply(None, tool_calls=[call]), {"role": "tool", "content": "r"}, reply("b")]

    def text(key):
        return f'[user]a$[assistant]{{{{"name": "f", "arguments": {{"{key}": 1}}}}$}}[tool]r$[assistant]{{b$}}'

    talks = records([talk({"x": 1}), talk({"y": 1})])
    assert shown(write("a.jsonl", talks), CALLING) == [text("x"), text("y")]
    assert shown(write("a.parquet", parquet_of(talks)), CALLING) == [text("x"), text("y")]
    turns = {"human": "a", "function_call": '{"name": "f", "arguments": {"x": 1}}', "observation": "r", "gpt": "b"}
    shared = {"conversations": [{"from": who, "value": value} for who, value in turns.items()]}
    assert shown(write("b.jsonl", [*records([talk('{"x":1}')]), shared]), CALLING) == [text("x")] * 2


@pytest.mark.thinned
@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([{"role": "narrator", "content": "a"}], "message 1 has the role 'narrator'"),
        ([user([{"type": "image", "url": "u"}])], "message 1 has a part of the type 'image'"),
        ([user("a"), "b"], "message 2 is 'b', and not an object"),
        ([user("a"), reply(7)], "the content of message 2 is 7"),
        ([user("a"), reply("", tool_calls=["f"])], "a tool call of message 2 does not name"),
        ([user("no"), reply("b")], r"the chat template refuses it \(not that\)"),
        ("a, b", "messages is the text 'a, b', which is not JSON"),
    ],
)
def test_a_bad_record_is_damage(messages, cause):
    path = write("a.jsonl", records([TALK, messages]))
    template = "{% if messages[0].content == 'no' %}{{ raise_exception('not that') }}{% endif %}" + PLAIN
    with pytest.raises(TokprepError, match=f"a.jsonl, line 2: {cause}"):
        shown(path, template)
    assert shown(path, template, on_error="skip") == [BOTH]
    assert manifest_of("out")["skipped"]["damaged"] == 1


def test_invalid_text_is_damage_or_replaced():
    path = write("a.jsonl", jsonl(records([TALK])).replace(b'"b"', b'"\xff"'))
    with pytest.raises(TokprepError, match="invalid UTF-8"):
        shown(path)
    assert shown(path, on_error="replace") == [BOTH.replace("b", "\ufffd".encode().decode("latin-1"))]


def test_what_has_nothing_to_train_on_is_counted():
    assert shown(write("a.jsonl", records([[user("a")], TALK, None, []]))) == [BOTH]
    skipped = manifest_of("out")["skipped"]
    assert (skipped["untrained"], skipped["null"], skipped["empty"]) == (1, 1, 1)


@pytest.mark.parametrize("shape", ["messages", "sharegpt", "completion", "alpaca"])
def test_without_the_key_the_message_names_it(shape):
    with pytest.raises(TokprepError, match=r"set source\.chat=true"):
        build(write("a.jsonl", [SHAPES[shape][0]]))


@pytest.mark.parametrize("save", [jsonl, parquet_of])
def test_messages_as_plain_text_still_work_with_a_warning(save):
    folder = build(
        Files(path=write(f"a.{save.__name__.removesuffix('_of')}", save(records([TALK] * 2))), text_key="messages")
    )
    assert texts_in(folder) == ["a\nb\nc\nd"] * 2
    assert "set source.chat=true" in manifest_of(folder)["warnings"][-1]


@pytest.mark.thinned
@pytest.mark.parametrize("depth", [150, 990])
@pytest.mark.parametrize("where", ["arguments", "arguments as text", "tools", "chat_template_kwargs"])
def test_a_deeply_nested_value_is_damage(where, depth):
    def record(depth):
        call = {"function": {"name": "f", "arguments": "VALUE" if "arguments" in where else {}}}
        more = {"tools": {"tools": ["VALUE"]}, "chat_template_kwargs": {"chat_template_kwargs": "VALUE"}}
        line = json.dumps({"messages": [user("a <|endoftext|>"), reply("b", tool_calls=[call])], **more.get(where, {})})
        value = '{"a":' * depth + "1" + "}" * depth
        return line.replace('"VALUE"', json.dumps(value) if where == "arguments as text" else value) + "\n"

    path = write("a.jsonl", (record(depth) + record(90)).encode())
    assert len(shown(path, CALLING, on_error="skip")) == 1
    assert manifest_of("out")["skipped"]["damaged"] == 1
    assert "nested over 100 levels deep" in Path("out/skipped.log").read_text()
