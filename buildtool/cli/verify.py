"""The options and the output of `buildtool verify`."""

from pathlib import Path
from typing import get_args

import click

from buildtool.cli import options, run_options
from buildtool.cli.check_printing import print_verification
from buildtool.cli.output import Output
from buildtool.cli.run_options import CheckOptions, ScenarioOptions
from buildtool.formats import report_pages
from buildtool.recipe.schema import Requirement
from buildtool.verify.reporting import verify_report
from buildtool.workflows.steps.report_content import make_verify_report
from buildtool.workflows.steps.verification import Verification
from buildtool.workflows.verify import verify
from buildtool.workflows.verify_attach import verify_and_attach


@click.command("verify")
@run_options.with_check_options
@options.as_card_option
@run_options.reference_option
@run_options.variants_option
@run_options.with_scenario_options
@click.option(
    "--require",
    type=click.Choice(get_args(Requirement)),
    help="What has to equal the reference's for a pass.",
)
@click.option(
    "--no-blame", is_flag=True, help="On a difference, don't look for its patch, tensor or KL divergence."
)
@click.option("--attach", is_flag=True, help="Add the evidence to the manifest beside the archive.")
@click.option("--save", multiple=True, type=options.PATH, help="A .md, .html or .json report to write.")
@options.with_pause_option
@click.pass_obj
def command(
    output: Output,
    check_options: CheckOptions,
    reference: str | None,
    variants: list[dict[str, str]],
    scenario_options: ScenarioOptions,
    require: Requirement | None,
    no_blame: bool,
    attach: bool,
    save: tuple[Path, ...],
) -> None:
    """Smoke-test, then compare every row of logits with the reference's.

    An archive can stand in place of RECIPE. Flags after `--` replace the same options in each profile.
    """
    for path in save:
        report_pages.check_report_path(path, verify_report.RENDERERS_BY_SUFFIX)
    request = scenario_options.apply_to(check_options.to_request(output, reference, variants))
    if require:
        request = request.with_verify_settings(require=require)

    def print_and_save(verification: Verification) -> None:
        print_verification(output, verification.summarize())
        for path in save:
            verify_report.save_verify_report(make_verify_report(request, verification), path)
            output.say(f"Wrote {path}")

    if not attach:
        verification = verify(request, find_culprit=not no_blame)
        print_and_save(verification)
        output.finish(verification.summarize().to_json(), verification.verdict.error)
        return

    verification, artifact = verify_and_attach(request, print_and_save, find_culprit=not no_blame)
    if artifact:
        output.say(f"Attached to {artifact.manifest}")
    else:
        output.say("Nothing is attached, since the run showed neither a pass nor a difference.")
    json_result = verification.summarize().to_json()
    json_result["attached"] = artifact.manifest if artifact else None
    output.finish(json_result, verification.verdict.error)
