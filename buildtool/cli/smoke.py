import click

from buildtool.cli import report, running
from buildtool.cli.output import Output
from buildtool.workflows.smoke import smoke


@click.command("smoke")
@running.checking
@click.pass_obj
def command(output: Output, check: running.CheckOptions) -> None:
    """Load target and draft in llama-server, and generate.

    An archive can stand in place of RECIPE. Flags after `--` replace the same options in each profile.
    """
    results = smoke(check.inputs(output))
    report.smoke(output, results)
    errors = [each.error() for status in ("failed", "not-run") for each in results if each.status == status]
    data = {"passed": not errors, "results": [result.to_json() for result in results]}
    output.result(data, next(iter(errors), None))
