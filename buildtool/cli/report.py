"""The results of checks, for people."""

from collections.abc import Sequence

from buildtool.cli.output import Output
from buildtool.verify.explain import words
from buildtool.verify.results import (
    BASIC,
    CaseOutcome,
    CaseResult,
    RowDifference,
    SmokeResult,
)
from buildtool.verify.scenarios import DEPTH
from buildtool.verify.summary import Summary

_COLOURS = {"identical": "green", "differs": "red"}
_SETTINGS_SHOWN = 3  # of a variant, in the table
_MISSED_SHOWN = 5  # for each patch
_EQUAL = {True: "equal", False: "differ", None: None}


def smoke(output: Output, results: Sequence[SmokeResult]) -> None:
    def row(result: SmokeResult) -> list[object]:
        drafts = f"{result.accepted} of {result.drafted}" if result.drafted else None
        on_gpu = f"{result.gpu_model_mib:.0f} MiB" if result.gpu_model_mib else None
        status = "built, not run" if result.status == "not-run" else result.status
        return [result.arch, result.profile, status, result.tokens, drafts, on_gpu, result.graph_replays]

    headings = ("arch", "profile", "smoke", "tokens", "drafts accepted", "on GPU", "graph replays")
    output.table(headings, map(row, results))
    failed = [result for result in results if result.status == "failed"]
    for result in failed[1:]:  # the first is the command's error
        output.say(f"{result.profile}: {result.reason}")


def verification(output: Output, summary: Summary) -> None:
    def row(case: CaseResult) -> list[object]:
        drafts = _EQUAL[case.drafted_equal] if case.drafted else None
        equal = [_EQUAL[case.tokens_equal], drafts, _EQUAL[case.text_equal]]
        counts = [case.rows_compared, case.rows_differing]
        return [case.arch, case.profile, _in_brief(case.variant), *counts, *equal, case.verdict]

    smoke(output, summary.smoke)
    if not summary.results:
        if summary.planned:
            output.say(f"{summary.verdict}: nothing was compared; {summary.reached}", fg="yellow", bold=True)
        return
    output.say()
    headings = ("arch", "profile", "variant", "rows", "differing", "tokens", "drafts", "text", "verdict")
    output.table(headings, map(row, summary.results))
    output.say()
    _scenarios(output, summary.cases)
    output.say(f"Overridden in the basic case: {', '.join(summary.overridden)}.")
    if any("all" not in case.kernels.values() for case in summary.results):
        output.say("Both arms have only the kernels for their models, so the cut itself is not compared.")
    for case in summary.results:
        if case.verdict != "identical":
            _explain(output, case)
    for arch, names in summary.no_effect.items():
        if names:
            output.say(f"No effect on the build for {arch}: {', '.join(names)}.")
    for proof in summary.proofs:
        status = "no sign that it ran" if proof.status == "missing" else proof.status
        output.say(f"Code of {proof.name} on {proof.arch}: {status}.")
    _reach(output, summary)
    if summary.culprit:
        output.say(f"Culprit: {summary.culprit}")
    if all(case.verdict != "differs" for case in summary.results):
        for description in summary.known_differences:
            output.say(f"An earlier check saw this build {description}.")
    line = f"{summary.verdict}: {summary.rows_compared:,} rows of logits compared"
    if summary.passed and summary.verdict == "differs":
        line += f", and passed under require: {summary.require}"
    output.say(f"{line}; {summary.reached}", fg=_COLOURS.get(summary.verdict, "yellow"), bold=True)


def _in_brief(variant: dict[str, str]) -> str | None:
    settings = [f"{name}={value}" for name, value in variant.items()]
    if len(settings) > _SETTINGS_SHOWN:
        return f"{settings[0]} and {len(settings) - 1} more"
    return " ".join(settings) or None


def _scenarios(output: Output, cases: Sequence[CaseOutcome]) -> None:
    """Say which scenarios ran, how deep, and what was left undone; of a variant, only if it fared otherwise."""
    grouped: dict[str, dict[str, list[CaseOutcome]]] = {}
    several_arches = len({case.arch for case in cases}) > 1
    for case in cases:
        if case.name != BASIC:
            label = f"{case.profile} on {case.arch}" if several_arches else case.profile
            variant = " ".join(f"{name}={value}" for name, value in case.variant.items())
            grouped.setdefault(label, {}).setdefault(variant, []).append(case)
    for label, variants in grouped.items():
        plain = _describe_scenarios(variants.get("", []))
        for variant, own in variants.items():
            lines = _describe_scenarios(own)
            if not variant or lines != plain:
                output.say(f"Scenarios of {f'{label} {variant}'.strip()}:")
                for line in lines:
                    output.say(f"  {line}")


def _describe_scenarios(cases: Sequence[CaseOutcome]) -> list[str]:
    names: dict[tuple[str, str | None], list[str]] = {}
    for case in cases:
        name = f"{case.name} {case.depth:,}" if case.name == DEPTH and case.depth else case.name
        names.setdefault((case.outcome or case.verdict, case.reason), []).append(name)
    return [
        f"{verdict}: {', '.join(listed)}" + (f" ({reason.rstrip('.')})" if reason else "")
        for (verdict, reason), listed in names.items()
    ]


def _reach(output: Output, summary: Summary) -> None:
    for reach in summary.reach:
        if reach.patch in summary.no_effect.get(str(reach.arch), ()) and not reach.changes_code:
            continue
        where = f" on {reach.arch}" if reach.arch else ""
        output.say(f"Reach of {reach.patch}{where}: {reach}.")
        missed = [each for each in reach.missed if each.kernel or not reach.unknown]
        label = "not seen to run" if reach.at_least else "not reached"
        for each in missed[:_MISSED_SHOWN]:
            output.say(f"  {label}: {each}")
        if len(missed) > _MISSED_SHOWN:
            output.say(f"  and {len(missed) - _MISSED_SHOWN:,} more, which --json lists")


def _explain(output: Output, case: CaseResult) -> None:
    label = f"{case.profile} {case.variant_name}".strip()
    output.say(f"{label}: {'; '.join(filter(None, (case.kind, case.reason)))}")
    if case.first_row:
        _explain_row(output, case.first_row)
    for flip in case.flips:
        tie = ", a near tie" if flip.near_tie else ""
        output.say(
            f"  {flip.request}: output token {flip.step} is {flip.tokens[1]}, not {flip.tokens[0]}{tie}"
        )
    for heading, details in words.of(case):
        output.say(f"  {heading}")
        for detail in details:
            output.say(f"    {detail}")


def _explain_row(output: Output, row: RowDifference) -> None:
    column = f"{row.model} column {row.column + 1} of {row.columns}"
    position = "" if row.position is None else f" (position {row.position:,})"
    output.say(f"  first at step {row.step} of the {row.request} request{position}, {column}")
    if row.input_tokens[0] != row.input_tokens[1]:
        output.say("  the batches differ there: input token {} against {}".format(*row.input_tokens))
    if row.logits_differing:
        size = "" if row.max_abs is None else f" ({row.max_abs:.3g})"
        changed = f"logits changed: {row.logits_differing}, from token id {row.first_token_id}"
        if row.first_token_id is None:
            changed = f"outputs of the draft's head changed: {row.logits_differing}"
        output.say(f"  {changed}, by up to {row.max_ulps:,} ULP{size}")
    if row.top_tokens:
        margin = "" if row.margin is None else f", margin over the second {row.margin:.3g}"
        output.say("  top token {} against {}".format(*row.top_tokens) + margin)
