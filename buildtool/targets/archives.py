"""Makes a published archive runnable: unpacks it in a temporary folder, and links in the CUDA runtime."""

import tempfile
from pathlib import Path

from buildtool.errors import PublishError, SmokeError
from buildtool.release.archives import cuda_runtime, machine_requirements, tarballs
from buildtool.release.publishing.fetching import PublishedArchive, UnpackedArchive
from buildtool.state import store


def unpack_to_run(
    published_archive: PublishedArchive, cuda_libraries: dict[str, Path] | None = None
) -> UnpackedArchive:
    """Unpack an archive into a folder that lasts until the command ends.

    `cuda_libraries` is a CUDA runtime that is at hand, by file name. If that is not the runtime that the archive
    needs, the published runtime is used, or else this machine's. Raises `SmokeError` if the build can't run here.
    """
    work_dir = Path(tempfile.mkdtemp(prefix="archive-", dir=store.command_folder()))
    unpacked = published_archive.unpack(work_dir / "build")
    if reasons := machine_requirements.list_unmet_requirements(unpacked.manifest.requires):
        raise SmokeError(
            f"{published_archive.name} was not run: {'; '.join(reasons)}.",
            "Run the checks on a machine that it was built for.",
            id="archive-cannot-run-here",
        )
    if not cuda_libraries or set(cuda_libraries) != set(unpacked.manifest.requires.cuda_libraries):
        cuda_libraries = _obtain_cuda_runtime(published_archive, unpacked, work_dir / "runtime")
    cuda_runtime.link_libraries(unpacked.folder, cuda_libraries)
    return unpacked


def _obtain_cuda_runtime(
    published_archive: PublishedArchive, unpacked: UnpackedArchive, folder: Path
) -> dict[str, Path]:
    """Return the CUDA libraries that were published with an archive, unpacked in `folder`, or this machine's."""
    requires = unpacked.manifest.requires
    release_record = published_archive.release_manifest
    runtime_archive = published_archive.fetch_companion(release_record.runtime) if release_record else None
    if runtime_archive:
        tarballs.unpack(runtime_archive, folder, runtime_archive.name)
        return {name: folder / name for name in requires.cuda_libraries}
    try:
        return cuda_runtime.find_installed_libraries(requires)
    except PublishError as error:
        raise SmokeError(error.message, error.hint, id=error.id) from error


def unpack_published_reference(unpacked: UnpackedArchive) -> UnpackedArchive | None:
    """Unpack the reference build that was published beside an archive. Return None if there is none."""
    published_archive = unpacked.archive
    path = (
        published_archive.fetch_companion(published_archive.release_manifest.reference)
        if published_archive.release_manifest
        else None
    )
    if path is None:
        return None
    cuda_libraries = {
        name: (unpacked.folder / name).resolve() for name in unpacked.manifest.requires.cuda_libraries
    }
    return unpack_to_run(PublishedArchive(published_archive.source, path.name, path, None), cuda_libraries)


def needs_reference(unpacked: UnpackedArchive) -> bool:
    """Return whether an archive should equal another build. Without patches, it is its own reference."""
    release_record = unpacked.archive.release_manifest
    fix_count = len(unpacked.manifest.build.fixes)
    patches_after_fixes = unpacked.manifest.origin.patches[fix_count:]
    is_patched = any(patch.status == "applies" for patch in patches_after_fixes)
    return is_patched or bool(release_record and release_record.reference)
