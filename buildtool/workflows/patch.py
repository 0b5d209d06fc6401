"""The steps of `patch edit`, `save`, `rebase` and `import`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from buildtool import store
from buildtool.patching import importing, rebasing, saving
from buildtool.patching.checkout import Checkout
from buildtool.patching.importing import Imported
from buildtool.patching.saving import Saved
from buildtool.source.locked import load_as_locked
from buildtool.targets.project import Project


@contextmanager
def _alone(project: Project) -> Iterator[Project]:
    """Wait for any other run that changes patches, and yield the project as that run left it."""
    with store.lock("patches", "a series of patches"):
        yield replace(project, file=load_as_locked(project.file.path))


def _checkout(project: Project, folder: Path | None) -> Checkout:
    checkout = Checkout((folder or project.file.path.with_suffix(".edit")).absolute())
    checkout.recover()
    return checkout


def edit(given: Project, folder: Path | None) -> Path:
    with _alone(given) as project:
        checkout = _checkout(project, folder)
        rebasing.forget_unstarted(checkout)
        checkout.prepare(project.git, project.series, project.patches, temporary=False)
        return checkout.folder


def save(given: Project, folder: Path | None) -> Saved:
    with _alone(given) as project:
        checkout = _checkout(project, folder)
        rebasing.forget_unstarted(checkout)
        return saving.save(project.git, project.file, project.patches, checkout, project.base, {})


def rebase(given: Project, folder: Path | None, onto: str) -> Saved:
    with _alone(given) as project:
        checkout = _checkout(project, folder)
        rebasing.forget_unstarted(checkout)
        wanted = rebasing.resolve(project.git, project.file, onto)
        if not rebasing.was_interrupted(checkout, wanted):
            checkout.prepare(project.git, project.series, project.patches, temporary=True)
            rebasing.begin(project.git, checkout, wanted)
        return _finish_rebase(project, checkout)


def continue_rebase(given: Project, folder: Path | None) -> Saved:
    with _alone(given) as project:
        return _finish_rebase(project, _checkout(project, folder))


def _finish_rebase(project: Project, checkout: Checkout) -> Saved:
    done = rebasing.advance(checkout)
    saved = saving.save(project.git, project.file, project.patches, checkout, done.base, done.pin)
    checkout.remove_if_temporary()
    return saved


def abort_rebase(given: Project, folder: Path | None) -> None:
    with _alone(given) as project:
        checkout = _checkout(project, folder)
        rebasing.abort(checkout)
        checkout.remove_if_temporary()


def import_patch(given: Project, path: Path, max_fuzz: int) -> Imported:
    with _alone(given) as project:
        return importing.add(project.git, project.file, project.series, project.patches, path, max_fuzz)
