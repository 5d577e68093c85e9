"""Check an output against the documents from which it was made. This reads the files without any of tokprep's code."""

import json
import math
import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from tests.combinations.corpus import BENCHMARK, EOS, MIN_CHARS, REPEATED, Document

_PADDING = 0xFFFFFFFF  # The input of a segment of padding.
_RECORD_BITS = 40  # The higher bits of a record's number are its member's in an archive.
_FIM = re.compile(f"{chr(257)}(?P<prefix>.*){chr(258)}(?P<suffix>.*){chr(259)}(?P<middle>.*)", re.DOTALL)


@dataclass
class Segment:
    """A run of one document's tokens in a shard."""

    document: Document
    split: str
    position: int  # Of its first token in the document.
    length: int
    ids: list[int] | None  # None if the sink stores text.
    mask: list[bool] | None
    kept: dict


class Output:
    """A finished output of a combination, as a list of segments."""

    def __init__(self, folder, combination):
        self.folder = Path(folder)
        self.combination = combination
        self.manifest = json.loads((self.folder / "manifest.json").read_bytes())
        self.segments = [segment for shard in self.manifest["shards"] for segment in self._read_segments(shard)]

    def documents(self, split):
        """List the documents that begin in a split, once for each time that they do."""
        return [segment.document for segment in self.segments if segment.split == split and segment.position == 0]

    def contents(self, split):
        """Return the `_content` of each document of which a split has any part."""
        return {_content(segment.document) for segment in self.segments if segment.split == split}

    def tokens(self, split):
        return sum(segment.length for segment in self.segments if segment.split == split)

    def expected_tokens(self, document):
        """Return a document's ids, and for each whether it is trained on."""
        if document.turns:
            return _conversation_tokens(document.turns, self.combination.train_on)
        tokenizer = self.manifest["tokenizer"]
        text = list(document.text.encode())
        ids = [EOS, *text] if tokenizer["eos_first"] else [*text, EOS]
        if tokenizer["add_bos"] and document.source.kind != "tokens":
            ids.insert(0, EOS)  # The tokenizer `bytes` has one id for both.
        return ids, [True] * len(ids)

    def _read_segments(self, shard):
        index = np.load(self.folder / shard["index"])
        ids, mask = read_shard(self.folder, self.manifest, shard)
        assert ids is None or len(ids) == shard["length"], f"{shard['file']} has the wrong length"
        kept_path = (self.folder / shard["index"]).with_suffix(".kept")
        kept_lines = kept_path.read_bytes().splitlines() if kept_path.exists() else [b"{}"] * len(index)
        edges = pairwise([0, *index["end"].tolist()])
        origins = index[["input", "record", "after_byte", "position"]].tolist()
        for (start, end), (input_number, record, after_byte, position), kept in zip(
            edges, origins, kept_lines, strict=True
        ):
            if input_number == _PADDING:
                assert mask is None or not any(mask[start:end]), f"{shard['file']} trains on padding"
                continue
            document = self._document_at(self.manifest["inputs"][input_number], record, after_byte)
            assert shard.get("source") in (None, document.source.name), f"{shard['file']} has another source's document"
            own_ids = ids[start:end] if ids else None
            own_mask = mask[start:end] if mask else None
            yield Segment(document, shard["split"], position, end - start, own_ids, own_mask, json.loads(kept))

    def _document_at(self, listed_input, record, after_byte):
        """Find the document that an index names. `record` counts from 1, from the first record after that byte."""
        file = self.combination.files[listed_input["path"]]
        start = after_byte
        if listed_input["path"].endswith(".npy"):  # A range of bytes stands for the same fraction of the tokens.
            start = file.starts[-1] * after_byte // listed_input["size"]
        index = int(np.searchsorted(file.starts, start)) + record % (1 << _RECORD_BITS) - 1
        assert index >= 0 and file.records[index], f"{listed_input['path']} has no document at {record, after_byte}"
        return file.records[index]


def read_shard(folder, manifest, shard):
    """Return a shard's ids and its loss mask as lists. Either is None if the shard does not store it."""
    path = folder / shard["file"]
    if manifest["format"] == "text":
        return None, None
    if manifest["format"] == "mds":
        return _read_mds(path.read_bytes(), manifest)
    if manifest["format"] == "parquet":
        return _join_rows(pq.ParquetFile(path).read(use_threads=False).to_pylist())
    if manifest["format"] == "jsonl":
        return _join_rows([json.loads(line) for line in path.read_bytes().splitlines()])
    ids = np.fromfile(path, manifest["dtype"], shard["length"], offset=shard["offset"]).tolist()
    masks = [name for name in shard["files"] if name.endswith(".mask")]
    return ids, np.fromfile(folder / masks[0], bool).tolist() if masks else None


def _join_rows(rows):
    ids = [token for row in rows for token in row.get("input_ids", row.get("token_ids"))]
    mask = [label != -100 for row in rows for label in row.get("labels", ())]
    return ids, mask or None


