"""`action=verify`: check that an output is still what was written.

The files are checked against the manifest, which needs nothing but the output. If they are intact and the inputs are
still there, a sample of the documents is encoded again with the reference engine, and compared with the stored ids.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec
import numpy as np
from msgspec.structs import replace

from tokprep.chat.rendering import Renderer
from tokprep.chat.template import ChatSettings
from tokprep.errors import TokprepError, explained, first_line
from tokprep.hashing import checksum
from tokprep.inputs import Records, Unit
from tokprep.jobspec.targets import build_stage, is_shipped
from tokprep.output import index
from tokprep.output.journal import published_shards
from tokprep.output.manifest import MANIFEST, File, Manifest, Shard
from tokprep.output.plan import Plan
from tokprep.output.sidecars import Sidecar, sidecars_of
from tokprep.reading.origins import input_is_available, source_configs, source_number
from tokprep.reading.output import Output
from tokprep.reading.readers import ShardReader, SplitReader, sink_of
from tokprep.runtime import Resources
from tokprep.runtime.backlog import Backlog
from tokprep.runtime.pool import Pool
from tokprep.storage.arrays import npy_header
from tokprep.storage.input_files import local_input
from tokprep.storage.locate import open_store
from tokprep.storage.store import Location, OutputStore, inside
from tokprep.tables import PADDING
from tokprep.tokenization.encoder import Encoder
from tokprep.transforms.base import Context
from tokprep.transforms.chain import NamedTransform, Transforms
from tokprep.transforms.documents import Codec, Documents

_SHARD_NAME = re.compile(r"(train|val)_\d+")

_SAMPLED_SHARDS = 8
_SAMPLED_SEGMENTS_PER_SHARD = 24
_MAX_SAMPLED_UNITS = 16
_MAX_READ_BYTES = 256 << 20  # How much of an input may be read to reach a record.
_MAX_TEXT_BYTES = 256 << 10

# A manifest may come from a stranger, so these are the only sources that it can make this module build and run.
_TRUSTED_SOURCES = ("tokprep.sources.Files", "tokprep.sources.Sample")

Item = TypeVar("Item")


class Problem(msgspec.Struct, frozen=True):
    """A bad file, and what is wrong with it."""

    file: str
    problem: str


class Verdict(msgspec.Struct, frozen=True, kw_only=True):
    """What `verify` returns. As a condition, it is true if the output is intact.

    Attributes:
        sound: Whether the output is intact, which means that there are no problems.
        files: How many files were checked.
        sample: What was tokenized again, or why nothing was.
        problems: For each bad file, its name in `file` and what is wrong in `problem`.
    """

    folder: str
    sound: bool
    files: int
    sample: str
    problems: list[Problem]

    def __bool__(self) -> bool:
        return self.sound


def verify(folder: Location, *, workers: int | str = "auto", trust_remote_code: bool = False) -> Verdict:
    """Check every file of an output, and encode a sample of its documents again. The result lists any bad files.

    Args:
        folder: The output's path, or its `s3://` URL.
        workers: The number of processes. By default, there is one for each core.
        trust_remote_code: Allow a tokenizer that comes with its own code to run, for the sample.

    Examples:
        ```python
        for problem in tokprep.verify("outputs/web").problems:
            print(problem.file, problem.problem)
        ```
    """
    with explained():
        store = open_store(folder)
        worker_count = Resources(workers=workers).worker_count
        if Plan.read_if_unfinished(store):
            return _verify_unfinished(store, published_shards(store), worker_count)
        return _verify_finished(Output.open(store), worker_count, trust_remote_code)


def _verify_unfinished(store: OutputStore, shards: list[Shard], workers: int) -> Verdict:
    files = {name: file for shard in shards for name, file in shard.files.items()}
    problems = _check_in_workers(workers, partial(_check_files, store), ({name: file} for name, file in files.items()))
    problems.append(Problem(MANIFEST, "is missing: the output is unfinished"))
    return _verdict(store, len(files), problems, "not tried")


def _verify_finished(output: Output, workers: int, trust_remote_code: bool) -> Verdict:
    manifest = output.manifest
    if not manifest.is_sealed(output.store.read(MANIFEST)):
        return _verdict(output.store, 1, [Problem(MANIFEST, "is not as it was written")], "not tried")
    problems = _check_in_workers(workers, partial(_check_shard, output), manifest.shards)
    problems += _check_files(output.store, manifest.other_files)
    problems += _stray_shards(output)
    if problems:
        sample = "not tried, as files are bad"
    else:
        sample, problems = _check_sample(output, workers, trust_remote_code)
    return _verdict(output.store, len(manifest.files) + 1, problems, sample)


def _verdict(store: OutputStore, files: int, problems: list[Problem], sample: str) -> Verdict:
    return Verdict(folder=str(store), sound=not problems, files=files, sample=sample, problems=problems)


# Checking the files


def _check_in_workers(workers: int, check: Callable[[Item], list[Problem]], items: Iterable[Item]) -> list[Problem]:
    """Run a check on each item, and return all problems in the order of the items."""
    with Pool(workers, check) as pool:
        backlog = Backlog[None](pool)
        finished: list[tuple[None, list[Any]]] = []
        for item in items:
            backlog.add(None, [pool.call(check, item)])
            finished += backlog.finished()
        finished += backlog.finished(wait=True)
    return [problem for _, (problems,) in finished for problem in problems]


def _check_files(store: OutputStore, files: dict[str, File]) -> list[Problem]:
    with store.on_disk(files) as copy:
        faults = {name: _check_file(copy, name, expected) for name, expected in files.items()}
    return [Problem(name, fault) for name, fault in faults.items() if fault]


def _check_file(folder: Path, name: str, expected: File) -> str | None:
    """Say what is wrong with a file's size or checksum, if anything."""
    try:
        path = inside(folder, name)
        if not path.is_file():
            return "is missing"
        size = path.stat().st_size
        if size != expected.size:
            return f"has {size:,} bytes, and should have {expected.size:,}"
        return None if checksum(path) == expected.xxh3 else "has the wrong checksum"
    except TokprepError:
        return "leads out of the folder"
    except OSError as error:
        return f"cannot be read ({error.strerror})"


