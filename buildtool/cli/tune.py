import shlex
from dataclasses import dataclass

import click

from buildtool import text
from buildtool.bench import arms, depth, prompts, tables
from buildtool.bench.report import Settings
from buildtool.bench.tuning.report import Report, Trial
from buildtool.cli import options, running
from buildtool.cli.output import Output
from buildtool.workflows.bench import with_models
from buildtool.workflows.tune import Request, tune


@dataclass(frozen=True)
class _Load:
    vram: str | None
    depth: str | None
    streams: int
    tokens: int | None
    prompt: str
    raw: bool


_load = options.group(
    "load",
    _Load,
    click.option("--vram", metavar="SIZE", help="The limit, such as 24G.  [default: what is free]"),
    click.option("--depth", metavar="N", help="The prompt's tokens.  [default: 90% of a stream's context]"),
    click.option("--streams", type=click.IntRange(1, 256), default=1, help="Requests at once."),
    click.option("--tokens", type=click.IntRange(2), help="To generate for each request.  [default: 256]"),
    click.option("--prompt", default="realistic", metavar="NAME|FILE", help="What the request ends with."),
    click.option("--raw", is_flag=True, help="Send the prompt without the chat template."),
)


@click.command("tune")
@running.checking
@_load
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
    help="The values to try, as in `bench`. One value holds a setting still.",
)
@click.option(
    "--rounds", type=click.IntRange(1, 1000), default=3, show_default=True, help="That confirm the winner."
)
@click.option("--write", is_flag=True, help="Add the winner to the recipe as a profile.")
@click.option("--fresh", is_flag=True, help="Don't carry on from an unfinished run.")
@click.pass_obj
def command(
    output: Output,
    check: running.CheckOptions,
    load: _Load,
    budget: int,
    sweep: tuple[str, ...],
    rounds: int,
    write: bool,
    fresh: bool,
) -> None:
    """Find the fastest settings that serve a request within a limit on VRAM.

    It searches offload, micro-batch, draft and draft length. llama-server's own flags follow `--`.
    """
    axes, (prompt,) = [arms.parse_axis(each) for each in sweep], prompts.choose([load.prompt])
    limit, depths = _mib(load.vram), () if load.depth is None else depth.parse(load.depth)
    if len(depths) > 1:
        raise click.BadParameter("it takes one depth", param_hint="--depth")
    inputs = check.inputs(output)
    settings = Settings(
        prompts=(prompt.name,),
        rounds=rounds,
        tokens=load.tokens or inputs.recipe.bench.tokens,
        prompt_tokens=None,
        streams=load.streams,
        temperature=0.0,
        chat=not load.raw,
        timeout=check.timeout,
    )
    axes = [with_models(axis, inputs.project) for axis in axes]
    request = Request(settings, prompt, max(depths, default=None), limit, budget, axes)
    report, error = tune(inputs, request, write=write, fresh=fresh)
    _show(output, report)
    if report.written:
        output.say(f"Added the profile {report.written} to the recipe.")
    elif write and report.best:
        output.say("The profile is already the best, so the recipe is unchanged.")
    output.result(report.to_json(), error)


def _mib(size: str | None) -> float | None:
    if size is None:
        return None
    try:
        mib = text.parse_size(size) / 2**20
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--vram") from error
    if mib < 1:
        raise click.BadParameter(f"{size} is less than a MiB; write a unit, as in 24G", param_hint="--vram")
    return mib


def _cells(trial: Trial) -> list[str | None]:
    seconds = (value and f"{value:.2f}" for value in (trial.score, trial.first_token_s))
    sizes = (value and f"{value:,.0f}" for value in (trial.vram_mib, trial.estimate_mib))
    return [trial.name, trial.status, *(each or None for each in (*seconds, *sizes))]


def _show(output: Output, report: Report) -> None:
    headings = ["settings", "status", "request s", "first token s", "VRAM MiB", "estimate MiB"]
    output.table(headings, map(_cells, report.trials), keys=1)
    output.say()
    for trial in report.trials:
        if trial.status == "failed":
            output.say(f"{trial.name} failed: {trial.reason}", fg="yellow")
    output.say(
        f"Trials: {len(report.trials)}, of a grid of {report.points:,}; {len(report.skipped)} more were skipped on "
        f"the estimate. Each stream read {report.depth:,} tokens and generated {report.tokens:,}."
    )
    if confirmed := report.confirmation:
        rounds = f"{confirmed.change.rounds} paired rounds"
        output.say(
            f"{confirmed.trial} against {confirmed.against}, {rounds}: {tables.change(confirmed.change)}."
        )
    if not report.finished:
        output.say("The budget ran out first. Run the command again to carry on.", fg="yellow")
    if best := report.best:
        output.say(f"Best: {best.name}", bold=True)
        output.say(shlex.join(["-m", best.target, *(["-md", best.draft] if best.draft else []), *best.args]))
