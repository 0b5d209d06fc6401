"""The options and the output of `buildtool try`."""

import shlex
from dataclasses import asdict
from functools import partial
from pathlib import Path

import click

from buildtool.adopt.init_input import AdoptionRequest
from buildtool.bench import tables
from buildtool.bench.bench_report import PairedChange
from buildtool.bench.overview import ArmSpeed
from buildtool.cli import options
from buildtool.cli.check_printing import print_verification
from buildtool.cli.init import parse_branch_numbers, print_adoption_notes
from buildtool.cli.output import Output
from buildtool.cli.usage_errors import OptionsError
from buildtool.formats.document import Json
from buildtool.system import pausing
from buildtool.workflows.steps.tryout_handover import Handover
from buildtool.workflows.steps.tryout_recipe import TriedRecipe
from buildtool.workflows.steps.tryout_speed import TriedSpeed
from buildtool.workflows.tryout import TryOptions, TryOutcome, try_build

_CHANGE_KEYS = {"delta", "mean", "low", "high", "verdict"}


@click.command("try")
@click.argument("sources", metavar="SOURCE...", nargs=-1)
@click.option(
    "--dir",
    "folder",
    type=options.PATH,
    default=".",
    metavar="DIR",
    help="The folder for the recipe.  [default: the current one]",
)
@click.option("--quick", is_flag=True, help="Verify only the basic cases, and measure in three rounds.")
@options.pause_option
@click.option(
    "--profile",
    "profile_names",
    multiple=True,
    metavar="NAME",
    help="Take only this server; may be repeated.",
)
@click.option("--branches", metavar="N,N|none", help="The branches that the scripts take.")
@click.option("--base", metavar="REF", help="What the checkout or the branch among the sources grew from.")
@click.option(
    "--arch", metavar="ARCH", help="The arch to build for, such as 86 or cpu.  [default: your card's]"
)
@options.jobs_option
@click.option("--fresh", is_flag=True, help="Measure again, even if an earlier run has finished that.")
@options.timeout_option
@click.pass_obj
def command(
    output: Output,
    sources: tuple[str, ...],
    folder: Path,
    quick: bool,
    pause: tuple[str, ...],
    profile_names: tuple[str, ...],
    branches: str | None,
    base: str | None,
    arch: str | None,
    jobs: int | None,
    fresh: bool,
    timeout: float,
) -> None:
    """Build your server with the shipped patches, verify it, and measure it beside the binary that you run.

    A SOURCE is a script, a systemd unit, a llama-swap file, a Compose file, a Dockerfile, presets, a checkout or a
    branch's URL. Your server's flags can also follow `--`. Your files are only read; of them, only the binary is run.
    If it is stopped, the same command carries on.
    """
    if output.server_flags:
        sources += (shlex.join(output.server_flags),)
    if not sources:
        raise OptionsError("Name the script or the unit that starts your server.", id="try-needs-source")
    branch_numbers = parse_branch_numbers(branches) if branches else None
    try_options = TryOptions(
        adoption=AdoptionRequest(sources, branch_numbers, profile_names, base),
        folder=folder,
        arch_names=[arch] if arch else [],
        jobs=jobs,
        quick=quick,
        fresh=fresh,
        paused_units=pause,
        timeout=timeout,
    )

    with pausing.pause_units(pause):
        outcome = try_build(try_options, partial(_print_recipe, output))

    verdict = outcome.verification.verdict
    if output.verbose or not verdict.passed:
        print_verification(output, outcome.verification.summarize())
    next_command = _spell_command(output, outcome.handover) if outcome.handover else None
    if verdict.passed:
        if outcome.speed:
            _print_speed(output, outcome, outcome.speed)
        _print_verdict(output, outcome)
        _print_advice(output, outcome, next_command)
    output.finish(_to_json(outcome) | {"next_command": next_command}, verdict.error)


