"""A job's settings, the checks on them, and simple questions about them. Nothing here reads an input."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tokprep.errors import TokprepError
from tokprep.ordering.shuffles import SHUFFLES, Shuffle
from tokprep.output.manifest import Earlier, Rule
from tokprep.packers import Concat, Packer
from tokprep.runtime import Resources
from tokprep.settings import FREE, PATH, PATHS, TEXT, check_choice, check_flags, count, optional_count
from tokprep.sinks import Npy, Sink
from tokprep.sources import Ingredient, Mix, Sample, Source, Tokens
from tokprep.sources.options import TextSource
from tokprep.storage.locate import locate_output
from tokprep.storage.store import Location
from tokprep.tokenization import Tokenizer
from tokprep.tokenization.tokenizer import DEFAULT_NAME
from tokprep.transforms.base import Transform
from tokprep.transforms.chain import Given, by_name, check_chain

DEFAULT_SEED = 42
LIMITS = ("max_tokens", "max_docs", "max_rows", "val_tokens")
_ENDLESS_EPOCHS = 1e9


@dataclass(kw_only=True)
class Spec:
    """The arguments of `Job`. Those marked `FREE` have no effect on the output's bytes."""

    source: Source | Tokens | Mix = field(default_factory=Sample)
    tokenizer: Tokenizer = field(default_factory=Tokenizer)
    transform: Mapping[str, Given] | Sequence[Given] = field(default_factory=dict)
    packer: Packer = field(default_factory=Concat)
    sink: Sink = field(default_factory=Npy)

    lang: str | None = field(default=None, metadata=TEXT)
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
    after: Location | Sequence[Location] | None = field(default=None, metadata=PATHS)
    per_file: bool = False
    parts: int = 1
    label: str | None = field(default=None, metadata=TEXT)
    model_id: str | None = field(default=None, metadata=TEXT)

    resources: Resources = field(default_factory=Resources, metadata=FREE)
    output_dir: Location | None = field(default=None, metadata=PATH | FREE)
    cache_dir: Location | None = field(default=None, metadata=PATH | FREE)
    collect_dir: Location | None = field(default=None, metadata=PATH | FREE)
    overwrite: bool = field(default=False, metadata=FREE)
    grow: bool = field(default=False, metadata=FREE)
    part: int | None = field(default=None, metadata=FREE)
    reproduce: Location | None = field(default=None, metadata=PATH | FREE)

    def __post_init__(self) -> None:
        self._parse_values()
        if getattr(self.sink, "stores_exact_text", False):  # A user's sink need not be a `Sink`.
            self._take_bytes_as_ids()
        self._check_rows()
        self._check_division()
        self.transform = by_name(self.transform)
        mix_names = [str(name) for name in self.source.sources] if isinstance(self.source, Mix) else None
        chat_names = [name for number, name in enumerate(ingredients(self)) if number in chat_sources(self)]
        check_chain(self.transform, mix_names, self.parts, chat_names)
        for transform in self.transform.values():
            transform.check(self.lang)
            self._check_fields_are_kept(transform)
        if self.val_per_source:
            self._check_val_per_source(mix_names or ())

    def _parse_values(self) -> None:
        """Check each value by itself, and bring it into one form, so that "1k" and 1000 give the same identity."""
        check_flags("", self)
        for key in ("seq_len", *LIMITS):
            setattr(self, key, optional_count(key, getattr(self, key)))
        self.shuffle_window = count("shuffle_window", self.shuffle_window)
        self.parts = count("parts", self.parts)
        self.seed = count("seed", self.seed, minimum=0)
        self.part = optional_count("part", self.part, minimum=0)
        self.val_seed = optional_count("val_seed", self.val_seed, minimum=0)
        self.after = earlier_outputs(self) or None
        if isinstance(self.shuffle, bool | None):
            self.shuffle = "window" if self.shuffle else "none"
        check_choice("shuffle", self.shuffle, SHUFFLES)
        if not isinstance(self.val_fraction, int | float) or not 0 <= self.val_fraction < 1:
            raise TokprepError(f"val_fraction={self.val_fraction} must be from 0 to below 1, as in val_fraction=0.001.")
        if self.val_tokens and not self.val_fraction:
            self.val_fraction = 0.01

    def _take_bytes_as_ids(self) -> None:
        """Choose the tokenizer whose ids are the bytes of the text, for a sink that needs the text back exactly."""
        sink = f"sink={self.sink.format}"
        if any(isinstance(entry.source, Tokens) for entry in ingredients(self).values()):
            raise TokprepError(f"{sink} needs a source of text. To decode tokens, set sink=text sink.container=jsonl.")
        if chat_sources(self):
            raise TokprepError(f"{sink} holds plain text, and no conversations. Choose a sink such as parquet.")
        if self.tokenizer.name not in (DEFAULT_NAME, "bytes"):
            raise TokprepError(
                f"{sink} takes no tokenizer: it counts each byte of text as a token. "
                f"Leave {self.tokenizer.name} out, or set tokenizer=bytes."
            )
        self.tokenizer = replace(self.tokenizer, name="bytes", add_bos=False, add_eos=False)

    def _check_rows(self) -> None:
        """Refuse the settings that need rows, if there is no `seq_len`."""
        if not self.seq_len and (self.packer.pads or self.max_rows):
            setting = "max_rows" if self.max_rows else "This packer"
            raise TokprepError(f"{setting} needs rows. Set their length, as in seq_len=2048.")
        overflow = overflow_of(self)
        check_choice("packer.overflow", overflow, ("auto", "split", "truncate", "drop"))
        if not self.seq_len and overflow in ("truncate", "drop"):
            raise TokprepError(f"packer.overflow={overflow} needs rows. Set their length, as in seq_len=2048.")

    def _check_division(self) -> None:
        """Refuse a way of dividing the work that does not go with the other settings, and a job without end."""
        is_global = shuffle_of(self).reads_everything
        if self.per_file and (isinstance(self.source, Mix) or is_global):
            raise TokprepError(
                "per_file=true keeps files apart, so it goes with no mix and no shuffle=global. Drop one."
            )
        is_endless = all(entry.max_epochs > _ENDLESS_EPOCHS for entry in ingredients(self).values() if entry.weight)
        if is_endless and not (self.max_tokens or self.max_rows):
            raise TokprepError("With such a max_epochs for every source, the mix would never end. Set max_tokens.")
        if self.part is not None:
            self._check_part(self.part)
        if is_global and self.parts > 1 and reads_text(self):
            raise TokprepError(
                "shuffle=global in parts needs tokens, or each part would encode all the text. "
                f"Set parts=1 and resources.tasks={self.parts}, with resources=slurm or parallel. "
                "Or run two commands:\n"
                "  1. this one without shuffle, packer, sink, seq_len and limits, and with output_dir=TOKENS\n"
                f"  2. source=tokens source.path=TOKENS shuffle=global parts={self.parts}, with those settings"
            )

    def _check_part(self, part: int) -> None:
        if part >= self.parts:
            raise TokprepError(f"part={part} must be below parts={self.parts}: parts count from 0.")
        if self.resources.tasks > 1:
            raise TokprepError("part= runs one part on one machine, so it goes with no resources.tasks. Drop one.")
        if self.overwrite:
            raise TokprepError("With overwrite=true, each part would erase the others. Remove the folder beforehand.")

    def _check_fields_are_kept(self, transform: Transform) -> None:
        for name, entry in ingredients(self).items():
            kept = getattr(entry.source, "keep", None)  # A user's own source need not say what it keeps.
            if kept is None or (transform.sources is not None and name not in transform.sources):
                continue
            if missing := [needed for needed in transform.needed_fields if needed not in kept]:
                key = f"source.sources.{name}.keep" if isinstance(self.source, Mix) else "source.keep"
                raise TokprepError(
                    f"{transform.given_name} reads the field {missing[0]}, and sees only those that are kept. "
                    f"Add '{key}=[{','.join([*kept, *missing])}]'."
                )

    def _check_val_per_source(self, source_names: Sequence[str]) -> None:
        if not self.val_fraction:
            raise TokprepError("val_per_source=true needs a validation set. Give its size, as in val_tokens=10M.")
        if self.per_file:
            raise TokprepError("per_file=true has a validation set for each file. Drop it, or val_per_source.")
        if unfit := [name for name in source_names if not re.fullmatch(r"[\w-]{1,100}", name)]:
            raise TokprepError(
                f"With val_per_source=true, source.sources.{unfit[0]} names files. Use only letters, digits, _ and -."
            )


