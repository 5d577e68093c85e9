"""The transform `classifier`, which keeps the documents that a fastText model rates highly."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tokprep.errors import TokprepError, few
from tokprep.settings import TEXT
from tokprep.transforms.base import Context
from tokprep.transforms.scoring import Scoring, bare


@dataclass(kw_only=True)
class Classifier(Scoring):
    """Keep the documents that a fastText classifier rates highly, and remove the others.

    The model sees the whole text, with spaces in place of line breaks. A classifier for English web pages gives low
    scores to code and to other languages, so in a mix, limit it with `sources`.

    Args:
        model: The classifier: a path, a URL, `hf://OWNER/NAME/FILE` or `hf://OWNER/NAME@REVISION/FILE`.
        label: The label of the documents to keep, with or without `__label__`.
        min_score: The lowest probability of that label to keep. `Job.plan` shows which share a value would keep.
        sources: In a mix, the names of the sources to which this applies. By default, it applies to all.

    Examples:
        >>> best_tenth = Classifier(model="quality.bin", label="hq", min_score=0.018112)
    """

    label: str | None = field(default=None, metadata=TEXT)
    min_score: float = 0.5

    name = "classifier"

    def choose_labels(self, labels: Sequence[str], context: Context) -> list[str]:
        if self.label is None:
            raise TokprepError(f"Set {self.key('label')} to the label of the documents to keep: {few(labels, 20)}.")
        label = bare(str(self.label))
        if label not in labels:
            raise self.no_such_label(f"{self.key('label')}={self.label}", [label], labels)
        return [label]

    def as_one_line(self, text: str) -> str:
        return " ".join(text.strip().splitlines())  # This is how DCLM prepares a text.
