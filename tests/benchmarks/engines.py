"""Compare the word cache with the reference engine, on whole jobs."""

from bench import build_command
from measuring import run

WORD_TOKENIZERS = {
    "T5": ("google-t5/t5-small", "</s>"),
    "XLM-R": ("FacebookAI/xlm-roberta-base", "</s>"),
    "BERT": ("google-bert/bert-base-uncased", "[SEP]"),
}
"""The Hub id and the EOS token of each."""


def word_cache_on_english(bench):
    _compare_with_reference(bench, "English", bench.corpus.files("en", "jsonl"))


def word_cache_on_chinese(bench):
    """Time a text that has hardly any repeated words."""
    _compare_with_reference(bench, "Chinese", bench.corpus.files("zh", "jsonl"))


def _compare_with_reference(bench, label, pattern):
    for family, (name, eos_token) in WORD_TOKENIZERS.items():
        cached = build_command(pattern, f"tokenizer.eos_token='{eos_token}'", tokenizer=name)
        run([*cached, "max_docs=1"], bench.work / "word_cache")  # This fills the tokenizer cache.
        commands = {"word_cache": cached, "reference": [*cached, "tokenizer.engine=reference"]}
        bench.compare(f"{label}, {family}", commands, ("reference", "word_cache"), repeats=bench.options.slow_repeats)
        assert bench.manifest("word_cache")["engine"] == "word cache"
        assert bench.checksums("word_cache") == bench.checksums("reference"), "the ids differ"
