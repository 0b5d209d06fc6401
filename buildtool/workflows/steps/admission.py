"""The step of `publish` that decides from a build's verdict whether the build may be published."""

from dataclasses import replace

from buildtool.errors import BuildtoolError, PublishError
from buildtool.release.archives import release_manifests
from buildtool.release.archives.release_manifests import ReleaseManifest
from buildtool.release.publishing.fetching import PublishedArchive
from buildtool.release.publishing.publisher import PreparedRelease
from buildtool.state import store
from buildtool.targets.stored_verdicts import stored_verdict, warn_if_unverified
from buildtool.verify import judge
from buildtool.verify.judge import CheckResults
from buildtool.verify.storage import evidence_store
from buildtool.workflows.steps.verification import CheckedBuild, Verification

_UNVERIFIED_HINT = (
    "--allow-unverified publishes it marked as unverified, to be verified on a machine that can run it."
)


def admit_checked_builds(verification: Verification, *, allow_unverified: bool) -> list[CheckedBuild]:
    """Return the builds to publish, each with the evidence of its known differences added.

    Raises `PublishError` if any build failed a check, or is unverified and that is not allowed.
    """
    # Each build is judged alone, so that a build which could not run doesn't hide another's failure.
    separate_results = [CheckResults(verification.certain_failures)]
    separate_results += [checked.results for checked in verification.builds]
    for results in separate_results:
        verdict = judge.judge(results, verification.policy)
        if verdict.error and verdict.failed:
            raise _refusal(verification, verdict.error, verdict.error.hint, id="publish-checks-failed")

    overall_error = verification.verdict.error
    if overall_error and not allow_unverified:
        raise _refusal(verification, overall_error, _UNVERIFIED_HINT, id="publish-unverified")

    admitted_builds = []
    for checked in verification.builds:
        evidence = evidence_store.merge_evidence(checked.evidence, checked.differences)
        admitted_builds.append(replace(checked, evidence=evidence))
    return admitted_builds


def _refusal(verification: Verification, cause: BuildtoolError, hint: str, *, id: str) -> PublishError:
    """Return the error that ends `publish`. Its JSON holds the summary of the verification."""
    return PublishError(
        f"Nothing is published, since the checks did not pass. {cause.message}",
        hint,
        id=id,
        log=cause.log,
        data=verification.summarize().to_json() | {"artifacts": []},
    )


def admit_published_build(published_archive: PublishedArchive, *, allow_unverified: bool) -> PreparedRelease:
    """Return a release to copy for `publish --from`, after judging an archive that is published elsewhere.

    Raises `PublishError` if the archive is damaged, has no manifest, failed a check, or is unverified and that is
    not allowed.
    """
    name = published_archive.name
    if published_archive.release_manifest is None:
        raise PublishError(
            f"{name} has no manifest beside it.",
            f"Keep its {release_manifests.SUFFIX} file with it.",
            id="republish-without-manifest",
        )
    with store.scratch_folder("check") as work_dir:
        verdict = stored_verdict(published_archive.unpack(work_dir / "build"))
    if verdict.error and verdict.failed:
        raise PublishError(
            f"{name} failed its verification, so nothing is published. {verdict.error.message}",
            "Remove that build from the place that --from names.",
            id="republish-failed-build",
        )
    if not verdict.passed and not allow_unverified:
        raise PublishError(
            f"{name} is unverified, so nothing is published.", _UNVERIFIED_HINT, id="republish-unverified"
        )
    warn_if_unverified(verdict)
    return _fetch_release(published_archive, published_archive.release_manifest)


def _fetch_release(published_archive: PublishedArchive, release_manifest: ReleaseManifest) -> PreparedRelease:
    """Download an archive's CUDA runtime and reference, and return the release with all of its files.

    A file that is not there is dropped from the manifest.
    """
    files = {release_manifest.archive.name: published_archive.path}
    optional_parts = {"runtime": release_manifest.runtime, "reference": release_manifest.reference}
    for field_name, part in optional_parts.items():
        path = published_archive.fetch_companion(part) if part else None
        if part and path:
            files[part.name] = path
        else:
            release_manifest = release_manifest.replace(**{field_name: None})
    return PreparedRelease(release_manifest, files)
