from dataclasses import dataclass
from pathlib import Path

import click

from buildtool import pages
from buildtool.bench import arms, depth, formats, prompts, tables
from buildtool.bench.report import Report, Settings
from buildtool.cli import options, running
from buildtool.cli.output import Output
from buildtool.workflows import describe
from buildtool.workflows.bench import Experiment, bench, with_models

_REPORT_WIDTHS = (1, 2, 4, 8)


@dataclass(frozen=True)
class _Load:
    prompt: tuple[str, ...]
    prompt_tokens: int | None
    raw: bool
    tokens: int | None
    rounds: int | None
    streams: int
    temperature: float | None
    depth: str | None
    widths: str | None


_load = options.group(
    "load",
    _Load,
    click.option(
        "--prompt", multiple=True, metavar="NAME|FILE", help="realistic, predictable or a text file."
    ),
    click.option("--prompt-tokens", type=click.IntRange(1), help="Cut each prompt to this many tokens."),
    click.option("--raw", is_flag=True, help="Send the prompts without the chat template."),
    click.option("--tokens", type=click.IntRange(2), help="To generate for each request.  [default: 256]"),
    click.option("--rounds", type=click.IntRange(1, 1000), help="Starts of each arm's server.  [default: 5]"),
    click.option("--streams", type=click.IntRange(1, 256), default=1, help="Requests at once."),
    click.option("--temperature", type=click.FloatRange(0, 100), help="[default: the profile's, else 0]"),
    click.option("--depth", metavar="N,N", help="Fill the context to each of these, such as 512,16k,100k."),
    click.option(
        "--widths",
        metavar="N,N|none",
        help="Time batches of these widths.  [default: 1,2,4,8 for a .md or .html report of no sweep]",
    ),
)


@click.command("bench")
@running.checking
@running.reference
@running.variants
@click.option(
    "--against",
    multiple=True,
    type=click.Choice(["reference", "no-draft", "none"]),
    help="The controls; may be repeated. By default both, and in a sweep no-draft.",
)
@click.option(
    "--sweep",
    multiple=True,
    metavar="NAME=A,B",
    help="Over a flag, a VARIABLE, `target` or `draft`. 'A=1,2 & B=3,4' changes two together.",
)
@_load
@click.option("--no-verify", is_flag=True, help="Don't check parity for the report.")
@running.quick
@click.option("--save", multiple=True, type=options.FILE, help="A .json, .csv, .md or .html file to write.")
@click.option("--fresh", is_flag=True, help="Don't carry on from an interrupted run.")
@click.pass_obj
def command(
    output: Output,
    check: running.CheckOptions,
    reference: str | None,
    variants: list[dict[str, str]],
    against: tuple[str, ...],
    sweep: tuple[str, ...],
    load: _Load,
    no_verify: bool,
    quick: bool,
    save: tuple[Path, ...],
    fresh: bool,
) -> None:
    """Measure speed, drafting, VRAM and power, in interleaved arms.

    An archive can stand in place of RECIPE. llama-server's own flags follow `--`.
    """
    for path in save:
        pages.check(path, formats.SUFFIXES)
    sweeps, chosen = [arms.parse_axis(each) for each in sweep], prompts.choose(load.prompt)
    depths = () if load.depth is None else depth.parse(load.depth)
    widths = _widths(load.widths, is_report=not sweeps and any(map(formats.is_for_people, save)))
    inputs = running.ScenarioOptions(quick).apply(check.inputs(output, reference, variants))
    settings = Settings(
        prompts=tuple(prompt.name for prompt in chosen),
        rounds=load.rounds or inputs.recipe.bench.rounds,
        tokens=load.tokens or inputs.recipe.bench.tokens,
        prompt_tokens=load.prompt_tokens,
        streams=load.streams,
        temperature=load.temperature or 0.0,
        force_temperature=load.temperature is not None,
        depths=depths,
        widths=widths,
        chat=not load.raw,
        timeout=check.timeout,
    )
    sweeps = [with_models(each, inputs.project) for each in sweeps]
    report, error = bench(
        inputs,
        Experiment(settings, chosen, against, sweeps, variants),
        check_parity=not no_verify,
        fresh=fresh,
    )
    _show(output, report)
    diffs = describe.diffs(inputs, report.parity) if save and report.parity else ()
    for path in save:
        formats.save(report, path, diffs)
        output.say(f"Wrote {path}")
    output.result(report.to_json(), error)


def _widths(given: str | None, *, is_report: bool) -> tuple[int, ...]:
    if given is None:
        return _REPORT_WIDTHS if is_report else ()
    return () if given == "none" else depth.parse(given, "--widths")


def _show(output: Output, report: Report) -> None:
    for group in report.groups:
        output.say(tables.title(group), bold=True)
        for table in (
            tables.figures(group, report.settings.streams),
            tables.comparisons(group),
            tables.widths(group),
            tables.ranking(group),
        ):
            if table.rows:
                keys = sum(heading in tables.LABELS for heading in table.headings)
                output.table(table.headings, table.rows, keys=keys)
                output.say()
        for remark in tables.remarks(group):
            output.say(remark, fg="yellow")
    for line in (tables.method(report), *tables.conclusions(report)):
        output.say(line)
