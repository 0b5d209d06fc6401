"""The files that run an installed build as a service."""

import re
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import takewhile
from pathlib import Path
from typing import Self

from buildtool import events, store, templating, vault
from buildtool.errors import UsageError
from buildtool.recipe.serverflags import Listener
from buildtool.release import quoting, runtime, unitsecrets
from buildtool.release.deployfiles import File
from buildtool.release.manifest import Manifest, Requires
from buildtool.release.prefix import Prefix
from buildtool.release.timer import Timer
from buildtool.server import apikeys, flags
from buildtool.server.service import Service

# For each kind, its templates and the files that they give.
KINDS = {
    "systemd": {"systemd.service": "{name}.service"},
    "llama-swap": {name: name for name in ("llama-swap.yaml", "llama-swap-run.sh")},
    "docker": {"Dockerfile": "Dockerfile", "docker-run.sh": "docker-run.sh"},
    "wsl": {
        "systemd.service": "{name}.service",
        **{name: name for name in ("wsl-keepalive.xml", "wsl-start.ps1", "wsl-stop.ps1")},
    },
}
_PACKAGES = {"libgomp.so.1": "libgomp1", "libssl.so.3": "libssl3", "libcurl.so.4": "libcurl4"}
_GLIBC_OF_UBUNTU = {"22.04": (2, 35), "24.04": (2, 39)}
# These go before a command. Each stops a server that would start with no key.
_KEY_VARIABLE_GUARD = [
    "/bin/sh",
    "-c",
    f': "${{{apikeys.VARIABLE}:?is needed, since the server listens beyond loopback}}"; exec "$0" "$@"',
]
_KEY_FILE_CHECK = [
    "/bin/sh",
    "-c",
    'grep -q -v -e "^#" -e "^$" "$@" || { echo "llama-server finds no API key in $*" >&2; exit 1; }',
    "sh",
]
# Gives a system unit's user a key file in a folder that only that user can read.
_WRITE_KEY_FILE = ["/bin/sh", "-c", 'printf %s "$API_KEY_FILE_CONTENT" > "$RUNTIME_DIRECTORY/api-keys"']
_RUNTIME_KEY_FILE = "/%t/api-keys"  # stands for that file in a command until the command is quoted


@dataclass(frozen=True)
class Unit:
    """The names that a service goes by."""

    name: str
    run_as: str | None  # makes it a system unit
    distro: str  # WSL's name for this Linux

    def __post_init__(self) -> None:
        for option, value in (("name", self.name), ("run-as", self.run_as), ("distro", self.distro)):
            if value is not None:
                require_plain(option, value)


def require_plain(option: str, value: str) -> None:
    if not re.fullmatch(r"\w[\w.-]{0,99}", value, re.ASCII):
        raise UsageError(f"'{value}' can't be the --{option}.", "Use letters, digits and . _ - alone.")


def _require_printable(words: Iterable[str]) -> None:
    for word in words:
        if not vault.reveal(word).isprintable():
            start = "".join(takewhile(str.isprintable, word))[-40:]
            raise UsageError(
                f"A path, flag or variable holds a line break or the like, after '{start}'.",
                "Rename the file, or put the text in a file, as --chat-template-file does.",
            )


@dataclass(frozen=True)
class Deployment:
    unit: Unit
    service: Service
    manifest: Manifest  # of the installed build
    models: Sequence[Path]  # every shard
    aliases: Sequence[str]

    def __post_init__(self) -> None:
        _require_printable((*self.service.command, *self.service.env.values(), *self.aliases))

    @property
    def writable(self) -> list[Path]:
        """The folders in which the server writes."""
        written = [named for named in self.service.flags.paths if named.is_written]
        folders = (named.path if named.is_folder else named.path.parent for named in written)
        return [folder for folder in dict.fromkeys(folders) if folder != Path("/dev")]

    @property
    def files(self) -> list[Path]:
        """The files and folders that the server only reads."""
        read = (named.path for named in self.service.flags.paths if not named.is_written)
        return [path for path in dict.fromkeys((*self.models, *read)) if path not in self.writable]

    @property
    def needs_gpu(self) -> bool:
        return bool(self.manifest.requires.cuda) and self.service.flags.value("--device") != "none"

    @property
    def key_file_check(self) -> list[str]:
        """A command that fails if the key files, which may be edited later, would leave the server open."""
        settings = self.service.flags
        if (
            self.service.listener.is_local
            or apikeys.inline_keys(settings)
            or not apikeys.is_protected(settings)
        ):
            return []
        return [*_KEY_FILE_CHECK, *map(str, apikeys.key_files(settings))]


