"""What a file's name says: its order, its format, and whether it is data at all."""

import re
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

FORMATS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json", ".jsonlines", ".jl"), "json"),
    **dict.fromkeys((".parquet", ".pq", ".parq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    **dict.fromkeys((".txt", ".text"), "text"),
    ".csv": "csv",
    ".tsv": "tsv",
}
LESSER_FORMATS = {".md": "text", ".markdown": "text", ".wet": "wet"}
"""In a folder, these and archives count only where it has none of the others."""

LINK_MARK = " (a link)"
_ARCHIVES = {".zip": "zip"} | dict.fromkeys((".tar", ".tgz", ".txz", ".tbz2", ".tzst"), "tar")
_COMPRESSIONS = (".gz", ".gzip", ".zst", ".zstd", ".xz", ".bz2")
_NOT_DATA = re.compile(
    r"(?i)(readme|licen[cs]e|copying|notice|citation|changelog|checksums?|(md5|sha\d*)(sums?)?)(\.(txt|md|rst|cff))?"
    r"|readme[._-].*|_(success|(common_)?metadata|started.*|committed.*)|~\$.*|.*(~|\.(tmp|bak|part|incomplete|crc))"
    r"|(dataset_infos?|dataset_dict|state|manifest|metadata|stats|croissant)\.json|cache-[0-9a-f]{16}.*\.arrow"
)
_METADATA_EXTENSIONS = ("", ".txt", ".text", ".md", ".markdown", ".rst", ".json", ".arrow")
_DIGITS = re.compile(r"([0-9]+)")


def natural_key(name: str) -> list[str | int]:
    """
    >>> sorted(["a10", "a-b", "a/1", "a2"], key=natural_key)
    ['a2', 'a10', 'a/1', 'a-b']
    """
    runs: list[Any] = _DIGITS.split(name.replace("/", "\0"))  # a folder's files stay together
    runs[1::2] = map(int, runs[1::2])
    return runs


def split_name(name: str) -> tuple[str, str, bool]:
    """A name without its extensions, its format's extension, and whether it claims to be compressed.

    >>> split_name("wiki/A.b.JSONL.gz")
    ('wiki/A.b', '.jsonl', True)
    """
    compressed = name.lower().endswith(_COMPRESSIONS)
    if compressed:
        name = name.rpartition(".")[0]
    stem, dot, extension = name.rpartition(".")
    return (stem, dot + extension.lower(), compressed) if stem and "/" not in extension else (name, "", compressed)


def format_of(name: str) -> str | None:
    _, extension, compressed = split_name(name)
    return FORMATS.get(extension) or ("json" if compressed and not extension else None)


def lesser_format_of(name: str) -> str | None:
    return LESSER_FORMATS.get(split_name(name)[1])


def archive_type(name: str) -> str | None:
    return _ARCHIVES.get(split_name(name)[1])


def kind_of(name: str) -> str:
    """
    >>> [kind_of(name) for name in ("a.JSONL.gz", "b.tar.xz", "c.d/e")]
    ['jsonl', 'tar', 'unnamed']
    """
    return split_name(name)[1].removeprefix(".") or "unnamed"


def without_compression(name: str) -> str:
    return name.rpartition(".")[0] if split_name(name)[2] else name


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__")


def is_metadata(name: str) -> bool:
    return is_hidden(name) or name.endswith(LINK_MARK) or bool(_NOT_DATA.fullmatch(name))


def may_describe_data(name: str) -> bool:
    """Tell whether a file is metadata of a kind that is easily matched by a glob for the data beside it.

    >>> [may_describe_data(name) for name in ("README.md", "dataset_info.json", "readme.py", "a.part")]
    [True, True, False, False]
    """
    is_lock_file = name.startswith("~$")  # Excel leaves one beside an open table.
    return is_metadata(name) and (is_lock_file or split_name(name)[1] in _METADATA_EXTENSIONS)


def common_folder(paths: list[str]) -> str:
    """The deepest folder that holds all of `paths`, with its closing slash.

    >>> common_folder(["/d/ab/1", "/d/ac/2"])
    '/d/'
    """
    levels = zip(min(paths).split("/")[:-1], max(paths).split("/")[:-1], strict=False)
    return "".join(f"{name}/" for name, _ in takewhile(lambda pair: pair[0] == pair[1], levels))


def fixed_folder(pattern: str) -> str:
    """The folder above a pattern's first wildcard."""
    first = min((pattern.index(char) for char in "*?[" if char in pattern), default=len(pattern))
    return pattern[:first].rpartition("/")[0] + "/"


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
