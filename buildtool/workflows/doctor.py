"""`doctor`: checks that this machine can build and verify a recipe."""

from collections.abc import Sequence

from buildtool.builder import doctor
from buildtool.builder.readiness import MachineCheck
from buildtool.coverage import launches
from buildtool.errors import BuildError
from buildtool.recipe import cuda_arch as arches
from buildtool.recipe import loading


def check_machine(
    recipe_name: str | None, arch_names: Sequence[str]
) -> tuple[list[MachineCheck], BuildError | None]:
    """Return the result of every check, and an error for the first that failed.

    The checks are for `arch_names`, or for the recipe's arches if that is empty.
    """
    recipe = loading.load_recipe(recipe_name).recipe
    checks = doctor.check_machine(recipe, arches.choose_arches(arch_names or recipe.build.arch))
    checks += launches.doctor_checks()
    for check in checks:
        if check.status == "error":
            return checks, BuildError(check.detail, str(check.fix), id="doctor-check-failed")
    return checks, None
