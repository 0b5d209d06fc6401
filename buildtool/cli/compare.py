"""The arguments and the output of `buildtool compare`."""

import click

from buildtool.cli.output import Output
from buildtool.workflows.compare import BuildComparison, ComparedSpeed, compare

_MAX_FILES_SHOWN = 10


@click.command("compare")
@click.argument("a")
@click.argument("b")
@click.pass_obj
def command(output: Output, a: str, b: str) -> None:
    """Set two builds or benchmark results side by side.

    Each is a key or a recipe from `list`, a stored benchmark's id, or a .json file from `bench --save`.
    """
    comparison = compare(a, b)
    _print_differences(output, comparison)
    _print_speeds(output, comparison)
    output.finish(comparison.to_json())


def _print_differences(output: Output, comparison: BuildComparison) -> None:
    if comparison.changes:
        rows = [[fact.section, fact.name, fact.a, fact.b] for fact in comparison.changes]
        output.print_table(("", "what differs", "A", "B"), rows)
    if comparison.files:
        file_names = ", ".join(comparison.files[:_MAX_FILES_SHOWN])
        if len(comparison.files) > _MAX_FILES_SHOWN:
            file_names += ", ..."
        output.say(f"Source files that differ: {len(comparison.files):,} ({file_names})")
    if not (comparison.changes or comparison.files):
        output.say("Nothing that is known of both differs.")
    if comparison.unknown:
        output.say(f"Not compared, since one side has no record of it: {', '.join(comparison.unknown)}.")


def _print_speeds(output: Output, comparison: BuildComparison) -> None:
    if comparison.speeds:
        headings = ("profile", "prompt", "depth", "A tok/s", "B tok/s", "decode", "prefill")
        output.print_table(headings, map(_speed_row, comparison.speeds))
        output.say(
            "These are medians of separate runs. `bench --reference` can tell small changes from noise."
        )
    else:
        output.say("No profile, prompt and depth was measured on both.")
    if comparison.same_machine is False:
        output.say("The machines differ, so the speeds don't show what the builds changed.", fg="yellow")


def _speed_row(speed: ComparedSpeed) -> list[object]:
    return [
        speed.a.profile,
        speed.a.prompt,
        f"{speed.a.depth:,}",
        f"{speed.a.decode_tps:,.1f}",
        f"{speed.b.decode_tps:,.1f}",
        f"{speed.decode:+.1%}",
        None if speed.prefill is None else f"{speed.prefill:+.1%}",
    ]
