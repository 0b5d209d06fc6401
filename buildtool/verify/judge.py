"""The one place that says whether a build is verified. It is pure: it reads nothing but its arguments."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal, get_args

from buildtool.coverage import report
from buildtool.coverage.report import Reach
from buildtool.errors import BuildtoolError, DiffersError, InconclusiveError
from buildtool.recipe.schema import ReachRule, Requirement
from buildtool.verify.evidence import Evidence
from buildtool.verify.results import BASIC, CaseResult, Kind, SmokeResult

Status = Literal["identical", "skipped", "unverified", "inconclusive", "differs"]  # from best to worst

_ALLOWED: dict[Requirement, tuple[Kind, ...]] = {
    "bitwise": (),
    "tokens": ("logits only",),
    "near-tie": ("logits only", "near-tie flip"),
}


@dataclass(frozen=True)
class Results:
    smoke: tuple[SmokeResult, ...] = ()
    cases: tuple[CaseResult, ...] = ()
    unchecked: tuple[str, ...] = ()  # profiles that the recipe has and no evidence covers
    reach: tuple[Reach, ...] | None = None  # of each patch in each profile; None if it was not measured
    fixes: tuple[str, ...] = ()  # patches that the reference has too, since the tree needs them to compile

    @classmethod
    def of(cls, evidence: Sequence[Evidence], unchecked: Sequence[str] = ()) -> "Results":
        cases = tuple(result for entry in evidence for result in entry.results)
        reach = _joined(entry.reach for entry in evidence)
        fixes = tuple(name for entry in evidence for name in entry.reference.fixes)
        return cls(tuple(entry.smoke for entry in evidence), cases, tuple(unchecked), reach, fixes)

    def __add__(self, other: "Results") -> "Results":
        reach = _joined((self.reach, other.reach))
        return Results(
            self.smoke + other.smoke,
            self.cases + other.cases,
            self.unchecked + other.unchecked,
            reach,
            self.fixes + other.fixes,
        )


@dataclass(frozen=True)
class Policy:
    require: Requirement = "bitwise"
    reach: ReachRule = "any"


class Cause(Enum):
    """Why results don't pass."""

    SMOKE_FAILED = auto()
    DIFFERS = auto()
    NOT_RUN = auto()  # this machine can't run the build
    INCONCLUSIVE = auto()
    UNCHECKED = auto()
    UNREACHED = auto()  # too little of a patch's code ran


@dataclass(frozen=True)
class Verdict:
    status: Status
    cause: Cause | None = None
    error: BuildtoolError | None = None  # the cause in words, with its exit code
    reach: tuple[Reach, ...] | None = None  # of each arch and patch, over all profiles
    fixes: tuple[str, ...] = ()  # patches of which it says nothing, since the reference has them too

    def __str__(self) -> str:
        return f"{self.status}; {self.reached}"

    @property
    def reached(self) -> str:
        """How much of the patches ran, and which were not compared. It is shown wherever the status is."""
        reached = report.describe(self.reach)
        if not self.fixes:
            return reached
        return (
            f"{reached}; needed to compile, so in the reference too and not compared: {', '.join(self.fixes)}"
        )

    @property
    def passed(self) -> bool:
        """Whether the build is verified. Under a weaker requirement, one that `differs` can be."""
        return self.cause is None

    @property
    def failed(self) -> bool:
        """Whether a check ran and did not pass. A build that is merely unchecked has not failed."""
        return self.cause not in (None, Cause.NOT_RUN, Cause.UNCHECKED)


@dataclass(frozen=True)
class ProofResult:
    arch: str | None
    name: str
    status: Literal["ran", "missing", "not exercised"]


def judge(results: Results, policy: Policy) -> Verdict:
    """The verdict on all the results. Their order decides only which of several equal failures is named."""
    statuses: list[Status] = [case.verdict for case in results.cases]
    reach = results.reach and report.merge(results.reach)
    fixes = tuple(dict.fromkeys(results.fixes))
    for cause, error in _objections(results, policy):
        if cause is Cause.UNCHECKED:
            return Verdict(worst([*statuses, "unverified"]), cause, error, reach, fixes)
        return Verdict(worst([*statuses, "inconclusive"]), cause, error, reach, fixes)
    return Verdict(worst(statuses), reach=reach, fixes=fixes)


def accepts(case: CaseResult, require: Requirement) -> bool:
    """Whether one case passes. A race never does, and neither does a case that compared no rows."""
    if not case.steady or not case.rows_compared or case.verdict == "inconclusive":
        return False
    if case.verdict == "differs":
        return case.reason is None and case.kind in _ALLOWED[require]
    return case.equal


def breaks(case: CaseResult, require: Requirement) -> bool:
    """Whether a case differs in a way that the requirement doesn't allow."""
    return case.verdict == "differs" and not accepts(case, require)


