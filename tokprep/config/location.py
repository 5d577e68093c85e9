"""Find the folder conf/. An installed package contains it, whereas a checkout has it beside the package."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
IS_INSTALLED = (_PACKAGE / "conf").is_dir()
CONF = _PACKAGE / "conf" if IS_INSTALLED else _PACKAGE.parent / "conf"