def _read_mds(content, manifest):
    """An MDS shard has a row count, the rows' offsets, a JSON header, and then each row's columns side by side."""
    row_count = int.from_bytes(content[:4], "little")
    offsets = np.frombuffer(content, "<u4", row_count + 1, 4)
    header = json.loads(content[4 * (row_count + 2) : offsets[0]])
    types = {"loss_mask": "?"}
    row_type = [(name, types.get(name, manifest["dtype"]), manifest["row_tokens"]) for name in header["column_names"]]
    rows = np.frombuffer(content, row_type, row_count, offsets[0])
    columns = {name: rows[name].ravel().tolist() for name in header["column_names"]}
    mask = columns.pop("loss_mask", None)
    (ids,) = columns.values()
    return ids, mask


def _conversation_tokens(turns, train_on):
    ids, mask = [], []
    for number, (role, content) in enumerate(turns, 1):
        opening = f"<{role}>".encode()
        body = f"{content}</s>".encode()
        is_trained = {"all": True, "assistant": role == "assistant", "last": number == len(turns)}[train_on]
        ids += [*opening, *body]
        mask += [train_on == "all"] * len(opening) + [is_trained] * len(body)
    return ids, mask


def _content(document):
    """Return what makes two documents copies of each other. Tokens are never compared with text."""
    return document.source.kind == "tokens", json.dumps(document.turns or document.text)


def _words(document):
    """Return what near copies have in common."""
    return tuple(re.findall(r"\w+", document.text.lower()))


def _is_filtered_out(document, combination):
    """Return whether a transform has to remove a document for its own text."""
    removes = {
        "length": len(document.text) < MIN_CHARS,
        "repeats": REPEATED in document.text,
        "decontaminate": any(text in document.text for text in BENCHMARK),
    }
    return any(removes[name] and combination.applies(name, document.source) for name in removes)


def check(output, settings, paths, earlier=None):
    """Assert all that the oracle knows of an output that was built from `paths`, and `after` the output `earlier`."""
    _check_tokens(output)
    _check_infilling(output)
    _check_counts(output)
    _check_splits(output, earlier)
    _check_removals(output, settings)
    _check_limits(output, settings)
    _check_order(output, settings)
    _check_nothing_is_lost(output, settings, paths, earlier)


def _check_tokens(output):
    """Each segment has its document's ids, mask and kept field."""
    # As labels, the first token of a segment may be left out, since nothing predicts it.
    first_label = 1 if output.manifest["format"] in ("parquet", "jsonl") else 0
    for segment in output.segments:
        document = segment.document
        expected_fields = {"id": f"d{document.id}"} if document.source.keeps_id else {}
        assert segment.kept == expected_fields, f"document {document.id} has the fields {segment.kept}"
        if segment.ids is None or output.combination.applies("fim", document.source):
            continue
        ids, mask = output.expected_tokens(document)
        span = slice(segment.position, segment.position + segment.length)
        assert segment.ids == ids[span], f"document {document.id} has wrong ids from {segment.position} on"
        if segment.mask is None:
            assert all(mask), f"document {document.id} has no mask"
        else:
            assert segment.mask[first_label:] == mask[span][first_label:], f"document {document.id} has a wrong mask"


def _check_infilling(output):
    """A document that `fim` has rearranged gives its text when it is put back in order."""
    ids_by_position = defaultdict(dict)
    for segment in output.segments:
        if segment.ids and output.combination.applies("fim", segment.document.source):
            ids_by_position[segment.document].update(enumerate(segment.ids, segment.position))
    for document, ids in ids_by_position.items():
        written = "".join(chr(token) for _, token in sorted(ids.items()) if token != EOS)
        original = document.text.encode().decode("latin-1")
        parts = _FIM.fullmatch(written)
        if parts and len(written) == len(original) + 3:
            assert parts["prefix"] + parts["middle"] + parts["suffix"] == original, f"fim broke document {document.id}"
        elif chr(257) not in written and len(ids) == max(ids) + 1:  # It was left as it is, and has no gaps.
            assert original.startswith(written), f"document {document.id} has wrong ids"


def _check_counts(output):
    """Every record and token that was read is either written or counted."""
    manifest = output.manifest
    for split, totals in manifest["splits"].items():
        assert totals["tokens"] == output.tokens(split), f"the manifest miscounts the tokens of {split}"
    tokens_read = sum(source["read"]["tokens"] for source in manifest["sources"])
    tokens_written = output.tokens("train") + output.tokens("val")
    assert tokens_read == tokens_written + sum(manifest["dropped"].values()), "tokens were dropped uncounted"
    all_removed = 0
    for source in manifest["sources"]:
        removed = sum(source.get("removed", {}).values())
        accounted_for = source["read"]["documents"] + sum(source["skipped"].values()) + removed
        assert source["read"]["records"] == accounted_for, f"{source['name']} lost records uncounted"
        all_removed += removed
    log = output.folder / "removed.log"
    assert all_removed == (len(log.read_bytes().splitlines()) if log.exists() else 0), "removed.log is incomplete"


