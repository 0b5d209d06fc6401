"""The options and the output of `buildtool bench`."""

from dataclasses import dataclass
from pathlib import Path

import click

from buildtool.bench import bench_prompts, context_depth, report_files, sweep_parsing, tables
from buildtool.bench.bench_report import BenchReport, BenchSettings
from buildtool.cli import options, run_options
from buildtool.cli.output import Output
from buildtool.cli.run_options import CheckOptions, ScenarioOptions
from buildtool.formats import report_pages
from buildtool.targets.verify_request import VerifyRequest
from buildtool.workflows.bench import Experiment, bench
from buildtool.workflows.steps.report_content import diff_with_coverage

_REPORT_WIDTHS = (1, 2, 4, 8)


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


_with_load_options = options.group_options(
    "load_options",
    _BenchLoadOptions,
    click.option(
        "--prompt", multiple=True, metavar="NAME|FILE", help="realistic, predictable or a text file."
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
    click.option("--temperature", type=click.FloatRange(0, 100), help="[default: the profile's, else 0]"),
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
)


@click.command("bench")
@run_options.with_check_options
@options.as_card_option
@run_options.reference_option
@run_options.variants_option
@click.option(
    "--against",
    multiple=True,
    type=click.Choice(["reference", "no-draft", "none"]),
    help="What to compare the build with; may be repeated.  [default: both, or with --sweep only no-draft]",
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
    chosen_prompts = bench_prompts.load_prompts(load_options.prompt)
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
        chat=not load_options.raw,
        timeout=check_options.timeout,
    )
    experiment = Experiment(settings, chosen_prompts, against, sweeps, variants)

    report, error = bench(request, experiment, check_parity=not no_verify, fresh=fresh)

    _print_report(output, report)
    if save:
        _save_report(output, request, report, save)
    output.finish(report.to_json(), error)


def _parse_widths(widths_text: str | None, default: tuple[int, ...]) -> tuple[int, ...]:
    if widths_text is None:
        return default
    if widths_text == "none":
        return ()
    return context_depth.parse_token_counts(widths_text, "--widths")


def _print_report(output: Output, report: BenchReport) -> None:
    for group in report.groups:
        output.say(tables.title(group), bold=True)
        group_tables = (
            tables.figures(group, report.settings.streams),
            tables.comparisons(group),
            tables.widths(group),
            tables.ranking(group),
        )
        for table in group_tables:
            if table.rows:
                key_count = sum(heading in tables.LABEL_HEADINGS for heading in table.headings)
                output.print_table(table.headings, table.rows, keys=key_count)
                output.say()
        for remark in tables.remarks(group):
            output.say(remark, fg="yellow")
    for line in (tables.method(report), *tables.conclusions(report)):
        output.say(line)


def _save_report(
    output: Output, request: VerifyRequest, report: BenchReport, report_paths: tuple[Path, ...]
) -> None:
    """Write the report to each path, in the format that its suffix names."""
    file_diffs = diff_with_coverage(request, report.parity) if report.parity else ()
    for path in report_paths:
        report_files.save_report(report, path, file_diffs)
        output.say(f"Wrote {path}")
