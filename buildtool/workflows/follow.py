"""`follow`: tries a recipe on the newest upstream, says what changed, and moves the recipe if all checks pass."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from buildtool import events
from buildtool.bench.bench_report import SpeedGate
from buildtool.errors import BuildtoolError, DamagedStoreError, UsageError
from buildtool.formats.document import Document
from buildtool.patching import moving, saving
from buildtool.patching.layout import PatchOutcome
from buildtool.recipe import journal, lockfile
from buildtool.recipe.schema import Source
from buildtool.source import patches, upstream
from buildtool.source.series import PatchConflictError
from buildtool.state import store
from buildtool.targets import resolve
from buildtool.targets.project import Project
from buildtool.targets.recipe_moving import MovedRecipe
from buildtool.targets.verify_request import VerifyRequest
from buildtool.verify.reporting.summary import VerifySummary
from buildtool.workflows.steps import building_ahead
from buildtool.workflows.steps.trial import FailureStatus, RecipeFailure, RecipeTrial, try_recipe
from buildtool.workflows.steps.trial_blame import find_culprit_patch, find_newest_working_commit
from buildtool.workflows.steps.upstream_changes import UpstreamChange, compare_bases


@dataclass(frozen=True)
class FollowOptions:
    """Where `follow` moves to, and how much it does."""

    # A commit, a tag, a branch or pr:N. The default is the newest upstream.
    onto: str | None = None
    # Whether to change the user's files if all checks pass.
    write: bool = False
    # Whether to search for the patch that fails, and for the newest commit that works.
    blame: bool = True
    # Whether to compare the old base with the new base.
    compare: bool = True


@dataclass(frozen=True)
class FollowedPull:
    """What has become of a pull request, or of another entry of `source.merge`."""

    name: str
    commit: str
    status: Literal["unchanged", "updated", "merged"]


class FollowReport(Document):
    """What `follow` found. These are the keys of its JSON."""

    status: Literal["current", "ready"] | FailureStatus
    # The commit that was tried, and the commit that the recipe pins.
    commit: str
    previous: str
    # The number of commits between the two on the main line, or None if the repository has no history.
    commits: int | None = None
    pulls: tuple[FollowedPull, ...] = ()
    patches: tuple[PatchOutcome, ...] = ()
    # The pull requests and the patches that upstream has merged.
    dropped: tuple[str, ...] = ()
    parity: VerifySummary | None = None
    gate: SpeedGate | None = None
    upstream: tuple[UpstreamChange, ...] = ()
    culprit: str | None = None
    last_good: str | None = None
    first_bad: str | None = None
    first_bad_subject: str | None = None
    written: tuple[Path, ...] = ()


def follow(
    project: Project, request: VerifyRequest, options: FollowOptions
) -> tuple[FollowReport, BuildtoolError | None]:
    """Try a recipe on a newer source. Return the report, and the failure that sets the exit code."""
    files_before = _read_user_files(project)
    _refuse_what_must_fail(project, request, options)

    old_source = upstream.with_resolved_commits(project.recipe.source, project.base)
    new_source = upstream.newest_source(project.git, old_source, options.onto)
    report = FollowReport(
        status="current",
        commit=str(new_source.commit),
        previous=str(old_source.commit),
        pulls=tuple(_follow_pulls(project, old_source, new_source)),
    )
    conflict = _find_conflict_on_pin(project)
    if conflict:
        return report.replace(status=conflict.status, culprit=conflict.culprit), conflict.error
    if _pinned_commits(new_source) == _pinned_commits(old_source):
        _warn_if_unlocked(project)
        return report.replace(commits=0), None

    if options.write:
        moving.require_rewritable(project.file, new_source)
    main_line = upstream.main_line_commits(project.git, new_source, report.previous, report.commit)
    report = report.replace(commits=len(main_line) - 1 if main_line else None)

    if options.compare:
        building_ahead.build_bases_before_pause(project)
    recipe_trial = try_recipe(request, project, new_source, find_culprit=options.blame)
    report = _with_trial(report, project, recipe_trial)
    moved_recipe = recipe_trial.moved_recipe
    failure = recipe_trial.failure

    if options.compare and moved_recipe and report.status != "build-failed":
        with _warn_on_failure("What upstream itself changed"):
            report = report.replace(upstream=tuple(compare_bases(request, project, moved_recipe.project)))

    if failure:
        if options.blame and not failure.is_machine_at_fault:
            # For the other kinds of failure, the trial has named the patch already.
            if moved_recipe and report.status in ("build-failed", "slower"):
                with _warn_on_failure("The patch at fault"):
                    report = report.replace(
                        culprit=find_culprit_patch(request, project, moved_recipe, failure)
                    )
            with _warn_on_failure("The newest commit that works"):
                report = _with_newest_working_commit(report, project, request, new_source, main_line, failure)
        return report, failure.error

    if options.write and moved_recipe:
        report = report.replace(written=_write_moved_recipe(project, moved_recipe, files_before))
    return report, None


def _refuse_what_must_fail(project: Project, request: VerifyRequest, options: FollowOptions) -> None:
    """Raise, before any long work, if the recipe can't be followed, verified or written."""
    upstream.require_repo(project.recipe.source)
    resolve.require_server(project)
    if options.write:
        saving.require_own_recipe(project.file)
    if request.require_reference().kind != "unpatched":
        events.note(
            "The recipe names its own reference, which does not move. A new build must equal that reference."
        )


def _find_conflict_on_pin(project: Project) -> RecipeFailure | None:
    """Return the conflict of a series that doesn't fit its own pin, as when a branch with no lock has moved."""
    try:
        project.fetch_and_patch()
    except PatchConflictError as error:
        _warn_if_unlocked(project)
        return RecipeFailure("conflict", error, error.patch_name)
    return None


