"""Paired rounds of two settings, which show whether one of them is faster."""

from dataclasses import dataclass

from buildtool.bench import stats
from buildtool.bench.arms import Arm
from buildtool.bench.tuning.trials import BudgetSpent, TrialRunner
from buildtool.bench.tuning.tuning_report import TuningConfirmation

# A gain that the goal's rounds leave in doubt gets this many times as many. With only two looks at a 95%
# interval, settings that are no faster still win at most one time in twenty.
_SECOND_LOOK_FACTOR = 3


@dataclass(frozen=True)
class PairedRounds:
    """The outcome of running a challenger and a baseline in turns."""

    confirmation: TuningConfirmation | None  # None if no round was completed
    is_finished: bool  # False if the budget ran out


def challenge_baseline(trials: TrialRunner, challenger: Arm, baseline: Arm) -> PairedRounds:
    """Run two arms in turns for the goal's rounds, and for more if the challenger leads but is not separated.

    The rounds end early if either arm fails, which `trials` then records.
    """
    round_count = trials.goal.settings.rounds
    first_look = run_paired_rounds(trials, challenger, baseline, round_count)
    if first_look.confirmation is None:
        return first_look
    change = first_look.confirmation.change
    if change.rounds < round_count or change.verdict != "not separated" or change.delta <= 0:
        return first_look
    return run_paired_rounds(trials, challenger, baseline, _SECOND_LOOK_FACTOR * round_count)


def run_paired_rounds(trials: TrialRunner, challenger: Arm, baseline: Arm, round_count: int) -> PairedRounds:
    """Return the outcome of the first rounds. Those that have been run before are read from the store."""
    scores: list[tuple[float, float]] = []
    is_finished = True
    try:
        for round_number in range(1, round_count + 1):
            # The arms take turns to go first, so that drift favours neither.
            if round_number % 2:
                challenger_seconds = trials.repeat_trial(challenger, round_number).score
                baseline_seconds = trials.repeat_trial(baseline, round_number).score
            else:
                baseline_seconds = trials.repeat_trial(baseline, round_number).score
                challenger_seconds = trials.repeat_trial(challenger, round_number).score
            if not (challenger_seconds and baseline_seconds):
                break
            scores.append((challenger_seconds, baseline_seconds))
    except BudgetSpent:
        is_finished = False
    if not scores:
        return PairedRounds(None, is_finished)
    change = stats.paired_change([baseline_seconds / seconds for seconds, baseline_seconds in scores])
    confirmation = TuningConfirmation(
        trial=challenger.name, against=baseline.name, scores=tuple(scores), change=change
    )
    return PairedRounds(confirmation, is_finished)