def _check_shard(output: Output, shard: Shard) -> list[Problem]:
    """Check a shard's checksums, and then whether its files make sense. Each check relies on those before it."""
    with output.local_copy(shard) as local:
        if problems := _check_files(local.store, shard.files):
            return problems
        reader = ShardReader(local.store, local.manifest, shard)
        checks: list[tuple[str, Callable[[ShardReader], str | None]]] = []  # Pairs of a file and its check.
        for sidecar, name in sidecars_of(shard).items():
            checks.append((name, partial(_check_sidecar_size, sidecar, name)))
        checks += [(shard.index, _check_index), (shard.file, _check_header)]
        if output.has_ids:
            checks.append((shard.file, _check_ids))
        for name, check in checks:
            try:
                fault = check(reader)
            except Exception as error:  # A library may raise anything for a bad file.
                fault = f"cannot be read ({first_line(error)})"
            if fault:
                return [Problem(name, fault)]
    return []


def _check_sidecar_size(sidecar: Sidecar, name: str, shard: ShardReader) -> str | None:
    size = shard.entry.files[name].size
    expected = shard.sidecars[sidecar].end
    if size != expected:
        return f"has {size:,} bytes, and should have {expected:,} for a value for each {sidecar.per.value}"
    return None


def _check_index(shard: ShardReader) -> str | None:
    header = shard.store.read(shard.entry.index, 0, index.HEADER_BYTES)
    if header != npy_header(index.SEGMENT, shard.entry.segments):
        return "has the wrong header"
    input_count = len(shard.manifest.inputs)
    tokens = 0
    for segments in shard.segment_blocks():
        if (segments.lengths <= 0).any():
            return "has segments out of order"
        if ((segments.table["input"] >= input_count) & ~segments.is_padding).any():
            return "names an input that the manifest does not have"
        tokens += int(segments.lengths.sum())
    if tokens != shard.entry.length:
        return f"ends at token {tokens:,}, and the shard at {shard.entry.length:,}"
    return None


def _check_header(shard: ShardReader) -> str | None:
    """Open the data file by its own header or index, as a trainer would, and compare that with the manifest."""
    sink = sink_of(shard.manifest)
    expected = shard.ids
    if not sink.describes_itself or expected is None:
        return None
    file = sink.open_file(expected.path, expected.dtype.itemsize)
    if not file:
        return "has no header or index that its trainer would know"
    if (file.ids.offset, len(file.ids), file.ids.end) != (expected.offset, len(expected), expected.end):
        return "has a header or index that disagrees with the manifest"
    if file.ends is not None and not np.array_equal(file.ends, shard.index.map()["end"]):
        return "has an index whose documents are not those that were written"
    return None


def _check_ids(shard: ShardReader) -> str | None:
    vocabulary_size = shard.manifest.tokenizer.size
    count = 0
    for block in shard.id_blocks():
        if len(block) and not 0 <= block.min() <= block.max() < vocabulary_size:
            return f"has ids from {block.min():,} to {block.max():,}, and the tokenizer only {vocabulary_size:,}"
        count += len(block)
    if count != shard.entry.length:
        return f"has {count:,} ids, and should have {shard.entry.length:,}"
    return None


