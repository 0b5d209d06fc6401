"""The step of `follow` that traces a failed trial to a patch and to a commit.

The searches are in `buildtool.search`. This module gives them the cheapest check that shows the failure.
"""

from collections.abc import Sequence
from dataclasses import replace

from buildtool import events
from buildtool.errors import BuildError, SmokeError
from buildtool.recipe.schema import Source
from buildtool.search.commits import CommitBoundary, find_newest_good_commit
from buildtool.search.patches import find_patch_after_longest_good_prefix
from buildtool.server.server_build import ServerBuild
from buildtool.source import upstream
from buildtool.source.git_bisect import BisectMark
from buildtool.targets import resolve
from buildtool.targets.build_fixes import count_fixes_for_base
from buildtool.targets.project import Project
from buildtool.targets.recipe_moving import MovedRecipe
from buildtool.targets.verify_request import VerifyRequest
from buildtool.verify.runners import smoke_test
from buildtool.workflows.steps import trial
from buildtool.workflows.steps.trial import RecipeFailure

_MARK_WORDS = {
    "good": "does not have this failure",
    "bad": "fails in the same way",
    "skip": "fails in another way",
}


def find_culprit_patch(
    request: VerifyRequest, project: Project, moved_recipe: MovedRecipe, failure: RecipeFailure
) -> str | None:
    """Return the patch of a moved recipe that causes `failure`, or None if no patch does."""
    patch_names = [patch.name for patch in moved_recipe.project.patches]

    def is_prefix_good(length: int) -> bool:
        return _mark_recipe(request, project, moved_recipe.with_first_patches(length), failure) == "good"

    def count_kept_fixes() -> int:
        """Return how many of the old pin's build fixes are still in the moved series."""
        fix_count = max(count_fixes_for_base(project, arch) for arch in project.arches)
        return sum(patch.name in patch_names for patch in project.patches[:fix_count])

    if not patch_names:
        return None
    if failure.status == "build-failed" and is_prefix_good(len(patch_names)):
        # The whole series builds, so it is the reference or a later check that fails.
        return None
    return find_patch_after_longest_good_prefix(patch_names, is_prefix_good, count_kept_fixes)


def find_newest_working_commit(
    request: VerifyRequest, project: Project, source: Source, commits: Sequence[str], failure: RecipeFailure
) -> CommitBoundary | None:
    """Search `commits`, whose last has `failure`, for the newest on which the recipe passes a whole trial.

    Return None if the recipe fails on the first commit too.
    """

    def has_failure(sought_failure: RecipeFailure, commit: str) -> bool:
        mark = _mark_source(request, project, upstream.source_at_commit(source, commit), sought_failure)
        events.note(f"{sought_failure.status}: {commit[:9]} {_MARK_WORDS[mark]}.")
        return mark == "bad"

    def run_all_checks(commit: str) -> RecipeFailure | None:
        new_failure = trial.try_recipe(
            request, project, upstream.source_at_commit(source, commit), find_culprit=False
        ).failure
        if new_failure and new_failure.is_machine_at_fault:
            raise new_failure.error
        return new_failure

    return find_newest_good_commit(commits, failure, has_failure, run_all_checks)


def _mark_source(
    request: VerifyRequest, project: Project, source: Source, failure: RecipeFailure
) -> BisectMark:
    """Move the recipe to `source`, and return its mark as `_mark_recipe` does."""
    moved_recipe = trial.try_move(project, source)
    if isinstance(moved_recipe, RecipeFailure):
        return "bad" if failure.status == "conflict" else "skip"
    if failure.status == "conflict":
        return "good"
    return _mark_recipe(request, project, moved_recipe.project, failure)


def _mark_recipe(
    request: VerifyRequest, pinned_project: Project, moved_project: Project, failure: RecipeFailure
) -> BisectMark:
    """Return `bad` if a moved recipe has `failure`, `good` if it doesn't, and `skip` if another failure hides it.

    The checks run from the cheapest to the dearest, and only as far as is needed to show this kind of failure.
    """
    request = replace(request, origin=moved_project)
    is_build_failure = isinstance(failure.error, BuildError)
    is_load_failure = isinstance(failure.error, SmokeError)

    if is_load_failure and request.fetch_and_preflight():
        return "bad"

    try:
        builds = resolve.build_candidates(request.origin)
    except BuildError:
        return "bad" if is_build_failure else "skip"
    if is_build_failure:
        return "good"

    if failure.status == "regression":
        return "bad" if trial.check_base(request, pinned_project, moved_project) else "good"
    if is_load_failure:
        return "good" if _do_all_profiles_load(request, builds) else "bad"
    if request.fetch_and_preflight():
        return "skip"

    if failure.status == "slower":
        _, new_failure = trial.check_speed(request)
    else:
        _, new_failure = trial.check_parity(request)
    if new_failure is None:
        return "good"
    if new_failure.is_machine_at_fault:
        raise new_failure.error
    return "bad" if new_failure.status == failure.status else "skip"


def _do_all_profiles_load(request: VerifyRequest, builds: Sequence[ServerBuild]) -> bool:
    """Return whether every profile passes its smoke test on each build that this machine can run."""
    for build in builds:
        if build.why_cannot_run:
            continue
        for profile in request.prepare_profiles():
            if smoke_test.run_smoke_test(build, profile, request.timeout).status != "passed":
                return False
    return True
