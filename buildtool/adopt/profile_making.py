"""Turning the launches that a user's files describe into the models and the profiles of a recipe."""

import glob
import os
import re
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import PurePath

from buildtool.adopt import hub_models
from buildtool.adopt.launch_files import resolve_path
from buildtool.adopt.recipe_skeleton import RecipeSkeleton, SkeletonProfile
from buildtool.adopt.server_launch import ServerLaunch
from buildtool.adopt.shell_interpreter import COMPUTED
from buildtool.errors import UsageError
from buildtool.privacy import redaction, vault
from buildtool.recipe import retired_flags
from buildtool.recipe.serverflags import ServerFlags, ServerSetting
from buildtool.server import apikeys

MODEL_FLAGS = {
    "target": ("--model", "--model-url", "--hf-repo", "--hf-file", "--docker-repo"),
    "draft": ("--spec-draft-model", "--spec-draft-hf"),
}
# These flags are never left out, since a server would be more open without them.
_PROTECTIVE_FLAGS = ("--api-key-file", "--ssl-key-file", "--ssl-cert-file", "--cors-origins")
_ONLY_VARIABLE_REFERENCES = re.compile(r"(\$\{\w+\}[,:]?)+")
_MAX_NAMED_PROFILES = 12


def make_profiles(skeleton: RecipeSkeleton, wanted_names: Sequence[str], *, is_default_pin: bool) -> None:
    """Fill in the skeleton's models and profiles from its launches, or from those in `wanted_names`.

    On the default pin, flags that it has retired are replaced by those that do the same.
    """
    launches: dict[str, ServerLaunch] = {}
    for launch in skeleton.launches:
        # A script may start the same server in several places.
        if launch not in launches.values():
            launches[_unused_name(launch.name, launches)] = launch
    for name, launch in _keep_one_program(_select(launches, wanted_names), skeleton).items():
        prefix = f"for the profile {name}, " if len(launches) > 1 else ""
        for assumption in launch.assumed:
            skeleton.note_assumed(prefix + assumption)
        for omission in launch.not_carried:
            skeleton.note_not_carried(omission)
        flags = launch.flags
        if is_default_pin:
            flags, replacements = retired_flags.respell_for_default_pin(flags)
            for replacement in replacements:
                skeleton.note_assumed(replacement)
        skeleton.profiles[name] = _make_profile(launch, flags, skeleton)
    _note_unknown_variables(skeleton)


def _select(launches: dict[str, ServerLaunch], wanted_names: Sequence[str]) -> dict[str, ServerLaunch]:
    """Return the launches with these names, as a profile or as the input has them, or all if none is wanted."""
    selected: dict[str, ServerLaunch] = {}
    for wanted_name in wanted_names:
        matches = {name: launch for name, launch in launches.items() if wanted_name in (name, launch.name)}
        if not matches:
            raise UsageError(
                f"No server that was found is called {wanted_name}.",
                f"Choose from: {', '.join(launches) or 'none'}.",
                id="profile-not-found",
            )
        selected |= matches
    return selected or launches


def _keep_one_program(launches: dict[str, ServerLaunch], skeleton: RecipeSkeleton) -> dict[str, ServerLaunch]:
    """Return the launches of the program that most of them run, since a recipe has one build. Name the others."""
    counts = Counter(launch.program for launch in launches.values() if launch.program)
    other_programs = [program for program, _ in counts.most_common()[1:]]
    for program in other_programs:
        names = [name for name, launch in launches.items() if launch.program == program]
        options = " ".join(f"--profile {name}" for name in names[:_MAX_NAMED_PROFILES])
        skeleton.note_not_carried(
            f"{', '.join(names)}, on the other build {program}: make a second recipe with {options}"
        )
    return {name: launch for name, launch in launches.items() if launch.program not in other_programs}


def _make_profile(launch: ServerLaunch, flags: ServerFlags, skeleton: RecipeSkeleton) -> SkeletonProfile:
    """Return the profile for a launch with these flags, and add its models to the skeleton."""
    # A script's own variables have been filled in, and a container's choice of cards is carried over.
    if names := [name for name in launch.other_variables if not name.startswith("NVIDIA_")]:
        skeleton.note_not_carried(
            f"the export of {', '.join(names)}, since a profile has only the server's own variables"
        )
    target = _add_model(_find_model("target", launch, skeleton), skeleton)
    draft = None
    if flags.settings_of(*MODEL_FLAGS["draft"]):
        draft = _add_model(_find_model("draft", launch, skeleton), skeleton)
    projector = None
    if projector_entry := _find_remote_projector(launch, skeleton):
        projector = _add_model(projector_entry, skeleton)
        flags = flags.without("--mmproj", "--mmproj-url")
    flags = flags.without(*MODEL_FLAGS["target"], *MODEL_FLAGS["draft"])

    lines = []
    env = {}
    for original in _move_api_keys_to_variable(flags).settings:
        setting = _replace_secrets_with_variables(original, skeleton)
        if omission := _why_not_carried(setting):
            skeleton.note_not_carried(omission)
        elif setting.is_variable:
            env[setting.name] = setting.values[0]
        else:
            lines.append(shlex.join([setting.name, *setting.values]))
    return SkeletonProfile(target, draft, projector, tuple(lines), env, launch)


def _add_model(entry: dict[str, str], skeleton: RecipeSkeleton) -> str:
    """Add an entry to `models` unless it is there, and return its name."""
    for name, existing_entry in skeleton.models.items():
        if existing_entry == entry:
            return name
    (location,) = entry.values()
    name = _unused_name(PurePath(location.partition("?")[0]).stem, skeleton.models)
    skeleton.models[name] = entry
    return name


