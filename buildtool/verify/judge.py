"""The judge is the one place that says whether a build is verified. It reads nothing but its arguments."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Literal, NamedTuple, Self, get_args

from buildtool.coverage import coverage_report
from buildtool.coverage.coverage_report import PatchCoverage
from buildtool.errors import BuildtoolError
from buildtool.recipe import cuda_arch
from buildtool.recipe.schema import ReachRule, Requirement
from buildtool.server.hold import CANNOT_HOLD
from buildtool.verify.reporting import verdict_errors
from buildtool.verify.reporting.scope import CheckedScope, measure_scope
from buildtool.verify.result_types import CaseResult, DifferenceKind, PlanSummary, SmokeResult
from buildtool.verify.storage.evidence import Evidence
from buildtool.verify.storage.evidence_upgrade import plans_of_format_1

# The statuses are in order from the best to the worst.
VerdictStatus = Literal["identical", "skipped", "unverified", "inconclusive", "differs"]

_ALLOWED_DIFFERENCES: dict[Requirement, tuple[DifferenceKind, ...]] = {
    "bitwise": (),
    "tokens": ("logits only",),
    "near-tie": ("logits only", "near-tie flip"),
}


@dataclass(frozen=True)
class KnownDifference:
    """A difference or a race that some check of the build has recorded."""

    result: CaseResult
    # The description completes the sentence "an earlier check saw this build …".
    description: str
    # A shell pattern for the files that record the difference.
    files: str


@dataclass(frozen=True)
class CheckResults:
    """Everything that a verdict is made from. Two of them can be added with `+`."""

    smoke: tuple[SmokeResult, ...] = ()
    cases: tuple[CaseResult, ...] = ()
    # The profiles that the recipe has and that no evidence covers.
    unchecked: tuple[str, ...] = ()
    # How much of each patch ran in each profile, or None if that was not measured.
    reach: tuple[PatchCoverage, ...] | None = None
    # The patches that the reference has too, since the tree needs them to compile.
    fixes: tuple[str, ...] = ()
    # Every case of each plan must be completed, or be seen not to apply.
    plans: tuple[PlanSummary, ...] = ()
    # The ids of the cases that ran to their end.
    completed: frozenset[str] = frozenset()
    # The stored differences and races that count against the build.
    known: tuple[KnownDifference, ...] = ()
    # What is not checked, besides what the plans leave out. It is named, and doesn't fail the build.
    left_out: tuple[str, ...] = ()

    @classmethod
    def from_evidence(cls, evidence: Sequence[Evidence], unchecked: Sequence[str] = ()) -> Self:
        """Return the results that some evidence holds, with the names of the profiles that it doesn't cover."""
        case_results: list[CaseResult] = []
        fixes: list[str] = []
        plans: list[PlanSummary] = []
        completed: set[str] = set()
        for entry in evidence:
            case_results.extend(entry.results)
            fixes.extend(entry.reference.fixes)
            completed.update(entry.completed)
            if entry.plan:
                plans.append(entry.plan)

        # Evidence of format 1 has no plan, so it gets a plan of exactly the cases that it completed.
        for plan in plans_of_format_1(evidence):
            plans.append(plan)
            completed.update(plan.planned)
        return cls(
            smoke=tuple(entry.smoke for entry in evidence),
            cases=tuple(case_results),
            unchecked=tuple(unchecked),
            reach=_concatenate_reach(entry.reach for entry in evidence),
            fixes=tuple(fixes),
            plans=tuple(plans),
            completed=frozenset(completed),
        )

    def __add__(self, other: Self) -> Self:
        return type(self)(
            smoke=self.smoke + other.smoke,
            cases=self.cases + other.cases,
            unchecked=self.unchecked + other.unchecked,
            reach=_concatenate_reach((self.reach, other.reach)),
            fixes=self.fixes + other.fixes,
            plans=self.plans + other.plans,
            completed=self.completed | other.completed,
            known=self.known + other.known,
            left_out=self.left_out + other.left_out,
        )

    @property
    def covered(self) -> frozenset[str]:
        """Return the ids of the cases that were completed, or seen not to apply."""
        case_ids = set(self.completed)
        for plan in self.plans:
            case_ids.update(plan.not_applicable)
        return frozenset(case_ids)

    def only_profile(self, name: str) -> Self:
        """Return the results of one profile, together with what holds of the build as a whole."""
        return replace(
            self,
            smoke=tuple(smoke for smoke in self.smoke if smoke.profile in (name, None)),
            cases=tuple(result for result in self.cases if result.profile == name),
            unchecked=tuple(profile for profile in self.unchecked if profile == name),
            known=tuple(difference for difference in self.known if difference.result.profile == name),
        )


