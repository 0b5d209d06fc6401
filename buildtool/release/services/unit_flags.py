"""Reading a unit that has the server's flags in itself, as the units of earlier releases of buildtool have.

Such a unit keeps its flags whatever release it runs, so it may run only a release that was verified with them.
"""

import re
from collections.abc import Collection, Sequence
from pathlib import Path

import psutil

from buildtool.models import gguf_header
from buildtool.recipe.serverflags import ServerFlags
from buildtool.release.archives.release_manifests import ReleaseManifest
from buildtool.server import flags, launch, machine_options
from buildtool.state import store

_MODEL_OPTIONS = ("--model", "--spec-draft-model")


def read_running_flags(server: psutil.Process, variable_names: Collection[str]) -> ServerFlags:
    """Return a running server's flags with absolute paths, llama.cpp's own variables, and the named variables."""
    env = {
        name: value
        for name, value in server.environ().items()
        if name in variable_names or re.match(r"(LLAMA|GGML)_", name)
    }
    return ServerFlags.parse(server.cmdline()[1:], env).with_absolute_paths(Path(server.cwd()))


def list_read_files(running: ServerFlags) -> list[Path]:
    """Return every shard of a running server's models, and the other files that its flags name for reading."""
    paths = [named_path.path for named_path in running.named_paths if not named_path.is_written]
    for setting in running.settings_of(*_MODEL_OPTIONS):
        paths += gguf_header.read_header(Path(setting.values[0])).shards
    return [path for path in paths if path.is_file()]


def find_running_profile(
    release_manifest: ReleaseManifest, server: psutil.Process, unit_variables: Sequence[str]
) -> str | None:
    """Return the name of the release's profile whose flags, variables and files a running server has, if any."""
    variable_names = set(unit_variables)
    for profile in release_manifest.settings.profiles.values():
        variable_names.update(profile.env)
    running = read_running_flags(server, variable_names)
    known_flags = launch.read_flags_if_it_starts(Path(server.exe()))
    for name, profile in release_manifest.settings.profiles.items():
        model_options = (*_MODEL_OPTIONS, "--mmproj") if profile.projector else _MODEL_OPTIONS
        published = flags.respell_for_binary(profile.flags, known_flags)
        has_its_models = len(running.settings_of(*model_options)) == len(profile.model_names)
        if (
            has_its_models
            and machine_options.compute_the_same_as_published(running.without(*model_options), published)
            and _reads_files(running, release_manifest.contents.get(name, ()))
        ):
            return name
    return None


def _reads_files(running: ServerFlags, contents: Sequence[str]) -> bool:
    """Return whether a server reads a file with each of these hashes. A fixture is listed without its hash."""
    hashes = set(map(store.cached_sha256, list_read_files(running)))
    return all(identifier in hashes or identifier.startswith("fixture:") for identifier in contents)
