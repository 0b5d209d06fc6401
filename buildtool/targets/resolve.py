"""Resolves the origin of a llama-server, such as a recipe or an archive, to a `ServerBuild` that can be run."""

from dataclasses import replace
from pathlib import Path

from buildtool.builder import options
from buildtool.builder.products import Built
from buildtool.errors import SmokeError, UsageError
from buildtool.recipe.arch import Arch
from buildtool.release import published, requirements
from buildtool.release.manifest import Manifest
from buildtool.release.prefix import Prefix
from buildtool.release.published import Unpacked
from buildtool.release.record import Record
from buildtool.server import environment
from buildtool.server.target import SERVER, Target
from buildtool.source import proofs
from buildtool.targets import archives
from buildtool.targets.project import Project

BuildOrigin = Project | Built | Unpacked | Prefix | Path
"""A recipe, a stored build, an archive, an install or a bare binary."""


def open_binary_or_archive(location: str | Path) -> Unpacked | Path:
    """Return the binary that a path names, or fetch and unpack the archive that a path or a URL names."""
    if published.is_archive(location):
        return archives.unpack_to_run(published.find(str(location)))
    return Path(location)


def resolve(origin: BuildOrigin, arch: Arch | None = None) -> Target:
    """Return the origin's llama-server. A recipe is compiled if need be, for `arch` or else for its only arch."""
    match origin:
        case Project():
            require_server(origin)
            build = resolve(origin.build(arch or require_single_arch(origin)))
            patch_names = tuple(step.name for step in origin.series.steps)
            return replace(build, patches=patch_names, proofs=proofs.of_patches(origin.patches))
        case Built():
            return _from_stored_build(origin)
        case Unpacked():
            return _from_manifest(origin.folder, origin.manifest)
        case Prefix():
            folder = origin.version(origin.require_current()).resolve()
            if release_record := published_record(origin):
                return _from_manifest(folder, release_record)
            return resolve(folder / SERVER)
        case Path():
            binary = origin.resolve()
            libraries = environment.own_libraries(binary)
            has_cuda = any(path.name.startswith("libggml-cuda.so") for path in libraries)
            return Target(binary, cuda=has_cuda)


def build_candidates(origin: BuildOrigin) -> list[Target]:
    """Return a build for each arch of a recipe, compiled if need be, or the one build of any other origin."""
    if isinstance(origin, Project):
        return [resolve(origin, arch) for arch in origin.arches]
    return [resolve(origin)]


def published_record(origin: BuildOrigin) -> Record | None:
    """Return the manifest that was published beside an archive or an install's current version, if any."""
    if isinstance(origin, Prefix):
        return origin.record(origin.require_current())
    return origin.found.record if isinstance(origin, Unpacked) else None


def require_single_arch(project: Project) -> Arch:
    """Return the arch of a project. Raises `UsageError` if it has several."""
    if len(project.arches) > 1:
        raise UsageError(
            "The recipe has several arches, and this command takes one.",
            "Name one with --arch.",
            id="several-arches",
        )
    return project.arches[0]


def require_server(project: Project) -> None:
    """Raise `UsageError` if the recipe doesn't build llama-server."""
    if SERVER not in project.recipe.build.programs:
        raise UsageError(
            f"The checks run {SERVER}, which {project.file.name} doesn't build.",
            "Add it to build.programs.",
            id="server-not-built",
        )


def obstacle(built: Built) -> SmokeError | None:
    """Return the error that says why this machine can't run a build, or None if it can."""
    cuda_version = built.record.toolchain.cuda
    if not cuda_version:
        return None
    reason = requirements.gpu_obstacle(built.arch, cuda_version, requirements.oldest_driver(built))
    if not reason:
        return None
    return SmokeError(
        f"Arch {built.arch} was built and not run: {reason}.",
        "Run the checks on a machine with that card, or build for this one.",
        id="build-cannot-run-here",
    )


def _from_stored_build(built: Built) -> Target:
    return Target(
        built.bin_dir / SERVER,
        cuda=bool(built.arch.sms),
        graphs=options.is_true(built.record.options.get("GGML_CUDA_GRAPHS", "")),
        graphs_from=built.record.graphs_from,
        files=built.files,
        arch=str(built.arch),
        key=built.key,
        commit=built.record.commit,
        tree=built.record.tree,
        web_ui=built.record.web_ui,
        built=built,
        obstacle=obstacle(built),
    )


def _from_manifest(folder: Path, manifest: Manifest) -> Target:
    return Target(
        folder / SERVER,
        cuda=bool(manifest.requires.sms),
        graphs=options.is_true(manifest.build.options.get("GGML_CUDA_GRAPHS", "")),
        graphs_from=manifest.build.graphs_from,
        files=manifest.files,
        arch=manifest.build.arch,
        key=manifest.build.key,
        commit=manifest.origin.commit,
        tree=manifest.origin.tree,
        patches=tuple(patch.name for patch in manifest.origin.patches),
        fixes=manifest.build.fixes,
        web_ui=manifest.build.web_ui,
        proofs=manifest.proofs,
    )