@dataclass(frozen=True)
class _Entry:
    """One of llama-swap's models."""

    name: str
    aliases: Sequence[str]
    deployment: Deployment


@dataclass
class SecretFiles:
    """The files that hold a service's secrets. They lie in the prefix, and are named `stem` and a suffix."""

    stem: Path
    contents: dict[Path, str] = field(default_factory=dict)

    @classmethod
    def in_prefix(cls, prefix: Prefix, unit: Unit, out: Path) -> Self:
        """Deployments into different folders get different files, so that one can't change another's key."""
        return cls(prefix.path / "secrets" / f"{unit.name}-{store.digest(str(out.resolve()))[:8]}")

    def path(self, suffix: str) -> Path:
        return Path(f"{self.stem}{suffix}")

    def add(self, suffix: str, content: str) -> str | None:
        """Add a file and return its path, unless it has no content."""
        if not content:
            return None
        self.contents[self.path(suffix)] = content
        return str(self.path(suffix))

    def with_key_file(self, deployment: Deployment, suffix: str) -> Deployment:
        """Return a deployment with no key among its flags, and add the file that then holds its keys."""
        service, keys = deployment.service.with_key_file(self.path(suffix))
        self.add(suffix, keys)
        return replace(deployment, service=service)


def render(
    deployment: Deployment,
    kinds: Sequence[str],
    overrides: Path | None,
    secret_files: SecretFiles,
    *,
    profiles: Mapping[str, Deployment] | None = None,
    timer: Timer | None = None,
) -> dict[str, File]:
    """Return each file by its name, and add to `secret_files` those that they refer to.

    With `profiles`, one of which is `deployment`, llama-swap gets an entry for each.
    """
    templates = {template: name for kind in kinds for template, name in KINDS[kind].items()}
    if timer:
        templates |= _timer_templates(deployment, templates)
    entries = _swap_entries(deployment, profiles or {}) if "llama-swap" in kinds else []
    swap_keys = _keys_for_llama_swap(entries)
    shared: dict[str, object] = {
        "base_image": _base_image(deployment.manifest.requires) if "docker" in kinds else None,
        "llama_swap_args": _llama_swap_args(deployment, entries),
    }
    proxied = [
        secret_files.with_key_file(_for_llama_swap(entry.deployment), f"-entry-{entry.name}.keys")
        for entry in entries
    ]
    served_by_llama_swap = proxied[0] if proxied else deployment
    deployment = secret_files.with_key_file(deployment, ".keys")
    if "systemd.service" in templates:
        shared |= _unit_values(deployment, secret_files)
    if timer:
        shared |= _update_unit_values(timer, deployment.unit, secret_files)

    def values(shown: Deployment, show: Callable[[str], str]) -> dict[str, object]:
        whole = _values(shown, show) | shared
        whole["api_keys"] = [show(key) for key in swap_keys]
        whole["entries"] = [
            _values(behind_proxy, show) | {"name": entry.name, "aliases": entry.aliases}
            for entry, behind_proxy in zip(entries, proxied, strict=True)
        ]
        if timer:
            whole |= _timer_values(timer, deployment.unit, show)
        return whole

    files = {}
    for template, name in templates.items():
        shown = served_by_llama_swap if template in KINDS["llama-swap"] else deployment
        sealed, content = (
            templating.render(template, values(shown, show), filters=quoting.FILTERS, overrides=overrides)
            for show in (str, vault.reveal)
        )
        files[name.format(name=deployment.unit.name)] = File(content, holds_secret=content != sealed)
    return files


