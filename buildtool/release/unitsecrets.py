"""Keeping secrets out of a systemd unit, whose settings `systemctl show` gives to every local user."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from buildtool import vault
from buildtool.release import quoting


@dataclass(frozen=True)
class UnitSettings:
    """A command and its variables, parted into what the unit says and what its EnvironmentFile holds."""

    exec_start: list[str]  # quoted lines, which name a variable in place of each secret
    public_env: dict[str, str]
    environment_file: str  # its content; empty if there is no secret


def separate_secrets(command: Sequence[str], env: Mapping[str, str]) -> UnitSettings:
    """Move every sealed secret of a command and of its variables into an environment file."""
    secret_env = {name: value for name, value in env.items() if vault.is_sealed(value)}
    public_env = {name: value for name, value in env.items() if name not in secret_env}
    marks = dict.fromkeys(vault.MARK.findall(" ".join(command)))
    variables = {mark: f"SECRET_ARGUMENT_{number}" for number, mark in enumerate(marks, 1)}
    secret_env |= {variable: mark for mark, variable in variables.items()}

    def reference(mark: re.Match[str]) -> str:
        return f"${{{variables[mark[0]]}}}"

    quoted_lines = quoting.lines(quoting.systemd_command(command), "systemd_exec")
    assignments = (
        f"{name}={quoting.environment_file(vault.reveal(value))}\n" for name, value in secret_env.items()
    )
    return UnitSettings(
        exec_start=[vault.MARK.sub(reference, line) for line in quoted_lines],
        public_env=public_env,
        environment_file="".join(assignments),
    )
