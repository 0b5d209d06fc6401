"""Properties of `judge`, over seeded random results. Fields are drawn apart, so most cases contradict themselves."""

from hypothesis import given, seed, settings
from hypothesis import strategies as st

from buildtool.changes.change_set import (
    ChangedLine,
    CounterRequirement,
    Coverage,
    CoverageCondition,
    Kernel,
    PatchCoveragePlan,
)
from buildtool.coverage.coverage_report import PatchCoverage
from buildtool.verify.judge import CheckResults, VerdictCause, VerdictPolicy, judge
from buildtool.verify.result_types import CaseResult, RowDifference, SmokeResult, TokenDifference

ROW = RowDifference("prose", "target", 0, 0, 1, (1, 1))
FLIP = TokenDifference("prose", 3, (1, 2), near_tie=True)
CLEAN = CaseResult(
    arch="cpu",
    profile="a",
    variant={},
    verdict="identical",
    reason=None,
    steady=True,
    tokens_equal=True,
    text_equal=True,
    drafted_equal=True,
    rows_compared=160,
    rows_differing=0,
)
# Each is enough, by itself, for a case not to be identical.
DIFFERENCES = [
    {"verdict": "differs"},
    {"kind": "logits only"},
    {"rows_differing": 1},
    {"first_row": ROW},
    {"flips": (FLIP,)},
    {"tokens_equal": False},
    {"text_equal": False},
    {"drafted_equal": False},
]
RACES = [{"steady": False}]
NOTHING_COMPARED = [{"rows_compared": 0}, {"steady": None}, {"verdict": "inconclusive"}]

POLICIES = st.builds(VerdictPolicy, st.sampled_from(["bitwise", "tokens", "near-tie"]))
PLACES = {"arch": st.sampled_from(["cpu", "86"]), "profile": st.sampled_from("ab")}
SMOKE = st.builds(SmokeResult, **PLACES, status=st.sampled_from(["passed", "passed", "failed", "not-run"]))
CLEAN_CASES = st.builds(CLEAN.replace, **PLACES, verdict=st.sampled_from(["identical", "skipped"]))
ANY_CASES = st.builds(
    CLEAN.replace,
    **PLACES,
    verdict=st.sampled_from(["identical", "skipped", "inconclusive", "differs"]),
    passed=st.booleans(),
    kind=st.sampled_from([None, "logits only", "near-tie flip", "diverged"]),
    reason=st.sampled_from([None, "a reason"]),
    steady=st.sampled_from([True, True, False, None]),
    rows_compared=st.sampled_from([0, 160, 160]),
    proofs=st.dictionaries(st.just("a.patch"), st.sampled_from([True, False, None])),
)
CASES = st.one_of(st.lists(CLEAN_CASES, max_size=6), st.lists(st.one_of(CLEAN_CASES, ANY_CASES), max_size=6))


def seeded(test):
    return seed(9)(settings(max_examples=300, deadline=None, database=None)(test))


def shuffled(cases, random, smoke=()):
    return CheckResults(tuple(random.sample(smoke, len(smoke))), tuple(random.sample(cases, len(cases))))


@seeded
@given(CASES, CLEAN_CASES, st.sampled_from(DIFFERENCES), st.randoms())
def test_a_difference_never_passes_as_bitwise(others, case, fault, random):
    verdict = judge(shuffled([*others, case.replace(passed=True, **fault)], random), VerdictPolicy("bitwise"))
    assert not verdict.passed
    assert verdict.status in ("differs", "inconclusive")


@seeded
@given(
    CASES,
    st.one_of(CLEAN_CASES, ANY_CASES),
    st.sampled_from(RACES + NOTHING_COMPARED),
    POLICIES,
    st.randoms(),
)
def test_a_race_or_an_empty_case_passes_under_no_policy(others, case, fault, policy, random):
    verdict = judge(shuffled([*others, case.replace(passed=True, **fault)], random), policy)
    assert not verdict.passed
    assert verdict.error.exit_code in (7, 8)


@seeded
@given(CASES, CLEAN_CASES, st.sampled_from(DIFFERENCES), POLICIES, st.randoms())
def test_a_difference_is_never_called_identical(others, case, fault, policy, random):
    assert judge(shuffled([*others, case.replace(**fault)], random), policy).status not in (
        "identical",
        "skipped",
    )


@seeded
@given(st.lists(SMOKE, max_size=4), POLICIES)
def test_nothing_passes_without_a_case(smoke, policy):
    assert not judge(CheckResults(tuple(smoke)), policy).passed


@seeded
@given(CASES, st.lists(SMOKE, max_size=3), POLICIES, st.randoms())
def test_the_order_changes_nothing(cases, smoke, policy, random):
    first, second = (judge(shuffled(cases, random, smoke), policy) for _ in range(2))
    assert (first.status, first.cause) == (second.status, second.cause)


