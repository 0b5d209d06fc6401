"""Reads which flags a llama-server knows, and defines the few flags that a check must set itself."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from buildtool.recipe.serverflags import ServerFlags, ServerSetting


@dataclass(frozen=True)
class FlagOverride:
    """A change that buildtool makes to a profile's settings before it starts a server."""

    what: str  # its name in messages
    remove: tuple[str, ...] = ()  # options to take out, whichever flag or variable sets them
    add: tuple[str, ...] = ()  # a flag and its value to put in, if the binary knows the flag


API_KEY_OPTIONS = ("--api-key", "--api-key-file")
TLS_OPTIONS = ("--ssl-key-file", "--ssl-cert-file")
# buildtool must be able to reach the server.
ACCESS_OVERRIDES = (
    FlagOverride("address", ("--host", "--port", "--api-prefix", *TLS_OPTIONS)),
    FlagOverride("keys", (*API_KEY_OPTIONS, "--hf-token")),
    FlagOverride("outside connections", ("--connect", "--connect-code")),
)
# A check must also be able to read the server's log.
ACCESS_AND_LOGGING_OVERRIDES = (
    *ACCESS_OVERRIDES,
    FlagOverride(
        "logging",
        ("--verbose", "--verbosity", "--log-file", "--log-colors", "--log-disable", "--log-jsonl"),
        ("--verbose",),
    ),
)
# Fitting depends on the memory that happens to be free, so even a scenario can't leave it on.
SCENARIO_OVERRIDES = (FlagOverride("memory fitting", ("--fit",), ("--fit", "off")),)
HOST_SAMPLING = FlagOverride(
    "backend sampling",
    ("--backend-sampling", "--spec-draft-backend-sampling"),
    ("--no-spec-draft-backend-sampling",),
)
# Each of these makes the bits depend on something other than the binary, or hides the logits.
PARITY_OVERRIDES = (
    FlagOverride("slots", ("--parallel",), ("--parallel", "1")),
    FlagOverride("prompt cache", ("--cache-ram", "--cache-reuse", "--cache-prompt"), ("--cache-ram", "0")),
    *SCENARIO_OVERRIDES,
    HOST_SAMPLING,
)


# Options of the default pin as older trees, and forks of those, spell them. An empty spelling is the default there.
_OLDER_SPELLINGS: dict[tuple[str, ...], tuple[str, ...]] = {
    ("--spec-draft-n-max",): ("--draft-max",),
    ("--spec-draft-n-min",): ("--draft-min",),
    ("--spec-draft-p-min",): ("--draft-p-min",),
    ("--spec-type", "draft-simple"): (),
    ("--spec-type", "draft-mtp"): ("--multi-token-prediction",),
}


@dataclass(frozen=True)
class KnownFlag:
    """A flag that a binary's `--help` lists."""

    names: tuple[str, ...]  # with its negations, if it has any
    takes_value: bool
    variable: str | None = None  # the environment variable that stands for it


def apply_overrides(
    settings: ServerFlags,
    overrides: Sequence[FlagOverride],
    known_flags: Mapping[str, KnownFlag] | None = None,
) -> ServerFlags:
    """Return the settings with these overrides applied. A flag is added only if it is among `known_flags`."""
    removed_options: list[str] = []
    added_words: list[str] = []
    for override in overrides:
        removed_options += override.remove
        if known_flags and accepts_flag(override.add, known_flags):
            added_words += override.add
    return settings.without(*removed_options).with_added(added_words)


def accepts_flag(words: tuple[str, ...], known_flags: Mapping[str, KnownFlag]) -> bool:
    """Return whether a binary knows the flag in `words`, and takes a value for it if `words` has a value.

    The form matters: where --fit is a bare switch, `--fit off` would turn it on.
    """
    if not words or words[0] not in known_flags:
        return False
    return len(words) == 1 or known_flags[words[0]].takes_value


def respell_for_binary(settings: ServerFlags, known_flags: Mapping[str, KnownFlag]) -> ServerFlags:
    """Return the settings with the flags for drafting in their older spelling, if a binary knows only that."""
    if "--spec-draft-n-max" in known_flags or "--draft-max" not in known_flags:
        return settings
    args: list[str] = []
    for setting in settings.settings:
        if not setting.is_variable:
            args += _in_older_spelling(setting, known_flags)
    return ServerFlags.parse(args, settings.env)


def _in_older_spelling(setting: ServerSetting, known_flags: Mapping[str, KnownFlag]) -> tuple[str, ...]:
    """Return the words of a setting in its older spelling, or unchanged if the binary knows no such spelling."""
    words = (setting.name, *setting.values)
    for newer, older in _OLDER_SPELLINGS.items():
        is_understood = not older or older[0] in known_flags
        if words[: len(newer)] == newer and is_understood:
            return (*older, *words[len(newer) :])
    return words


def ignores_variable(flag: str, known_flags: Mapping[str, KnownFlag]) -> bool:
    """Return whether a binary lists a flag, but no environment variable that stands for the flag."""
    return flag in known_flags and known_flags[flag].variable is None


def parse_help(help_text: str) -> dict[str, KnownFlag]:
    """Return the flags that `--help` lists, by each of their names. Those listed as removed are left out."""
    flags_by_name = {}
    # Some trees indent their flags, and all indent a description's later lines further.
    for entry in re.split(r"^ {0,12}(?=--?\w)", help_text, flags=re.MULTILINE):
        # The first group has the names. A word that follows after a single space stands for a value.
        first_line = re.match(r"(--?[\w.-]+(?:,? +--?[\w.-]+)*)( \S)?.*", entry)
        if not first_line or "been removed" in first_line[0]:
            continue
        names = tuple(re.findall(r"--?[\w.-]+", first_line[1]))
        variable = re.search(r"\(env: (\w+)\)", entry)
        flag = KnownFlag(names, takes_value=bool(first_line[2]), variable=variable[1] if variable else None)
        for name in names:
            flags_by_name[name] = flag
    return flags_by_name
