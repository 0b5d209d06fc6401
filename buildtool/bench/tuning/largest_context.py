"""Finding the largest context that fits, and what it costs in speed.

Three tests of rising cost narrow it down: the server's own estimate, loading the server, and a request that fills
the context. Only a context that has passed the last is reported.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, product

import psutil

from buildtool import events
from buildtool.bench import run_store, sweep_parsing, sweep_settings
from buildtool.bench.arms import Arm
from buildtool.bench.sweep_parsing import SweepAxis
from buildtool.bench.tuning import confirmation, profile_settings, search, search_space, tuner
from buildtool.bench.tuning.trials import BudgetSpent, TrialRunner
from buildtool.bench.tuning.tuning_report import FittingContext, TuningReport, TuningTrial, TuningVerdict
from buildtool.errors import UsageError
from buildtool.server import launch
from buildtool.server.flags import accepts_flag

_CONTEXT_PADDING = 256  # the server rounds a context up to a multiple of this
_CONTEXT_STEPS = 64  # how many sizes there are up to the model's trained context
_SPARE_TOKENS = 32  # a request leaves these free, for the last draft
_USABLE_SHARE_OF_RAM = 0.9


@dataclass
class ContextSearch:
    """The search for the largest context of one combination of settings."""

    settings_arm: Arm
    sizes: Sequence[int]  # the contexts of a stream that may be tried, largest first
    trials: TrialRunner
    limit_mib: float | None  # of VRAM, or of the host's memory for a build without CUDA
    filled: dict[int, TuningTrial] = field(default_factory=dict)  # by the context that the trial filled

    def arm_with_context(self, context: int) -> Arm:
        """Return the settings with this much context for each stream."""
        arm = self.settings_arm
        streams = self.trials.goal.settings.streams
        profile = arm.profile
        if profile_settings.context_per_stream(profile, streams) != context:
            profile = profile_settings.with_context_per_stream(profile, streams, context)
        # The server would otherwise make any context fit, by moving layers off the card.
        can_fit_itself = accepts_flag(("--fit", "off"), launch.read_known_flags(arm.build.binary))
        if arm.build.cuda and can_fit_itself and profile.flags.value("--fit") != "off":
            profile = profile_settings.with_flag(profile, "--fit", "off")
        return replace(arm, name=f"{arm.name}, context {context:,}", profile=profile)

    def largest_filled(self) -> FittingContext | None:
        """Return the largest context that a trial has filled so far, or None if none has."""
        served = [context for context, trial in self.filled.items() if trial.score]
        if not served:
            return None
        context = max(served)
        return FittingContext(settings=self.settings_arm.name, context=context, trial=self.filled[context])

    def run(self) -> None:
        """Search until the largest context is known. This may raise `BudgetSpent`."""
        estimated = _largest_passing(self.sizes, self._is_estimated_to_fit)
        loading = _largest_passing(estimated, self._loads)
        if not loading or self._fills(loading[0]):
            return

        # The VRAM that filling a context took beyond loading it tells which size to try next.
        growth_mib = self._measure_growth_mib(loading[0])
        smaller = loading[1:]
        guess = 0
        if growth_mib:
            likely = _largest_passing(smaller, lambda context: self._loads(context, growth_mib))
            guess = len(smaller) - max(1, len(likely))
        _largest_passing(smaller, self._fills, guess)

    def _is_estimated_to_fit(self, context: int) -> bool:
        arm = self.arm_with_context(context)
        estimate_mib = self.trials.estimate_memory_mib(arm)
        if estimate_mib is None or self.limit_mib is None:
            return True
        overhead_mib = search.CUDA_CONTEXT_MIB if arm.build.cuda else 0
        return estimate_mib + overhead_mib <= self.limit_mib

    def _load(self, context: int) -> TuningTrial:
        """Return the trial of a short request on a server with this context."""
        arm = self.arm_with_context(context)
        depth = min(_CONTEXT_PADDING, self._filling_depth(context))
        return self.trials.try_at_depth(replace(arm, name=f"{arm.name}, loaded"), depth)

    def _loads(self, context: int, spare_mib: float = 0) -> bool:
        """Return whether a server with this context answers a short request, with `spare_mib` of VRAM left."""
        trial = self._load(context)
        if spare_mib and trial.vram_mib and self.limit_mib and trial.vram_mib + spare_mib > self.limit_mib:
            return False
        return trial.score is not None

    def _fills(self, context: int) -> bool:
        """Return whether a server with this context serves a request that fills it."""
        trial = self.trials.try_at_depth(self.arm_with_context(context), self._filling_depth(context))
        self.filled[context] = trial
        return trial.score is not None

    def _filling_depth(self, context: int) -> int:
        return context - self.trials.goal.settings.tokens - _SPARE_TOKENS

    def _measure_growth_mib(self, context: int) -> float:
        """Return the VRAM that filling a context took beyond loading it, or 0 if that is not known."""
        filled_mib = self.filled[context].vram_mib
        loaded_mib = self._load(context).vram_mib
        return max(0, filled_mib - loaded_mib) if filled_mib and loaded_mib else 0


def find_largest_context(
    origin: Arm, axes: Sequence[SweepAxis], trials: TrialRunner
) -> tuple[TuningReport, Arm | None]:
    """Search for the most context that a stream can have. Return the report, and the settings that give it.

    The profile's own settings come first. Later ones count only if they hold more.
    """
    goal = trials.goal
    own_context = profile_settings.context_per_stream(origin.profile, goal.settings.streams)
    sizes = _list_sizes(origin, own_context, goal.settings.tokens)
    settings_arms = _list_settings(origin, axes)
    limit_mib = tuner.usable_vram_mib(origin, trials)
    if not origin.build.cuda:
        limit_mib = _USABLE_SHARE_OF_RAM * psutil.virtual_memory().available / 2**20

    searches: list[ContextSearch] = []
    is_finished = True
    with events.step(f"Find the largest context of {origin.profile.name}") as advance:
        try:
            trials.try_arm(origin)
            for settings_arm in settings_arms:
                advance(len(searches), len(settings_arms))
                context_to_beat = max((fitting.context for fitting in _list_fitting(searches)), default=0)
                larger_sizes = [size for size in sizes if size > context_to_beat]
                searches.append(ContextSearch(settings_arm, larger_sizes, trials, limit_mib))
                searches[-1].run()
        except BudgetSpent:
            is_finished = False

        fitting_contexts = _list_fitting(searches)
        largest = fitting_contexts[-1] if fitting_contexts else None
        winner = None
        for context_search in searches:
            if largest and context_search.largest_filled() == largest:
                winner = context_search.arm_with_context(largest.context)
        verdict = _judge(largest, own_context, searches[:1], is_finished=is_finished)

        cost = confirmation.PairedRounds(None, is_finished=True)
        if winner and verdict == "larger" and trials.try_arm(origin).score:
            cost = confirmation.run_paired_rounds(trials, winner, origin, goal.settings.rounds)

    report = tuner.make_report(
        origin,
        trials,
        verdict=verdict,
        is_finished=is_finished and cost.is_finished,
        points=len(sizes) * len(settings_arms),
        best=largest.trial if largest else None,
        confirmation=cost.confirmation,
    )
    report = report.replace(
        context=own_context, trained_context=profile_settings.trained_context(origin.profile)
    )
    return report.replace(largest_context=largest, contexts=tuple(fitting_contexts)), winner


def _judge(
    largest: FittingContext | None,
    own_context: int | None,
    search_of_profile: Sequence[ContextSearch],
    *,
    is_finished: bool,
) -> TuningVerdict:
    """Return what the largest context that was filled says about the profile's own."""
    if largest is None:
        return "nothing fits" if is_finished else "unknown"
    if own_context is None or largest.context > own_context:
        return "larger"
    if not is_finished:
        return "unknown"
    holds_own_context = any(fitting.context == own_context for fitting in _list_fitting(search_of_profile))
    return "unchanged" if holds_own_context else "fits"


