"""Resolving a new job: choose its tokenizer, list its sources, and cut it into partitions."""

from pathlib import Path

from tokprep.building.earlier import describe_earlier
from tokprep.building.reproduce import like_the_original
from tokprep.errors import TokprepError
from tokprep.inputs import Listing
from tokprep.output.folder import Folder
from tokprep.output.manifest import FORMAT_VERSION
from tokprep.output.plan import Plan, PlannedSource
from tokprep.spec.encoding import choose_tokenizer, make_encoder, make_layout, report_tokenizer
from tokprep.spec.identity import config_of, identity_of
from tokprep.spec.resolved import ResolvedJob
from tokprep.spec.spec import Spec, ingredients


def plan_job(spec: Spec, folder: Path) -> ResolvedJob:
    """This writes nothing."""
    name, tokenizer = choose_tokenizer(spec)
    encoder = make_encoder(spec, tokenizer)
    layout = make_layout(spec, name, encoder)
    plan = Plan(
        format_version=FORMAT_VERSION,
        config=config_of(spec),
        identity=identity_of(spec),
        tokenizer=report_tokenizer(spec, name, encoder, layout),
        sources=[],
        partitions=[],
        inputs=[],
    )
    plan.after = describe_earlier(spec, plan.tokenizer)
    original = Folder.open(spec.reproduce).manifest if spec.reproduce else None
    for name, ingredient in ingredients(spec).items():
        listing: Listing = ingredient.source.listing()
        if not (inputs := listing.inputs):
            raise TokprepError(f"The source has no inputs. Check its settings: {plan.config['source']}.")
        inputs = like_the_original(ingredient.source, name, inputs, original) if original else inputs
        first, stop = len(plan.inputs), len(plan.inputs) + len(inputs)
        told = {key: getattr(listing, key) for key in ("commit", "passed_over", "other_splits", "warnings")}
        plan.sources.append(PlannedSource(name=name, first=first, stop=stop, **told))
        plan.inputs += inputs
    if original and len(original.inputs) == len(plan.inputs):
        plan.generations = original.generations or []
    job = ResolvedJob(spec, folder, encoder, layout, plan)
    plan.partitions = job.partitioning.partitions(plan)
    _ = job.transforms, job.chat_warnings  # what cannot work is refused before anything is written
    return job
