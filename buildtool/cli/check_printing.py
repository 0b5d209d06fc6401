"""Prints the results of smoke tests and of verifications for people."""

from collections.abc import Sequence

from buildtool.cli.output import Output
from buildtool.verify import judge
from buildtool.verify.cases.scenarios import DEPTH
from buildtool.verify.explain import wording
from buildtool.verify.reporting.summary import VerifySummary
from buildtool.verify.result_types import BASIC, CaseOutcome, CaseResult, RowDifference, SmokeResult

_VERDICT_COLOURS = {"identical": "green", "skipped": "green", "differs": "red"}
_EQUAL_VERDICTS = ("identical", "skipped")
_MAX_NAMED_PROFILES = 4
_MAX_VARIABLES_IN_TABLE = 3
_MAX_MISSED_PER_PATCH = 5
_EQUALITY_WORDS = {True: "equal", False: "differ", None: None}


def print_smoke_results(output: Output, smoke_results: Sequence[SmokeResult]) -> None:
    """Print a table of smoke tests, and the reason of each failure but the first, which is the command's error."""
    headings = ("arch", "profile", "smoke", "tokens", "drafts accepted", "on GPU", "graph replays")
    output.print_table(headings, map(_smoke_row, smoke_results))
    failures = [result for result in smoke_results if result.status == "failed"]
    for result in failures[1:]:
        output.say(f"{result.profile}: {result.reason}")


def _smoke_row(result: SmokeResult) -> list[object]:
    drafts = f"{result.accepted} of {result.drafted}" if result.drafted else None
    on_gpu = f"{result.gpu_model_mib:.0f} MiB" if result.gpu_model_mib else None
    status = "built, not run" if result.status == "not-run" else result.status
    return [result.arch, result.profile, status, result.tokens, drafts, on_gpu, result.graph_replays]


def print_verification(output: Output, summary: VerifySummary) -> None:
    """Print what was compared, whatever went wrong, and the verdict. With --verbose, print all that went well too."""
    if output.verbose or not summary.results:
        print_smoke_results(output, summary.smoke)
    elif unpassed_smoke := [result for result in summary.smoke if result.status != "passed"]:
        print_smoke_results(output, unpassed_smoke)
    if not summary.results:
        if summary.planned:
            output.say(f"{summary.verdict}: nothing was compared; {summary.reached}", fg="yellow", bold=True)
        return

    unequal_results = [result for result in summary.results if result.verdict not in _EQUAL_VERDICTS]
    if output.verbose:
        _print_comparisons(output, summary.results, summary.cases)
        output.say(f"Overridden in the basic case: {', '.join(summary.overridden)}.")
    else:
        output.say(_describe_scope(summary))
        unequal_cases = [case for case in summary.cases if case.verdict in ("differs", "inconclusive")]
        if unequal_results:
            _print_comparisons(output, unequal_results, unequal_cases)
    if any("all" not in result.kernels.values() for result in summary.results):
        output.say(
            "Both builds have only the CUDA kernels that their models need, "
            "so neither is compared with a build that has all kernels."
        )
    for result in unequal_results:
        _print_difference(output, result)
    _print_patch_effects(output, summary)
    _print_coverage(output, summary)
    _print_verdict(output, summary)


def _describe_scope(summary: VerifySummary) -> str:
    """Return a sentence on how many profiles were compared, and how deep."""
    profile_names = list(dict.fromkeys(result.profile for result in summary.results))
    profiles = f"{len(profile_names):,} profiles"
    if len(profile_names) <= _MAX_NAMED_PROFILES:
        profiles = ", ".join(profile_names)
    depth = max((case.depth for case in summary.cases), default=0)
    with_depth = f", with prompts of up to {depth:,} tokens" if depth else ""
    return f"Compared on {profiles}{with_depth}."