def _list_fitting(searches: Sequence[ContextSearch]) -> list[FittingContext]:
    """Return the largest context of each search that has filled one. Each is larger than the one before."""
    return [fitting for context_search in searches if (fitting := context_search.largest_filled())]


def _largest_passing(sizes: Sequence[int], passes: Callable[[int], bool], guess: int = 0) -> Sequence[int]:
    """Return the falling sizes from the largest that passes a test. The size at the index `guess` is tested first."""
    first_passing = search.find_least_true(lambda index: passes(sizes[index]), guess, len(sizes) - 1)
    return sizes[first_passing:]


def _list_sizes(origin: Arm, own_context: int | None, generated_tokens: int) -> list[int]:
    """Return the contexts to try, largest first: even steps up to the trained context, and the profile's own."""
    known_sizes = [size for size in (own_context, profile_settings.trained_context(origin.profile)) if size]
    if not known_sizes:
        raise UsageError(
            "The model doesn't say how much context it was trained for.",
            "Give the most that is of use with `-- -c N`.",
            id="tune-trained-context-unknown",
        )
    step = _CONTEXT_PADDING * max(1, max(known_sizes) // (_CONTEXT_STEPS * _CONTEXT_PADDING))
    smallest = generated_tokens + _SPARE_TOKENS + _CONTEXT_PADDING // 2
    sizes = {*range(step, max(known_sizes), step), *known_sizes}
    return sorted((size for size in sizes if size >= smallest), reverse=True)


def _list_settings(origin: Arm, axes: Sequence[SweepAxis]) -> list[Arm]:
    """Return the profile and each point of the sweeps, each followed by itself with the smallest micro-batches."""
    binary_flags = launch.read_known_flags(origin.build.binary)
    sweeps = list(chain(*axes))
    sweep_settings.refuse_overruled_settings(sweeps, (), binary_flags)
    for sweep, flag in product(sweeps, profile_settings.CONTEXT_FLAGS):
        if sweep_settings.sets_option(sweep, flag, binary_flags):
            raise UsageError(
                f"--sweep {sweep.name} would be overruled by --largest-context.",
                f"Leave one of them out, or give one value after `--`, as in `-- {flag} N`.",
                id="setting-overruled",
            )
    search_space.refuse_smaller_micro_batch(origin.profile, axes, binary_flags)

    points: list[list[sweep_parsing.SweepValue]] = [[]]
    points += [list(chain(*values)) for values in product(*map(sweep_parsing.list_points, axes))]
    arms_by_digest: dict[str, Arm] = {}
    for point in points:
        arm = search_space.make_arm(origin, point)
        savings = search_space.list_memory_savings(arm, sweeps)
        for settings_arm in (arm, search_space.make_arm(origin, [*point, *savings])):
            arms_by_digest.setdefault(run_store.digest_arm(settings_arm), settings_arm)
    return list(arms_by_digest.values())
