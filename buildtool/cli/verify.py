from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from buildtool.cli import loose, options, report
from buildtool.cli.output import Output
from buildtool.pipeline.project import Project
from buildtool.pipeline.verifying import Verifier
from buildtool.recipe.schema import Reference, Variant, Verify


@click.command("verify")
@options.building
@options.profile
@click.option(
    "--reference", type=options.FILE, help="A llama-server to compare with, in place of the recipe's."
)
@click.option("--require", type=click.Choice(["bitwise", "tokens", "near-tie"]), help="What passes.")
@click.option(
    "--variant",
    multiple=True,
    metavar="NAME=VALUE",
    callback=loose.assignments,
    help="Also check with this set.",
)
@click.option(
    "--no-blame", is_flag=True, help="On a difference, don't rebuild the series to find the culprit."
)
@loose.options
@options.timeout
@click.pass_obj
def command(
    output: Output,
    project: Callable[[], Project],
    profile_names: tuple[str, ...],
    reference: Path | None,
    require: str | None,
    variant: list[dict[str, str]],
    no_blame: bool,
    binary: Path | None,
    target: str | None,
    draft: str | None,
    env: list[dict[str, str]],
    timeout: float,
) -> None:
    """Smoke-test, then compare every row of logits with the reference's.

    With --target, llama-server's own flags follow `--`.
    """
    if binary and not reference:
        raise click.UsageError("--binary needs --reference.")
    setups = loose.setups(binary, target, draft, output.server_flags, env)

    def verifier(settings: Verify) -> Verifier:
        given: dict[str, Any] = {
            "require": require or settings.require,
            "variants": (*settings.variants, *(Variant(env=env) for env in variant)),
        }
        if reference:
            given["reference"] = Reference(binary=reference.absolute())
        return Verifier(settings.model_copy(update=given), setups, timeout, find_culprit=not no_blame)

    if binary and reference:
        verified = verifier(Verify()).binaries(binary, reference)
    else:
        opened = project()
        setups = setups or opened.setups(profile_names)
        verified = verifier(opened.recipe.verify).project(opened)
    report.verification(output, verified.summary())
    output.result(verified.summary(), verified.error())
