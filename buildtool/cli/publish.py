"""The options and the output of `buildtool publish`."""

from dataclasses import asdict, astuple
from functools import partial

import click

from buildtool.cli import options, run_options
from buildtool.cli.check_printing import print_verification
from buildtool.cli.options import BuildOptions
from buildtool.cli.output import Output
from buildtool.cli.run_options import ScenarioOptions
from buildtool.cli.usage_errors import OptionsError
from buildtool.release import destinations
from buildtool.release.oci.base_images import DEFAULT_BASE_IMAGE
from buildtool.release.publishing import pruning
from buildtool.targets.verify_request import VerifyRequest
from buildtool.verify import judge
from buildtool.workflows.publish import publish
from buildtool.workflows.publish_from import republish


@click.command("publish")
@options.with_build_options
@click.option(
    "--to",
    default="artifacts",
    show_default=True,
    metavar="DEST",
    help="A folder, github:OWNER/REPO[@TAG], or oci://HOST/REPOSITORY for images.",
)
@click.option(
    "--base-image",
    metavar="IMAGE",
    help=f"What images start from.  [default: the repository's pin, else {DEFAULT_BASE_IMAGE}]",
)
@click.option(
    "--from",
    "copy_from",
    metavar="PLACE",
    help="Build nothing: copy this archive, or every build that is published there.",
)
@click.option("--allow-unverified", is_flag=True, help="Also publish a build that this machine can't run.")
@click.option("--with-runtime", is_flag=True, help="Add the CUDA runtime and cuBLAS as a second archive.")
@click.option(
    "--keep",
    type=click.IntRange(1),
    metavar="N",
    help="Delete all but the last N releases of each recipe and arch, and its last verified one.",
)
@run_options.with_scenario_options
@options.timeout_option
@options.with_pause_option
@click.pass_obj
def command(
    output: Output,
    build_options: BuildOptions,
    to: str,
    base_image: str | None,
    copy_from: str | None,
    allow_unverified: bool,
    with_runtime: bool,
    keep: int | None,
    scenario_options: ScenarioOptions,
    timeout: float,
) -> None:
    """Build, smoke-test and verify, then publish an archive with its manifest."""
    destination = destinations.open_destination(to, base_image)
    destination.require_writable()

    with pruning.keeping_only(destination, keep):
        if copy_from:
            _refuse_options_with_from(build_options, scenario_options, with_runtime=with_runtime)
            artifacts = republish(copy_from, destination, allow_unverified=allow_unverified)
        else:
            project = build_options.to_project()
            artifacts = publish(
                scenario_options.apply_to(VerifyRequest.for_project(project, timeout)),
                destination,
                partial(print_verification, output),
                allow_unverified=allow_unverified,
                with_runtime=with_runtime,
            )

    for artifact in artifacts:
        output.say(f"Published {artifact.release} ({artifact.verdict}; {artifact.reached})")
        output.say(f"Its archive is {artifact.path}")
        if artifact.image:
            output.say(f"Its image is {artifact.image}")
    verdict = judge.worst_status(artifact.verdict for artifact in artifacts)
    output.finish({"artifacts": [asdict(artifact) for artifact in artifacts], "verdict": verdict})


def _refuse_options_with_from(
    build_options: BuildOptions, scenario_options: ScenarioOptions, *, with_runtime: bool
) -> None:
    """Raise if any option of a build or a check is set, since --from builds and checks nothing."""
    build_options.refuse_with("--from")
    if build_options.recipe or with_runtime:
        raise OptionsError("--from takes no RECIPE and no --with-runtime.", id="from-with-recipe")
    if any(astuple(scenario_options)):
        raise OptionsError(
            "--from runs no check, so it takes no --reach, --quick, --budget, --depth or --prompt.",
            id="from-with-check-option",
        )
