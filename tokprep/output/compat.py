"""What differs between the versions of the stored format. No other module compares version numbers.

An output is finished, repaired and grown in the version in which it was begun, with that version's bytes.
"""

from dataclasses import dataclass

FORMAT_VERSION = 3
"""The version in which new outputs are begun."""


@dataclass(frozen=True, kw_only=True)
class Compat:
    """The behaviours of one format version, by name."""

    has_hashes: bool  # The index has the hash of each document.
    has_seq_lengths: bool  # Packed rows in tables have `seq_lengths`, and no label at a document's first token.
    has_exact_unigram: bool  # Unigram tokenizers such as T5's are corrected to give `AutoTokenizer`'s ids.
    has_content_identity: bool  # The identity has a hash of each set or array that a stage holds.
    reports_inputs: bool  # The manifest has each source's kinds of file and fields, and warnings about the input.
    knows_local_splits: bool  # Names such as `test.jsonl` mark the splits of a local source.
    counts_rules: bool  # A user's function can name the rule by which it removes a document.
    reports_unused_sources: bool  # The manifest warns if a mix has ended with most of a source unused.
    has_checked_conversations: bool  # All its conversations were read, checked and masked by today's rules.
    has_portable_tokenizer: bool  # The copy of the tokenizer loads in transformers 4.57 too.

    @classmethod
    def of(cls, format_version: int) -> "Compat":
        """Return the behaviours of a version.

        >>> Compat.of(1).has_hashes, Compat.of(2).has_hashes
        (False, True)
        """
        since_2 = format_version >= 2
        return cls(
            has_hashes=since_2,
            has_seq_lengths=since_2,
            has_exact_unigram=since_2,
            has_content_identity=since_2,
            reports_inputs=since_2,
            knows_local_splits=since_2,
            counts_rules=format_version >= 3,
            reports_unused_sources=format_version >= 3,
            has_checked_conversations=format_version >= 3,
            has_portable_tokenizer=format_version >= 3,
        )


def is_too_new(format_version: int) -> bool:
    """Return whether only a later release can read this version."""
    return format_version > FORMAT_VERSION
