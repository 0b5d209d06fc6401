"""The options and the output of `buildtool smoke`."""

import click

from buildtool.cli import options, run_options
from buildtool.cli.check_printing import print_smoke_results
from buildtool.cli.output import Output
from buildtool.cli.run_options import CheckOptions
from buildtool.workflows.smoke import smoke


@click.command("smoke")
@run_options.with_check_options
@options.with_pause_option
@click.pass_obj
def command(output: Output, check_options: CheckOptions) -> None:
    """Load target and draft in llama-server, and generate.

    An archive can stand in place of RECIPE. Flags after `--` replace the same options in each profile.
    """
    smoke_results = smoke(check_options.to_request(output))

    print_smoke_results(output, smoke_results)
    # A failure says more than a build that was not run, so it comes first.
    errors = [result.as_error() for result in smoke_results if result.status == "failed"]
    errors += [result.as_error() for result in smoke_results if result.status == "not-run"]
    json_result = {"passed": not errors, "results": [result.to_json() for result in smoke_results]}
    output.finish(json_result, errors[0] if errors else None)
