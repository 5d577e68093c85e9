"""Resolving a new job: choose its tokenizer, list its sources, and cut it into partitions."""

from pathlib import Path

from tokprep.errors import TokprepError
from tokprep.inputs import Input, Listing
from tokprep.output.folder import Folder
from tokprep.output.manifest import FORMAT_VERSION
from tokprep.output.plan import Plan, PlannedSource
from tokprep.sources import Files, Tokens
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
    originals = _original_paths(spec)
    for name, ingredient in ingredients(spec).items():
        listing: Listing = ingredient.source.listing()
        inputs, original = listing.inputs, originals.get(name, [])
        if not inputs:
            raise TokprepError(f"The source has no inputs. Check its settings: {plan.config['source']}.")
        if len(original) == len(inputs) and isinstance(ingredient.source, Files):
            inputs = Files.cut_like(inputs, original)
        elif len(original) == len(inputs) and isinstance(ingredient.source, Tokens):
            inputs = list(map(Input.cut_like, inputs, original))
        first, stop = len(plan.inputs), len(plan.inputs) + len(inputs)
        told = {key: getattr(listing, key) for key in ("commit", "passed_over", "other_splits", "warnings")}
        plan.sources.append(PlannedSource(name=name, first=first, stop=stop, **told))
        plan.inputs += inputs
    job = ResolvedJob(spec, folder, encoder, layout, plan)
    plan.partitions = job.partitioning.partitions(plan)
    _ = job.transforms, job.chat_warnings  # what cannot work is refused before anything is written
    return job


def _original_paths(spec: Spec) -> dict[str, list[str]]:
    """By source, where the inputs of the output to reproduce were. Remote ones are cut differently."""
    if not spec.reproduce:
        return {}
    manifest = Folder.open(spec.reproduce).manifest
    return {
        one.name: [file.copy_of or file.path for file in manifest.inputs[slice(*one.inputs)]]
        for one in manifest.sources
    }
