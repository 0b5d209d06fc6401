"""The skeleton of the recipe that `init` writes, with a list of what could not be carried over into it."""

import os
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath

from buildtool.adopt.shell_interpreter import COMPUTED
from buildtool.privacy import redaction, vault
from buildtool.recipe.schema import KeyChecker
from buildtool.recipe.serverflags import ServerFlags, ServerSetting
from buildtool.server import apikeys

# The variables that mean something to a server. A script exports others for its own use.
_SERVER_VARIABLE = re.compile(r"(LLAMA|GGML|CUDA|NCCL|OMP|MTMD)_\w+")
_MODEL_FLAGS = {
    "target": ("--model", "--model-url", "--hf-repo", "--hf-file", "--docker-repo"),
    "draft": ("--spec-draft-model", "--spec-draft-hf"),
}
# These flags are never left out, since a server would be more open without them.
_PROTECTIVE_FLAGS = ("--api-key-file", "--ssl-key-file", "--ssl-cert-file", "--cors-origins")
_ONLY_VARIABLE_REFERENCES = re.compile(r"(\$\{\w+\}[,:]?)+")


@dataclass(frozen=True)
class SkeletonProfile:
    """One launch of llama-server, which becomes a profile."""

    target: str
    draft: str | None
    lines: tuple[str, ...]  # each holds one flag with its values
    env: dict[str, str]
    keys_checked_by: KeyChecker = "server"


@dataclass
class RecipeSkeleton:
    """The parts of a new recipe that have been found so far. The template recipe.yaml.j2 writes them out."""

    source: dict[str, str] = field(default_factory=dict)  # empty for the default pin
    patches: list[str] = field(default_factory=list)
    arches: list[str] = field(default_factory=list)
    cuda_graphs: bool = True
    build: dict[str, str] = field(default_factory=dict)  # the other keys of `build`
    cmake: dict[str, str] = field(default_factory=dict)
    models: dict[str, dict[str, str]] = field(default_factory=dict)
    profiles: dict[str, SkeletonProfile] = field(default_factory=dict)
    # What could not go into the recipe, each described for the user.
    not_carried: list[str] = field(default_factory=list, compare=False)
    # The variable that the recipe names in place of each secret.
    secret_variables: dict[str, str] = field(default_factory=dict, compare=False)

    @property
    def is_empty(self) -> bool:
        """Whether no profile, source or build option has been found."""
        return not (self.profiles or self.source or self.arches or self.cmake)

    def note_not_carried(self, description: str) -> None:
        """Record something that could not be carried over into the recipe, to tell the user."""
        redacted = redaction.redact(description)
        if redacted not in self.not_carried:
            self.not_carried.append(redacted)

    def add_launch(self, name: str, flags: ServerFlags, folder: Path) -> None:
        """Add a profile for a llama-server that is started in `folder`."""
        foreign_variables = [variable for variable in flags.env if not _SERVER_VARIABLE.fullmatch(variable)]
        for variable in foreign_variables:
            self.note_not_carried(f"the variable {variable}, which is not the server's own")
        flags = ServerFlags(
            tuple(setting for setting in flags.settings if setting.name not in foreign_variables)
        )

        target = self._add_model("target", flags, folder)
        draft = self._add_model("draft", flags, folder)
        if target is None:
            self.note_not_carried(f"the profile {name}, which names no model")
            return
        flags = flags.without(*_MODEL_FLAGS["target"], *_MODEL_FLAGS["draft"])

        lines = []
        env = {}
        for original in _move_api_keys_to_variable(flags).settings:
            setting = self._replace_secrets_with_variables(original)
            if omission := _why_not_carried(setting):
                self.note_not_carried(omission)
                continue
            setting = _with_absolute_paths(setting, folder)
            if setting.is_variable:
                env[setting.name] = setting.values[0]
            else:
                lines.append(shlex.join([setting.name, *setting.values]))
        self.profiles[_unused_name(name, self.profiles)] = SkeletonProfile(target, draft, tuple(lines), env)

    def let_llama_swap_check_keys(self) -> None:
        """Mark every profile as one whose API keys llama-swap checks, and not the server."""
        self.profiles = {
            name: replace(launch, keys_checked_by="llama-swap") for name, launch in self.profiles.items()
        }

    def _replace_secrets_with_variables(self, setting: ServerSetting) -> ServerSetting:
        """Return a setting with a ${VARIABLE} in place of each secret, since a recipe is meant to be committed."""
        option = setting.option
        variable = option.variable or re.sub(r"\W", "_", option.name.lstrip("-")).upper()
        if option.name in _PROTECTIVE_FLAGS and COMPUTED in " ".join(setting.values):
            return setting.with_values(lambda value: f"${{{variable}}}")
        if not setting.is_secret:
            # The variable stands for only a part of the value, such as the login of a URL.
            variable += "_SECRET"

        def reference_for(placeholder: re.Match[str]) -> str:
            secret = vault.unmask(placeholder[0])
            if _ONLY_VARIABLE_REFERENCES.fullmatch(secret):
                return secret
            # What two commands compute may differ, though it looks the same here.
            identity = f"{option.name} {len(self.profiles)}" if COMPUTED in secret else placeholder[0]
            if identity not in self.secret_variables:
                new_variable = self._unused_variable(variable)
                self.secret_variables[identity] = new_variable
                self.note_not_carried(f"the secret of {option.name}: export it as {new_variable}")
            return f"${{{self.secret_variables[identity]}}}"

        return setting.with_values(lambda value: vault.PLACEHOLDER.sub(reference_for, value))

    def _unused_variable(self, preferred: str) -> str:
        """Return `preferred`, with a number after it if it stands for another secret already."""
        name = preferred
        number = 1
        while name in self.secret_variables.values():
            number += 1
            name = f"{preferred}_{number}"
        return name

    def _add_model(self, role: str, flags: ServerFlags, folder: Path) -> str | None:
        """Add the model that the flags name as the target or the draft, and return its name, or None."""
        settings = flags.settings_of(*_MODEL_FLAGS[role])
        if not settings:
            return None
        path = flags.value(_MODEL_FLAGS[role][0])
        url = flags.value("--model-url")
        hf_repo = flags.value("--hf-repo")
        hf_file = flags.value("--hf-file")
        if role == "target" and hf_repo and hf_file:
            entry = {"hf": f"{hf_repo.partition(':')[0]}/{hf_file}"}
        elif role == "target" and url and not vault.is_masked(url):
            entry = {"url": url}
        elif path and COMPUTED not in path:
            entry = {"path": make_absolute(path, folder)}
        else:
            entry = {"path": f"~/models/{role}.gguf"}
            flag_text = " ".join([settings[-1].name, *settings[-1].values])
            self.note_not_carried(
                f"{flag_text}, which doesn't say which file it is: correct {entry['path']} under `models`"
            )
        for name, existing_entry in self.models.items():
            if existing_entry == entry:
                return name
        (location,) = entry.values()
        name = _unused_name(PurePath(location).stem, self.models)
        self.models[name] = entry
        return name


