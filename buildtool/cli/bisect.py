"""The options and the output of `buildtool bisect`."""

import click

from buildtool.bench import context_depth, stats
from buildtool.cli import options
from buildtool.cli.options import BuildOptions
from buildtool.cli.output import Output
from buildtool.cli.usage_errors import OptionsError
from buildtool.targets.verify_request import VerifyRequest
from buildtool.workflows.bisect import BisectQuestion, SpeedQuestion, bisect


@click.command("bisect")
@options.with_build_options
@click.option(
    "--good", metavar="REF", help="A commit, tag or branch that works; by default the recipe's pin."
)
@click.option("--bad", metavar="REF", required=True, help="A later commit, tag or branch that doesn't work.")
@click.option(
    "--load-only", is_flag=True, help="Ask only whether the profiles load, and ignore changed logits."
)
@click.option("--slower", is_flag=True, help="Ask where the speed was lost, in paired rounds.")
@click.option(
    "--rounds",
    type=click.IntRange(stats.MIN_ROUNDS, 1000),
    help="With --slower: the fewest rounds for each commit.",
)
@click.option("--tokens", type=click.IntRange(2), help="With --slower: tokens to generate for each request.")
@click.option(
    "--depth",
    "depth_text",
    metavar="N",
    help="With --slower: fill the context to this many tokens, such as 100k.",
)
@click.option("--with-patches", is_flag=True, help="Carry the recipe's merges and patches to each commit.")
@options.profiles_option
@options.timeout_option
@options.with_pause_option
@click.pass_obj
def command(
    output: Output,
    build_options: BuildOptions,
    good: str | None,
    bad: str,
    load_only: bool,
    slower: bool,
    rounds: int | None,
    tokens: int | None,
    depth_text: str | None,
    with_patches: bool,
    profile_names: tuple[str, ...],
    timeout: float,
) -> None:
    """Find the first commit at which a profile stops loading, changes its bits or slows down.

    Without --with-patches, commits are built unpatched. A commit that doesn't build is skipped.
    """
    if slower and load_only:
        raise OptionsError("Give --slower or --load-only, not both.", id="slower-with-load-only")
    if not slower and (rounds or tokens or depth_text):
        raise OptionsError("--rounds, --tokens and --depth need --slower.", id="speed-option-needs-slower")
    depths = () if depth_text is None else context_depth.parse_token_counts(depth_text)
    if len(depths) > 1:
        raise OptionsError("--depth takes one depth here.", id="several-depths")
    project = build_options.to_project()
    request = VerifyRequest.for_project(project, timeout, profile_names)
    speed_question = SpeedQuestion(rounds, tokens, depths) if slower else None

    result = bisect(project, request, BisectQuestion(good, bad, load_only, speed_question, with_patches))

    output.say(f"The first bad commit is {result.first_bad}: {result.subject}\n{result.reason}")
    output.finish(result.to_json())
