"""The options and the output of `buildtool tune`."""

import shlex
from dataclasses import dataclass

import click

from buildtool.bench import bench_prompts, context_depth, sweep_parsing, tables
from buildtool.bench.bench_report import BenchSettings
from buildtool.bench.tuning.tuning_report import TuningReport, TuningTrial
from buildtool.cli import options, run_options
from buildtool.cli.output import Output
from buildtool.cli.run_options import CheckOptions
from buildtool.formats import byte_sizes
from buildtool.workflows.tune import TuneOptions, tune


@dataclass(frozen=True)
class _TuneLoadOptions:
    """The options that describe the request which the settings must serve, and the VRAM that they may use."""

    vram: str | None
    depth: str | None
    streams: int
    tokens: int | None
    prompt: str
    raw: bool


_with_load_options = options.group_options(
    "load_options",
    _TuneLoadOptions,
    click.option("--vram", metavar="SIZE", help="The limit on VRAM, such as 24G.  [default: what is free]"),
    click.option(
        "--depth", metavar="N", help="The prompt's length in tokens.  [default: 90% of a stream's context]"
    ),
    click.option("--streams", type=click.IntRange(1, 256), default=1, help="Requests to send at once."),
    click.option(
        "--tokens", type=click.IntRange(2), help="Tokens to generate for each request.  [default: 256]"
    ),
    click.option(
        "--prompt",
        default="realistic",
        metavar="NAME|FILE",
        help="The text after the filler: realistic, predictable or a text file.",
    ),
    click.option("--raw", is_flag=True, help="Send the prompt without the chat template."),
)


@click.command("tune")
@run_options.with_check_options
@_with_load_options
@click.option(
    "--budget",
    type=click.IntRange(0, 10**7),
    default=1800,
    show_default=True,
    metavar="SECONDS",
    help="The time for all trials.",
)
@click.option(
    "--sweep",
    multiple=True,
    metavar="NAME=A,B",
    help="The values to try, as in `bench`. Give a single value to keep a setting fixed.",
)
@click.option(
    "--rounds",
    type=click.IntRange(1, 1000),
    default=3,
    show_default=True,
    help="Paired rounds that confirm the winner.",
)
@click.option("--write", is_flag=True, help="Add the winner to the recipe as a profile.")
@click.option("--fresh", is_flag=True, help="Don't carry on from an unfinished run.")
@options.with_pause_option
@click.pass_obj
def command(
    output: Output,
    check_options: CheckOptions,
    load_options: _TuneLoadOptions,
    budget: int,
    sweep: tuple[str, ...],
    rounds: int,
    write: bool,
    fresh: bool,
) -> None:
    """Find the fastest settings that serve a request within a limit on VRAM.

    It searches offload, micro-batch, draft and draft length. llama-server's own flags follow `--`.
    """
    sweeps = [sweep_parsing.parse_axis(sweep_text) for sweep_text in sweep]
    (prompt,) = bench_prompts.load_prompts([load_options.prompt])
    vram_limit_mib = None if load_options.vram is None else _parse_mib(load_options.vram)
    depths = () if load_options.depth is None else context_depth.parse_token_counts(load_options.depth)
    if len(depths) > 1:
        raise click.BadParameter("it takes one depth", param_hint="--depth")
    request = check_options.to_request(output)
    settings = BenchSettings(
        prompts=(prompt.name,),
        rounds=rounds,
        tokens=load_options.tokens or request.recipe.bench.tokens,
        prompt_tokens=None,
        streams=load_options.streams,
        temperature=0.0,
        chat=not load_options.raw,
        timeout=check_options.timeout,
    )
    tune_options = TuneOptions(
        settings=settings,
        prompt=prompt,
        depth=depths[0] if depths else None,
        vram_limit_mib=vram_limit_mib,
        budget_seconds=budget,
        sweeps=sweeps,
    )

    report, error = tune(request, tune_options, write=write, fresh=fresh)

    _print_report(output, report)
    if report.written:
        output.say(f"Added the profile {report.written} to the recipe.")
    elif write and report.best:
        output.say("The profile is already the best, so the recipe is unchanged.")
    output.finish(report.to_json(), error)


def _parse_mib(size: str) -> float:
    """Return the value of --vram in MiB."""
    try:
        mib = byte_sizes.parse_size(size) / 2**20
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--vram") from error
    if mib < 1:
        raise click.BadParameter(f"{size} is less than a MiB; write a unit, as in 24G", param_hint="--vram")
    return mib


def _print_report(output: Output, report: TuningReport) -> None:
    headings = ["settings", "status", "request s", "first token s", "VRAM MiB", "estimate MiB"]
    output.print_table(headings, map(_trial_row, report.trials), keys=1)
    output.say()
    for trial in report.trials:
        if trial.status == "failed":
            output.say(f"{trial.name} failed: {trial.reason}", fg="yellow")
    output.say(
        f"Trials: {len(report.trials)}, of a grid of {report.points:,}; {len(report.skipped)} more were skipped on "
        f"the estimate. Each stream read {report.depth:,} tokens and generated {report.tokens:,}."
    )
    confirmation = report.confirmation
    if confirmation:
        output.say(
            f"{confirmation.trial} against {confirmation.against}, {confirmation.change.rounds} paired rounds: "
            f"{tables.format_change(confirmation.change)}."
        )
    if not report.finished:
        output.say("The budget ran out first. Run the command again to carry on.", fg="yellow")
    best = report.best
    if best:
        output.say(f"Best: {best.name}", bold=True)
        model_args = ["-m", best.target]
        if best.draft:
            model_args += ["-md", best.draft]
        output.say(shlex.join([*model_args, *best.args]))


def _trial_row(trial: TuningTrial) -> list[str | None]:
    return [
        trial.name,
        trial.status,
        f"{trial.score:.2f}" if trial.score else None,
        f"{trial.first_token_s:.2f}" if trial.first_token_s else None,
        f"{trial.vram_mib:,.0f}" if trial.vram_mib else None,
        f"{trial.estimate_mib:,.0f}" if trial.estimate_mib else None,
    ]
