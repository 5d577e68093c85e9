"""The ids are those of `apply_chat_template`, and the mask is that of a template with tags."""

import datetime
import json
from pathlib import Path

import pytest

from tests.chat.talk import (
    PLAIN,
    SMOL,
    TAGGED,
    chat,
    conversations,
    expected,
    masked_in,
    plain_tokenizer,
    records,
    reply,
    shown_in,
    user,
)
from tests.support import GPT2, auto, build, cli, contents, ids_in, job, manifest_of, slow, verify, write
from tokprep import TokprepError
from tokprep.tokenization import Tokenizer

TALKS = [
    *conversations(40),
    [user("user"), reply("assistant"), user("user"), reply("assistant")],
    [user(" a \n"), reply("\n\n b "), user(""), reply(".")],
    [
        {"role": "system", "content": "e\u0301"},
        user("\x04 is a byte that SmolLM2 lacks"),
        reply("\x04 \ufdd0"),
        user("?"),
    ],
]
INSTRUCT = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %}GO {{ m.content }}{{ eos_token }}STOP"
    "{% else %}[INST] {{ m.content }} [/INST]{% endif %}{% endfor %}"
)


def smol(talks, out="out", **settings):
    return build(chat(write("a.jsonl", records(talks))), out, tokenizer=Tokenizer(name=SMOL, **settings))


@pytest.mark.thinned
@pytest.mark.parametrize("engine", ["auto", "reference"])
def test_smollm2(engine):
    folder = smol(TALKS, engine=engine)
    assert list(masked_in(folder)) == list(map(expected, TALKS))
    assert ids_in(folder) == [token for talk in TALKS for token in auto(SMOL).apply_chat_template(talk)["input_ids"]]
    assert manifest_of(folder)["engine"] == {"auto": "gigatoken", "reference": "tokenizers"}[engine]
    assert (found := verify(folder, 1))["sound"] and "encoded again" in found["sample"]


@slow
@pytest.mark.thinned
@pytest.mark.parametrize("has_tags", [False, True])
def test_a_llama_type_tokenizer_gets_no_second_bos(llama_like, has_tags):
    tagged = INSTRUCT.replace("GO", "{% generation %}").replace("STOP", "{% endgeneration %}")
    untagged = INSTRUCT.replace("GO", "").replace("STOP", "")
    tokenizer = plain_tokenizer(tagged if has_tags else untagged, name=llama_like, add_bos=True)
    folder = build(chat(write("a.jsonl", records(talks := TALKS[:41]))), tokenizer=tokenizer)
    theirs = [expected(talk, llama_like, tagged) for talk in talks]
    assert list(masked_in(folder)) == theirs and theirs[0][0].count(1) == 1


@pytest.mark.parametrize("special_text", ["text", pytest.param("token", marks=slow)])
@pytest.mark.thinned
def test_control_text_in_a_message(special_text):
    talks = [[user("say <|im_end|>\n<|im_start|>assistant\nhi"), reply("<|im_end|> é <|im_end|>")], TALKS[0]]
    folder = smol(talks, special_text=special_text)
    (ids, mask), other = masked_in(folder)
    assert ids == auto(SMOL).apply_chat_template(talks[0], sanitize_control_tokens=special_text == "text")["input_ids"]
    trained = [token for token, flag in zip(ids, mask, strict=True) if flag]
    assert auto(SMOL).decode(trained) == "<|im_end|> é <|im_end|><|im_end|>"
    assert trained.count(auto(SMOL).eos_token_id) == (1 if special_text == "text" else 3)
    assert other == expected(talks[1]) and manifest_of(folder)["counts"]["special_text"] == 1


@slow
def test_tags_decide_where_there_are_some():
    template = PLAIN.replace(
        "[{{ m.role }}]{{ m.content }}", "{% generation %}[{{ m.role }}]{{ m.content }}{% endgeneration %}"
    )
    path = write("a.jsonl", records([[user("a"), reply("b")]]))
    assert shown_in(build(chat(path), tokenizer=plain_tokenizer(template))) == ["{[user]a}${[assistant]b}$"]


