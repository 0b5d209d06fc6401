"""The options and the output of `buildtool gc`."""

import click

from buildtool.builder import gc
from buildtool.cli.output import Output
from buildtool.formats import byte_sizes
from buildtool.state import store
from buildtool.workflows.gc import collect_garbage


@click.command("gc")
@click.option(
    "--max-size",
    "max_bytes",
    type=byte_sizes.parse_size,
    default="20G",
    show_default=True,
    metavar="SIZE",
    help="The size to shrink to.",
)
@click.option("--dry-run", is_flag=True, help="Only say what would be removed.")
@click.pass_obj
def command(output: Output, max_bytes: int, dry_run: bool) -> None:
    """Shrink the state folder to a size, removing the least recently used first."""
    collection = collect_garbage(max_bytes, dry_run=dry_run)

    verb = "Would remove" if dry_run else "Removed"
    for entry in collection.removed:
        # Logs are too many and too small to list.
        if entry.path.parent.name != "logs":
            output.say(
                f"{verb} {entry.path.relative_to(store.home())} ({byte_sizes.format_size(entry.size)})"
            )
    size_before = byte_sizes.format_size(collection.before)
    size_after = byte_sizes.format_size(collection.size_after)
    output.say(f"{store.home()}: {size_before} before, {size_after} after")
    if collection.size_after > max_bytes:
        output.say(
            "That is over the budget: pinned commits and verdicts stay, "
            f"as do {len(collection.in_use)} entries in use."
        )
    output.finish(
        {
            "bytes_before": collection.before,
            "bytes_after": collection.size_after,
            "dry_run": dry_run,
            "removed": _entries_to_json(collection.removed),
            "in_use": _entries_to_json(collection.in_use),
        }
    )


def _entries_to_json(entries: list[gc.StoreEntry]) -> list[dict[str, object]]:
    return [{"path": str(entry.path), "bytes": entry.size} for entry in entries]
