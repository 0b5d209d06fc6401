"""Computes a build's key, and compiles the build if the store lacks it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from buildtool.builder import (
    absent_reads,
    build_inputs,
    build_store,
    cache,
    card_imitation,
    cmake,
    cmake_options,
    compilers,
    cuda_compatibility,
    ninja,
    readiness,
    webui,
)
from buildtool.builder.build_store import BuildRecord, StoredBuild
from buildtool.builder.cache.engine import CacheContext, CacheStats
from buildtool.builder.cmake_options import CMakeOptions
from buildtool.builder.kernels.kernel_pruning import PrunedTree
from buildtool.builder.stale_outputs import InputTracker
from buildtool.builder.toolchain import Toolchain
from buildtool.builder.workspace import Workspace, find_sources_with_incbin
from buildtool.recipe import recipe_paths
from buildtool.recipe.cuda_arch import Arch
from buildtool.source.absent_content import find_absent_files
from buildtool.source.gitstore import GitStore
from buildtool.state import store


@dataclass(frozen=True)
class BuildJob:
    """Everything that decides the bytes of a build."""

    tree: str
    commit: str  # printed by `--version`
    number: int  # upstream's build number, where a tag gives it; also printed by `--version`
    arch: Arch
    programs: tuple[str, ...]
    options: CMakeOptions
    toolchain: Toolchain
    cut: PrunedTree | None = None  # None to compile every kernel
    page: webui.ChatPage | None = None  # the chat page to build and embed

    @property
    def compiled_tree(self) -> str:
        """Return the tree that is compiled: the pruned tree if kernels are left out, else the patched tree."""
        return self.cut.tree if self.cut else self.tree

    def workspace_configuration(self) -> dict[str, object]:
        """Return the settings that builds must have in common to share a workspace."""
        recipe_values = [self.options.values[name] for name in sorted(self.options.from_recipe)]
        is_native = cmake_options.is_true(self.options.values["GGML_NATIVE"])
        file_hashes = [store.cached_sha256(path) for path in recipe_paths.find_named_files(recipe_values)]
        configuration: dict[str, object] = {
            "options": self.options.values,
            "compilers": self.toolchain.host.identity,
            "libraries": self.toolchain.host.libraries,
            "toolkit": self.toolchain.cuda.identity() if self.toolchain.cuda else None,
            "cpu": compilers.describe_cpu() if is_native else None,
        }
        if file_hashes:
            configuration["files"] = file_hashes
        if self.arch.as_card:
            configuration["as_card"] = [str(self.arch), card_imitation.header_text(self.arch)]
        return configuration

    def key(self) -> str:
        """Return the digest under which the finished build is stored."""
        parts: list[object] = [
            build_store.RECORD_VERSION,
            self.tree,
            self.commit,
            self.number,
            sorted(self.programs),
            self.workspace_configuration(),
        ]
        if self.cut:
            parts += [self.cut.tree, self.cut.selection.to_json()]
        if self.page:
            parts.append(self.page.key)
        return store.digest_json(parts)[:24]


def build(git: GitStore, job: BuildJob, jobs: int | None, title: str) -> StoredBuild:
    """Return the job's build from the store, after compiling it if the store lacks it.

    `jobs` is the number of parallel compiles, or None for the default. `title` labels the progress bar.
    """
    key = job.key()
    built = build_store.find_build(key)
    if built is None:
        with _hold_workspace(job) as workspace:
            # Another run may have stored the build while this run waited for the workspace.
            built = build_store.find_build(key)
            if built is None:
                built = _compile_and_store(git, job, workspace, jobs, title)
    # The stored record doesn't say which files the unity build joined, and the job does.
    return replace(built, record=replace(built.record, kernels=job.cut))


@contextmanager
def hold_compiled_workspace(git: GitStore, job: BuildJob, jobs: int | None) -> Iterator[Workspace]:
    """Lock and yield the job's workspace, with every object file of the build up to date.

    The caller may read the workspace, and must write its own files elsewhere.
    """
    with _hold_workspace(job) as workspace:
        _compile(git, job, workspace, jobs, "Restore the build's objects")
        yield workspace


@contextmanager
def _hold_workspace(job: BuildJob) -> Iterator[Workspace]:
    """Lock and yield the workspace that all jobs with this job's configuration share."""
    kernels_part = "models-" if job.cut else ""
    name = f"{job.arch}-{kernels_part}{store.digest_json(job.workspace_configuration())[:12]}"
    with store.named_lock(f"workspace-{name}", f"the workspace for arch {job.arch}"):
        workspace = Workspace(name)
        with workspace.in_use():
            yield workspace


@dataclass(frozen=True)
class _CompileResult:
    """What is known about a build once it has compiled."""

    configured: cmake.CMakeConfiguration
    input_hashes: dict[str, str]  # by absolute path
    cache_stats: CacheStats | None


