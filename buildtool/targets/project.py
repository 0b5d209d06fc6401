"""A recipe with the command line's choices: the road's first steps, from recipe to source to builds."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from buildtool import events
from buildtool.builder import builder, labels, options, toolchain, webui
from buildtool.builder.builder import Job
from buildtool.builder.kernels import cut, joins
from buildtool.builder.kernels.cut import Cut
from buildtool.builder.kernels.selection import Selection
from buildtool.builder.products import Built
from buildtool.errors import BuildError
from buildtool.models import files, presence
from buildtool.models.convert import Tools
from buildtool.patching import sharing
from buildtool.recipe import arch as arches
from buildtool.recipe import load, lock
from buildtool.recipe.arch import Arch
from buildtool.recipe.load import RecipeFile
from buildtool.recipe.schema import Model, Recipe
from buildtool.server import needs
from buildtool.server.profile import Profile
from buildtool.server.target import SERVER
from buildtool.source import patches, pinning, series
from buildtool.source.gitstore import GitStore
from buildtool.source.locked import load_as_locked
from buildtool.source.merge import Base
from buildtool.source.patches import Patch
from buildtool.source.series import Series
from buildtool.targets import profiles

if TYPE_CHECKING:  # GitPython is slow to import
    from buildtool.source.userwork import UserWork


@dataclass(frozen=True)
class Project:
    file: RecipeFile
    arch: tuple[str, ...] = ()
    kernels: str | None = None
    locked: bool = False
    jobs: int | None = None
    work: "UserWork | None" = None  # a checkout, in place of the recipe's source and patches

    @property
    def recipe(self) -> Recipe:
        return self.file.recipe

    @property
    def name(self) -> str:
        return self.work.folder.name if self.work else self.file.name

    @cached_property
    def git(self) -> GitStore:
        return GitStore()

    @cached_property
    def arches(self) -> list[Arch]:
        return arches.choose(self.arch or self.recipe.build.arch)

    @cached_property
    def patches(self) -> tuple[Patch, ...]:
        if self.work:
            return self.work.messages
        series_files = patches.read_all(self.recipe.patches)
        sharing.remember(self.file, [patch.path for patch in series_files])
        return series_files

    @cached_property
    def base(self) -> Base:
        """The pinned commit with its merges."""
        if self.work:
            return self.work.series.base
        held = lock.read(self.file)
        pinning.note_earlier_edition(self.file)
        pinning.check_drift(self.file, held, self.patches, strict=self.locked)
        return pinning.resolve(self.git, self.file, held)

    @cached_property
    def series(self) -> Series:
        """The pinned commit with every patch applied."""
        if self.work:
            return self.work.series
        applied = series.apply(self.git, self.base, self.patches)
        for step in applied.steps:
            if step.status == "already-upstream":
                events.note(f"{step.name} is already in the source, so it is not applied again.")
        return applied

    def profiles(self, names: Sequence[str] = ()) -> list[Profile]:
        """The named profiles, or all, with their models fetched or made."""
        return profiles.prepare(self.recipe, names, self._tools)

    @property
    def models(self) -> dict[str, Model]:
        """The recipe's models, with those of the built-in profiles if it uses them."""
        return profiles.declared(self.recipe)[1] | self.recipe.models

    def model(self, name: str) -> files.ModelFile:
        return files.obtain(self.models[name], self._tools)

    def _tools(self) -> Tools:
        def quantizer() -> Path:
            job = replace(self.job(self.series, Arch()), programs=("llama-quantize",), page=None)
            return (
                builder.build(self.git, job, self.jobs, "Compile llama-quantize").bin_dir / "llama-quantize"
            )

        return Tools(self.git, self.series.tree, quantizer)

    def awaited_models(self) -> dict[str, str]:
        """The models that `selection` would take long to get, each with what it has yet to be."""
        if (self.kernels or self.recipe.build.kernels) == "all":
            return {}
        declared, models = profiles.declared(self.recipe)
        names = [name for profile in declared.values() for name in (profile.target, profile.draft) if name]
        return {name: work for name in names if (work := presence.work_left(models[name], self._tools))}

    @cached_property
    def selection(self) -> Selection | None:
        """What every profile needs of CUDA; None when all kernels are to be built."""
        if (self.kernels or self.recipe.build.kernels) == "all":
            return None
        needed = Selection()
        for profile in [*self.profiles(), *profiles.hybrids(self.recipe, cuda=True)]:
            needed |= needs.of(profile, [variant.env for variant in self.recipe.verify.variants])
        return needed

    def cut(self, source: Series, arch: Arch) -> Cut | None:
        if not arch.sms or self.selection is None:
            return None
        made = cut.make(
            self.git, source.tree, self.selection, arch.sms, cut.kept_apart(self.git, source.base.commit)
        )
        if made.left_whole:
            events.note(f"Not recognised in this tree, so compiled whole: {', '.join(made.left_whole)}.")
        elif not made.left_out:
            events.note("No CUDA kernel of this tree is recognised, so all are compiled.")
        return made if made.left_out else None

    def job(self, source: Series, arch: Arch) -> Job:
        settings = self.recipe.build
        tag = re.fullmatch(r"b(\d+)", self.recipe.source.tag or "")
        number = int(tag[1]) if tag and not self.work and source.base.commit == self.base.commit else 0
        has_page = settings.web_ui and SERVER in settings.programs
        return Job(
            tree=source.tree,
            commit=source.base.commit,
            number=number,
            arch=arch,
            programs=settings.programs,
            options=options.choose(settings, arch),
            cut=self.cut(source, arch),
            page=webui.find(self.git, source.tree, number) if has_page else None,
            toolchain=toolchain.prepare(arch, settings.cuda_toolkit),
        )

    def build(self, arch: Arch, prefix: int | None = None) -> Built:
        """The build of the whole series, or of its first `prefix` patches."""
        count = len(self.series.steps)
        source = self.series if prefix is None else self.series.prefix(prefix)
        title = f"Compile {self.name}"
        if len(source.steps) < count:
            title += f" with {prefix} of {count} patches" if prefix else " unpatched"
        title += f" for arch {arch}" if arch.sms else f" for {arch}"
        built = self._compile(source, arch, title)
        labels.write(built, self.name, tuple(step.name for step in source.steps), is_whole=prefix is None)
        return built

    def build_commit(self, commit: str, arch: Arch) -> Built:
        """The build of another commit, without the recipe's merges and patches."""
        return self._compile(series.apply(self.git, Base(commit, commit), ()), arch, f"Compile {commit[:9]}")

    def _compile(self, source: Series, arch: Arch, title: str) -> Built:
        """Build a source. Files that the cut joined, and that fail as one unit, are then compiled apart."""
        job = self.job(source, arch)
        try:
            return builder.build(self.git, job, self.jobs, title)
        except BuildError as error:
            if not (job.cut and error.log):
                raise
            apart = cut.kept_apart(self.git, source.base.commit)
            failed = set(joins.failed(job.cut.pooled, error.log.read_text(errors="replace"))) - set(apart)
            if not failed:
                raise
        events.note(
            f"These don't compile as one unit, so each is compiled apart: {', '.join(sorted(failed))}."
        )
        cut.keep_apart(self.git, source.base.commit, [*apart, *failed])
        try:
            return self._compile(source, arch, title)
        except BuildError:  # joining was not the cause
            cut.keep_apart(self.git, source.base.commit, apart)
            raise

    def other(self, path: Path) -> "Project":
        """Another recipe, under the same choices but for the kernels."""
        return replace(self, file=load_as_locked(path), kernels=None, work=None)

    def write_lock(self, *, update: bool) -> lock.Lock:
        """Pin the source as it stands in the lock.

        With `update`, pin it as it stands on the remote, and take what this release ships.
        """
        file = load.load(self.file.path) if update else self.file
        pinning.note_earlier_edition(file)
        old = None if update else lock.read(file)
        base = pinning.resolve(self.git, file, old, fresh=True)
        if (new := pinning.as_lock(self.git, file, base, patches.read_all(file.recipe.patches))) != old:
            lock.write(file, new)
        return new
