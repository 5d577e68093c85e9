"""From a read to chunks of ids: read, transform and encode, and mark the entries."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from tokprep import tables
from tokprep.batch import Batch
from tokprep.inputs import Input
from tokprep.output.index import locate
from tokprep.pipeline.reads import Position, Read
from tokprep.pipeline.workers import read as reading
from tokprep.pipeline.workers.cache import Cache, Chunk
from tokprep.schema import Schema
from tokprep.spec.resolved import ResolvedSource
from tokprep.tables import Array
from tokprep.tokenization.encoder import Encoder
from tokprep.transforms.base import Origin
from tokprep.transforms.chain import Transforms
from tokprep.transforms.documents import Codec, Documents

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
            chunk = Chunk(self.encode(read, found.texts, found.table), found.info)
            if self.cache:
                self.cache.put(read, start, chunk)
            start = chunk.info.end
            yield chunk

    def encode(self, read: Read, texts: list[bytes], table: Array) -> Batch:
        table = tables.convert(table, self.transforms.chunk_schema(self.schema.id_type).table_type)
        documents = Documents(texts, table, self._codec, is_tokenized=self.sources[read.source].is_tokenized)
        return self.transforms.apply(documents, read.source, held_out_only=read.share.held_out_only)

    @cached_property
    def _codec(self) -> Codec:
        return Codec(self.encoder, partial(locate, self.inputs), [source.first for source in self.sources])
