"""`follow`: try a recipe on the newest upstream, say what changed, and move the recipe there if all holds."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from buildtool import events, store
from buildtool.bench.report import Gate
from buildtool.document import Document
from buildtool.errors import BuildtoolError, DamagedStoreError, UsageError
from buildtool.patching import moving, saving
from buildtool.patching.layout import Outcome
from buildtool.recipe import journal, lock
from buildtool.recipe.schema import Source
from buildtool.source import patches, upstream
from buildtool.source.series import ConflictError
from buildtool.targets import resolve
from buildtool.targets.inputs import Inputs
from buildtool.targets.moved import Moved
from buildtool.targets.project import Project
from buildtool.verify.summary import Summary
from buildtool.workflows import bases, locate, trial
from buildtool.workflows.bases import UpstreamChange
from buildtool.workflows.trial import Failure, FailureStatus, Trial


@dataclass(frozen=True)
class Request:
    onto: str | None = None
    write: bool = False
    blame: bool = True  # whether to search for the patch that fails, and the newest commit that works
    compare: bool = True  # whether to compare the old base with the new


@dataclass(frozen=True)
class Pull:
    """A pull request, or another entry of `source.merge`."""

    name: str
    commit: str
    status: Literal["unchanged", "updated", "merged"]


class Followed(Document):
    status: Literal["current", "ready"] | FailureStatus
    commit: str
    previous: str  # the pin
    commits: int | None = None  # between them on the main line; None if the repo has no history
    pulls: tuple[Pull, ...] = ()
    patches: tuple[Outcome, ...] = ()
    dropped: tuple[str, ...] = ()  # the pull requests and patches that upstream has taken
    parity: Summary | None = None
    gate: Gate | None = None
    upstream: tuple[UpstreamChange, ...] = ()
    culprit: str | None = None
    last_good: str | None = None
    first_bad: str | None = None
    first_bad_subject: str | None = None
    written: tuple[Path, ...] = ()


def follow(project: Project, inputs: Inputs, request: Request) -> tuple[Followed, BuildtoolError | None]:
    """Return the report, and the failure that sets the exit code."""
    files_before = _content(project)
    _refuse_what_must_fail(project, inputs, request)
    old = upstream.exact(project.recipe.source, project.base)
    new = upstream.newest(project.git, old, request.onto)
    pulls = tuple(_pulls(project, old, new))
    found = Followed(status="current", commit=str(new.commit), previous=str(old.commit), pulls=pulls)
    if failure := _conflict_on_pin(project):
        return found.replace(status=failure.status, culprit=failure.culprit), failure.error
    if _commits(new) == _commits(old):
        _warn_if_unlocked(project)
        return found.replace(commits=0), None

    if request.write:
        moving.require_rewritable(project.file, new)
    line = upstream.main_line(project.git, new, found.previous, found.commit)
    tried = trial.run(inputs, project, new, find_culprit=request.blame)
    found = _with_trial(found.replace(commits=len(line) - 1 if line else None), project, tried)
    if request.compare and tried.moved and found.status != "build-failed":
        with _optional("What upstream itself changed"):
            found = found.replace(upstream=tuple(bases.compare(inputs, project, tried.moved.project)))
    if tried.failure and request.blame and not tried.failure.of_machine:
        if tried.moved and found.status in ("build-failed", "slower"):
            with _optional("The patch at fault"):
                found = found.replace(culprit=locate.culprit(inputs, project, tried.moved, tried.failure))
        with _optional("The newest commit that works"):
            found = _with_boundary(found, project, inputs, new, line, tried.failure)
    if tried.failure:
        return found, tried.failure.error
    if request.write and tried.moved:
        found = found.replace(written=_write(project, tried.moved, files_before))
    return found, None


def _refuse_what_must_fail(project: Project, inputs: Inputs, request: Request) -> None:
    upstream.require_repo(project.recipe.source)
    resolve.require_server(project)
    if request.write:
        saving.require_own(project.file)
    if inputs.require_reference()[1] != "unpatched":
        events.note("The recipe names its own reference, which does not move. A new build must equal that.")


def _conflict_on_pin(project: Project) -> Failure | None:
    """Return the conflict of a series that doesn't fit its own pin, as when a branch with no lock has moved."""
    try:
        _ = project.series
    except ConflictError as error:
        _warn_if_unlocked(project)
        name = next(patch["name"] for patch in error.data["patches"] if patch["status"] == "conflicts")
        return Failure("conflict", error, name)
    return None


