"""Turns a read into chunks of ids: it reads the texts, and runs the transforms and the tokenizer on them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from tokprep import tables
from tokprep.batch import Batch, Schema
from tokprep.inputs import Input
from tokprep.jobspec.sources import ResolvedSource
from tokprep.output.index import locate
from tokprep.pipeline.reads import Position, Read
from tokprep.pipeline.workers.block_layout import Chunk
from tokprep.pipeline.workers.cache import Cache
from tokprep.pipeline.workers.read import Portion, TextChunk, read_portion, read_texts
from tokprep.runtime import worker
from tokprep.sizes import Sizes
from tokprep.tokenization.encoder import Encoder
from tokprep.transforms.base import ChunkOrigin
from tokprep.transforms.chain import Transforms
from tokprep.transforms.documents import Codec, Documents

_LEAST_CHUNK_BYTES = 64 << 10
_GUESSED_BYTES_PER_TOKEN = 2  # It is on the low side, so that little is encoded in vain.


@dataclass
class ChunkEncoder:
    """Makes the chunks of a job's reads."""

    sources: Sequence[ResolvedSource]
    inputs: Sequence[Input]
    encoder: Encoder
    transforms: Transforms
    schema: Schema
    sizes: Sizes
    cache: Cache | None

    def chunks(self, read: Read, start: Position, enough_tokens: float) -> Iterator[Chunk]:
        """Yield the encoded chunks of a read, from `start` on. `enough_tokens` keeps them small if little is needed.

        They come from the cache up to its first miss. If another worker is idle, they may end early, with `unread`.
        """
        while self.cache and start < read.end:
            chunk = self.cache.get(read, start)
            if chunk is None:
                break
            start = chunk.info.end
            yield self._transform_ids(read, chunk)

        def should_share() -> bool:
            # Workers that share a unit go some chunks too far, which would outweigh a small demand.
            return enough_tokens > self.sizes.chunk_bytes and worker.has_idle_peer()

        source = self.sources[read.source]
        sizes = replace(self.sizes, chunk_bytes=self.chunk_bytes(read, enough_tokens))
        yield from self._encode_all(read, start, read_texts(source, self.inputs, read, start, sizes, should_share))

    def chunks_of_portion(self, read: Read, portion: Portion) -> Iterator[Chunk]:
        """Yield the encoded chunks of a portion that another worker has cut."""
        sizes = replace(self.sizes, chunk_bytes=self.chunk_bytes(read))
        texts = read_portion(self.sources[read.source], self.inputs, read, portion, sizes)
        return self._encode_all(read, portion.start, texts)

    def encode(self, read: Read, chunk: TextChunk) -> Batch:
        """Run the user's transforms and the tokenizer on a chunk's texts. This is all the work that the cache saves."""
        table = tables.convert(chunk.table, self.transforms.chunk_schema(self.schema.id_type).table_type)
        is_tokenized = self.sources[read.source].is_tokenized
        documents = Documents(chunk.texts, table, self._codec, is_tokenized=is_tokenized, fields=chunk.fields)
        return self.transforms.apply(documents, read.source, held_out_only=read.share.held_out_only)

    def _encode_all(self, read: Read, start: Position, text_chunks: Iterator[TextChunk]) -> Iterator[Chunk]:
        """Encode the consecutive chunks that begin at `start`, and put them into the cache."""
        for texts in text_chunks:
            chunk = Chunk(self.encode(read, texts), texts.info, texts.unread)
            if self.cache:
                self.cache.put(read, start, chunk)
            start = chunk.info.end
            yield self._transform_ids(read, chunk)

    def _transform_ids(self, read: Read, chunk: Chunk) -> Chunk:
        origin = ChunkOrigin(read.source, read.share, read.epoch)
        return chunk._replace(batch=self.transforms.on_ids(self.schema.conform(chunk.batch), origin))

    def chunk_bytes(self, read: Read, enough_tokens: float = math.inf) -> int:
        """Return the size of a chunk's text. It is smaller if little is needed, or if the slow tokenizer is in use."""
        most_bytes = self.sizes.chunk_bytes
        if self.encoder.why_slow and not self.sources[read.source].is_tokenized:
            most_bytes = max(most_bytes // 8, 1)
        needed_bytes = max(enough_tokens * _GUESSED_BYTES_PER_TOKEN, _LEAST_CHUNK_BYTES)
        return int(min(needed_bytes, most_bytes))

    @cached_property
    def _codec(self) -> Codec:
        return Codec(self.encoder, partial(locate, self.inputs), [source.first for source in self.sources])
