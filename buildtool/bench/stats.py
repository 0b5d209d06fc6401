"""Medians, spread, and whether two arms can be told apart."""

import math
import statistics
from collections.abc import Sequence

from buildtool.bench.bench_report import PairedChange, Spread

MIN_ROUNDS = 3
# Student's t at 97.5%, for 2 to 10 degrees of freedom.
_STUDENT_T = (4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228)


def _student_t(degrees_of_freedom: int) -> float:
    """Return the factor for a two-sided 95% interval. Beyond the table, the formula is within 0.3%."""
    if degrees_of_freedom <= 10:
        return _STUDENT_T[degrees_of_freedom - 2]
    return 1.96 + 2.372 / degrees_of_freedom + 3.1 / degrees_of_freedom**2


def median_and_range(values: Sequence[float | None]) -> Spread | None:
    """Return the median and the range of the values that were measured, or None if none was."""
    measured = [value for value in values if value is not None]
    if not measured:
        return None
    return Spread(median=statistics.median(measured), min=min(measured), max=max(measured))


def paired_change(ratios: Sequence[float]) -> PairedChange:
    """Return the change in speed between two arms, given the ratio of their speeds in each round.

    The verdict is `faster` or `slower` only if the 95% interval excludes zero.
    """
    rounds = len(ratios)
    log_ratios = [math.log(ratio) for ratio in ratios]
    change = PairedChange(
        delta=statistics.median(ratios) - 1, low=None, high=None, rounds=rounds, verdict="not separated"
    )
    if rounds < MIN_ROUNDS:
        return change
    mean = statistics.fmean(log_ratios)
    margin = _student_t(rounds - 1) * statistics.stdev(log_ratios) / math.sqrt(rounds)
    low = math.expm1(mean - margin)
    high = math.expm1(mean + margin)
    if low > 0:
        change = change.replace(verdict="faster")
    elif high < 0:
        change = change.replace(verdict="slower")
    return change.replace(low=low, high=high)
