"""What a command is to run: which server, under which profiles, and against which reference."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from buildtool.changes import uncompiled
from buildtool.errors import UsageError
from buildtool.recipe.schema import Recipe, Source, Verify
from buildtool.recipe.serverflags import ServerFlags
from buildtool.release.published import Unpacked
from buildtool.server import launch
from buildtool.server.profile import Profile
from buildtool.server.target import Target
from buildtool.targets import archives, fixes, profiles, resolve
from buildtool.targets.project import Project
from buildtool.targets.resolve import Origin
from buildtool.verify import preflight, prompts
from buildtool.verify.evidence import ReferenceKind
from buildtool.verify.pair import BuildPair
from buildtool.verify.results import SmokeResult


@dataclass(frozen=True)
class Inputs:
    origin: Project | Unpacked | Path
    recipe: Recipe  # for the profiles and settings, with the command line's changes
    timeout: float
    project: Project | None = None  # that `recipe` comes from; it converts models
    given: Profile | None = None  # by --target, in place of the recipe's profiles
    names: Sequence[str] = ()  # by --profile
    reference: str | None = None  # by --reference
    added: ServerFlags = field(default_factory=ServerFlags)  # by `--` and --env, to the recipe's profiles
    published_settings: Verify | None = None  # of an archive; their cases are run too, so that it is verified

    @classmethod
    def of(cls, project: Project, timeout: float, names: Sequence[str] = ()) -> "Inputs":
        """A recipe's own builds, under the named profiles or all."""
        return cls(project, project.recipe, timeout, project, names=names)

    def with_settings(self, **changes: object) -> "Inputs":
        """The same inputs with other values in the recipe's `verify` section."""
        verify = self.recipe.verify.model_copy(update=changes)
        return replace(self, recipe=self.recipe.model_copy(update={"verify": verify}))

    @property
    def name(self) -> str:
        """The name of the recipe, the archive or the binary."""
        if isinstance(self.origin, Project):
            return self.origin.name
        return self.origin.found.name if isinstance(self.origin, Unpacked) else self.origin.name

    @property
    def is_whole_recipe(self) -> bool:
        return not (self.given or self.names or self.added.settings)

    @cached_property
    def profiles(self) -> list[Profile]:
        """The profiles to run, with their models fetched or made."""
        if self.given:
            return [self.given]
        if self.project:
            found = self.project.profiles(self.names)
        else:
            found = profiles.prepare(self.recipe, self.names)
        return [profile.overridden_by(self.added) for profile in found]

    def preflight(self) -> tuple[SmokeResult, ...]:
        """The failures that are certain before anything is built."""
        for path in self.recipe.verify.prompts:
            prompts.read(path)
        if not isinstance(self.origin, Project):
            return preflight.failures(self.profiles, None)
        resolve.require_server(self.origin)
        return preflight.failures(self.profiles, (self.origin.git, self.origin.series.tree))

    @cached_property
    def against(self) -> tuple[Origin, ReferenceKind] | None:
        """Where the reference comes from; None if nothing names one."""
        wanted, origin = self.recipe.verify.reference, self.origin
        if named := self.reference or wanted.binary:
            return resolve.locate(named), "binary"
        if isinstance(origin, Project):
            return (origin.other(wanted.recipe), "recipe") if wanted.recipe else (origin, "unpatched")
        if isinstance(origin, Unpacked) and (beside := archives.published_reference(origin)):
            return beside, "published"
        if isinstance(origin, Unpacked) and not archives.needs_reference(origin):
            return origin, "binary"
        return None

    def require_reference(self) -> tuple[Origin, ReferenceKind]:
        """Refuse a missing reference, or a binary that doesn't start, before anything is built."""
        if self.against is None:
            raise UsageError(
                "--binary needs --reference, unless a reference was published beside the archive.",
                "Name the llama-server or the archive that it should equal.",
            )
        if isinstance(self.origin, Project) and self.origin.work:
            self.origin.work.require_known_base()
        if isinstance(self.origin, Project) and isinstance(self.against[0], Path):
            launch.known_flags(self.against[0].resolve())
        return self.against

    def pair(self, candidate: Target) -> BuildPair:
        """The candidate with its reference, which is built if need be."""
        origin, kind = self.require_reference()
        built, project = candidate.built, self.origin
        if not (built and isinstance(project, Project)):
            return BuildPair(candidate, resolve.resolve(origin), kind)
        if kind != "unpatched":
            reference = resolve.resolve(origin, built.arch)
            return BuildPair(
                candidate,
                reference,
                kind,
                uncompiled.patches_without_effect(project.series.steps, built, None),
            )
        count = fixes.count(project, built.arch)
        unpatched = project.build(built.arch, count)
        reference = replace(resolve.resolve(unpatched), patches=candidate.patches[:count])
        idle = uncompiled.patches_without_effect(project.series.steps[count:], built, unpatched)
        return BuildPair(candidate, reference, kind, idle)


def recipe_of(origin: Origin, *, with_profiles: bool) -> Recipe:
    """The terms that were published with a build. With none, the defaults: the built-in fixtures."""
    if record := resolve.record_of(origin):
        return record.settings.recipe(with_profiles=with_profiles)
    return Recipe.model_construct(source=Source.model_construct())
