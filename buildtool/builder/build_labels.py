"""Remembers the recipe and the patches that a stored build was last asked for with.

A build's key holds no names, so the names are kept in a file beside the build.
"""

from pydantic import ValidationError

from buildtool.builder.build_store import StoredBuild
from buildtool.formats.document import Document
from buildtool.state import store
from buildtool.state.versioned import read_versioned_json

_FORMAT = 1
_FILE_NAME = "label.json"


class BuildLabel(Document):
    """The names of the recipe and the patches of a stored build."""

    format: int
    recipe: str
    patches: tuple[str, ...]
    is_whole: bool  # False for a reference build, or for a build of only part of a series


def read_label(built: StoredBuild) -> BuildLabel | None:
    """Return a build's label. A build from release 0.1.0 that has not been used since has none."""
    try:
        return BuildLabel.model_validate(read_versioned_json(built.folder / _FILE_NAME, _FORMAT))
    except ValidationError:
        return None


def write_label(built: StoredBuild, recipe: str, patches: tuple[str, ...], *, is_whole: bool) -> None:
    """Label a build. Only the label of a whole series replaces an earlier label."""
    label = BuildLabel(format=_FORMAT, recipe=recipe, patches=patches, is_whole=is_whole)
    earlier_label = read_label(built)
    if earlier_label is None or (is_whole and earlier_label != label):
        store.write_json(built.folder / _FILE_NAME, label.to_json())
