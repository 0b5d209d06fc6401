"""Describes the models, flags and variables that a server is run with."""

import os
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self

from buildtool.models.model_store import ModelFile
from buildtool.recipe.schema import Expect, KeyChecker
from buildtool.recipe.serverflags import ServerFlags
from buildtool.server.flags import ACCESS_AND_LOGGING_OVERRIDES, apply_overrides


@dataclass(frozen=True)
class ServerProfile:
    """A profile from a recipe or from the command line, whose models are on disk."""

    name: str
    target: ModelFile
    draft: ModelFile | None = None
    args: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)
    expect: Expect = field(default_factory=Expect)
    cpu_only: bool = False  # whether a CUDA build is meant to use no GPU for it
    left_out: tuple[str, ...] = ()  # the options that publishing removed, such as the API key
    keys_checked_by: KeyChecker = "server"

    def __post_init__(self) -> None:
        self.flags.validate()

    @cached_property
    def flags(self) -> ServerFlags:
        """Return the settings in `args` and `env`."""
        return ServerFlags.parse(self.args, self.env)

    def with_flags(self, flags: ServerFlags) -> Self:
        """Return the profile with these settings in place of all its own."""
        return replace(self, args=flags.args, env=flags.env)

    def overridden_by(self, command_line: ServerFlags) -> Self:
        """Return the profile with the flags after `--` and the variables of --env in place of its own."""
        return self.with_flags(self.flags.overridden_by(command_line))

    @property
    def checked_flags(self) -> ServerFlags:
        """Return the settings that a check keeps, which are all but those for access and logging."""
        return apply_overrides(self.flags, ACCESS_AND_LOGGING_OVERRIDES)

    @property
    def models(self) -> list[ModelFile]:
        """Return the target model, and then the draft model if there is one."""
        return [self.target, self.draft] if self.draft else [self.target]

    @property
    def other_files(self) -> list[Path]:
        """Return the adapters, templates and other files that the server reads in a check."""
        read_paths = [setting.path for setting in self.checked_flags.named_paths if not setting.is_written]
        return [path for path in dict.fromkeys(read_paths) if os.path.isfile(path)]

    @property
    def speculation(self) -> str:
        """Return the kinds of speculation that the flags turn on, with commas between them, or an empty string."""
        return ",".join(self.flags.speculation_types)

    @property
    def must_draft(self) -> bool:
        """Return whether the server drafts tokens for any text, as it does with a draft model or head.

        N-gram speculation doesn't count, since it drafts only when the text repeats.
        """
        return self.draft is not None or "draft-" in self.speculation

    def model_args(self) -> list[str]:
        """Return the flags that load the profile's models."""
        args = ["-m", str(self.target.header.path)]
        if self.draft:
            args += ["-md", str(self.draft.header.path)]
        return args