def _print_comparisons(output: Output, results: Sequence[CaseResult], cases: Sequence[CaseOutcome]) -> None:
    output.say()
    headings = ("arch", "profile", "variant", "rows", "differing", "tokens", "drafts", "text", "verdict")
    output.print_table(headings, map(_comparison_row, results))
    output.say()
    _print_scenarios(output, cases)


def _comparison_row(result: CaseResult) -> list[object]:
    return [
        result.arch,
        result.profile,
        _abbreviate_variant(result.variant),
        result.rows_compared,
        result.rows_differing,
        _EQUALITY_WORDS[result.tokens_equal],
        _EQUALITY_WORDS[result.drafted_equal] if result.drafted else None,
        _EQUALITY_WORDS[result.text_equal],
        "same build" if result.verdict == "skipped" else result.verdict,
    ]


def _abbreviate_variant(variant: dict[str, str]) -> str | None:
    """Return a variant's variables in a form that fits a table, or None if it has none."""
    assignments = [f"{name}={value}" for name, value in variant.items()]
    if not assignments:
        return None
    if len(assignments) > _MAX_VARIABLES_IN_TABLE:
        return f"{assignments[0]} and {len(assignments) - 1} more"
    return " ".join(assignments)


def _print_scenarios(output: Output, cases: Sequence[CaseOutcome]) -> None:
    """Print which scenarios ran, how deep, and what was left undone.

    A variant is listed only if its outcomes differ from those of the profile without a variant.
    """
    has_several_arches = len({case.arch for case in cases}) > 1
    cases_by_profile: dict[str, dict[str, list[CaseOutcome]]] = {}
    for case in cases:
        if case.name == BASIC:
            continue
        profile_label = f"{case.profile} on {case.arch}" if has_several_arches else case.profile
        variant_label = " ".join(f"{name}={value}" for name, value in case.variant.items())
        cases_by_variant = cases_by_profile.setdefault(profile_label, {})
        cases_by_variant.setdefault(variant_label, []).append(case)

    for profile_label, cases_by_variant in cases_by_profile.items():
        lines_without_variant = _describe_scenarios(cases_by_variant.get("", []))
        for variant_label, variant_cases in cases_by_variant.items():
            lines = _describe_scenarios(variant_cases)
            if variant_label and lines == lines_without_variant:
                continue
            label = f"{profile_label} {variant_label}".strip()
            output.say(f"Scenarios of {label}:")
            for line in lines:
                output.say(f"  {line}")


def _describe_scenarios(cases: Sequence[CaseOutcome]) -> list[str]:
    """Return a line for each outcome and reason, which names the scenarios that had them."""
    names_by_outcome: dict[tuple[str, str | None], list[str]] = {}
    for case in cases:
        name = case.name
        if case.name == DEPTH and case.depth:
            name += f" {case.depth:,}"
        names_by_outcome.setdefault((case.outcome or case.verdict, case.reason), []).append(name)

    lines = []
    for (outcome, reason), names in names_by_outcome.items():
        line = f"{outcome}: {', '.join(names)}"
        if reason:
            line += f" ({reason.rstrip('.')})"
        lines.append(line)
    return lines


def _print_patch_effects(output: Output, summary: VerifySummary) -> None:
    """Print the patches that don't change a build, and each declared proof that is missing, or all of them."""
    for arch, patch_names in summary.no_effect.items():
        if len(patch_names) > 1 and not output.verbose:
            output.say(f"{len(patch_names)} patches have no effect on the build for {arch}.")
        elif patch_names:
            output.say(f"No effect on the build for {arch}: {', '.join(patch_names)}.")
    for proof in summary.proofs:
        if proof.status != "missing" and not output.verbose:
            continue
        status = "no sign that it ran" if proof.status == "missing" else proof.status
        output.say(f"Code of {proof.name} on {proof.arch}: {status}.")


