"""Quoting values for each kind of deployment file, so that no character gets a special meaning there.

The templates use these functions as filters, under the names in `FILTERS`.
"""

import json
import re
import shlex
from collections.abc import Callable, Sequence
from typing import Any


def quote_systemd(value: str) -> str:
    """Quote a word of a unit file, in which % starts a specifier."""
    if re.fullmatch(r"[\w./:=,+@-]+", value, re.ASCII):
        return value
    escaped = _escape_with_backslash(r'["\\]', value).replace("%", "%%")
    return f'"{escaped}"'


def quote_systemd_exec(value: str) -> str:
    """Quote a word of a unit's command, in which $ also starts a variable."""
    return quote_systemd(value.replace("$", "$$"))


def make_systemd_command(words: Sequence[str]) -> list[str]:
    """Return a command that systemd accepts, by running it through a shell if its program's path is unusual.

    systemd refuses quotes and backslashes in the path of a program, though not in its arguments.
    """
    if re.search(r"[\"'\\$*?\[]", words[0]):
        return ["/bin/sh", "-c", 'exec "$@"', "sh", *words]
    return list(words)


def escape_systemd_glob(path: str) -> str:
    """Escape a path for a unit's setting that takes wildcards and no quotes, such as EnvironmentFile."""
    return _escape_with_backslash(r"[\\*?\[]", path).replace("%", "%%")


def quote_environment_file(value: str) -> str:
    """Quote a value in a file that a unit names as its EnvironmentFile."""
    escaped = _escape_with_backslash(r'["\\$`]', value)
    return f'"{escaped}"'


def quote_llama_swap(value: str) -> str:
    """Quote a word of a command that llama-swap splits as a shell would, after replacing each ${MACRO}."""
    return shlex.quote(value).replace("${", "$''{")


def quote_dockerfile(value: str) -> str:
    """Quote a value in a Dockerfile, in which $ starts a variable."""
    escaped = _escape_with_backslash(r'["\\$]', value)
    return f'"{escaped}"'


def quote_powershell(value: str) -> str:
    """Quote a string for PowerShell, which also takes typographic single quotes as quotes."""
    escaped = re.sub("['\u2018-\u201b]", r"\g<0>\g<0>", value)
    return f"'{escaped}'"


def format_readonly_mount(path: str) -> str:
    """Return the value of Docker's --mount that lets a container read a path under the same name."""
    return f"{format_writable_mount(path)},readonly"


def format_writable_mount(path: str) -> str:
    """Return the value of Docker's --mount that lets a container write a path under the same name."""
    # The value is a line of CSV.
    escaped = path.replace('"', '""')
    return f'type=bind,"source={escaped}","target={escaped}"'


def quote_compose(value: str) -> str:
    """Quote a value in a Compose file, in which $ starts a variable."""
    return json.dumps(value.replace("$", "$$"), ensure_ascii=False)


def group_into_lines(words: Sequence[str]) -> list[list[str]]:
    """Return the words of a command in groups, each of one flag and its values."""
    lines: list[list[str]] = []
    for word in words:
        is_flag = re.match(r"--?[a-zA-Z]", word)
        if not lines or is_flag:
            lines.append([])
        lines[-1].append(word)
    return lines


def format_command_lines(words: Sequence[str], quote: str) -> list[str]:
    """Return a command as lines, each with one flag and its values. `quote` names the filter for each word."""
    return [" ".join(map(FILTERS[quote], line)) for line in group_into_lines(words)]


def _escape_with_backslash(character_class: str, value: str) -> str:
    return re.sub(character_class, r"\\\g<0>", value)


def _for_any_value(quote: Callable[[str], str]) -> Callable[[object], str]:
    """Return a filter that turns its value, such as a port number, into text before quoting it."""
    return lambda value: quote(str(value))


# Users' own templates rely on these names.
FILTERS: dict[str, Callable[..., Any]] = {
    "json": lambda value: json.dumps(value, ensure_ascii=False),
    "lines": format_command_lines,
    "systemd_command": make_systemd_command,
    "shell": _for_any_value(shlex.quote),
    "systemd": _for_any_value(quote_systemd),
    "systemd_exec": _for_any_value(quote_systemd_exec),
    "systemd_glob": _for_any_value(escape_systemd_glob),
    "llama_swap": _for_any_value(quote_llama_swap),
    "dockerfile": _for_any_value(quote_dockerfile),
    "docker_mount": _for_any_value(format_readonly_mount),
    "docker_writable_mount": _for_any_value(format_writable_mount),
    "compose": _for_any_value(quote_compose),
    "powershell": _for_any_value(quote_powershell),
}
