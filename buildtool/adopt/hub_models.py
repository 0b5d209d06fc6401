"""Finding the file that `-hf OWNER/NAME:QUANT` stands for, as llama.cpp's common/download.cpp chooses it."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from buildtool.adopt.launch_files import resolve_path
from buildtool.adopt.server_launch import ServerLaunch
from buildtool.models import hub

# The first of these variables that is set gives the cache's folder.
_CACHE_FOLDERS = {
    "LLAMA_CACHE": "",
    "HF_HUB_CACHE": "",
    "HUGGINGFACE_HUB_CACHE": "",
    "HF_HOME": "hub",
    "XDG_CACHE_HOME": "huggingface/hub",
}
_DEFAULT_QUANTS = ("Q4_K_M", "Q8_0")
_COMPANION_OR_LATER_SHARD = re.compile(r"mmproj|imatrix|(^|/)(mtp|eagle3|dflash|dspark)-|-(?!00001)\d{5}-of-")


def find_hub_model(name: str, file_name: str | None, launch: ServerLaunch) -> dict[str, str] | None:
    """Return the entry of `models` for a value of -hf, or None if the file can't be told.

    A file that the user's server has downloaded already is used where it lies. Else the Hub is asked.
    """
    repo, _, quant = name.partition(":")
    cached_paths = _list_cached_files(repo, launch)
    cached_name = file_name or _choose_file(list(cached_paths), quant)
    if cached_name in cached_paths:
        return {"path": str(cached_paths[cached_name])}
    chosen_name = file_name or _choose_file(hub.list_files(repo) or [], quant)
    return {"hf": f"{repo}/{chosen_name}"} if chosen_name else None


def list_projectors(name: str, launch: ServerLaunch) -> list[dict[str, str]]:
    """Return an entry of `models` for each projector that -hf may load along with its model."""
    repo = name.partition(":")[0]
    if cached_paths := _list_cached_files(repo, launch):
        return [{"path": str(path)} for path in cached_paths.values() if "mmproj" in path.name]
    file_names = hub.list_files(repo) or []
    return [
        {"hf": f"{repo}/{file_name}"} for file_name in file_names if re.search(r"mmproj.*\.gguf$", file_name)
    ]


def _list_cached_files(repo: str, launch: ServerLaunch) -> dict[str, Path]:
    """Return the GGUF files of a repository that are in the server's cache, by their names in the repository."""
    env = {**os.environ, **launch.other_variables, **launch.flags.env}
    folders = [
        f"{env[variable]}/{subfolder}" for variable, subfolder in _CACHE_FOLDERS.items() if env.get(variable)
    ]
    cache = resolve_path(folders[0] if folders else "~/.cache/huggingface/hub", launch.folder)
    snapshots = (cache / f"models--{repo.replace('/', '--')}").glob("snapshots/*")
    paths = {}
    # A later download replaces an earlier one.
    for snapshot in sorted(snapshots, key=os.path.getmtime):
        for path in sorted(snapshot.rglob("*.gguf")):
            if path.is_file():
                paths[str(path.relative_to(snapshot))] = path
    return paths


def _choose_file(file_names: Sequence[str], quant: str) -> str | None:
    """Return the first model with this quant in its name. With no quant, the usual ones are tried, and then any."""
    models = [
        name for name in file_names if name.endswith(".gguf") and not _COMPANION_OR_LATER_SHARD.search(name)
    ]
    for wanted_quant in [quant] if quant else _DEFAULT_QUANTS:
        for name in models:
            if re.search(rf"(^|[-./]){re.escape(wanted_quant)}[.-]", name, re.IGNORECASE):
                return name
    return models[0] if models and not quant else None