@seeded
@given(st.lists(CLEAN_CASES, min_size=1, max_size=6), POLICIES)
def test_clean_cases_pass_unless_a_profile_is_left_out(cases, policy):
    smoke = tuple(SmokeResult(arch=case.arch, profile=case.profile, status="passed") for case in cases)
    assert judge(CheckResults(smoke, tuple(cases)), policy).passed
    only_smoked = SmokeResult(arch="cpu", profile="c", status="passed")
    for results in (
        CheckResults((*smoke, only_smoked), tuple(cases)),
        CheckResults(smoke, tuple(cases), ("c",)),
    ):
        verdict = judge(results, policy)
        assert (verdict.status, verdict.cause, verdict.failed) == (
            "unverified",
            VerdictCause.UNCHECKED,
            False,
        )


def test_a_proof_that_one_profile_logs_counts_for_every_profile():
    def judge_proof(**was_logged_by_profile):
        smoke = [SmokeResult(arch="cpu", profile=name, status="passed") for name in was_logged_by_profile]
        cases = [
            CLEAN.replace(profile=name, proofs={"experts.patch": was_logged})
            for name, was_logged in was_logged_by_profile.items()
        ]
        verdict = judge(CheckResults(tuple(smoke), tuple(cases)), VerdictPolicy())
        return verdict.status, verdict.profiles

    assert judge_proof(dense=False, experts=True) == (
        "identical",
        {"dense": "identical", "experts": "identical"},
    )
    assert judge_proof(dense=None, experts=False) == (
        "inconclusive",
        {"dense": "inconclusive", "experts": "inconclusive"},
    )


def test_what_each_requirement_allows():
    def passes(kind, require, **more):
        case = CLEAN.replace(verdict="differs", kind=kind, rows_differing=1, **more)
        return judge(CheckResults(cases=(case,)), VerdictPolicy(require)).passed

    kinds = ("logits only", "near-tie flip", "diverged")
    assert [passes(kind, "tokens") for kind in kinds] == [True, False, False]
    assert [passes(kind, "near-tie") for kind in kinds] == [True, True, False]
    assert not passes("logits only", "near-tie", reason="the logits are NaN")


RULES = ("any", "functions", "lines")
WITNESSES = [CoverageCondition("a.c", (line,), CounterRequirement.LINE) for line in range(1, 6)]
PIECES = st.builds(
    lambda line, seen: ChangedLine("a.c", line, [None, "f", "f", "g"][line - 1], frozenset(seen)),
    st.integers(1, 4),
    st.lists(st.sampled_from(WITNESSES), max_size=2),
)
KERNELS = st.lists(st.sampled_from([Kernel("k", "k"), Kernel("l", "l")]), unique=True)
CHANGES = st.builds(
    PatchCoveragePlan, st.just("a.patch"), st.lists(PIECES, max_size=4).map(tuple), KERNELS.map(tuple)
)
TRACES = st.lists(
    st.builds(Coverage, st.frozensets(st.sampled_from(WITNESSES)), st.frozensets(st.sampled_from("kl"))),
    min_size=1,
    max_size=3,
)


def judged(change, traces, rule):
    """The verdict on clean cases, of which each profile reached one of the traces."""
    reach = tuple(PatchCoverage.from_trace("cpu", change, trace) for trace in traces)
    return judge(CheckResults(cases=(CLEAN,), reach=reach), VerdictPolicy(reach=rule))


@seeded
@given(CHANGES, TRACES, st.sampled_from(RULES))
def test_a_pass_means_that_what_the_rule_asks_for_ran(change, traces, rule):
    whole, verdict = sum(traces, Coverage()), judged(change, traces, rule)
    ran = [whole.has_run(place) for place in change.places]
    launched = [kernel.symbol in whole.kernels for kernel in change.kernels]
    if not verdict.passed:
        assert (verdict.status, verdict.cause, verdict.error.exit_code) == (
            "inconclusive",
            VerdictCause.UNREACHED,
            8,
        )
        assert len(traces) > 1 or not all(ran + launched)
        return
    unfinished = {place.line for place in change.places if not whole.has_run(place)}
    assert any(launched) or {place.line for place in change.places} - unfinished or not (ran + launched)
    if rule != "any":
        assert all(launched)
        assert {place.function for place in change.places} == {
            place.function for place in change.places if place.line not in unfinished
        }
    if rule == "lines":
        assert all(ran)


def test_evidence_from_before_reach_was_measured_still_passes_and_says_so():
    old = CheckResults(cases=(CLEAN,))
    assert str(judge(old, VerdictPolicy(reach="lines"))) == "identical; reach was not measured"
    attached = PatchCoverage.from_trace(
        None, PatchCoveragePlan("all changes", unknown="it was built elsewhere"), Coverage()
    )
    assert judge(old + CheckResults(cases=(CLEAN,), reach=(attached,)), VerdictPolicy(reach="lines")).passed


@seeded
@given(CHANGES, TRACES, TRACES, st.randoms())
def test_more_runs_and_a_weaker_rule_never_lose_a_pass(change, traces, more, random):
    passes = [judged(change, traces, rule).passed for rule in RULES]
    assert passes == sorted(passes, reverse=True)
    both = random.sample(traces + more, len(traces + more))
    assert all(
        judged(change, both, rule).passed for rule, passed in zip(RULES, passes, strict=True) if passed
    )