@dataclass(frozen=True)
class VerdictPolicy:
    """How alike the outputs must be, and how much of each patch must have run."""

    require: Requirement = "bitwise"
    reach: ReachRule = "any"


class VerdictCause(Enum):
    """The reasons why results may not pass."""

    SMOKE_FAILED = auto()
    DIFFERS = auto()
    # This machine can't run the build.
    NOT_RUN = auto()
    INCONCLUSIVE = auto()
    # A case of the plan was not run.
    UNFINISHED = auto()
    # A profile, or the whole build, was never compared with the reference.
    UNCHECKED = auto()
    # Too little of a patch's code ran.
    UNREACHED = auto()


@dataclass(frozen=True)
class Verdict:
    """Whether a build is verified, why not, and how much was checked."""

    status: VerdictStatus
    cause: VerdictCause | None = None
    # The error puts the cause in words, and has its exit code.
    error: BuildtoolError | None = None
    # How much of each patch ran on each arch, over all profiles.
    reach: tuple[PatchCoverage, ...] | None = None
    # The verdict says nothing about these patches, since the reference has them too.
    fixes: tuple[str, ...] = ()
    scope: CheckedScope = field(default_factory=CheckedScope)
    # The status of each profile, by its name.
    profiles: dict[str, VerdictStatus] = field(default_factory=dict)
    # A clause for each build that only took another card's code paths, through --as-card.
    imitations: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.status}; {self.reached}"

    @property
    def reached(self) -> str:
        """Return, in words, how much of the patches and of the plan ran, and what was left out.

        This text is shown wherever the status is.
        """
        clauses = [*self.imitations, coverage_report.describe_coverage(self.reach)]
        if self.fixes:
            fixes = ", ".join(self.fixes)
            clauses.append(f"needed to compile, so in the reference too and not compared: {fixes}")
        clauses += self.scope.describe()
        return "; ".join(clauses)

    @property
    def passed(self) -> bool:
        """Return whether the build is verified. Under a weaker requirement, a build that `differs` can be."""
        return self.cause is None

    @property
    def failed(self) -> bool:
        """Return whether a check ran and did not pass, even if only because it was inconclusive or unfinished.

        A build that can't run here, or that was never compared, has neither passed nor failed.
        """
        return self.cause not in (None, VerdictCause.NOT_RUN, VerdictCause.UNCHECKED)


@dataclass(frozen=True)
class ProofResult:
    """Whether any server of an arch logged the line which shows that some patched code ran."""

    arch: str | None
    name: str
    status: Literal["ran", "missing", "not exercised"]


class _Objection(NamedTuple):
    """One reason why results don't pass."""

    cause: VerdictCause
    error: BuildtoolError


def judge(results: CheckResults, policy: VerdictPolicy) -> Verdict:
    """Return the verdict on all the results. Their order decides only which of several equal failures is named."""
    # A patch's proof holds of the whole build, since a profile may have no use for the patch.
    proofs = summarize_proofs(results.cases)
    status, objection = _decide(results, proofs, policy)

    profile_statuses: dict[str, VerdictStatus] = {}
    for name in _profile_names(results):
        profile_statuses[name], _ = _decide(results.only_profile(name), proofs, policy)

    arches_not_run = []
    for smoke in results.smoke:
        if smoke.status == "not-run":
            arches_not_run.append(f"arch {smoke.arch}, which was not run")
    also_left_out = [*results.left_out, *arches_not_run, *_omitted_overlaps(results)]
    return Verdict(
        status=status,
        cause=objection.cause if objection else None,
        error=objection.error if objection else None,
        reach=None if results.reach is None else coverage_report.merge_coverage(results.reach),
        fixes=tuple(dict.fromkeys(results.fixes)),
        scope=measure_scope(results.plans, results.completed, also_left_out),
        profiles=profile_statuses,
        imitations=tuple(cuda_arch.describe_imitations(_arch_names(results))),
    )


