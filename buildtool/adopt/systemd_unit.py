"""Reading the commands of a systemd service, by the rules of systemd.syntax(7) and systemd.service(5)."""

import getpass
import os
import re
from dataclasses import dataclass
from pathlib import Path

from buildtool.adopt import variables
from buildtool.adopt.launch_files import LaunchFile, LaunchFiles, invalid_file_error, resolve_path
from buildtool.adopt.recipe_skeleton import RecipeSkeleton
from buildtool.adopt.server_launch import ServiceUnit
from buildtool.adopt.shell_interpreter import COMPUTED, ShellCommand

_UNIT_FOLDERS = ("~/.config/systemd/user", "/etc/systemd/system", "/usr/lib/systemd/system")
_WORD = re.compile(r"""(?:'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|\\.|[^\s'"\\])++""")
_WORD_PIECE = re.compile(r"""\\(?P<escape>x[0-9a-fA-F]{2}|[0-3][0-7]{2}|u[0-9a-fA-F]{4}|.)|.""")
_ESCAPED_CHARACTERS = dict(zip("abfnrtvs\\\"'", "\a\b\f\n\r\t\v \\\"'", strict=True))
# The unit that `deploy` writes has its own values for these, and they don't affect what the server computes.
_SUPERVISION_KEY = re.compile(r"Type|Restart.*|Timeout.*|Standard.*|Syslog.*|Kill.*|StartLimit.*")
_CARRIED_KEYS = ("ExecStart", "Environment", "EnvironmentFile", "WorkingDirectory")
# An empty assignment empties these lists.
_Settings = dict[str, list[str]]


@dataclass(frozen=True)
class ParsedUnit:
    """A service, and the commands that it starts."""

    unit: ServiceUnit
    commands: list[ShellCommand]


def find_installed_unit(name: str) -> Path | None:
    """Return the file of the user's or the system's service with this name, or None if none is installed."""
    if not re.fullmatch(r"[\w@.:-]+\.service", name):
        return None
    paths = [Path(folder, name).expanduser() for folder in _UNIT_FOLDERS]
    return next((path for path in paths if os.path.isfile(path)), None)


def read_unit(file: LaunchFile, files: LaunchFiles, skeleton: RecipeSkeleton) -> ParsedUnit:
    """Return what a unit and its drop-in files start, and note in the skeleton what else they set."""
    parts = [file]
    if file.path:
        drop_in_paths = sorted(Path(f"{file.path}.d").glob("*.conf"))
        parts += filter(None, map(files.find, drop_in_paths))
    settings: _Settings = {}
    for part in parts:
        _add_service_settings(part.text, settings)

    unit = ServiceUnit(file.name if file.name.endswith(".service") else None, _is_user_unit(file, settings))
    specifiers = _list_specifiers(unit)

    def split_words(value: str) -> list[str]:
        if _WORD.sub("", value).strip():
            raise invalid_file_error(file, "systemd unit", "a quote is not closed", "invalid-systemd-unit")
        return [_fill_specifiers(_unquote(word), specifiers) for word in _WORD.findall(value)]

    env = {}
    for value in settings.get("Environment", []):
        for word in split_words(value):
            name, has_value, variable_value = word.partition("=")
            if has_value:
                env[name] = variable_value
    # These files overrule Environment=, wherever they stand.
    for value in settings.get("EnvironmentFile", []):
        path = resolve_path(_fill_specifiers(value.removeprefix("-"), specifiers), file.folder)
        if env_file := files.find(path):
            env |= variables.parse_systemd_env_file(env_file.text)
        elif not value.startswith("-") or os.path.exists(path):
            skeleton.note_not_carried(f"the variables in {path}, which can't be read: give a copy of it too")
        else:
            skeleton.note_assumed(f"the unit runs without {path}, which is optional and was not found")

    if not re.match(r"-?[/~%]", settings.get("WorkingDirectory", ["/"])[-1]):
        problem = "WorkingDirectory must be an absolute path, with no quotes around it"
        raise invalid_file_error(file, "systemd unit", problem, "invalid-systemd-unit")
    folder = _find_working_folder(settings, specifiers, unit)
    commands = []
    for value in settings.get("ExecStart", []):
        for command_line in re.split(r"(?<=\s);(?=\s)", value):
            commands.append(_make_command(split_words(command_line), env, folder))
    if not commands:
        raise invalid_file_error(file, "systemd unit", "it has no ExecStart", "invalid-systemd-unit")

    other_keys = [key for key in settings if key not in _CARRIED_KEYS and not _SUPERVISION_KEY.fullmatch(key)]
    if other_keys:
        skeleton.note_not_carried(f"the unit's own settings {', '.join(other_keys)}")
    return ParsedUnit(unit, commands)


