"""Remembers the recipe and the patches that a stored build was last asked for with.

A build's key holds no names, so the names are kept in a file beside the build.
"""

from pydantic import ValidationError

from buildtool import store
from buildtool.builder.products import Built
from buildtool.document import Document

_FORMAT = 1
_FILE_NAME = "label.json"


class Label(Document):
    """The names of the recipe and the patches of a stored build."""

    format: int
    recipe: str
    patches: tuple[str, ...]
    is_whole: bool  # False for a reference build, or for a build of only part of a series


def read(built: Built) -> Label | None:
    """Return a build's label. A build from release 0.1.0 that has not been used since has none."""
    try:
        return Label.model_validate(store.read_json(built.folder / _FILE_NAME))
    except ValidationError:
        return None


def write(built: Built, recipe: str, patches: tuple[str, ...], *, is_whole: bool) -> None:
    """Label a build. Only the label of a whole series replaces an earlier label."""
    label = Label(format=_FORMAT, recipe=recipe, patches=patches, is_whole=is_whole)
    earlier_label = read(built)
    if earlier_label is None or (is_whole and earlier_label != label):
        store.write_json(built.folder / _FILE_NAME, label.to_json())
