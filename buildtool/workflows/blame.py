"""Finding the patch that changed the bits, by running the case that differed on shorter series."""

from collections.abc import Callable
from dataclasses import replace

from buildtool import events
from buildtool.builder.products import Built
from buildtool.errors import BuildError, SmokeError
from buildtool.recipe.schema import Requirement
from buildtool.targets import resolve
from buildtool.targets.project import Project
from buildtool.verify import judge
from buildtool.verify.classify import classify
from buildtool.verify.execute import Execution
from buildtool.verify.plan.verify_plan import CaseGroup
from buildtool.verify.runners import choose
from buildtool.verify.session import carry_on


def name_culprit(project: Project, execution: Execution, require: Requirement) -> None:
    """Name a culprit in the first outcome that breaks what is required, or else changes any bit.

    Only one case is blamed, since each search may build the whole series.
    """
    for broken in (require, "bitwise"):
        for group in execution.plan.groups:
            outcome = execution.outcome_of(group)
            if outcome.result and judge.breaks(outcome.result, broken):
                if group.id not in execution.reused:
                    blamed = outcome.result.replace(culprit=_culprit(project, execution, group, broken))
                    execution.outcomes[group.id] = outcome.replace(result=blamed)
                return


def _culprit(project: Project, execution: Execution, group: CaseGroup, require: Requirement) -> str | None:
    setup = replace(execution.setup, checkpoint=carry_on)
    pair = setup.pair
    assert pair.candidate.built
    # The unpatched build can't differ from itself, unless a variant makes it.
    start_is_clear = pair.kind == "unpatched" and not group.variant
    with choose.runner_to_repeat(setup, group, execution.outcome_of(group)) as runner:

        def breaks(prefix: Built) -> bool:
            outcome = runner.compare(resolve.resolve(prefix), group)
            if outcome.smoke and outcome.has_crashed:
                raise outcome.smoke.error()
            return classify(outcome, require)[0] == "bad"

        return search(project, pair.candidate.built, breaks, len(pair.fixes), start_is_clear=start_is_clear)


def search(
    project: Project,
    built: Built,
    breaks: Callable[[Built], bool],
    start: int,
    *,
    start_is_clear: bool = False,
) -> str | None:
    """The last patch of the shortest prefix that builds and breaks the requirement, after the first `start`.

    Prefixes are tried in order, not bisected: a later patch can undo what an earlier one did.
    """
    steps = project.series.steps
    tried: list[dict[str, str]] = []
    for length in range(start + start_is_clear, len(steps)):
        try:
            prefix = project.build(built.arch, length)
            if prefix.files in tried:
                continue
            tried.append(prefix.files)
            broken = prefix.files == built.files or breaks(prefix)
        except (BuildError, SmokeError) as error:
            upto = f"up to {steps[length - 1].name}" if length else "without its patches"
            events.note(
                f"The series {upto} can't be judged, so a later patch may be blamed for it. {error.message}"
            )
            continue
        if broken and length == start:
            events.note("The source differs from the reference before any patch, so no patch is blamed.")
            return None
        if broken:
            return steps[length - 1].name
    return next((step.name for step in reversed(steps[start:]) if step.changes), None)
