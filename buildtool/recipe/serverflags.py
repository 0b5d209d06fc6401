"""A profile's flags and variables as one value, read as llama-server's common/arg.cpp reads them."""

import csv
import io
import ipaddress
import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from buildtool.errors import UsageError
from buildtool.privacy import redaction, vault
from buildtool.recipe import recipe_paths, serveroptions
from buildtool.recipe.serveroptions import OptionKind, ServerOption

_FLAG = re.compile(r"--?[a-zA-Z]")
_MODEL_FLAGS = (
    "--model",
    "--model-url",
    "--hf-repo",
    "--docker-repo",
    "--spec-draft-model",
    "--spec-draft-hf",
)
_TRUE_VALUES = ("on", "enabled", "true", "1")
_SECRET_FLAG = re.compile(r".*-(token|secret|password|passphrase|credentials?|key|api-keys)")


@dataclass(frozen=True)
class ServerSetting:
    """One flag with its values, one variable, or a stray word."""

    name: str  # as it was written
    values: tuple[str, ...] = ()
    is_variable: bool = False

    @property
    def option(self) -> ServerOption:
        """The option of llama-server that this sets."""
        return serveroptions.find_option(self.name)

    @property
    def is_stray(self) -> bool:
        """Whether this is a word that belongs to no flag."""
        return not (self.is_variable or _FLAG.match(self.name))

    @property
    def is_secret(self) -> bool:
        """Whether its whole value is a secret. For an unknown option, this is guessed from the name."""
        if self.option.kind != OptionKind.UNKNOWN:
            return self.option.kind == OptionKind.SECRET
        if self.is_variable:
            return redaction.is_secret_name(self.name)
        return bool(_SECRET_FLAG.fullmatch(self.option.name))

    def with_values(self, change: Callable[[str], str]) -> Self:
        """Return the setting with `change` applied to each value."""
        return replace(self, values=tuple(map(change, self.values)))


@dataclass(frozen=True)
class NamedPath:
    """A path that a flag or a variable names."""

    path: Path
    option: ServerOption

    @property
    def is_written(self) -> bool:
        """Whether the server writes to this path."""
        return self.option.kind in (OptionKind.WRITTEN_FILE, OptionKind.WRITTEN_FOLDER, OptionKind.HOSTS)

    @property
    def is_folder(self) -> bool:
        """Whether the option takes a folder."""
        return self.option.kind in (OptionKind.FOLDER, OptionKind.WRITTEN_FOLDER)


@dataclass(frozen=True)
class ListenAddress:
    """The hosts, the port and the path prefix at which a server listens."""

    host: str  # as --host takes it: addresses and sockets, with commas between
    port: int
    prefix: str
    has_tls: bool

    @property
    def hosts(self) -> list[str]:
        """Each address or socket that the server listens on."""
        return [field.strip() for field in split_csv(self.host) if field.strip()]

    @property
    def is_local(self) -> bool:
        """Whether only this machine can reach the server."""
        return all(map(_is_local, self.hosts))

    @property
    def url(self) -> str:
        """The address of the API on the first host."""
        host = self.hosts[0]
        if host.endswith(".sock"):
            return f"unix://{host}"
        if ":" in host:
            host = f"[{host}]"
        scheme = "https" if self.has_tls else "http"
        return f"{scheme}://{host}:{self.port}{self.prefix}"


def _is_local(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".sock")


