"""A recipe with the command line's choices, and the steps from there to its patched source and its builds."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from buildtool import events
from buildtool.builder import build_labels, builder, cmake_options, toolchain, webui
from buildtool.builder.build_store import StoredBuild
from buildtool.builder.builder import BuildJob
from buildtool.builder.kernels import kernel_pruning, unity_build
from buildtool.builder.kernels.kernel_pruning import PrunedTree
from buildtool.builder.kernels.selection import KernelSelection
from buildtool.errors import BuildError
from buildtool.models import model_store, presence
from buildtool.models.convert import ConversionTools
from buildtool.patching import sharing
from buildtool.recipe import cuda_arch as arches
from buildtool.recipe import loading, lockfile
from buildtool.recipe.cuda_arch import Arch
from buildtool.recipe.loading import RecipeFile
from buildtool.recipe.schema import Model, Recipe
from buildtool.server import kernel_needs
from buildtool.server.profile import ServerProfile
from buildtool.server.server_build import SERVER_PROGRAM
from buildtool.source import patches, pinning, series
from buildtool.source.gitstore import GitStore
from buildtool.source.locked_edition import load_as_locked
from buildtool.source.merge import SourceBase
from buildtool.source.patches import Patch
from buildtool.source.series import Series
from buildtool.targets import profiles

# GitPython, which this brings, is slow to import.
if TYPE_CHECKING:
    from buildtool.source.user_checkout import UserCheckout


@dataclass(frozen=True)
class Project:
    """A recipe that can be fetched, patched and built. Each step is taken when its result is first used."""

    file: RecipeFile
    # The values of --arch, --kernels, --locked, --jobs and --as-card.
    arch: tuple[str, ...] = ()
    kernels: str | None = None
    locked: bool = False
    jobs: int | None = None
    as_card: str | None = None
    # The checkout that --worktree names, which replaces the recipe's source and patches.
    checkout: "UserCheckout | None" = None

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
        # The recipe's arch is that of the card which is served on, and --as-card is for use on another card.
        if self.as_card:
            return arches.choose_arches_as_card(self.as_card, self.arch)
        return arches.choose_arches(self.arch or self.recipe.build.arch)

    @cached_property
    def patches(self) -> tuple[Patch, ...]:
        """The patch files, in order. For a checkout, these are its commit messages."""
        if self.checkout:
            return self.checkout.messages
        patch_files = patches.read_patches(self.recipe.patches)
        sharing.remember_recipe(self.file, [patch.path for patch in patch_files])
        return patch_files

    @cached_property
    def base(self) -> SourceBase:
        """The pinned commit with its merges. The first use fetches them."""
        if self.checkout:
            return self.checkout.series.base
        recorded_lock = lockfile.read_lock(self.file)
        pinning.note_earlier_edition(self.file)
        pinning.check_changes_since_lock(self.file, recorded_lock, self.patches, strict=self.locked)
        return pinning.resolve_base(self.git, self.file, recorded_lock)

    @cached_property
    def series(self) -> Series:
        """The base with every patch applied. The first use applies them, and raises `PatchError` if one fails."""
        if self.checkout:
            return self.checkout.series
        applied = series.apply_series(self.git, self.base, self.patches)
        for step in applied.steps:
            if step.status == "already-upstream":
                events.note(f"{step.name} is already in the source, so it is not applied again.")
        return applied

    def choose_arches(self) -> list[Arch]:
        """Return `arches`, and so raise `UsageError` now if they can't be chosen."""
        return self.arches

    def fetch_and_patch(self) -> Series:
        """Fetch the source and apply the patches, unless that has been done, and return `series`."""
        return self.series

    def prepare_profiles(self, names: Sequence[str] = ()) -> list[ServerProfile]:
        """Return the named profiles, or all, and download, convert or generate their models."""
        return profiles.prepare_profiles(self.recipe, names, self._conversion_tools)

    @property
    def models(self) -> dict[str, Model]:
        """The recipe's models, with those of the built-in profiles if it uses them."""
        return profiles.declared_models(self.recipe) | self.recipe.models

    def obtain_model(self, name: str) -> model_store.ModelFile:
        """Return the file of one of `models`, which is downloaded, converted or generated if need be."""
        return model_store.obtain_model(self.models[name], self._conversion_tools)

    def _conversion_tools(self) -> ConversionTools:
        """Return the patched tree's tools for converting models. llama-quantize is compiled only if it is used."""

        def build_quantizer() -> Path:
            job = replace(self.make_job(self.series, Arch()), programs=("llama-quantize",), page=None)
            built = builder.build(self.git, job, self.jobs, "Compile llama-quantize")
            return built.bin_dir / "llama-quantize"

        return ConversionTools(self.git, self.series.tree, build_quantizer)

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
            for name in profile.model_names.values():
                if work_left := presence.find_slow_step(models[name], self._conversion_tools):
                    awaited[name] = work_left
        return awaited

    def find_needed_kernels(self) -> KernelSelection | None:
        """Return the CUDA kernels that the profiles call, or None if all are to be built.

        The first call downloads, converts or generates the profiles' models.
        """
        return self._needed_kernels

    @cached_property
    def _needed_kernels(self) -> KernelSelection | None:
        if self._builds_all_kernels:
            return None
        needed = KernelSelection()
        variants = [variant.env for variant in self.recipe.verify.variants]
        for profile in [*self.prepare_profiles(), *profiles.prepare_hybrids(self.recipe, cuda=True)]:
            needed |= kernel_needs.find_needed_kernels(profile, variants)
        # Only the builds show whether a patch changes device code, and `verify` then runs the thin models on both.
        if self.checkout or self.recipe.patches:
            # It brings the verifier, which is slow to import.
            from buildtool.targets import thin_checks

            needed |= thin_checks.find_kernels_of_thin_models(variants)
        return needed

    def prune_kernels(self, source: Series, arch: Arch) -> PrunedTree | None:
        """Return the edits that leave the unneeded CUDA kernels out of a source, or None if all are compiled."""
        if not arch.sms:
            return None
        needed_kernels = self.find_needed_kernels()
        if needed_kernels is None:
            return None
        separate_files = kernel_pruning.read_unjoinable_files(self.git, source.base.commit)
        pruning = kernel_pruning.prune_tree(
            self.git, source.tree, needed_kernels, arch.code_sms, separate_files
        )
        if pruning.left_whole:
            events.note(
                "These kernels are not recognised in this tree, so all their instances are compiled: "
                f"{', '.join(pruning.left_whole)}."
            )
        elif not pruning.left_out:
            events.note("No CUDA kernel of this tree is recognised, so all are compiled.")
        return pruning if pruning.left_out else None

    def make_job(self, source: Series, arch: Arch) -> BuildJob:
        """Return everything that decides the build of a source. This sets up the toolchain, and compiles nothing."""
        settings = self.recipe.build
        build_number = self._build_number(source)
        has_chat_page = settings.web_ui and SERVER_PROGRAM in settings.programs
        return BuildJob(
            tree=source.tree,
            commit=source.base.commit,
            number=build_number,
            arch=arch,
            programs=settings.programs,
            options=cmake_options.choose_options(settings, arch),
            cut=self.prune_kernels(source, arch),
            page=webui.find_chat_page(self.git, source.tree, build_number) if has_chat_page else None,
            toolchain=toolchain.prepare_toolchain(arch, settings.cuda_toolkit),
        )

    def _build_number(self, source: Series) -> int:
        """Return llama.cpp's build number if the source is on a pinned tag such as b6500, and otherwise 0."""
        tag_match = re.fullmatch(r"b(\d+)", self.recipe.source.tag or "")
        if tag_match and not self.checkout and source.base.commit == self.base.commit:
            return int(tag_match[1])
        return 0

    def build(self, arch: Arch, prefix: int | None = None) -> StoredBuild:
        """Return the build of the whole series, or of its first `prefix` patches. It is compiled unless stored."""
        patch_count = len(self.series.steps)
        source = self.series if prefix is None else self.series.first_patches(prefix)
        title = f"Compile {self.name}"
        if len(source.steps) < patch_count:
            title += f" with {prefix} of {patch_count} patches" if prefix else " unpatched"
        title += f" for arch {arch}" if arch.sms else f" for {arch}"
        built = self._compile(source, arch, title)
        build_labels.write_label(
            built, self.name, tuple(step.name for step in source.steps), is_whole=prefix is None
        )
        return built

    def build_commit(self, commit: str, arch: Arch) -> StoredBuild:
        """Return the build of another commit, without the recipe's merges and patches."""
        bare_source = series.apply_series(self.git, SourceBase(commit, commit), ())
        return self._compile(bare_source, arch, f"Compile {commit[:9]}")

    def _compile(self, source: Series, arch: Arch, title: str) -> StoredBuild:
        """Build a source. If files fail to compile as a unity build, try again with each compiled separately."""
        job = self.make_job(source, arch)
        try:
            return builder.build(self.git, job, self.jobs, title)
        except BuildError as error:
            if not (job.cut and error.log):
                raise
            separate_files = kernel_pruning.read_unjoinable_files(self.git, source.base.commit)
            build_log = error.log.read_text(errors="replace")
            failed_files = set(unity_build.find_files_of_failed_units(job.cut.pooled, build_log)) - set(
                separate_files
            )
            if not failed_files:
                raise

        events.note(
            f"These files don't compile as one unit, so each is compiled apart: {', '.join(sorted(failed_files))}."
        )
        kernel_pruning.record_unjoinable_files(self.git, source.base.commit, [*separate_files, *failed_files])
        try:
            return self._compile(source, arch, title)
        except BuildError:
            # The unity build was not the cause, so later builds may join these files again.
            kernel_pruning.record_unjoinable_files(self.git, source.base.commit, separate_files)
            raise

    def with_other_recipe(self, path: Path) -> "Project":
        """Return the project of another recipe, with the same choices except for --kernels and --worktree."""
        return replace(self, file=load_as_locked(path), kernels=None, checkout=None)

    def write_lock(self, *, update: bool) -> lockfile.RecipeLock:
        """Write the lock file if it would change, and return its content.

        A source that is locked already keeps its commit. With `update`, it moves to where it now stands on the
        remote, and the recipe takes the pin and the patches that this release ships.
        """
        recipe_file = loading.load_recipe(self.file.path) if update else self.file
        pinning.note_earlier_edition(recipe_file)
        old_lock = None if update else lockfile.read_lock(recipe_file)
        base = pinning.resolve_base(self.git, recipe_file, old_lock, fresh=True)
        new_lock = pinning.make_lock(
            self.git, recipe_file, base, patches.read_patches(recipe_file.recipe.patches)
        )
        if new_lock != old_lock:
            lockfile.write_lock(recipe_file, new_lock)
        return new_lock
