"""The options of the commands that run a server: which binary, which models, and against what."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import get_args

import click
from pydantic import ValidationError

from buildtool.cli import options
from buildtool.cli.options import BuildOptions
from buildtool.cli.output import Output
from buildtool.models import files
from buildtool.recipe import paths
from buildtool.recipe.schema import ReachRule, Variant, Verify
from buildtool.recipe.serverflags import ServerFlags
from buildtool.release import published
from buildtool.release.published import Unpacked
from buildtool.server.profile import Profile
from buildtool.server.service import Address
from buildtool.targets import inputs, profiles, resolve
from buildtool.targets.inputs import Inputs
from buildtool.targets.project import Project
from buildtool.targets.resolve import Origin


def _assignments(
    context: click.Context, option: click.Parameter, values: tuple[str, ...]
) -> list[dict[str, str]]:
    """Parse each NAME=VALUE. One --variant may hold several, with spaces between."""
    parsed = []
    for value in values:
        if "=" not in value or not value.partition("=")[0].isidentifier():
            raise click.BadParameter(f"'{value.partition('=')[0]}' is not NAME=VALUE")
        pairs = re.split(r" +(?=[A-Za-z_]\w*=)", value) if option.name == "variants" else [value]
        env = dict(pair.split("=", 1) for pair in pairs)
        parsed.append(ServerFlags.read(env=env).anchored(Path.cwd()).env)
    return parsed


def archive_as_binary(build: BuildOptions, binary: str | None) -> tuple[BuildOptions, str | None]:
    """Read an archive that is given in place of RECIPE as --binary."""
    if binary is None and build.recipe and published.is_archive(build.recipe):
        return replace(build, recipe=None), build.recipe
    return build, binary


@dataclass(frozen=True)
class ModelOptions:
    target: str | None
    draft: str | None
    env: list[dict[str, str]]

    def flags(self, output: Output) -> ServerFlags:
        """Return the flags after `--` and the variables of --env."""
        env = {name: value for pair in self.env for name, value in pair.items()}
        flags = ServerFlags.read(output.server_flags, env).anchored(Path.cwd())
        flags.check()
        return flags

    def profile(self, output: Output) -> Profile | None:
        """The profile that the command line describes; None if it leaves that to the recipe."""
        if self.target:
            draft = files.named(self.draft) if self.draft else None
            return Profile("command-line", files.named(self.target), draft).overridden_by(self.flags(output))
        if self.draft:
            raise click.UsageError("--draft needs --target.")
        return None


@dataclass(frozen=True)
class CheckOptions:
    build: BuildOptions
    models: ModelOptions
    binary: str | None
    profile_names: tuple[str, ...]
    timeout: int

    def inputs(
        self, output: Output, reference: str | None = None, variants: Sequence[dict[str, str]] = ()
    ) -> Inputs:
        build, binary = archive_as_binary(self.build, self.binary)
        if binary:
            build.refuse("--binary")
        given = self.models.profile(output)
        origin: Project | Unpacked | Path
        project: Project | None
        if binary is None:
            origin = project = build.open()
        else:
            if not (given or build.recipe or published.is_archive(binary)):
                raise click.UsageError("--binary needs --target, or a RECIPE for its profiles.")
            origin, project = resolve.locate(binary), build.open() if build.recipe else None
        recipe = project.recipe if project else inputs.recipe_of(origin, with_profiles=not given)
        flags = self.models.flags(output)
        found = Inputs(origin, recipe, self.timeout, project, given, self.profile_names, reference, flags)
        own = recipe.verify.variants
        added = [Variant(env=env) for env in variants if all(env != other.env for other in own)]
        return found.with_settings(variants=(*own, *added))


@dataclass(frozen=True)
class ScenarioOptions:
    quick: bool
    budget: str | None = None
    depth: str | None = None
    prompts: tuple[str, ...] = ()
    reach: ReachRule | None = None

    def apply(self, found: Inputs) -> Inputs:
        """Return the inputs with these options in place of the recipe's settings."""
        given = {
            name: value
            for name, value in (("budget", self.budget), ("depth", self.depth))
            if value is not None
        }
        if self.quick and self.depth:
            raise click.UsageError("--quick runs no scenario, so it takes no --depth.")
        try:
            parsed = Verify.model_validate(given)
        except ValidationError as error:
            problem = error.errors()[0]
            raise click.BadParameter(problem["msg"].lower(), param_hint=f"--{problem['loc'][0]}") from error
        found = found.with_settings(**{name: getattr(parsed, name) for name in given})
        if self.depth:
            found = found.with_settings(quick=False)
        if self.reach:
            found = found.with_settings(reach=self.reach)
        if self.quick:
            found = found.with_settings(quick=True, prompts=())
        added = (Path(name).expanduser().absolute() for name in self.prompts)
        return found.with_settings(prompts=tuple(dict.fromkeys((*found.recipe.verify.prompts, *added))))


