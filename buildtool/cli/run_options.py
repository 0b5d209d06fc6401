"""The options of the commands that run a server: which binary, which models, which cases and which address.

They are kept apart from `options`, since their imports are slow and a plain build does without them.
"""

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
from buildtool.cli.usage_errors import OptionsError
from buildtool.models import model_store
from buildtool.recipe import recipe_paths
from buildtool.recipe.schema import ReachRule, Verify
from buildtool.recipe.serverflags import ServerFlags
from buildtool.release.publishing import build_locations
from buildtool.release.publishing.fetching import UnpackedArchive
from buildtool.server.profile import ServerProfile
from buildtool.server.service import ServiceAddress
from buildtool.targets import resolve
from buildtool.targets.project import Project
from buildtool.targets.served_profiles import ProfileChoice
from buildtool.targets.verify_request import VerifyRequest, published_recipe

# The spaces before the next NAME= of a --variant such as "A=1 B=2".
_BETWEEN_ASSIGNMENTS = r" +(?=[A-Za-z_]\w*=)"


def _parse_assignments(
    context: click.Context, option: click.Parameter, values: tuple[str, ...]
) -> list[dict[str, str]]:
    """Return the variables of each NAME=VALUE. One --variant may hold several, with spaces between them."""
    environments = []
    for value in values:
        name, equals_sign, _ = value.partition("=")
        if not equals_sign or not name.isidentifier():
            raise click.BadParameter(f"'{name}' is not NAME=VALUE")
        assignments = re.split(_BETWEEN_ASSIGNMENTS, value) if option.name == "variants" else [value]
        env = dict(assignment.split("=", 1) for assignment in assignments)
        environments.append(ServerFlags.parse(env=env).with_absolute_paths(Path.cwd()).env)
    return environments


def read_archive_as_binary(
    build_options: BuildOptions, binary: str | None
) -> tuple[BuildOptions, str | None]:
    """Return the build options and --binary. An archive that stands in place of RECIPE becomes --binary."""
    if binary is None and build_options.recipe and build_locations.is_published_build(build_options.recipe):
        return replace(build_options, recipe=None), build_options.recipe
    return build_options, binary


@dataclass(frozen=True)
class ModelOptions:
    """The values of --target, --draft and --env."""

    target: str | None
    draft: str | None
    env: list[dict[str, str]]

    def to_server_flags(self, output: Output) -> ServerFlags:
        """Return the flags after `--` together with the variables of --env."""
        env: dict[str, str] = {}
        for assignment in self.env:
            env |= assignment
        server_flags = ServerFlags.parse(output.server_flags, env).with_absolute_paths(Path.cwd())
        server_flags.validate()
        return server_flags

    def to_profile(self, output: Output) -> ServerProfile | None:
        """Return the profile that the command line describes, or None if it leaves that to the recipe."""
        if not self.target:
            if self.draft:
                raise OptionsError("--draft needs --target.", id="draft-needs-target")
            return None
        draft = model_store.obtain_named_model(self.draft) if self.draft else None
        profile = ServerProfile("command-line", model_store.obtain_named_model(self.target), draft)
        return profile.overridden_by(self.to_server_flags(output))


@dataclass(frozen=True)
class CheckOptions:
    """The options with which `smoke`, `verify`, `bench` and `tune` choose a build and its profiles."""

    build_options: BuildOptions
    model_options: ModelOptions
    binary: str | None
    profile_names: tuple[str, ...]
    timeout: int

    def to_request(
        self, output: Output, reference: str | None = None, variants: Sequence[dict[str, str]] = ()
    ) -> VerifyRequest:
        """Return the request that these options describe. This loads the recipe, or unpacks the archive."""
        build_options, binary = read_archive_as_binary(self.build_options, self.binary)
        if binary:
            build_options.refuse_with("--binary")
        command_line_profile = self.model_options.to_profile(output)

        origin: Project | UnpackedArchive | Path
        project: Project | None
        if binary is None:
            project = build_options.to_project()
            origin = project
        else:
            if not (
                command_line_profile or build_options.recipe or build_locations.is_published_build(binary)
            ):
                raise OptionsError(
                    "--binary needs --target, or a RECIPE for its profiles.", id="binary-needs-profile"
                )
            origin = resolve.open_binary_or_archive(binary)
            project = build_options.to_project() if build_options.recipe else None

        recipe = (
            project.recipe if project else published_recipe(origin, with_profiles=not command_line_profile)
        )
        request = VerifyRequest(
            origin=origin,
            recipe=recipe,
            timeout=self.timeout,
            project=project,
            command_line_profile=command_line_profile,
            profile_names=self.profile_names,
            reference_name=reference,
            extra_flags=self.model_options.to_server_flags(output),
        )
        return request.with_variants(variants)


