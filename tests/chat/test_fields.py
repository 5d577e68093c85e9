"""Every field of a record is used or named, and the advice about an unused one works when it is typed."""

import json
import os
import re
import shlex
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.chat.talk import PLAIN, chat, plain_tokenizer, records, reply, shown_in, user
from tests.chat.test_records import CALLING, shown
from tests.standin_hub import parquet_of
from tests.support import build, cli, jsonl, manifest_of, needs, slow, texts_in, write
from tokprep import TokprepError
from tokprep.sources import Files, Ingredient, InMemory, Mix
from tokprep.transforms import Fim, NearDedup

ONE = "[user]a$[assistant]{b$}"
LAST = "[user]a$[assistant]b$[user]c$[assistant]{d$}"
WITH_CALL = '[user]a$[assistant]{{"name": "f", "arguments": {"x": 1}}$}[tool]r$[assistant]{b$}'
CALL = {"name": "f", "arguments": '{"x": 1}'}
RESULT_AND_REPLY = [{"role": "function", "content": "r"}, reply("b")]


def parts(**texts):
    return [{"type": part_type, "value": text} for part_type, text in texts.items()]


def flagged(**flag):
    return {"messages": [user("a"), reply("b", **flag), user("c"), reply("d")]}


SHAPES = {
    "from and content": (
        {"conversations": [{"from": "human", "content": "a"}, {"role": "gpt", "value": "b"}]},
        {},
        ONE,
    ),
    "capitals": ({"Messages": [{"Role": "User", "Content": "a"}, {"FROM": "GPT", "Value": "b"}]}, {}, ONE),
    "Alpaca's capitals": ({"Instruction": "a", "Input": "i", "Output": "b"}, {}, ONE.replace("a$", "a\n\ni$")),
    "an older call": ({"messages": [user("a"), reply(None, function_call=CALL), *RESULT_AND_REPLY]}, {}, WITH_CALL),
    "parts with a value": (
        {
            "messages": [
                user(parts(text="a")),
                reply(parts(tool_call=json.dumps(CALL))),
                {"role": "tool", "content": parts(text="r")},
                reply(parts(text="b")),
            ]
        },
        {},
        WITH_CALL,
    ),
    **{key: (flagged(**{key: no}), {}, LAST) for key, no in (("loss", False), ("loss_weight", 0.0), ("masked", True))},
    "a dotted key": (
        {"body": {"messages": [user("a"), reply("b")], "system": "s"}},
        {"text_key": "body.messages"},
        "[system]s$" + ONE,
    ),
    "named fields": (
        {"q": "a", "r": "b", "meta": {"persona": "s"}},
        {"chat_fields": {"prompt": "q", "completion": "r", "system": "meta.persona"}},
        "[system]s$" + ONE,
    ),
    "a completion that repeats its prompt": (
        {"prompt": "c", "chosen": [user("a"), reply("b"), user("c"), reply("d")]},
        {"text_key": ["prompt", "chosen"]},
        LAST,
    ),
}


@pytest.mark.thinned
@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_is_read_whole_from_json_and_parquet(shape):
    record, settings, text = SHAPES[shape]
    paths = [write("a.jsonl", [record]), write("a.parquet", parquet_of([record]))]
    assert shown(paths, CALLING, **settings) == [text, text]
    assert not manifest_of("out")["warnings"] and "unused" not in manifest_of("out")["sources"][0]


@slow
def test_a_part_that_is_reasoning_goes_where_the_template_has_that():
    path = write("a.jsonl", records([[user("a"), reply(parts(reasoning="hm", text="b"))]]))
    template = PLAIN.replace(
        "{{ m.content }}", "{{ '<think>' ~ m.thinking ~ '</think>' if m.thinking }}{{ m.content }}"
    )
    assert shown(path, template) == ["[user]a$[assistant]{<think>hm</think>b$}"]


