"""The options and the output of `buildtool follow`."""

import click

from buildtool.bench import tables
from buildtool.cli import options, run_options
from buildtool.cli.check_printing import print_verification
from buildtool.cli.options import BuildOptions
from buildtool.cli.output import Output
from buildtool.cli.run_options import ScenarioOptions
from buildtool.targets.verify_request import VerifyRequest
from buildtool.workflows.follow import FollowOptions, FollowReport, follow

_PULL_WORDS = {"merged": "has merged", "updated": "has new commits", "unchanged": "is unchanged"}
_PATCH_WORDS = {"dropped": "is dropped: upstream has taken it", "changed": "is rebased"}
_BITS_WORDS = {
    "identical": "the same",
    "skipped": "the same",
    "differs": "changed",
    "inconclusive": "can't tell",
}


@click.command("follow")
@options.with_build_options
@click.option(
    "--onto", metavar="REF", help="A commit, a tag, a branch or pr:N.  [default: the newest upstream]"
)
@click.option("--write", is_flag=True, help="If all checks pass, move the pin, the patches and the lock.")
@click.option("--no-blame", is_flag=True, help="On a failure, don't search for its patch and its commit.")
@click.option("--no-compare", is_flag=True, help="Don't ask whether upstream changed the bits or the speed.")
@options.profiles_option
@run_options.with_scenario_options
@options.timeout_option
@options.with_pause_option
@click.pass_obj
def command(
    output: Output,
    build_options: BuildOptions,
    onto: str | None,
    write: bool,
    no_blame: bool,
    no_compare: bool,
    profile_names: tuple[str, ...],
    scenario_options: ScenarioOptions,
    timeout: float,
) -> None:
    """Try the recipe on the newest upstream: move its PRs and patches, build, verify and measure.

    Your files change only with --write, and only if all checks pass.
    """
    project = build_options.to_project()
    request = scenario_options.apply_to(VerifyRequest.for_project(project, timeout, profile_names))
    follow_options = FollowOptions(onto=onto, write=write, blame=not no_blame, compare=not no_compare)

    report, error = follow(project, request, follow_options)

    _print_report(output, report)
    output.finish(report.model_dump(mode="json", by_alias=True), error)


def _print_report(output: Output, report: FollowReport) -> None:
    if report.parity:
        print_verification(output, report.parity)
        output.say()
    for pull in report.pulls:
        output.say(f"{pull.name} {_PULL_WORDS[pull.status]}.")
    for patch in report.patches:
        if patch.status in _PATCH_WORDS:
            output.say(f"{patch.name} {_PATCH_WORDS[patch.status]}.")
    if report.gate:
        reason = f"; {report.gate.reason}" if report.gate.reason else ""
        output.say(f"Speed gate of {100 * report.gate.max_slowdown:g}%: {report.gate.status}{reason}.")
    if report.upstream:
        _print_upstream_changes(output, report)
    if report.culprit:
        output.say(f"It fails at {report.culprit}.")
    if report.last_good and report.first_bad:
        output.say(f"The newest commit that works is {report.last_good}.")
        output.say(f"The next is {report.first_bad[:9]}: {report.first_bad_subject}")
    for path in report.written:
        verb = "Wrote" if path.exists() else "Removed"
        output.say(f"{verb} {path}")
    output.say(f"{report.status}: {_describe_conclusion(report)}", bold=True)


def _print_upstream_changes(output: Output, report: FollowReport) -> None:
    output.say("Upstream itself, the new base against the old:")
    rows = []
    for change in report.upstream:
        bits = _BITS_WORDS[change.bits]
        if change.reason:
            bits += f" ({change.reason})"
        decode = tables.format_change(change.decode) or None
        prefill = tables.format_change(change.prefill) or None
        rows.append([change.arch, change.profile, bits, decode, prefill])
    output.print_table(("arch", "profile", "bits", "decode", "prefill"), rows)


def _describe_conclusion(report: FollowReport) -> str:
    """Return the words after the status on the last line: how far the move goes, and whether it was written."""
    if report.status == "current":
        return f"nothing is newer than {report.commit[:9]}."
    distance = f"{report.previous[:9]} to {report.commit[:9]}"
    if report.commits:
        noun = "commits" if report.commits > 1 else "commit"
        distance += f", {report.commits:,} {noun}"
    if report.written:
        return f"moved from {distance}."
    if report.status == "ready":
        return f"{distance}. --write moves the recipe there."
    return f"{distance}. Your files are unchanged."
