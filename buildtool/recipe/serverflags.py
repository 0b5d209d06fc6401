"""A profile's flags and variables as one value, read as llama-server's common/arg.cpp reads them."""

import csv
import io
import ipaddress
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from buildtool import text, vault
from buildtool.errors import UsageError
from buildtool.recipe import paths, serveroptions
from buildtool.recipe.serveroptions import Kind, Option

FLAG = re.compile(r"--?[a-zA-Z]")
_MODELS = ("--model", "--model-url", "--hf-repo", "--docker-repo", "--spec-draft-model", "--spec-draft-hf")
_TRUE = ("on", "enabled", "true", "1")
_SECRET_FLAG = re.compile(r".*-(token|secret|password|passphrase|credentials?|key|api-keys)")


@dataclass(frozen=True)
class Setting:
    """One flag with its values, one variable, or a stray word."""

    name: str  # as it was written
    values: tuple[str, ...] = ()
    is_variable: bool = False

    @property
    def option(self) -> Option:
        return serveroptions.find(self.name)

    @property
    def is_stray(self) -> bool:
        return not (self.is_variable or FLAG.match(self.name))

    @property
    def is_secret(self) -> bool:
        """Whether its whole value is a secret. Of an option that the pin lacks, only the name can tell."""
        if self.option.kind != Kind.UNKNOWN:
            return self.option.kind == Kind.SECRET
        if self.is_variable:
            return text.is_secret(self.name)
        return bool(_SECRET_FLAG.fullmatch(self.option.name))

    def with_values(self, change: Callable[[str], str]) -> Self:
        return replace(self, values=tuple(map(change, self.values)))


@dataclass(frozen=True)
class NamedPath:
    path: Path
    option: Option  # that names it

    @property
    def is_written(self) -> bool:
        return self.option.kind in (Kind.WRITTEN_FILE, Kind.WRITTEN_FOLDER, Kind.HOSTS)

    @property
    def is_folder(self) -> bool:
        return self.option.kind in (Kind.FOLDER, Kind.WRITTEN_FOLDER)


@dataclass(frozen=True)
class Listener:
    """Where a server listens."""

    host: str  # as --host takes it: addresses and sockets, with commas between
    port: int
    prefix: str
    has_tls: bool

    @property
    def hosts(self) -> list[str]:
        return [field.strip() for field in fields(self.host) if field.strip()]

    @property
    def is_local(self) -> bool:
        return all(map(_is_local, self.hosts))

    @property
    def url(self) -> str:
        """The address of the API on the first host."""
        host = self.hosts[0]
        if host.endswith(".sock"):
            return f"unix://{host}"
        if ":" in host:
            host = f"[{host}]"
        return f"{'https' if self.has_tls else 'http'}://{host}:{self.port}{self.prefix}"


def _is_local(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".sock")


