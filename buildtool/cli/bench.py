"""The options and the output of `buildtool bench`."""

from dataclasses import dataclass
from itertools import chain, takewhile
from pathlib import Path

import click

from buildtool.bench import bench_prompts, context_depth, overview, report_files, sweep_parsing, tables
from buildtool.bench.bench_report import BenchGroup, BenchReport, BenchSettings
from buildtool.cli import options, run_options
from buildtool.cli.output import Output
from buildtool.cli.run_options import CheckOptions, ScenarioOptions
from buildtool.formats import report_pages
from buildtool.formats.report_pages import TextTable
from buildtool.targets.verify_request import VerifyRequest
from buildtool.workflows.bench import Experiment, bench
from buildtool.workflows.steps.report_content import diff_with_coverage

_REPORT_WIDTHS = (1, 2, 4, 8)
_KERNELS_IN_BRIEF = 8


@dataclass(frozen=True)
class _BenchLoadOptions:
    """The options that say what each server is asked to do."""

    prompt: tuple[str, ...]
    prompt_tokens: int | None
    raw: bool
    tokens: int | None
    rounds: int | None
    streams: int
    temperature: float | None
    depth: str | None
    widths: str | None
    fresh_only: bool
    kernel_times: bool


_with_load_options = options.group_options(
    "load_options",
    _BenchLoadOptions,
    click.option(
        "--prompt",
        multiple=True,
        metavar="NAME|FILE",
        help="realistic, predictable, the eight of `varied`, or a text file.",
    ),
    click.option("--prompt-tokens", type=click.IntRange(1), help="Cut each prompt to this many tokens."),
    click.option("--raw", is_flag=True, help="Send the prompts without the chat template."),
    click.option(
        "--tokens", type=click.IntRange(2), help="Tokens to generate for each request.  [default: 256]"
    ),
    click.option(
        "--rounds",
        type=click.IntRange(1, 1000),
        help="How often each server is started and measured.  [default: 5]",
    ),
    click.option("--streams", type=click.IntRange(1, 256), default=1, help="Requests to send at once."),
    click.option(
        "--temperature",
        type=click.FloatRange(0, 100),
        help="The sampling temperature.  [default: the profile's, else 0]",
    ),
    click.option(
        "--depth",
        metavar="N,N",
        help="Fill the context to each of these numbers of tokens, such as 512,16k,100k.",
    ),
    click.option(
        "--widths",
        metavar="N,N|none",
        help="Time batches of this many tokens.  [default: 1,2,4,8 for a .md or .html report without --sweep]",
    ),
    click.option("--fresh-only", is_flag=True, help="Send each prompt once, and skip its warm repeat."),
    click.option(
        "--kernel-times",
        is_flag=True,
        help="Show the time of each CUDA kernel that changed, before and after.",
    ),
)


@click.command("bench")
@run_options.with_check_options
@options.as_card_option
@run_options.reference_option
@run_options.variants_option
@click.option(
    "--against",
    multiple=True,
    type=click.Choice(["reference", "no-draft", "untuned", "none"]),
    help="What to compare the build with; may be repeated.  [default: all, or with --sweep only no-draft]",
)
@click.option(
    "--against-profile",
    metavar="NAME",
    help="Also compare with the same build under this profile.  [default for NAME-tuned: NAME]",
)
@click.option(
    "--sweep",
    multiple=True,
    metavar="NAME=A,B",
    help="Try these values of a flag, a VARIABLE, `target` or `draft`. 'A=1,2 & B=3,4' changes two together.",
)
@_with_load_options
@click.option(
    "--no-verify", is_flag=True, help="Don't compare the logits with the reference's for the report."
)
@run_options.quick_option
@click.option("--save", multiple=True, type=options.PATH, help="A .json, .csv, .md or .html file to write.")
@click.option("--fresh", is_flag=True, help="Don't carry on from an interrupted run.")
@options.with_pause_option
@click.pass_obj
def command(
    output: Output,
    check_options: CheckOptions,
    reference: str | None,
    variants: list[dict[str, str]],
    against: tuple[str, ...],
    against_profile: str | None,
    sweep: tuple[str, ...],
    load_options: _BenchLoadOptions,
    no_verify: bool,
    quick: bool,
    save: tuple[Path, ...],
    fresh: bool,
) -> None:
    """Measure speed, drafting, VRAM and power, with the servers taking turns.

    An archive can stand in place of RECIPE. llama-server's own flags follow `--`.
    """
    for path in save:
        report_pages.check_report_path(path, report_files.SUFFIXES)
    sweeps = [sweep_parsing.parse_axis(sweep_text) for sweep_text in sweep]
    chosen_prompts = bench_prompts.load_prompts(load_options.prompt or _default_prompts(sweeps))
    depths = () if load_options.depth is None else context_depth.parse_token_counts(load_options.depth)
    wants_default_widths = not sweeps and any(map(report_files.is_for_people, save))
    widths = _parse_widths(load_options.widths, _REPORT_WIDTHS if wants_default_widths else ())
    request = ScenarioOptions(quick).apply_to(check_options.to_request(output, reference, variants))
    settings = BenchSettings(
        prompts=tuple(prompt.name for prompt in chosen_prompts),
        rounds=load_options.rounds or request.recipe.bench.rounds,
        tokens=load_options.tokens or request.recipe.bench.tokens,
        prompt_tokens=load_options.prompt_tokens,
        streams=load_options.streams,
        temperature=load_options.temperature or 0.0,
        force_temperature=load_options.temperature is not None,
        depths=depths,
        widths=widths,
        fresh_only=load_options.fresh_only,
        kernel_times=load_options.kernel_times,
        chat=not load_options.raw,
        timeout=check_options.timeout,
    )
    experiment = Experiment(settings, chosen_prompts, against, sweeps, variants, against_profile)

    report, error = bench(request, experiment, check_parity=not no_verify, fresh=fresh)

    _print_report(output, report)
    if save:
        _save_report(output, request, report, save)
    output.say(report.summary or "", bold=True)
    output.finish(report.to_json(), error)


