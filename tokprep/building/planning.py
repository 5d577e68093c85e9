"""Making a plan: list the sources, and deal their units and the limits out to partitions."""

from collections import Counter
from typing import TYPE_CHECKING

from tokprep.building.identity import config_of, identity_of, ingredients
from tokprep.errors import TokprepError, few
from tokprep.ordering.units import Share, Units, apportion, divide, whole
from tokprep.output.manifest import FORMAT_VERSION, TokenizerReport
from tokprep.output.plan import Partition, Plan, PlannedSource
from tokprep.sinks import Layout
from tokprep.sources import Input, Listing, Mix
from tokprep.sources.names import split_name

if TYPE_CHECKING:
    from tokprep.job import Job


def make_plan(job: "Job", tokenizer: TokenizerReport, layout: Layout) -> Plan:
    plan = Plan(
        format_version=FORMAT_VERSION,
        config=config_of(job),
        identity=identity_of(job),
        tokenizer=tokenizer,
        sources=[],
        partitions=[],
        inputs=[],
    )
    for name, ingredient in ingredients(job).items():
        listing: Listing = ingredient.source.listing()
        if not listing.inputs:
            raise TokprepError(f"The source has no inputs. Check its settings: {plan.config['source']}.")
        first, stop = len(plan.inputs), len(plan.inputs) + len(listing.inputs)
        plan.sources.append(
            PlannedSource(name=name, first=first, stop=stop, commit=listing.commit, passed_over=listing.passed_over)
        )
        plan.inputs += listing.inputs
    if job.per_file:
        add_file_partitions(job, plan)
    else:
        plan.partitions = _parts(job, plan, layout.row_tokens or 1)
    return plan


def add_file_partitions(job: "Job", plan: Plan) -> None:
    """Give each input that has none a partition, in the part that has the least to do."""
    stems = Counter(split_name(file.name)[0] for file in plan.inputs)
    if clashes := [file.name for file in plan.inputs if stems[split_name(file.name)[0]] > 1]:
        raise TokprepError(f"With per_file=true, {few(clashes, 4)} would get the same output name. Rename one.")
    loads = [0] * job.parts
    for partition in plan.partitions:
        loads[partition.part] += plan.inputs[partition.number].size
    added = []
    for number in sorted(range(len(plan.partitions), len(plan.inputs)), key=lambda number: -plan.inputs[number].size):
        part = loads.index(min(loads))
        loads[part] += plan.inputs[number].size
        limits = {key: getattr(job, key) for key in ("max_tokens", "max_docs", "max_rows", "val_tokens")}
        added.append(
            Partition(number=number, part=part, input=number, shares=[whole(plan.inputs, number, number + 1)], **limits)
        )
    plan.partitions += sorted(added, key=lambda partition: partition.number)


def _parts(job: "Job", plan: Plan, row_tokens: int) -> list[Partition]:
    by_source = [_shares(job, plan.inputs, source) for source in plan.sources]
    weights = [1] * job.parts
    if len(by_source) == 1 and job.parts > 1 and job.shuffle != "global":
        weights = [int(Units(plan.inputs, share).sizes.sum()) for share in by_source[0]]
    # Limits in tokens go out in whole rows, so that only one part has a short row to drop.
    steps = {"max_tokens": row_tokens, "val_tokens": row_tokens, "max_docs": 1, "max_rows": 1}
    limits = {key: apportion(total, weights, step) for key, step in steps.items() if (total := getattr(job, key))}
    return [
        Partition(number=part, part=part, shares=list(shares), **{key: limits[key][part] for key in limits})
        for part, shares in enumerate(zip(*by_source, strict=True))
    ]


def _shares(job: "Job", inputs: list[Input], source: PlannedSource) -> list[Share]:
    share = whole(inputs, source.first, source.stop, 1 if job.shuffle == "global" else job.parts)
    if job.parts == 1:
        return [share]
    if job.shuffle == "global":
        return [Share(share.first, share.stop, share.stride, (part, job.parts)) for part in range(job.parts)]
    if isinstance(job.source, Mix) and (units := len(Units(inputs, share))) < job.parts:
        raise TokprepError(
            f"source.sources.{source.name} has {units} unit(s), too few to keep its share in {job.parts} parts. "
            f"Set parts={units}, or split it into more files (a compressed file is one unit)."
        )
    return divide(inputs, share, job.parts)
