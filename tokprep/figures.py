"""Numbers as people read them."""

from datetime import timedelta


def short(number: float) -> str:
    """
    >>> short(49_321_461), short(950), short(1.5e12)
    ('49.3M', '950', '1.5T')
    """
    size, suffix = next(
        (unit for unit in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")) if number >= unit[0]), (1, "")
    )
    return f"{number / size:.1f}".removesuffix(".0") + suffix


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
