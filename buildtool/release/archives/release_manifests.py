"""The release manifest, which is published beside an archive.

A release is a build together with its profiles and their evidence. The manifest repeats the build manifest, and
adds those and the hashes of the published files. The archive holds none of them, so all the releases of a build
share it, and evidence can be added later.
"""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Self

from pydantic import Field

from buildtool.coverage import coverage_report
from buildtool.coverage.coverage_report import PatchCoverage
from buildtool.formats.document import Document
from buildtool.release import stored_formats
from buildtool.release.archives import tarballs
from buildtool.release.archives.build_manifests import BuildManifest, FileName, Sha256
from buildtool.release.archives.published_checks import PublishedChecks
from buildtool.state import store
from buildtool.verify import judge
from buildtool.verify.judge import CheckResults, VerdictStatus
from buildtool.verify.result_types import PlannedCase, SmokeResult
from buildtool.verify.storage.evidence import Evidence

SUFFIX = ".manifest.json"

# A release's name is its build's name followed by a digest of its profiles.
_PROFILES_PART = re.compile(r"-p[0-9a-f]{8}$")


class PublishedFile(Document):
    """The name and the hash of a published file."""

    name: FileName
    sha256: Sha256
    size: int | None = None

    @classmethod
    def from_path(cls, path: Path) -> Self:
        """Hash a file on this machine, and return its description."""
        return cls(name=path.name, sha256=store.compute_sha256(path), size=path.stat().st_size)


class ReleaseManifest(BuildManifest):
    """A build manifest together with the build's published files, its evidence and its verdict."""

    buildtool: str
    date: str | None = None  # when the build was first published
    runtime: PublishedFile | None
    reference: PublishedFile | None
    archive: PublishedFile
    settings: PublishedChecks
    # The files of each profile, as `ProfileFacts.contents` gives them.
    contents: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    archive_smoke: tuple[SmokeResult, ...]
    # The cases that evidence has to cover. This is None in a manifest from before checks had a plan.
    cases: tuple[PlannedCase, ...] | None = None
    # The fields from here to `profile_verdicts` are for other programs to read. `with_evidence` sets them.
    verified: bool = False
    verdict: VerdictStatus = "unverified"
    reach: tuple[PatchCoverage, ...] = ()
    reached: str = coverage_report.describe_coverage(None)  # the totals of `reach`, in words
    planned: int = 0  # a number of cases
    completed: int = 0
    profile_verdicts: dict[str, VerdictStatus] = Field(default_factory=dict)
    evidence: tuple[Evidence, ...]

    @property
    def release(self) -> str:
        """The name of the release, which changes with the build and with anything that a profile runs."""
        return name_release(self.name, self.settings.digest_profiles(self.contents))

    @property
    def differing_evidence(self) -> list[Evidence]:
        """The evidence in which the build gave other bits, which counts against each of its releases."""
        return [
            entry for entry in self.evidence if any(result.verdict == "differs" for result in entry.results)
        ]

    @property
    def published_files(self) -> list[PublishedFile]:
        """The CUDA runtime and the reference, if they were published, and then the archive."""
        return [file for file in (self.runtime, self.reference, self.archive) if file]

    @property
    def results(self) -> CheckResults:
        """The evidence, in the form that the judge takes.

        Every difference in it counts, but a profile counts as checked only once all its cases are covered.
        """
        if self.cases is None:
            return CheckResults.from_evidence(
                self.evidence, self.settings.unchecked_profiles(self.evidence, self.contents)
            )
        # Evidence with no reach comes from a run that failed, or did not come to its end.
        finished_evidence = [entry for entry in self.evidence if entry.reach is not None]
        covered_ids = CheckResults.from_evidence(finished_evidence).covered
        unchecked_profiles = dict.fromkeys(case.profile for case in self.cases if case.id not in covered_ids)
        return CheckResults.from_evidence(self.evidence, list(unchecked_profiles))

    def with_evidence(self, added_evidence: Iterable[Evidence]) -> Self:
        """Return a copy that has more evidence, and is judged anew.

        Only duplicates are dropped, so a later pass never hides a failure.
        """
        evidence_by_digest: dict[str, Evidence] = {}
        for entry in (*self.evidence, *added_evidence):
            evidence_by_digest.setdefault(_digest_run_and_outcomes(entry), entry)
        merged = self.replace(evidence=tuple(evidence_by_digest.values()))
        verdict = judge.judge(merged.results, merged.settings.policy)
        planned_cases = verdict.scope.planned
        if merged.cases is not None and not verdict.passed:
            planned_cases = max(planned_cases, len(merged.cases))
        return merged.replace(
            verified=verdict.passed,
            verdict=verdict.status,
            reach=verdict.reach or (),
            reached=verdict.reached,
            planned=planned_cases,
            completed=verdict.scope.completed,
            profile_verdicts=verdict.profiles,
        )

    def merged_with_earlier(self, earlier: "ReleaseManifest") -> Self:
        """Return this manifest merged with an earlier manifest of the same release.

        The result has the evidence of both, and the date of the first publication.
        """
        merged = self.replace(
            date=earlier.date or self.date,
            runtime=self.runtime or earlier.runtime,
            reference=self.reference or earlier.reference,
            archive_smoke=self.archive_smoke or earlier.archive_smoke,
            evidence=earlier.evidence,
        )
        return merged.with_evidence(self.evidence)


def _digest_run_and_outcomes(evidence: Evidence) -> str:
    """Return a digest that two entries share only if they ran the same check and had the same outcomes."""
    outcomes = [(result.variant, result.verdict, result.kind, result.reason) for result in evidence.results]
    planned_cases = evidence.plan.planned if evidence.plan else None
    return store.digest_json([evidence.digest(), outcomes, planned_cases])


def choose_format(settings: PublishedChecks) -> int:
    """Return the lowest format of a release manifest that can hold these profiles."""
    has_projector = any(profile.projector for profile in settings.profiles.values())
    return 2 if has_projector else 1


def name_release(build_name: str, profiles_digest: str) -> str:
    """Return the name of the release that a build makes with the profiles of this digest."""
    return f"{build_name}-p{profiles_digest[:8]}"


def build_name_of(release_name: str) -> str:
    """Return the name of a release's build. A build's own name is returned as it is."""
    return _PROFILES_PART.sub("", release_name)


def first_manifest_name(archive_name: str) -> str:
    """Return the file name of the manifest of the first release that a place gets of an archive.

    The manifests of the archive's later releases are named after those releases.
    """
    return archive_name.removesuffix(tarballs.SUFFIX) + SUFFIX


def archive_name_for(manifest_name: str) -> str:
    """Return the file name of the archive that a release manifest belongs beside."""
    return build_name_of(manifest_name.removesuffix(SUFFIX)) + tarballs.SUFFIX


def parse_release_manifest(content: bytes, what: str) -> ReleaseManifest:
    """Return the release manifest in `content`, with its verdict judged anew from its evidence.

    Raises `PublishError`, naming the manifest `what`, if it can't be read.
    """
    release_manifest = stored_formats.parse_document(
        content, what, ReleaseManifest, stored_formats.RELEASE_MANIFEST_FORMAT
    )
    return release_manifest.with_evidence(())
