"""The one place that says whether a build is verified. It is pure: it reads nothing but its arguments."""

import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Literal, get_args

from buildtool.coverage import report
from buildtool.coverage.report import Missed, Reach
from buildtool.errors import BuildtoolError, DiffersError, InconclusiveError
from buildtool.recipe.schema import ReachRule, Requirement
from buildtool.verify import upgrade
from buildtool.verify.evidence import Evidence
from buildtool.verify.results import BASIC, CaseResult, Kind, PlanSummary, SmokeResult
from buildtool.verify.scope import Scope, measure_scope

Status = Literal["identical", "skipped", "unverified", "inconclusive", "differs"]  # from best to worst

_CARRY_ON = "Run the command again, and it carries on from here. Without --budget and verify.budget it runs to the end."
_ALLOWED: dict[Requirement, tuple[Kind, ...]] = {
    "bitwise": (),
    "tokens": ("logits only",),
    "near-tie": ("logits only", "near-tie flip"),
}


@dataclass(frozen=True)
class KnownDifference:
    """A difference or a race that some check of this build has recorded."""

    result: CaseResult
    description: str  # the end of the sentence "an earlier check saw this build …"
    files: str  # that record it, as a pattern for the shell


@dataclass(frozen=True)
class Results:
    """All that a verdict is made from."""

    smoke: tuple[SmokeResult, ...] = ()
    cases: tuple[CaseResult, ...] = ()
    unchecked: tuple[str, ...] = ()  # profiles that the recipe has and no evidence covers
    reach: tuple[Reach, ...] | None = None  # of each patch in each profile; None if it was not measured
    fixes: tuple[str, ...] = ()  # patches that the reference has too, since the tree needs them to compile
    plans: tuple[PlanSummary, ...] = ()  # every case of each must be completed, or not apply
    completed: frozenset[str] = frozenset()  # the ids of the cases that ran to their end
    known: tuple[KnownDifference, ...] = ()

    @classmethod
    def of(cls, evidence: Sequence[Evidence], unchecked: Sequence[str] = ()) -> "Results":
        upgraded = upgrade.plans_of_format_1(evidence)
        completed = [case for entry in evidence for case in entry.completed]
        completed += [case for plan in upgraded for case in plan.planned]
        return cls(
            smoke=tuple(entry.smoke for entry in evidence),
            cases=tuple(result for entry in evidence for result in entry.results),
            unchecked=tuple(unchecked),
            reach=_joined(entry.reach for entry in evidence),
            fixes=tuple(name for entry in evidence for name in entry.reference.fixes),
            plans=(*(entry.plan for entry in evidence if entry.plan), *upgraded),
            completed=frozenset(completed),
        )

    def __add__(self, other: "Results") -> "Results":
        return Results(
            smoke=self.smoke + other.smoke,
            cases=self.cases + other.cases,
            unchecked=self.unchecked + other.unchecked,
            reach=_joined((self.reach, other.reach)),
            fixes=self.fixes + other.fixes,
            plans=self.plans + other.plans,
            completed=self.completed | other.completed,
            known=self.known + other.known,
        )

    @property
    def covered(self) -> frozenset[str]:
        """The ids of the cases that were completed, or seen not to apply."""
        return self.completed.union(*(plan.not_applicable for plan in self.plans))

    def of_profile(self, name: str) -> "Results":
        """Return the results of one profile, with what holds of the build as a whole."""
        return replace(
            self,
            smoke=tuple(smoke for smoke in self.smoke if smoke.profile in (name, None)),
            cases=tuple(case for case in self.cases if case.profile == name),
            unchecked=tuple(profile for profile in self.unchecked if profile == name),
            known=tuple(known for known in self.known if known.result.profile == name),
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
    UNFINISHED = auto()  # a case of the plan was not run
    UNCHECKED = auto()
    UNREACHED = auto()  # too little of a patch's code ran


@dataclass(frozen=True)
class Verdict:
    status: Status
    cause: Cause | None = None
    error: BuildtoolError | None = None  # the cause in words, with its exit code
    reach: tuple[Reach, ...] | None = None  # of each arch and patch, over all profiles
    fixes: tuple[str, ...] = ()  # patches of which it says nothing, since the reference has them too
    scope: Scope = field(default_factory=Scope)
    profiles: dict[str, Status] = field(default_factory=dict)  # the status of each

    def __str__(self) -> str:
        return f"{self.status}; {self.reached}"

    @property
    def reached(self) -> str:
        """How much of the patches and of the plan ran, and what was left out. It is shown wherever the status is."""
        clauses = [report.describe(self.reach)]
        if self.fixes:
            fixes = ", ".join(self.fixes)
            clauses.append(f"needed to compile, so in the reference too and not compared: {fixes}")
        return "; ".join([*clauses, *self.scope.describe()])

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
    """Return the verdict on all the results. Their order decides only which of several equal failures is named."""
    status, cause, error = _decide(results, policy)
    not_run = [
        f"arch {smoke.arch}, which was not run" for smoke in results.smoke if smoke.status == "not-run"
    ]
    names = [
        *(smoke.profile for smoke in results.smoke if smoke.profile),
        *(known.result.profile for known in results.known),
        *results.unchecked,
    ]
    return Verdict(
        status=status,
        cause=cause,
        error=error,
        reach=results.reach and report.merge(results.reach),
        fixes=tuple(dict.fromkeys(results.fixes)),
        scope=measure_scope(results.plans, results.completed, not_run),
        profiles={name: _decide(results.of_profile(name), policy)[0] for name in dict.fromkeys(names)},
    )


def _decide(results: Results, policy: Policy) -> tuple[Status, Cause | None, BuildtoolError | None]:
    """Return the status, and the gravest reason not to pass if there is one."""
    statuses: list[Status] = [case.verdict for case in results.cases]
    statuses += [known.result.verdict for known in results.known]
    for cause, error in _objections(results, policy):
        statuses.append("unverified" if cause is Cause.UNCHECKED else "inconclusive")
        return worst(statuses), cause, error
    return worst(statuses), None, None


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
    for known in results.known:
        if breaks(known.result, policy.require):
            yield Cause.DIFFERS, _known_to_differ(known)
    for smoke in results.smoke:
        if smoke.status == "not-run":
            yield Cause.NOT_RUN, smoke.error()
    for case in refused:
        why = f"on profile {case.profile}: {(case.reason or 'its result is not whole').rstrip('.')}"
        hint = "Nothing is proven until both arms give steady rows; see docs/parity.md."
        yield Cause.INCONCLUSIVE, InconclusiveError(f"Parity is inconclusive {why}.", hint)
    planned = {case for plan in results.plans for case in plan.planned}
    if left := planned - results.covered:
        message = f"Parity is inconclusive: {len(left):,} of {len(planned):,} planned cases were not run."
        yield Cause.UNFINISHED, InconclusiveError(message, _CARRY_ON)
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
            yield Cause.UNREACHED, _unreached(reach, policy.reach, results.plans)


def _joined(parts: Iterable[tuple[Reach, ...] | None]) -> tuple[Reach, ...] | None:
    measured = [part for part in parts if part is not None]
    return sum(measured, ()) if measured else None


def _unreached(reach: Reach, rule: ReachRule, plans: Sequence[PlanSummary]) -> InconclusiveError:
    if reach.unknown and reach.lines.changed:
        return InconclusiveError(
            f"Parity is inconclusive: which lines of {reach.patch} ran can't be told, since {reach.unknown}.",
            "Build with gcc, or run the command again with `--reach any`.",
        )
    lacking = reach.missed if rule == "lines" else reach.in_missed_functions or reach.missed
    hint = _how_to_reach(reach, lacking[0], plans)
    if not reach.any_ran:
        why = f"none of the code that {reach.patch} changes ran, such as {lacking[0]}"
        return InconclusiveError(f"Parity is inconclusive: {why}.", hint)
    why = f"verify.reach is {rule}, and of {reach.patch} {lacking[0]} did not run"
    return InconclusiveError(f"Parity is inconclusive: {why}.", f"{hint} To ask for less, add `--reach any`.")


def _how_to_reach(reach: Reach, missed: Missed, plans: Sequence[PlanSummary]) -> str:
    """Return the next thing to try in order to run some changed code."""
    remedy = f"Add {missed.remedy} to the recipe, or a variant that switches it on."
    if reach.at_least and not reach.needs_cuda:
        return f"The deadline stopped the counting of lines. {_CARRY_ON}"
    if switches := sorted({name for plan in plans for name in plan.untried_switches if name.isidentifier()}):
        variant = shlex.quote(" ".join(f"{name}=1" for name in switches))
        return f"No case set what the patches read with getenv, so try the command with `--variant {variant}`. {remedy}"
    if plans and all(plan.quick or not plan.whole_recipe for plan in plans):
        return (
            f"The full plan may reach it: run the command without --quick, --profile and --target. {remedy}"
        )
    return remedy


def _known_to_differ(known: KnownDifference) -> DiffersError:
    return DiffersError(
        f"The verdict is differs, since an earlier check saw this build {known.description}.",
        "Fix the cause. If the machine was at fault, the record is removed when `buildtool verify` "
        f"repeats that case and the outputs match, or by deleting {known.files}.",
    )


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
    return DiffersError(
        message, f"Fix {what}. To accept different logits with equal tokens, pass --require tokens."
    )