def _print_coverage(output: Output, summary: VerifySummary) -> None:
    """Print how much of a patch's code ran, and the first few lines and kernels that did not.

    Without --verbose, only the patches of which too little ran are printed.
    """
    for reach in summary.reach:
        if judge.meets_reach_rule(reach, summary.reach_rule) and not output.verbose:
            continue
        has_no_effect = reach.patch in summary.no_effect.get(str(reach.arch), ())
        if has_no_effect and not reach.changes_code:
            continue
        on_arch = f" on {reach.arch}" if reach.arch else ""
        output.say(f"Reach of {reach.patch}{on_arch}: {reach}.")

        # If the coverage of host code is unknown, only missed kernels are certain.
        missed_code = [missed for missed in reach.missed if missed.kernel or not reach.unknown]
        label = "not seen to run" if reach.at_least else "not reached"
        for missed in missed_code[:_MAX_MISSED_PER_PATCH]:
            output.say(f"  {label}: {missed}")
        if len(missed_code) > _MAX_MISSED_PER_PATCH:
            output.say(f"  and {len(missed_code) - _MAX_MISSED_PER_PATCH:,} more, which --json lists")


def _print_verdict(output: Output, summary: VerifySummary) -> None:
    """Print the culprit, the differences of earlier checks unless this check has its own, and the last line."""
    if summary.culprit:
        output.say(f"Culprit: {summary.culprit}")
    if all(result.verdict != "differs" for result in summary.results):
        for description in summary.known_differences:
            output.say(f"An earlier check saw this build {description}.")
    line = f"{summary.verdict}: {summary.rows_compared:,} rows of logits compared"
    if summary.verdict == "skipped" and summary.passed:
        line = f"passed: the build is its own reference, and repeats its {summary.rows_compared:,} rows of logits"
    if summary.passed and summary.verdict == "differs":
        line += f", and passed under require: {summary.require}"
    output.say(f"{line}; {summary.reached}", fg=_VERDICT_COLOURS.get(summary.verdict, "yellow"), bold=True)


def _print_difference(output: Output, result: CaseResult) -> None:
    """Print why a comparison is not identical: its first differing row, its changed tokens, and the explanation."""
    label = f"{result.profile} {result.variant_name}".strip()
    causes = [cause for cause in (result.kind, result.reason) if cause]
    output.say(f"{label}: {'; '.join(causes)}")
    if result.first_row:
        _print_differing_row(output, result.first_row)
    for flip in result.flips:
        tie = ", a near tie" if flip.near_tie else ""
        output.say(
            f"  {flip.request}: output token {flip.step} is {flip.tokens[1]}, not {flip.tokens[0]}{tie}"
        )
    for heading, details in wording.describe_explanations(result):
        output.say(f"  {heading}")
        for detail in details:
            output.say(f"    {detail}")


def _print_differing_row(output: Output, row: RowDifference) -> None:
    """Print where a row of logits lies, and by how much it differs."""
    column = f"{row.model} column {row.column + 1} of {row.columns}"
    position = "" if row.position is None else f" (position {row.position:,})"
    output.say(f"  first at step {row.step} of the {row.request} request{position}, {column}")
    if row.input_tokens[0] != row.input_tokens[1]:
        output.say(
            f"  the batches differ there: input token {row.input_tokens[0]} against {row.input_tokens[1]}"
        )
    if row.logits_differing:
        if row.first_token_id is None:
            changed = f"outputs of the draft's head changed: {row.logits_differing}"
        else:
            changed = f"logits changed: {row.logits_differing}, from token id {row.first_token_id}"
        absolute_size = "" if row.max_abs is None else f" ({row.max_abs:.3g})"
        output.say(f"  {changed}, by up to {row.max_ulps:,} ULP{absolute_size}")
    if row.top_tokens:
        margin = "" if row.margin is None else f", margin over the second {row.margin:.3g}"
        output.say(f"  top token {row.top_tokens[0]} against {row.top_tokens[1]}{margin}")
