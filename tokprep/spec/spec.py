"""A job's settings, and the checks on them."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tokprep.errors import TokprepError
from tokprep.ordering.shuffles import SHUFFLES, Shuffle
from tokprep.packers import Concat, Packer
from tokprep.runtime import Resources
from tokprep.settings import FREE, check_choice, check_flags, count, optional_count
from tokprep.sinks import Npy, Sink
from tokprep.sources import Ingredient, Mix, Sample, Source, Tokens
from tokprep.sources.text_source import TextSource
from tokprep.storage.bucket import locate_output
from tokprep.tokenization import Tokenizer
from tokprep.transforms.base import Transform
from tokprep.transforms.chain import Given, by_name, check_chain

Location = str | os.PathLike[str]

DEFAULT_SEED = 42
LIMITS = ("max_tokens", "max_docs", "max_rows", "val_tokens")
_ENDLESS = 1e9  # epochs


@dataclass(kw_only=True)
class Spec:
    """The arguments of `Job`."""

    source: Source | Tokens | Mix = field(default_factory=Sample)
    tokenizer: Tokenizer = field(default_factory=Tokenizer)
    transform: Mapping[str, Given] | Sequence[Given] = field(default_factory=dict)
    packer: Packer = field(default_factory=Concat)
    sink: Sink = field(default_factory=Npy)
    lang: str | None = None
    seq_len: int | None = None
    max_tokens: int | None = None
    max_docs: int | None = None
    max_rows: int | None = None
    shuffle: str = "none"
    shuffle_window: int = 10_000
    seed: int = DEFAULT_SEED
    val_fraction: float = 0
    val_tokens: int | None = None
    val_seed: int | None = None
    val_per_source: bool = False
    after: Location | Sequence[Location] | None = None
    per_file: bool = False
    parts: int = 1
    label: str | None = None
    model_id: str | None = None

    resources: Resources = field(default_factory=Resources, metadata=FREE)
    output_dir: Location | None = field(default=None, metadata=FREE)
    cache_dir: Location | None = field(default=None, metadata=FREE)
    collect_dir: Location | None = field(default=None, metadata=FREE)
    overwrite: bool = field(default=False, metadata=FREE)
    grow: bool = field(default=False, metadata=FREE)
    part: int | None = field(default=None, metadata=FREE)
    reproduce: Location | None = field(default=None, metadata=FREE)

    def __post_init__(self) -> None:
        check_flags("", self)
        for key in ("seq_len", *LIMITS):
            setattr(self, key, optional_count(key, getattr(self, key)))
        self.shuffle_window, self.parts = count("shuffle_window", self.shuffle_window), count("parts", self.parts)
        self.seed, self.part = count("seed", self.seed, minimum=0), optional_count("part", self.part, minimum=0)
        self.val_seed = optional_count("val_seed", self.val_seed, minimum=0)
        self.after = earlier_outputs(self) or None
        if isinstance(self.shuffle, bool | None):
            self.shuffle = "window" if self.shuffle else "none"
        check_choice("shuffle", self.shuffle, SHUFFLES)
        if not isinstance(self.val_fraction, int | float) or not 0 <= self.val_fraction < 1:
            raise TokprepError(f"val_fraction={self.val_fraction} must be from 0 to below 1, as in val_fraction=0.001.")
        if self.val_tokens and not self.val_fraction:
            self.val_fraction = 0.01
        self._check_combination()
        self.transform = by_name(self.transform)
        mix = list(map(str, self.source.sources)) if isinstance(self.source, Mix) else None
        check_chain(self.transform, mix, self.parts)
        if self.val_per_source:
            self._check_val_per_source(mix or ())

    def _check_val_per_source(self, names: Sequence[str]) -> None:
        if not self.val_fraction:
            raise TokprepError("val_per_source=true needs a validation set. Give its size, as in val_tokens=10M.")
        if self.per_file:
            raise TokprepError("per_file=true has a validation set for each file. Drop it, or val_per_source.")
        for name in (name for name in names if not re.fullmatch(r"[\w-]{1,100}", name)):
            raise TokprepError(
                f"With val_per_source=true, source.sources.{name} names files. Use only letters, digits, _ and -."
            )

    def _check_combination(self) -> None:
        is_global = shuffle_of(self).reads_everything
        if not self.seq_len and (self.packer.pads or self.max_rows):
            setting = "max_rows" if self.max_rows else "This packer"
            raise TokprepError(f"{setting} needs rows. Set their length, as in seq_len=2048.")
        check_choice("packer.overflow", overflow := overflow_of(self), ("auto", "split", "truncate", "drop"))
        if not self.seq_len and overflow in ("truncate", "drop"):
            raise TokprepError(f"packer.overflow={overflow} needs rows. Set their length, as in seq_len=2048.")
        if self.per_file and (isinstance(self.source, Mix) or is_global):
            raise TokprepError(
                "per_file=true keeps files apart, so it goes with no mix and no shuffle=global. Drop one."
            )
        if not (self.max_tokens or self.max_rows) and all(
            one.max_epochs > _ENDLESS for one in ingredients(self).values() if one.weight
        ):
            raise TokprepError("With such a max_epochs for every source, the mix would never end. Set max_tokens.")
        if self.part is not None and self.part >= self.parts:
            raise TokprepError(f"part={self.part} must be below parts={self.parts}: parts count from 0.")
        if self.part is not None and self.resources.tasks > 1:
            raise TokprepError("part= runs one part on one machine, so it goes with no resources.tasks. Drop one.")
        if self.part is not None and self.overwrite:
            raise TokprepError("With overwrite=true, each part would erase the others. Remove the folder beforehand.")
        if is_global and self.parts > 1 and reads_text(self):
            raise TokprepError(
                "shuffle=global in parts needs tokens, or each part would encode all the text. "
                f"Set parts=1 and resources.tasks={self.parts}, with resources=slurm or parallel. "
                "Or run two commands:\n"
                "  1. this one without shuffle, packer, sink, seq_len and limits, and with output_dir=TOKENS\n"
                f"  2. source=tokens source.path=TOKENS shuffle=global parts={self.parts}, with those settings"
            )


def ingredients(spec: Spec) -> dict[str, Ingredient]:
    """Every job is a mix of one or more sources.

    One of weight 0 is there only for its own validation set, and then comes last, where it changes no order.
    """
    if not isinstance(spec.source, Mix):
        return {"source": Ingredient(source=spec.source)}
    entries = sorted(spec.source.sources.items(), key=lambda entry: not entry[1].weight)
    return {str(name): ingredient for name, ingredient in entries if ingredient.weight or spec.val_per_source}


def earlier_outputs(spec: Spec) -> list[str]:
    paths: Sequence[Any] = (
        spec.after if isinstance(spec.after, list | tuple) else [spec.after] * (spec.after is not None)
    )
    if not all(isinstance(path, str | os.PathLike) and str(path) for path in paths):
        raise TokprepError(f"after={spec.after} names no outputs. Write it like after=outputs/a, or 'after=[a,b]'.")
    return list(dict.fromkeys(str(locate_output(path)) for path in paths))


def transforms_of(spec: Spec) -> dict[str, Transform]:
    return by_name(spec.transform)


def reads_text(spec: Spec) -> bool:
    """Whether any of its sources needs the tokenizer."""
    return any(not isinstance(item.source, Tokens) for item in ingredients(spec).values())


def chat_sources(spec: Spec) -> dict[int, TextSource]:
    """Those whose records are conversations, by their numbers."""
    sources = enumerate(item.source for item in ingredients(spec).values())
    return {number: source for number, source in sources if isinstance(source, TextSource) and source.chat}


def has_mask(spec: Spec) -> bool:
    tokens = (item.source for item in ingredients(spec).values() if isinstance(item.source, Tokens))
    return any(one.train_on != "all" for one in chat_sources(spec).values()) or any(one.has_mask() for one in tokens)


def overflow_of(spec: Spec) -> str:
    return getattr(spec.packer, "overflow", "auto")


def shuffle_of(spec: Spec) -> Shuffle:
    return SHUFFLES[spec.shuffle](spec.seed, spec.shuffle_window)