def _add_service_settings(text: str, settings: _Settings) -> None:
    """Add the assignments of a file's [Service] section to `settings`."""
    # A comment may stand between the lines that a backslash joins.
    lines = [line.strip() for line in text.split("\n") if not line.lstrip().startswith(("#", ";"))]
    section = ""
    for line in "\n".join([*lines, ""]).replace("\\\n", " ").split("\n"):
        key, has_value, value = line.partition("=")
        if line.startswith("["):
            section = line
        elif section == "[Service]" and has_value and value.strip():
            settings.setdefault(key.strip(), []).append(value.strip())
        elif section == "[Service]" and has_value:
            settings.pop(key.strip(), None)
        elif section == "[Service]" and line.startswith("-"):
            # systemd ignores the line, so its flags are not in force. They are named among the other settings.
            settings.setdefault(f"{line.split()[0]} (the line before it lacks a backslash)", [])


def _is_user_unit(file: LaunchFile, settings: _Settings) -> bool:
    """Return whether the user's own systemd runs the unit. Its folder says so, or else its settings."""
    if kind := re.search(r"systemd/(user|system)\b", str(file.folder)):
        return kind[1] == "user"
    # Only the system's systemd can run a service as another user.
    if "User" in settings:
        return False
    return bool(
        re.search(r"^\s*WantedBy\s*=.*\b(default|graphical-session)\.target", file.text, re.MULTILINE)
    )


def _list_specifiers(unit: ServiceUnit) -> dict[str, str]:
    """Return the values of the specifiers, such as %h, that don't depend on a running system."""
    # In a system unit these are root's, even with User=.
    specifiers = {"h": "/root", "u": "root", "E": "/etc", "S": "/var/lib", "C": "/var/cache", "t": "/run"}
    if unit.is_user_unit:
        specifiers = {"h": "${HOME}", "u": getpass.getuser(), "t": "${XDG_RUNTIME_DIR}"}
        specifiers |= {"E": "${HOME}/.config", "S": "${HOME}/.local/state", "C": "${HOME}/.cache"}
    if unit.name:
        stem = unit.name.removesuffix(".service")
        prefix, _, instance = stem.partition("@")
        specifiers |= {"n": unit.name, "N": stem, "p": prefix, "i": instance or "${INSTANCE}"}
    return specifiers | {"%": "%"}


def _fill_specifiers(text: str, specifiers: dict[str, str]) -> str:
    return re.sub(r"%([A-Za-z%])", lambda specifier: specifiers.get(specifier[1], COMPUTED), text)


def _unquote(word: str) -> str:
    """Return a word without its quotes, and with its C escapes replaced. An unknown escape stays as it is."""
    result = ""
    open_quote = None
    for piece in _WORD_PIECE.finditer(word):
        escape = piece["escape"]
        if escape and len(escape) > 1:
            result += chr(int(escape, 8) if escape.isdecimal() else int(escape[1:], 16))
        elif escape:
            result += ";" if word == "\\;" else _ESCAPED_CHARACTERS.get(escape, piece[0])
        elif piece[0] == open_quote:
            open_quote = None
        elif piece[0] in "'\"" and not open_quote:
            open_quote = piece[0]
        else:
            result += piece[0]
    return result


def _find_working_folder(settings: _Settings, specifiers: dict[str, str], unit: ServiceUnit) -> Path:
    """Return the folder in which the service starts."""
    default_folder = "~" if unit.is_user_unit else "/"
    folder = settings.get("WorkingDirectory", [default_folder])[-1].removeprefix("-")
    if folder == "~" and not unit.is_user_unit:
        folder += settings.get("User", ["root"])[-1]
    return resolve_path(_fill_specifiers(folder, specifiers), Path("/"))


def _make_command(words: list[str], env: dict[str, str], folder: Path) -> ShellCommand:
    """Return the command of an ExecStart line, without the prefixes of its program and with its variables."""
    first_word, *arguments = words or [""]
    program = first_word.lstrip("@-:+!|")
    prefixes = first_word.removesuffix(program)
    # With @, the first argument is the name that the program sees for itself.
    if "@" in prefixes:
        arguments = arguments[1:]
    if ":" in prefixes:
        return ShellCommand((program, *arguments), env, folder)

    expanded_words = [program]
    for argument in arguments:
        # Only a word that is nothing but $NAME is split. Inside a word, only ${NAME} is a variable.
        if whole_word := re.fullmatch(r"\$([A-Za-z_]\w*)", argument):
            value = env.get(whole_word[1], f"${{{whole_word[1]}}}")
            expanded_words += map(_unquote, _WORD.findall(value))
        else:
            expanded_words.append(
                re.sub(
                    r"\$\$|\$\{(\w+)\}", lambda name: env.get(name[1], name[0]) if name[1] else "$", argument
                )
            )
    return ShellCommand(tuple(expanded_words), env, folder)
