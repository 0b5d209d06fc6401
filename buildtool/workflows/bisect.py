"""`bisect`: finds the first upstream commit at which a profile fails a case, changes its bits or slows down."""

from dataclasses import dataclass
from functools import cache, partial

from buildtool import events
from buildtool.bench import paired_speed
from buildtool.errors import InconclusiveError, PatchError
from buildtool.recipe.cuda_arch import Arch
from buildtool.search.commit_checks import BitsCheck, mark_by_loading, require_profiles_load
from buildtool.search.commits import (
    UNTESTABLE_ERRORS,
    BisectResult,
    BuildCommit,
    MarkBuild,
    MarkedCommit,
    find_first_bad_commit,
    mark_commit,
)
from buildtool.search.slowdown import SlowdownMeasurement, SpeedCheck, choose_speed_check, is_surely_slower
from buildtool.server.server_build import ServerBuild
from buildtool.source import fetch, git_bisect, upstream
from buildtool.system import pausing
from buildtool.targets import planning, resolve
from buildtool.targets.project import Project
from buildtool.targets.recipe_moving import move_recipe
from buildtool.targets.verify_request import VerifyRequest


@dataclass(frozen=True)
class SpeedQuestion:
    """How `bisect --slower` measures each commit. Where a value is None, the recipe's is used."""

    rounds: int | None
    tokens: int | None
    depths: tuple[int, ...]


@dataclass(frozen=True)
class BisectQuestion:
    """The range to search, and what makes a commit bad. By default, that is any change in its bits."""

    # The names of the range's ends. If `good_ref` is None, the range starts at the recipe's pin.
    good_ref: str | None
    bad_ref: str
    # Whether a commit is bad only if a profile doesn't load.
    load_only: bool = False
    # If this is given, a commit is bad if it is slower.
    slower: SpeedQuestion | None = None
    # Whether each commit is built with the recipe's merges and patches.
    with_patches: bool = False


def bisect(project: Project, request: VerifyRequest, question: BisectQuestion) -> BisectResult:
    """Return the first bad commit. Raises `InconclusiveError` if no single commit can be named."""
    resolve.require_server(project)
    arch = resolve.require_single_arch(project)
    build_commit = cache(partial(_build_commit, project, arch, question.with_patches))
    good_commit, bad_commit = _fetch_range(project, question)
    good_build = build_commit(good_commit)
    pausing.stop_units()
    require_profiles_load(request, good_build)

    if question.slower:
        return _bisect_speed(project, request, question.slower, good_commit, bad_commit, build_commit)

    mark_build: MarkBuild
    if question.load_only:
        mark_build = partial(mark_by_loading, request)
    else:
        plan = planning.plan_between_commits(request, build_commit(good_commit))
        mark_build = BitsCheck(plan, build_commit(good_commit), request.timeout).mark_build
    bad_end = mark_commit(build_commit, mark_build, bad_commit)
    if bad_end.mark != "bad":
        raise _not_bad_error(bad_end, "Choose another --bad, or use --load-only.")
    return find_first_bad_commit(project.git, good_commit, bad_end, build_commit, mark_build)


def _bisect_speed(
    project: Project,
    request: VerifyRequest,
    question: SpeedQuestion,
    good_commit: str,
    bad_commit: str,
    build_commit: BuildCommit,
) -> BisectResult:
    """Return the first commit that has lost over half of the speed which `bad_commit` has lost."""
    settings = paired_speed.default_settings(project.recipe.bench, request.timeout, question.depths)
    settings = settings.replace(
        rounds=question.rounds or settings.rounds, tokens=question.tokens or settings.tokens
    )
    speed_check = choose_speed_check(
        build_commit(good_commit), build_commit(bad_commit), request.prepare_profiles(), settings
    )
    if isinstance(speed_check, str):
        unclear_end = MarkedCommit(bad_commit, "skip", reason=speed_check)
        raise _not_bad_error(unclear_end, "Raise --rounds or --tokens, or choose another --bad.")

    bad_end = MarkedCommit(bad_commit, "bad", speed_check.describe_change(speed_check.total_change))
    result = find_first_bad_commit(project.git, good_commit, bad_end, build_commit, speed_check.mark_build)
    parent_commit = project.git.run_for_text("rev-parse", f"{result.first_bad}^")
    return _confirm_slowdown(result, speed_check, build_commit, parent_commit)


