"""Make the config groups importable as `tokprep.conf` in a checkout, where conf/ lies beside the package.

This module replaces itself with conf/__init__.py. A wheel leaves it out, and has the folder in its place.
"""

import sys
from importlib.util import module_from_spec, spec_from_file_location

from tokprep.config.location import CONF

if _spec := spec_from_file_location(__name__, CONF / "__init__.py"):
    sys.modules[__name__] = module_from_spec(_spec)
