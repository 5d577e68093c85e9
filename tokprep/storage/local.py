"""FORWARDING STUB."""

from tokprep.storage.input_files import check_unchanged, is_output, local_input  # noqa: F401