def _compile(
    git: GitStore, job: BuildJob, workspace: Workspace, jobs: int | None, title: str
) -> _CompileResult:
    """Check out and configure the job's tree in the workspace, and bring its programs up to date."""
    compilers.warn_of_ignored_flags()
    readiness.check_before_compiling(job.toolchain.cuda)
    log = store.create_log(f"build-{job.arch}")
    definitions = _cmake_definitions(git, job, workspace)
    tree = job.compiled_tree
    if job.page:
        tree = webui.add_page_to_tree(git, tree, job.page)
    # CMake asks git for a version. Git must not find a repository that happens to lie above the state folder.
    env = compilers.build_environment() | {"GIT_CEILING_DIRECTORIES": str(workspace.root)}
    implicit_inputs = _find_implicit_inputs(git, job, tree)
    context = CacheContext(job.toolchain, workspace, git.list_files(job.compiled_tree), implicit_inputs)

    with cache.use_compiler_cache(context) as engine:
        env |= engine.env
        configured = workspace.switch_to_tree(git, tree, job.options, definitions, env, log)
        cmake.check_configuration(job.options, job.arch, configured, job.programs, log)

        outside_folders = _find_outside_search_folders(job, workspace, configured)
        outside_files: list[str] = []
        for folder in outside_folders:
            outside_files += [f"{folder}/{name}" for name in build_inputs.list_headers_and_libraries(folder)]
        engine.begin_build(outside_files)

        job_count = jobs if jobs else max(engine.jobs or 1, ninja.default_job_count())

        def run_ninja() -> None:
            ninja.compile_targets(workspace.build, job.programs, job_count, env, log, title)

        tracker = InputTracker(workspace.build, configured, outside_folders)
        input_hashes = tracker.compile(job.programs, run_ninja)
        return _CompileResult(
            configured, input_hashes | configured.outside_hashes, cache.report_stats(engine)
        )


def _cmake_definitions(git: GitStore, job: BuildJob, workspace: Workspace) -> dict[str, str]:
    """Return the values that CMake is given with -D."""
    definitions = {"LLAMA_BUILD_COMMIT": job.commit[:9], "LLAMA_BUILD_NUMBER": str(job.number)}
    definitions |= cmake_options.with_machine_paths(job.options, job.toolchain, str(workspace.root))
    if job.arch.as_card:
        imitation_flags = card_imitation.prepare_nvcc_flags(job.arch, workspace.root)
        definitions["CMAKE_CUDA_FLAGS"] = (
            f"{definitions.get('CMAKE_CUDA_FLAGS', '')} {imitation_flags}".strip()
        )
    return cmake_options.find_renamed_options(git, job.tree, job.options) | definitions


def _find_implicit_inputs(git: GitStore, job: BuildJob, tree: str) -> dict[str, object]:
    """Return what shapes the object files without appearing in a compile command, for the compiler cache."""
    configuration = job.workspace_configuration()
    implicit_inputs = {name: configuration[name] for name in ("cpu", "files") if configuration.get(name)}
    # With .incbin, any file of the tree may end up in an object file.
    if find_sources_with_incbin(git, tree):
        implicit_inputs["tree"] = tree
    return implicit_inputs


def _find_outside_search_folders(
    job: BuildJob, workspace: Workspace, configured: cmake.CMakeConfiguration
) -> list[str]:
    """Return the folders for headers and libraries that lie outside the workspace and the CUDA toolkit."""
    inside_roots = [workspace.root]
    if job.toolchain.cuda:
        inside_roots.append(job.toolchain.cuda.root)
    outside_folders = []
    for folder in configured.search_folders():
        if not any(Path(folder).is_relative_to(root) for root in inside_roots):
            outside_folders.append(folder)
    return sorted(outside_folders)


def _compile_and_store(
    git: GitStore, job: BuildJob, workspace: Workspace, jobs: int | None, title: str
) -> StoredBuild:
    """Compile the job, and copy its programs into the store with a record of what went into them."""
    result = _compile(git, job, workspace, jobs, title)

    source_prefix = f"{workspace.source}/"
    tree_inputs = set()
    outside_hashes = {}
    for path, sha256 in result.input_hashes.items():
        if path.startswith(source_prefix):
            tree_inputs.add(path.removeprefix(source_prefix))
        if not path.startswith(f"{workspace.root}/"):
            outside_hashes[path] = sha256
    absent_reads.refuse_if_compiling_looked(git, job.tree, find_absent_files(git, job.tree), tree_inputs)

    artifacts = [workspace.build / path for path in result.configured.artifacts_of(job.programs)]
    if job.arch.as_card:
        card_imitation.check_card_is_asked_about(job.arch, artifacts)
    if job.page:
        webui.check_page_is_embedded(git, job.page, artifacts)
        tree_inputs |= webui.list_page_inputs(git, job.page)

    commands = result.configured.commands_of(job.programs)
    cuda_commands = [flags for language, flags in commands if language == "CUDA"]
    has_old_card = any(sm < cuda_compatibility.SM_WITH_GRAPHS_IN_EVERY_TREE for sm in job.arch.sms)
    record = BuildRecord(
        tree=job.tree,
        commit=job.commit,
        sms=job.arch.sms,
        programs=job.programs,
        options=job.options.values,
        toolchain=job.toolchain.versions(),
        kernels=job.cut,
        outside=outside_hashes,
        suffixed=job.arch.suffixed,
        as_card=job.arch.as_card,
        compressed=cuda_compatibility.is_compressed(cuda_commands),
        graphs_from=cuda_compatibility.first_sm_with_graphs(workspace.source) if has_old_card else None,
        web_ui=bool(job.page) or webui.has_prebuilt_page(tree_inputs),
    )
    built = build_store.save_build(
        job.key(),
        record,
        artifacts=artifacts,
        source=workspace.source,
        tree_inputs=tree_inputs | result.configured.inputs,
        runtime=job.toolchain.cuda.runtime_libraries() if job.toolchain.cuda else {},
    )
    return replace(built, cache=result.cache_stats)
