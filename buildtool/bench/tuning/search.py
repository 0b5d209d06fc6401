"""A search that changes one setting at a time, and gives each value the least offload to the CPU that fits.

VRAM ties the settings together. A larger micro-batch or a draft pays only if it gains more than the experts
that it pushes off the card lose, so the offload is found anew for every value that is tried.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from buildtool.bench.tuning.search_space import SearchDimension, SearchPoint
from buildtool.bench.tuning.tuning_report import TuningTrial

CUDA_CONTEXT_MIB = 200  # the least that CUDA itself takes beside the estimate
_DOUBT_MIB = 100  # the winner is also tried with less offload if that is predicted to miss by no more
# The driver may be paging if less than this much VRAM is free, and a trial takes this many times the best.
_CROWDED_MIB = 512
_PAGING_SLOWDOWN = 1.5
_MIN_GAIN = 0.005  # a point that saves a smaller share of the time is no reason to move


@dataclass
class SettingsSearch:
    """A hill climb over the points of a search space. A point's score is its seconds, so lower is better."""

    offload: SearchDimension
    others: tuple[SearchDimension, ...]
    limit_mib: float | None
    estimate_mib: Callable[[SearchPoint], float | None]
    run_trial: Callable[[SearchPoint], TuningTrial]
    tried: dict[SearchPoint, TuningTrial] = field(default_factory=dict)
    hopeless: set[SearchPoint] = field(default_factory=set)  # the points that were predicted not to fit
    _spare_offload: int = 0  # steps of offload beyond the tightest fit, if those turned out to be faster

    def trial(self, point: SearchPoint) -> TuningTrial:
        """Return the trial of a point, and run it if it has not been run."""
        if point not in self.tried:
            self.tried[point] = self.run_trial(point)
        return self.tried[point]

    def climb(self, start: SearchPoint) -> SearchPoint:
        """Return a point that no change of one setting improves. The first pass looks past one worse value."""
        best = self._fit_offload(start)
        max_misses = 2
        while True:
            best_before_pass = best
            for dimension_index in range(len(self.others)):
                best = self._best_along_dimension(best, dimension_index, max_misses)
            best = self._best_nearby_offload(best)
            if best == best_before_pass:
                best = self._spend_freed_memory(best)
            if best == best_before_pass:
                return best
            max_misses = 1

    def _spend_freed_memory(self, origin: SearchPoint) -> SearchPoint:
        """Return the best point at which some settings give up memory, and another setting takes it.

        Giving up memory gains nothing by itself, so no change of one setting finds such a point.
        """
        is_memory_short = (
            origin.offload > 0 or self.hopeless or any(trial.lacks_memory for trial in self.tried.values())
        )
        thrifty_choices = tuple(
            0 if dimension.frees_memory else choice
            for dimension, choice in zip(self.others, origin.others, strict=True)
        )
        if not is_memory_short or thrifty_choices == origin.others:
            return origin
        best = self._fit_offload(replace(origin, others=thrifty_choices))
        for dimension_index, dimension in enumerate(self.others):
            if dimension.spends_memory:
                best = self._best_along_dimension(best, dimension_index, max_misses=1)
        return best if self._is_better(best, origin) else origin

    def _score(self, point: SearchPoint) -> float:
        """Return a point's seconds, or infinity if it was not tried or did not serve the request."""
        trial = self.tried.get(point)
        return trial.score if trial and trial.score else math.inf

    def _is_better(self, point: SearchPoint, rival: SearchPoint) -> bool:
        return self._score(point) < self._score(rival) * (1 - _MIN_GAIN)

    def _best_along_dimension(
        self, origin: SearchPoint, dimension_index: int, max_misses: int
    ) -> SearchPoint:
        """Return the best point that differs from `origin` in one setting, and in the offload that it needs.

        In an ordered dimension, each direction is given up after `max_misses` values in a row that are no better.
        """
        dimension = self.others[dimension_index]
        origin_choice = origin.others[dimension_index]
        upwards = range(origin_choice + 1, len(dimension.choices))
        downwards = range(origin_choice - 1, -1, -1)
        best = origin
        for direction in (upwards, downwards):
            misses = 0
            for choice in direction:
                others = list(origin.others)
                others[dimension_index] = choice
                point = self._fit_offload(SearchPoint(best.offload, tuple(others)))
                if self._is_better(point, best):
                    best = point
                    misses = 0
                elif dimension.is_ordered and self._score(best) < math.inf:
                    misses += 1
                if misses == max_misses:
                    break
        return best

    def _best_nearby_offload(self, origin: SearchPoint) -> SearchPoint:
        """Return `origin` with the best offload near its own. A nearly full card can be slower than one with room."""
        if self._score(origin) == math.inf:
            return origin
        best = origin
        for step in (1, -1):
            while 0 <= best.offload + step < len(self.offload.choices):
                point = replace(best, offload=best.offload + step)
                if self._predict_excess_mib(point) > _DOUBT_MIB:
                    break
                self.trial(point)
                if not self._is_better(point, best):
                    break
                best = point
        self._spare_offload += max(0, best.offload - origin.offload)
        return best

    def _fit_offload(self, near: SearchPoint) -> SearchPoint:
        """Return the point with the other settings of `near`, and the least offload at which they fit in VRAM.

        A little more offload is tried too, and returned if it is faster, when there are signs that room pays.
        """
        max_offload = len(self.offload.choices) - 1

        def with_offload(offload: int) -> SearchPoint:
            return replace(near, offload=offload)

        guess = near.offload
        if self.limit_mib is not None and self.estimate_mib(near) is not None:
            # A trial that goes over the limit shows by how much, and the next guess is the better for it.
            while True:
                guess = find_least_true(
                    lambda offload: self._may_fit(with_offload(offload)), guess, max_offload
                )
                if guess > max_offload or self.trial(with_offload(guess)).status != "over-limit":
                    break
        elif self.trial(near).status == "failed":
            return near

        guess = min(guess, max_offload)
        least_offload = find_least_true(lambda offload: self._fits(with_offload(offload)), guess, max_offload)
        tightest = with_offload(min(least_offload, max_offload))

        spare_offload = self._spare_offload
        if self._may_be_paging(tightest):
            spare_offload = max(spare_offload, 1)
        if spare_offload and tightest.offload < max_offload and self._fits(tightest):
            roomy = with_offload(min(tightest.offload + spare_offload, max_offload))
            self.trial(roomy)
            return min(tightest, roomy, key=self._score)
        return tightest

    def _may_fit(self, point: SearchPoint) -> bool:
        """Return whether a point fits in VRAM, by its trial if it has one and else by the prediction."""
        if point in self.tried:
            return not self.tried[point].lacks_memory
        if self._predict_excess_mib(point) > 0:
            self.hopeless.add(point)
            return False
        return True

    def _fits(self, point: SearchPoint) -> bool:
        """Return whether a point fits in VRAM. It is tried, unless it is predicted not to fit."""
        return self._may_fit(point) and not self.trial(point).lacks_memory

    def _may_be_paging(self, point: SearchPoint) -> bool:
        """Return whether a point is so slow, with so little VRAM left, that the driver may be paging."""
        trial = self.tried.get(point)
        if not (trial and trial.vram_mib and self.limit_mib):
            return False
        is_slow = self._score(point) > _PAGING_SLOWDOWN * min(map(self._score, self.tried))
        return is_slow and self.limit_mib - trial.vram_mib < _CROWDED_MIB

    def _predict_excess_mib(self, point: SearchPoint) -> float:
        """Return the MiB by which a point is predicted to pass the limit, or 0 if nothing can be predicted."""
        if self.limit_mib is None:
            return 0
        estimate = self.estimate_mib(point)
        if estimate is None:
            return 0
        return estimate + self._predict_overhead_mib(point) - self.limit_mib

    def _predict_overhead_mib(self, point: SearchPoint) -> float:
        """Return the VRAM that a point takes beyond its estimate.

        That is the most that was measured with the same settings at any offload, or else the least with any
        settings. Trials that ran to their full depth are preferred for the latter.
        """
        with_same_settings = []
        at_full_depth = []
        of_any_trial = []
        for tried_point, trial in self.tried.items():
            if not (trial.vram_mib and trial.estimate_mib and trial.status in ("measured", "over-limit")):
                continue
            overhead_mib = trial.vram_mib - trial.estimate_mib
            of_any_trial.append(overhead_mib)
            if tried_point.others == point.others:
                with_same_settings.append(overhead_mib)
            if trial.status == "measured":
                at_full_depth.append(overhead_mib)
        if with_same_settings:
            return max(with_same_settings)
        if at_full_depth:
            return min(at_full_depth)
        return min(of_any_trial, default=CUDA_CONTEXT_MIB)


def find_least_true(holds: Callable[[int], bool], guess: int, last: int) -> int:
    """Return the least number from 0 to `last` from which on `holds` is true, or `last` + 1 if there is none.

    It asks at `guess` first, moves away from there in steps that double, and then bisects.
    """
    highest_false = -1
    lowest_true = last + 1
    step = 1
    while lowest_true - highest_false > 1:
        if holds(guess):
            lowest_true = guess
        else:
            highest_false = guess
        if highest_false < 0:
            guess = max(0, lowest_true - step)
        elif lowest_true > last:
            guess = min(last, highest_false + step)
        else:
            guess = (highest_false + lowest_true) // 2
        step *= 2
    return lowest_true
