"""NAME.manifest.json, beside an archive: its manifest, with the evidence and the hashes of what was published.

Evidence differs from machine to machine and can be added later, so the archive itself holds none.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Self

from pydantic import Field

from buildtool import store
from buildtool.coverage import report
from buildtool.coverage.report import Reach
from buildtool.document import Document
from buildtool.release import manifest
from buildtool.release.manifest import FileName, Manifest, Sha256
from buildtool.release.terms import Terms
from buildtool.verify import judge
from buildtool.verify.evidence import Evidence
from buildtool.verify.judge import Results, Status
from buildtool.verify.results import PlannedCase, SmokeResult

SUFFIX = ".manifest.json"


class Part(Document):
    """A published file."""

    name: FileName
    sha256: Sha256
    size: int | None = None

    @classmethod
    def of(cls, path: Path) -> Self:
        return cls(name=path.name, sha256=store.sha256_afresh(path), size=path.stat().st_size)


class Record(Manifest):
    buildtool: str
    date: str | None = None  # when it was first published; absent in a record from 0.1.0
    runtime: Part | None
    reference: Part | None
    archive: Part
    settings: Terms
    # The files of each profile, as `ProfileFacts.contents` gives them.
    contents: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    archive_smoke: tuple[SmokeResult, ...]
    # The cases that evidence has to cover; None in a record from before checks had a plan.
    cases: tuple[PlannedCase, ...] | None = None
    # The judge's answer, for other programs to read. `with_evidence` sets them.
    verified: bool = False
    verdict: Status = "unverified"
    reach: tuple[Reach, ...] = ()
    reached: str = report.describe(None)  # the totals in words
    planned: int = 0  # cases
    completed: int = 0
    profile_verdicts: dict[str, Status] = Field(default_factory=dict)
    evidence: tuple[Evidence, ...]

    @property
    def parts(self) -> list[Part]:
        return [part for part in (self.runtime, self.reference, self.archive) if part]

    @property
    def results(self) -> Results:
        """Every difference in the evidence counts, but a profile is checked only once all its cases are covered."""
        if self.cases is None:
            return Results.of(self.evidence, self.settings.unchecked_profiles(self.evidence, self.contents))
        # Evidence with no reach is of a run that failed, or did not come to its end.
        covered = Results.of([entry for entry in self.evidence if entry.reach is not None]).covered
        unchecked = dict.fromkeys(case.profile for case in self.cases if case.id not in covered)
        return Results.of(self.evidence, list(unchecked))

    def with_evidence(self, added: Iterable[Evidence]) -> Self:
        """The record with more evidence, judged anew. None is dropped, so no later pass hides a failure."""
        distinct: dict[str, Evidence] = {}
        for entry in (*self.evidence, *added):
            outcomes = [
                (result.variant, result.verdict, result.kind, result.reason) for result in entry.results
            ]
            plan = entry.plan and entry.plan.planned
            distinct.setdefault(store.digest([entry.digest(), outcomes, plan]), entry)
        whole = self.replace(evidence=tuple(distinct.values()))
        verdict = judge.judge(whole.results, whole.settings.policy)
        planned = verdict.scope.planned
        if whole.cases is not None and not verdict.passed:
            planned = max(planned, len(whole.cases))
        return whole.replace(
            verified=verdict.passed,
            verdict=verdict.status,
            reach=verdict.reach or (),
            reached=verdict.reached,
            planned=planned,
            completed=verdict.scope.completed,
            profile_verdicts=verdict.profiles,
        )

    def after(self, earlier: "Record") -> Self:
        """This record merged with an earlier one of the same archive."""
        merged = self.replace(
            date=earlier.date or self.date,
            runtime=self.runtime or earlier.runtime,
            reference=self.reference or earlier.reference,
            archive_smoke=self.archive_smoke or earlier.archive_smoke,
            evidence=earlier.evidence,
        )
        return merged.with_evidence(self.evidence)


def parse(content: bytes, what: str) -> Record:
    return manifest.parse(content, what, Record).with_evidence(())