def _why_not_carried(setting: ServerSetting) -> str | None:
    """Return a description of a setting that can't go into a recipe, or None if it can."""
    if COMPUTED in " ".join([setting.name, *setting.values]):
        return f"{setting.name}, whose value comes from running something"
    if setting.is_stray:
        return "a word that belongs to no flag"
    return None


def _with_absolute_paths(setting: ServerSetting, folder: Path) -> ServerSetting:
    """Return the setting with its paths absolute, unless a variable or the home folder decides them."""
    if any("${" in value or value.startswith("~") for value in setting.values):
        return setting
    return ServerFlags((setting,)).with_absolute_paths(folder).settings[0]


def _move_api_keys_to_variable(flags: ServerFlags) -> ServerFlags:
    """Return the flags with all their API keys in one variable, which keeps `serve` from adding the shell's key."""
    keys = [value for value in flags.values("--api-key") if value]
    without_keys = flags.without("--api-key")
    if not keys:
        return without_keys
    key_list = ",".join(dict.fromkeys(keys))
    variable = ServerSetting(apikeys.API_KEY_VARIABLE, (key_list,), is_variable=True)
    return ServerFlags((variable, *without_keys.settings))


def make_absolute(path: str, folder: Path) -> str:
    """Return a path made absolute from `folder`, unless it starts with `~` or a variable."""
    if path.startswith(("~", "${")):
        return path
    return os.path.normpath(folder / path)


def _unused_name(preferred: str, taken: Mapping[str, object]) -> str:
    """Return a valid name for a model or a profile that is like `preferred`, and not in `taken`."""
    stem = re.sub(r"[^\w.+-]+", "-", preferred).strip(".+-") or "default"
    name = stem
    number = 1
    while name in taken:
        number += 1
        name = f"{stem}-{number}"
    return name