def _commits(source: Source) -> list[str | None]:
    return [pin.commit for pin in (source, *source.merge)]


def _warn_if_unlocked(project: Project) -> None:
    file, source = project.file, project.recipe.source
    names = [pin.name for pin in (source, *source.merges) if not (pin.commit or pin.tag)]
    if names and not any(path.with_suffix(".lock").exists() for path in (file.path, *file.extended)):
        events.warn(
            f"With no lock, the recipe always builds the newest commit of {', '.join(names)}, untried. "
            "Run `buildtool lock` to hold it until `follow` has checked the next."
        )


def _pulls(project: Project, old: Source, new: Source) -> Iterator[Pull]:
    held: dict[tuple[str, str | None], str | None]
    held = {(pin.repo, pin.ref): pin.commit for pin in (old, *old.merges) if pin.ref}
    for pin in ([new] if new.pr else []) + new.merges:
        commit = str(pin.commit)
        if pin is not new and upstream.has_landed(project.git, new, pin):
            yield Pull(pin.name, commit, "merged")
        elif held.get((pin.repo, pin.ref), commit) != commit:
            yield Pull(pin.name, commit, "updated")
        else:
            yield Pull(pin.name, commit, "unchanged")


def _with_trial(found: Followed, project: Project, tried: Trial) -> Followed:
    outcomes = tuple(_outcomes(project, tried.moved)) if tried.moved else ()
    dropped = [pull.name for pull in found.pulls if pull.status == "merged"]
    dropped += [patch.name for patch in outcomes if patch.status == "dropped"]
    found = found.replace(patches=outcomes, dropped=tuple(dropped), parity=tried.parity, gate=tried.gate)
    if tried.failure:
        return found.replace(status=tried.failure.status, culprit=tried.failure.culprit)
    return found.replace(status="ready")


def _outcomes(project: Project, moved: Moved) -> Iterator[Outcome]:
    kept = {patch.origin: patch for patch in moved.move.patches}
    for patch in project.patches:
        if patch.path not in kept:
            yield Outcome(patch.name, "dropped")
        else:
            yield Outcome(patch.name, "changed" if kept[patch.path].changed else "unchanged")


@contextmanager
def _optional(question: str) -> Iterator[None]:
    """Turn a failure to answer a further question into a warning: the status is known already."""
    try:
        yield
    except DamagedStoreError:
        raise
    except BuildtoolError as error:
        events.warn(f"{question} can't be told. {error.message}")


def _with_boundary(
    found: Followed, project: Project, inputs: Inputs, source: Source, line: list[str], failure: Failure
) -> Followed:
    if not line:
        events.note("Without the history between the two commits, the newest that works can't be told.")
        return found
    events.note("Searching for the newest commit that works; --no-blame skips this.")
    boundary = locate.boundary(inputs, project, source, line, failure)
    if boundary is None:
        updated = ", ".join(pull.name for pull in found.pulls if pull.status == "updated")
        cause = f", with the new commits of {updated}" if updated else ""
        events.note(f"It fails on {line[0][:9]} too{cause}, so no later commit of upstream is to blame.")
        return found
    subject = project.git.text("log", "-1", "--format=%s", boundary.first_bad)
    return found.replace(
        last_good=boundary.last_good, first_bad=boundary.first_bad, first_bad_subject=subject
    )


def _content(project: Project) -> object:
    """Return all of the user's files that a move starts from, as they are now."""
    file = project.file
    recipes = [path.read_bytes() for path in (file.path, *file.extended, lock.path_of(file)) if path.exists()]
    return recipes, patches.read_all(file.recipe.patches)


def _write(project: Project, moved: Moved, files_before: object) -> tuple[Path, ...]:
    with store.lock("patches", "a series of patches"):
        if _content(project) != files_before:
            raise UsageError(
                f"{project.name}, its lock or its patches changed while they were tried. Nothing was written.",
                "Run the command again. It reuses the builds and the verdicts that still apply.",
            )
        files = moving.changed_files(project.git, project.file, moved.move)
        journal.write(files)
    return tuple(files)