@dataclass(frozen=True)
class ServerFlags:
    """The settings in the order in which the server applies them: variables, then flags. Secrets are masked.

    A method takes any name of an option, and answers for all its flags and its variable.
    """

    settings: tuple[ServerSetting, ...] = ()

    @classmethod
    def parse(cls, args: Sequence[str] = (), env: Mapping[str, str] | None = None) -> Self:
        """Return the settings that these arguments and variables make, with their secrets masked."""
        variables = [ServerSetting(name, (value,), is_variable=True) for name, value in (env or {}).items()]
        settings = (*variables, *_group_into_flags(args))
        return cls(tuple(map(_mask_secrets, settings)))

    @property
    def args(self) -> tuple[str, ...]:
        """The flags and their values, as the words of a command line."""
        args: list[str] = []
        for setting in self.settings:
            if not setting.is_variable:
                args += (setting.name, *setting.values)
        return tuple(args)

    @property
    def env(self) -> dict[str, str]:
        """The environment variables."""
        return {setting.name: setting.values[0] for setting in self.settings if setting.is_variable}

    def settings_of(self, *names: str) -> list[ServerSetting]:
        """Return the settings of the options with these names."""
        options = {serveroptions.find_option(name) for name in names}
        return [setting for setting in self.settings if setting.option in options]

    def values(self, name: str) -> list[str]:
        """Return every value given to an option. Use this for an option whose values the server adds up."""
        return [value for setting in self.settings_of(name) for value in setting.values]

    def value(self, name: str) -> str | None:
        """Return the value that takes effect: the last flag's, or else the variable's."""
        values = self.values(name)
        return values[-1] if values else None

    def number(self, name: str) -> int | None:
        """Return the value that takes effect as an integer, or None if it is missing, negative or a word."""
        value = self.value(name)
        return int(value) if value and value.isdecimal() else None

    def is_switched_on(self, name: str) -> bool | None:
        """Return whether an option that also has a `--no-` form is on, or None if nothing sets it.

        The last flag decides. Without a flag, a `LLAMA_ARG_NO_` variable turns it off, whatever its value.
        """
        settings = self.settings_of(name)
        flag_names = [setting.name for setting in settings if not setting.is_variable]
        if flag_names:
            return "-no-" not in flag_names[-1]
        if not settings:
            return None
        if any(setting.name.startswith("LLAMA_ARG_NO_") for setting in settings):
            return False
        return settings[-1].values[0] in ("on", "enabled", "true", "1")

    def without(self, *names: str) -> Self:
        """Return the settings without those of the options with these names."""
        unwanted = self.settings_of(*names)
        return replace(self, settings=tuple(setting for setting in self.settings if setting not in unwanted))

    def with_added(self, args: Sequence[str] = (), env: Mapping[str, str] | None = None) -> Self:
        """Return the settings with more arguments at their end, and with more variables."""
        return self.parse((*self.args, *args), {**self.env, **(env or {})})

    def overridden_by(self, other: "ServerFlags") -> Self:
        """Return the settings with those of `other` added, each replacing every setting of the same option.

        The command line overrides a profile in this way. It holds also for an option whose values the server
        would add up, such as --spec-type.
        """
        replaced = (setting.name for setting in other.settings)
        return self.without(*replaced).with_added(other.args, other.env)

    def with_variant(self, variant: Mapping[str, str]) -> Self:
        """Return the settings with a variant's variables, and without the flags that would overrule them."""
        return self.without(*variant).with_added(env=variant)

    @property
    def speculation_types(self) -> tuple[str, ...]:
        """The kinds of speculative decoding that are on."""
        kinds: list[str] = []
        # The values of --spec-type add up, and `none` cancels only the list that it is in.
        for value in self.values("--spec-type"):
            listed_kinds = value.split(",")
            if "none" not in listed_kinds:
                kinds += (kind for kind in listed_kinds if kind)
        if self.settings_of("--spec-default"):
            kinds.append("ngram-mod")
        # This is how a fork spells it.
        if self.settings_of("-mtp", "--multi-token-prediction"):
            kinds.append("draft-mtp")
        return tuple(dict.fromkeys(kinds))

    def listen_address(self) -> ListenAddress:
        """Return where the server listens. Raises `UsageError` if the host or the port is not valid."""
        host = self.value("--host") or "127.0.0.1"
        port = self.value("--port") or "8080"
        if not re.fullmatch(r"[0-9]{1,5}", port) or not 0 < int(port) < 2**16:
            raise UsageError(f"'{port}' is not a port.", "Give a number from 1 to 65535.", id="invalid-port")
        has_tls = bool(self.value("--ssl-key-file") and self.value("--ssl-cert-file"))
        address = ListenAddress(host, int(port), self.value("--api-prefix") or "", has_tls)
        if not address.hosts:
            raise UsageError(
                f"'{host}' is not a host.", "Give an address, such as 127.0.0.1.", id="invalid-host"
            )
        return address

    @property
    def named_paths(self) -> list[NamedPath]:
        """The paths that the settings name."""
        named_paths = []
        for setting in self.settings:
            named_paths += [NamedPath(path, setting.option) for path in _find_paths(setting)]
        return list(dict.fromkeys(named_paths))

    def with_absolute_paths(self, base: Path) -> Self:
        """Return the settings with their paths made absolute from `base`, since servers run in other folders."""
        return replace(self, settings=tuple(_make_paths_absolute(setting, base) for setting in self.settings))

    def with_changed_paths(self, change: Callable[[str], str]) -> Self:
        """Return the settings with `change` applied to each path that a known option names."""
        return replace(self, settings=tuple(_change_paths(setting, change) for setting in self.settings))

    def validate(self) -> None:
        """Raise `UsageError` for a setting that no server would read as it was meant."""
        if model_settings := self.settings_of(*_MODEL_FLAGS):
            raise UsageError(
                f"The server's flags name a model with {model_settings[0].name}.",
                "Name models as the profile's target and draft, or with --target and --draft.",
                id="model-in-server-flags",
            )
        for previous, setting in zip((None, *self.settings), self.settings, strict=False):
            _check_setting(setting, previous)


