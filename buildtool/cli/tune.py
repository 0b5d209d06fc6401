"""The options and the output of `buildtool tune`."""

import shlex
from dataclasses import dataclass

import click

from buildtool.bench import bench_prompts, context_depth, sweep_parsing, tables
from buildtool.bench.bench_report import BenchSettings
from buildtool.bench.tuning.tuning_report import TuningReport, TuningTrial
from buildtool.cli import options, run_options
from buildtool.cli.options import BuildOptions
from buildtool.cli.output import Output
from buildtool.cli.run_options import CheckOptions
from buildtool.formats import byte_sizes
from buildtool.formats.report_pages import TextTable
from buildtool.workflows.tune import TuneOptions, tune

_TRIALS_IN_BRIEF = 4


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
    help="Paired rounds that must show the winner to be faster; at least 3 are run.",
)
@click.option(
    "--largest-context", is_flag=True, help="Find the most context that fits, and its cost in speed."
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
    largest_context: bool,
    write: bool,
    fresh: bool,
) -> None:
    """Find the fastest settings that serve a request within a limit on VRAM.

    It searches offload, load mode, micro-batches, draft and draft length. llama-server's own flags follow `--`.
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
        largest_context=largest_context,
    )

    report, error = tune(request, tune_options, write=write, fresh=fresh)

    build_words = _spell_build_options(check_options.build_options)
    if report.written:
        serve_words = ["buildtool", "deploy", *build_words, "--profile", report.written, "--now"]
        report = report.replace(serve_command=shlex.join(serve_words))
    _print_trials(output, report)
    _print_next_step(output, report, build_words, write=write)
    output.say(report.summary, bold=True)
    output.finish(report.to_json(), error)


def _spell_build_options(build_options: BuildOptions) -> list[str]:
    """Return the words with which another command gets the same recipe and the same build of it."""
    words = [build_options.recipe] if build_options.recipe else []
    for arch in build_options.arch:
        words += ["--arch", arch]
    if build_options.kernels:
        words += ["--kernels", build_options.kernels]
    return [*words, "--locked"] if build_options.locked else words


def _parse_mib(size: str) -> float:
    """Return the value of --vram in MiB."""
    try:
        mib = byte_sizes.parse_size(size) / 2**20
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--vram") from error
    if mib < 1:
        raise click.BadParameter(f"{size} is less than a MiB; write a unit, as in 24G", param_hint="--vram")
    return mib


def _print_trials(output: Output, report: TuningReport) -> None:
    """Print the table of the trials that matter most, or with --verbose of all, and why any of those failed."""
    shown_trials = list(report.trials) if output.verbose else _choose_main_trials(report)
    table = TextTable.from_rows([_trial_row(trial, with_estimate=output.verbose) for trial in shown_trials])
    output.print_table(table.headings, table.rows, keys=1)
    output.say()
    for trial in shown_trials:
        if trial.status == "failed":
            output.say(f"{trial.name} failed: {trial.reason}", fg="yellow")
    if output.verbose:
        output.say(
            f"Trials: {len(report.trials)}, of a grid of {report.points:,}; {len(report.skipped)} more were skipped "
            f"on the estimate. Each stream read {report.depth:,} tokens and generated {report.tokens:,}."
        )


def _choose_main_trials(report: TuningReport) -> list[TuningTrial]:
    """Return the profile's own trial, and then those that filled the largest contexts or else the fastest."""
    if report.context or report.contexts:
        others = [fitting.trial for fitting in report.contexts]
        others += [trial for trial in report.trials[1:] if trial.status == "failed"][-1:]
    else:
        served = [trial for trial in report.trials[1:] if trial.score]
        others = sorted(served, key=lambda trial: trial.score or 0)[:_TRIALS_IN_BRIEF]
        if report.best and report.best not in (report.trials[0], *others):
            others.append(report.best)
    return [report.trials[0], *others]


def _trial_row(trial: TuningTrial, *, with_estimate: bool) -> dict[str, str]:
    return {
        "settings": trial.name,
        "depth": f"{trial.depth:,}" if trial.depth else "",
        "request s": f"{trial.score:.2f}" if trial.score else trial.status,
        "first token s": f"{trial.first_token_s:.2f}" if trial.first_token_s else "",
        "decode tok/s": tables.format_number(trial.decode_tps) if trial.decode_tps else "",
        "VRAM MiB": f"{trial.vram_mib:,.0f}" if trial.vram_mib else "",
        "estimate MiB": f"{trial.estimate_mib:,.0f}" if trial.estimate_mib and with_estimate else "",
    }


def _print_next_step(output: Output, report: TuningReport, build_words: list[str], *, write: bool) -> None:
    """Print how to serve the winner, or how to get an answer if there is none yet."""
    if report.written:
        # The profile that was written may have less context than the one that it came from.
        depth = min(report.depth, report.best.depth or report.depth) if report.best else report.depth
        bench_words = ["buildtool", "bench", *build_words, "--profile", report.written]
        bench_words += ["--depth", str(depth), "--tokens", str(report.tokens)]
        if report.streams > 1:
            bench_words += ["--streams", str(report.streams)]
        output.say(f"Added the profile {report.written} to the recipe. To compare it with {report.profile}:")
        output.say(f"  {shlex.join(bench_words)}")
        output.say("To serve it:")
        output.say(f"  {report.serve_command}")
    elif report.has_winner and report.best:
        draft_args = ["-md", report.best.draft] if report.best.draft else []
        output.say(f"Flags: {shlex.join(['-m', report.best.target, *draft_args, *report.best.args])}")
        output.say("Add --write to keep them as a profile in your recipe. No trial is repeated for that.")
    elif write:
        output.say("The recipe is unchanged.")

    if not report.finished:
        output.say("Run the command again to carry on.", fg="yellow")
    elif report.verdict == "unknown" and report.confirmation:
        output.say(f"To measure more, add --rounds {2 * report.confirmation.change.rounds}.", fg="yellow")
