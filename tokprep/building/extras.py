"""The files of an output beside its shards and its manifest."""

from pathlib import Path

from tokprep.building.setup import Setup
from tokprep.output import durable
from tokprep.output.journal import Journal
from tokprep.output.manifest import CONFIG, SKIPPED, TOKENIZER
from tokprep.tokenization.resolved import Resolved


def write_extras(setup: Setup) -> list[Path]:
    """Write the config and the tokenizer, unless they are there. The caller holds the folder's lock."""
    import yaml

    folder = setup.folder
    config = yaml.safe_dump(setup.plan.config, sort_keys=False, allow_unicode=True).encode()
    if not durable.has_content(folder / CONFIG, config):
        durable.write(folder, CONFIG, config)
    if not (saved := Resolved.open_if_sound(folder / TOKENIZER)):
        for path in setup.encoder.resolved.paths:
            durable.write(folder, f"{TOKENIZER}/{path.name}", path.read_bytes())
    return [folder / CONFIG, *(saved or Resolved.open(folder / TOKENIZER)).paths]


def write_damage_list(folder: Path, journals: list[Journal]) -> Path:
    with durable.writing(folder, SKIPPED) as file:
        for journal in journals:
            for source in range(len(journal.checkpoint.ledgers) if journal.checkpoint else 0):
                for checkpoint in journal.checkpoints():
                    file.writelines(f"{line}\n".encode() for line in checkpoint.ledgers[source].damage)
    return folder / SKIPPED
