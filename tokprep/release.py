"""Which release of tokprep this is."""

VERSION = "0.1.0"
