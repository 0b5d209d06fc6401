"""What a command is asked to run: which llama-server, under which profiles, and against which reference."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from buildtool.changes import uncompiled
from buildtool.errors import UsageError
from buildtool.recipe.schema import Recipe, Source, Variant, Verify
from buildtool.recipe.serverflags import ServerFlags
from buildtool.release.publishing.fetching import UnpackedArchive
from buildtool.server import launch
from buildtool.server.profile import ServerProfile
from buildtool.server.server_build import ServerBuild
from buildtool.targets import archives, profiles, resolve
from buildtool.targets.build_fixes import count_build_fixes
from buildtool.targets.project import Project
from buildtool.targets.resolve import BuildOrigin
from buildtool.verify.cases import user_prompts
from buildtool.verify.plan import preflight
from buildtool.verify.plan.build_pair import BuildPair
from buildtool.verify.result_types import SmokeResult
from buildtool.verify.storage.evidence import ReferenceKind


@dataclass(frozen=True)
class ChosenReference:
    """Where the reference build comes from, and how it was chosen."""

    origin: BuildOrigin
    kind: ReferenceKind


@dataclass(frozen=True)
class VerifyRequest:
    """The candidate, the profiles and the reference of `verify`, or of another command that runs servers.

    Making a request does no work. The methods that download or unpack something say so.
    """

    # Where the candidate comes from: a recipe, an archive or a bare binary.
    origin: Project | UnpackedArchive | Path
    # The profiles and the settings, with the command line's changes.
    recipe: Recipe
    # The seconds that a server may take to load, and to answer a request.
    timeout: float
    # The project that `recipe` comes from, if there is one. Its tree converts models.
    project: Project | None = None
    # The profile that --target describes, which replaces the recipe's profiles.
    command_line_profile: ServerProfile | None = None
    # The profiles that --profile names. If it names none, all are run.
    profile_names: Sequence[str] = ()
    # The binary or the archive that --reference names.
    reference_name: str | None = None
    # The flags after `--` and the variables of --env, which are added to the recipe's profiles.
    extra_flags: ServerFlags = field(default_factory=ServerFlags)
    # The settings that an archive was published with. Their cases are run too, so that it becomes verified.
    published_settings: Verify | None = None

    def __post_init__(self) -> None:
        binary = self.reference_name or self.recipe.verify.reference.binary
        if binary and isinstance(self.origin, Project) and self.origin.as_card:
            raise UsageError(
                f"--as-card builds both arms for that card's code paths, and the reference {binary} is built already.",
                "Leave out --reference and verify.reference.binary, or name a recipe in verify.reference.recipe.",
                id="as-card-with-finished-reference",
            )

    @classmethod
    def for_project(
        cls, project: Project, timeout: float, profile_names: Sequence[str] = ()
    ) -> "VerifyRequest":
        """Return the request to run a recipe's own builds, under the named profiles or all."""
        return cls(project, project.recipe, timeout, project, profile_names=profile_names)

    def with_verify_settings(self, **new_values: object) -> "VerifyRequest":
        """Return the same request with other values in the recipe's `verify` section."""
        settings = self.recipe.verify.model_copy(update=new_values)
        return replace(self, recipe=self.recipe.model_copy(update={"verify": settings}))

    def with_variants(self, environments: Sequence[dict[str, str]]) -> "VerifyRequest":
        """Return the same request with each set of variables added as a variant, unless the recipe has it."""
        recipe_variants = self.recipe.verify.variants
        recipe_environments = [variant.env for variant in recipe_variants]
        new_variants = [Variant(env=env) for env in environments if env not in recipe_environments]
        return self.with_verify_settings(variants=(*recipe_variants, *new_variants))

    def with_prompts(self, paths: Sequence[Path]) -> "VerifyRequest":
        """Return the same request with more prompt files after the recipe's. No file is listed twice."""
        all_paths = dict.fromkeys((*self.recipe.verify.prompts, *paths))
        return self.with_verify_settings(prompts=tuple(all_paths))

    @property
    def name(self) -> str:
        """The name of the recipe, the archive or the binary."""
        if isinstance(self.origin, UnpackedArchive):
            return self.origin.archive.name
        return self.origin.name

    @property
    def is_whole_recipe(self) -> bool:
        """Whether every profile of the recipe is run, with nothing added by the command line."""
        return not (self.command_line_profile or self.profile_names or self.extra_flags.settings)

    def prepare_profiles(self) -> list[ServerProfile]:
        """Return the profiles to run. The first call downloads, converts or generates their models."""
        return self._prepared_profiles

    @cached_property
    def _prepared_profiles(self) -> list[ServerProfile]:
        """The cached result of `prepare_profiles`."""
        if self.command_line_profile:
            return [self.command_line_profile]
        if self.project:
            prepared = self.project.prepare_profiles(self.profile_names)
        else:
            prepared = profiles.prepare_profiles(self.recipe, self.profile_names)
        return [profile.overridden_by(self.extra_flags) for profile in prepared]

    def fetch_and_preflight(self) -> tuple[SmokeResult, ...]:
        """Download the models and the source, and check them against each other without compiling a server.

        Return a failed smoke test for each profile that is certain not to load.
        """
        # A prompt that can't be read is reported now, and not after a long build.
        for path in self.recipe.verify.prompts:
            user_prompts.read_prompt(path)
        if not isinstance(self.origin, Project):
            return preflight.find_unusable_profiles(self.prepare_profiles(), None)
        resolve.require_server(self.origin)
        self.origin.choose_arches()
        prepared_profiles = self.prepare_profiles()
        patched_source = self.origin.fetch_and_patch()
        return preflight.find_unusable_profiles(prepared_profiles, (self.origin.git, patched_source.tree))

    def require_preflight(self) -> None:
        """Call `fetch_and_preflight`, and raise `SmokeError` for the first profile that is certain not to load."""
        certain_failures = self.fetch_and_preflight()
        if certain_failures:
            raise certain_failures[0].as_error()

    def find_reference(self) -> ChosenReference | None:
        """Return where the reference comes from, or None if there is none. The first call may unpack an archive.

        A binary or a recipe that the user names comes first. Otherwise a recipe's reference is its unpatched
        source, and an archive's is the reference that was published beside it, or the archive itself if it needs
        none.
        """
        return self._chosen_reference

    @cached_property
    def _chosen_reference(self) -> ChosenReference | None:
        """The cached result of `find_reference`."""
        recipe_reference = self.recipe.verify.reference
        binary = self.reference_name or recipe_reference.binary
        if binary:
            return ChosenReference(resolve.open_binary_or_archive(binary), "binary")
        if isinstance(self.origin, Project):
            if recipe_reference.recipe:
                return ChosenReference(self.origin.with_other_recipe(recipe_reference.recipe), "recipe")
            return ChosenReference(self.origin, "unpatched")
        if isinstance(self.origin, UnpackedArchive):
            if published_reference := archives.unpack_published_reference(self.origin):
                return ChosenReference(published_reference, "published")
            if not archives.needs_reference(self.origin):
                return ChosenReference(self.origin, "binary")
        return None

    def require_reference(self) -> ChosenReference:
        """Return the reference as `find_reference` does, but raise `UsageError` if there is none.

        For a recipe, this also refuses a reference binary that doesn't start and a checkout whose base is unknown,
        so that neither is found only after the build.
        """
        reference = self.find_reference()
        if reference is None:
            raise UsageError(
                "--binary needs --reference, unless a reference was published beside the archive.",
                "Name the llama-server or the archive that it should equal.",
                id="binary-needs-reference",
            )
        if isinstance(self.origin, Project):
            if self.origin.checkout:
                self.origin.checkout.require_known_base()
            if isinstance(reference.origin, Path):
                # Asking a binary for its flags raises if it doesn't start.
                launch.read_known_flags(reference.origin.resolve())
        return reference


