"""In a checkout, the config groups lie beside the package. This module gives way to them, as `tokprep.conf`."""

import sys
from importlib.util import module_from_spec, spec_from_file_location

from tokprep.config.location import CONF

if _spec := spec_from_file_location(__name__, CONF / "__init__.py"):
    sys.modules[__name__] = module_from_spec(_spec)
