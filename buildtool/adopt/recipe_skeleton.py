"""The skeleton of the recipe that `init` writes, with lists of what was assumed and what was not carried over."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from buildtool.adopt.server_launch import ServerLaunch
from buildtool.errors import UsageError
from buildtool.privacy import redaction


@dataclass(frozen=True)
class SkeletonProfile:
    """A profile of the new recipe, and the launch that it was made from."""

    target: str
    draft: str | None
    projector: str | None
    lines: tuple[str, ...]  # each holds one flag with its values
    env: dict[str, str]
    launch: ServerLaunch


@dataclass
class RecipeSkeleton:
    """The parts of a new recipe that have been found so far. The template recipe.yaml.j2 writes them out."""

    # The keys of `source`, or none for the default pin. All are text, but for the list under `merge`.
    source: dict[str, Any] = field(default_factory=dict)
    patches: list[str] = field(default_factory=list)
    # The files to write into the project's folder `patches`, by name.
    new_patches: dict[str, bytes] = field(default_factory=dict)
    # The shipped sets or SET/FILE that go on top of all other patches.
    shipped_patches: list[str] = field(default_factory=list)
    arches: list[str] = field(default_factory=list)
    cuda_graphs: bool = True
    builds_chat_page: bool | None = None  # None if no option of the user's build says
    build: dict[str, str] = field(default_factory=dict)  # the other keys of `build`
    cmake: dict[str, str] = field(default_factory=dict)
    launches: list[ServerLaunch] = field(default_factory=list)
    # These two are made from `launches`, once all are known.
    models: dict[str, dict[str, str]] = field(default_factory=dict)
    profiles: dict[str, SkeletonProfile] = field(default_factory=dict)
    # What could not go into the recipe, and what the input left open. Each is described for the user.
    not_carried: list[str] = field(default_factory=list, compare=False)
    assumed: list[str] = field(default_factory=list, compare=False)
    # The variable that the recipe names in place of each secret, by the secret's placeholder.
    secret_variables: dict[str, str] = field(default_factory=dict, compare=False)

    @property
    def is_empty(self) -> bool:
        """Whether no launch, source or build option has been found."""
        return not (self.launches or self.source or self.arches or self.cmake)

    def add_source(self, source: dict[str, Any], origin: str) -> None:
        """Add the keys of `source` that one more input gives. Raise `UsageError` if two inputs name other commits."""
        # An input that only names a repository leaves the commit to another.
        if len(source.keys() - {"repo"}) == 0 or len(self.source.keys() - {"repo"}) == 0:
            repositories = {
                entry["repo"].rstrip("/").removesuffix(".git")
                for entry in (source, self.source)
                if "repo" in entry
            }
            is_compatible = len(repositories) <= 1
        else:
            is_compatible = source.items() <= self.source.items() or self.source.items() <= source.items()
        if not is_compatible:
            raise UsageError(
                f"The inputs name two sources, {_describe(self.source)} and {_describe(source)}; one is in {origin}.",
                "A recipe has one source. Leave one input out, or make a recipe of each.",
                id="adopt-sources-conflict",
            )
        self.source = source | self.source

    def note_not_carried(self, description: str) -> None:
        """Record something that could not be carried over into the recipe, to tell the user."""
        _add_once(self.not_carried, description)

    def note_assumed(self, description: str) -> None:
        """Record something that the recipe says and the input did not, to tell the user."""
        _add_once(self.assumed, description)


def _describe(source: dict[str, Any]) -> str:
    return " ".join(
        value if key == "repo" else f"{key} {value}" for key, value in source.items() if key != "mirrors"
    )


def _add_once(notes: list[str], description: str) -> None:
    redacted = redaction.redact(description)
    if redacted not in notes:
        notes.append(redacted)


def make_absolute(path: str, folder: Path) -> str:
    """Return a path made absolute from `folder`, unless it starts with `~` or a variable."""
    if path.startswith(("~", "$")):
        return path
    return os.path.normpath(folder / path)