def accepts_result(result: CaseResult, require: Requirement) -> bool:
    """Return whether a result is equal, or differs only in a way that the requirement allows.

    A race never passes, and neither does an inconclusive result or one that compared no rows.
    """
    if not result.steady or not result.rows_compared or result.verdict == "inconclusive":
        return False
    if result.verdict == "differs":
        # A difference has a reason only if its size could not be measured, and then no requirement allows it.
        return result.reason is None and result.kind in _ALLOWED_DIFFERENCES[require]
    return result.is_equal


def breaks_requirement(result: CaseResult, require: Requirement) -> bool:
    """Return whether a result differs in a way that the requirement doesn't allow."""
    return result.verdict == "differs" and not accepts_result(result, require)


def meets_reach_rule(reach: PatchCoverage, rule: ReachRule) -> bool:
    """Return whether enough of a patch ran.

    The rule `any` asks for one changed line or kernel, unless the patch's lines could not be counted. `functions`
    asks for some of each changed function and kernel template, and `lines` for every changed line and kernel. A
    patch that changes no code meets every rule.
    """
    # A CPU build can't run all of a patch that is meant for CUDA.
    if reach.needs_cuda:
        rule = "any"
    if not reach.changes_code:
        return True
    if rule == "any":
        has_uncountable_lines = bool(reach.unknown and reach.lines.changed)
        return reach.any_ran or has_uncountable_lines
    if rule == "lines":
        return not reach.missed
    return reach.any_ran and not reach.in_missed_functions


def worst_status(statuses: Iterable[VerdictStatus]) -> VerdictStatus:
    """Return the worst of some statuses, or `unverified` if there are none."""
    return max(statuses, key=get_args(VerdictStatus).index, default="unverified")


def summarize_proofs(results: Sequence[CaseResult]) -> tuple[ProofResult, ...]:
    """Return the status of each proof on each arch.

    A proof is `ran` if any server logged its line, `missing` if a server should have, and else `not exercised`.
    """
    sightings_by_proof: dict[tuple[str | None, str], set[bool | None]] = {}
    for result in results:
        for name, was_logged in result.proofs.items():
            sightings_by_proof.setdefault((result.arch, name), set()).add(was_logged)

    proof_results = []
    for (arch, name), sightings in sightings_by_proof.items():
        if True in sightings:
            proof_results.append(ProofResult(arch, name, "ran"))
        elif False in sightings:
            proof_results.append(ProofResult(arch, name, "missing"))
        else:
            proof_results.append(ProofResult(arch, name, "not exercised"))
    return tuple(proof_results)


def _omitted_overlaps(results: CheckResults) -> list[str]:
    """Return the words that name the overlapping requests as left out, if the tap could not hold some server."""
    profile_names = []
    for result in results.cases:
        if any(case.reason and case.reason.startswith(CANNOT_HOLD) for case in result.cases):
            profile_names.append(result.profile)
    if not profile_names:
        return []
    return [f"overlapping requests on {', '.join(dict.fromkeys(profile_names))}, since {CANNOT_HOLD}"]


def _arch_names(results: CheckResults) -> list[str | None]:
    """Return the arch of everything that the results hold, with repeats."""
    names = [smoke.arch for smoke in results.smoke]
    names += [plan.arch for plan in results.plans]
    names += [result.arch for result in results.cases]
    names += [difference.result.arch for difference in results.known]
    return names