@dataclass(frozen=True)
class ServerFlags:
    """The settings in the order in which the server applies them: variables, then flags. Secrets are sealed.

    A method takes any name of an option, and answers for all its flags and its variable.
    """

    settings: tuple[Setting, ...] = ()

    @classmethod
    def read(cls, args: Sequence[str] = (), env: Mapping[str, str] | None = None) -> Self:
        variables = (Setting(name, (value,), is_variable=True) for name, value in (env or {}).items())
        return cls(tuple(map(_sealed, (*variables, *_flags(args)))))

    @property
    def args(self) -> tuple[str, ...]:
        flags = (each for each in self.settings if not each.is_variable)
        return tuple(word for each in flags for word in (each.name, *each.values))

    @property
    def env(self) -> dict[str, str]:
        return {each.name: each.values[0] for each in self.settings if each.is_variable}

    def of(self, *names: str) -> list[Setting]:
        options = {serveroptions.find(name) for name in names}
        return [each for each in self.settings if each.option in options]

    def values(self, name: str) -> list[str]:
        """Return every value given to an option, for those that the server adds up."""
        return [value for each in self.of(name) for value in each.values]

    def value(self, name: str) -> str | None:
        """Return the value that counts: the last flag's, else the variable's."""
        return next(reversed(self.values(name)), None)

    def number(self, name: str) -> int | None:
        """Return the value that counts as a whole number; None if there is none, or it is negative or a word."""
        value = self.value(name)
        return int(value) if value and value.isdecimal() else None

    def without(self, *names: str) -> Self:
        unwanted = self.of(*names)
        return replace(self, settings=tuple(each for each in self.settings if each not in unwanted))

    def adding(self, args: Sequence[str] = (), env: Mapping[str, str] | None = None) -> Self:
        return self.read((*self.args, *args), {**self.env, **(env or {})})

    def overridden_by(self, other: "ServerFlags") -> Self:
        """Return the settings with those of the command line, which replace every setting of the same option.

        That holds also for an option whose values the server would add up, such as --spec-type.
        """
        replaced = (setting.name for setting in other.settings)
        return self.without(*replaced).adding(other.args, other.env)

    def under(self, variant: Mapping[str, str]) -> Self:
        """Return the settings with a variant's variables, less the flags that would overrule those."""
        return self.without(*variant).adding(env=variant)

    @property
    def speculation(self) -> tuple[str, ...]:
        """The kinds of speculation that are on. They add up, and `none` cancels only the list that it is in."""
        lists = [value.split(",") for value in self.values("--spec-type")]
        kinds = [kind for each in lists if "none" not in each for kind in each if kind]
        if self.of("--spec-default"):
            kinds.append("ngram-mod")
        if self.of("-mtp", "--multi-token-prediction"):  # a fork's spelling
            kinds.append("draft-mtp")
        return tuple(dict.fromkeys(kinds))

    def listener(self) -> Listener:
        """Return where the server listens. Raises `UsageError` if it can't."""
        host, port = self.value("--host") or "127.0.0.1", self.value("--port") or "8080"
        if not re.fullmatch(r"[0-9]{1,5}", port) or not 0 < int(port) < 2**16:
            raise UsageError(f"'{port}' is not a port.", "Give a number from 1 to 65535.")
        has_tls = bool(self.value("--ssl-key-file") and self.value("--ssl-cert-file"))
        found = Listener(host, int(port), self.value("--api-prefix") or "", has_tls)
        if not found.hosts:
            raise UsageError(f"'{host}' is not a host.", "Give an address, such as 127.0.0.1.")
        return found

    @property
    def paths(self) -> list[NamedPath]:
        """The paths that are named. Of an unknown option, those are the files that exist."""
        found: list[NamedPath] = []
        for each in self.settings:
            if each.option.kind == Kind.UNKNOWN:
                found += (NamedPath(path, each.option) for path in paths.named_files(each.values))
            else:
                items = (item for value in each.values for item in _items(each.option.kind, value))
                found += (NamedPath(Path(item.path), each.option) for item in items if item.path)
        return list(dict.fromkeys(found))

    def anchored(self, base: Path) -> Self:
        """Return the settings with their paths made absolute, since servers run in other folders."""
        return replace(self, settings=tuple(_anchored(each, base) for each in self.settings))

    def check(self) -> None:
        """Raise `UsageError` for what no server would read as it was meant."""
        if models := self.of(*_MODELS):
            raise UsageError(
                f"The server's flags name a model with {models[0].name}.",
                "Name models as the profile's target and draft, or with --target and --draft.",
            )
        for before, each in zip((None, *self.settings), self.settings, strict=False):
            flag, has_value, value = each.name.partition("=")
            if has_value and not each.is_stray:
                raise UsageError(f"{flag} takes no value.", _switch_hint(flag, value))
            if each.is_stray and before and before.is_secret and not before.is_variable:
                raise UsageError(f"{before.name} takes one value.", "Quote it, or join several with commas.")
            if not each.values and each.option.kind not in (Kind.VALUE, Kind.SWITCH, Kind.UNKNOWN):
                raise UsageError(f"{each.name} has no value.", "Give it one, or remove it.")


