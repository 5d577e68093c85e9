"""Test texts on which two tokenizers tend to differ, if they differ at all. The resolver compares engines on them."""

import json
import random
import string
from pathlib import Path

PLAIN_PROBES = [
    "In 2023, 1234567 people paid $12.50.",
    "a\n\nb",
    " leading space",
    "two  spaces,   three, and a trailing one ",
    "I'm sure they'LL say it's John'S.",
    "def f(x):\r\n\tif x:\r\n        return {'k': [1, 2]}  # done\n",
    "L'été dernier, Zoë a mangé des œufs à 3 €.",
    "e\u0301 A\u030a \u212b ﬁ ½ ２０ ſ",
    "今天天气很好，我们去公园散步。",
    "こんにちは、カタカナ 안녕하세요 Привет مرحبا नमस्ते สวัสดี",
    "👩\u200d👩\u200d👧 🇫🇷 ❤\ufe0f",
    "camelCaseWord snake_case ALLCAPS https://example.org/a/b?c=1\n/",
    "no\u00a0break\u2028line\u3000wide\u200bzero\u0085next\ufeff",
    "▁marked ▁ words▁",
]
_SAMPLE = Path(__file__).parents[1] / "data" / "sample"
_FRAGMENTS = [
    *"aZé中7٣ \n\r\t'.!/_<>|▁\u0301\u00a0\x00\x1c\x7f😀",
    *("  ", "\n\n", "'s", "'T", "'ſ", "the", " The", "123", "2023", "...", "<0x0A>"),
]


def probes(added_tokens: list[str]) -> list[str]:
    """Return the plain probes, each byte, long runs, the added tokens in several contexts, and seeded mixtures."""
    tokens = added_tokens[:100] + added_tokens[100:][-100:]  # Some tokenizers have thousands.
    texts = [*PLAIN_PROBES, *(f"a{chr(code_point)}b {chr(code_point)}" for code_point in range(256))]
    texts += [f"a{char} {char} b{char}\n{char}" for char in map(chr, range(128))]
    texts += [fragment * 300 for fragment in _FRAGMENTS]
    texts += [f"a{char * length}b" for char in " \n\t7" for length in range(2, 36)]
    texts += [context.replace("_", token) for token in tokens for context in ("_", "a_b", "a _ b", "a\n _  _\n")]
    generator = random.Random(0)
    for fragments in (_FRAGMENTS, _FRAGMENTS + tokens[:5] + tokens[-5:]):
        texts += ["".join(generator.choices(fragments, k=generator.randint(1, 16))) for _ in range(1000)]
    return texts


def everyday_texts() -> list[str]:
    """Return the bundled sample, and runs of punctuation, which a Unigram model can split in several equal ways."""
    lines = [line for path in sorted(_SAMPLE.glob("*.jsonl")) for line in path.read_bytes().splitlines()]
    runs = [f"a {mark * length} b{mark * length}" for mark in string.punctuation + "0…—" for length in range(2, 18)]
    return [json.loads(line)["text"] for line in lines] + runs