def build_pair(request: VerifyRequest, candidate: ServerBuild) -> BuildPair:
    """Return a candidate together with its reference, which is compiled unless it is stored."""
    chosen = request.require_reference()
    built = candidate.built
    project = request.origin
    if not (built and isinstance(project, Project)):
        return BuildPair(candidate, resolve.resolve(chosen.origin), chosen.kind)

    if chosen.kind != "unpatched":
        reference = resolve.resolve(chosen.origin, built.arch)
        without_effect = uncompiled.patches_without_effect(project.series.steps, built, None)
        return BuildPair(candidate, reference, chosen.kind, without_effect)

    fix_count = count_build_fixes(project, built.arch)
    unpatched = project.build(built.arch, fix_count)
    reference = replace(resolve.resolve(unpatched), patches=candidate.patches[:fix_count])
    without_effect = uncompiled.patches_without_effect(project.series.steps[fix_count:], built, unpatched)
    return BuildPair(candidate, reference, chosen.kind, without_effect)


def published_recipe(origin: BuildOrigin, *, with_profiles: bool) -> Recipe:
    """Return the settings that a build was published with, as a recipe.

    If the build was not published, the recipe has the default settings, and so runs the built-in fixtures.
    """
    if release_manifest := resolve.published_record(origin):
        return release_manifest.settings.to_recipe(with_profiles=with_profiles)
    return Recipe.model_construct(source=Source.model_construct())
