"""The words that say what `tune` found. They claim only what the trials have shown."""

from buildtool.bench import tables
from buildtool.bench.tuning.tuning_report import FittingContext, TuningConfirmation, TuningReport


def describe_fastest(report: TuningReport) -> str:
    """Return the finding of a search for the fastest settings."""
    profile = f"the profile {report.profile}"
    confirmation = report.confirmation
    trial_count = _count_trials(report)
    unfinished = "" if report.finished else f", though the budget ended the search after {trial_count}"
    if report.verdict == "nothing fits":
        return f"No settings served the request in {trial_count}."
    if report.verdict == "faster" and confirmation:
        return f"{confirmation.trial} is faster than {profile}: {_describe_rounds(confirmation)}{unfinished}."
    if report.verdict == "fits" and report.best:
        finding = (
            f"The profile {report.profile} can't serve the request, and {report.best.name} "
            f"serves it in {report.best.score:.2f} s{unfinished}."
        )
        if confirmation and confirmation.change.verdict == "faster":
            finding += (
                f" That is faster than the first settings that fit, {confirmation.against}: "
                f"{_describe_rounds(confirmation)}."
            )
        return finding
    if report.verdict == "unchanged":
        if len(report.trials) == 1:
            return f"There were no other settings to try than those of {profile}."
        return f"No settings were found to be faster than {profile} in {trial_count}."
    if confirmation and report.finished:
        return (
            f"It is not known whether {confirmation.trial} is faster than {profile}: "
            f"they are not separated, at {_describe_rounds(confirmation)}."
        )
    if report.best is None:
        return (
            f"It is not known whether any settings serve the request: the budget ran out after {trial_count}."
        )
    return f"It is not known whether any settings are faster than {profile}: the budget ran out after {trial_count}."


def describe_largest_context(report: TuningReport) -> str:
    """Return the finding of a search for the largest context."""
    largest = report.largest_context
    if largest is None:
        if report.finished:
            return f"The profile {report.profile} could not fill a context of any size."
        return f"The largest context is not known: the budget ran out after {_count_trials(report)}."

    size = f"{largest.context:,} tokens" + (" a stream" if report.streams > 1 else "")
    if largest.context == report.trained_context:
        sentence = f"All of the model's trained context fits, {size}"
    elif any(trial.status == "failed" for trial in report.trials[1:]):
        sentence = f"A larger context failed with no sign of lacking VRAM, but the server held {size}"
    elif report.finished:
        sentence = f"The largest context that fits is {size}"
    else:
        sentence = f"Before the budget ran out, a context of {size} was shown to fit"
    if largest.settings != report.trials[0].name:
        sentence += f" with {largest.settings}"
    if report.context and report.context != largest.context:
        sentence += f", in place of {report.context:,}"
    sentence += f"; {_describe_full_speed(largest)}"
    if report.confirmation:
        change = tables.format_change(report.confirmation.change)
        sentence += f", and at a depth of {report.depth:,} the change in speed is {change}"
    return f"{sentence}."


def _describe_full_speed(fitting: FittingContext) -> str:
    trial = fitting.trial
    description = f"when it is full, the first token takes {trial.first_token_s:,.1f} s"
    if trial.decode_tps:
        description += f" and decode runs at {tables.format_number(trial.decode_tps)} tok/s"
    return description


def _describe_rounds(confirmation: TuningConfirmation) -> str:
    change = confirmation.change
    return f"{tables.format_delta(change)} over {change.rounds} paired rounds"


def _count_trials(report: TuningReport) -> str:
    return "1 trial" if len(report.trials) == 1 else f"{len(report.trials)} trials"