def _unit_values(deployment: Deployment, secret_files: SecretFiles) -> dict[str, object]:
    """Return the variables of the server's unit, none of which holds a secret."""
    command = [*(runtime.GPU_GUARD if deployment.needs_gpu else []), *deployment.service.command]
    env = deployment.service.env
    before_start = deployment.key_file_check
    key_file = secret_files.path(".keys")
    # The user of a system unit can't read our key file, so the unit writes its own.
    writes_key_file = key_file in secret_files.contents and deployment.unit.run_as is not None
    if writes_key_file:
        command = [_RUNTIME_KEY_FILE if word == str(key_file) else word for word in command]
        env = env | {"API_KEY_FILE_CONTENT": vault.seal(secret_files.contents[key_file])}
        before_start = _WRITE_KEY_FILE
    settings = unitsecrets.separate_secrets(command, env)
    stand_in = quoting.systemd_exec(_RUNTIME_KEY_FILE)
    return {
        "exec_start": [
            line.replace(stand_in, "${RUNTIME_DIRECTORY}/api-keys") for line in settings.exec_start
        ],
        "exec_start_pre": before_start,
        "public_env": settings.public_env,
        "environment_file": secret_files.add(".env", settings.environment_file),
        "writes_key_file": writes_key_file,
    }


def _update_unit_values(timer: Timer, unit: Unit, secret_files: SecretFiles) -> dict[str, object]:
    """Return the variables of the update's unit, none of which holds a secret."""
    command = timer.command(unit.name, is_system=unit.run_as is not None)
    _require_printable((*command, *timer.env.values()))
    settings = unitsecrets.separate_secrets(command, timer.env)
    return {
        "update_exec_start": settings.exec_start,
        "update_public_env": settings.public_env,
        "update_environment_file": secret_files.add("-update.env", settings.environment_file),
    }


def _timer_templates(deployment: Deployment, others: Container[str]) -> dict[str, str]:
    if "systemd.service" not in others:
        raise UsageError("--update-from restarts a systemd unit.", "Add --kind systemd or --kind wsl.")
    if all(host.endswith(".sock") for host in deployment.service.listener.hosts):
        raise UsageError("An update checks the server over TCP.", "Add an address to --host.")
    suffixes = ["service", "timer", "sudoers"] if deployment.unit.run_as else ["service", "timer"]
    return {f"update.{suffix}": f"{{name}}-update.{suffix}" for suffix in suffixes}


def _timer_values(timer: Timer, unit: Unit, show: Callable[[str], str]) -> dict[str, object]:
    command = timer.command(unit.name, is_system=unit.run_as is not None)
    return {
        "update_command": [show(word) for word in command],
        "update_env": {name: show(value) for name, value in timer.env.items()},
        "schedule": timer.schedule,
    }


def _swap_entries(served: Deployment, profiles: Mapping[str, Deployment]) -> list[_Entry]:
    """A lone entry has the unit's name. Several have their profiles', and the served one answers to both."""
    if len(profiles) < 2:
        profiles = {served.unit.name: served}
    entries = []
    for name, each in profiles.items():
        aliases: list[str] = []
        if each is served:
            if taken := [alias for alias in served.aliases if alias in profiles and alias != name]:
                raise UsageError(f"The alias {taken[0]} is the name of another profile.", "Choose another.")
            wanted = dict.fromkeys((*served.aliases, served.unit.name))
            aliases = [alias for alias in wanted if alias not in profiles]
        entries.append(_Entry(name, aliases, each))
    return sorted(entries, key=lambda entry: entry.deployment is not served)


