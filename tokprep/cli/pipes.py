"""Let the command run to its end when nobody reads its output, as with `tokprep ... | head -1`.

Writing to a pipe whose reader has gone raises `BrokenPipeError`. That would fail a job whose files are fine, and stop
the rest of a sweep. So the text is dropped, and the exit status says only how the work itself went.
"""

import io
import os
import sys
from typing import Any, TextIO


class _Pipe(io.FileIO):
    """A file descriptor that discards what is written to it once its reader has gone."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            return len(data)


def ignore_closed_pipes() -> None:
    """Replace this process's stdout and stderr by streams that do not fail when they are closed at the other end.

    A stream that something else has replaced is left alone, so a second call does nothing.
    """
    if sys.stdout is sys.__stdout__:
        sys.stdout = _reopened(sys.__stdout__)
    if sys.stderr is sys.__stderr__:
        sys.stderr = _reopened(sys.__stderr__)


def _reopened(stream: io.TextIOWrapper | None) -> TextIO:
    if stream is None:  # It was closed before the command began, as with `>&-`.
        return open(os.devnull, "w")
    stream.flush()
    pipe = _Pipe(stream.fileno(), "w", closefd=False)
    flushes_lines = bool(stream.line_buffering or stream.write_through)
    return io.TextIOWrapper(io.BufferedWriter(pipe), stream.encoding, stream.errors, line_buffering=flushes_lines)