@dataclass(frozen=True)
class ServiceOptions:
    address: Address
    models: ModelOptions
    profile_name: str | None

    def profile(self, output: Output, build: BuildOptions, origin: Origin) -> Profile:
        """The profile to serve: the command line's, else the recipe's, else one that was published with the build."""
        return self.profiles(output, build, origin, every=False)[0]

    def profiles(self, output: Output, build: BuildOptions, origin: Origin, *, every: bool) -> list[Profile]:
        """The profile to serve, and after it all the others, if `every` is set and none is named."""
        if given := self.models.profile(output):
            return [given]
        project = origin if isinstance(origin, Project) else None
        if project is None and (build.recipe or Path(paths.LOCAL_RECIPE).is_file()):
            project = build.open()
        record = None if project else resolve.record_of(origin)
        if not (project or record):
            raise click.UsageError(
                "Nothing says which models this build serves: name a RECIPE, or give --target."
            )
        recipe = project.recipe if project else inputs.recipe_of(origin, with_profiles=True)
        names = [self.profile_name or profiles.default_name(recipe)]
        if every and not self.profile_name:
            names += [name for name in recipe.profiles if name not in names]
        chosen = project.profiles(names) if project else profiles.prepare(recipe, names)
        left_out = record.settings.left_out if record else {}
        flags = self.models.flags(output)
        return [replace(each, left_out=left_out.get(each.name, ())).overridden_by(flags) for each in chosen]


binary = click.option("--binary", metavar="FILE", help="A llama-server or an archive, in place of a build.")
reference = click.option(
    "--reference",
    metavar="FILE",
    help="A llama-server or an archive to compare with, in place of the recipe's.",
)
variants = click.option(
    "--variant",
    "variants",
    multiple=True,
    metavar="NAME=VALUE",
    callback=_assignments,
    help='Also run the candidate with this set; "A=1 B=2" sets both.',
)
quick = click.option("--quick", is_flag=True, help="Run a smaller plan: the basic cases, with no scenarios.")
scenarios = options.group(
    "scenarios",
    ScenarioOptions,
    quick,
    click.option(
        "--budget",
        metavar="SECONDS",
        help="Stop after this long. What is left makes the verdict inconclusive, and the next run carries on.",
    ),
    click.option("--depth", metavar="N", help="The longest prompt, in tokens. [default: 90% of the context]"),
    click.option(
        "--prompt", "prompts", multiple=True, metavar="FILE", help="A prompt of your own; may be repeated."
    ),
    click.option(
        "--reach", type=click.Choice(get_args(ReachRule)), help="How much of each patch has to run."
    ),
)
_models = options.group(
    "models",
    ModelOptions,
    click.option(
        "--target", metavar="GGUF", help="The target model, in place of the profiles; or fixture:NAME."
    ),
    click.option("--draft", metavar="GGUF", help="The draft model."),
    click.option(
        "--env", multiple=True, metavar="NAME=VALUE", callback=_assignments, help="Set for the server."
    ),
)
_address = options.group(
    "address",
    Address,
    click.option("--host", help="[default: the profile's, else 127.0.0.1]"),
    click.option("--port", type=click.IntRange(1, 65535), help="[default: the profile's, else 8080]"),
    click.option(
        "--alias", "aliases", multiple=True, help="A name for the model in the API; may be repeated."
    ),
    click.option("--no-key", is_flag=True, help="Allow a server with no API key beyond loopback."),
)
_served = click.option("--profile", "profile_name", help="[default: `default`, else the first]")
checking = options.group(
    "check", CheckOptions, options.building_or_worktree, options.profile, binary, _models, options.timeout
)
serving = options.group("service", ServiceOptions, _served, _address, _models)