def _pinned_commits(source: Source) -> list[str | None]:
    return [pin.commit for pin in (source, *source.merge)]


def _warn_if_unlocked(project: Project) -> None:
    """Warn if the recipe names a branch or a pull request, and no lock file holds that at a commit."""
    recipe_file = project.file
    source = project.recipe.source
    moving_names = [pin.name for pin in (source, *source.merges) if not (pin.commit or pin.tag)]
    lock_files = [path.with_suffix(".lock") for path in (recipe_file.path, *recipe_file.extended)]
    if moving_names and not any(path.exists() for path in lock_files):
        events.warn(
            f"With no lock, the recipe always builds the newest commit of {', '.join(moving_names)}, untried. "
            "Run `buildtool lock` to hold it until `follow` has checked the next."
        )


def _follow_pulls(project: Project, old_source: Source, new_source: Source) -> Iterator[FollowedPull]:
    """Yield what has become of each merge, and of the source itself if that is a pull request."""
    old_commits: dict[tuple[str, str | None], str | None] = {}
    for pin in (old_source, *old_source.merges):
        if pin.ref:
            old_commits[pin.repo, pin.ref] = pin.commit

    new_pins = [new_source, *new_source.merges] if new_source.pr else new_source.merges
    for pin in new_pins:
        commit = str(pin.commit)
        if pin is not new_source and upstream.has_landed(project.git, new_source, pin):
            yield FollowedPull(pin.name, commit, "merged")
        elif old_commits.get((pin.repo, pin.ref), commit) != commit:
            yield FollowedPull(pin.name, commit, "updated")
        else:
            yield FollowedPull(pin.name, commit, "unchanged")


def _with_trial(report: FollowReport, project: Project, recipe_trial: RecipeTrial) -> FollowReport:
    """Return the report with the results of the trial added."""
    patch_outcomes: tuple[PatchOutcome, ...] = ()
    if recipe_trial.moved_recipe:
        patch_outcomes = tuple(_follow_patches(project, recipe_trial.moved_recipe))
    dropped = [pull.name for pull in report.pulls if pull.status == "merged"]
    dropped += [patch.name for patch in patch_outcomes if patch.status == "dropped"]
    report = report.replace(
        patches=patch_outcomes, dropped=tuple(dropped), parity=recipe_trial.parity, gate=recipe_trial.gate
    )
    if recipe_trial.failure:
        return report.replace(status=recipe_trial.failure.status, culprit=recipe_trial.failure.culprit)
    return report.replace(status="ready")


def _follow_patches(project: Project, moved_recipe: MovedRecipe) -> Iterator[PatchOutcome]:
    """Yield for each patch whether the move dropped it, changed it or left it unchanged."""
    moved_by_path = {patch.origin: patch for patch in moved_recipe.move.patches}
    for patch in project.patches:
        if patch.path not in moved_by_path:
            yield PatchOutcome(patch.name, "dropped")
        elif moved_by_path[patch.path].changed:
            yield PatchOutcome(patch.name, "changed")
        else:
            yield PatchOutcome(patch.name, "unchanged")


@contextmanager
def _warn_on_failure(question: str) -> Iterator[None]:
    """Turn a failure to answer a further question into a warning, since the status is known already."""
    try:
        yield
    except DamagedStoreError:
        raise
    except BuildtoolError as error:
        events.warn(f"{question} can't be told. {error.message}")


def _with_newest_working_commit(
    report: FollowReport,
    project: Project,
    request: VerifyRequest,
    source: Source,
    main_line: list[str],
    failure: RecipeFailure,
) -> FollowReport:
    """Search the main line, and return the report with the last good and the first bad commit, if there are any."""
    if not main_line:
        events.note("Without the history between the two commits, the newest that works can't be told.")
        return report
    events.note("Searching for the newest commit that works; --no-blame skips this.")
    boundary = find_newest_working_commit(request, project, source, main_line, failure)
    if boundary is None:
        updated_pulls = ", ".join(pull.name for pull in report.pulls if pull.status == "updated")
        cause = f", with the new commits of {updated_pulls}" if updated_pulls else ""
        events.note(f"It fails on {main_line[0][:9]} too{cause}, so no later commit of upstream is to blame.")
        return report
    subject = project.git.run_for_text("log", "-1", "--format=%s", boundary.first_bad)
    return report.replace(
        last_good=boundary.last_good, first_bad=boundary.first_bad, first_bad_subject=subject
    )


def _read_user_files(project: Project) -> object:
    """Return the present content of the recipe, its lock and its patches, to be compared with a later reading."""
    recipe_file = project.file
    recipe_paths = (recipe_file.path, *recipe_file.extended, lockfile.lock_path_of(recipe_file))
    recipe_contents = [path.read_bytes() for path in recipe_paths if path.exists()]
    return recipe_contents, patches.read_patches(recipe_file.recipe.patches)


def _write_moved_recipe(
    project: Project, moved_recipe: MovedRecipe, files_before: object
) -> tuple[Path, ...]:
    """Write the move into the user's files, unless those were edited meanwhile. Return the changed paths."""
    with store.named_lock("patches", "a series of patches"):
        if _read_user_files(project) != files_before:
            raise UsageError(
                f"{project.name}, its lock or its patches changed while they were tried. Nothing was written.",
                "Run the command again. It reuses the builds and the verdicts that still apply.",
                id="recipe-edited-during-follow",
            )
        new_contents = moving.files_for_move(project.git, project.file, moved_recipe.move)
        journal.write_files(new_contents)
    return tuple(new_contents)
