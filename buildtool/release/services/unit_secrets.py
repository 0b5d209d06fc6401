"""Keeping secrets out of a systemd unit, whose settings `systemctl show` gives to every local user."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from buildtool.privacy import vault
from buildtool.release.services import quoting


@dataclass(frozen=True)
class UnitSettings:
    """A command and its variables, divided into what the unit says and what its EnvironmentFile holds."""

    exec_start: list[str]  # quoted lines, which name a variable in place of each secret
    public_env: dict[str, str]
    environment_file: str  # the file's content, which is empty if there is no secret


def separate_secrets(command: Sequence[str], env: Mapping[str, str]) -> UnitSettings:
    """Return a unit's settings with every masked secret of its command and variables in an environment file."""
    secret_env = {name: value for name, value in env.items() if vault.is_masked(value)}
    public_env = {name: value for name, value in env.items() if name not in secret_env}
    variable_by_mask = {}
    masks_in_command = dict.fromkeys(vault.PLACEHOLDER.findall(" ".join(command)))
    for number, mask in enumerate(masks_in_command, start=1):
        variable = f"SECRET_ARGUMENT_{number}"
        variable_by_mask[mask] = variable
        secret_env[variable] = mask

    def refer_to_variable(mask_match: re.Match[str]) -> str:
        return "${" + variable_by_mask[mask_match[0]] + "}"

    quoted_lines = quoting.format_command_lines(quoting.make_systemd_command(command), "systemd_exec")
    assignments = []
    for name, masked_value in secret_env.items():
        assignments.append(f"{name}={quoting.quote_environment_file(vault.unmask(masked_value))}\n")
    return UnitSettings(
        exec_start=[vault.PLACEHOLDER.sub(refer_to_variable, line) for line in quoted_lines],
        public_env=public_env,
        environment_file="".join(assignments),
    )
