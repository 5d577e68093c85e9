"""Small tokenizers of well-known shapes, trained on the bundled sample."""

import json
from functools import cache

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import LlamaTokenizer, PreTrainedTokenizerFast

from tests.support import ROOT, make_texts

SAMPLE = [
    json.loads(line)["text"]
    for path in sorted((ROOT / "tokprep/data/sample").glob("*.jsonl"))
    for line in path.read_bytes().splitlines()
]


def llama_like():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.train_from_iterator(SAMPLE[:20], trainers.BpeTrainer(vocab_size=700, show_progress=False))
    model = json.loads(tokenizer.to_str())["model"]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *model["vocab"], "▁▁"]
    merges = [*map(tuple, model["merges"]), ("▁", "▁")]
    return LlamaTokenizer(vocab={token: number for number, token in enumerate(tokens)}, merges=merges)


@cache
def _byte_level_json():
    """Trained without splitting, so that its merges cross words and any wrong split shows in the ids."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=1500, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(SAMPLE + make_texts(50), trainer)
    return tokenizer.to_str()


def byte_level(pre_tokenizer):
    tokenizer = Tokenizer.from_str(_byte_level_json())
    tokenizer.pre_tokenizer = pre_tokenizer
    return tokenizer


def wide():
    alphabet = json.loads((ROOT / "tokprep/data/bytes/tokenizer.json").read_bytes())["model"]["vocab"]
    tokenizer = Tokenizer(models.BPE(alphabet | {f"unused{n}": n for n in range(256, 65536)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<eos>"])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<eos>")
