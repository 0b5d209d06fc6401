"""Finds the patch that is to blame for a failure, by trying prefixes of the series.

A prefix is the series cut off after some patch. Prefixes are tried in order and not bisected, since a later
patch can undo what an earlier patch did.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from buildtool import events
from buildtool.builder.build_store import StoredBuild
from buildtool.errors import BuildError, SmokeError
from buildtool.recipe.schema import Requirement
from buildtool.search.classify import classify_outcome
from buildtool.targets import resolve
from buildtool.targets.project import Project
from buildtool.verify import judge
from buildtool.verify.cases.request_session import never_stop
from buildtool.verify.execute import Execution
from buildtool.verify.plan.verify_plan import CaseGroup
from buildtool.verify.runners import choose_runner


def blame_first_difference(project: Project, execution: Execution, require: Requirement) -> None:
    """Write the culprit patch into the first outcome that breaks `require`, or else that changes any bit.

    Only one outcome is blamed, since each search may build every prefix of the series.
    """
    for requirement in (require, "bitwise"):
        for group in execution.plan.groups:
            outcome = execution.outcome_of(group)
            if not (outcome.result and judge.breaks_requirement(outcome.result, requirement)):
                continue
            if group.id not in execution.reused:
                culprit = _find_culprit_of_group(project, execution, group, requirement)
                execution.outcomes[group.id] = outcome.replace(result=outcome.result.replace(culprit=culprit))
            return


def _find_culprit_of_group(
    project: Project, execution: Execution, group: CaseGroup, requirement: Requirement
) -> str | None:
    """Repeat a group of cases on prefixes of the series, and return the patch that makes it break `requirement`."""
    # The deadline of the verification doesn't apply to the search.
    setup = replace(execution.setup, checkpoint=never_stop)
    pair = setup.pair
    assert pair.candidate.built
    # The unpatched build can't differ from itself, unless a variant makes it.
    is_base_known_good = pair.kind == "unpatched" and not group.variant
    with choose_runner.open_runner_to_repeat(setup, group, execution.outcome_of(group)) as runner:

        def is_bad(prefix_build: StoredBuild) -> bool:
            outcome = runner.compare(resolve.resolve(prefix_build), group)
            if outcome.smoke and outcome.has_crashed:
                raise outcome.smoke.as_error()
            mark, _ = classify_outcome(outcome, requirement)
            return mark == "bad"

        return _find_end_of_shortest_bad_prefix(
            project, pair.candidate.built, is_bad, len(pair.fixes), is_base_known_good=is_base_known_good
        )


def _find_end_of_shortest_bad_prefix(
    project: Project,
    whole_build: StoredBuild,
    is_bad: Callable[[StoredBuild], bool],
    fix_count: int,
    *,
    is_base_known_good: bool,
) -> str | None:
    """Return the last patch of the shortest prefix that compiles and is bad, or None if the base is bad already.

    The base is the source with its first `fix_count` patches, which are build fixes and are never blamed.
    """
    steps = project.series.steps
    shortest_length = fix_count + 1 if is_base_known_good else fix_count
    tried_file_hashes: list[dict[str, str]] = []
    for length in range(shortest_length, len(steps)):
        try:
            prefix_build = project.build(whole_build.arch, length)
            if prefix_build.files in tried_file_hashes:
                continue
            tried_file_hashes.append(prefix_build.files)
            is_prefix_bad = prefix_build.files == whole_build.files or is_bad(prefix_build)
        except (BuildError, SmokeError) as error:
            extent = f"up to {steps[length - 1].name}" if length else "without its patches"
            events.note(
                f"The series {extent} can't be judged, so a later patch may be blamed for it. {error.message}"
            )
            continue
        if not is_prefix_bad:
            continue
        if length == fix_count:
            events.note("The source differs from the reference before any patch, so no patch is blamed.")
            return None
        return steps[length - 1].name

    # No shorter series is bad, which leaves the last patch that changes a file.
    for step in reversed(steps[fix_count:]):
        if step.changes:
            return step.name
    return None


def find_patch_after_longest_good_prefix(
    patch_names: Sequence[str], is_good: Callable[[int], bool], count_fixes: Callable[[], int]
) -> str | None:
    """Return the patch that follows the longest good prefix of a bad series, or None if the base is bad too.

    The shortest bad prefix would not do here, since a patch may compile only together with a later patch.
    `is_good` takes the length of a prefix. `count_fixes` gives the number of build fixes; it may compile, so it
    is called only if the source is bad without any patch.
    """
    base_length = 0
    if not is_good(0):
        base_length = count_fixes()
        if base_length == 0 or not is_good(base_length):
            exception = " but the build fixes" if base_length else ""
            events.note(f"It fails without any patch{exception} too, so no patch is blamed.")
            return None
    for length in range(len(patch_names) - 1, base_length, -1):
        if is_good(length):
            return patch_names[length]
    return patch_names[base_length]
