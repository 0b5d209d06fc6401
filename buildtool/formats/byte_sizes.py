"""Reading and showing sizes in bytes."""

import re

_SIZE = re.compile(r"\s*(?P<number>[0-9]{1,15}(?:\.[0-9]+)?)\s*(?:(?P<unit>[kmgt])i?)?b?\s*")
_UNIT_BYTES = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}


def parse_size(size: object) -> int:
    """Return the bytes in text such as 500M, 1.5 GiB or 20gb, or raise ValueError. Units are powers of 1024."""
    match = _SIZE.fullmatch(str(size).lower())
    if not match:
        raise ValueError(f"'{size}' is not a size such as 500M or 20G")
    return int(float(match["number"]) * _UNIT_BYTES[match["unit"] or ""])


def format_size(size: int) -> str:
    """Return a number of bytes in MiB or GiB, such as `1.5 GiB`."""
    if size >= 2**30:
        return f"{size / 2**30:.1f} GiB"
    return f"{size / 2**20:.1f} MiB"