@dataclass(frozen=True)
class ScenarioOptions:
    """The options that say how much `verify` runs."""

    quick: bool
    budget: str | None = None
    depth: str | None = None
    prompts: tuple[str, ...] = ()
    reach: ReachRule | None = None

    def apply_to(self, request: VerifyRequest) -> VerifyRequest:
        """Return the request with these options in place of the recipe's settings."""
        if self.quick and self.depth:
            raise OptionsError("--quick runs no scenario, so it takes no --depth.", id="quick-with-depth")
        request = request.with_verify_settings(**self._parse_budget_and_depth())
        if self.depth:
            request = request.with_verify_settings(quick=False)
        if self.reach:
            request = request.with_verify_settings(reach=self.reach)
        if self.quick:
            request = request.with_verify_settings(quick=True, prompts=())
        return request.with_prompts([Path(name).expanduser().absolute() for name in self.prompts])

    def _parse_budget_and_depth(self) -> dict[str, object]:
        """Return those of --budget and --depth that are set, parsed as the same keys of a recipe are."""
        texts = {}
        if self.budget is not None:
            texts["budget"] = self.budget
        if self.depth is not None:
            texts["depth"] = self.depth
        try:
            parsed = Verify.model_validate(texts)
        except ValidationError as error:
            problem = error.errors()[0]
            raise click.BadParameter(problem["msg"].lower(), param_hint=f"--{problem['loc'][0]}") from error
        return {name: getattr(parsed, name) for name in texts}


@dataclass(frozen=True)
class ServiceOptions:
    """The options with which `serve` and `deploy` choose a profile and an address."""

    address: ServiceAddress
    model_options: ModelOptions
    profile_name: str | None

    def to_profile_choice(self, output: Output, project: Project | None) -> ProfileChoice:
        """Return what the command line says about the profile to serve. `project` is the recipe at hand, if any."""
        return ProfileChoice(
            name=self.profile_name,
            command_line_profile=self.model_options.to_profile(output),
            project=project,
            overrides=self.model_options.to_server_flags(output),
        )


def open_recipe_at_hand(build_options: BuildOptions) -> Project | None:
    """Return the recipe that is named or lies in the current folder, or None. The default recipe doesn't count."""
    if build_options.recipe or Path(recipe_paths.LOCAL_RECIPE).is_file():
        return build_options.to_project()
    return None


binary_option = click.option(
    "--binary", metavar="FILE", help="A llama-server or an archive, in place of a build."
)
reference_option = click.option(
    "--reference",
    metavar="FILE",
    help="A llama-server or an archive to compare with, in place of the recipe's reference.",
)
variants_option = click.option(
    "--variant",
    "variants",
    multiple=True,
    metavar="NAME=VALUE",
    callback=_parse_assignments,
    help='Also run the candidate with this environment variable set; "A=1 B=2" sets both.',
)
quick_option = click.option(
    "--quick", is_flag=True, help="Run a smaller plan: the basic cases, with no scenarios."
)
with_scenario_options = options.group_options(
    "scenario_options",
    ScenarioOptions,
    quick_option,
    click.option(
        "--budget",
        metavar="SECONDS",
        help="Stop after this long. What is left makes the verdict inconclusive, and the next run carries on.",
    ),
    click.option("--depth", metavar="N", help="The longest prompt, in tokens. [default: all the context]"),
    click.option(
        "--prompt", "prompts", multiple=True, metavar="FILE", help="A prompt of your own; may be repeated."
    ),
    click.option(
        "--reach", type=click.Choice(get_args(ReachRule)), help="How much of each patch's code has to run."
    ),
)
_with_model_options = options.group_options(
    "model_options",
    ModelOptions,
    click.option(
        "--target", metavar="GGUF", help="The target model, in place of the profiles; or fixture:NAME."
    ),
    click.option("--draft", metavar="GGUF", help="The draft model."),
    click.option(
        "--env",
        multiple=True,
        metavar="NAME=VALUE",
        callback=_parse_assignments,
        help="An environment variable for the server; may be repeated.",
    ),
)
_with_address_options = options.group_options(
    "address",
    ServiceAddress,
    click.option("--host", help="The address to listen on.  [default: the profile's, else 127.0.0.1]"),
    click.option(
        "--port",
        type=click.IntRange(1, 65535),
        help="The port to listen on.  [default: the profile's, else 8080]",
    ),
    click.option(
        "--alias", "aliases", multiple=True, help="A name for the model in the API; may be repeated."
    ),
    click.option("--no-key", is_flag=True, help="Allow a server with no API key beyond loopback."),
)
with_check_options = options.group_options(
    "check_options",
    CheckOptions,
    options.with_build_and_worktree_options,
    options.profiles_option,
    binary_option,
    _with_model_options,
    options.timeout_option,
)
with_service_options = options.group_options(
    "service_options",
    ServiceOptions,
    click.option(
        "--profile", "profile_name", help="The profile to serve.  [default: `default`, else the first]"
    ),
    _with_address_options,
    _with_model_options,
)