def _confirm_slowdown(
    result: BisectResult, speed_check: SpeedCheck, build_commit: BuildCommit, parent_commit: str
) -> BisectResult:
    """Return the result with its commit measured against its parent, or raise unless it is surely slower.

    A single wrong mark, caused by noise, would have led the search to another commit.
    """
    commit = str(result.first_bad)
    try:
        step_change = speed_check.measure_against_parent(build_commit(parent_commit), build_commit(commit))
    except UNTESTABLE_ERRORS as error:
        events.warn(error.message)
        step_change = None

    total_change = speed_check.total_change
    measurement = SlowdownMeasurement(
        profile=speed_check.profile.name, figure=speed_check.figure, total=total_change, step=step_change
    )
    description = f"Against the commit before it, {speed_check.describe_change(step_change)}"
    reason = f"{description}; the whole range has {total_change.delta:+.1%}."
    result = result.replace(slowdown=measurement, reason=reason)
    if not is_surely_slower(step_change):
        raise InconclusiveError(
            f"Can't tell which commit made it slower. The search ended at {commit[:9]}. {description}.",
            "The loss may be spread over many commits, or the machine is noisy. Raise --rounds or --tokens.",
            id="slowdown-not-confirmed",
            data=result.replace(first_bad=None, subject=None).to_json(),
        )
    return result


def _fetch_range(project: Project, question: BisectQuestion) -> tuple[str, str]:
    """Fetch the history of the range, and return its good commit and its bad commit."""
    git = project.git
    source = project.recipe.source
    if question.with_patches:
        upstream.require_repo(source)

    def fetch_commit(ref: str) -> str:
        return fetch.fetch_pin(
            git, fetch.pin_for_name(git, source.repo, ref), None, source.mirrors, fresh=True
        )

    good_commit = fetch_commit(question.good_ref) if question.good_ref else project.base.commit
    bad_commit = fetch_commit(question.bad_ref)
    if question.with_patches and source.pr and not question.good_ref:
        # The pin is a pull request, so the range starts where that forked from the main line.
        main_line = upstream.main_line_commits(git, source, good_commit, bad_commit)
        if main_line:
            good_commit = main_line[0]
    git_bisect.fetch_bisect_range(git, good_commit, bad_commit, upstream.list_repos(source))
    return good_commit, bad_commit


def _build_commit(project: Project, arch: Arch, with_patches: bool, commit: str) -> ServerBuild:
    """Return the build of a commit, either bare or with the recipe's merges and patches moved onto it."""
    if not with_patches:
        return resolve.resolve(project.build_commit(commit, arch))
    source = upstream.source_at_commit(
        upstream.with_resolved_commits(project.recipe.source, project.base), commit
    )
    try:
        return resolve.resolve(move_recipe(project, source).project.build(arch))
    except PatchError as error:
        raise PatchError(
            f"On {commit[:9]}, {error.message}",
            "Choose a commit that the patches can be rebased onto; `buildtool follow` finds the newest.",
            id="bisect-patches-do-not-apply",
        ) from error


def _not_bad_error(bad_end: MarkedCommit, hint: str) -> InconclusiveError:
    """Return the error for a range whose --bad commit did not turn out bad."""
    return InconclusiveError(
        f"{bad_end.commit[:9]} is not known to be bad: {bad_end.reason}",
        hint,
        id="bisect-end-not-bad",
        data=BisectResult(first_bad=None, candidates=(), tested=(bad_end,)).to_json(),
    )
