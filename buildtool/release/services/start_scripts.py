"""Rendering the scripts of a launch, each of which starts one profile of one release."""

import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from buildtool.formats import templating
from buildtool.privacy import vault
from buildtool.recipe import serveroptions
from buildtool.release.archives import cuda_runtime
from buildtool.release.installing.installed_service import LAUNCH_VARIABLE
from buildtool.release.services import quoting, service_secrets
from buildtool.release.services.deployment_spec import Deployment
from buildtool.server import machine_options

# These stand for words that the script's shell fills in. No flag can hold a NUL.
_PORT_ARGUMENT = "\0port"
_OPEN_KEY_FILE = "\0keys"
_SHELL_WORDS = {_PORT_ARGUMENT: '"$1"', _OPEN_KEY_FILE: '"/proc/$$/fd/3"'}


def render_start_script(
    deployment: Deployment, launch_folder: Path, secrets_file: Path | None, *, is_swap_entry: bool
) -> str:
    """Return the script that starts a server whose secrets are numbered placeholders.

    The script of an entry of llama-swap takes the port as its argument, and listens on loopback.
    """
    service = deployment.service
    command = service.without_keys_in_flags().command
    if is_swap_entry:
        command = [*command[:-4], "--host", "127.0.0.1", "--port", _PORT_ARGUMENT]
    if service.keys_in_flags:
        command += ["--api-key-file", _OPEN_KEY_FILE]
    if deployment.needs_gpu:
        command = [*cuda_runtime.GPU_GUARD, *command]
    env = service.env | {LAUNCH_VARIABLE: launch_folder.name}
    placeholders = vault.PLACEHOLDER.findall(" ".join((*service.command, *env.values())))
    machine_variables = [serveroptions.find_option(name).variable for name in machine_options.MACHINE_OPTIONS]
    variables = {
        "launch_folder": str(launch_folder),
        "machine_variables": [name for name in machine_variables if name],
        "secrets_file": secrets_file if placeholders else None,
        "secret_variables": list(dict.fromkeys(map(service_secrets.variable_for, placeholders))),
        "key_file_check": deployment.key_file_check,
        "keys": list(map(_quote_word, service.keys_in_flags)),
        "env": {name: _quote_word(value) for name, value in env.items()},
        "command_lines": _quote_command(command),
    }
    return templating.render_template("start.sh", variables, filters=quoting.FILTERS)


def _quote_command(command: Sequence[str]) -> list[str]:
    return [" ".join(map(_quote_word, words)) for words in quoting.group_into_lines(command)]


def _quote_word(word: str) -> str:
    """Quote a word for sh, with a reference to its variable in place of each secret."""
    if word in _SHELL_WORDS:
        return _SHELL_WORDS[word]
    quoted_parts = []
    for part in re.split(f"({vault.PLACEHOLDER.pattern})", word):
        if vault.is_masked(part):
            quoted_parts.append(f'"${{{service_secrets.variable_for(part)}}}"')
        elif part or not word:
            quoted_parts.append(shlex.quote(part))
    return "".join(quoted_parts)