def _keys_for_llama_swap(entries: Sequence[_Entry]) -> list[str]:
    """Return the sealed keys of llama-swap's own `apiKeys`, each of which opens every entry."""
    keys_by_entry = {}
    for entry in entries:
        service = entry.deployment.service
        if service.keys_checked_by == "llama-swap":
            keys_by_entry[entry.name] = apikeys.all_keys(service.flags)
            if apikeys.is_protected(service.flags) and not keys_by_entry[entry.name]:
                raise UsageError(
                    f"llama-swap needs the keys of {entry.name}, whose key file can't be read.",
                    "Make the file readable, or give the keys with --api-key.",
                )
    if len({frozenset(keys) for keys in keys_by_entry.values()}) > 1:
        raise UsageError(
            f"llama-swap has one list of keys, and {', '.join(keys_by_entry)} don't have the same keys.",
            "Give them the same keys, or remove `keys_checked_by` from their profiles.",
        )
    keys = next(iter(keys_by_entry.values()), [])
    _require_printable(keys)
    return keys


def _llama_swap_args(served: Deployment, entries: Sequence[_Entry]) -> list[str]:
    """Return llama-swap's address and TLS flags. It listens beyond loopback only where every entry would."""
    services = [entry.deployment.service for entry in entries]
    common_hosts = [
        host
        for host in served.service.listener.hosts
        if not host.endswith(".sock") and all(host in service.listener.hosts for service in services)
    ]
    address = Listener(
        (common_hosts or ["127.0.0.1"])[0].strip("[]"), served.service.listener.port, "", False
    )
    args = ["--listen", address.url.removeprefix("http://")]
    if encrypted := [service.flags for service in services if service.listener.has_tls]:
        args += ["--tls-key-file", str(encrypted[0].value("--ssl-key-file"))]
        args += ["--tls-cert-file", str(encrypted[0].value("--ssl-cert-file"))]
    return args


def _for_llama_swap(deployment: Deployment) -> Deployment:
    service = deployment.service
    if any("${" in vault.reveal(value) for value in (*service.env.values(), *deployment.aliases)):
        raise UsageError("llama-swap would read the ${ in a variable or an alias as a macro.", "Remove it.")
    if service.listener.prefix:
        events.warn("The llama-swap entry has no --api-prefix: clients see only llama-swap's own paths.")
    if service.keys_checked_by == "llama-swap":  # It doesn't pass the client's key on to the server.
        service = replace(service, flags=service.flags.without(*flags.KEYS))
    return replace(deployment, service=service.behind_proxy())


def _values(deployment: Deployment, show: Callable[[str], str]) -> dict[str, object]:
    """The templates' variables. `show` gives the text of a setting that may hold a sealed secret."""
    service, requires = deployment.service, deployment.manifest.requires
    needs_key_variable = bool(apikeys.inline_keys(service.flags)) and not service.listener.is_local
    return {
        **asdict(deployment.unit),
        "aliases": deployment.aliases,
        "manifest": deployment.manifest.to_json(),
        "command": [show(word) for word in service.command],
        "args": [show(word) for word in service.args],
        "env": {name: show(value) for name, value in service.env.items()},
        "secrets": {name: show(value) for name, value in service.env.items() if vault.is_sealed(value)},
        "has_secret_args": any(map(vault.is_sealed, service.args)),
        "host": service.listener.host,
        "port": service.listener.port,
        "url": service.listener.url,
        "binary": str(service.binary),
        "folder": str(service.binary.parent),
        "files": [str(path) for path in deployment.files],
        "writable": [str(path) for path in deployment.writable],
        "gpu_guard": runtime.GPU_GUARD if deployment.needs_gpu else [],
        "key_guard": _KEY_VARIABLE_GUARD if needs_key_variable else [],
        "key_file_check": deployment.key_file_check,
        "packages": [package for library, package in _PACKAGES.items() if library in requires.libraries],
    }


def _base_image(requires: Requires) -> str:
    major, minor = map(int, (requires.cuda or "99.0").split(".")[:2])
    ubuntu = "24.04" if (major, minor) >= (12, 6) else "22.04"
    if tuple(map(int, (requires.glibc or "0").split("."))) > _GLIBC_OF_UBUNTU[ubuntu]:
        events.warn(
            f"The build needs glibc {requires.glibc}, which Ubuntu {ubuntu} lacks: set the Dockerfile's BASE."
        )
    return f"nvidia/cuda:{major}.{minor}.0-runtime-ubuntu{ubuntu}" if requires.cuda else f"ubuntu:{ubuntu}"
