"""What `language` and `classifier` share: a fastText model scores each document, and those that score low go."""

import re
import struct
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Self
from weakref import WeakValueDictionary

import numpy as np

from tokprep.errors import TokprepError, few, first_line
from tokprep.settings import PATH
from tokprep.transforms import assets
from tokprep.transforms.base import Context, Transform
from tokprep.transforms.documents import Documents

_LABEL_PREFIX = "__label__"
_END_OF_TEXT = re.compile(r"(?<![^ \t\v\f\r\0])</s>(?![^ \t\v\f\r\0])")  # fastText reads no further than this word.
_MAGIC = (793712314).to_bytes(4, "little")
_HEADER = struct.Struct("<8x i 24x i 32x i")  # Of a model's file: its dimension, its type, and the number of labels.
_SUPERVISED = 3
_SHAPE_BYTES = 16

_loaded_models: WeakValueDictionary[str, Any] = WeakValueDictionary()
"""The models that some transform holds, by their hashes. The jobs of a sweep share them."""


@dataclass(kw_only=True)
class Scoring(Transform):
    """A transform that gives each document the highest probability that a fastText model finds for some labels."""

    model: str = field(metadata=PATH)
    min_score: float

    is_slow = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.model = assets.clean_location(f"transform.{self.name}.model", self.model)
        if type(self.min_score) not in (int, float) or not 0 <= self.min_score <= 1:
            raise self.invalid("min_score", "is not a probability. Give a number from 0 to 1")
        # `prepared` sets these.
        self._model: Any = None
        self._all_labels: list[str] = []  # As the model has them, with their prefix.
        self._wanted: list[str] = []

    @property
    def threshold_score(self) -> float:
        return self.min_score

    def choose_labels(self, labels: Sequence[str], context: Context) -> list[str]:
        """Return those of the model's labels that count for the score. All are without their prefix."""
        raise NotImplementedError

    def as_one_line(self, text: str) -> str:
        """Return a text as the model was trained to see it."""
        return text.replace("\n", " ")

    def contents(self) -> str:
        return assets.content_hash(assets.local_file(self.key("model"), self.model))

    def prepared(self, context: Context) -> Self:
        self._model = self._load()  # The workers share its memory, as they are forked later.
        ready = copy(self)
        ready._all_labels = self._model.get_labels(on_unicode_error="replace")
        by_bare_name = {bare(label): label for label in ready._all_labels}
        ready._wanted = [by_bare_name[label] for label in ready.choose_labels(list(by_bare_name), context)]
        return ready

    def cache_key(self) -> str:
        return f"{self.contents()} {self._wanted}"

    def apply(self, documents: Documents) -> None:
        results = np.array([self._score(text) for text in documents.strings])
        scores = results[:, 0].astype(np.float32)
        documents.set_scores(scores)
        removed = np.flatnonzero(results[:, 0] < self.min_score)
        best_labels = results[removed, 1].astype(np.uint64)
        documents.remove(removed, best_labels << np.uint64(32) | scores[removed].view(np.uint32))

    def explain(self, match: int, rule: str) -> tuple[str, None]:
        best_label, score_bits = divmod(match, 1 << 32)
        score = float(np.uint32(score_bits).view(np.float32))
        reason = f"scores {score:.4g} for {few(map(bare, self._wanted))}, against min_score={self.min_score}"
        if best_label and self._all_labels[best_label - 1] not in self._wanted:
            reason += f"; most like {bare(self._all_labels[best_label - 1])}"
        return reason, None

    def no_such_label(self, setting: str, spellings: Sequence[str], labels: Sequence[str]) -> TokprepError:
        """Make the error for a label that the model lacks, with those that are nearest to one of its spellings."""
        nearest = [label for spelling in spellings for label in get_close_matches(spelling, labels, n=5, cutoff=0.3)]
        listed = f"The nearest are: {few(dict.fromkeys(nearest))}" if len(labels) > 8 and nearest else ""
        return TokprepError(f"{setting} is no label of {self.model}. {listed or f'It has: {few(labels)}'}.")

    def _score(self, text: str) -> tuple[float, int]:
        """Return a text's score, and the number of its most likely label, counted from 1."""
        line = self.as_one_line(text)
        if "</s>" in line:
            line = _END_OF_TEXT.sub("", line)
        labels, probabilities = self._model.predict(line, k=-1, on_unicode_error="replace")
        # The labels come best first. Some models leave out those that are very unlikely.
        rank = min((labels.index(label) for label in self._wanted if label in labels), default=None)
        score = 0 if rank is None else min(probabilities[rank], 1)  # fastText adds 0.00001 to each.
        return score, self._model.get_label_id(labels[0]) + 1 if labels else 0

    def _load(self) -> Any:
        fasttext = assets.import_extra("fasttext", f"The transform {self.name}")
        path = assets.local_file(self.key("model"), self.model)
        content_hash = assets.content_hash(path)
        model = _loaded_models.get(content_hash)
        if model is None:
            try:
                _check_file(path)
                model = _loaded_models[content_hash] = fasttext.load_model(str(path))
            except (ValueError, RuntimeError) as error:
                raise TokprepError(
                    f"{self.key('model')}={self.model} is not a fastText classifier: {first_line(error)}. "
                    "Give a whole .bin or .ftz file that `fasttext supervised` has made."
                ) from None
        return model


def bare(label: str) -> str:
    """Return a label without fastText's prefix."""
    return label.removeprefix(_LABEL_PREFIX)


def _check_file(path: Path) -> None:
    """Raise a ValueError unless a file is a whole classifier. fastText itself reads past the end without an error."""
    size = path.stat().st_size
    with path.open("rb") as file:
        header = file.read(_HEADER.size)
        if len(header) < _HEADER.size or not header.startswith(_MAGIC):
            raise ValueError("it has another format")
        dimension, model_type, labels = _HEADER.unpack(header)
        if model_type != _SUPERVISED:
            raise ValueError("it has word vectors, and no labels")
        # The file ends with some floats after their shape: a matrix, or the 256 centroids of its quantizer or norms.
        endings = [
            (struct.pack("<qq", labels, dimension), labels * dimension),
            (struct.pack("<i", dimension), 256 * dimension),
            (struct.pack("<iiii", 1, 1, 1, 1), 256),
        ]
        for shape, floats in endings:
            file.seek(min(max(size - 4 * floats - _SHAPE_BYTES, 0), size))
            if file.read(len(shape)) == shape:
                return
    raise ValueError("it is cut off, as by a download that has not finished")
