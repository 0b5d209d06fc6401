"""The plan as a pure function, and the judge's demand that all of it runs. No server is started here."""

from dataclasses import replace

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from buildtool.changes.affected import AffectedParts
from buildtool.recipe.schema import Verify
from buildtool.recipe.serverflags import ServerFlags
from buildtool.verify.judge import CheckResults, VerdictCause, VerdictPolicy, judge
from buildtool.verify.measure_coverage import _counting_priority
from buildtool.verify.plan.make import PlanRequest, make_plan
from buildtool.verify.plan.profile_check import ProfileCheck, ProfileOutline
from buildtool.verify.result_types import CaseResult

EQUAL = CaseResult(
    arch="cpu",
    profile="p",
    variant={},
    verdict="identical",
    reason=None,
    steady=True,
    tokens_equal=True,
    text_equal=True,
    drafted_equal=True,
    rows_compared=160,
)


def check(name="p", args="-c 2048", contents=("model",), types=(), **verify):
    flags = ServerFlags.parse(args.split())
    outline = ProfileOutline(name, flags, False, contents, tensor_types=frozenset(types))
    return ProfileCheck(outline, None, Verify.model_validate(verify), "why")


def plan_of(*checks, **more):
    return make_plan(PlanRequest("cpu", checks, whole_recipe=True, **more))


def ids(plan):
    return {case.name: case.id for case in plan.cases}


def test_the_deadline_and_the_folder_of_a_file_change_no_case():
    one = plan_of(check(args="-c 2048 --lora /home/a/x.gguf", budget=1))
    other = plan_of(check(args="-c 2048 --lora /srv/b/x.gguf"))
    assert [case.id for case in one.cases] == [case.id for case in other.cases]


def test_variants_that_differ_only_in_a_folder_are_separate_cases():
    plan = plan_of(check(quick=True, variants=[{"TABLE": "/a/table"}, {"TABLE": "/b/table"}]))
    assert len(plan.cases) == 3


@pytest.mark.parametrize(
    ("args", "depth"),
    [
        ("-c 80000", 79976),
        ("-c 160000 -np 2", 79976),
        ("-c 160000 -np 2 --kv-unified", 159976),
        ("-c 160000 -np 2 --kv-unified --no-kv-unified", 79976),
        ("--kv-unified-per-slot 160000 -np 2 --kv-unified", 159976),
    ],
)
def test_depth_goes_to_the_end_of_a_slots_context(args, depth):
    assert {case.name: case.size for case in plan_of(check(args=args)).cases}["depth"] == depth


def test_an_id_digests_what_decides_its_case_and_the_cases_before_it(tmp_path):
    plain = ids(plan_of(check()))

    def changed(**keys):
        other = ids(plan_of(check(**keys)))
        return {name for name in plain if other[name] != plain[name]}

    assert changed(depth=600) == {"depth", "joining", "hang-ups"}
    assert changed(tokens=64) == {"basic"}
    assert changed(args="-c 2048 -ub 64") == changed(contents=("another",)) == set(plain)
    (tmp_path / "mine.txt").write_text("It goes first on the scenarios' server.")
    assert changed(prompts=[tmp_path / "mine.txt"]) == set(plain) - {"basic"}


def test_a_profile_with_the_changed_type_goes_first_and_the_changes_add_tests():
    changes = AffectedParts(tensor_types={"Q2_0": False}, operators={"CPU": ("MUL_MAT:q2_0",)})
    checks = [check("other"), check("q2", types=["Q2_0"])]
    cases = plan_of(*checks, changes=changes, unit_tests=["test-alloc"]).cases
    assert [(case.profile, case.name) for case in cases[:4]] == [
        ("q2", "basic"),
        ("other", "basic"),
        ("other", "operators on CPU"),
        ("other", "unit tests"),
    ]
    assert "MUL_MAT:q2_0" in cases[2].why


def test_a_build_runs_against_itself_only_in_the_basic_case_and_in_variants():
    plan = plan_of(check(variants=[{"A": "1"}]), is_own_reference=True)
    assert [case.name for case in plan.cases if not case.variant] == ["basic"]
    assert "depth" in [case.name for case in plan.cases if case.variant]
    assert plan.left_out == ("scenarios, since the reference is the same files",)


def test_the_verdict_names_what_the_plan_leaves_out():
    plan = plan_of(check(args="-c 2048 --tools all --sleep-idle-seconds 60", depth=600))
    completed = frozenset(case.id for case in plan.cases)
    verdict = judge(
        CheckResults(cases=(EQUAL,), plans=(plan.summary(),), completed=completed), VerdictPolicy()
    )
    assert verdict.passed
    assert str(verdict).endswith(
        "not checked: server tools of profile p; idle sleep of profile p; depths past 600 tokens"
    )


PLANS = st.builds(
    lambda names, variants, quick, operators: plan_of(
        *(check(name, variants=variants, quick=quick) for name in names),
        changes=AffectedParts(operators=operators),
    ),
    st.lists(st.sampled_from("abc"), min_size=1, unique=True),
    st.lists(st.sampled_from([{"A": "1"}, {"B": "0"}]), max_size=2),
    st.booleans(),
    st.sampled_from([{}, {"CPU": ("ROPE",)}]),
)


@seed(20)
@settings(max_examples=200, deadline=None, database=None)
@given(PLANS, st.sampled_from(["bitwise", "tokens", "near-tie"]), st.data())
def test_no_plan_with_a_case_left_out_is_verified(plan, require, data):
    """Runs that were each interrupted anywhere, in any order, verify a build only once they cover every case."""
    every_id = [case.id for case in plan.cases]
    left_out = data.draw(st.sampled_from(every_id))
    others = data.draw(st.permutations([case for case in every_id if case != left_out]))
    stops = sorted(data.draw(st.lists(st.integers(0, len(others)), max_size=4)))
    runs = []
    for start, end in zip([0, *stops], [*stops, len(others)], strict=True):
        not_applicable = set(others[start:end:3])
        completed = frozenset(others[start:end]) - not_applicable
        runs.append(CheckResults(cases=(EQUAL,), plans=(plan.summary(not_applicable),), completed=completed))
    results = sum(data.draw(st.permutations(runs)), CheckResults())

    verdict = judge(results, VerdictPolicy(require))
    assert (verdict.status, verdict.cause, verdict.error.exit_code) == (
        "inconclusive",
        VerdictCause.UNFINISHED,
        8,
    )
    assert judge(replace(results, completed=results.completed | {left_out}), VerdictPolicy(require)).passed


def test_lines_are_counted_on_small_added_models_before_a_full_size_one():
    def added(name, model_bytes):
        own = check(name)
        return replace(own, outline=replace(own.outline, model_bytes=model_bytes), is_added=True)

    plan = plan_of(check("own"), added("split", 16 * 2**30), added("small", 2**20))
    groups = sorted(plan.groups, key=lambda group: _counting_priority(group, False))
    assert [(group.check.outline.name, group.kind) for group in groups] == [
        ("own", "basic"),
        ("small", "basic"),
        ("small", "scenarios"),
        ("own", "scenarios"),
        ("split", "basic"),
        ("split", "scenarios"),
    ]
