"""Takes the removed documents out of a source's stream: those that a worker has marked, and the duplicates.

It works on a window of documents at a time, and only when the mix asks for the source. So which copy of a document
counts as the first never depends on timing, even across the sources of a mix.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tokprep import tables
from tokprep.hashing import scramble
from tokprep.ordering import stream
from tokprep.ordering.dedup_index import DedupIndex
from tokprep.output import logs
from tokprep.output.checkpoint import Counts, StreamState
from tokprep.pipeline.counts import CHANGED, REMOVED, counts_by_rule, rule_key, score_histogram, score_key
from tokprep.pipeline.reader import Reader, StoppedAtDamage
from tokprep.pipeline.workers.kept import kept_lines
from tokprep.runtime.block_store import BlockStore
from tokprep.sizes import Sizes
from tokprep.tables import Array
from tokprep.transforms.chain import NamedTransform
from tokprep.transforms.documents import RULE, SCORE
from tokprep.transforms.duplicates import KEYS

_MOST_RULES = 50  # A user's function may give each document another reason.
_OTHER_RULES = "other reasons"


class Cleaner(stream.Windowed):
    """A `Stream` of the documents that a source's transforms keep. It lists and counts the others.

    Args:
        reader: The source's documents.
        state: Where to go on from.
        links: The source's transforms.
        dedup_indexes: The index of each transform that finds duplicates, by its number.
        store: Has the blocks, from which the kept fields of removed documents are read.
        duplicate_scope: If this is given, only documents that were cleaned with the same scope count as earlier copies.
        sizes: Has the size of the window.
    """

    _STATE_FIELD = "cleaned"

    def __init__(
        self,
        reader: Reader,
        state: StreamState,
        links: Sequence[NamedTransform],
        dedup_indexes: Mapping[int, DedupIndex],
        store: BlockStore,
        duplicate_scope: int | None,
        sizes: Sizes,
    ) -> None:
        self._reader = reader
        self._links = links
        self._dedup_indexes = dedup_indexes
        self._store = store
        self._duplicate_scope = duplicate_scope
        self._window_tables: list[Array] = []
        self._blocks_in_use: set[int] = set()
        self._damage: StoppedAtDamage | None = None
        window_size = sizes.cleaning_window_documents, sizes.cleaning_window_tokens
        super().__init__(reader, state, lambda: stream.Window(*window_size))

    def peek(self) -> Array | None:
        table = super().peek()
        if table is None and self._damage:
            raise self._damage
        return table

    def _peek_upstream(self) -> Array | None:
        """Peek at the reader, and end the window at a damaged record. `peek` raises its error if more is asked for."""
        try:
            return self._reader.peek()
        except StoppedAtDamage as damage:
            self._damage = damage
            return None

    def _spent_upstream(self) -> list[int]:
        """Free the blocks that the reader is done with if they hold no kept document, and return the others.

        Blocks are usually freed when a step ends. If nearly all documents are removed, that may take very long.
        """
        spent = set(self._reader.spent_blocks())
        for block in spent - self._blocks_in_use:
            self._store.release(block)
        with_kept_documents = spent & self._blocks_in_use
        self._blocks_in_use -= with_kept_documents
        return list(with_kept_documents)

    def _add_to_window(self, table: Array) -> None:
        self._window_tables.append(table)

    def _emit_window(self, skip: int) -> Iterator[Array]:
        table = tables.join(self._window_tables)
        self._window_tables = []
        if not len(table):
            return iter(())
        verdicts = self._judge(table)
        is_removed = verdicts["removed_by"] > 0
        removals = tables.where(verdicts, is_removed)
        removed = tables.where(table, is_removed)
        kept = tables.where(table, ~is_removed)

        rules = _rules_of(removed, removals)
        counts = self._count(removals, kept) | self._count_rules(removals, rules) | self._count_scores(table, verdicts)
        totals = self._reader.recount(removed, counts)
        total_removed = sum(totals.get(REMOVED + link.name, 0) for link in self._links)
        self._reader.log.add_removed(removals, lambda: kept_lines(self._store, removed), rules, total_removed)
        self._blocks_in_use.update(np.unique(kept["block"]).tolist())
        return iter([_without_spent_columns(kept[skip:])])

    def _judge(self, table: Array) -> Array:
        """Return a row of the type `logs.REMOVAL` for each document. One that stays has 0 in `removed_by`."""
        verdicts = tables.convert(table, logs.REMOVAL)
        verdicts["origin"] = tables.convert(table, logs.ORIGIN)
        for link in self._links:
            if link.number not in self._dedup_indexes:
                continue
            reaching = np.flatnonzero(link.is_reached(verdicts["removed_by"]))
            if len(reaching):
                duplicates, first_occurrences = self._find_duplicates(link, table.take(reaching))
                verdicts["removed_by"][reaching[duplicates]] = link.number
                verdicts["owner"][reaching[duplicates]] = tables.convert(first_occurrences, logs.ORIGIN)
        return verdicts

    def _find_duplicates(self, link: NamedTransform, table: Array) -> tuple[Array, Array]:
        """Return the indexes of the duplicates in a table, and the first occurrence of each."""
        index = self._dedup_indexes[link.number]
        (key_column,) = link.transform.columns
        keys = table[key_column.name]
        if self._duplicate_scope is None:
            return index.claim(table, keys)
        # The plain keys are claimed only to keep copies of these documents out of training. The scoped keys decide.
        index.claim(table, keys)
        return index.claim(table, keys ^ scramble(self._duplicate_scope))

    def _count(self, removals: Array, kept: Array) -> Counts:
        """Count the documents that each transform has removed, and the kept ones that it has changed."""
        counts: Counts = {}
        for link in self._links:
            counts[REMOVED + link.name] = int(np.count_nonzero(removals["removed_by"] == link.number))
            link_bit = 1 << (link.number - 1)
            counts[CHANGED + link.name] = int(np.count_nonzero(kept["changed_by"] & link_bit))
        return counts

    def _count_rules(self, removals: Array, rules: Sequence[bytes]) -> Counts:
        """Count the removals by rule. Of each transform, the first rules to occur are counted by their names."""
        counts = Counter[str]()
        occurrences = Counter(zip(removals["removed_by"].tolist(), rules, strict=False))
        for link in self._links:
            its_rules = {
                rule.decode(): count for (by, rule), count in occurrences.items() if rule and by == link.number
            }
            known = set(counts_by_rule(self._reader.counts(), link.name)) if its_rules else set()
            for rule, count in its_rules.items():
                if len(known) < _MOST_RULES:
                    known.add(rule)
                counts[rule_key(link.name, rule if rule in known else _OTHER_RULES)] += count
        return dict(counts)

    def _count_scores(self, table: Array, verdicts: Array) -> Counts:
        counts: Counts = {}
        for link in self._links:
            if link.score_column:
                histogram = score_histogram(table[link.score_column][link.is_reached(verdicts["removed_by"])]).tolist()
                counts |= {score_key(link.name, number): count for number, count in enumerate(histogram) if count}
        return counts


def _rules_of(removed: Array, removals: Array) -> list[bytes]:
    """Return the rule of each removed document, or an empty list if none has one."""
    if RULE.name not in (removed.dtype.names or ()):
        return []
    # A worker's rule does not hold for a document that an earlier transform has since found to be a duplicate.
    rules = np.where(removed["removed_by"] == removals["removed_by"], removed[RULE.name], b"").tolist()
    return rules if any(rules) else []


def _without_spent_columns(table: Array) -> Array:
    """Drop keys, rules and scores. They may be most of an entry, and a global shuffle sorts entries on disk."""
    spent = (KEYS, RULE.name, SCORE)
    columns = [(name, *layout) for name, *layout in table.dtype.descr if not name.startswith(spent)]
    return tables.convert(table, np.dtype(columns))
