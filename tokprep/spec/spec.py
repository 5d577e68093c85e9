"""A job's settings, and the checks on them."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tokprep.errors import TokprepError
from tokprep.ordering.shuffles import SHUFFLES, Shuffle
from tokprep.packers import Concat, Packer
from tokprep.runtime import Resources
from tokprep.settings import FREE, check_choice, check_flags, count, optional_count
from tokprep.sinks import Npy, Sink
from tokprep.sources import Ingredient, Mix, Sample, Source, Tokens
from tokprep.sources.text_source import TextSource
from tokprep.tokenization import Tokenizer
from tokprep.transforms.base import Transform
from tokprep.transforms.chain import Given, by_name, check_chain

Location = str | os.PathLike[str]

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
    seed: int = 42
    val_fraction: float = 0
    val_tokens: int | None = None
    per_file: bool = False
    parts: int = 1
    label: str | None = None
    model_id: str | None = None

    resources: Resources = field(default_factory=Resources, metadata=FREE)
    output_dir: Location | None = field(default=None, metadata=FREE)
    cache_dir: Location | None = field(default=None, metadata=FREE)
    collect_dir: Location | None = field(default=None, metadata=FREE)
    overwrite: bool = field(default=False, metadata=FREE)
    part: int | None = field(default=None, metadata=FREE)
    reproduce: Location | None = field(default=None, metadata=FREE)

    def __post_init__(self) -> None:
        check_flags("", self)
        for key in ("seq_len", "max_tokens", "max_docs", "max_rows", "val_tokens"):
            setattr(self, key, optional_count(key, getattr(self, key)))
        self.shuffle_window, self.parts = count("shuffle_window", self.shuffle_window), count("parts", self.parts)
        self.seed, self.part = count("seed", self.seed, minimum=0), optional_count("part", self.part, minimum=0)
        if isinstance(self.shuffle, bool | None):
            self.shuffle = "window" if self.shuffle else "none"
        check_choice("shuffle", self.shuffle, SHUFFLES)
        if not isinstance(self.val_fraction, int | float) or not 0 <= self.val_fraction < 1:
            raise TokprepError(f"val_fraction={self.val_fraction} must be from 0 to below 1, as in val_fraction=0.001.")
        if self.val_tokens and not self.val_fraction:
            self.val_fraction = 0.01
        self._check_combination()
        self.transform = by_name(self.transform)
        check_chain(self.transform, list(ingredients(self)) if isinstance(self.source, Mix) else None, self.parts)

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
            one.max_epochs > _ENDLESS for one in ingredients(self).values()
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
    """Every job is a mix of one or more sources."""
    if isinstance(spec.source, Mix):
        return {str(name): ingredient for name, ingredient in spec.source.sources.items()}
    return {"source": Ingredient(source=spec.source)}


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
