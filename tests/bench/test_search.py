"""The search, on a model of a 35B-A3B's memory and time. benchmarks/tune_grid.py runs it on a card."""

import itertools
import math
import random
from dataclasses import dataclass

import pytest

from buildtool.bench.tuning.search import SettingsSearch, find_least_true
from buildtool.bench.tuning.search_space import SearchDimension, SearchPoint
from buildtool.bench.tuning.tuning_report import TuningTrial

LAYERS, MICRO, LENGTHS = 40, (128, 256, 512, 1024, 2048, 4096), (1, 2, 3, 4, 5, 7, 10, 15)
OFFLOAD = SearchDimension([[]] * (LAYERS + 1), is_ordered=True)
OTHERS = (
    SearchDimension([[]] * 6, is_ordered=True),
    SearchDimension([[]] * 8, is_ordered=True),
    SearchDimension([[]] * 2),
)
GRID = [
    SearchPoint(n, tuple(others)) for n, *others in itertools.product(range(41), range(6), range(8), range(2))
]


@dataclass
class Card:
    """Each layer of experts on the CPU frees 450 MiB, is uploaded for every micro-batch, and slows decode."""

    limit: float
    depth: int = 32000
    acceptance: float = 0.7
    is_full: bool = False  # whether going over the limit is a crash, which leaves no reading
    crowded_mib: float = 0  # with less than this free, it runs at half speed

    def estimate(self, point):
        micro, length, undrafted = point.others
        draft = 0 if undrafted else 900 + 63 * LENGTHS[length] + 0.3 * MICRO[micro]
        return 22400 - 450 * point.offload + 1.1 * MICRO[micro] + draft

    def run(self, point):
        micro, length = MICRO[point.others[0]], 0 if point.others[2] else LENGTHS[point.others[1]]
        vram = self.estimate(point) + 620 + 0.08 * micro
        prefill = math.ceil(self.depth / micro) * (0.045 + 0.02 * point.offload) + self.depth / 6000
        step = 0.007 + 0.0009 * length + 0.002 * bool(length) + 0.0003 * point.offload * (1 + 0.7 * length)
        score = prefill + 512 * step / sum(self.acceptance**n for n in range(length + 1))
        known = {"estimate_mib": self.estimate(point), "vram_mib": vram, "score": None}
        if vram > self.limit and self.is_full:
            return TuningTrial.model_construct(**known | {"vram_mib": None}, status="out-of-memory")
        if vram > self.limit:
            return TuningTrial.model_construct(**known, status="over-limit")
        score *= 2 if self.limit - vram < self.crowded_mib else 1
        return TuningTrial.model_construct(**known | {"score": score}, status="measured")

    def search(self, start, *, has_estimate=True):
        search = SettingsSearch(
            OFFLOAD, OTHERS, self.limit, self.estimate if has_estimate else lambda _: None, self.run
        )
        search.climb(start)
        return search


def best(trials):
    return min(trial.score for trial in trials if trial.score)


@pytest.mark.parametrize("seed", range(24))
def test_it_comes_near_the_best_of_the_grid(seed):
    rng = random.Random(seed)
    card = Card(
        limit=rng.uniform(12000, 24500),
        depth=rng.choice([2000, 16000, 100000]),
        acceptance=rng.choice([0, 0.6, 0.85]),
        is_full=seed % 2 == 0,
    )
    search = card.search(
        SearchPoint(0, (rng.randrange(4), rng.randrange(2, 6), 0)), has_estimate=seed % 3 > 0
    )
    assert best(search.tried.values()) <= 1.03 * best(map(card.run, GRID))
    assert len(search.tried) <= (50 if seed % 3 else 120)


@pytest.mark.parametrize("limit", range(17000, 20000, 500))
def test_a_small_grid_takes_a_third_of_its_trials(limit):
    """The grid of benchmarks/tune_grid.py."""
    card = Card(limit, depth=4096)
    fewest = next(n for n in range(LAYERS) if card.estimate(SearchPoint(n, (2, 5, 0))) <= limit)

    def whole(point):
        return SearchPoint(
            fewest + (0, 1, 2, 3, 5, 8)[point.offload], (2 + point.others[0], (2, 5)[point.others[1]], 0)
        )

    offload, *others = (SearchDimension([[]] * count, is_ordered=True) for count in (6, 3, 2))
    search = SettingsSearch(
        offload, others, limit, lambda at: card.estimate(whole(at)), lambda at: card.run(whole(at))
    )
    search.trial(start := SearchPoint(2, (0, 1)))
    search.climb(start)
    grid = [
        card.run(whole(SearchPoint(n, rest)))
        for n in range(6)
        for rest in itertools.product(range(3), range(2))
    ]
    assert best(search.tried.values()) <= 1.03 * best(grid)
    assert 3 * len(search.tried) <= len(grid)


def test_the_estimate_spares_trials_that_could_not_fit():
    card, start = Card(20000), SearchPoint(0, (0, 5, 0))
    told, blind = card.search(start), card.search(start, has_estimate=False)
    assert len(told.tried) < len(blind.tried) / 2
    assert len([point for point in told.hopeless if card.run(point).lacks_memory]) > 20


def test_the_tightest_fit_is_not_taken_for_the_fastest():
    card = Card(20000, crowded_mib=400)
    assert best(card.search(SearchPoint(0, (2, 3, 0))).tried.values()) <= 1.03 * best(map(card.run, GRID))


def test_a_limit_that_nothing_meets_costs_no_trial():
    assert not Card(1000).search(SearchPoint(0, (2, 3, 0))).tried


def test_the_least_number_is_found_from_any_guess():
    for answer, guess in itertools.product(range(10), range(9)):
        assert find_least_true(answer.__le__, guess, 8) == answer
