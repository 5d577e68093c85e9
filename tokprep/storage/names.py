"""FORWARDING STUB."""

from tokprep.storage.file_names import (  # noqa: F401
    archive_type,
    common_folder,
    fixed_folder,
    format_of,
    is_hidden,
    kind_of,
    natural_key,
    split_name,
)
