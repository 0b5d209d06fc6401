"""Acceptance and the closing sentence of `bench`, from samples that are written out here."""

from pathlib import Path

import pytest
from support import CHECKOUT

from buildtool.bench import aggregate, benchmark_store, overview, report_files, runner, stats
from buildtool.bench.arms import Arm, BenchPlan
from buildtool.bench.bench_report import BenchSample
from buildtool.models import model_store
from buildtool.server.profile import ServerProfile
from buildtool.server.server_build import ServerBuild

RECORDED = benchmark_store.read_report(CHECKOUT / "tests/interface/released/99c145e/bench.json")
SPEEDS = (100, 101, 99)


def make_report(drafts, *, speeds=None, is_greedy=True, kind="sweep"):
    """Return a report of three rounds. `drafts` has each arm's accepted and drafted tokens for each prompt."""
    prompts = tuple(f"prompt {number}" for number in range(len(next(iter(drafts.values())))))
    settings = RECORDED.settings.replace(prompts=prompts, rounds=3, fresh_only=True)
    plan = BenchPlan()
    outcomes = {}
    for arm, draft_name in zip(drafts, ("draft", "dense", "draft"), strict=False):
        target, draft = (model_store.obtain_named_model(f"fixture:{name}") for name in ("dense", draft_name))
        plan.add_arm(
            Arm(
                arm,
                ServerBuild(Path(__file__), cuda=False),
                ServerProfile("chat", target, draft, ("-a", arm)),
            )
        )
        plan.add_pair(arm, plan.arms[0].name, kind)
        samples = []
        for round_index, speed in enumerate((speeds or {}).get(arm, SPEEDS)):
            for prompt, (accepted, drafted) in zip(prompts, drafts[arm], strict=True):
                if not is_greedy and arm != plan.arms[0].name:
                    accepted += round_index
                figures = {"accepted": accepted, "drafted": drafted, "acceptance": accepted / drafted}
                figures |= {"mean_accepted_length": 1 + 4 * accepted / drafted, "engine_tps": speed}
                figures |= {
                    "output_hash": prompt + ("" if is_greedy else str(round_index)),
                    "prefill_tps": 900,
                }
                labels = {"arm": arm, "round": round_index + 1, "prompt": prompt, "state": "fresh"}
                samples.append(BenchSample(**dict(RECORDED.groups[0].samples[0]) | figures | labels))
        outcomes[arm] = [runner.BenchRunOutcome(samples=samples)]
    group = aggregate.summarize_group(plan, outcomes, settings)
    return RECORDED.replace(settings=settings, groups=(group,), gate=None, parity=None)


def overall_difference(report):
    return report.groups[0].acceptance_comparisons[-1]


def test_the_interval_of_a_difference_is_students():
    difference = stats.paired_difference([1, 2, 6])
    assert (difference.mean, difference.median) == (3, 2)
    assert (difference.low, difference.high) == pytest.approx((-3.573, 9.573), abs=1e-3)
    assert [stats.paired_difference([x, x + 1, x - 1]).verdict for x in (-9, 0, 9)] == [
        "lower",
        "not separated",
        "higher",
    ]


def test_a_pooled_rate_does_not_decide():
    """Pooled, b has 77% against a's 44%, since it drafts most where that is easy. It is worse on every prompt."""
    report = make_report({"a": [(90, 100), (400, 1000), (42, 100)], "b": [(850, 1000), (34, 100), (37, 100)]})
    difference = overall_difference(report)
    assert (difference.paired_over, difference.rate.verdict, difference.rate.pairs) == ("prompts", "lower", 3)
    assert (difference.rate.mean, difference.mean_length.mean) == pytest.approx((-0.16 / 3, -0.64 / 3))
    assert (
        "b is accepted less than a, -5.3 points (-6.8 to -3.9) over 3 prompts"
        in overview.describe_finding(report)
    )


def test_greedy_repeats_add_no_power():
    drafts = {"a": [(50, 100), (60, 100)], "b": [(70, 100), (80, 100)]}
    greedy = make_report(drafts)
    assert {(each.rate.pairs, each.rate.verdict) for each in greedy.groups[0].acceptance_comparisons} == {
        (1, "not separated")
    }
    assert "too few distinct texts" in overview.describe_finding(greedy)
    sampled = overall_difference(make_report(drafts, is_greedy=False))
    assert (sampled.paired_over, sampled.rate.pairs, sampled.rate.verdict) == ("rounds", 3, "higher")


def test_the_two_best_drafts_are_compared_with_each_other():
    drafts = {
        name: [(base + step, 100) for step in (0, 5, 9)] for name, base in (("a", 10), ("b", 50), ("c", 70))
    }
    report = make_report(drafts)
    assert "c is accepted more than b, +20.0 points" in overview.describe_finding(report)
    for name in ("b.md", "b.html"):
        report_files.save_report(report, Path(name))
        assert "+20.0 points (+20.0 to +20.0), higher" in Path(name).read_text()
    assert "% of drafted tokens accepted" in Path("b.html").read_text()


@pytest.mark.parametrize(
    ("kind", "speeds", "words"),
    [
        ("reference", (150, 152, 148), "b is faster than a: 150 against 100 tok/s, +50.0% ("),
        ("reference", (80, 81, 79), "b is slower than a: 80.0 against 100 tok/s"),
        ("reference", (150, 70, 120), "b is not separated from a: 120 against 100 tok/s"),
        ("sweep", (150, 152, 148), "b is the fastest of 2 arms"),
        ("sweep", (150, 70, 120), "no arm is shown to be the fastest"),
    ],
)
def test_the_sentence_claims_only_what_is_shown(kind, speeds, words):
    report = make_report({"a": [(1, 2)], "b": [(1, 2)]}, speeds={"b": speeds}, kind=kind)
    sentence = overview.describe_finding(report)
    assert words in sentence
    assert sentence.endswith("; parity was not checked.")


def test_several_profiles_get_one_sentence():
    drafts = {"reference": [(1, 2)], "candidate": [(1, 2)]}
    reports = [
        make_report(drafts, speeds={"candidate": speeds}, kind="reference")
        for speeds in ((150, 152, 148), (120, 121, 119), (150, 70, 100))
    ]
    report = reports[0].replace(groups=[each.groups[0] for each in reports], parity=RECORDED.parity)
    assert overview.describe_finding(report) == (
        "Of 3 profiles compared with the reference, the candidate is faster on 2 (+20.0% to +50.0%) "
        "and not separated on 1 (+1.0%); the logits are identical."
    )