def _find_model(role: str, launch: ServerLaunch, skeleton: RecipeSkeleton) -> dict[str, str]:
    """Return the entry of `models` for a launch's target or draft. If the file is not known, it is one to correct."""
    flags = launch.flags
    is_target = role == "target"
    path = flags.value(MODEL_FLAGS[role][0]) or ""
    url = (flags.value("--model-url") if is_target else None) or (path if "://" in path else None)
    hub_name = flags.value("--hf-repo" if is_target else "--spec-draft-hf")
    hub_file = flags.value("--hf-file") if is_target else None
    stand_in_name = _unused_name(f"{launch.name}-{role}", {})
    if hub_name and "$" not in hub_name:
        if entry := hub_models.find_hub_model(hub_name, hub_file, launch):
            return entry
        stand_in_name = _unused_name(hub_name.rpartition("/")[2], {})
    elif url and not vault.is_masked(url) and COMPUTED not in url:
        return {"url": url}
    elif path and not url and not hub_name and COMPUTED not in path:
        if "*" not in path:
            return {"path": path}
        # The shell gives the server every match, so only one match makes sense.
        matches = glob.glob(str(resolve_path(path, launch.folder)))
        if len(matches) == 1:
            return {"path": matches[0]}

    setting = flags.settings_of(*MODEL_FLAGS[role])[-1]
    stand_in = f"~/models/{stand_in_name}.gguf"
    skeleton.note_not_carried(
        f"which file {' '.join([setting.name, *setting.values])} is: correct {stand_in} under `models`"
    )
    return {"path": stand_in}


def _find_remote_projector(launch: ServerLaunch, skeleton: RecipeSkeleton) -> dict[str, str] | None:
    """Return the entry of `models` for a projector that the server downloads. A local one stays among the flags."""
    flags = launch.flags
    location = flags.value("--mmproj-url") or flags.value("--mmproj")
    if flags.is_switched_on("--mmproj-auto") is False:
        return None
    if location:
        return {"url": location} if "://" in location and not vault.is_masked(location) else None
    hub_name = flags.value("--hf-repo")
    entries = hub_models.list_projectors(hub_name, launch) if hub_name and "$" not in hub_name else []
    if len(entries) > 1:
        skeleton.note_not_carried(
            f"which of its projectors -hf {hub_name} loads: for images, name one as `projector`"
        )
    return entries[0] if len(entries) == 1 else None


def _replace_secrets_with_variables(setting: ServerSetting, skeleton: RecipeSkeleton) -> ServerSetting:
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
        identity = f"{option.name} {len(skeleton.profiles)}" if COMPUTED in secret else placeholder[0]
        if identity not in skeleton.secret_variables:
            new_variable = _unused_variable(variable, skeleton)
            skeleton.secret_variables[identity] = new_variable
            skeleton.note_not_carried(f"the secret of {option.name}: export it as {new_variable}")
        return f"${{{skeleton.secret_variables[identity]}}}"

    return setting.with_values(lambda value: vault.PLACEHOLDER.sub(reference_for, value))


def _unused_variable(preferred: str, skeleton: RecipeSkeleton) -> str:
    """Return `preferred`, with a number after it if it stands for another secret already."""
    name = preferred
    number = 1
    while name in skeleton.secret_variables.values():
        number += 1
        name = f"{preferred}_{number}"
    return name


def _why_not_carried(setting: ServerSetting) -> str | None:
    """Return a description of a setting that can't go into a recipe, or None if it can."""
    if COMPUTED in setting.name:
        return "flags that come from running something"
    if COMPUTED in " ".join(setting.values):
        return f"{setting.name}, whose value comes from running something"
    if _ONLY_VARIABLE_REFERENCES.fullmatch(setting.name):
        return f"the flags in {setting.name}, which is not set"
    if setting.is_stray:
        # It is not quoted, since it may be a part of a key.
        return "a word that belongs to no flag"
    try:
        ServerFlags((setting,)).validate()
    except UsageError as error:
        return f"{error.message} {error.hint}"
    return None


def _move_api_keys_to_variable(flags: ServerFlags) -> ServerFlags:
    """Return the flags with all their API keys in one variable, which keeps `serve` from adding the shell's key."""
    keys = [value for value in flags.values("--api-key") if value]
    without_keys = flags.without("--api-key")
    if not keys:
        return without_keys
    key_list = ",".join(dict.fromkeys(keys))
    variable = ServerSetting(apikeys.API_KEY_VARIABLE, (key_list,), is_variable=True)
    return ServerFlags((variable, *without_keys.settings))


def _note_unknown_variables(skeleton: RecipeSkeleton) -> None:
    """Tell the user of each variable that the recipe refers to, and whose value the input did not give."""
    recipe_parts = [
        skeleton.models,
        *((profile.lines, profile.env) for profile in skeleton.profiles.values()),
    ]
    for name in dict.fromkeys(re.findall(r"\$\{(?!HOME\})(\w+)\}", str(recipe_parts))):
        if name in skeleton.secret_variables.values():
            continue
        if name in os.environ:
            skeleton.note_assumed(f"${{{name}}} is exported whenever the recipe is used, as it is now")
        else:
            advice = (
                "export it" if redaction.is_secret_name(name) else "export it, or write it into the recipe"
            )
            skeleton.note_not_carried(f"the value of ${{{name}}}: {advice}")


def _unused_name(preferred: str, taken: Mapping[str, object]) -> str:
    """Return a valid name for a model or a profile that is like `preferred`, and not in `taken`."""
    stem = re.sub(r"[^\w.+-]+", "-", preferred).strip(".+-") or "default"
    name = stem
    number = 1
    while name in taken:
        number += 1
        name = f"{stem}-{number}"
    return name
