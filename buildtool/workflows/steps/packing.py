"""The step of `publish` that packs a checked build as a release: its archives and its manifest."""

import time
from pathlib import Path

from buildtool import __version__, events
from buildtool.builder.products import Built
from buildtool.errors import PublishError
from buildtool.recipe import lock
from buildtool.release import archive, manifest, requirements, runtime
from buildtool.release.catalog import Release
from buildtool.release.manifest import Manifest
from buildtool.release.places import Folder
from buildtool.release.published import Published
from buildtool.release.record import Part, Record
from buildtool.release.terms import Terms
from buildtool.server.target import Target
from buildtool.targets import archives, planning, profiles, resolve
from buildtool.targets.project import Project
from buildtool.targets.verify_request import VerifyRequest, build_pair
from buildtool.verify import smoke
from buildtool.verify.evidence import ProfileFacts
from buildtool.verify.results import SmokeResult
from buildtool.workflows.steps.verification import CheckedBuild


def pack_release(
    request: VerifyRequest, checked: CheckedBuild, work_dir: Path, *, with_runtime: bool
) -> Release:
    """Pack a build in `work_dir`, and return its files with the manifest to publish beside them.

    A build that can run here is smoke-tested again from its archive. For any other build, the reference is
    compiled and packed too, so that another machine can verify the build.
    """
    project = request.project
    candidate = checked.build
    built = candidate.built
    assert project and built

    build_manifest = _describe_build(request, project, candidate, built)
    archive_path = work_dir / f"{build_manifest.name}{archive.SUFFIX}"
    runtime_path = None
    with events.step(f"Pack {build_manifest.name}"):
        archive.pack_build(archive_path, built, build_manifest)
        if with_runtime and built.record.runtime:
            runtime_path = runtime.pack(built, build_manifest.requires, work_dir)

    reference_path = None
    if candidate.obstacle:
        reference_name = f"{build_manifest.name}.reference{archive.SUFFIX}"
        reference_path = _pack_reference(request, candidate, work_dir / reference_name)

    planned_cases = checked.planned_cases
    if not planned_cases:
        planned_cases = planning.cases_for_another_machine(request, build_pair(request, candidate))

    recipe = project.recipe
    release_record = Record(
        **dict(build_manifest),
        buildtool=__version__,
        date=time.strftime("%Y-%m-%d"),
        runtime=Part.of(runtime_path) if runtime_path else None,
        reference=Part.of(reference_path) if reference_path else None,
        archive=Part.of(archive_path),
        settings=Terms.of(
            profiles.declared_profiles(recipe), profiles.declared_models(recipe), request.recipe.verify
        ),
        contents={profile.name: ProfileFacts.of(profile).contents for profile in request.prepare_profiles()},
        archive_smoke=() if candidate.obstacle else _smoke_test_archive(request, built, archive_path),
        cases=tuple(case.public() for case in planned_cases),
        evidence=(),
    )
    release_record = release_record.with_evidence(entry.public() for entry in checked.evidence)
    files = {path.name: path for path in (archive_path, runtime_path, reference_path) if path}
    return Release(release_record, files)


def _describe_build(request: VerifyRequest, project: Project, candidate: Target, built: Built) -> Manifest:
    """Return the manifest that goes inside a build's archive."""
    pin = lock.asked(project.file)
    requires = requirements.of(built)
    # Only an unpatched reference has build fixes.
    fixes: tuple[str, ...] = ()
    if request.require_reference().kind == "unpatched":
        fixes = build_pair(request, candidate).fixes
    return manifest.create(project.file.name, pin, project.series, built, requires, candidate.proofs, fixes)


def _smoke_test_archive(request: VerifyRequest, built: Built, archive_path: Path) -> tuple[SmokeResult, ...]:
    """Show that the archive works, and not only the folder that it was packed from. Return the passed tests."""
    events.note("Smoke-testing the archive, unpacked elsewhere.")
    packed = Published(Folder(archive_path.parent), archive_path.name, archive_path, None)
    unpacked_build = resolve.resolve(archives.unpack_to_run(packed, runtime.of(built)))
    results = [
        smoke.smoke(unpacked_build, profile, request.timeout) for profile in request.prepare_profiles()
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


def _pack_reference(request: VerifyRequest, candidate: Target, path: Path) -> Path | None:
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
        patched_source = patched_source.prefix(len(pair.fixes))
    name = f"{project.file.name}-reference"
    pin = lock.asked(project.file)
    archive.pack_build(
        path, built, manifest.create(name, pin, patched_source, built, requirements.of(built), ())
    )
    return path
