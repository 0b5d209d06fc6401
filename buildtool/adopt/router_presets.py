"""Turning the models of a user's router into profiles. Its files may be named as a container sees them."""

import re
from pathlib import Path

from buildtool.adopt.launch_files import LaunchFile, invalid_file_error
from buildtool.adopt.recipe_skeleton import RecipeSkeleton
from buildtool.recipe import serveroptions
from buildtool.recipe.router_presets import (
    MODEL_OPTIONS,
    ROUTER_ONLY_KEYS,
    ROUTER_OPTIONS,
    flag_for_key,
    scan_folder,
    words_for_key,
)
from buildtool.recipe.serverflags import ServerFlags
from buildtool.recipe.serveroptions import OptionKind

# The router sets these for its servers, so a preset's own values have no effect.
_RESERVED_OPTIONS = ("--host", "--port", "--api-key", "--api-key-file", "--ssl-key-file", "--ssl-cert-file")
# A ; or a # starts a comment even in the middle of a value, and quotes are part of the value.
_LINE = re.compile(
    r"(?:\[\s*(?P<section>[^\]]+?)\s*\]|(?P<key>[A-Za-z_][\w.-]*)\s*=\s*(?P<value>[^;#]*))?\s*([;#].*)?"
)


def list_router_models(
    router_flags: ServerFlags,
    presets: LaunchFile | None,
    folder_models: dict[str, ServerFlags],
    skeleton: RecipeSkeleton,
) -> dict[str, ServerFlags]:
    """Return the settings with which a router starts each of its models, by the model's name.

    The router's own flags overrule a model's section, which overrules the section [*].
    """
    sections = _parse_sections(presets) if presets else {}
    shared_flags = _as_flags(sections.pop("*", {}), skeleton)
    # A flag of the router overrules the presets. A variable is only inherited, so the presets overrule it.
    inherited_flags = router_flags.without(*ROUTER_OPTIONS, "--alias", "--mmproj")
    inherited_variables = ServerFlags.parse(env=inherited_flags.env)
    command_line = ServerFlags.parse(inherited_flags.args)

    models = {}
    for name in dict.fromkeys([*sections, *folder_models]):
        flags = inherited_variables.overridden_by(shared_flags)
        flags = flags.overridden_by(folder_models.get(name, ServerFlags()))
        flags = flags.overridden_by(_as_flags(sections.get(name, {}), skeleton)).overridden_by(command_line)
        # A section with no model of its own is named after a download in the router's cache.
        if not flags.settings_of(*MODEL_OPTIONS) and re.fullmatch(r"[\w.-]+/[\w.-]+(:\w+)?", name):
            flags = flags.with_added(["--hf-repo", name])
        aliases = dict.fromkeys([name, *flags.values("--alias")])
        models[name] = flags.overridden_by(ServerFlags.parse(["--alias", ",".join(aliases)]))
    skeleton.note_not_carried(
        "the router's switching between models: each is a profile, which is served alone"
    )
    return models


def list_models_in_folder(host_folder: Path, folder_as_named: str) -> dict[str, ServerFlags]:
    """Return the models of --models-dir: each GGUF file, and each folder with a model and its companions."""
    models = {}
    for name, files_by_key in scan_folder(host_folder):
        args = []
        for key, path in files_by_key.items():
            args += [f"--{key}", f"{folder_as_named}/{Path(path).relative_to(host_folder)}"]
        models[name] = ServerFlags.parse(args)
    return models


def _parse_sections(file: LaunchFile) -> dict[str, dict[str, str]]:
    """Return the keys of each section. Keys before the first section make a preset called `default`."""
    sections: dict[str, dict[str, str]] = {}
    section = "default"
    for number, line in enumerate(file.text.split("\n"), start=1):
        parts = _LINE.fullmatch(line.strip())
        if parts is None:
            problem = f"line {number} is neither a [section], a `key = value` nor a comment"
            raise invalid_file_error(file, "file of presets", problem, "invalid-presets-file")
        if parts["section"]:
            section = parts["section"]
            # A section that is repeated starts afresh.
            sections[section] = {}
        elif parts["key"] and parts["key"] != "version":
            value = parts["value"].rstrip()
            if mistake := _find_mistake(parts["key"], value):
                raise invalid_file_error(
                    file, "file of presets", f"line {number}: {mistake}", "invalid-presets-file"
                )
            sections.setdefault(section, {})[parts["key"]] = value
    return sections


def _find_mistake(key: str, value: str) -> str | None:
    """Return why the router would not read a line as other INI files suggest, or None if it would."""
    kind = serveroptions.find_option(flag_for_key(key)).kind
    if kind == OptionKind.UNKNOWN and flag_for_key(key.lower()) in serveroptions.load_options():
        return f"the router knows {key} only in lower case"
    if kind != OptionKind.TEXT and value.lower() in ("true", "false") and not value.islower():
        return f"the router knows {value} only in lower case"
    if kind not in (OptionKind.TEXT, OptionKind.SECRET) and re.fullmatch(r"\".*\"|'.*'", value):
        return "the router takes the quotes as a part of the value"
    return None


def _as_flags(section: dict[str, str], skeleton: RecipeSkeleton) -> ServerFlags:
    """Return the keys of a section as the flags that the router passes."""
    args = []
    for key, value in section.items():
        flag = flag_for_key(key)
        if key in ROUTER_ONLY_KEYS or serveroptions.find_option(flag).name in _RESERVED_OPTIONS:
            skeleton.note_not_carried(f"the presets' key {key}, which is the router's own")
        else:
            args += words_for_key(flag, value)
    return ServerFlags.parse(args)