def ingredients(spec: Spec) -> dict[str, Ingredient]:
    """Return the job's sources by name. A job with one source is a mix of that one.

    A source of weight 0 is there only for its own validation set. It comes last, so the others keep their numbers.
    """
    if not isinstance(spec.source, Mix):
        return {"source": Ingredient(source=spec.source)}
    entries = spec.source.sources.items()
    chosen = {str(name): ingredient for name, ingredient in entries if ingredient.weight}
    if spec.val_per_source:
        chosen |= {str(name): ingredient for name, ingredient in entries if not ingredient.weight}
    return chosen


def earlier_outputs(spec: Spec) -> list[str]:
    """Return the absolute paths and URLs that `after` names, each once."""
    if spec.after is None:
        return []
    paths: Sequence[Any] = spec.after if isinstance(spec.after, list | tuple) else [spec.after]
    if not all(isinstance(path, str | os.PathLike) and str(path) for path in paths):
        raise TokprepError(f"after={spec.after} names no outputs. Write it like after=outputs/a, or 'after=[a,b]'.")
    return list(dict.fromkeys(str(locate_output(path)) for path in paths))


def transforms_of(spec: Spec) -> dict[str, Transform]:
    """Return the job's transforms by name, in the order in which they run."""
    return by_name(spec.transform)


