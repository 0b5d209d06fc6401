"""Computes a build's key, and compiles the build if the store lacks it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from buildtool import store
from buildtool.builder import (
    absent_reads,
    cache,
    cmake,
    compilers,
    cuda,
    inputs,
    ninja,
    options,
    products,
    readiness,
    webui,
)
from buildtool.builder.cache.engine import Context, Stats
from buildtool.builder.kernels.cut import Cut
from buildtool.builder.ledger import Ledger
from buildtool.builder.options import Options
from buildtool.builder.products import Built, Record
from buildtool.builder.toolchain import Toolchain
from buildtool.builder.workspace import Workspace, embedding_sources
from buildtool.recipe import paths
from buildtool.recipe.arch import Arch
from buildtool.source.absent import find_absent
from buildtool.source.gitstore import GitStore


@dataclass(frozen=True)
class Job:
    """All that decides a build's bytes."""

    tree: str
    commit: str  # `--version` prints it
    number: int  # and this: upstream's build number, where a tag gives it
    arch: Arch
    programs: tuple[str, ...]
    options: Options
    toolchain: Toolchain
    cut: Cut | None = None  # None for every kernel
    page: webui.Page | None = None  # to build and embed

    @property
    def compiled_tree(self) -> str:
        return self.cut.tree if self.cut else self.tree

    def configuration(self) -> dict[str, object]:
        """What builds that share a workspace have in common."""
        given = [self.options.values[name] for name in sorted(self.options.from_recipe)]
        native = options.is_true(self.options.values["GGML_NATIVE"])
        named = [store.sha256(path) for path in paths.named_files(given)]
        return {
            "options": self.options.values,
            "compilers": self.toolchain.host.identity,
            "libraries": self.toolchain.host.libraries,
            "toolkit": self.toolchain.cuda.identity() if self.toolchain.cuda else None,
            "cpu": compilers.cpu_description() if native else None,
        } | ({"files": named} if named else {})

    def key(self) -> str:
        parts = [self.tree, self.commit, self.number, sorted(self.programs), self.configuration()]
        kernels = [self.cut.tree, self.cut.selection.to_json()] if self.cut else []
        page = [self.page.key] if self.page else []
        return store.digest([products.RECORD_VERSION, *parts, *kernels, *page])[:24]


def build(git: GitStore, job: Job, jobs: int | None, title: str) -> Built:
    key = job.key()
    if not (built := products.find(key)):
        with _workspace(job) as workspace:
            built = products.find(key) or _make(git, job, workspace, jobs, title)
    # The stored summary of a cut doesn't say which files it joined.
    return replace(built, record=replace(built.record, kernels=job.cut))


@contextmanager
def compiled(git: GitStore, job: Job, jobs: int | None) -> Iterator[Workspace]:
    """Hold the job's workspace, with every object of its build in it. Read it, and write elsewhere."""
    with _workspace(job) as workspace:
        _compile(git, job, workspace, jobs, "Restore the build's objects")
        yield workspace


@contextmanager
def _workspace(job: Job) -> Iterator[Workspace]:
    name = f"{job.arch}-{'models-' if job.cut else ''}{store.digest(job.configuration())[:12]}"
    with store.lock(f"workspace-{name}", f"the workspace for arch {job.arch}"):
        workspace = Workspace(name)
        with workspace.in_use():
            yield workspace


@dataclass(frozen=True)
class _Compiled:
    configured: cmake.Configured
    read: dict[str, str]  # the hash of each input, by its absolute path
    cache: Stats | None


def _compile(git: GitStore, job: Job, workspace: Workspace, jobs: int | None, title: str) -> _Compiled:
    compilers.note_ignored_flags()
    readiness.before_compiling(job.toolchain.cuda)
    log = store.new_log(f"build-{job.arch}")
    values = {"LLAMA_BUILD_COMMIT": job.commit[:9], "LLAMA_BUILD_NUMBER": str(job.number)}
    values |= options.for_machine(job.options, job.toolchain, str(workspace.root))
    values = options.in_trees_words(git, job.tree, job.options) | values
    tree = webui.added_to(git, job.compiled_tree, job.page) if job.page else job.compiled_tree
    # CMake asks git for a version: it must not find a repository that happens to lie above the state.
    env = compilers.environment() | {"GIT_CEILING_DIRECTORIES": str(workspace.root)}
    implicit = {key: value for key, value in job.configuration().items() if key in ("cpu", "files") and value}
    if embedding_sources(git, tree):  # any file of the tree may then shape an object
        implicit["tree"] = tree
    with cache.running(Context(job.toolchain, workspace, git.files(job.compiled_tree), implicit)) as engine:
        env |= engine.env
        configured = workspace.move_to(git, tree, job.options, values, env, log)
        cmake.check_result(job.options, configured, job.programs, log)
        ours = [workspace.root, job.toolchain.cuda.root] if job.toolchain.cuda else [workspace.root]
        folders = sorted(f for f in configured.search_folders() if not any(map(Path(f).is_relative_to, ours)))
        engine.begin([f"{folder}/{name}" for folder in folders for name in inputs.searchable_names(folder)])
        count = jobs or max(engine.jobs or 1, ninja.default_jobs())
        read = Ledger(workspace.build, configured, folders).compile(
            job.programs, lambda: ninja.compile_targets(workspace.build, job.programs, count, env, log, title)
        )
        return _Compiled(configured, read | configured.outside, cache.report(engine))


def _make(git: GitStore, job: Job, workspace: Workspace, jobs: int | None, title: str) -> Built:
    done = _compile(git, job, workspace, jobs, title)
    source = f"{workspace.source}/"
    of_tree = {path.removeprefix(source) for path in done.read if path.startswith(source)}
    absent_reads.refuse_if_compiling_looked(git, job.tree, find_absent(git, job.tree), of_tree)
    outside = {
        path: sha256 for path, sha256 in done.read.items() if not path.startswith(f"{workspace.root}/")
    }
    commands = [each for target in done.configured.closure(job.programs) for each in target.commands]
    has_old_card = any(sm < cuda.SM_WITH_GRAPHS_IN_EVERY_TREE for sm in job.arch.sms)
    artifacts = [workspace.build / path for path in done.configured.artifacts(job.programs)]
    if job.page:
        webui.check_embedded(git, job.page, artifacts)
        of_tree |= webui.inputs(git, job.page)
    built = products.save(
        job.key(),
        Record(
            tree=job.tree,
            commit=job.commit,
            sms=job.arch.sms,
            programs=job.programs,
            options=job.options.values,
            toolchain=job.toolchain.versions(),
            kernels=job.cut,
            outside=outside,
            suffixed=job.arch.suffixed,
            compressed=cuda.is_compressed(flags for language, flags in commands if language == "CUDA"),
            graphs_from=cuda.first_sm_with_graphs(workspace.source) if has_old_card else None,
            web_ui=bool(job.page) or webui.is_ready_made(of_tree),
        ),
        artifacts=artifacts,
        source=workspace.source,
        tree_inputs=of_tree | done.configured.inputs,
        runtime=job.toolchain.cuda.runtime() if job.toolchain.cuda else {},
    )
    return replace(built, cache=done.cache)