def _check_splits(output, earlier):
    """No document is in both training and validation, or comes again in a later phase."""
    train, val = output.contents("train"), output.contents("val")
    assert not train & val, "training has documents of validation"
    if earlier:
        assert not train & (earlier.contents("train") | earlier.contents("val")), "training repeats the earlier phase"
        assert not val & earlier.contents("train"), "validation has documents that the earlier phase trained on"


def _check_removals(output, settings):
    """No document is there that a transform should have removed, or more often than its epochs allow."""
    combination = output.combination
    for split in ("train", "val"):
        occurrences = Counter(output.documents(split))
        for document, times in occurrences.items():
            allowed = math.ceil(document.source.max_epochs) if split == "train" else 1
            assert times <= allowed, f"document {document.id} is in {split} {times} times"
            assert not _is_filtered_out(document, combination), f"document {document.id} was not removed"
        sources_are_apart = split == "val" and settings.get("val_per_source")
        for name, key_of in (("dedup", lambda document: document.text), ("near_dedup", _words)):
            keys = [
                (key_of(document), document.source.kind == "tokens", document.source if sources_are_apart else None)
                for document in occurrences
                if combination.applies(name, document.source)
            ]
            assert len(keys) == len(set(keys)), f"{name} left copies in {split}"


def _check_limits(output, settings):
    """Training has no more than its limits allow, and exactly `max_tokens` if that is what stopped it."""
    manifest = output.manifest
    if settings.get("per_file"):  # The limits apply to each file.
        return
    if "max_rows" in settings:
        assert manifest["splits"]["train"]["rows"] <= settings["max_rows"], "training has more than max_rows"
    if "max_tokens" in settings:
        shortfall = settings["max_tokens"] - output.tokens("train")
        assert shortfall >= 0, "training has more than max_tokens"
        if manifest["stopped_by"] == "max_tokens" and not manifest["warnings"] and "max_rows" not in settings:
            assert shortfall <= manifest["dropped"]["short_row"], "training has less than max_tokens"


def _check_order(output, settings):
    """If nothing reorders the documents, they are in the order of the input."""
    is_partitioned = settings.get("per_file") or settings.get("parts")
    is_rearranged = settings["shuffle"] != "none" or type(settings["packer"]).__name__ == "BestFit"
    if not (is_partitioned or is_rearranged or output.combination.is_mix):
        ids = [document.id for document in output.documents("train")]
        assert ids == sorted(ids), "the documents are out of order"


def _check_nothing_is_lost(output, settings, paths, earlier):
    """If only transforms may take a document away, all others are there, except in a last short row."""
    combination = output.combination
    overflow = settings["packer"].overflow
    drops_long_documents = "seq_len" in settings and (
        overflow == "drop" or (overflow == "auto" and combination.has_chat)
    )
    reasons_for_losses = [
        combination.is_mix,
        settings.keys() & {"max_tokens", "max_rows", "max_docs", "val_tokens"},
        drops_long_documents,
        output.manifest["skipped"].get("untrained"),
        earlier and earlier.manifest["config"]["val_fraction"],
    ]
    if any(reasons_for_losses):
        return
    used_earlier = earlier.contents("train") | earlier.contents("val") if earlier else set()
    offered = [document for document in combination.documents(paths) if _content(document) not in used_earlier]
    wanted = [document for document in offered if not _is_filtered_out(document, combination)]
    written = output.documents("train") + output.documents("val")
    if "near_dedup" in settings["transform"]:
        # A document may go as a near copy of one that a filter removes later, or for a benchmark text that they share.
        exempt = {
            _words(document)
            for document in offered
            if _is_filtered_out(document, combination) or any(text in document.text for text in BENCHMARK)
        }
        lost = set(map(_words, wanted)) - set(map(_words, written)) - exempt
    elif "dedup" in settings["transform"]:
        lost = {document.text for document in wanted} - {document.text for document in written}
    else:
        lost = set(wanted) - set(written)
    shortest_document = 10
    assert len(lost) * shortest_document <= output.manifest["dropped"]["short_row"], f"{len(lost)} documents are lost"


def count_occurrences(output, text):
    """Count a text's occurrences, overlapping ones too, within the parts of the documents that were written."""
    written_positions = defaultdict(set)
    for segment in output.segments:
        written_positions[segment.document].update(range(segment.position, segment.position + segment.length))
    needle = text.encode().decode("latin-1")
    total = 0
    for document, positions in written_positions.items():
        ids, _ = output.expected_tokens(document)
        for match in re.finditer(f"(?={re.escape(needle)})", "".join(map(chr, ids))):
            total += positions.issuperset(range(match.start(), match.start() + len(needle)))
    return total
