"""Packing a checked build of a recipe as a release."""

import time
from pathlib import Path

from buildtool import __version__, events
from buildtool.builder.products import Built
from buildtool.errors import PublishError
from buildtool.recipe import lock
from buildtool.release import archive, manifest, requirements, runtime
from buildtool.release.catalog import Release
from buildtool.release.places import Folder
from buildtool.release.published import Published
from buildtool.release.record import Part, Record
from buildtool.release.terms import Terms
from buildtool.server.target import Target
from buildtool.targets import archives, planning, profiles, resolve
from buildtool.targets.inputs import Inputs
from buildtool.targets.project import Project
from buildtool.verify import smoke
from buildtool.verify.evidence import ProfileFacts
from buildtool.verify.results import SmokeResult
from buildtool.workflows.verify import CheckedBuild


def release(inputs: Inputs, checked: CheckedBuild, work: Path, *, with_runtime: bool) -> Release:
    """Pack a build in `work`. One that ran is smoke-tested again from its archive; any other gets its reference."""
    project, target, built = inputs.project, checked.target, checked.target.built
    assert project and built
    described = manifest.create(
        project.file.name,
        lock.asked(project.file),
        project.series,
        built,
        requirements.of(built),
        target.proofs,
        inputs.pair(target).fixes if inputs.require_reference()[1] == "unpatched" else (),
    )
    path = work / f"{described.name}{archive.SUFFIX}"
    libraries = reference = None
    with events.step(f"Pack {described.name}"):
        archive.pack_build(path, built, described)
        if with_runtime and built.record.runtime:
            libraries = runtime.pack(built, described.requires, work)
    if target.obstacle:
        reference = _pack_reference(inputs, target, work / f"{described.name}.reference{archive.SUFFIX}")
    planned = checked.planned or planning.cases_for_another_machine(inputs, inputs.pair(target))
    record = Record(
        **dict(described),
        buildtool=__version__,
        date=time.strftime("%Y-%m-%d"),
        runtime=libraries and Part.of(libraries),
        reference=reference and Part.of(reference),
        archive=Part.of(path),
        settings=Terms.of(*profiles.declared(project.recipe), inputs.recipe.verify),
        contents={profile.name: ProfileFacts.of(profile).contents for profile in inputs.profiles},
        archive_smoke=() if target.obstacle else _smoke_archive(inputs, built, path),
        cases=tuple(case.public() for case in planned),
        evidence=(),
    )
    files = {each.name: each for each in (path, libraries, reference) if each}
    return Release(record.with_evidence(entry.public() for entry in checked.evidence), files)


def _smoke_archive(inputs: Inputs, built: Built, path: Path) -> tuple[SmokeResult, ...]:
    """Show that what is shipped works, and not only the folder that it was packed from."""
    events.note("Smoke-testing the archive, unpacked elsewhere.")
    target = resolve.resolve(
        archives.unpack(Published(Folder(path.parent), path.name, path, None), runtime.of(built))
    )
    results = tuple(smoke.smoke(target, profile, inputs.timeout) for profile in inputs.profiles)
    for result in results:
        if result.status != "passed":
            raise PublishError(
                f"Nothing is published, since the archive fails once it is unpacked elsewhere. {result.reason}",
                "Look for a patch or an option that ties the build to its folder.",
                log=result.log,
                data={"artifacts": []},
            )
    return results


def _pack_reference(inputs: Inputs, target: Target, path: Path) -> Path | None:
    """Pack the build to verify against later. There is none if that is a binary from elsewhere, or the same build."""
    origin, kind = inputs.require_reference()
    pair = inputs.pair(target)
    built = pair.reference.built
    if not (built and isinstance(origin, Project)) or built.key == target.key:
        return None
    series = origin.series.prefix(len(pair.fixes)) if kind == "unpatched" else origin.series
    name, pin = f"{origin.file.name}-reference", lock.asked(origin.file)
    archive.pack_build(path, built, manifest.create(name, pin, series, built, requirements.of(built), ()))
    return path
