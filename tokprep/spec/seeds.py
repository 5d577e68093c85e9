"""Warnings for a job whose validation set is not the one of the jobs that it will be compared with."""

from collections.abc import Iterator, Sequence

from tokprep.output.manifest import Earlier, Rule
from tokprep.spec.spec import DEFAULT_SEED, Spec, shuffle_of


def seed_warnings(spec: Spec, rule: Rule, after: Sequence[Earlier]) -> Iterator[str]:
    if not spec.val_fraction:
        return
    if spec.seed != DEFAULT_SEED and spec.val_seed is None and not any(earlier.rules for earlier in after):
        yield (
            f"seed={spec.seed} also picks another validation set, and trains on that of other seeds. To compare runs, "
            f"give all the same val_seed, such as val_seed={DEFAULT_SEED}."
        )
    is_partial = spec.val_tokens or spec.max_tokens or spec.max_rows or spec.max_docs
    if spec.seed != rule.seed and is_partial and shuffle_of(spec).uses_keys and not spec.val_per_source:
        yield (
            "The same documents are held out for any seed, but which of them fill the validation shards follows the "
            "shuffle. For the same shards, set val_per_source=true."
        )
