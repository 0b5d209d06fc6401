"""The options that several commands share, above all those that choose a recipe and its build."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import click

from buildtool.cli.usage_errors import OptionsError
from buildtool.recipe.cuda_arch import IMITATED_CARDS
from buildtool.system import pausing
from buildtool.targets import project_loading
from buildtool.targets.project import Project

CommandFunction = Callable[..., None]
CommandDecorator = Callable[[CommandFunction], CommandFunction]

PATH = click.Path(path_type=Path)
DEFAULT_TIMEOUT_SECONDS = 900

recipe_argument = click.argument("recipe", required=False)
arch_option = click.option(
    "--arch", multiple=True, metavar="A,B", help="Make a build for each of these: 86, 86+120, native or cpu."
)
# Only `verify` and `bench` have this option. Its value goes to their `BuildOptions`.
as_card_option = click.option(
    "--as-card",
    type=click.Choice(list(IMITATED_CARDS), case_sensitive=False),
    help="Take this card's code paths on a newer card. It doesn't count as a run on either.",
)
locked_option = click.option(
    "--locked", is_flag=True, help="Fail if the source or the patches differ from the lock file."
)
profiles_option = click.option(
    "--profile", "profile_names", multiple=True, help="Run only this profile; may be repeated."
)
timeout_option = click.option(
    "--timeout",
    type=click.IntRange(1, 10**6),
    default=DEFAULT_TIMEOUT_SECONDS,
    show_default=True,
    help="Seconds that a server may take to load, and to answer a request.",
)
prefix_option = click.option(
    "--prefix", type=PATH, metavar="DIR", help="The folder of installs.  [default: ~/.local/share/buildtool]"
)
jobs_option = click.option("--jobs", "-j", type=click.IntRange(1), help="Compilers to run at once.")
pause_option = click.option(
    "--pause",
    multiple=True,
    metavar="UNIT",
    help="Stop this systemd service once the building is done, and start it again at the end.",
)


def with_pause_option(command: CommandFunction) -> CommandFunction:
    """Add --pause to a command, whose workflow calls `pausing.stop_units` when its building is done."""

    @functools.wraps(command)
    def call_with_pause(*args: object, pause: tuple[str, ...], **values: object) -> None:
        with pausing.pause_units(pause):
            command(*args, **values)

    return pause_option(call_with_pause)


def group_options(
    parameter_name: str, dataclass_type: type[Any], *members: CommandDecorator
) -> CommandDecorator:
    """Return a decorator that adds several options to a command, and passes their values as one dataclass.

    The command gets that dataclass as `parameter_name`. Each option fills the field of its own name, and a
    member may itself be a group.
    """

    def decorate(command: CommandFunction) -> CommandFunction:
        @functools.wraps(command)
        def call_with_group(*args: object, **values: object) -> None:
            field_values = {}
            for field in fields(dataclass_type):
                if field.name in values:
                    field_values[field.name] = values.pop(field.name)
            command(*args, **values, **{parameter_name: dataclass_type(**field_values)})

        decorated: CommandFunction = call_with_group
        for member in reversed(members):
            decorated = member(decorated)
        return decorated

    return decorate


@dataclass(frozen=True)
class BuildOptions:
    """The values of RECIPE and of the options that say how to build it."""

    recipe: str | None
    arch: tuple[str, ...] = ()
    kernels: str | None = None
    jobs: int | None = None
    locked: bool = False
    worktree: Path | None = None
    base: str | None = None
    as_card: str | None = None

    def to_project(self) -> Project:
        """Return the project that these options name: a recipe, or with --worktree the user's checkout."""
        choices = {"arch": self.arch, "kernels": self.kernels, "jobs": self.jobs, "as_card": self.as_card}
        if self.worktree is not None:
            if self.locked:
                raise OptionsError(
                    "--worktree takes a checkout as it is, so --locked doesn't apply.",
                    id="worktree-with-locked",
                )
            return project_loading.open_checkout(self.worktree, self.base, self.recipe, **choices)
        if self.base:
            raise OptionsError("--base needs --worktree.", id="base-needs-worktree")
        if self.recipe is None:
            project_loading.guard_against_unused_checkout()
        return project_loading.open_project(self.recipe, locked=self.locked, **choices)

    def refuse_with(self, option_name: str) -> None:
        """Raise if any build option is set, since the option `option_name` names a finished build."""
        if self != BuildOptions(self.recipe):
            raise OptionsError(
                f"{option_name} takes a build as it is, so no build option applies.",
                id="build-option-with-finished-build",
            )


_RECIPE_BUILD_OPTIONS = (
    recipe_argument,
    arch_option,
    click.option("--kernels", type=click.Choice(["all", "models"]), help="Which CUDA kernels to compile."),
    jobs_option,
    locked_option,
)
with_build_options = group_options("build_options", BuildOptions, *_RECIPE_BUILD_OPTIONS)
with_build_and_worktree_options = group_options(
    "build_options",
    BuildOptions,
    *_RECIPE_BUILD_OPTIONS,
    click.option(
        "--worktree",
        type=PATH,
        metavar="DIR",
        help="Build your checkout of llama.cpp as it is, in place of the recipe's source and patches.",
    ),
    click.option(
        "--base",
        metavar="REF",
        help="The commit that the checkout grew from.  [default: the pin, or upstream]",
    ),
)
