"""Installing a published release in a prefix.

A build is unpacked into a staging folder, and enters the prefix only once it is complete and its server starts.
"""

import os
import shutil
from dataclasses import replace
from pathlib import Path

from buildtool import events
from buildtool.errors import PublishError, SmokeError
from buildtool.models import gguf_header
from buildtool.models.model_store import ModelFile
from buildtool.release.archives import cuda_runtime, machine_requirements, tarballs
from buildtool.release.archives.build_manifests import MachineRequirements
from buildtool.release.archives.release_manifests import ReleaseManifest
from buildtool.release.installing.prefix import InstalledRelease, InstallPrefix, write_flushed
from buildtool.release.publishing.fetching import PublishedArchive, UnpackedArchive
from buildtool.server import launch
from buildtool.server.profile import ServerProfile
from buildtool.server.server_build import SERVER_PROGRAM
from buildtool.state import store

FORCE_HINT = "--force installs it all the same."


def merge_with_installed(
    prefix: InstallPrefix, build_name: str, fetched_manifest: ReleaseManifest | None
) -> ReleaseManifest | None:
    """Return a release's manifest with all that the prefix knows of its build, so that no failure is forgotten.

    A build that was fetched without a manifest keeps the one that it was installed with, if any.
    """
    installed_releases = [prefix.release(name) for name in prefix.list_releases()]
    own_releases = [release for release in installed_releases if release.build_name == build_name]
    own_releases.sort(key=lambda release: release.name == prefix.current)
    installed_manifests = [manifest for release in own_releases if (manifest := release.read_manifest())]
    if fetched_manifest is None and not installed_manifests:
        return None
    merged = fetched_manifest or installed_manifests[-1]
    for installed_manifest in installed_manifests:
        if installed_manifest.release == merged.release:
            merged = merged.merged_with_earlier(installed_manifest)
        else:
            merged = merged.with_evidence(installed_manifest.differing_evidence)
    return merged


def add_evidence(release: InstalledRelease, published_manifest: ReleaseManifest) -> None:
    """Keep what a manifest of the same build says about an installed release. The caller holds the lock."""
    installed_manifest = release.read_manifest()
    if published_manifest.release == release.name:
        merged = merge_with_installed(release.prefix, release.build_name, published_manifest)
    elif installed_manifest:
        merged = installed_manifest.with_evidence(published_manifest.differing_evidence)
    else:
        return
    if merged and merged != installed_manifest:
        _write_manifest(release, merged)


def _write_manifest(release: InstalledRelease, release_manifest: ReleaseManifest) -> None:
    release.manifest_path.parent.mkdir(exist_ok=True)
    write_flushed(release.manifest_path, release_manifest.to_text())


def prepare_staged_build(
    staged: UnpackedArchive, prefix: InstallPrefix, *, force: bool, system_runtime: bool
) -> dict[str, Path]:
    """Link an unpacked build to its CUDA libraries, check that it starts here, and return those libraries.

    With `force`, the checks are skipped, and a missing CUDA runtime gets only a warning. With `system_runtime`,
    this machine's CUDA libraries are used even if the build was published with its own.
    """
    requires = staged.manifest.requires
    if not force:
        _require_fitting_machine(staged)
    try:
        libraries = _provide_cuda_libraries(staged.archive, requires, prefix, system_runtime)
    except cuda_runtime.CudaRuntimeMissingError as error:
        if not force:
            raise
        events.warn(error.message)
        libraries = {}
    cuda_runtime.link_libraries(staged.folder, libraries)
    if not force:
        _require_server_starts(staged)
    return libraries


def _require_fitting_machine(staged: UnpackedArchive) -> None:
    reasons = machine_requirements.list_unmet_requirements(staged.manifest.requires)
    if reasons:
        raise PublishError(
            f"{staged.archive.name} can't run here: {'; '.join(reasons)}.",
            f"Install a build for this machine. {FORCE_HINT}",
            id="install-cannot-run-here",
        )


def _require_server_starts(staged: UnpackedArchive) -> None:
    """Start the server, since only that shows that the system's libraries are there and new enough."""
    try:
        launch.read_known_flags(staged.folder / SERVER_PROGRAM)
    except SmokeError as error:
        message = error.message.replace(str(staged.folder), staged.manifest.name)
        raise PublishError(message, f"{error.hint} {FORCE_HINT}", id="install-does-not-start") from error