def is_for_serving_only(name: str) -> bool:
    """Return whether a flag or variable sets a secret that no check uses, so that a recipe loads without it."""
    option = serveroptions.find_option(name.partition("=")[0])
    return option.name in ("--api-key", "--hf-token", "--connect-code")


def _group_into_flags(args: Sequence[str]) -> Iterator[ServerSetting]:
    """Group words into flags with their values. The server takes no --flag=value, so that is split in two."""
    remaining = deque(args)

    def is_value_next() -> bool:
        return bool(remaining) and not _FLAG.match(remaining[0])

    while remaining:
        word = remaining.popleft()
        flag, has_value, value = word.partition("=")
        kind = serveroptions.find_option(flag).kind
        if not _FLAG.match(word) or kind == OptionKind.SWITCH:
            yield ServerSetting(word)
        elif has_value:
            yield ServerSetting(flag, (value,))
        elif kind == OptionKind.UNKNOWN:
            values = []
            while is_value_next():
                values.append(remaining.popleft())
            yield ServerSetting(word, tuple(values))
        elif not remaining or (kind == OptionKind.VALUE and not is_value_next()):
            # Older trees take -fa without a value.
            yield ServerSetting(word)
        else:
            yield ServerSetting(word, (remaining.popleft(),))


def _check_setting(setting: ServerSetting, previous: ServerSetting | None) -> None:
    """Raise `UsageError` if a setting has too many values or too few."""
    flag, has_value, value = setting.name.partition("=")
    if has_value and not setting.is_stray:
        raise UsageError(f"{flag} takes no value.", _hint_for_switch(flag, value), id="switch-with-value")
    if setting.is_stray and previous and previous.is_secret and not previous.is_variable:
        raise UsageError(
            f"{previous.name} takes one value.",
            "Quote it, or join several with commas.",
            id="secret-flag-with-several-values",
        )
    if not setting.values and setting.option.kind not in (
        OptionKind.VALUE,
        OptionKind.SWITCH,
        OptionKind.UNKNOWN,
    ):
        raise UsageError(
            f"{setting.name} has no value.", "Give it one, or remove it.", id="flag-without-value"
        )


