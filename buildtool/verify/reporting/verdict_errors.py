"""The errors that tell the user why the judge did not pass a build, and what to do next."""

import shlex
from collections.abc import Sequence

from buildtool.coverage.coverage_report import MissedCode, PatchCoverage
from buildtool.errors import DiffersError, InconclusiveError
from buildtool.recipe.schema import ReachRule
from buildtool.verify.result_types import BASIC, CaseResult, PlanSummary

_HOW_TO_CARRY_ON = (
    "Run the command again, and it carries on from here. "
    "Without --budget and verify.budget it runs to the end."
)


def difference_error(result: CaseResult) -> DiffersError:
    """Return the error for a result that differs from the reference, or shows a race."""
    where = f"profile {result.profile} {result.variant_name}".strip()
    differing_names = [case.name for case in result.cases if case.verdict == "differs"]
    if differing_names and BASIC not in differing_names:
        where += f", in the scenario '{differing_names[0]}'"
    message = f"The build differs from its reference on {where}: {result.reason or result.kind}."
    if result.culprit:
        message += f" The culprit is {result.culprit}."

    if result.is_race:
        hint = "Find the race. No setting of verify.require lets a race pass."
        return DiffersError(message, hint, id="build-has-race")
    what_to_fix = "that patch" if result.culprit else "the cause"
    hint = f"Fix {what_to_fix}."
    if result.kind == "logits only":
        hint += " To accept different logits with equal tokens, pass --require tokens."
    return DiffersError(message, hint, id="build-differs")


def known_difference_error(description: str, files: str) -> DiffersError:
    """Return the error for a difference that an earlier check recorded in the `files`."""
    return DiffersError(
        f"The verdict is differs, since an earlier check saw this build {description}.",
        "Fix the cause. If the machine was at fault, the record is removed when `buildtool verify` "
        f"repeats that case and the outputs match, or by deleting {files}.",
        id="build-known-to-differ",
    )


def inconclusive_result_error(result: CaseResult) -> InconclusiveError:
    """Return the error for a result that shows neither a difference nor that the builds are equal."""
    reason = result.reason or "its result is incomplete"
    return InconclusiveError(
        f"Parity is inconclusive on profile {result.profile}: {reason.rstrip('.')}.",
        "Nothing is proven until both builds give logits that can be read and that are the same on every run. "
        "See docs/verdicts.md.",
        id="comparison-inconclusive",
    )


def unfinished_plan_error(not_run_count: int, planned_count: int) -> InconclusiveError:
    """Return the error for a plan of which some cases were not run."""
    message = f"Parity is inconclusive: {not_run_count:,} of {planned_count:,} planned cases were not run."
    return InconclusiveError(message, _HOW_TO_CARRY_ON, id="plan-unfinished")


def missing_proof_error(proof_name: str) -> InconclusiveError:
    """Return the error for a proof whose line should have been in a server's log, and was not."""
    return InconclusiveError(
        f"Parity is inconclusive: no server logged the line that shows that {proof_name} ran.",
        "Add a profile whose model and flags reach that code.",
        id="proof-not-logged",
    )


def not_compared_error(profile_names: Sequence[str]) -> InconclusiveError:
    """Return the error for a build that was not compared on these profiles or, with no names, not at all."""
    where = f" on profile {', '.join(profile_names)}" if profile_names else ""
    message = f"It has not been compared with its reference{where}."
    return InconclusiveError(message, "`buildtool verify` does that.", id="build-not-compared")


def unreached_code_error(
    reach: PatchCoverage, rule: ReachRule, plans: Sequence[PlanSummary]
) -> InconclusiveError:
    """Return the error for a patch of which less code ran than the rule asks for."""
    if reach.unknown and reach.lines.changed:
        return InconclusiveError(
            f"Parity is inconclusive: which lines of {reach.patch} ran can't be told, since {reach.unknown}.",
            "Build with gcc, or run the command again with `--reach any`.",
            id="reach-not-measurable",
        )

    if rule != "lines" and reach.in_missed_functions:
        example = reach.in_missed_functions[0]
    else:
        example = reach.missed[0]
    hint = _how_to_reach(reach, example, plans)
    if not reach.any_ran:
        return InconclusiveError(
            f"Parity is inconclusive: none of the code that {reach.patch} changes ran, such as {example}.",
            hint,
            id="patch-not-reached",
        )
    return InconclusiveError(
        f"Parity is inconclusive: verify.reach is {rule}, and of {reach.patch} {example} did not run.",
        f"{hint} To ask for less, add `--reach any`.",
        id="patch-partly-reached",
    )


def _how_to_reach(reach: PatchCoverage, missed: MissedCode, plans: Sequence[PlanSummary]) -> str:
    """Return the next thing to try in order to run some changed code."""
    if reach.at_least and not reach.needs_cuda:
        return f"The deadline stopped the counting of lines. {_HOW_TO_CARRY_ON}"

    sentences = []
    is_whole_recipe = all(plan.whole_recipe for plan in plans)
    if plans and all(plan.quick or not plan.whole_recipe for plan in plans):
        narrowing_options = []
        if any(plan.quick for plan in plans):
            narrowing_options.append("--quick")
        if not is_whole_recipe:
            narrowing_options.append("--profile or --target")
        sentences.append(
            f"The full plan may reach it: run the command without {', and without '.join(narrowing_options)}."
        )

    untried_switches: set[str] = set()
    for plan in plans:
        untried_switches.update(name for name in plan.untried_switches if name.isidentifier())
    if untried_switches:
        variant = shlex.quote(" ".join(f"{name}=1" for name in sorted(untried_switches)))
        sentences.append(
            f"If it is behind a variable that no case set, run `verify` with `--variant {variant}`."
        )

    sentences.append(f"Add {missed.remedy} to the recipe, or a variant that switches it on.")
    if is_whole_recipe:
        sentences.append("`--target MODEL.gguf -- FLAGS` tries such a profile without a recipe.")
    return " ".join(sentences)
