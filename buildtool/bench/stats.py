"""Medians, spread, and whether two arms can be told apart."""

import math
import statistics
from collections.abc import Sequence

from buildtool.bench.bench_report import PairedChange, PairedDifference, Spread

MIN_ROUNDS = 3
# Student's t at 97.5%, for 2 to 10 degrees of freedom.
_STUDENT_T = (4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228)


def _student_t(degrees_of_freedom: int) -> float:
    """Return the factor for a two-sided 95% interval. Beyond the table, the formula is within 0.3%."""
    if degrees_of_freedom <= 10:
        return _STUDENT_T[degrees_of_freedom - 2]
    return 1.96 + 2.372 / degrees_of_freedom + 3.1 / degrees_of_freedom**2


def _interval_of_mean(values: Sequence[float]) -> tuple[float, float]:
    """Return the 95% interval of the mean of at least `MIN_ROUNDS` independent values."""
    mean = statistics.fmean(values)
    margin = _student_t(len(values) - 1) * statistics.stdev(values) / math.sqrt(len(values))
    return mean - margin, mean + margin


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
    low, high = map(math.expm1, _interval_of_mean(log_ratios))
    if low > 0:
        change = change.replace(verdict="faster")
    elif high < 0:
        change = change.replace(verdict="slower")
    return change.replace(low=low, high=high)


def paired_difference(differences: Sequence[float]) -> PairedDifference:
    """Return the difference in a figure between two arms, given its value in each independent pair of measurements.

    The verdict is `higher` or `lower` only if the 95% interval excludes zero.
    """
    difference = PairedDifference(
        mean=statistics.fmean(differences),
        median=statistics.median(differences),
        low=None,
        high=None,
        pairs=len(differences),
        verdict="not separated",
    )
    if len(differences) < MIN_ROUNDS:
        return difference
    low, high = _interval_of_mean(differences)
    if low > 0:
        difference = difference.replace(verdict="higher")
    elif high < 0:
        difference = difference.replace(verdict="lower")
    return difference.replace(low=low, high=high)
