"""Which split a file belongs to, by the conventions of `datasets` for the names of files and folders."""

import re
from collections.abc import Sequence

_KEYWORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "dev", "val"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_SPLIT_OF = {keyword: split for split, keywords in _KEYWORDS.items() for keyword in keywords}
_SHARDED = re.compile(r"data/(\w+(?:\.\w+)*)-\d{5}-of-\d{5}[^/]*\.[^/]*")
_BETWEEN_WORDS = re.compile(r"[-._ 0-9/]+")


def usual_name(split: str) -> str:
    return _SPLIT_OF.get(split, split)


def is_held_out(split: str) -> bool:
    """
    >>> is_held_out("test_sft"), is_held_out("train"), is_held_out("fr")
    (True, False, False)
    """
    return bool(_marks(split) - {"train"})


def splits_of(names: Sequence[str]) -> dict[str, list[str]]:
    """The names, which are relative to one folder, by split. The first convention that any of them follows decides.

    >>> splits_of(["en/train-0.jsonl", "en/dev.jsonl", "latest.jsonl"])
    {'train': ['en/train-0.jsonl'], 'validation': ['en/dev.jsonl']}
    >>> splits_of(["train/test.txt", "test/a.txt"])
    {'train': ['train/test.txt'], 'test': ['test/a.txt']}
    """
    for convention in (_sharded, _in_folders, _in_file_name):
        found: dict[str, list[str]] = {}
        for name in names:
            for split in sorted(convention(name)):
                found.setdefault(split, []).append(name)
        if found:
            return found
    return {}


def _sharded(name: str) -> set[str]:
    return {usual_name(match[1])} if (match := _SHARDED.fullmatch(name)) else set()


def _in_folders(name: str) -> set[str]:
    return _marks(name.rpartition("/")[0])


def _in_file_name(name: str) -> set[str]:
    return _marks(name.rpartition("/")[2].rpartition(".")[0])


def _marks(text: str) -> set[str]:
    return {_SPLIT_OF[word] for word in _BETWEEN_WORDS.split(text) if word in _SPLIT_OF}
