"""The models that a router serves, read from --models-dir and --models-preset as llama-server reads them.

A router is a llama-server that is given no model. It starts a server of its own for each model that is asked for.
"""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from buildtool.errors import UsageError
from buildtool.recipe import retired_flags, serveroptions
from buildtool.recipe.serverflags import ServerFlags
from buildtool.recipe.serveroptions import OptionKind

_SOURCE_FLAGS = ("--models-dir", "--models-preset")
ROUTER_OPTIONS = (*_SOURCE_FLAGS, "--models-max", "--models-memory-margin", "--models-autoload")
MODEL_OPTIONS = ("--model", "--model-url", "--hf-repo", "--docker-repo")
# A router does not pass these options on to the servers that it starts.
_NOT_INHERITED_OPTIONS = (*ROUTER_OPTIONS, "--mcp-servers-config", "--mmproj", "--alias")
# These keys of a preset stand for no flag.
ROUTER_ONLY_KEYS = ("load-on-startup", "stop-timeout", "dedup-cache-models")
_SHARED_SECTION = "*"
_UNNAMED_SECTION = "default"
_DRAFT_PREFIXES = ("mtp-", "dspark-", "dflash-")
_FALSE_VALUES = ("off", "disabled", "false", "0")

_Preset = dict[str, str]
"""The values of one section of a preset file, by their keys."""


@dataclass(frozen=True)
class RouterModel:
    """One model of a router."""

    # Requests give this name as their `model`.
    name: str
    # The settings of the model's own server, with those that name its files.
    flags: ServerFlags

    @property
    def is_on_this_machine(self) -> bool:
        """Whether the model needs no download, and its files are the same whatever folder the router runs in."""
        if not self.flags.value("--model") or self.flags.settings_of("--hf-repo", "--spec-draft-hf"):
            return False
        return all(named.path.is_absolute() for named in self.flags.named_paths if not named.is_written)


def is_router(flags: ServerFlags) -> bool:
    """Return whether these settings make a router: they say where its models are, and load none themselves."""
    return bool(flags.settings_of(*_SOURCE_FLAGS)) and not flags.settings_of(*MODEL_OPTIONS)


def list_router_models(flags: ServerFlags) -> list[RouterModel]:
    """Return the models of the router that has these settings, in the order of their names.

    Raises `UsageError` if the preset file has a line that the router would refuse.
    """
    folder = flags.value("--models-dir")
    presets_of_folder = dict(scan_folder(Path(folder))) if folder else {}
    preset_file = flags.value("--models-preset")
    presets_of_file = _read_presets(Path(preset_file)) if preset_file else {}
    shared_preset = presets_of_file.pop(_SHARED_SECTION, {})
    inherited_flags = flags.without(*_NOT_INHERITED_OPTIONS)

    models = []
    for name in sorted({*presets_of_folder, *presets_of_file}):
        # Each source overrules those before it.
        model_flags = ServerFlags.parse(env=inherited_flags.env)
        for preset in (shared_preset, presets_of_folder.get(name, {}), presets_of_file.get(name, {})):
            for key, value in preset.items():
                model_flags = _with_preset_value(model_flags, key, value)
        models.append(RouterModel(name, model_flags.overridden_by(ServerFlags.parse(inherited_flags.args))))
    return models


def scan_folder(folder: Path) -> Iterator[tuple[str, _Preset]]:
    """Yield the name and the files of each model in a folder. A subfolder holds one model with its companions."""
    if not os.path.isdir(folder):
        return
    for entry in sorted(folder.iterdir()):
        if entry.is_dir():
            preset = _scan_subfolder(entry)
            if "model" in preset:
                yield entry.name, preset
        elif entry.is_file() and entry.suffix == ".gguf" and _flag_for_file(entry.name) == "--model":
            yield entry.name.replace(".gguf", ""), {"model": str(entry)}


def _scan_subfolder(folder: Path) -> _Preset:
    """Return the model, the projector and the draft in a subfolder. A first shard wins over any other model."""
    files = [path for path in sorted(folder.glob("*.gguf")) if path.is_file()]
    files.sort(key=lambda path: "-00001-of-" in path.name)
    return {_flag_for_file(path.name).removeprefix("--"): str(path) for path in files}


def _flag_for_file(name: str) -> str:
    """Return the flag with which the router passes a file of this name."""
    if "mmproj" in name:
        return "--mmproj"
    return "--spec-draft-model" if name.startswith(_DRAFT_PREFIXES) else "--model"


def _read_presets(path: Path) -> dict[str, _Preset]:
    """Return the sections of a preset file by their names, or none if the file is missing."""
    if not os.path.isfile(path):
        return {}
    presets: dict[str, _Preset] = {}
    section = _UNNAMED_SECTION
    for number, line in enumerate(os.fsdecode(path.read_bytes()).splitlines(), 1):
        header = re.fullmatch(r"\[[ \t]*([^]]+)\][ \t]*([;#].*)?", line)
        # A comment can begin anywhere, even inside a value.
        text = re.split(r"[;#]", line)[0].rstrip()
        entry = re.fullmatch(r"([a-zA-Z_][\w.-]*)[ \t]*=[ \t]*(.*)", text)
        if header:
            section = header[1]
            presets[section] = {}
        elif entry:
            if entry[1] not in ("version", *ROUTER_ONLY_KEYS):
                presets.setdefault(section, {})[entry[1]] = entry[2]
        elif text:
            raise UsageError(
                f"{path}:{number}: llama-server can't read this line of a router's presets.",
                "Write [NAME] or KEY = VALUE with no indent, and save the file as UTF-8 without a byte order mark.",
                id="router-preset-unreadable",
            )
    return presets


def _with_preset_value(flags: ServerFlags, key: str, value: str) -> ServerFlags:
    """Return the settings with one line of a preset in place of any earlier setting of its option."""
    flag = flag_for_key(key)
    return flags.without(flag).with_added(words_for_key(flag, value))


def flag_for_key(key: str) -> str:
    """Return the flag for a key, which is a long or short flag without its dashes, or a variable's name."""
    options = serveroptions.load_options()
    if key in options:
        return options[key].name
    is_short_flag = f"-{key}" in options or (len(key) <= 3 and f"--{key}" not in options)
    return f"-{key}" if is_short_flag else f"--{key}"


def words_for_key(flag: str, value: str) -> list[str]:
    """Return the words for a flag and its value. A switch that is false becomes its opposite, if it has one."""
    option = serveroptions.find_option(flag)
    is_unknown_switch = option.kind == OptionKind.UNKNOWN and value in ("true", "false")
    if option.kind != OptionKind.SWITCH and not is_unknown_switch:
        return [flag, value]
    if value not in _FALSE_VALUES:
        return [flag]
    if is_unknown_switch:
        opposite = flag.replace("--no-", "--") if "--no-" in flag else flag.replace("--", "--no-")
        return [opposite] if retired_flags.advice_for(opposite) else []
    # Some short flags, such as -nkvo, are negations with no "no" in them.
    is_negation = flag.startswith("-n") or "-no-" in flag
    opposites = [name for name in option.names if name.startswith("--") and ("-no-" in name) != is_negation]
    has_negation = any(name.startswith("--no-") for name in option.names)
    return opposites[:1] if has_negation else []