def _profile_names(results: CheckResults) -> list[str]:
    """Return the name of each profile that was run, is known to differ or is unchecked."""
    names = [smoke.profile for smoke in results.smoke if smoke.profile]
    names += [difference.result.profile for difference in results.known]
    names += results.unchecked
    return list(dict.fromkeys(names))


def _decide(
    results: CheckResults, proofs: Sequence[ProofResult], policy: VerdictPolicy
) -> tuple[VerdictStatus, _Objection | None]:
    """Return the status, and the gravest reason not to pass if there is any."""
    statuses: list[VerdictStatus] = [result.verdict for result in results.cases]
    statuses += [difference.result.verdict for difference in results.known]
    objection = next(_objections(results, proofs, policy), None)
    if objection is not None:
        statuses.append("unverified" if objection.cause is VerdictCause.UNCHECKED else "inconclusive")
    return worst_status(statuses), objection


def _objections(
    results: CheckResults, proofs: Sequence[ProofResult], policy: VerdictPolicy
) -> Iterator[_Objection]:
    """Yield every reason not to pass, the gravest first."""
    yield from _failures(results, policy.require)
    yield from _gaps(results, proofs, policy)


def _failures(results: CheckResults, require: Requirement) -> Iterator[_Objection]:
    """Yield an objection for each thing that was seen to be wrong with the build, the gravest first."""
    for smoke in results.smoke:
        if smoke.status == "failed":
            yield _Objection(VerdictCause.SMOKE_FAILED, smoke.as_error())

    for result in results.cases:
        if breaks_requirement(result, require):
            yield _Objection(VerdictCause.DIFFERS, verdict_errors.difference_error(result))

    for difference in results.known:
        if breaks_requirement(difference.result, require):
            error = verdict_errors.known_difference_error(difference.description, difference.files)
            yield _Objection(VerdictCause.DIFFERS, error)


def _gaps(
    results: CheckResults, proofs: Sequence[ProofResult], policy: VerdictPolicy
) -> Iterator[_Objection]:
    """Yield an objection for each thing that the results leave unproven, the gravest first."""
    for smoke in results.smoke:
        if smoke.status == "not-run":
            yield _Objection(VerdictCause.NOT_RUN, smoke.as_error())

    for result in results.cases:
        if not accepts_result(result, policy.require):
            yield _Objection(VerdictCause.INCONCLUSIVE, verdict_errors.inconclusive_result_error(result))

    planned_ids: set[str] = set()
    for plan in results.plans:
        planned_ids.update(plan.planned)
    ids_not_run = planned_ids - results.covered
    if ids_not_run:
        error = verdict_errors.unfinished_plan_error(len(ids_not_run), len(planned_ids))
        yield _Objection(VerdictCause.UNFINISHED, error)

    for proof in proofs:
        if proof.status == "missing":
            yield _Objection(VerdictCause.INCONCLUSIVE, verdict_errors.missing_proof_error(proof.name))

    uncompared_profiles = _uncompared_profiles(results)
    if uncompared_profiles or not results.cases:
        yield _Objection(VerdictCause.UNCHECKED, verdict_errors.not_compared_error(uncompared_profiles))

    for reach in coverage_report.merge_coverage(results.reach or ()):
        if not meets_reach_rule(reach, policy.reach):
            error = verdict_errors.unreached_code_error(reach, policy.reach, results.plans)
            yield _Objection(VerdictCause.UNREACHED, error)


def _uncompared_profiles(results: CheckResults) -> list[str]:
    """Return the names of the profiles that were never run, or that had only a smoke test on some arch."""
    compared = {(result.arch, result.profile) for result in results.cases}
    names = list(results.unchecked)
    for smoke in results.smoke:
        if (smoke.arch, smoke.profile) not in compared:
            names.append(str(smoke.profile))
    return names


def _concatenate_reach(
    measurements: Iterable[tuple[PatchCoverage, ...] | None],
) -> tuple[PatchCoverage, ...] | None:
    """Return the entries of all measurements in one tuple, or None if nothing was measured."""
    measured = [measurement for measurement in measurements if measurement is not None]
    if not measured:
        return None
    return sum(measured, ())