def test_arrows_json_type_as_datasets_writes_it():
    datasets = needs("datasets")
    messages = [
        user("a"),
        reply(None, tool_calls=[{"function": {"name": "f", "arguments": {"x": None}}}]),
        *RESULT_AND_REPLY,
    ]
    features = datasets.Features({"messages": datasets.List(datasets.Json())})
    dataset = datasets.Dataset.from_list(records([messages]), features=features)
    dataset.to_parquet("a.parquet")
    dataset.save_to_disk("saved")
    expected = WITH_CALL.replace("1", "null")
    assert shown("a.parquet", CALLING) == shown("saved", CALLING) == [expected]
    assert shown_in(build(InMemory(data=dataset, chat=True), "memory", tokenizer=plain_tokenizer(CALLING))) == [
        expected
    ]


def test_arrows_json_type_as_plain_text():
    values = pa.array(['"a\\nb"', '[{"text": "c"}, "d"]', None], pa.string()).cast(pa.json_())
    pq.write_table(pa.table({"text": values}), "a.parquet")
    assert texts_in(build(Files(path="a.parquet"))) == ["a\nb", "c\nd"]


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([{"role": "user", "utterance": "a"}], r"message 1 has no content \(found: role, utterance\)"),
        ([{"speaker": "user", "content": "a"}], r"message 1 has no role \(found: speaker, content\)"),
        ([user([{"type": "text", "body": "a"}])], r"a part of message 1 has no text \(found: type, body\)"),
        (str([user("a")]), "save it again with json.dumps"),
    ],
)
def test_words_under_an_unknown_key_are_damage(messages, cause):
    with pytest.raises(TokprepError, match=cause):
        shown(write("a.jsonl", records([messages])))


def test_an_empty_reply_is_skipped_and_counted():
    rows = [{"instruction": "a", "output": output} for output in ("", " \n", "b")]
    assert shown(write("a.jsonl", rows)) == [ONE]
    assert manifest_of("out")["skipped"]["empty"] == 2


def run(path, *settings, template=PLAIN):
    Path("template.jinja").write_text(template)
    common = ["source.chat=true", "tokenizer=bytes", "tokenizer.chat_template=template.jinja", "resources.workers=1"]
    return cli(f"source.path={path}", *common, "output_dir=out", "overwrite=true", *settings)


def advice_in(message):
    return shlex.split(re.findall(r"set ('source\.[^']*'|source\.[\w.=]*\w)", message)[0])


ANSWERS = {"chosen": {"from": "gpt", "value": "d"}, "rejected": {"from": "gpt", "value": "x"}}
STOPPED = {
    "whole conversations": (
        {"prompt": "a", "chosen": [user("a"), reply("b")], "rejected": [user("a"), reply("x")]},
        ONE,
    ),
    "texts": ({"question": "a", "chosen": "b", "rejected": "x"}, ONE),
    "after a history": ({"conversations": [user("a"), reply("b"), user("c")], **ANSWERS}, LAST),
}


@slow
@pytest.mark.thinned
@pytest.mark.parametrize("save", [jsonl, parquet_of])
@pytest.mark.parametrize("case", STOPPED)
def test_preference_pairs_stop_the_job_with_advice_that_works(case, save):
    record, text = STOPPED[case]
    path = write("a.jsonl" if save is jsonl else "a.parquet", save([record]))
    with pytest.raises(TokprepError, match="it is a preference pair") as error:
        shown(path)
    run(path, *advice_in(str(error.value)))
    assert shown_in("out") == [text]
    assert "rejected" in manifest_of("out")["sources"][0]["unused"]


WARNED = {
    "label": ([{"prompt": "a", "completion": text, "label": text == "b"} for text in "xb"], [], ONE),
    "context": (
        [{"instruction": "a", "context": "i", "response": "b"}],
        ["source.text_key=[instruction,response]"],
        ONE.replace("a$", "a\n\ni$"),
    ),
    "system_prompt": ([{"prompt": "a", "completion": "b", "system_prompt": "s"}], [], "[system]s$" + ONE),
    "response": ([{"messages": [user("a"), reply("b"), user("c")], "response": "d"}], [], LAST),
}