def is_for_serving_only(name: str) -> bool:
    """Return whether a flag or variable sets a secret that no check uses, so that a recipe loads without it."""
    return serveroptions.find(name.partition("=")[0]).name in ("--api-key", "--hf-token", "--connect-code")


def _flags(args: Sequence[str]) -> Iterator[Setting]:
    """Group words into flags with their values. The server takes no --flag=value, so that is parted."""
    rest = list(reversed(args))

    def value_follows() -> bool:
        return bool(rest) and not FLAG.match(rest[-1])

    while rest:
        word = rest.pop()
        flag, has_value, value = word.partition("=")
        kind = serveroptions.find(flag).kind
        if not FLAG.match(word) or kind == Kind.SWITCH:
            yield Setting(word)
        elif has_value:
            yield Setting(flag, (value,))
        elif kind == Kind.UNKNOWN:
            values = []
            while value_follows():
                values.append(rest.pop())
            yield Setting(word, tuple(values))
        elif not rest or (kind == Kind.VALUE and not value_follows()):  # older trees have a bare -fa
            yield Setting(word)
        else:
            yield Setting(word, (rest.pop(),))


def _switch_hint(flag: str, value: str) -> str:
    if value.lower() in _TRUE:
        return f"Write {flag} alone."
    names = serveroptions.find(flag).names
    opposites = [name for name in names if name.startswith("--") and ("-no-" in name) != ("-no-" in flag)]
    return f"Write {flag} alone, or {opposites[0] if opposites else 'leave it out'}."


def _sealed(setting: Setting) -> Setting:
    return setting.with_values(vault.seal if setting.is_secret else text.seal_embedded)


@dataclass(frozen=True)
class _Item:
    """One of the things that a value lists."""

    path: str  # empty if it is no path
    rest: str = ""


def _items(kind: Kind, value: str) -> list[_Item]:
    if kind in (Kind.FILE, Kind.FOLDER, Kind.WRITTEN_FILE, Kind.WRITTEN_FOLDER):
        return [_Item(value)]
    if kind == Kind.FILES:
        return [_Item(field) for field in fields(value)]
    if kind == Kind.SCALED_FILES:
        parts = (field.partition(":") for field in fields(value))
        return [_Item(path, colon + scale) for path, colon, scale in parts]
    if kind == Kind.HOSTS:
        hosts = (field.strip() for field in fields(value))
        return [_Item(host) if host.endswith(".sock") else _Item("", host) for host in hosts]
    return []


def fields(value: str) -> list[str]:
    """Return the items of a list, which the server reads as a line of CSV."""
    return [field for row in csv.reader(value.splitlines()) for field in row]


def _joined(items: Iterable[str]) -> str:
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow(items)
    return line.getvalue()


def _anchored(setting: Setting, base: Path) -> Setting:
    kind = setting.option.kind

    def of_known(value: str) -> str:
        items = _items(kind, value)
        if not any(item.path for item in items):
            return value
        whole = [(item.path and str(base / os.path.expanduser(item.path))) + item.rest for item in items]
        return _joined(whole) if kind in (Kind.FILES, Kind.SCALED_FILES, Kind.HOSTS) else whole[0]

    def of_unknown(part: re.Match[str]) -> str:
        """Only the word can tell: ./NAME that exists, and after a flag also a file such as a.gguf."""
        word = part[0]
        is_explicit = word.startswith(("./", "../")) and os.path.exists(base / word)
        is_file = not setting.is_variable and re.search(r"[./]", word) and os.path.isfile(base / word)
        return str(base / word) if is_explicit or is_file else word

    if kind == Kind.UNKNOWN:
        return setting.with_values(lambda value: re.sub(paths.PARTS, of_unknown, value))
    return setting.with_values(of_known)
