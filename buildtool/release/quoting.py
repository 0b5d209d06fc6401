"""Keeping text as text in each kind of deployment file. These are the templates' filters."""

import json
import re
import shlex
from collections.abc import Callable, Sequence
from typing import Any


def systemd(value: str) -> str:
    """A word of a unit file, in which % starts a specifier."""
    if re.fullmatch(r"[\w./:=,+@-]+", value, re.ASCII):
        return value
    return '"' + re.sub(r'["\\]', r"\\\g<0>", value).replace("%", "%%") + '"'


def systemd_exec(value: str) -> str:
    """A word of a command, in which $ also starts a variable."""
    return systemd(value.replace("$", "$$"))


def systemd_command(words: Sequence[str]) -> list[str]:
    """systemd refuses quotes and backslashes in a program's own path, though not in its arguments."""
    through_shell = ["/bin/sh", "-c", 'exec "$@"', "sh"] if re.search(r"[\"'\\$*?\[]", words[0]) else []
    return [*through_shell, *words]


def systemd_glob(path: str) -> str:
    """A path in a setting that takes wildcards and no quotes, such as EnvironmentFile."""
    return re.sub(r"[\\*?\[]", r"\\\g<0>", path).replace("%", "%%")


def environment_file(value: str) -> str:
    """A value in an EnvironmentFile."""
    return '"' + re.sub(r'["\\$`]', r"\\\g<0>", value) + '"'


def llama_swap(value: str) -> str:
    """A word of a command that llama-swap splits as a shell would, once it has replaced each ${MACRO}."""
    return shlex.quote(value).replace("${", "$''{")


def dockerfile(value: str) -> str:
    return '"' + re.sub(r'["\\$]', r"\\\g<0>", value) + '"'


def docker_mount(path: str) -> str:
    return f"{docker_writable_mount(path)},readonly"


def docker_writable_mount(path: str) -> str:
    """The value of --mount is a line of CSV."""
    fields = ('"' + f"{key}={path}".replace('"', '""') + '"' for key in ("source", "target"))
    return ",".join(("type=bind", *fields))


def lines(words: Sequence[str], quote: str) -> list[str]:
    """A command with each flag and its values on a line, quoted by the filter of that name."""
    grouped: list[list[str]] = []
    for word in words:
        if not grouped or re.match(r"--?[a-zA-Z]", word):
            grouped.append([])
        grouped[-1].append(FILTERS[quote](word))
    return [" ".join(group) for group in grouped]


def powershell(value: str) -> str:
    return "'" + re.sub("['\u2018-\u201b]", r"\g<0>\g<0>", value) + "'"


def _for_any_value(quote: Callable[[str], str]) -> Callable[[object], str]:
    return lambda value: quote(str(value))


FILTERS: dict[str, Callable[..., Any]] = {
    "json": lambda value: json.dumps(value, ensure_ascii=False),
    "lines": lines,
    "systemd_command": systemd_command,
    "shell": _for_any_value(shlex.quote),
    **{
        quote.__name__: _for_any_value(quote)
        for quote in (
            systemd,
            systemd_exec,
            systemd_glob,
            llama_swap,
            dockerfile,
            docker_mount,
            docker_writable_mount,
            powershell,
        )
    },
}
