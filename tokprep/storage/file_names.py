"""What a file's name says: its order, its format, its split, and whether it is data at all.

Nothing here opens a file, so the same rules hold for local files, URLs and the members of archives.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

FORMATS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json", ".jsonlines", ".jl"), "json"),
    **dict.fromkeys((".parquet", ".pq", ".parq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    **dict.fromkeys((".txt", ".text"), "text"),
    ".csv": "csv",
    ".tsv": "tsv",
}
FALLBACK_FORMATS = {".md": "text", ".markdown": "text", ".wet": "wet"}
"""These files, like archives, are data only in a folder that has none of the `FORMATS`."""

LINK_MARK = " (a link)"
"""Appended to the name of a link in a tar, so that it is listed as skipped and never read."""

_ARCHIVES = {".zip": "zip"} | dict.fromkeys((".tar", ".tgz", ".txz", ".tbz2", ".tzst"), "tar")
_COMPRESSIONS = (".gz", ".gzip", ".zst", ".zstd", ".xz", ".bz2")
_METADATA = re.compile(
    r"""
      (readme|licen[cs]e|copying|notice|citation|changelog)(\.(txt|md|rst|cff))?  # Documentation
    | readme[._-].*
    | (checksums?|(md5|sha\d*)(sums?)?)(\.(txt|md|rst|cff))?
    | _(success|(common_)?metadata|started.*|committed.*)                         # Spark's markers
    | ~\$.* | .*~ | .*\.(tmp|bak|part|incomplete|crc)                             # Lock files, backups and leftovers
    | (dataset_infos?|dataset_dict|state|manifest|metadata|stats|croissant)\.json
    | cache-[0-9a-f]{16}.*\.arrow                                                 # Results of `Dataset.map`
    """,
    re.IGNORECASE | re.VERBOSE,
)
_METADATA_EXTENSIONS = ("", ".txt", ".text", ".md", ".markdown", ".rst", ".json", ".arrow")
_DIGITS = re.compile(r"([0-9]+)")

# Splits are recognised by the conventions of `datasets`.
_SPLIT_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "dev", "val"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_SPLIT_BY_WORD = {word: split for split, words in _SPLIT_WORDS.items() for word in words}
_SHARD_NAME = re.compile(r"data/(\w+(?:\.\w+)*)-\d{5}-of-\d{5}[^/]*\.[^/]*")
_MAY_MARK_SPLIT = re.compile("|".join([*_SPLIT_BY_WORD, "-of-"]))
_WORD_SEPARATORS = re.compile(r"[-._ 0-9/]+")


class NameParts(NamedTuple):
    """A file's name, taken apart."""

    stem: str  # The name without the extensions of its format and its compression.
    extension: str  # The format's extension, in lower case and with its dot. It may be empty.
    is_compressed: bool


def split_name(name: str) -> NameParts:
    """Take a file's name apart into its stem, its format's extension, and whether it claims to be compressed.

    >>> split_name("wiki/A.b.JSONL.gz")
    NameParts(stem='wiki/A.b', extension='.jsonl', is_compressed=True)
    """
    stem, _, _ = without_compression(name).rpartition(".")
    extension = _extension(name)
    return NameParts(stem if extension else without_compression(name), extension, is_compressed(name))


def is_compressed(name: str) -> bool:
    """Tell whether a file's name ends in the extension of a compression."""
    return name.lower().endswith(_COMPRESSIONS)


def _extension(name: str) -> str:
    """Return the `extension` of `split_name`. A listing asks for it several times for each file, so this is quick."""
    stem, _, extension = name.rpartition(".")
    if f".{extension.lower()}" in _COMPRESSIONS:
        stem, _, extension = stem.rpartition(".")
    return f".{extension.lower()}" if stem and "/" not in extension else ""


def format_of(name: str) -> str | None:
    """Return the format that a name indicates, among `FORMATS`. A name such as `part-0.gz` is taken for JSON."""
    extension = _extension(name)
    if not extension and is_compressed(name):
        return "json"
    return FORMATS.get(extension)


def fallback_format_of(name: str) -> str | None:
    """Return the format that a name indicates, among `FALLBACK_FORMATS`."""
    return FALLBACK_FORMATS.get(_extension(name))


def archive_type(name: str) -> str | None:
    """Return "zip" or "tar" for the name of an archive, and None for any other."""
    return _ARCHIVES.get(_extension(name))


def kind_of(name: str) -> str:
    """Return the word under which a file is counted in a summary: its format's extension.

    >>> [kind_of(name) for name in ("a.JSONL.gz", "b.tar.xz", "c.d/e")]
    ['jsonl', 'tar', 'unnamed']
    """
    return _extension(name).removeprefix(".") or "unnamed"


