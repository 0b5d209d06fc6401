"""Choosing, from the index of a place, the releases that `update` may move a service to."""

from collections.abc import Sequence

from buildtool import events
from buildtool.errors import PublishError
from buildtool.release.archives import machine_requirements
from buildtool.release.archives.build_manifests import BuildManifest
from buildtool.release.publishing.build_index import IndexEntry


def select_similar_entries(index_entries: Sequence[IndexEntry], installed: BuildManifest) -> list[IndexEntry]:
    """Return the entries of an installed build's recipe and backend. Raises `PublishError` if there are none.

    A CUDA build is replaced only by a CUDA build, and a CPU build only by a CPU build.
    """
    similar_entries = [
        entry
        for entry in index_entries
        if entry.recipe == installed.recipe and bool(entry.requires.sms) == bool(installed.requires.sms)
    ]
    if not similar_entries:
        raise PublishError(
            f"No published build has the same recipe and backend as the installed build, {installed.name}.",
            f"Give the place that the recipe {installed.recipe} is published to, for this kind of machine.",
            id="no-similar-build-published",
        )
    return similar_entries


def select_later_entries(
    index_entries: Sequence[IndexEntry],
    own_entry: IndexEntry | None,
    *,
    sighted: str | None,
    date: str | None,
) -> list[IndexEntry]:
    """Return the entries that were published after the current release, whose entry is `own_entry`.

    `sighted` is the time that this place gave for the release earlier. If the index now gives an earlier time or
    none, it may be an outdated copy, and its order doesn't count. `date` is when the release was first published,
    which decides for a release that came from elsewhere.
    """
    if own_entry and (own_entry.published or "") >= (sighted or ""):
        return list(index_entries[index_entries.index(own_entry) + 1 :])
    if sighted:
        return [entry for entry in index_entries if (entry.published or "") > sighted]
    return [entry for entry in index_entries if (entry.published or entry.date or "") >= (date or "")]


def can_be_taken(entry: IndexEntry) -> bool:
    """Return whether a release is verified and fits this machine. If not, say why it is skipped."""
    name = entry.release or entry.name
    if not entry.verified:
        events.note(f"{name} is skipped: its verdict is {entry.verdict}.")
        return False
    reasons = machine_requirements.list_unmet_requirements(entry.requires)
    if reasons:
        events.note(f"{name} is skipped: {reasons[0]}.")
    return not reasons
