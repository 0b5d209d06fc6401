from pathlib import Path
from typing import get_args

import click

from buildtool import pages
from buildtool.cli import options, report, running
from buildtool.cli.output import Output
from buildtool.recipe.schema import Requirement
from buildtool.verify import report as saved
from buildtool.workflows import attach as attaching
from buildtool.workflows import describe
from buildtool.workflows.verify import verify


@click.command("verify")
@running.checking
@running.reference
@running.variants
@running.scenarios
@click.option("--require", type=click.Choice(get_args(Requirement)), help="What passes.")
@click.option(
    "--no-blame", is_flag=True, help="On a difference, don't look for its patch, tensor or KL divergence."
)
@click.option("--attach", is_flag=True, help="Add the evidence to the manifest beside the archive.")
@click.option("--save", multiple=True, type=options.FILE, help="A .md, .html or .json report to write.")
@click.pass_obj
def command(
    output: Output,
    check: running.CheckOptions,
    reference: str | None,
    variants: list[dict[str, str]],
    scenarios: running.ScenarioOptions,
    require: Requirement | None,
    no_blame: bool,
    attach: bool,
    save: tuple[Path, ...],
) -> None:
    """Smoke-test, then compare every row of logits with the reference's.

    An archive can stand in place of RECIPE. Flags after `--` replace the same options in each profile.
    """
    for path in save:
        pages.check(path, saved.WRITERS)
    inputs = scenarios.apply(check.inputs(output, reference, variants))
    if require:
        inputs = inputs.with_settings(require=require)
    archive = attaching.prepare(inputs) if attach else None
    verification = verify(archive.inputs if archive else inputs, find_culprit=not no_blame)
    summary = verification.summary()
    report.verification(output, summary)
    for path in save:
        saved.save(describe.report(inputs, verification), path)
        output.say(f"Wrote {path}")
    data = summary.to_json()
    if archive:
        artifact = attaching.attach(archive, verification)
        output.say(
            f"Attached to {artifact.manifest}" if artifact else "Nothing is attached: nothing was shown."
        )
        data["attached"] = artifact and artifact.manifest
    output.result(data, verification.verdict.error)
