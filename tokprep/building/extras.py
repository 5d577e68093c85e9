"""The files of an output beside its shards and its manifest."""

from pathlib import Path

from tokprep.output import damage
from tokprep.output.journal import Journal
from tokprep.output.manifest import CONFIG, SKIPPED, TOKENIZER
from tokprep.spec.resolved import ResolvedJob
from tokprep.storage import durable
from tokprep.tokenization.resolved import Resolved


def write_extras(job: ResolvedJob) -> list[Path]:
    """Write the config and the tokenizer, unless they are there and sound. The caller holds the folder's lock."""
    import yaml

    folder = job.folder
    config = yaml.safe_dump(job.plan.config, sort_keys=False, allow_unicode=True).encode()
    if not durable.has_content(folder / CONFIG, config):
        durable.write(folder, CONFIG, config)
    if not (saved := Resolved.open_if_sound(folder / TOKENIZER)):
        for name, content in job.encoder.resolved.contents():
            durable.write(folder, f"{TOKENIZER}/{name}", content)
    return [folder / CONFIG, *(saved or Resolved.open(folder / TOKENIZER)).paths]


def write_damage_list(folder: Path, journals: list[Journal]) -> Path:
    with durable.writing(folder, SKIPPED) as file:
        for journal in journals:
            file.writelines(damage.listed(journal))
    return folder / SKIPPED
