"""The step of `publish` that packs a checked build as a release: its archives and its manifest."""

import time
from pathlib import Path

from buildtool import __version__, events
from buildtool.builder.build_store import StoredBuild
from buildtool.errors import PublishError
from buildtool.recipe import lockfile
from buildtool.release.archives import (
    build_manifests,
    cuda_runtime,
    machine_requirements,
    release_manifests,
    tarballs,
)
from buildtool.release.archives.build_manifests import BuildManifest
from buildtool.release.archives.published_checks import PublishedChecks
from buildtool.release.archives.release_manifests import PublishedFile, ReleaseManifest
from buildtool.release.destinations import FolderDestination
from buildtool.release.publishing.fetching import PublishedArchive
from buildtool.release.publishing.publisher import PreparedRelease
from buildtool.server.server_build import ServerBuild
from buildtool.targets import archives, planning, profiles, resolve
from buildtool.targets.project import Project
from buildtool.targets.verify_request import VerifyRequest, build_pair
from buildtool.verify.result_types import SmokeResult
from buildtool.verify.runners import smoke_test
from buildtool.verify.storage.evidence import ProfileFacts
from buildtool.workflows.steps.verification import CheckedBuild


def pack_release(
    request: VerifyRequest, checked: CheckedBuild, work_dir: Path, *, with_runtime: bool
) -> PreparedRelease:
    """Pack a build in `work_dir`, and return its files with the manifest to publish beside them.

    A build that can run here is smoke-tested again from its archive. For any other build, the reference is
    compiled and packed too, so that another machine can verify the build.
    """
    project = request.project
    candidate = checked.build
    built = candidate.built
    assert project and built

    build_manifest = _describe_build(request, project, candidate, built)
    archive_path = work_dir / f"{build_manifest.name}{tarballs.SUFFIX}"
    runtime_path = None
    with events.step(f"Pack {build_manifest.name}"):
        tarballs.pack_build(archive_path, built, build_manifest)
        if with_runtime and built.record.runtime:
            runtime_path = cuda_runtime.pack_libraries(built, build_manifest.requires, work_dir)

    reference_path = None
    if candidate.why_cannot_run:
        reference_name = f"{build_manifest.name}.reference{tarballs.SUFFIX}"
        reference_path = _pack_reference(request, candidate, work_dir / reference_name)

    # A build that can't run here has no plan, so its manifest lists the cases that another machine must run.
    planned_cases = checked.planned_cases
    if not planned_cases:
        planned_cases = planning.cases_for_another_machine(request, build_pair(request, candidate))

    recipe = project.recipe
    settings = PublishedChecks.from_recipe_sections(
        profiles.declared_profiles(recipe), profiles.declared_models(recipe), request.recipe.verify
    )
    release_manifest = ReleaseManifest(
        **dict(build_manifest.replace(format=release_manifests.choose_format(settings))),
        buildtool=__version__,
        date=time.strftime("%Y-%m-%d"),
        runtime=PublishedFile.from_path(runtime_path) if runtime_path else None,
        reference=PublishedFile.from_path(reference_path) if reference_path else None,
        archive=PublishedFile.from_path(archive_path),
        settings=settings,
        contents={
            profile.name: ProfileFacts.from_profile(profile).contents
            for profile in request.prepare_profiles()
        },
        archive_smoke=() if candidate.why_cannot_run else _smoke_test_archive(request, built, archive_path),
        cases=tuple(case.to_publishable() for case in planned_cases),
        evidence=(),
    )
    release_manifest = release_manifest.with_evidence(entry.to_publishable() for entry in checked.evidence)
    files = {path.name: path for path in (archive_path, runtime_path, reference_path) if path}
    return PreparedRelease(release_manifest, files)


def _describe_build(
    request: VerifyRequest, project: Project, candidate: ServerBuild, built: StoredBuild
) -> BuildManifest:
    """Return the manifest that goes inside a build's archive."""
    pin = lockfile.record_pin(project.file)
    requires = machine_requirements.find_requirements(built)
    # Only an unpatched reference has build fixes.
    fixes: tuple[str, ...] = ()
    if request.require_reference().kind == "unpatched":
        fixes = build_pair(request, candidate).fixes
    return build_manifests.create_manifest(
        project.file.name, pin, project.series, built, requires, candidate.proofs, fixes
    )


def _smoke_test_archive(
    request: VerifyRequest, built: StoredBuild, archive_path: Path
) -> tuple[SmokeResult, ...]:
    """Unpack an archive elsewhere, smoke-test it on each profile, and return the results.

    This shows that the build doesn't depend on the folder that it was packed from. Raises `PublishError` if a test
    fails.
    """
    events.detail("Smoke-testing the archive, unpacked elsewhere.")
    packed = PublishedArchive(FolderDestination(archive_path.parent), archive_path.name, archive_path, None)
    unpacked_build = resolve.resolve(
        archives.unpack_to_run(packed, cuda_runtime.find_linked_libraries(built))
    )
    results = [
        smoke_test.run_smoke_test(unpacked_build, profile, request.timeout)
        for profile in request.prepare_profiles()
    ]
    for result in results:
        if result.status != "passed":
            raise PublishError(
                f"Nothing is published, since the archive fails once it is unpacked elsewhere. {result.reason}",
                "Look for a patch or an option that ties the build to its folder.",
                id="archive-not-relocatable",
                log=result.log,
                data={"artifacts": []},
            )
    return tuple(results)


def _pack_reference(request: VerifyRequest, candidate: ServerBuild, path: Path) -> Path | None:
    """Pack a candidate's reference at `path`, and return that path.

    Return None if the reference is a binary from elsewhere, or is the same build as the candidate.
    """
    chosen_reference = request.require_reference()
    project = chosen_reference.origin
    pair = build_pair(request, candidate)
    built = pair.reference.built
    if not (built and isinstance(project, Project)) or built.key == candidate.key:
        return None

    patched_source = project.series
    if chosen_reference.kind == "unpatched":
        patched_source = patched_source.first_patches(len(pair.fixes))
    name = f"{project.file.name}-reference"
    pin = lockfile.record_pin(project.file)
    tarballs.pack_build(
        path,
        built,
        build_manifests.create_manifest(
            name, pin, patched_source, built, machine_requirements.find_requirements(built), ()
        ),
    )
    return path