def _hint_for_switch(flag: str, value: str) -> str:
    """Return what to write instead of `flag=value`, for a flag that takes no value."""
    if value.lower() in _TRUE_VALUES:
        return f"Write {flag} alone."
    is_negation = "-no-" in flag
    for name in serveroptions.find_option(flag).names:
        if name.startswith("--") and ("-no-" in name) != is_negation:
            return f"Write {flag} alone, or {name}."
    return f"Write {flag} alone, or leave it out."


def _mask_secrets(setting: ServerSetting) -> ServerSetting:
    """Return a setting with its whole value masked if that is a secret, or else any credentials inside it."""
    return setting.with_values(vault.mask if setting.is_secret else redaction.mask_embedded_credentials)


@dataclass(frozen=True)
class _ValueItem:
    """One of the items that a value lists."""

    path: str  # empty if the item is no path
    rest: str = ""  # what follows the path, such as the scale of a LoRA adapter


def _split_value(kind: OptionKind, value: str) -> list[_ValueItem]:
    """Return the items of an option's value. An option that can't name a path has none."""
    if kind in (OptionKind.FILE, OptionKind.FOLDER, OptionKind.WRITTEN_FILE, OptionKind.WRITTEN_FOLDER):
        return [_ValueItem(value)]
    if kind == OptionKind.FILES:
        return [_ValueItem(field) for field in split_csv(value)]
    if kind == OptionKind.SCALED_FILES:
        parts = (field.partition(":") for field in split_csv(value))
        return [_ValueItem(path, colon + scale) for path, colon, scale in parts]
    if kind == OptionKind.HOSTS:
        hosts = (field.strip() for field in split_csv(value))
        return [_ValueItem(host) if host.endswith(".sock") else _ValueItem("", host) for host in hosts]
    return []


def split_csv(value: str) -> list[str]:
    """Return the items of a list, which the server reads as a line of CSV."""
    return [field for row in csv.reader(value.splitlines()) for field in row]


def join_as_csv(items: Iterable[str]) -> str:
    """Return a list as the line of CSV that the server reads."""
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow(items)
    return line.getvalue()


def _find_paths(setting: ServerSetting) -> list[Path]:
    """Return the paths that a setting names. For an unknown option, those are the files that exist."""
    kind = setting.option.kind
    if kind == OptionKind.UNKNOWN:
        return recipe_paths.find_named_files(setting.values)
    named_paths = []
    for value in setting.values:
        named_paths += [Path(item.path) for item in _split_value(kind, value) if item.path]
    return named_paths


def _change_paths(setting: ServerSetting, change: Callable[[str], str]) -> ServerSetting:
    """Return a setting with `change` applied to each path in its values, if its option is known to take paths."""
    kind = setting.option.kind

    def change_value(value: str) -> str:
        items = _split_value(kind, value)
        if not any(item.path for item in items):
            return value
        changed_items = [(change(item.path) if item.path else "") + item.rest for item in items]
        is_list = kind in (OptionKind.FILES, OptionKind.SCALED_FILES, OptionKind.HOSTS)
        return join_as_csv(changed_items) if is_list else changed_items[0]

    return setting.with_values(change_value)


def _make_paths_absolute(setting: ServerSetting, base: Path) -> ServerSetting:
    """Return a setting with each path in its values made absolute from `base`."""

    def resolve_if_path(part: re.Match[str]) -> str:
        # An unknown option's word counts as a path if it is an existing ./NAME. After a flag, an existing
        # file such as a.gguf counts too.
        word = part[0]
        is_explicit = word.startswith(("./", "../")) and os.path.exists(base / word)
        is_file = not setting.is_variable and re.search(r"[./]", word) and os.path.isfile(base / word)
        return str(base / word) if is_explicit or is_file else word

    if setting.option.kind == OptionKind.UNKNOWN:
        return setting.with_values(lambda value: re.sub(recipe_paths.VALUE_PART, resolve_if_path, value))
    return _change_paths(setting, lambda path: str(base / os.path.expanduser(path)))
