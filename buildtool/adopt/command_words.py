"""Questions about the words of one command: what it really runs, and which options it has."""

import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePath

from buildtool.adopt.launch_files import resolve_path
from buildtool.adopt.shell_interpreter import ShellCommand
from buildtool.adopt.shell_parser import ASSIGNMENT
from buildtool.errors import UsageError

# A command that was copied from a page may begin with the prompt.
_WRAPPERS = ("$", "exec", "env", "nohup", "time", "sudo", "setsid", "command", "stdbuf", "tini", "dumb-init")
_TYPOGRAPHIC_WORD = re.compile(r"[\u2013\u2014\u2212]-?[a-z]|[\u2018\u201c]")


def require_plain_punctuation(words: Sequence[str]) -> None:
    """Raise `UsageError` if a web page or a word processor has changed the hyphens or the quotes of a command."""
    for word in words:
        if " " not in word and _TYPOGRAPHIC_WORD.match(word):
            raise UsageError(
                f"The server's flags have the character {word[0]}, which is no hyphen and no quote to a shell.",
                "Type the command again with plain hyphens and quotes.",
                id="adopt-typographic-punctuation",
            )


def without_wrappers(command: ShellCommand) -> ShellCommand:
    """Return the command that `exec`, `env`, `nohup` and the like run, with the variables that they set."""
    words = list(command.words)
    env = dict(command.env)
    while len(words) > 1 and PurePath(words[0]).name in _WRAPPERS:
        wrapper = PurePath(words.pop(0)).name
        while words and (words[0].startswith("-") or ASSIGNMENT.fullmatch(words[0])):
            word = words.pop(0)
            if assignment := ASSIGNMENT.fullmatch(word):
                env[assignment[1]] = assignment[3]
            # These options have a value: a variable to unset, a user, a group, or a name for the process.
            elif word in ("-u", "-g", "-a") and words:
                value = words.pop(0)
                if wrapper == "env":
                    env.pop(value, None)
    return replace(command, words=tuple(words), env=env)


def option_values(words: Sequence[str], *options: str) -> list[str]:
    """Return the values of an option, which follow its name as the next word or after an equals sign."""
    values = []
    for previous, word in zip(["", *words], words, strict=False):
        name, has_value, value = word.partition("=")
        if previous in options:
            values.append(word)
        elif has_value and name in options:
            values.append(value)
    return values


def find_binary(program: str, command: ShellCommand) -> Path | None:
    """Return the file that a command's program is, or None if that depends on something unknown."""
    program = os.path.expandvars(program)
    if "$" in program:
        return None
    if "/" in program:
        return resolve_path(program, command.folder)
    search_path = os.path.expandvars(command.env.get("PATH", "${PATH}"))
    binary = shutil.which(program, path=search_path)
    return Path(binary) if binary else None
