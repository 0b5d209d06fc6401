"""The recipe that is being put together, and what could not go into it."""

import itertools
import os
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath

from buildtool import text, vault
from buildtool.adopt.shell import COMPUTED
from buildtool.recipe.schema import KeyChecker
from buildtool.recipe.serverflags import ServerFlags, Setting
from buildtool.server import apikeys

# The variables that mean something to a server. A script exports others for its own use.
_FOR_SERVER = re.compile(r"(LLAMA|GGML|CUDA|NCCL|OMP|MTMD)_\w+")
_MODEL_FLAGS = {
    "target": ("--model", "--model-url", "--hf-repo", "--hf-file", "--docker-repo"),
    "draft": ("--spec-draft-model", "--spec-draft-hf"),
}
# Without one of these a server would be more open, so it is never left out.
_PROTECTING = ("--api-key-file", "--ssl-key-file", "--ssl-cert-file", "--cors-origins")
_REFERENCES = re.compile(r"(\$\{\w+\}[,:]?)+")


@dataclass(frozen=True)
class Launch:
    """A profile."""

    target: str
    draft: str | None
    lines: tuple[str, ...]  # a flag on each
    env: dict[str, str]
    keys_checked_by: KeyChecker = "server"


@dataclass
class Draft:
    source: dict[str, str] = field(default_factory=dict)  # empty for the default pin
    patches: list[str] = field(default_factory=list)
    arches: list[str] = field(default_factory=list)
    cuda_graphs: bool = True
    build: dict[str, str] = field(default_factory=dict)  # its other keys
    cmake: dict[str, str] = field(default_factory=dict)
    models: dict[str, dict[str, str]] = field(default_factory=dict)
    profiles: dict[str, Launch] = field(default_factory=dict)
    not_carried: list[str] = field(default_factory=list, compare=False)
    # The variable that the recipe names in place of each secret.
    secret_variables: dict[str, str] = field(default_factory=dict, compare=False)

    @property
    def is_empty(self) -> bool:
        return not (self.profiles or self.source or self.arches or self.cmake)

    def leave(self, what: str) -> None:
        if (shown := text.redact(what)) not in self.not_carried:
            self.not_carried.append(shown)

    def add_launch(self, name: str, settings: ServerFlags, folder: Path) -> None:
        """Add a profile for a llama-server that is started in `folder`."""
        foreign = [variable for variable in settings.env if not _FOR_SERVER.fullmatch(variable)]
        for variable in foreign:
            self.leave(f"the variable {variable}, which is not the server's own")
        given = ServerFlags(tuple(setting for setting in settings.settings if setting.name not in foreign))
        target, draft = (self._model(role, given, folder) for role in _MODEL_FLAGS)
        if target is None:
            self.leave(f"the profile {name}, which names no model")
            return
        rest = given.without(*(flag for flags in _MODEL_FLAGS.values() for flag in flags))
        with_references = map(self._with_references, _with_keys_in_variable(rest).settings)
        kept = ServerFlags(
            tuple(self._placed(each, folder) for each in with_references if self._can_carry(each))
        )
        lines = (shlex.join([each.name, *each.values]) for each in kept.settings if not each.is_variable)
        self.profiles[_unused(name, self.profiles)] = Launch(target, draft, tuple(lines), kept.env)

    def let_llama_swap_check_keys(self) -> None:
        self.profiles = {
            name: replace(launch, keys_checked_by="llama-swap") for name, launch in self.profiles.items()
        }

    def _with_references(self, setting: Setting) -> Setting:
        """Return a setting with a ${VARIABLE} in place of each secret, since a recipe is meant to be committed."""
        option = setting.option
        variable = option.variable or re.sub(r"\W", "_", option.name.lstrip("-")).upper()
        if option.name in _PROTECTING and COMPUTED in " ".join(setting.values):
            return setting.with_values(lambda value: f"${{{variable}}}")
        if not setting.is_secret:
            variable += "_SECRET"  # It stands for a part of the value, such as the login of a URL.

        def reference(mark: re.Match[str]) -> str:
            secret = vault.reveal(mark[0])
            if _REFERENCES.fullmatch(secret):
                return secret
            # What two commands compute may differ, though it looks the same here.
            identity = f"{option.name} {len(self.profiles)}" if COMPUTED in secret else mark[0]
            if identity not in self.secret_variables:
                numbered = (f"{variable}_{number}" for number in itertools.count(2))
                names = itertools.chain([variable], numbered)
                unused = next(name for name in names if name not in self.secret_variables.values())
                self.secret_variables[identity] = unused
                self.leave(f"the secret of {option.name}: export it as {unused}")
            return f"${{{self.secret_variables[identity]}}}"

        return setting.with_values(lambda value: vault.MARK.sub(reference, value))

    def _can_carry(self, setting: Setting) -> bool:
        if COMPUTED in " ".join([setting.name, *setting.values]):
            self.leave(f"{setting.name}, whose value comes from running something")
        elif setting.is_stray:
            self.leave("a word that belongs to no flag")
        else:
            return True
        return False

    def _placed(self, setting: Setting, folder: Path) -> Setting:
        """The setting with its paths absolute, unless a variable decides them."""
        if any("${" in value or value.startswith("~") for value in setting.values):
            return setting
        return ServerFlags((setting,)).anchored(folder).settings[0]

    def _model(self, role: str, given: ServerFlags, folder: Path) -> str | None:
        """Add the model of a role, and return its name."""
        settings = given.of(*_MODEL_FLAGS[role])
        if not settings:
            return None
        path, repo = given.value(_MODEL_FLAGS[role][0]), given.value("--hf-repo")
        url, file = given.value("--model-url"), given.value("--hf-file")
        if role == "target" and repo and file:
            entry = {"hf": f"{repo.partition(':')[0]}/{file}"}
        elif role == "target" and url and not vault.is_sealed(url):
            entry = {"url": url}
        elif path and COMPUTED not in path:
            entry = {"path": placed(path, folder)}
        else:
            entry = {"path": f"~/models/{role}.gguf"}
            named = " ".join([settings[-1].name, *settings[-1].values])
            self.leave(f"{named}, which doesn't say which file it is: correct {entry['path']} under `models`")
        known = next((name for name, other in self.models.items() if other == entry), None)
        name = known or _unused(PurePath(*entry.values()).stem, self.models)
        self.models[name] = entry
        return name


def _with_keys_in_variable(settings: ServerFlags) -> ServerFlags:
    """Return the settings with all their keys in one variable, which keeps `serve` from adding the shell's key."""
    keys = [value for value in settings.values("--api-key") if value]
    without_keys = settings.without("--api-key")
    if not keys:
        return without_keys
    joined = Setting(apikeys.VARIABLE, (",".join(dict.fromkeys(keys)),), is_variable=True)
    return ServerFlags((joined, *without_keys.settings))


def placed(path: str, folder: Path) -> str:
    """A path as the recipe can hold it, given the folder that it starts at."""
    if path.startswith(("~", "${")):
        return path
    return os.path.normpath(folder / path)


def _unused(wanted: str, taken: Mapping[str, object]) -> str:
    stem = re.sub(r"[^\w.+-]+", "-", wanted).strip(".+-") or "default"
    name, number = stem, 1
    while name in taken:
        number += 1
        name = f"{stem}-{number}"
    return name
