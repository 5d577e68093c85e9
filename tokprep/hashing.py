"""The hashes behind orders, splits and checksums. Stored outputs depend on them: they may never change."""

import json
from pathlib import Path

import msgspec
import numpy as np
import xxhash
from numpy.typing import ArrayLike, NDArray

BLOCK_BYTES = 1 << 20


def scramble(*values: ArrayLike) -> NDArray[np.uint64]:
    """Hash integers element by element, with one round of SplitMix64 for each argument.

    >>> hex(scramble(0)[0])
    '0xe220a8397b1dcdaf'
    """
    state = np.zeros(1, np.uint64)
    for value in values:
        state = state + np.asarray(value).astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        state ^= state >> np.uint64(31)
    return state


def fingerprint(value: object) -> str:
    """Return 32 hex digits that identify any value that JSON can hold, whatever the order of its keys."""
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def quick_fingerprint(value: object) -> str:
    """Return the same as `fingerprint`, but several times as fast on a vocabulary.

    The value must have no floats. Its lists may be `msgspec.Raw`.
    """
    text = msgspec.json.format(msgspec.json.encode(value, order="sorted"), indent=0).decode()
    # `json.dumps` escapes characters beyond ASCII, and msgspec does not. To get the same escapes, the whole JSON text
    # is passed through `json.dumps` as one string, and the enclosing quotes are dropped.
    escaped = json.dumps(text)[1:-1].encode()
    # That step also escaped the text's own backslashes and quotes. Undo this, with NUL as a placeholder for backslash.
    escaped = escaped.replace(b"\\\\", b"\0").replace(b'\\"', b'"').replace(b"\0", b"\\")
    return xxhash.xxh3_128_hexdigest(escaped)


def checksum(path: Path) -> str:
    """Return the XXH3-64 of a file, as `xxhsum -H3` prints it."""
    return checksums(path, starts={0})[0]


def checksum_of_bytes(content: bytes) -> str:
    """Return the `checksum` of a file that has this content."""
    return xxhash.xxh3_64_hexdigest(content)


def checksums(path: Path, starts: set[int]) -> dict[int, str]:
    """Map each offset in `starts` to the checksum of the file from there to its end. The file is read once."""
    digests = {start: xxhash.xxh3_64() for start in starts}
    block = memoryview(bytearray(BLOCK_BYTES))
    position = 0
    with path.open("rb", buffering=0) as file:
        while size := file.readinto(block):
            for start, digest in digests.items():
                digest.update(block[max(start - position, 0) : size])
            position += size
    return {start: digest.hexdigest() for start, digest in digests.items()}
