"""`doctor`: checks that this machine can build and verify a recipe."""

from collections.abc import Iterator, Sequence

from buildtool.builder import doctor
from buildtool.builder.readiness import MachineCheck
from buildtool.coverage import launches
from buildtool.errors import BuildError, PatchError, SourceError
from buildtool.recipe import cuda_arch as arches
from buildtool.recipe.serverflags import ServerSetting
from buildtool.recipe.serveroptions import OptionKind
from buildtool.server import tree_flags
from buildtool.source.locked_edition import load_as_locked
from buildtool.targets.project import Project


def check_machine(
    recipe_name: str | None, arch_names: Sequence[str]
) -> tuple[list[MachineCheck], BuildError | None]:
    """Return the result of every check, and an error for the first that failed.

    The checks are for `arch_names`, or for the recipe's arches if that is empty.
    """
    project = Project(load_as_locked(recipe_name))
    recipe = project.recipe
    checks = doctor.check_machine(recipe, arches.choose_arches(arch_names or recipe.build.arch))
    checks += launches.doctor_checks()
    checks += _check_flags(project)
    for check in checks:
        if check.status == "error":
            return checks, BuildError(check.detail, str(check.fix), id="doctor-check-failed")
    return checks, None


def _check_flags(project: Project) -> Iterator[MachineCheck]:
    """Yield what the source would refuse or ignore of the profiles' flags.

    The source is fetched for this only if a flag is one that the default pin would not take.
    """
    profiles = project.recipe.profiles
    has_doubtful_flag = any(
        _is_doubtful(setting) for profile in profiles.values() for setting in profile.flags.settings
    )
    commit = project.recipe.source.commit
    if not has_doubtful_flag and not (profiles and commit and project.git.find_pinned_commit(commit)):
        return
    try:
        known_flags = tree_flags.read_tree_flags(project.git, project.series.tree)
    except (SourceError, PatchError) as error:
        yield MachineCheck(
            "flags", "warning", f"They can't be checked against the source. {error.message}", error.hint
        )
        return
    for name, profile in profiles.items():
        for finding in tree_flags.check_flags(name, profile.flags, known_flags):
            yield MachineCheck(
                "flags",
                "error" if finding.level == "error" else "warning",
                finding.message,
                finding.hint or None,
            )


def _is_doubtful(setting: ServerSetting) -> bool:
    """Return whether the default pin lacks a flag, or takes a value that the setting doesn't give."""
    kind = setting.option.kind
    return not setting.is_variable and (
        kind == OptionKind.UNKNOWN or (kind == OptionKind.VALUE and not setting.values)
    )
