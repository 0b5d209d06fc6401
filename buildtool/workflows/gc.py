"""`gc`: frees disk space in the state folder."""

from buildtool.builder import gc


def collect_garbage(max_bytes: int, *, dry_run: bool) -> gc.GcResult:
    """Remove the least recently used entries until the state folder fits `max_bytes`. Return what was removed."""
    return gc.collect_garbage(max_bytes, dry_run=dry_run)
