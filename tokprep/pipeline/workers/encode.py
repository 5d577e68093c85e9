"""From a read to chunks of ids: read, transform the texts, encode, and transform the ids."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np

from tokprep import tables
from tokprep.batch import Batch
from tokprep.errors import TokprepError
from tokprep.inputs import Input
from tokprep.output.index import locate
from tokprep.pipeline.reads import Position, Read
from tokprep.pipeline.workers import read as reading
from tokprep.pipeline.workers.cache import Cache, Chunk
from tokprep.schema import Schema
from tokprep.spec.resolved import ResolvedSource
from tokprep.tables import Array, Status
from tokprep.tokenization.encoder import Encoder, EnginesDisagree
from tokprep.transforms.base import Origin, Transforms

AUDIT_ONE_IN = 2000
_LEAST_CHUNK_BYTES = 64 << 10
_GUESS_BYTES_PER_TOKEN = 2  # on the low side, so that little is encoded in vain


@dataclass
class ChunkEncoder:
    sources: Sequence[ResolvedSource]
    inputs: Sequence[Input]
    encoder: Encoder
    transforms: Transforms
    schema: Schema
    cache: Cache | None

    def chunks(self, read: Read, start: Position, enough_tokens: float) -> Iterator[Chunk]:
        """`enough_tokens` only sizes the chunks."""
        origin = Origin(read.source, read.share, read.epoch)
        for batch, info in self._encoded(read, start, enough_tokens):
            yield Chunk(self.transforms.on_ids(self.schema.conform(batch), origin), info)

    def _encoded(self, read: Read, start: Position, enough_tokens: float) -> Iterator[Chunk]:
        """Each cached chunk names the next, so the start of a file is of use even if a budget stopped the rest."""
        source = self.sources[read.source]
        while self.cache and start < read.end and (chunk := self.cache.get(read, start)):
            start = chunk.info.end
            yield chunk
        most = reading.CHUNK_BYTES // (8 if self.encoder.why_slow and not source.is_tokenized else 1)
        chunk_bytes = int(min(max(enough_tokens * _GUESS_BYTES_PER_TOKEN, _LEAST_CHUNK_BYTES), max(most, 1)))
        for found in reading.read_texts(source, self.inputs, read, start, chunk_bytes):
            chunk = Chunk(self.encode(read.source, found.texts, found.table), found.info)
            if self.cache:
                self.cache.put(read, start, chunk)
            start = chunk.info.end
            yield chunk

    def encode(self, source: int, texts: list[bytes], table: Array) -> Batch:
        table = tables.convert(table, self.transforms.text_schema(self.schema.id_type).table_type)
        if self.sources[source].is_tokenized:
            table["length"], table["text_bytes"] = table["text_bytes"] // 4, 0
            return Batch(np.frombuffer(b"".join(texts), "<u4").astype(self.encoder.id_type), table)
        texts, is_kept = self.transforms.on_texts(texts, table, source), table["status"] == Status.KEPT
        kept = np.flatnonzero(is_kept)
        # The sample goes by the text, so it is the same in every run. A source's first document is always in it.
        opens_source = (table["input"] == self.sources[source].first) & (table["piece"] + table["ordinal"] == 0)
        audit = np.flatnonzero(((table["hash"] % AUDIT_ONE_IN == 0) | opens_source)[kept])
        try:
            encoded = self.encoder.encode(texts if is_kept.all() else list(compress(texts, is_kept)), audit.tolist())
        except EnginesDisagree as disagreement:
            place = locate(self.inputs, table[kept[disagreement.document]])
            raise TokprepError(
                f"gigatoken and the reference engine disagree on {place}. "
                "Build again with tokenizer.engine=reference, and please report that document."
            ) from None
        for column in ("length", "special_text"):
            table[column][kept] = encoded.table[column]
        table["status"][kept[encoded.table["length"] == 0]] = Status.EMPTY
        return Batch(encoded.ids, table)
