"""Checks that the files and folders in a profile's settings exist on this machine, and finds stray words."""

import os
from collections.abc import Iterator

from buildtool.models.findings import ModelFinding
from buildtool.recipe.serverflags import ServerFlags

# The server starts without the paths of these options, or makes them.
_OPTIONAL_PATH_OPTIONS = (
    "--host",
    "--log-file",
    "--log-prompts-dir",
    "--lookup-cache-static",
    "--lookup-cache-dynamic",
    "--video-ffmpeg-dir",
)


def check_settings(settings: ServerFlags) -> Iterator[ModelFinding]:
    """Yield an error for each missing file, and a warning for each missing folder or stray word."""
    for named_path in settings.without(*_OPTIONAL_PATH_OPTIONS).named_paths:
        flag = named_path.option.name
        path = named_path.path
        if named_path.is_folder:
            # This is only a warning, since a machine that only builds doesn't need the folder.
            if not os.path.isdir(path):
                yield ModelFinding("warning", f"{flag} takes a folder, but {path} is not a folder.")
        elif not os.path.exists(path) or os.path.isdir(path):
            hint = "Correct the path. A relative path starts at the folder of the recipe that names it."
            if flag == "--chat-template-file":
                hint += " A built-in template's name goes with --chat-template."
            yield ModelFinding("error", f"{flag} takes a file, but {path} is not a file.", hint)
    for setting in settings.settings:
        if setting.is_stray:
            yield ModelFinding("warning", f"'{setting.name}' is neither a flag nor a flag's value.")
