"""Resolves a job's settings. A new output gets a plan, and a stored one is resolved against the plan that it has."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from tokprep.building.after import describe_earlier
from tokprep.building.reproduce import config_like_the_original, inputs_like_the_original
from tokprep.building.stored import Conflict
from tokprep.chat.template import ChatSettings
from tokprep.errors import TokprepError, log
from tokprep.jobspec.identity import config_of, differences, identity_of
from tokprep.jobspec.resolve import ResolvedJob
from tokprep.jobspec.settings import Spec, ingredients, tables_have_mask
from tokprep.jobspec.tokenizer import choose_tokenizer, make_encoder, make_layout, report_tokenizer
from tokprep.output import compat
from tokprep.output.manifest import MANIFEST, TOKENIZER, Manifest
from tokprep.output.plan import Plan, PlannedSource
from tokprep.reading.output import Output
from tokprep.sources import Mix, Source, Tokens
from tokprep.sources.options import TextSource
from tokprep.storage.store import OutputStore
from tokprep.tokenization.resolved import Resolved


def plan_job(spec: Spec, store: OutputStore) -> ResolvedJob:
    """Plan a new output: choose the tokenizer, list the sources, and cut them into partitions. This writes nothing."""
    tokenizer_name, tokenizer = choose_tokenizer(spec)
    encoder = make_encoder(spec, tokenizer)
    has_table_masks = tables_have_mask(spec)
    layout = make_layout(spec, tokenizer_name, encoder, tables_have_mask=has_table_masks)
    original = Output.open(spec.reproduce).manifest if spec.reproduce else None
    plan = Plan(
        format_version=compat.FORMAT_VERSION,
        config=config_of(spec),
        identity=identity_of(spec),
        tokenizer=report_tokenizer(spec, tokenizer_name, encoder, layout),
        sources=[],
        partitions=[],
        inputs=[],
        tables_have_mask=has_table_masks,
    )
    plan.after = describe_earlier(spec, plan.tokenizer, original)
    for name, ingredient in ingredients(spec).items():
        with _naming_entry(name) if isinstance(spec.source, Mix) else nullcontext():
            _add_source(plan, name, ingredient.source, original)
    if original:
        plan.config = config_like_the_original(plan, original)
        if len(original.inputs) == len(plan.inputs):
            plan.generations = original.generations or []
    job = ResolvedJob(spec, store, encoder, layout, plan)
    plan.partitions = job.partitioning.cut(plan)
    _ = job.transforms, job.warnings  # Computing these raises the error for a transform or template that cannot work.
    return job


def resolve_stored(spec: Spec, store: OutputStore, plan: Plan) -> ResolvedJob:
    """Resolve a job against a stored plan. Raise `Conflict` if its tokenizer has changed since."""
    saved = _saved_tokenizer(store)
    if spec.part is not None and saved and saved.is_current:  # A single part may run on a node without a network.
        return _with_tokenizer(spec, store, plan, saved)
    tokenizer = _current_tokenizer(spec, store, plan, saved)
    if tokenizer.correction and not plan.compat.has_exact_unigram:
        log.warning(
            f"{store} was begun in format 1, where this tokenizer can give other ids than AutoTokenizer for a few "
            "texts, such as runs of dashes. It keeps those. For exact ids, build again with overwrite=true."
        )
    return _with_tokenizer(spec, store, plan, tokenizer)


def resolve_for_task(spec: Spec, store: OutputStore) -> ResolvedJob:
    """Resolve a job for one of many tasks. This lists nothing, writes nothing, and usually needs no network."""
    plan = Plan.read(store)
    if plan is None:
        raise TokprepError(f"{store} was removed while its tasks were waiting. Run the command again.")
    if differences(spec, plan):
        raise TokprepError(f"Another command has changed {store} while its tasks were waiting. Let that one finish.")
    saved = _saved_tokenizer(store)
    tokenizer = saved if saved and saved.is_current else _current_tokenizer(spec, store, plan, saved)
    return _with_tokenizer(spec, store, plan, tokenizer)


@contextmanager
def _naming_entry(name: str) -> Iterator[None]:
    """Add to an error which entry of a mix it is about, and how that entry's keys are written.

    A source does not know that it is in a mix, so its messages name every key as `source.KEY`.
    """
    try:
        yield
    except TokprepError as error:
        error.args = (f"{error} This source is {name} in the mix, so each source.KEY is source.sources.{name}.KEY.",)
        raise


def _add_source(plan: Plan, name: str, source: Source | Tokens, original: Manifest | None) -> None:
    """List a source, and append its inputs to the plan."""
    listing = source.listing()
    inputs = listing.inputs
    if not inputs:
        raise TokprepError(f"The source has no inputs. Check its settings: {plan.config['source']}.")
    warnings = list(listing.warnings)
    if isinstance(source, TextSource):
        warnings += source._check_where(inputs)
    if original:
        inputs = inputs_like_the_original(source, name, inputs, original)
    plan.sources.append(
        PlannedSource(
            name=name,
            first=len(plan.inputs),
            stop=len(plan.inputs) + len(inputs),
            commit=listing.commit,
            passed_over=listing.passed_over,
            other_splits=listing.other_splits,
            warnings=warnings,
        )
    )
    plan.inputs += inputs


def _saved_tokenizer(store: OutputStore) -> Resolved | None:
    return Resolved.open_if_intact(store.local_copy(TOKENIZER))


def _with_tokenizer(spec: Spec, store: OutputStore, plan: Plan, tokenizer: Resolved) -> ResolvedJob:
    encoder = make_encoder(spec, tokenizer if plan.compat.has_exact_unigram else tokenizer.uncorrected())
    layout = make_layout(spec, plan.tokenizer.name, encoder, tables_have_mask=plan.tables_have_mask)
    return ResolvedJob(spec, store, encoder, layout, plan)


def _current_tokenizer(spec: Spec, store: OutputStore, plan: Plan, saved: Resolved | None) -> Resolved:
    """Load the tokenizer that the settings name, and raise `Conflict` if it is no longer the plan's.

    If it cannot be loaded, the output's `saved` copy is used, provided that the output is finished or the copy was
    checked with the libraries that are installed now.
    """
    try:
        name, tokenizer = choose_tokenizer(spec)
    except TokprepError:
        if saved and (store.size(MANIFEST) is not None or saved.is_current):
            return saved
        raise
    now = tokenizer.facts
    then = plan.tokenizer
    if (now.hash, now.eos_id, now.bos_id) != (then.hash, then.eos_id, then.bos_id):
        raise Conflict(
            f"The tokenizer {name} has changed since {store} was begun ({then.hash[:8]}, now {now.hash[:8]})",
            "Restore its files, revision and library versions",
        )
    if then.chat_template and ChatSettings.of(tokenizer).fingerprint != then.chat_template:
        raise Conflict(f"The chat template has changed since {store} was begun", "Restore it")
    return tokenizer