def _print_recipe(output: Output, tried: TriedRecipe) -> None:
    path = tried.adopted.recipe_path
    if tried.is_kept:
        output.say(f"Using {path} as it is. Your input gives another recipe; to get that, remove this one.")
        return
    verb = "Wrote" if path in tried.adopted.written_paths else "Carrying on with"
    output.say(f"{verb} {path}.")
    print_adoption_notes(output, tried.adopted)
    # The recipe also takes whatever patches the folder had before.
    shipped_names = tried.adopted.shipped_patches.applied if tried.adopted.shipped_patches else []
    if own_names := [patch.name for patch in tried.project.patches if patch.name not in shipped_names]:
        output.say(f"Your own patches are applied first: {', '.join(own_names)}.")
    if tried.secrets_file:
        output.say(f"{tried.secrets_file} exports the secrets. Only you can read it, and git ignores it.")


def _print_speed(output: Output, outcome: TryOutcome, speed: TriedSpeed) -> None:
    """Print the figures of both servers, and what each of them is."""
    figures = speed.figures
    for warning in figures.report.groups[0].warnings:
        output.warn(warning)
    before = figures.before
    after = figures.after
    rows = [
        _speed_row("decode", before.decode if before else None, after.decode, figures.decode),
        _speed_row("prefill", before.prefill if before else None, after.prefill, figures.prefill),
    ]
    if after.vram_mib:
        change = f"{figures.vram_mib.median:+,.0f} MiB" if figures.vram_mib else None
        rows.append(["VRAM", _format_vram(before), _format_vram(after), change])
    output.say()
    output.print_table(("profile " + outcome.profile.name, "before", "after", "change (95% interval)"), rows)
    output.say()

    if speed.own_binary:
        version = f", version {speed.own_version}" if speed.own_version else ""
        output.say(f"Before is your {speed.own_binary}{version}.")
    else:
        baseline = "Before is the reference, not your binary." if before else "Your binary was not measured."
        output.say(f"{baseline} {speed.why_not_own_binary}")
    flags = "the recipe's flags" if outcome.recipe.is_kept or not speed.own_binary else "your flags"
    output.say(
        f"Measured with {flags} and greedy sampling, at a depth of {figures.depth:,} tokens, "
        f"in {figures.report.settings.rounds} rounds."
    )
    other_names = [name for name in outcome.recipe.project.recipe.profiles if name != outcome.profile.name]
    if other_names:
        output.say(f"Verified but not measured: {', '.join(other_names)}. --profile picks one.")


def _speed_row(
    name: str, before: float | None, after: float | None, change: PairedChange | None
) -> list[object]:
    rates = [f"{tables.format_number(rate)} tok/s" if rate else None for rate in (before, after)]
    return [name, *rates, tables.format_change(change) or None]


def _format_vram(arm_speed: ArmSpeed | None) -> str | None:
    return f"{arm_speed.vram_mib:,.0f} MiB" if arm_speed and arm_speed.vram_mib else None


def _describe_reference(outcome: TryOutcome) -> str:
    project = outcome.recipe.project
    named_reference = project.recipe.verify.reference
    if named_reference.binary or named_reference.recipe:
        return str(named_reference.binary or named_reference.recipe)
    return f"unpatched llama.cpp {project.series.base.commit[:9]}"


def _print_verdict(output: Output, outcome: TryOutcome) -> None:
    """Print the verdict of a build that passed, what it was compared with, and what it was not compared with."""
    summary = outcome.verification.summarize()
    reference = _describe_reference(outcome)
    if summary.verdict == "skipped":
        line = f"passed: no patch changes this build, so it is {reference}"
    else:
        line = f"{summary.verdict}: {summary.rows_compared:,} rows of logits compared with {reference}"
    if summary.verdict == "differs":
        line += f", and passed under require: {summary.require}"
    output.say()
    output.say(line, fg="yellow" if summary.verdict == "differs" else "green", bold=True)
    output.say(f"  {summary.reached[0].upper()}{summary.reached[1:]}.")

    named_binary = outcome.recipe.project.recipe.verify.reference.binary
    if outcome.recipe.adopted.present_servers and not named_binary:
        caveat = "  Your own binary's logits were not compared."
        if outcome.speed and outcome.speed.own_binary:
            likeness = "were the same" if outcome.speed.has_same_text else "differed"
            caveat += f" Its answers in the measurement {likeness}."
        output.say(caveat)