def _stray_shards(output: Output) -> list[Problem]:
    """Find the files that are not in the manifest, but that a trainer's glob would take for shards."""
    suffixes: tuple[str, ...] = ()
    if output.sink.is_read_by_glob:
        suffixes = tuple({Path(shard.file).suffix for shard in output.manifest.shards})
    unknown_names = sorted(set(output.store.names()).difference(output.manifest.files))
    return [
        Problem(name, "looks like a shard, but is not in the manifest")
        for name in unknown_names
        if name.endswith(suffixes) or _SHARD_NAME.match(Path(name).name)
    ]


# Encoding a sample again


class _InputUnit(NamedTuple):
    """The part of an input that starts at `after_byte`. The index counts its records from that byte."""

    input: int
    after_byte: int


class _StoredSegment(NamedTuple):
    """A segment of the sample, as the output has it."""

    file: str
    unit: _InputUnit
    record: int
    position: int  # The position of its first token in its document.
    ids: list[int]
    seed: int  # The seed with which its transforms ran.


class _Comparison(NamedTuple):
    file: str
    origin: str
    is_same: bool


def _check_sample(output: Output, workers: int, trust_remote_code: bool) -> tuple[str, list[Problem]]:
    """Encode a sample of the documents again. Return what was done, in words, and the shards whose ids differ."""
    manifest = output.manifest
    if not output.has_ids:
        return "not tried, as this format's ids cannot be read back", []
    has_code = any(name.endswith(".py") for name in manifest.other_files)
    if output.tokenizer().facts.runs_transformers and has_code and not trust_remote_code:
        return "not tried, as the tokenizer has its own code; tokenizer.trust_remote_code=true lets that run", []

    by_unit: dict[_InputUnit, list[_StoredSegment]] = {}
    for shard in _evenly_spaced(manifest.shards, _SAMPLED_SHARDS):
        with output.local_copy(shard) as local:
            for segment in _sample_segments(SplitReader(local.store, local.manifest, [shard])):
                by_unit.setdefault(segment.unit, []).append(segment)
    if not by_unit:
        if any(_text_transforms(manifest, source.inputs[0]) is None for source in manifest.sources):
            return "not tried, as a transform of your own has changed the texts", []
        return (
            "not tried, as the inputs are missing, have changed, or are not local text files of a built-in source",
            [],
        )

    tokenizer = manifest.tokenizer
    encoder = Encoder(output.tokenizer(), tokenizer.add_bos, tokenizer.add_eos, "reference", trust_remote_code)
    compare = partial(_compare_with_input, manifest, encoder)
    with Pool(workers, compare) as pool:
        units = _evenly_spaced(list(by_unit), _MAX_SAMPLED_UNITS)
        calls = [pool.call(compare, unit, by_unit[unit]) for unit in units]
        comparisons: list[_Comparison] = [comparison for call in calls for comparison in pool.next(call)]
    differing = {comparison.file: comparison.origin for comparison in comparisons if not comparison.is_same}
    problems = [
        Problem(file, f"differs from {origin}, encoded again; has that changed?") for file, origin in differing.items()
    ]
    return f"{len(comparisons)} segments encoded again with the reference engine", problems


def _evenly_spaced(items: Sequence[Item], max_count: int) -> list[Item]:
    """Pick up to `max_count` items: the first, the last, and some in between.

    >>> _evenly_spaced("abcde", 3)
    ['a', 'c', 'e']
    """
    indexes = np.linspace(0, len(items) - 1, max_count).astype(int)
    return [items[number] for number in np.unique(indexes).tolist()]


def _sample_segments(split: SplitReader) -> Iterator[_StoredSegment]:
    """Pick segments that can be encoded again, from a split of one shard."""
    manifest = split.manifest
    (shard,) = split.shards
    candidates = shard.entry.segments
    if shard.ids is None:  # This format can only be decoded from its start, so take the first segments.
        candidates = min(candidates, _SAMPLED_SEGMENTS_PER_SHARD)
    for number in _evenly_spaced(range(candidates), _SAMPLED_SEGMENTS_PER_SHARD):
        (entry,) = shard.index[number : number + 1]
        input_number = int(entry["input"])
        if input_number == PADDING or not _source_settings(manifest, input_number):
            continue
        if _text_transforms(manifest, input_number) is None:
            continue
        start = shard.segment_start(number)
        yield _StoredSegment(
            file=shard.entry.file,
            unit=_InputUnit(input_number, int(entry["after_byte"])),
            record=int(entry["record"]),
            position=int(entry["position"]),
            ids=split.read(start, min(int(entry["end"]), start + _MAX_TEXT_BYTES)).ids.tolist(),
            seed=manifest.seed_of(shard.entry),
        )


