"""Resolves the origin of a llama-server, such as a recipe or an archive, to a `ServerBuild` that can be run."""

from dataclasses import replace
from pathlib import Path

from buildtool.builder import card_imitation, cmake_options
from buildtool.builder.build_store import StoredBuild
from buildtool.errors import SmokeError, UsageError
from buildtool.recipe.cuda_arch import Arch
from buildtool.release.archives import machine_requirements
from buildtool.release.archives.build_manifests import BuildManifest
from buildtool.release.archives.release_manifests import ReleaseManifest
from buildtool.release.installing.prefix import InstalledRelease
from buildtool.release.publishing import build_locations, fetching
from buildtool.release.publishing.fetching import UnpackedArchive
from buildtool.server import environment
from buildtool.server.server_build import SERVER_PROGRAM, ServerBuild
from buildtool.source import proofs
from buildtool.targets import archives
from buildtool.targets.project import Project

BuildOrigin = Project | StoredBuild | UnpackedArchive | InstalledRelease | Path
"""A recipe, a stored build, an archive, an install or a bare binary."""


def open_binary_or_archive(location: str | Path) -> UnpackedArchive | Path:
    """Return the binary that a path names, or fetch and unpack the archive that a path or a URL names."""
    if build_locations.is_published_build(location):
        return archives.unpack_to_run(fetching.fetch_build(str(location)))
    return Path(location)


def resolve(origin: BuildOrigin, arch: Arch | None = None) -> ServerBuild:
    """Return the origin's llama-server. A recipe is compiled if need be, for `arch` or else for its only arch."""
    match origin:
        case Project():
            require_server(origin)
            arch = arch or require_single_arch(origin)
            build = resolve(origin.build(arch))
            patch_names = tuple(step.name for step in origin.series.steps)
            return replace(build, patches=patch_names, proofs=_read_proofs(origin, arch))
        case StoredBuild():
            return _from_stored_build(origin)
        case UnpackedArchive():
            return _from_manifest(origin.folder, origin.manifest)
        case InstalledRelease():
            folder = origin.folder.resolve()
            if release_record := published_record(origin):
                return _from_manifest(folder, release_record)
            return resolve(folder / SERVER_PROGRAM)
        case Path():
            binary = origin.resolve()
            imitation = card_imitation.read_label(binary)
            return ServerBuild(binary, cuda=_has_cuda(binary), arch=str(imitation) if imitation else None)


def build_candidates(origin: BuildOrigin) -> list[ServerBuild]:
    """Return a build for each arch of a recipe, compiled if need be, or the one build of any other origin."""
    if isinstance(origin, Project):
        return [resolve(origin, arch) for arch in origin.arches]
    return [resolve(origin)]


def published_record(origin: BuildOrigin) -> ReleaseManifest | None:
    """Return the manifest that was published beside an archive or an installed release, if any."""
    if isinstance(origin, InstalledRelease):
        return origin.read_manifest()
    return origin.archive.release_manifest if isinstance(origin, UnpackedArchive) else None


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
    if SERVER_PROGRAM not in project.recipe.build.programs:
        raise UsageError(
            f"The checks run {SERVER_PROGRAM}, which {project.file.name} doesn't build.",
            "Add it to build.programs.",
            id="server-not-built",
        )


def why_cannot_run(built: StoredBuild) -> SmokeError | None:
    """Return the error that says why this machine can't run a build, or None if it can."""
    cuda_version = built.record.toolchain.cuda
    if not cuda_version:
        return None
    reason = machine_requirements.why_no_card_can_run(
        built.arch, cuda_version, machine_requirements.oldest_driver(built)
    )
    if not reason:
        return None
    return SmokeError(
        f"Arch {built.arch} was built and not run: {reason}.",
        "Run the checks on a machine with that card, or build for this one.",
        id="build-cannot-run-here",
    )


def _has_cuda(binary: Path) -> bool:
    """Return whether a bare binary has the CUDA back end, as a library or linked into itself or another library."""
    # This brings pyelftools, which is slow to import.
    from buildtool.changes import fatbin

    libraries = environment.find_own_libraries(binary)
    if any(path.name.startswith("libggml-cuda.so") for path in libraries):
        return True
    return any(fatbin.has_device_code(path) for path in (binary, *libraries))


def _read_proofs(project: Project, arch: Arch) -> tuple[proofs.Proof, ...]:
    """Return the proofs that a project's patches declare, without those for newer cards than an imitated one."""
    declared_proofs = proofs.read_patch_proofs(project.patches)
    card = arch.imitated_card
    return tuple(proof for proof in declared_proofs if card is None or proof.lowest_sm <= card.sm)


def _from_stored_build(built: StoredBuild) -> ServerBuild:
    return ServerBuild(
        built.bin_dir / SERVER_PROGRAM,
        cuda=bool(built.arch.sms),
        graphs=cmake_options.is_true(built.record.options.get("GGML_CUDA_GRAPHS", "")),
        graphs_from=built.record.graphs_from,
        files=built.files,
        arch=str(built.arch),
        key=built.key,
        commit=built.record.commit,
        tree=built.record.tree,
        web_ui=built.record.web_ui,
        built=built,
        why_cannot_run=why_cannot_run(built),
    )


def _from_manifest(folder: Path, manifest: BuildManifest) -> ServerBuild:
    return ServerBuild(
        folder / SERVER_PROGRAM,
        cuda=bool(manifest.requires.sms),
        graphs=cmake_options.is_true(manifest.build.options.get("GGML_CUDA_GRAPHS", "")),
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
