"""The stages of tuning: the profile as it is, the search, and paired rounds that confirm the winner."""

from dataclasses import dataclass

from buildtool import events
from buildtool.bench import meter, run_store
from buildtool.bench.arms import Arm
from buildtool.bench.bench_report import BenchMachine
from buildtool.bench.tuning.confirmation import challenge_baseline
from buildtool.bench.tuning.search import SettingsSearch
from buildtool.bench.tuning.search_space import SearchPoint, SearchSpace
from buildtool.bench.tuning.trials import BudgetSpent, TrialRunner, TriedArm
from buildtool.bench.tuning.tuning_report import (
    TUNING_VERSION,
    TuningCandidate,
    TuningConfirmation,
    TuningReport,
    TuningTrial,
    TuningVerdict,
)


@dataclass(frozen=True)
class _TuningWinner:
    """The settings that tuning recommends, if any served the request."""

    arm: Arm | None
    confirmation: TuningConfirmation | None
    is_finished: bool  # False if the budget ran out during the paired rounds


def tune(space: SearchSpace, trials: TrialRunner) -> tuple[TuningReport, Arm | None]:
    """Search for the fastest settings. Return the report, and the winner if any settings served the request.

    The winner is the starting point, unless other settings were shown to be faster.
    """
    budget_seconds = trials.budget.seconds_left()

    def run_trial(point: SearchPoint) -> TuningTrial:
        arm = space.arm_at(point)
        reserved_seconds = min(_seconds_to_confirm(trials), budget_seconds / 2)
        trial = trials.try_arm(arm, reserved_seconds)
        advance(round(budget_seconds - trials.budget.seconds_left()), round(budget_seconds))
        return trial

    search = SettingsSearch(
        offload=space.offload,
        others=space.others,
        limit_mib=usable_vram_mib(space.origin, trials),
        estimate_mib=lambda point: trials.estimate_vram_mib(space.arm_at(point)),
        run_trial=run_trial,
    )
    is_search_finished = True
    with events.step(f"Tune {space.origin.profile.name} at a depth of {trials.goal.depth:,}") as advance:
        try:
            trials.try_arm(space.origin)
            if space.arm_at(space.start).profile == space.origin.profile:
                # This runs nothing. It shows the search the trial that was just made.
                search.trial(space.start)
            search.climb(space.start)
        except BudgetSpent:
            is_search_finished = False
        winner = _confirm_winner(trials)
    is_finished = is_search_finished and winner.is_finished
    report = make_report(
        space.origin,
        trials,
        verdict=_judge(winner, space.origin, trials, is_finished=is_finished),
        is_finished=is_finished,
        points=space.size,
        best=next((trial for arm, trial in trials.fastest_first() if arm == winner.arm), None),
        confirmation=winner.confirmation,
    )
    return report.replace(skipped=tuple(_list_skipped(space, search, trials))), winner.arm


def make_report(
    origin: Arm,
    trials: TrialRunner,
    *,
    verdict: TuningVerdict,
    is_finished: bool,
    points: int,
    best: TuningTrial | None,
    confirmation: TuningConfirmation | None,
) -> TuningReport:
    """Return the report of a search that started from `origin`, with all its trials."""
    goal = trials.goal
    return TuningReport(
        format=TUNING_VERSION,
        profile=origin.profile.name,
        machine=BenchMachine.of_this_machine(),
        vram_limit_mib=goal.limit_mib,
        depth=goal.depth,
        streams=goal.settings.streams,
        tokens=goal.settings.tokens,
        finished=is_finished,
        verdict=verdict,
        points=points,
        best=best,
        confirmation=confirmation,
        trials=tuple(trials.list_trials()),
        skipped=(),
        written=None,
        serve_command=None,
    )


def usable_vram_mib(origin: Arm, trials: TrialRunner) -> float | None:
    """Return the VRAM that a trial can have: the limit, or what is free on its cards if that is less.

    None means any amount.
    """
    if not origin.build.cuda:
        return None
    free_mib = sum(card.free_mib for card in meter.read_cards_of(origin.profile))
    limits = [mib for mib in (trials.goal.limit_mib, free_mib) if mib]
    return min(limits, default=None)


def _judge(winner: _TuningWinner, origin: Arm, trials: TrialRunner, *, is_finished: bool) -> TuningVerdict:
    """Return what the search and the paired rounds have shown."""
    baseline = _find_baseline(trials)
    if baseline is None:
        return "nothing fits" if is_finished else "unknown"
    if baseline.arm != origin:
        return "fits"
    if winner.arm != origin:
        return "faster"
    is_in_doubt = winner.confirmation is not None and winner.confirmation.change.verdict == "not separated"
    return "unchanged" if is_finished and not is_in_doubt else "unknown"


def _find_baseline(trials: TrialRunner) -> TriedArm | None:
    """Return the profile itself, or if that can't serve the request, the first settings that could."""
    return next((tried for tried in trials.done.values() if tried.trial.score), None)


def _seconds_to_confirm(trials: TrialRunner) -> float:
    """Return how long the paired rounds of the fastest trial so far against the baseline would take."""
    baseline = _find_baseline(trials)
    if baseline is None:
        return 0
    fastest = trials.fastest_first()[0]
    return trials.goal.settings.rounds * (baseline.trial.duration_s + fastest.trial.duration_s)


def _confirm_winner(trials: TrialRunner) -> _TuningWinner:
    """Run the fastest settings against the baseline in paired rounds. They win only if they are separated from it.

    Settings that fail in a round give way to the next in line.
    """
    while baseline := _find_baseline(trials):
        fastest = trials.fastest_first()[0].arm
        if fastest == baseline.arm:
            return _TuningWinner(fastest, confirmation=None, is_finished=True)
        paired_rounds = challenge_baseline(trials, fastest, baseline.arm)
        working_arms = [tried.arm for tried in trials.fastest_first()]
        if fastest not in working_arms or baseline.arm not in working_arms:
            continue
        confirmation = paired_rounds.confirmation
        is_faster = confirmation is not None and confirmation.change.verdict == "faster"
        return _TuningWinner(fastest if is_faster else baseline.arm, confirmation, paired_rounds.is_finished)
    return _TuningWinner(None, confirmation=None, is_finished=True)


def _list_skipped(space: SearchSpace, search: SettingsSearch, trials: TrialRunner) -> list[TuningCandidate]:
    """Return the distinct settings that were never tried, because they were predicted not to fit."""
    points = sorted(search.hopeless, key=lambda point: (point.others, point.offload))
    arms_by_digest = {run_store.digest_arm(arm): arm for arm in map(space.arm_at, points)}
    return [trials.describe_arm(arm) for digest, arm in arms_by_digest.items() if digest not in trials.done]
