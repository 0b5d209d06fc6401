import click

from buildtool.builder import doctor
from buildtool.cli import options
from buildtool.cli.output import Output
from buildtool.coverage import launches
from buildtool.errors import BuildError
from buildtool.recipe import arch as arches
from buildtool.recipe import load


@click.command("doctor")
@options.recipe
@options.arch
@click.pass_obj
def command(output: Output, recipe: str | None, arch: tuple[str, ...]) -> None:
    """Check the compilers, toolkits, driver, cards, CUPTI, memory, disk, caches and models."""
    loaded = load.load(recipe).recipe
    checks = doctor.survey(loaded, arches.choose(arch or loaded.build.arch))
    checks += launches.doctor_checks()
    for check in checks:
        output.say(f"{check.status:<9}{check.name:<14}{check.detail}")
        if check.fix:
            output.say(f"{'':<23}{check.fix}")
    errors = [BuildError(check.detail, str(check.fix)) for check in checks if check.status == "error"]
    output.result(
        {"passed": not errors, "checks": [vars(check) for check in checks]}, next(iter(errors), None)
    )
