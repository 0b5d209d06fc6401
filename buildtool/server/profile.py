"""The models, flags and variables that a server is run with."""

import os
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self

from buildtool.models.files import ModelFile
from buildtool.recipe.schema import Expect, KeyChecker
from buildtool.recipe.serverflags import ServerFlags
from buildtool.server.flags import PLUMBING, overridden


@dataclass(frozen=True)
class Profile:
    """A recipe's profile, or the command line's, with its models on disk."""

    name: str
    target: ModelFile
    draft: ModelFile | None = None
    args: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)
    expect: Expect = field(default_factory=Expect)
    cpu_only: bool = False  # whether a CUDA build is meant to use no GPU for it
    left_out: tuple[str, ...] = ()  # the options that it lost when it was published, such as its key
    keys_checked_by: KeyChecker = "server"

    def __post_init__(self) -> None:
        self.flags.check()

    @cached_property
    def flags(self) -> ServerFlags:
        return ServerFlags.read(self.args, self.env)

    def with_flags(self, flags: ServerFlags) -> Self:
        return replace(self, args=flags.args, env=flags.env)

    def overridden_by(self, command_line: ServerFlags) -> Self:
        """Return the profile with the flags after `--` and the variables of --env in place of its own."""
        return self.with_flags(self.flags.overridden_by(command_line))

    @property
    def checked_flags(self) -> ServerFlags:
        """The settings that a check keeps: all but those for access and logging."""
        return overridden(self.flags, PLUMBING)

    @property
    def models(self) -> list[ModelFile]:
        return [self.target, self.draft] if self.draft else [self.target]

    @property
    def other_files(self) -> list[Path]:
        """Adapters, templates and the other files that the server reads in a check."""
        read = (named.path for named in self.checked_flags.paths if not named.is_written)
        return [path for path in dict.fromkeys(read) if os.path.isfile(path)]

    @property
    def speculation(self) -> str:
        """The kinds of speculation that the flags turn on, with commas between; empty if none."""
        return ",".join(self.flags.speculation)

    @property
    def must_draft(self) -> bool:
        """N-gram speculation drafts only when the text repeats; a draft model or head always does."""
        return self.draft is not None or "draft-" in self.speculation

    def model_args(self) -> list[str]:
        draft = ["-md", str(self.draft.header.path)] if self.draft else []
        return ["-m", str(self.target.header.path), *draft]