def reads_text(spec: Spec) -> bool:
    """Return whether any source has text to encode, and not tokens already."""
    return any(not isinstance(entry.source, Tokens) for entry in ingredients(spec).values())


def chat_sources(spec: Spec) -> dict[int, TextSource]:
    """Return the sources whose records are conversations, by their numbers."""
    sources = enumerate(entry.source for entry in ingredients(spec).values())
    return {number: source for number, source in sources if isinstance(source, TextSource) and source.chat}


def has_mask(spec: Spec) -> bool:
    """Return whether the output has a loss mask, because some tokens are not trained."""
    if any(source.train_on != "all" for source in chat_sources(spec).values()):
        return True
    return any(isinstance(entry.source, Tokens) and entry.source.has_mask() for entry in ingredients(spec).values())


def tables_have_mask(spec: Spec) -> bool:
    """Read a little of the job's tables of ids, and return whether they too call for a loss mask."""
    sources = (entry.source for entry in ingredients(spec).values())
    return any(isinstance(source, Tokens) and source.tables_have_mask() for source in sources)


def overflow_of(spec: Spec) -> str:
    """Return `packer.overflow`, which a user's packer need not have."""
    return getattr(spec.packer, "overflow", "auto")


def shuffle_of(spec: Spec) -> Shuffle:
    return SHUFFLES[spec.shuffle](spec.seed, spec.shuffle_window)


def seed_warnings(spec: Spec, rule: Rule, after: Sequence[Earlier]) -> list[str]:
    """Warn if the job's validation set differs from that of the jobs with which it will probably be compared."""
    if not spec.val_fraction:
        return []
    warnings = []
    inherits_rule = any(earlier.rules for earlier in after)
    if spec.seed != DEFAULT_SEED and spec.val_seed is None and not inherits_rule:
        warnings.append(
            f"seed={spec.seed} also picks another validation set, and trains on that of other seeds. To compare runs, "
            f"give all the same val_seed, such as val_seed={DEFAULT_SEED}."
        )
    has_limit = any(getattr(spec, key) for key in LIMITS)
    if spec.seed != rule.seed and has_limit and shuffle_of(spec).uses_keys and not spec.val_per_source:
        warnings.append(
            "The same documents are held out for any seed, but which of them fill the validation shards follows the "
            "shuffle. For the same shards, set val_per_source=true."
        )
    return warnings