def reaches(reach: Reach, rule: ReachRule) -> bool:
    """Whether enough of a patch ran. Each rule asks for all that the weaker ones do."""
    if reach.needs_cuda:  # a CPU can't run all of it
        rule = "any"
    if not reach.changes_code:
        return True
    if rule == "any":
        return reach.any_ran or bool(reach.unknown and reach.lines.changed)
    if rule == "lines":
        return not reach.missed
    return reach.any_ran and not reach.in_missed_functions


def worst(statuses: Iterable[Status]) -> Status:
    return max(statuses, key=get_args(Status).index, default="unverified")


def proofs(cases: Sequence[CaseResult]) -> tuple[ProofResult, ...]:
    """For each arch and proof: `ran` if any case logged it, `missing` if one should have, else `not exercised`."""
    logged: dict[tuple[str | None, str], set[bool | None]] = {}
    for case in cases:
        for name, shown in case.proofs.items():
            logged.setdefault((case.arch, name), set()).add(shown)
    found = []
    for (arch, name), seen in logged.items():
        if True in seen:
            found.append(ProofResult(arch, name, "ran"))
        elif False in seen:
            found.append(ProofResult(arch, name, "missing"))
        else:
            found.append(ProofResult(arch, name, "not exercised"))
    return tuple(found)


def _objections(results: Results, policy: Policy) -> Iterator[tuple[Cause, BuildtoolError]]:
    """Every reason not to pass, the gravest first."""
    refused = [case for case in results.cases if not accepts(case, policy.require)]
    for smoke in results.smoke:
        if smoke.status == "failed":
            yield Cause.SMOKE_FAILED, smoke.error()
    for case in refused:
        if case.verdict == "differs":
            yield Cause.DIFFERS, _differs(case)
    for smoke in results.smoke:
        if smoke.status == "not-run":
            yield Cause.NOT_RUN, smoke.error()
    for case in refused:
        why = f"on profile {case.profile}: {(case.reason or 'its result is not whole').rstrip('.')}"
        hint = "Nothing is proven until both arms give steady rows; see docs/parity.md."
        yield Cause.INCONCLUSIVE, InconclusiveError(f"Parity is inconclusive {why}.", hint)
    for proof in proofs(results.cases):
        if proof.status == "missing":
            why = f"no server logged the line that shows that {proof.name} ran"
            hint = "Add a profile whose model and flags reach that code."
            yield Cause.INCONCLUSIVE, InconclusiveError(f"Parity is inconclusive: {why}.", hint)
    compared = {(case.arch, case.profile) for case in results.cases}
    only_smoked = [
        str(smoke.profile) for smoke in results.smoke if (smoke.arch, smoke.profile) not in compared
    ]
    if (unchecked := [*results.unchecked, *only_smoked]) or not compared:
        where = f" on profile {', '.join(unchecked)}" if unchecked else ""
        message = f"It has not been compared with its reference{where}."
        yield Cause.UNCHECKED, InconclusiveError(message, "`buildtool verify` does that.")
    for reach in report.merge(results.reach or ()):
        if not reaches(reach, policy.reach):
            yield Cause.UNREACHED, _unreached(reach, policy.reach)


def _joined(parts: Iterable[tuple[Reach, ...] | None]) -> tuple[Reach, ...] | None:
    measured = [part for part in parts if part is not None]
    return sum(measured, ()) if measured else None


def _unreached(reach: Reach, rule: ReachRule) -> InconclusiveError:
    if reach.unknown and reach.lines.changed:
        return InconclusiveError(
            f"Parity is inconclusive: which lines of {reach.patch} ran can't be told, since {reach.unknown}.",
            "Build with gcc, or set verify.reach to any.",
        )
    lacking = reach.missed if rule == "lines" else reach.in_missed_functions or reach.missed
    hint = f"Add {lacking[0].remedy}, or a variant that switches it on."
    if reach.at_least:
        hint += " Counting also stopped early; a larger --budget lets it finish."
    if not reach.any_ran:
        why = f"none of the code that {reach.patch} changes ran, such as {lacking[0]}"
        return InconclusiveError(f"Parity is inconclusive: {why}.", hint)
    why = f"verify.reach is {rule}, and of {reach.patch} {lacking[0]} did not run"
    return InconclusiveError(f"Parity is inconclusive: {why}.", f"{hint} Or ask for less with --reach.")


def _differs(case: CaseResult) -> DiffersError:
    where = f"profile {case.profile} {case.variant_name}".strip()
    differing = [each.name for each in case.cases if each.verdict == "differs"]
    if differing and BASIC not in differing:
        where += f", in the scenario '{differing[0]}'"
    message = f"The build differs from its reference on {where}: {case.reason or case.kind}."
    if case.culprit:
        message += f" The culprit is {case.culprit}."
    if case.raced:
        return DiffersError(message, "Find the race. No setting of verify.require lets one pass.")
    what = "that patch" if case.culprit else "the cause"
    return DiffersError(message, f"Mend {what}, or relax verify.require if other bits will do.")
