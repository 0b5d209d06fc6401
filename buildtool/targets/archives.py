"""Makes a published archive runnable: unpacks it in a temporary folder, and links in the CUDA runtime."""

import tempfile
from pathlib import Path

from buildtool import store
from buildtool.errors import PublishError, SmokeError
from buildtool.release import archive, requirements, runtime
from buildtool.release.published import Published, Unpacked


def unpack_to_run(published_archive: Published, cuda_libraries: dict[str, Path] | None = None) -> Unpacked:
    """Unpack an archive into a folder that lasts until the command ends.

    `cuda_libraries` is a CUDA runtime that is at hand, by file name. If that is not the runtime that the archive
    needs, the published runtime is used, or else this machine's. Raises `SmokeError` if the build can't run here.
    """
    work_dir = Path(tempfile.mkdtemp(prefix="archive-", dir=store.own_folder()))
    unpacked = published_archive.unpack(work_dir / "build")
    if reasons := requirements.unmet(unpacked.manifest.requires):
        raise SmokeError(
            f"{published_archive.name} was not run: {'; '.join(reasons)}.",
            "Run the checks on a machine that it was built for.",
            id="archive-cannot-run-here",
        )
    if not cuda_libraries or set(cuda_libraries) != set(unpacked.manifest.requires.cuda_libraries):
        cuda_libraries = _obtain_cuda_runtime(published_archive, unpacked, work_dir / "runtime")
    runtime.link(unpacked.folder, cuda_libraries)
    return unpacked


def _obtain_cuda_runtime(published_archive: Published, unpacked: Unpacked, folder: Path) -> dict[str, Path]:
    """Return the CUDA libraries that were published with an archive, unpacked in `folder`, or this machine's."""
    requires = unpacked.manifest.requires
    release_record = published_archive.record
    runtime_archive = published_archive.fetch(release_record.runtime) if release_record else None
    if runtime_archive:
        archive.unpack(runtime_archive, folder, runtime_archive.name)
        return {name: folder / name for name in requires.cuda_libraries}
    try:
        return runtime.find(requires)
    except PublishError as error:
        raise SmokeError(error.message, error.hint, id=error.id) from error


def unpack_published_reference(unpacked: Unpacked) -> Unpacked | None:
    """Unpack the reference build that was published beside an archive. Return None if there is none."""
    published_archive = unpacked.found
    path = published_archive.fetch(published_archive.record.reference) if published_archive.record else None
    if path is None:
        return None
    cuda_libraries = {
        name: (unpacked.folder / name).resolve() for name in unpacked.manifest.requires.cuda_libraries
    }
    return unpack_to_run(Published(published_archive.place, path.name, path, None), cuda_libraries)


def needs_reference(unpacked: Unpacked) -> bool:
    """Return whether an archive should equal another build. Without patches, it is its own reference."""
    release_record = unpacked.found.record
    fix_count = len(unpacked.manifest.build.fixes)
    patches_after_fixes = unpacked.manifest.origin.patches[fix_count:]
    is_patched = any(patch.status == "applies" for patch in patches_after_fixes)
    return is_patched or bool(release_record and release_record.reference)
