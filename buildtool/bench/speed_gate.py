"""Judging whether a candidate stays within the allowed slowdown against its reference."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from buildtool.bench.bench_report import BenchGroup, SpeedGate


@dataclass(frozen=True)
class _GateFinding:
    """What one comparison, or the lack of one, says about the limit."""

    status: Literal["failed", "undecided", "held"]
    reason: str | None = None


def judge_slowdown(groups: Sequence[BenchGroup], limit: float) -> SpeedGate:
    """Return whether the candidate is within `limit` of the reference's speed on every prompt.

    The worst finding decides, and the first of that kind gives the reason.
    """
    findings: list[_GateFinding] = []
    for group in groups:
        findings += _judge_failed_arms(group)
        findings += _judge_missed_depths(group)
        findings += _judge_comparisons(group, limit)
    for status in ("failed", "undecided", "held"):
        for finding in findings:
            if finding.status == status:
                return SpeedGate(max_slowdown=limit, status=finding.status, reason=finding.reason)
    return SpeedGate(max_slowdown=limit, status="not applied", reason="no reference was measured")


def _judge_failed_arms(group: BenchGroup) -> Iterator[_GateFinding]:
    """Yield `undecided` for a reference that did not run, or else `failed` for a candidate that did not."""
    failed_arms = {arm.name for arm in group.failed_arms}
    for pair in group.pairs:
        if pair.kind != "reference":
            continue
        if pair.against in failed_arms:
            yield _GateFinding("undecided", f"{pair.against} did not run on profile {group.profile}")
        elif pair.arm in failed_arms:
            yield _GateFinding("failed", f"{pair.arm} did not run on profile {group.profile}")


def _judge_missed_depths(group: BenchGroup) -> Iterator[_GateFinding]:
    """Yield `undecided` for a depth that a reference missed, and `failed` for one that only the candidate missed."""
    failed_arms = {arm.name for arm in group.failed_arms}
    reference_pairs = [pair for pair in group.pairs if pair.kind == "reference"]
    for miss in group.missed:
        absent_arms = failed_arms | {other.arm for other in group.missed if other.depth == miss.depth}
        reason = f"{miss.arm} did not reach depth {miss.depth:,} on profile {group.profile}"
        for pair in reference_pairs:
            if pair.against == miss.arm:
                yield _GateFinding("undecided", reason)
            elif pair.arm == miss.arm and pair.against not in absent_arms:
                yield _GateFinding("failed", reason)


def _judge_comparisons(group: BenchGroup, limit: float) -> Iterator[_GateFinding]:
    """Yield a finding for each comparison with the reference.

    It fails if it is surely slower and beyond the limit, and holds if its whole interval is within the limit.
    """
    for comparison in group.comparisons:
        if comparison.kind != "reference":
            continue
        depth = f", depth {comparison.depth:,}" if comparison.depth else ""
        where = f"on profile {group.profile} ({comparison.prompt}, {comparison.state}{depth})"
        reason = f"{comparison.arm} is at {comparison.delta:+.1%} against {comparison.against} {where}"
        if comparison.verdict == "slower" and comparison.delta < -limit:
            yield _GateFinding("failed", reason)
        elif comparison.low is None or comparison.low < -limit:
            yield _GateFinding("undecided", reason)
        else:
            yield _GateFinding("held")
