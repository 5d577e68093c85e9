"""What the tests of the transforms share."""

import json
from pathlib import Path

from tests.tokenization.made import SAMPLE
from tokprep.sources import Files, Ingredient, Mix

ENGLISH, FRENCH, CHINESE = SAMPLE[:10], SAMPLE[10:18], SAMPLE[18:]
SENTINELS = ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"]


def restyled(text):
    """The same words."""
    return "« " + text.upper().replace(",", " --").replace("。", "!").replace(" ", "\n\t") + " »"


def mix(**entries):
    """Each source is the file of its name."""
    return Mix(sources={name: Ingredient(source=Files(path=f"{name}.jsonl"), **own) for name, own in entries.items()})


def removed_in(folder):
    path = Path(folder, "removed.log")
    return [json.loads(line) for line in path.read_bytes().splitlines()] if path.exists() else []


def where(place):
    return Path(place["input"]).stem, place["record"]


def matches_in(folder):
    return {where(line): where(line["matched"]) for line in removed_in(folder)}
