"""Compare tokprep with `apply_chat_template`, on conversations with loss masks.

tokprep derives the mask from a model's own template, whereas the peer gets a copy with `{% generation %}` tags.
"""

from importlib.util import find_spec
from itertools import cycle, pairwise
from pathlib import Path

import numpy as np
from bench import allow_importing_tests, build_command
from corpus import write_jsonl
from measuring import CORES, call, run

_FILES = 8


def compare_with_chat_template(bench):
    """Time SmolLM2's template on 60,000 conversations of about 3 kB."""
    allow_importing_tests()
    from tests.chat.talk import SMOL, TAGGED

    pattern = _conversation_files(bench.corpus, 60_000, characters=3400)
    ours = build_command(pattern, "source.chat=true", tokenizer=SMOL)
    _compare(bench, "60,000 conversations", ours, SMOL, TAGGED, pattern)


def compare_on_short_conversations(bench):
    """Time Qwen 2.5's template, as trl installs it, with OLMo-2's vocabulary on 100,000 conversations of 1.2 kB."""
    templates = Path(find_spec("trl").origin).with_name("chat_templates")
    # trl's tagged copy also trains the line feed after the end of a turn, which a model never has to write.
    tagged = (templates / "qwen2_5_training.jinja").read_text()
    tagged = tagged.replace(r"message.content + '<|im_end|>\n'", "message.content + '<|im_end|>'")
    tagged = tagged.replace("{%- endgeneration %}", r"{%- endgeneration %}{{- '\n' }}")

    pattern = _conversation_files(bench.corpus, 100_000, characters=1200)
    template_setting = f"tokenizer.chat_template={templates / 'qwen2_5.jinja'}"
    ours = build_command(pattern, "source.chat=true", template_setting, tokenizer=bench.options.olmo2)
    _compare(bench, "100,000 short conversations", ours, bench.options.olmo2, tagged, pattern)


def _compare(bench, label, ours, tokenizer, tagged_template, pattern):
    run([*ours, "max_docs=1"], bench.work / "tokprep")  # This fills the tokenizer cache.
    batch_sizes = {"one_by_one": 1, "batched": 256}
    peers = {
        name: call("peers.py", "chat_template", tokenizer, tagged_template, CORES, size, pattern)
        for name, size in batch_sizes.items()
    }
    pairs = [(name, "tokprep") for name in peers]
    bench.compare(label, peers | {"tokprep": ours}, *pairs, repeats=bench.options.slow_repeats)

    theirs = np.concatenate([np.load(path) for path in sorted(bench.work.glob("batched/*.npy"))], axis=1)
    our_mask = np.fromfile(bench.work / "tokprep/out/train_000000.mask", np.uint8)
    assert np.array_equal([bench.ids("tokprep"), our_mask], theirs), "the ids or the masks differ"


def _conversation_files(corpus, count, characters):
    """Return a glob for English texts that are cut into conversations of one to four exchanges."""

    def write_files(folder):
        texts = [text[:characters] for text in corpus.english() if len(text) >= 2000]
        for file_number in range(_FILES):
            records = (
                _conversation(texts[number % len(texts)], exchanges=1 + number // _FILES % 4)
                for number in range(file_number, count, _FILES)
            )
            write_jsonl(folder / f"{file_number}.jsonl", records)

    return f"{corpus.derived(f'chats-{count}', write_files)}/*.jsonl"


def _conversation(text, exchanges):
    """Return a record in which the user and the assistant take turns to say equal parts of a text."""
    turns = 2 * exchanges
    cuts = [len(text) * turn // turns for turn in range(turns + 1)]
    roles = cycle(["user", "assistant"])
    return {"messages": [{"role": next(roles), "content": text[start:stop]} for start, stop in pairwise(cuts)]}
