"""The masks derived for the stock templates of `trl`, against what transformers makes of their tagged twins."""

import random
import re
from collections import Counter
from pathlib import Path

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from tests.chat.talk import reply, user
from tests.support import FULL, ROOT, needs
from tokprep.chat.records import Conversation, Unusable
from tokprep.chat.rendering import Renderer
from tokprep.chat.template import ChatSettings

SPECIAL = {"bos_token": "<s>", "eos_token": "</s>"}
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}, "required": []}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Tells it.", "parameters": PARAMETERS}}]


def calls(*numbers, words="", **more):
    function = {"name": "weather", "arguments": {"city": "YES"}}
    return reply(
        words, tool_calls=[{"id": f"abcdefgh{n}", "type": "function", "function": function} for n in numbers], **more
    )


def result(number):
    return {"role": "tool", "content": f"NOPE {number}", "tool_call_id": f"abcdefgh{number}", "name": "weather"}


# YES and HMM are the model's words and its reasoning, and NOPE is anybody else's.
TALKS = {
    "one exchange": [user("NOPE, what time is it?"), reply("YES, it is nearly noon.")],
    "alike": [{"role": "system", "content": "NOPE"}, user("Hi"), reply("Hi"), user("user"), reply("YES\n\nuser")],
    "white space": [user("  NOPE, é \n"), reply("\n YES, é. \n"), user("NOPE\n"), reply(" YES ")],
    "reasoning": [user("NOPE"), reply("YES", reasoning_content="HMM"), user("NOPE"), reply("YES", thinking="HMM")],
    "inline": [user("NOPE"), reply("<think>\nHMM\n</think>\n\nYES")] * 2,
    "a tool": [user("NOPE"), calls(1), result(1), reply("YES"), user("NOPE"), calls(2, words="YES")],
    "two tools": [user("NOPE"), calls(1, 2, reasoning_content="HMM"), result(1), result(2), reply("YES")],
    "no last reply": [user("NOPE"), reply("YES"), user("NOPE")],
    "an empty reply": [user("NOPE"), reply(""), user("NOPE"), reply("YES")],
    "two replies": [user("NOPE"), reply("YES"), reply("YES!"), user("NOPE"), reply("YES")],
    "a reply first": [reply("YES"), user("NOPE"), reply("YES")],
}
REASONING = re.compile(rb"</?think>|<\|channel>thought|HMM")
REFUSALS = "refuses it|leaves out the (tool|words)|opens with a reply"


def variables_of(talk):
    return {"tools": TOOLS} if any("tool_calls" in message for message in talk) else {}


def ours(renderer, talk):
    """The text, and the places in it that are trained."""
    conversation = Conversation.of(talk, variables_of(talk), [message["role"] == "assistant" for message in talk])
    renderer.render(conversation, trains_all=False)
    text, edges, _ = conversation.rendered
    return text, {at for span in zip(edges[::2], edges[1::2], strict=True) for at in range(*span)}


def theirs(template, talk):
    options = {**SPECIAL, **variables_of(talk), "return_assistant_tokens_mask": True}
    try:
        (text,), (spans,) = render_jinja_template([talk], chat_template=template, **options)
    except Exception:
        return None, None
    return text.encode(), {at for span in spans for at in range(*(len(text[:edge].encode()) for edge in span))}


def places(pattern, text):
    return {at for found in re.finditer(pattern, text) for at in range(*found.span())}


def compare(path):
    """An outcome for each conversation. A stock template with tags is its own twin, and is tried without them."""
    stock, twin = path.read_text(), path.with_stem(path.stem + "_training")
    untagged = re.sub(r"(\{%-?\s*)(end)?generation", lambda tag: tag[1] + ("endif" if tag[2] else "if true"), stock)
    tagged = twin.read_text() if twin.exists() else stock if untagged != stock else ""
    renderer = renderer_of(untagged)
    renderer.check(needs_mask=True)
    for name, talk in TALKS.items():
        try:
            text, trained = ours(renderer, talk)
        except Unusable as error:
            assert re.search(REFUSALS, str(error)) and name != "one exchange", (path.stem, name)
            yield "refused"
            continue
        assert places(b"YES|HMM", text) <= trained and not places(b"NOPE", text) & trained, (path.stem, name)
        their_text, their_trained = theirs(tagged, talk)
        if text != their_text:
            yield "no twin"
        elif differing := (trained ^ their_trained) - places(rb"\s", text):
            assert differing <= places(REASONING, text), (path.stem, name)
            yield "differs"
        else:
            yield "same"


def renderer_of(template):
    return Renderer(ChatSettings({"default": template}, SPECIAL, [], [], True), None)


def outcome(renderer, talk):
    try:
        return ours(renderer, talk)
    except Unusable:
        return None


def test_the_short_cut_for_plain_conversations_gives_the_same_masks():
    folder = Path(needs("trl").__file__).with_name("chat_templates")
    words = ["Some words, and é.", " é\n", "\n\nuser", "<think>\nhm\n</think>\n\nso", " ", "</s>", "Assistant:", "Hi "]
    draw, framed = random.Random(0), 0
    talks = [[turn(draw.choice(words)) for turn in (user, reply) * (1 + number % 2)] for number in range(24)]
    for path in sorted(folder.glob("*.jinja"))[:: 1 if FULL else 9]:
        quick, thorough = renderer_of(path.read_text()), renderer_of(path.read_text())
        thorough._cached_frame = lambda *key: None
        assert [outcome(quick, talk) for talk in talks] == [outcome(thorough, talk) for talk in talks], path.stem
        template = quick._templates["default"]
        framed += not template.has_tags and bool(quick._cached_frame(template, ("user", "assistant"), (False, True)))
    assert framed >= 3


@pytest.mark.filterwarnings("ignore")
def test_all_stock_templates_and_the_counts_in_the_docs():
    folder = Path(needs("trl").__file__).with_name("chat_templates")
    paths = [path for path in sorted(folder.glob("*.jinja")) if not path.stem.endswith("_training")]
    outcomes = Counter(outcome for path in paths[:: 1 if FULL else 9] for outcome in compare(path))
    assert outcomes["same"] > outcomes.total() / 2
    if FULL:
        page = (ROOT / "docs/design/exactness.md").read_text()
        stated = re.findall(r"^\| [^|]+ \| (\d+) \|$", page, re.MULTILINE)
        assert [*map(int, stated)] == [outcomes[key] for key in ("same", "differs", "no twin", "refused")]
        assert f"{len(paths)} stock templates" in page