@slow
@pytest.mark.thinned
@pytest.mark.parametrize("field", WARNED)
def test_a_field_that_may_change_the_training_gets_advice_that_works(field):
    rows, settings, text = WARNED[field]
    path = write("a.parquet", parquet_of(rows))
    run(path, *settings)
    (warning,) = manifest_of("out")["warnings"]
    assert f"The field {field} is not used" in warning
    run(path, *settings, *advice_in(warning))
    assert (shown_in("out"), manifest_of("out")["warnings"]) == ([text], [])


@pytest.mark.parametrize("flag", [{"compute_loss": False}, {"weight": 0.5}])
def test_a_loss_flag_that_is_not_understood_is_warned_of(flag):
    shown(write("a.jsonl", [flagged(**flag)]))
    assert next(iter(flag)) in manifest_of("out")["warnings"][0]


@slow
@pytest.mark.thinned
@pytest.mark.parametrize("save", [jsonl, parquet_of])
def test_the_summary_and_the_plan_name_what_is_unused_or_left_out(save):
    system = {"role": "system", "content": "s"}
    talks = [[system, user("a") | {"sent": "noon"}, reply("b")]] * 3 + [[user("a"), reply("b")]]
    rows = [{"id": 7, "topic": "t", "lang": "en", "messages": talk} for talk in talks]
    path = write("a.jsonl" if save is jsonl else "a.parquet", save(rows))
    template = PLAIN.replace("in messages", "in messages if m.role != 'system'")
    for action, count in (("plan", "some conversations"), ("build", "3 of the conversations")):
        done = run(path, f"action={action}", "source.keep=[id]", "source.where=lang==en", template=template)
        printed = " ".join((done.stdout + done.stderr).split())
        assert "not used sent (in messages), topic" in printed
        assert f"leaves out the system prompt of {count}" in printed


@slow
def test_the_advice_for_an_open_last_reply_works():
    template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
    path = write("a.jsonl", records([[user("a"), reply("b")]]))
    run(path, template=template)
    (warning,) = manifest_of("out")["warnings"]
    run(path, *advice_in(warning), template=template)
    assert (shown_in("out"), manifest_of("out")["warnings"]) == (["<user>a<assistant>{b<user>}"], [])
    cli("action=verify", "output_dir=out")


def test_near_dedup_compares_what_is_said():
    rules = " ".join(f"Rule {number} is about berth {number * 7}." for number in range(200))
    talks = [[user(f"What of berth {number}?"), reply(f"It takes {number} boats.")] for number in (1, 2, 3, 3)]
    rows = [
        {"system": f"{rules} {index}", "tools": [{"about": rules}], "messages": talk}
        for index, talk in enumerate(talks)
    ]
    folder = build(chat(write("a.jsonl", rows)), tokenizer=plain_tokenizer(), transform=NearDedup())
    assert manifest_of(folder)["sources"][0]["removed"] == {"near_dedup": 1}


def test_fim_is_refused_for_conversations_before_anything_is_written():
    talks = chat(write("a.jsonl", records([[user("a"), reply("b")]])))
    code = Files(path=write("b.jsonl", ["x = 1"]))
    mix = Mix(sources={"talks": Ingredient(source=talks), "code": Ingredient(source=code)})
    for source, remedy in ((talks, "Leave it out"), (mix, "Set 'transform.fim.sources=[code]'")):
        with pytest.raises(TokprepError, match=f"fim would cut up conversations.*{re.escape(remedy)}"):
            build(source, tokenizer=plain_tokenizer(), transform=Fim())
        assert not Path("out").exists()


def test_an_earlier_releases_output_warns_and_is_not_repaired_with_another_mask(monkeypatch, caplog):
    path = Path(write("a.jsonl", [flagged(loss=1)]))
    with monkeypatch.context() as patch:
        patch.setattr("tokprep.output.compat.FORMAT_VERSION", 2)
        build(chat(path), tokenizer=plain_tokenizer())
    # That release trained a reply whatever this flag said. So it would have made the shard from this input.
    status = path.stat()
    path.write_bytes(jsonl([flagged(loss=0)]))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    Path("out/train_000000.npy").unlink()
    with pytest.raises(TokprepError, match="It was written by an earlier release"):
        build(chat(path), tokenizer=plain_tokenizer())
    assert "This output was begun by an earlier release" in caplog.text
