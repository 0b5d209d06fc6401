"""The arithmetic of `bench`. e2e runs it on the real server."""

import os
import random
import subprocess
import sys
import time
from types import SimpleNamespace

import psutil
import pytest

from buildtool.bench import bench_prompts, meter, speed_gate, stats
from buildtool.bench.bench_report import ArmComparison, ArmPair, ArmResult, BenchGroup


def test_the_interval_is_students():
    # The logs are 0.1, 0.2 and 0.3: a mean of 0.2, with a standard error of 0.1 / sqrt(3).
    found = stats.paired_change([1.10517, 1.22140, 1.34986])
    assert (found.low, found.high) == pytest.approx((-0.0473, 0.5658), abs=1e-3)
    assert (found.delta, found.verdict) == (pytest.approx(0.2214), "not separated")
    assert stats.paired_change([2.0, 2.01]).verdict == "not separated"
    assert [stats.paired_change([x, x + 0.01, x - 0.01]).verdict for x in (0.9, 1.1)] == ["slower", "faster"]


@pytest.mark.parametrize("rounds", [3, 5, 12, 40])
def test_equal_arms_are_separated_one_time_in_twenty(rounds):
    rng = random.Random(rounds)
    verdicts = [
        stats.paired_change([rng.lognormvariate(0, 0.1) for _ in range(rounds)]).verdict for _ in range(2000)
    ]
    assert 0.935 < verdicts.count("not separated") / len(verdicts) < 0.965


@pytest.mark.parametrize(
    ("ratios", "failed", "status"),
    [
        ([0.99, 0.991, 0.989], None, "held"),
        ([0.9, 0.91, 0.89], None, "failed"),
        ([0.8, 1.0, 1.1], None, "undecided"),
        (None, "candidate", "failed"),
        (None, "reference", "undecided"),
    ],
)
def test_the_limit_on_slowdown(ratios, failed, status):
    pair = ArmPair(arm="candidate", against="reference", kind="reference")
    change = ratios and ArmComparison(
        **dict(pair), **dict(stats.paired_change(ratios)), prompt="x", state="fresh", same_output=True
    )
    group = BenchGroup.model_construct(
        profile="p",
        pairs=[pair],
        arms=[ArmResult.model_construct(name=failed, status="failed")] if failed else [],
        comparisons=[change] if ratios else [],
    )
    assert speed_gate.judge_slowdown([group], 0.03).status == status
    assert speed_gate.judge_slowdown([group.replace(pairs=[], comparisons=[])], 0.03).status == "not applied"


def test_a_prompt_as_people_save_it(tmp_path):
    forms = (b"one\ntwo", b"\xef\xbb\xbfone\r\ntwo\r\n", "one\r\ntwo\r\n".encode("utf-16"))
    for number, content in enumerate(forms):
        (tmp_path / f"{number}.txt").write_bytes(content)
    assert [prompt.text for prompt in bench_prompts.load_prompts(["0.txt", "1.txt", "2.txt"])] == [
        "one\ntwo"
    ] * 3


@pytest.mark.parametrize(
    ("server", "others", "busy"), [(8, 0, False), (8, 2, False), (0, 30, True), (8, 30, True)]
)
def test_only_other_work_makes_the_processor_busy(monkeypatch, server, others, busy):
    """Ten seconds on four cores. The counters are stand-ins, since no test can make a shared machine idle."""
    elapsed = 0
    monkeypatch.setattr(meter.time, "monotonic", lambda: 10 * elapsed)
    monkeypatch.setattr(psutil, "cpu_count", lambda: 4)
    times = lambda: SimpleNamespace(user=(server + others) * elapsed, nice=0, system=0, steal=0)  # noqa: E731
    monkeypatch.setattr(psutil, "cpu_times", times)
    monkeypatch.setattr(psutil.Process, "children", lambda self, recursive: [])
    monkeypatch.setattr(
        psutil.Process, "cpu_times", lambda self: (server * elapsed * (self.pid == os.getppid()), 0)
    )
    load = meter.OtherCpuLoad(os.getppid())
    elapsed = 1
    assert load.was_busy() == busy


@pytest.mark.compile
def test_other_work_on_the_processor_is_noticed():
    load = meter.OtherCpuLoad(os.getpid())
    spinning = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(os.cpu_count())]
    try:
        assert any(time.sleep(0.1) or load.was_busy() for _ in range(100))
    finally:
        for child in spinning:
            child.kill()
            child.wait()