def without_compression(name: str) -> str:
    """Return the name that a file would have once it is decompressed."""
    return name.rpartition(".")[0] if is_compressed(name) else name


def is_hidden(name: str) -> bool:
    """Tell whether one component of a path is hidden, or is a folder that a tool has left behind."""
    return name.startswith(".") or name in ("__MACOSX", "__pycache__")


def is_metadata(name: str) -> bool:
    """Tell whether a file's name, without its folder, marks it as something other than data."""
    return is_hidden(name) or name.endswith(LINK_MARK) or bool(_METADATA.fullmatch(name))


def may_describe_data(name: str) -> bool:
    """Tell whether a file is metadata of a kind that is easily matched by a glob for the data beside it.

    >>> [may_describe_data(name) for name in ("README.md", "dataset_info.json", "readme.py", "a.part")]
    [True, True, False, False]
    """
    is_lock_file = name.startswith("~$")  # Excel leaves one beside an open table.
    return is_metadata(name) and (is_lock_file or _extension(name) in _METADATA_EXTENSIONS)


def natural_key(name: str) -> list[str | int]:
    """Return a sort key that orders the numbers in names by value, and keeps the files of a folder together.

    >>> sorted(["a10", "a-b", "a/1", "a2"], key=natural_key)
    ['a2', 'a10', 'a/1', 'a-b']
    """
    name = name.replace("/", "\0")  # NUL sorts before any other character.
    runs = _DIGITS.split(name)  # Text and digits alternate, with the digits at the odd indexes.
    runs[1::2] = map(int, runs[1::2])
    return runs


def common_folder(paths: list[str]) -> str:
    """Return the deepest folder that holds all of `paths`, with its closing slash.

    >>> common_folder(["/d/ab/1", "/d/ac/2"])
    '/d/'
    """
    # Whatever the first and the last path in sorted order share, all paths share.
    first_folders = min(paths).split("/")[:-1]
    last_folders = max(paths).split("/")[:-1]
    common = ""
    for first, last in zip(first_folders, last_folders, strict=False):
        if first != last:
            break
        common += f"{first}/"
    return common


def fixed_folder(pattern: str) -> str:
    """Return the folder above a glob's first wildcard, with its closing slash.

    >>> fixed_folder("/d/en-*/a.jsonl")
    '/d/'
    """
    before_wildcard = re.split(r"[*?[]", pattern, maxsplit=1)[0]
    return before_wildcard.rpartition("/")[0] + "/"


def canonical_split(split: str) -> str:
    """Return the usual name of a split, such as "validation" for "dev". Any other name stays as it is."""
    return _SPLIT_BY_WORD.get(split, split)


def is_held_out(split: str) -> bool:
    """Tell whether a split's name marks it as validation or test data.

    >>> is_held_out("test_sft"), is_held_out("train"), is_held_out("fr")
    (True, False, False)
    """
    return bool(_splits_named_in(split) - {"train"})


def splits_of(names: Sequence[str]) -> dict[str, list[str]]:
    """Group file names, which are relative to one folder, by the split that they mark.

    There are three conventions: shards such as `data/train-00000-of-00009.parquet`, a word in a folder's name, and a
    word in the file's name. Only the first convention that any of the files follows is used.

    >>> splits_of(["en/train-0.jsonl", "en/dev.jsonl", "latest.jsonl"])
    {'train': ['en/train-0.jsonl'], 'validation': ['en/dev.jsonl']}
    >>> splits_of(["train/test.txt", "test/a.txt"])
    {'train': ['train/test.txt'], 'test': ['test/a.txt']}
    """
    candidates = list(filter(_MAY_MARK_SPLIT.search, names))
    for convention in (_splits_by_shard_name, _splits_by_folder, _splits_by_file_name):
        names_by_split: dict[str, list[str]] = {}
        for name in candidates:
            for split in sorted(convention(name)):
                names_by_split.setdefault(split, []).append(name)
        if names_by_split:
            return names_by_split
    return {}


def _splits_by_shard_name(name: str) -> set[str]:
    match = _SHARD_NAME.fullmatch(name)
    return {canonical_split(match[1])} if match else set()


def _splits_by_folder(name: str) -> set[str]:
    folder, _, _ = name.rpartition("/")
    return _splits_named_in(folder)


def _splits_by_file_name(name: str) -> set[str]:
    _, _, file_name = name.rpartition("/")
    without_extension, _, _ = file_name.rpartition(".")
    return _splits_named_in(without_extension)


def _splits_named_in(text: str) -> set[str]:
    return {_SPLIT_BY_WORD[word] for word in _WORD_SEPARATORS.split(text) if word in _SPLIT_BY_WORD}