def _print_advice(output: Output, outcome: TryOutcome, next_command: str | None) -> None:
    """Print what the measurement means for the user, and the next command if there is one."""
    finding = _describe_finding(outcome)
    output.say()
    if outcome.handover is None:
        if not outcome.recipe.project.recipe.profiles:
            advice = "That is on generated models. To try your own, add your launch script to this command."
        else:
            advice = "Keep your server as it is."
        output.say(f"{finding} {advice}", bold=True)
        return
    is_shown_gain = outcome.speed and outcome.speed.own_binary and outcome.speed.finding == "faster"
    invitation = "To switch:" if is_shown_gain else "If you want to serve it all the same:"
    output.say(f"{finding} {invitation}", bold=True)
    for remark in outcome.handover.remarks:
        output.say(f"  # {remark}")
    output.say(f"  {next_command}")


def _describe_finding(outcome: TryOutcome) -> str:
    """Return a sentence that claims only those differences in speed which the intervals show."""
    speed = outcome.speed
    if speed is None:
        return "No speed was measured, since no profile generates text with a model of its own."
    if speed.finding == "unknown":
        return "There was nothing to measure the build against."
    rival = "your binary" if speed.own_binary else "the reference"
    if speed.finding == "not separated":
        has_no_card = not any(checked.build.cuda for checked in outcome.verification.builds)
        cause = "; the shipped patches are mostly for CUDA" if has_no_card else ""
        return f"No speed-up over {rival} was shown{cause}."
    clauses = []
    for verb, change in (("decodes", speed.figures.decode), ("reads prompts", speed.figures.prefill)):
        if change and change.verdict != "not separated":
            clauses.append(f"{verb} {abs(change.delta):.1%} {change.verdict}")
    conjunction = " but " if speed.finding == "mixed" else " and "
    return f"This build {conjunction.join(clauses)} than {rival}."


def _spell_command(output: Output, handover: Handover) -> str:
    """Return the handover as one line for a shell. What it exports stays in a subshell."""
    commands = [*map(shlex.join, handover.earlier_commands), f"{output.program} {shlex.join(handover.words)}"]
    line = " && ".join(commands)
    return f"({line})" if line.startswith(". ") else line


def _to_json(outcome: TryOutcome) -> Json:
    verdict = outcome.verification.verdict
    adopted = outcome.recipe.adopted
    speed = outcome.speed
    json_result: Json = {
        "recipe": str(adopted.recipe_path.resolve()),
        "recipe_kept": outcome.recipe.is_kept,
        "not_carried": adopted.not_carried,
        "assumed": adopted.assumed,
        "patches": [step.name for step in outcome.recipe.project.series.steps],
        "profile": outcome.profile.name,
        "verdict": verdict.status,
        "reached": verdict.reached,
        "reference": _describe_reference(outcome),
        "speed": speed.finding if speed else "unknown",
        "before": None,
        "after": None,
        "change": None,
    }
    if speed is None:
        return json_result
    figures = speed.figures
    json_result["after"] = asdict(figures.after)
    if figures.before:
        json_result["before"] = asdict(figures.before) | {
            "binary": str(speed.own_binary) if speed.own_binary else None,
            "version": speed.own_version,
            "why_not_yours": speed.why_not_own_binary,
            "same_text": speed.has_same_text,
        }
        changes = {"decode": figures.decode, "prefill": figures.prefill, "vram_mib": figures.vram_mib}
        json_result["change"] = {
            name: change.model_dump(mode="json", include=_CHANGE_KEYS) if change else None
            for name, change in changes.items()
        }
    return json_result