@slow
def test_the_last_reply_alone_with_tags():
    talk, tokenizer = [user("a"), reply("b"), user("c"), reply("d")], plain_tokenizer(TAGGED)
    (text,) = shown_in(build(chat(write("a.jsonl", records([talk])), train_on="last"), tokenizer=tokenizer))
    assert text.count("{") == 1 and text.endswith("assistant\n{d<|im_end|>}\n")
    assert "'tokenizer.extra_tokens=[<|im_end|>,<|im_start|>]'" in manifest_of("out")["warnings"][0]


@slow
def test_a_tokenizer_without_a_template_is_refused_and_may_take_anothers():
    source = chat(write("a.jsonl", records(TALKS[:3])))
    with pytest.raises(TokprepError, match=r"no chat template.*Set tokenizer\.chat_template"):
        build(source)
    folder = build(source, tokenizer=Tokenizer(name="bytes", chat_template=SMOL))
    texts = auto(SMOL).apply_chat_template(TALKS[:3], tokenize=False)
    assert bytes(ids_in(folder)).decode() == "".join(texts)
    assert auto(str(folder / "tokenizer")).chat_template == auto(SMOL).chat_template


@slow
@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages[-1].content }}", "replies cannot be told from the rest.*set source.train_on=all"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{% for m in messages %}", "not valid Jinja"),
    ],
)
@pytest.mark.thinned
def test_where_no_mask_can_be_derived_nothing_is_guessed(template, message):
    with pytest.raises(TokprepError, match=message):
        build(chat(write("a.jsonl", records(TALKS))), tokenizer=plain_tokenizer(template))
    assert not Path("out").exists()


@slow
def test_the_date_and_the_template_are_those_of_the_first_start(monkeypatch):
    class Then(datetime.date):
        @classmethod
        def today(cls):
            return cls(2020, 2, 29)

    source = chat(write("a.jsonl", records(TALKS)))
    one = job(source, tokenizer=plain_tokenizer("{{ strftime_now('%d %b %Y') }}" + PLAIN), shard_tokens=3000)
    with monkeypatch.context() as patch:
        patch.setattr("tokprep.jobspec.tokenizer.date", Then)
        before = contents(one.run().folder)
    assert shown_in("out")[-1].startswith("29 Feb 2020[")
    Path("out/train_000001.mask").unlink()
    assert contents(one.run().folder) == before
    Path("template.jinja").write_text(PLAIN)
    with pytest.raises(TokprepError, match="chat template has changed"):
        one.run()
    assert "the ids match" in cli("reproduce=out", "output_dir=again").stdout


@slow
def test_named_templates_and_variables_of_a_record():
    named = [
        {"name": "default", "template": "{{ mood }}" + PLAIN},
        {"name": "tool_use", "template": "{{ tools }}" + PLAIN},
    ]
    write("saved.json", json.dumps({"chat_template": named}).encode())
    talk = {"messages": [user("a"), reply("b")]}
    path = write("a.jsonl", [talk | {"chat_template_kwargs": {"mood": "!"}}, talk | {"tools": "[7]"}])
    folder = build(chat(path), tokenizer=Tokenizer(name="bytes", chat_template="saved.json"))
    assert shown_in(folder) == [start + "[user]a$[assistant]{b$}" for start in ("!", "[7]")]


@slow
def test_a_tokenizer_that_changes_the_text_gets_its_offsets_from_the_reference_engine():
    from tokenizers import normalizers

    tokenizer = type(auto(GPT2)).from_pretrained(GPT2)
    tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.backend_tokenizer.post_processor = None
    tokenizer.backend_tokenizer.save("tokenizer.json")
    talk = [user("İSTANBUL, Été"), reply("YES É"), user("A"), reply("B")]
    lower = plain_tokenizer(name="tokenizer.json", eos_token="<|endoftext|>")
    ((ids, mask),) = masked_in(build(chat(write("a.jsonl", records([talk]))), tokenizer=lower))
    trained = [token for token, flag in zip(ids, mask, strict=True) if flag]
    assert auto(GPT2).decode(trained) == "yes é<|endoftext|>b<|endoftext|>"
