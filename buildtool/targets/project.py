"""A recipe with the command line's choices, and the steps from there to its patched source and its builds."""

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

# GitPython, which this brings, is slow to import.
if TYPE_CHECKING:
    from buildtool.source.userwork import UserWork


@dataclass(frozen=True)
class Project:
    """A recipe that can be fetched, patched and built. Each step is taken when its result is first used."""

    file: RecipeFile
    # The values of --arch, --kernels, --locked and --jobs.
    arch: tuple[str, ...] = ()
    kernels: str | None = None
    locked: bool = False
    jobs: int | None = None
    # The checkout that --worktree names, which replaces the recipe's source and patches.
    checkout: "UserWork | None" = None

    @property
    def recipe(self) -> Recipe:
        """The recipe's settings."""
        return self.file.recipe

    @property
    def name(self) -> str:
        """The name of the checkout's folder, or else of the recipe."""
        return self.checkout.folder.name if self.checkout else self.file.name

    @cached_property
    def git(self) -> GitStore:
        """The git store that holds the source."""
        return GitStore()

    @cached_property
    def arches(self) -> list[Arch]:
        """The arches to build for, each of which gets a build of its own."""
        return arches.choose(self.arch or self.recipe.build.arch)

    @cached_property
    def patches(self) -> tuple[Patch, ...]:
        """The patch files, in order. For a checkout, these are its commit messages."""
        if self.checkout:
            return self.checkout.messages
        patch_files = patches.read_all(self.recipe.patches)
        sharing.remember(self.file, [patch.path for patch in patch_files])
        return patch_files

    @cached_property
    def base(self) -> Base:
        """The pinned commit with its merges. The first use fetches them."""
        if self.checkout:
            return self.checkout.series.base
        recorded_lock = lock.read(self.file)
        pinning.note_earlier_edition(self.file)
        pinning.check_drift(self.file, recorded_lock, self.patches, strict=self.locked)
        return pinning.resolve(self.git, self.file, recorded_lock)

    @cached_property
    def series(self) -> Series:
        """The base with every patch applied. The first use applies them, and raises `PatchError` if one fails."""
        if self.checkout:
            return self.checkout.series
        applied = series.apply(self.git, self.base, self.patches)
        for step in applied.steps:
            if step.status == "already-upstream":
                events.note(f"{step.name} is already in the source, so it is not applied again.")
        return applied

    def fetch_and_patch(self) -> Series:
        """Fetch the source and apply the patches, unless that has been done, and return `series`."""
        return self.series

    def profiles(self, names: Sequence[str] = ()) -> list[Profile]:
        """Return the named profiles, or all, and download, convert or generate their models."""
        return profiles.prepare_profiles(self.recipe, names, self._conversion_tools)

    @property
    def models(self) -> dict[str, Model]:
        """The recipe's models, with those of the built-in profiles if it uses them."""
        return profiles.declared_models(self.recipe) | self.recipe.models

    def obtain_model(self, name: str) -> files.ModelFile:
        """Return the file of one of `models`, which is downloaded, converted or generated if need be."""
        return files.obtain(self.models[name], self._conversion_tools)

    def _conversion_tools(self) -> Tools:
        """Return the patched tree's tools for converting models. llama-quantize is compiled only if it is used."""

        def build_quantizer() -> Path:
            job = replace(self.job(self.series, Arch()), programs=("llama-quantize",), page=None)
            built = builder.build(self.git, job, self.jobs, "Compile llama-quantize")
            return built.bin_dir / "llama-quantize"

        return Tools(self.git, self.series.tree, build_quantizer)

    @property
    def _builds_all_kernels(self) -> bool:
        return (self.kernels or self.recipe.build.kernels) == "all"

    def awaited_models(self) -> dict[str, str]:
        """Return the models that `find_needed_kernels` would take long to get.

        Each name maps to what has yet to be done to that model, such as "downloaded".
        """
        if self._builds_all_kernels:
            return {}
        models = profiles.declared_models(self.recipe)
        awaited = {}
        for profile in profiles.declared_profiles(self.recipe).values():
            for name in filter(None, (profile.target, profile.draft)):
                if work_left := presence.work_left(models[name], self._conversion_tools):
                    awaited[name] = work_left
        return awaited

    def find_needed_kernels(self) -> Selection | None:
        """Return the CUDA kernels that the profiles call, or None if all are to be built.

        The first call downloads, converts or generates the profiles' models.
        """
        return self._needed_kernels

    @cached_property
    def _needed_kernels(self) -> Selection | None:
        if self._builds_all_kernels:
            return None
        needed = Selection()
        for profile in [*self.profiles(), *profiles.prepare_hybrids(self.recipe, cuda=True)]:
            needed |= needs.of(profile, [variant.env for variant in self.recipe.verify.variants])
        return needed

    def prune_kernels(self, source: Series, arch: Arch) -> Cut | None:
        """Return the edits that leave the unneeded CUDA kernels out of a source, or None if all are compiled."""
        if not arch.sms:
            return None
        needed_kernels = self.find_needed_kernels()
        if needed_kernels is None:
            return None
        separate_files = cut.kept_apart(self.git, source.base.commit)
        pruning = cut.make(self.git, source.tree, needed_kernels, arch.sms, separate_files)
        if pruning.left_whole:
            events.note(
                "These kernels are not recognised in this tree, so all their instances are compiled: "
                f"{', '.join(pruning.left_whole)}."
            )
        elif not pruning.left_out:
            events.note("No CUDA kernel of this tree is recognised, so all are compiled.")
        return pruning if pruning.left_out else None

    def job(self, source: Series, arch: Arch) -> Job:
        """Return everything that decides the build of a source. This sets up the toolchain, and compiles nothing."""
        settings = self.recipe.build
        build_number = self._build_number(source)
        has_chat_page = settings.web_ui and SERVER in settings.programs
        return Job(
            tree=source.tree,
            commit=source.base.commit,
            number=build_number,
            arch=arch,
            programs=settings.programs,
            options=options.choose(settings, arch),
            cut=self.prune_kernels(source, arch),
            page=webui.find(self.git, source.tree, build_number) if has_chat_page else None,
            toolchain=toolchain.prepare(arch, settings.cuda_toolkit),
        )

    def _build_number(self, source: Series) -> int:
        """Return llama.cpp's build number if the source is on a pinned tag such as b6500, and otherwise 0."""
        tag_match = re.fullmatch(r"b(\d+)", self.recipe.source.tag or "")
        if tag_match and not self.checkout and source.base.commit == self.base.commit:
            return int(tag_match[1])
        return 0

    def build(self, arch: Arch, prefix: int | None = None) -> Built:
        """Return the build of the whole series, or of its first `prefix` patches. It is compiled unless stored."""
        patch_count = len(self.series.steps)
        source = self.series if prefix is None else self.series.prefix(prefix)
        title = f"Compile {self.name}"
        if len(source.steps) < patch_count:
            title += f" with {prefix} of {patch_count} patches" if prefix else " unpatched"
        title += f" for arch {arch}" if arch.sms else f" for {arch}"
        built = self._compile(source, arch, title)
        labels.write(built, self.name, tuple(step.name for step in source.steps), is_whole=prefix is None)
        return built

    def build_commit(self, commit: str, arch: Arch) -> Built:
        """Return the build of another commit, without the recipe's merges and patches."""
        bare_source = series.apply(self.git, Base(commit, commit), ())
        return self._compile(bare_source, arch, f"Compile {commit[:9]}")

    def _compile(self, source: Series, arch: Arch, title: str) -> Built:
        """Build a source. If files fail to compile as a unity build, try again with each compiled separately."""
        job = self.job(source, arch)
        try:
            return builder.build(self.git, job, self.jobs, title)
        except BuildError as error:
            if not (job.cut and error.log):
                raise
            separate_files = cut.kept_apart(self.git, source.base.commit)
            build_log = error.log.read_text(errors="replace")
            failed_files = set(joins.failed(job.cut.pooled, build_log)) - set(separate_files)
            if not failed_files:
                raise

        events.note(
            f"These files don't compile as one unit, so each is compiled apart: {', '.join(sorted(failed_files))}."
        )
        cut.keep_apart(self.git, source.base.commit, [*separate_files, *failed_files])
        try:
            return self._compile(source, arch, title)
        except BuildError:
            # The unity build was not the cause, so later builds may join these files again.
            cut.keep_apart(self.git, source.base.commit, separate_files)
            raise

    def with_other_recipe(self, path: Path) -> "Project":
        """Return the project of another recipe, with the same choices except for --kernels and --worktree."""
        return replace(self, file=load_as_locked(path), kernels=None, checkout=None)

    def write_lock(self, *, update: bool) -> lock.Lock:
        """Write the lock file if it would change, and return its content.

        A source that is locked already keeps its commit. With `update`, it moves to where it now stands on the
        remote, and the recipe takes the pin and the patches that this release ships.
        """
        recipe_file = load.load(self.file.path) if update else self.file
        pinning.note_earlier_edition(recipe_file)
        old_lock = None if update else lock.read(recipe_file)
        base = pinning.resolve(self.git, recipe_file, old_lock, fresh=True)
        new_lock = pinning.as_lock(self.git, recipe_file, base, patches.read_all(recipe_file.recipe.patches))
        if new_lock != old_lock:
            lock.write(recipe_file, new_lock)
        return new_lock
