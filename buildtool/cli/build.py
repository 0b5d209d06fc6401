"""The options and the output of `buildtool build`."""

from functools import partial

import click

from buildtool.builder.build_store import StoredBuild
from buildtool.cli import options
from buildtool.cli.options import BuildOptions
from buildtool.cli.output import Output
from buildtool.workflows.build import build


@click.command("build")
@options.with_build_and_worktree_options
@click.option("--smoke", is_flag=True, help="Then smoke-test each build that this machine can run.")
@options.timeout_option
@click.pass_obj
def command(output: Output, build_options: BuildOptions, smoke: bool, timeout: float) -> None:
    """Fetch, patch, configure and compile: one build per arch."""
    project = build_options.to_project()
    builds, smoke_results = build(
        project, partial(_print_builds, output), with_smoke_test=smoke, timeout=timeout
    )
    json_result = {"builds": [built.summary() for built in builds]}
    if not smoke:
        output.finish(json_result)
        return

    # NumPy comes with this import, and a plain build does without it.
    from buildtool.cli.check_printing import print_smoke_results

    print_smoke_results(output, smoke_results)
    for result in smoke_results:
        if result.status == "not-run":
            output.say(f"The smoke test was not run. {result.reason}")
    json_result["smoke"] = [result.to_json() for result in smoke_results]
    failures = [result for result in smoke_results if result.status == "failed"]
    output.finish(json_result, failures[0].as_error() if failures else None)


def _print_builds(output: Output, builds: list[StoredBuild]) -> None:
    for built in builds:
        state = "up to date" if built.cached else "built"
        output.say(f"{built.arch}: {state} in {built.bin_dir}")
