"""Options that several commands share."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import click

from buildtool import events
from buildtool.errors import UsageError
from buildtool.recipe import paths
from buildtool.source import pinning
from buildtool.source.locked import load_as_locked
from buildtool.targets.project import Project

Command = Callable[..., None]
Decorator = Callable[[Command], Command]

FILE = click.Path(path_type=Path)

recipe = click.argument("recipe", required=False)
arch = click.option(
    "--arch", multiple=True, metavar="A,B", help="A build for each: 86, 86+120, native or cpu."
)
locked = click.option("--locked", is_flag=True, help="Fail on any drift from the lock file.")
profile = click.option(
    "--profile", "profile_names", multiple=True, help="Only this profile; may be repeated."
)
DEFAULT_TIMEOUT = 900
timeout = click.option(
    "--timeout",
    type=click.IntRange(1, 10**6),
    default=DEFAULT_TIMEOUT,
    show_default=True,
    help="Seconds that a server may take to load, and to answer a request.",
)
prefix = click.option(
    "--prefix", type=FILE, metavar="DIR", help="The folder of installs.  [default: ~/.local/share/buildtool]"
)


def group(name: str, kind: type[Any], *members: Decorator) -> Decorator:
    """Add several options to a command, which gets them as one argument: the dataclass `kind`, under `name`."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def collecting(*args: object, **given: object) -> None:
            value = kind(
                **{field.name: given.pop(field.name) for field in fields(kind) if field.name in given}
            )
            command(*args, **given, **{name: value})

        decorated: Command = collecting
        for member in reversed(members):
            decorated = member(decorated)
        return decorated

    return decorate


def open_project(name: str | None, **choices: Any) -> Project:
    file = load_as_locked(name)
    if name is None:
        local = file.path.name == paths.LOCAL_RECIPE
        events.note(f"Using ./{file.path.name}." if local else f"Using the default recipe, {file.name}.")
    return Project(file, **choices)


def _check_if_in_checkout() -> None:
    """Inside a checkout of llama.cpp, don't take the default recipe for what the user means."""
    for folder in (Path.cwd(), *Path.cwd().parents):
        if (
            (folder / ".git").exists()
            and (folder / "ggml").is_dir()
            and (folder / "include/llama.h").is_file()
        ):
            if not paths.has_local_recipe(Path.cwd()) and not Path.cwd().is_relative_to(paths.SHIPPED):
                raise UsageError(
                    f"No recipe was named, and the default one would not use the checkout {folder}.",
                    f"For the checkout, give `verify` --worktree {folder}. "
                    f"For the default recipe, name {paths.DEFAULT_RECIPE}.",
                )
            events.warn(f"The checkout {folder} is not used. For that, give `verify` --worktree {folder}.")


@dataclass(frozen=True)
class BuildOptions:
    recipe: str | None
    arch: tuple[str, ...] = ()
    kernels: str | None = None
    jobs: int | None = None
    locked: bool = False
    worktree: Path | None = None
    base: str | None = None

    def open(self) -> Project:
        choices = {"arch": self.arch, "kernels": self.kernels, "jobs": self.jobs}
        if self.worktree is None:
            if self.base:
                raise click.UsageError("--base needs --worktree.")
            if self.recipe is None:
                _check_if_in_checkout()
            return open_project(self.recipe, locked=self.locked, **choices)
        if self.locked:
            raise click.UsageError("--worktree takes a checkout as it is, so --locked doesn't apply.")
        from buildtool.source import userwork

        has_recipe = self.recipe or paths.has_local_recipe(Path.cwd())
        project = open_project(self.recipe if has_recipe else "upstream", **choices)
        if has_recipe:
            events.note(f"The source and the patches of {project.name} give way to the checkout.")
        pins = [] if self.base else pinning.pinned_commits(project.git, project.file)
        return replace(project, work=userwork.read(project.git, self.worktree.expanduser(), self.base, pins))

    def refuse(self, option: str) -> None:
        """Raise if any option of a build is given, since `option` names a finished one."""
        if self != BuildOptions(self.recipe):
            raise click.UsageError(f"{option} takes a build as it is, so no build option applies.")


_of_recipe = (
    recipe,
    arch,
    click.option("--kernels", type=click.Choice(["all", "models"]), help="Which CUDA kernels to compile."),
    click.option("--jobs", "-j", type=click.IntRange(1), help="Compilers to run at once."),
    locked,
)
building = group("build", BuildOptions, *_of_recipe)
building_or_worktree = group(
    "build",
    BuildOptions,
    *_of_recipe,
    click.option(
        "--worktree", type=FILE, metavar="DIR", help="Your checkout as it is, in place of source and patches."
    ),
    click.option(
        "--base", metavar="REF", help="What the checkout grew from.  [default: the pin, or upstream]"
    ),
)
