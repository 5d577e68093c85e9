"""Finishing an output: writing the files beside its shards, and then the manifest that makes it complete."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec
import xxhash

from tokprep.building import leases
from tokprep.building.clearing import remove_temporary_files
from tokprep.building.input_changes import compare_inputs, looks_unchanged
from tokprep.building.part import parts_with_work
from tokprep.building.report import make_manifest
from tokprep.building.stored import Stored, lost_files
from tokprep.hashing import checksum, checksum_of_bytes
from tokprep.jobspec.resolve import ResolvedJob
from tokprep.output import logs
from tokprep.output.journal import Journal, load_journals, unfinished_parts
from tokprep.output.manifest import CONFIG, MANIFEST, REMOVED, SKIPPED, TOKENIZER, File, Manifest
from tokprep.output.sidecars import NO_FIELDS
from tokprep.storage.store import OutputStore
from tokprep.tokenization.portable import portable_contents
from tokprep.tokenization.resolved import Resolved


def is_complete(store: OutputStore) -> bool:
    """Return whether an output has its manifest, and every file that the manifest lists."""
    manifest = Manifest.read(store)
    return manifest is not None and not lost_files(store, manifest)


def parts_left_to_others(job: ResolvedJob) -> list[int]:
    """Return the parts that still have work, after this process has run its own."""
    store = job.store
    store.refresh()
    # There may be a thousand parts, and each asks this. For all but the last, the journals' last bytes give the answer.
    if store.size(MANIFEST) is None and (parts := unfinished_parts(store, job.plan)):
        return parts
    return parts_with_work(job)


def finish(job: ResolvedJob) -> None:
    """Write the manifest, once all parts have published their shards. Several processes may do this, in turn."""
    store = job.store
    if job.spec.parts > 1 and not looks_unchanged(job, None):
        compare_inputs(job, Stored(store))  # This raises an error if an input has changed since a part read it.
    with leases.holding_folder(store):
        leases.check_plan_is_current(job)
        store.shut_others_out()
        remove_temporary_files(store)
        journals = load_journals(store, job.plan.partitions)
        manifest = make_manifest(job, journals)
        files = write_side_files(job)
        for name, content in job.spec.sink.index_files(manifest).items():
            files[name] = _write(store, name, [content])
        manifest.other_files = files | _write_logs(job, manifest, journals)
        _write_unless_same(store, MANIFEST, manifest.encode())


def has_side_files(job: ResolvedJob) -> bool:
    """Return whether the output has the job's config and an intact copy of its tokenizer."""
    has_config = _has_content(job.store, CONFIG, _config_yaml(job))
    return has_config and Resolved.open_if_intact(job.store.local_copy(TOKENIZER)) is not None


def write_side_files(job: ResolvedJob) -> dict[str, File]:
    """Write the config and the tokenizer where they differ, and describe them. The caller holds the folder's lease."""
    store = job.store
    config = _config_yaml(job)
    _write_unless_same(store, CONFIG, config)
    tokenizer = Resolved.open_if_intact(store.local_copy(TOKENIZER))
    if tokenizer is None:
        resolved = job.encoder.resolved
        contents = portable_contents(resolved) if job.plan.compat.has_portable_tokenizer else resolved.contents()
        for name, content in contents:
            store.write(f"{TOKENIZER}/{name}", content)
        tokenizer = Resolved.open(store.local_copy(TOKENIZER))
    files = {CONFIG: File(len(config), checksum_of_bytes(config))}
    for path in tokenizer.paths:
        files[f"{TOKENIZER}/{path.relative_to(tokenizer.folder)}"] = File(path.stat().st_size, checksum(path))
    return files


def _config_yaml(job: ResolvedJob) -> bytes:
    import yaml

    return yaml.safe_dump(job.plan.config, sort_keys=False, allow_unicode=True).encode()


def _has_content(store: OutputStore, name: str, content: bytes) -> bool:
    return store.size(name) == len(content) and store.read(name) == content


def _write_unless_same(store: OutputStore, name: str, content: bytes) -> None:
    if not _has_content(store, name, content):
        store.write(name, content)


def _write(store: OutputStore, name: str, pieces: Iterable[bytes]) -> File:
    """Write a file piece by piece, and return its entry for the manifest."""
    digest = xxhash.xxh3_64()
    size = 0
    with store.writing(name) as file:
        for piece in pieces:
            digest.update(piece)
            size += file.write(piece)
    return File(size, digest.hexdigest())


def _write_logs(job: ResolvedJob, manifest: Manifest, journals: Sequence[Journal]) -> dict[str, File]:
    """Write skipped.log and removed.log from the partitions' lists, if they have anything to list."""
    contents = {}
    if manifest.skipped["damaged"]:
        contents[SKIPPED] = _skipped_lines(journals)
    if any(any(source.removed.values()) for source in manifest.sources):
        contents[REMOVED] = _removed_lines(job, journals)
    if contents:
        job.store.restore(f"{partition.work_folder}/" for partition in job.plan.partitions)
    return {name: _write(job.store, name, pieces) for name, pieces in contents.items()}


def _skipped_lines(journals: Sequence[Journal]) -> Iterator[bytes]:
    for journal in journals:
        assert journal.checkpoint
        for source, consumed in enumerate(journal.checkpoint.consumed):
            if consumed.damaged:
                for checkpoint in journal.checkpoints():  # Format 1 listed the records in the journal itself.
                    yield logs.encode_lines(checkpoint.consumed[source].damage)
                path = logs.damage_path(journal.folder, source)
                yield from logs.read_damage(logs.AppendLog(path, consumed.damage_bytes))


def _removed_lines(job: ResolvedJob, journals: Sequence[Journal]) -> Iterator[bytes]:
    encode = msgspec.json.Encoder().encode_lines
    for partition, journal in zip(job.partitions, journals, strict=True):
        assert journal.checkpoint
        for position, (source, consumed) in enumerate(zip(partition.sources, journal.checkpoint.consumed, strict=True)):
            log = logs.AppendLog(logs.removals_path(journal.folder, position), consumed.removed_bytes)
            for rows, fields, rules in logs.read_removals(log):
                removals = zip(rows.tolist(), fields, rules or [b""] * len(rows), strict=True)
                yield encode(_describe_removal(job, source, row, kept, rule.decode()) for row, kept, rule in removals)


def _describe_removal(job: ResolvedJob, source: int, row: tuple[Any, ...], kept: bytes, rule: str) -> dict[str, Any]:
    """Return the line of removed.log for a row of the type `logs.REMOVAL`, with that document's fields and rule."""

    def located(input_number: int, record: int, after_byte: int) -> dict[str, Any]:
        return logs.origin_fields(job.plan.inputs[input_number].path, record, after_byte)

    origin, transform_number, match, first_occurrence = row
    link = job.transforms.chosen[transform_number - 1]
    reason, matched = link.transform.explain(match, rule)
    if link.finds_duplicates:
        matched = located(*first_occurrence)
    line = {"transform": link.name, "source": job.sources[source].name, **located(*origin), "reason": reason}
    if rule:
        line["rule"] = rule
    if matched:
        line["matched"] = matched
    if kept != NO_FIELDS:
        line["kept"] = msgspec.Raw(kept.strip())
    return line