def _compare_with_input(
    manifest: Manifest, encoder: Encoder, unit: _InputUnit, segments: list[_StoredSegment]
) -> list[_Comparison]:
    """Read the segments' records from their input, encode them, and compare the ids. This runs in a worker."""
    path = manifest.inputs[unit.input].path
    texts = read_input_records(manifest, unit.input, unit.after_byte, {segment.record for segment in segments})
    if manifest.tokenizer.chat_template:
        renderer = Renderer(ChatSettings.of(encoder.resolved), manifest.tokenizer.chat_date or None)
        for conversations in texts.values():
            renderer.render_batch(Records(conversations), trains_all=True)
    links = []  # The transforms to run again, set up as for a job with a single source.
    for name, settings in (_text_transforms(manifest, unit.input) or {}).items():
        transform = build_stage(settings).prepared(Context(name, encoder.resolved))
        links.append(NamedTransform(number=1, name=name, transform=transform, sources=frozenset([0])))
    codec = Codec(encoder, lambda entry: path)
    is_chat = (_source_settings(manifest, unit.input) or {}).get("chat")
    is_older_conversation = is_chat and not manifest.compat.has_checked_conversations
    comparisons = []
    for segment in segments:
        # A record may hold several documents, and the index does not say from which of them a segment is.
        candidates = texts.get(segment.record)
        if candidates is None or sum(map(len, candidates)) > _MAX_TEXT_BYTES:
            continue
        candidates = [text for text in candidates if text]
        transforms = Transforms(links, segment.seed)
        batch = transforms.apply(
            Documents(candidates, transforms.sample_table(candidates, encoder.id_type), codec), source=0
        )
        if manifest.tokenizer.eos_first:
            batch = batch.move_separator(manifest.tokenizer.eos_id or 0, to_front=True)
        stop = segment.position + len(segment.ids)
        is_same = any(ids[segment.position : stop] == segment.ids for ids in batch.tolist())
        if not is_same and is_older_conversation:
            continue  # An earlier release may have read it differently, so the difference shows no damage.
        comparisons.append(_Comparison(segment.file, index.origin(path, segment.record, unit.after_byte), is_same))
    return comparisons


def read_input_records(
    manifest: Manifest, input_number: int, after_byte: int, records: set[int]
) -> dict[int, list[bytes]]:
    """Read some records of an output's input again, and return the texts of those that could be reached.

    The records are counted from `after_byte`, as in the index.
    """
    settings = _source_settings(manifest, input_number)
    if not settings:
        return {}
    file = local_input(manifest.inputs[input_number].path)
    unit = Unit(replace(file, name=os.path.basename(file.path)), after_byte, file.size)
    source = build_stage(settings)
    texts: dict[int, list[bytes]] = {}
    bytes_read = 0
    try:
        for block in source.read(unit):
            for record, text in zip(block.numbers, block.texts, strict=True):
                if record in records:
                    texts.setdefault(record, []).append(text)
            bytes_read += sum(map(len, block.texts))
            if block.numbers[-1] >= max(records) or bytes_read > _MAX_READ_BYTES:
                break
    except (TokprepError, OSError):
        return {}
    return texts


def _source_settings(manifest: Manifest, input_number: int) -> dict[str, Any] | None:
    """Return the settings with which to read an input again, or None if it is gone or its source is not trusted."""
    settings = source_configs(manifest)[source_number(manifest, input_number)]
    is_trusted = settings["_target_"] in _TRUSTED_SOURCES and _has_no_nested_stage(settings)
    return settings if is_trusted and input_is_available(manifest, input_number) else None


def _text_transforms(manifest: Manifest, input_number: int) -> dict[str, Any] | None:
    """Return the settings of the transforms that changed an input's texts, or None if any of them is not trusted."""
    source = manifest.sources[source_number(manifest, input_number)]
    transforms = {name: manifest.config["transform"][name] for name in source.changed}
    for settings in transforms.values():
        is_built_in = is_shipped(settings["_target_"]) and settings["_target_"].startswith("tokprep.transforms.")
        if not (is_built_in and _has_no_nested_stage(settings)):
            return None
        if not getattr(build_stage(settings), "is_self_contained", False):
            return None
    return transforms


def _has_no_nested_stage(settings: dict[str, Any]) -> bool:
    return not any(isinstance(value, dict) for value in settings.values())
