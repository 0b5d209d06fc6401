"""Describes the models, flags and variables that a server is run with."""

import os
import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self

from buildtool.models import model_store, roles
from buildtool.models.model_store import ModelFile
from buildtool.recipe import router_presets
from buildtool.recipe.router_presets import RouterModel
from buildtool.recipe.schema import Expect, KeyChecker
from buildtool.recipe.serverflags import ServerFlags
from buildtool.server import real_answer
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
    projector: ModelFile | None = None  # unless --mmproj names it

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
        """Return the target model, and then the draft model and the projector where the profile has them."""
        return [model for model in (self.target, self.draft, self.projector) if model]

    @property
    def other_files(self) -> list[Path]:
        """Return the adapters, templates and other files that the server reads in a check."""
        named_paths = self.checked_flags.named_paths
        for model in self.router_models:
            if model.is_on_this_machine:
                named_paths += apply_overrides(model.flags, ACCESS_AND_LOGGING_OVERRIDES).named_paths
        read_paths = [named_path.path for named_path in named_paths if not named_path.is_written]
        return [path for path in dict.fromkeys(read_paths) if os.path.isfile(path)]

    @property
    def answer_kind(self) -> real_answer.AnswerKind:
        """Return whether the server is started to generate, to embed or to rerank."""
        return real_answer.find_answer_kind(self.flags)

    @property
    def generates(self) -> bool:
        """Return whether the server is used to generate, as a language model is even if it also embeds."""
        if self.answer_kind == "embedding":
            return not roles.is_made_for_vectors(self.target.header)
        return self.answer_kind == "generation"

    @cached_property
    def media(self) -> tuple[str, ...]:
        """Return the kinds of input that the projector has encoders for, such as "images"."""
        named_file = self.flags.value("--mmproj")
        if named_file and os.path.isfile(named_file):
            return roles.list_media(model_store.obtain_named_model(named_file).header)
        return roles.list_media(self.projector.header) if self.projector else ()

    @property
    def takes_images(self) -> bool:
        """Return whether the server has a projector for images."""
        return "images" in self.media

    @property
    def is_router(self) -> bool:
        """Return whether the server is a router, which loads the models that its flags list and not the target."""
        return router_presets.is_router(self.flags)

    @cached_property
    def router_models(self) -> list[RouterModel]:
        """Return the models of a router. Any other profile has none."""
        return router_presets.list_router_models(self.flags)

    @cached_property
    def routed_profiles(self) -> list["ServerProfile"]:
        """Return a profile for each server that a router starts, if the server's files are on this machine."""
        profiles = []
        for model in self.router_models:
            if not model.is_on_this_machine:
                continue
            draft_file = model.flags.value("--spec-draft-model")
            flags = model.flags.without("--model", "--spec-draft-model")
            profile = ServerProfile(
                # A profile's name becomes part of the names of files.
                name=f"{self.name}+{re.sub(r'[^A-Za-z0-9_.-]', '_', model.name)}",
                target=model_store.obtain_named_model(str(model.flags.value("--model"))),
                draft=model_store.obtain_named_model(draft_file) if draft_file else None,
                cpu_only=self.cpu_only,
            )
            profiles.append(profile.with_flags(flags))
        return profiles

    @property
    def speculation(self) -> str:
        """Return the kinds of speculation that the flags turn on, with commas between them, or an empty string."""
        return "" if self.is_router else ",".join(self.flags.speculation_types)

    @property
    def must_draft(self) -> bool:
        """Return whether the server drafts tokens for any text, as it does with a draft model or head.

        N-gram speculation doesn't count, since it drafts only when the text repeats.
        """
        if self.is_router or not self.generates:
            return False
        return self.draft is not None or "draft-" in self.speculation

    def model_args(self) -> list[str]:
        """Return the flags that load the profile's models."""
        args = ["-m", str(self.target.header.path)]
        if self.draft:
            args += ["-md", str(self.draft.header.path)]
        if self.projector:
            args += ["--mmproj", str(self.projector.header.path)]
        return args

    def serving_args(self) -> list[str]:
        """Return the flags that load the models when the profile is served. A router must be given no model."""
        return [] if self.is_router else self.model_args()