def _provide_cuda_libraries(
    fetched: PublishedArchive, requires: MachineRequirements, prefix: InstallPrefix, system_runtime: bool
) -> dict[str, Path]:
    """Return the target of the link for each CUDA library that a build needs.

    The system's libraries are used where they are. Libraries that were published with the build, or that lie in
    the state folder, are put into the prefix, since an install must outlast the state folder.
    """
    if not requires.cuda_libraries:
        return {}
    staging_folder = prefix.new_staging_path("runtime")
    runtime_name = None
    if not system_runtime:
        runtime_name = _install_published_runtime(fetched, prefix, staging_folder)
    if runtime_name is None:
        libraries = cuda_runtime.find_installed_libraries(requires)
        if not any(map(_is_in_state_folder, libraries.values())):
            return libraries
        runtime_name = cuda_runtime.make_runtime_name(libraries, requires)
        staging_folder.mkdir()
        for name, path in libraries.items():
            _hard_link_or_copy(path, staging_folder / name)
        _rename_unless_present(staging_folder, prefix.path / "runtime" / runtime_name)
    return {name: Path("../../runtime", runtime_name, name) for name in requires.cuda_libraries}


def _install_published_runtime(
    fetched: PublishedArchive, prefix: InstallPrefix, staging_folder: Path
) -> str | None:
    """See that the prefix holds the CUDA runtime that was published with a build, and return its folder's name.

    Return None if no runtime was published, or if its archive is not at hand.
    """
    runtime_file = fetched.release_manifest.runtime if fetched.release_manifest else None
    if runtime_file is None:
        return None
    runtime_name = runtime_file.name.removesuffix(tarballs.SUFFIX)
    runtime_folder = prefix.path / "runtime" / runtime_name
    if runtime_folder.is_dir():
        return runtime_name
    runtime_archive = fetched.fetch_companion(runtime_file)
    if runtime_archive is None:
        return None
    tarballs.unpack(runtime_archive, staging_folder, runtime_archive.name)
    _rename_unless_present(staging_folder, runtime_folder)
    return runtime_name


def _rename_unless_present(staging_folder: Path, final_folder: Path) -> None:
    if not final_folder.exists():
        staging_folder.rename(final_folder)


def add_release(
    staged: UnpackedArchive,
    release_manifest: ReleaseManifest | None,
    prefix: InstallPrefix,
    libraries: dict[str, Path],
) -> InstalledRelease:
    """Move a prepared build to its folder, or repair that folder if it exists, and keep the release's manifest."""
    release = InstalledRelease(prefix, release_manifest.release if release_manifest else staged.manifest.name)
    # The manifest comes first, since it counts only once its build is there.
    if release_manifest:
        _write_manifest(release, release_manifest)
    if release.folder.exists():
        _repair_version(staged, release, libraries)
    else:
        staged.folder.rename(release.folder)
    return release


def _repair_version(staged: UnpackedArchive, release: InstalledRelease, libraries: dict[str, Path]) -> None:
    """Restore the files of an installed version if any is damaged, and renew its links to CUDA libraries.

    Files that the user has put into the folder stay, including their own copies of CUDA libraries.
    """
    folder = release.folder
    libraries_to_link = {name: path for name, path in libraries.items() if not _is_plain_file(folder / name)}
    if not release.is_intact():
        for name in staged.manifest.file_names():
            (folder / name).parent.mkdir(exist_ok=True)
            (staged.folder / name).replace(folder / name)
    cuda_runtime.link_libraries(folder, libraries_to_link)


def _is_plain_file(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()


def with_models_in_prefix(profile: ServerProfile, prefix: InstallPrefix) -> ServerProfile:
    """Return a profile whose models outlast `gc`: any that lie in the state folder are put into the prefix."""
    target = _keep_model_in_prefix(profile.target, prefix)
    draft = _keep_model_in_prefix(profile.draft, prefix) if profile.draft else None
    projector = _keep_model_in_prefix(profile.projector, prefix) if profile.projector else None
    return replace(profile, target=target, draft=draft, projector=projector)


def _keep_model_in_prefix(model: ModelFile, prefix: InstallPrefix) -> ModelFile:
    """Return the prefix's copy of a model that lies in the state folder. Any other model is returned as it is."""
    path = model.header.path
    if not _is_in_state_folder(path):
        return model
    digest = store.digest_json({"name": path.name, "sha256": model.shard_hashes()})
    folder = prefix.path / "models" / digest[:12]
    with prefix.lock_for_writing():
        if not folder.exists():
            staging_folder = prefix.new_staging_path("models")
            staging_folder.mkdir()
            for shard in model.header.shards:
                _hard_link_or_copy(shard, staging_folder / shard.name)
            staging_folder.rename(folder)
    return replace(model, header=gguf_header.read_header(folder / path.name))


def _is_in_state_folder(path: Path) -> bool:
    return path.resolve().is_relative_to(store.home())


def _hard_link_or_copy(file: Path, new_path: Path) -> None:
    """Give a file a second name, or copy it if that fails, as it does between two disks."""
    try:
        os.link(file.resolve(), new_path)
    except OSError:
        shutil.copyfile(file, new_path)
