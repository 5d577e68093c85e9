"""Where the config groups are: inside an installed package, or beside a checkout's."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
IS_INSTALLED = (_PACKAGE / "conf").is_dir()
CONF = _PACKAGE / "conf" if IS_INSTALLED else _PACKAGE.parent / "conf"