def _default_prompts(sweeps: list[sweep_parsing.SweepAxis]) -> tuple[str, ...]:
    """Return the varied prompts for a sweep over several drafts, since two prompts can't tell drafts apart."""
    drafts = {value for sweep in chain(*sweeps) if sweep.name == "draft" for value in sweep.values}
    return (bench_prompts.VARIED_SET,) if len(drafts - {"none"}) > 1 else ()


def _parse_widths(widths_text: str | None, default: tuple[int, ...]) -> tuple[int, ...]:
    if widths_text is None:
        return default
    if widths_text == "none":
        return ()
    return context_depth.parse_token_counts(widths_text, "--widths")


def _print_report(output: Output, report: BenchReport) -> None:
    """Print the short table, and what else the options asked for. With --verbose, all figures come first."""
    if output.verbose:
        for group in report.groups:
            _print_all_figures(output, group, report.settings.streams)
    _print_table(output, overview.make_table(report))

    for group in report.groups:
        profile_prefix = f"{group.profile}: " if len(report.groups) > 1 else ""
        if group.ranking and not output.verbose:
            differences = tables.acceptance_differences(group, by_prompt=False)
            _print_table(output, differences, f"{profile_prefix}Draft acceptance, over all prompts")
        _print_table(output, tables.widths(group), f"{profile_prefix}Speed by batch width")
        for comparison in group.kernel_times:
            kernel_table = tables.kernels(comparison, None if output.verbose else _KERNELS_IN_BRIEF)
            _print_table(output, kernel_table, f"{profile_prefix}{tables.kernel_title(comparison)}")
        for remark in tables.remarks(group):
            output.say(f"{profile_prefix}{remark}", fg="yellow")
    if output.verbose:
        for line in (tables.method(report), *tables.conclusions(report)):
            output.say(line)


def _print_all_figures(output: Output, group: BenchGroup, streams: int) -> None:
    output.say(tables.title(group), bold=True)
    _print_table(output, tables.figures(group, streams))
    _print_table(output, tables.comparisons(group))
    _print_table(output, tables.ranking(group))
    _print_table(output, tables.acceptance(group))
    _print_table(output, tables.acceptance_differences(group))


def _print_table(output: Output, table: TextTable, title: str | None = None) -> None:
    """Print a table under its title, unless it has no rows."""
    if not table.rows:
        return
    if title:
        output.say(title)
    label_headings = list(takewhile(lambda heading: heading in tables.LABEL_HEADINGS, table.headings))
    output.print_table(table.headings, table.rows, keys=len(label_headings))
    output.say()


def _save_report(
    output: Output, request: VerifyRequest, report: BenchReport, report_paths: tuple[Path, ...]
) -> None:
    """Write the report to each path, in the format that its suffix names."""
    file_diffs = diff_with_coverage(request, report.parity) if report.parity else ()
    for path in report_paths:
        report_files.save_report(report, path, file_diffs)
        output.say(f"Wrote {path}")
