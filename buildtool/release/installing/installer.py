"""Installing a published build in a prefix, and rolling back.

A build is unpacked into a staging folder, and becomes current only once it is complete and its server starts.
"""

import os
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from buildtool import events
from buildtool.errors import PublishError, SmokeError
from buildtool.models import gguf_header
from buildtool.models.model_store import ModelFile
from buildtool.release.archives import build_manifests, cuda_runtime, machine_requirements, tarballs
from buildtool.release.archives.build_manifests import MachineRequirements
from buildtool.release.archives.release_manifests import ReleaseManifest
from buildtool.release.installing.prefix import RELEASE_MANIFEST_NAME, InstallPrefix
from buildtool.release.publishing.fetching import PublishedArchive, UnpackedArchive
from buildtool.server import launch
from buildtool.server.profile import ServerProfile
from buildtool.server.server_build import SERVER_PROGRAM
from buildtool.state import store

FORCE_HINT = "--force installs it all the same."


def merge_release_manifests(staged: UnpackedArchive, prefix: InstallPrefix) -> ReleaseManifest | None:
    """Return a build's release manifest merged with that of an earlier install, so that no failure is forgotten.

    If only one of the two exists it is returned as it is, and if neither exists the result is None.
    """
    fetched_manifest = staged.archive.release_manifest
    installed_manifest = None
    # A damaged manifest of an earlier install is simply replaced.
    with suppress(PublishError):
        installed_manifest = prefix.read_release_manifest(staged.manifest.name)
    if fetched_manifest is None:
        return installed_manifest
    if installed_manifest is None:
        return fetched_manifest
    return fetched_manifest.merged_with_earlier(installed_manifest)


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


def make_current(staged: UnpackedArchive, prefix: InstallPrefix, libraries: dict[str, Path]) -> None:
    """Move a prepared build to its version's folder, or repair that folder if it exists, and switch to it."""
    name = staged.manifest.name
    release_manifest = merge_release_manifests(staged, prefix)
    folder = prefix.version_folder(name)
    if folder.exists():
        _repair_version(staged, folder, libraries)
    else:
        staged.folder.rename(folder)
    if release_manifest:
        store.write_json(folder / RELEASE_MANIFEST_NAME, release_manifest.to_json())
    prefix.switch_to(name, remember=True)


def _repair_version(staged: UnpackedArchive, folder: Path, libraries: dict[str, Path]) -> None:
    """Restore the files of an installed version if any is damaged, and renew its links to CUDA libraries.

    Files that the user has put into the folder stay, including their own copies of CUDA libraries.
    """
    libraries_to_link = {name: path for name, path in libraries.items() if not _is_plain_file(folder / name)}
    if not _is_intact(folder):
        for name in staged.manifest.file_names():
            (folder / name).parent.mkdir(exist_ok=True)
            (staged.folder / name).replace(folder / name)
    cuda_runtime.link_libraries(folder, libraries_to_link)


def _is_plain_file(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()


def _is_intact(folder: Path) -> bool:
    """Return whether every file of an installed version matches its build manifest."""
    try:
        build_manifests.check_unpacked_build(folder, folder.name)
    except PublishError:
        return False
    return True


def rollback(prefix: InstallPrefix, to: str | None) -> None:
    """Make the version called `to` current or, if `to` is None, the version that the current version replaced."""
    prefix.require_current()
    with prefix.lock_for_writing():
        name = to or prefix.previous
        installed_versions = prefix.list_versions()
        hint = f"--to can name one of: {', '.join(installed_versions)}."
        if name is None:
            raise PublishError(f"No version came before {prefix.current}.", hint, id="no-previous-version")
        if name not in installed_versions:
            raise PublishError(f"{name} is not installed in {prefix.path}.", hint, id="version-not-installed")
        folder = prefix.version_folder(name)
        build_manifests.check_unpacked_build(folder, str(folder))
        prefix.switch_to(name, remember=to is not None)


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
