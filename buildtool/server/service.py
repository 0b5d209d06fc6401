"""Turns a profile into the command line of a long-running server, and runs such a server in the foreground."""

import os
import re
import subprocess
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from buildtool import events
from buildtool.errors import UsageError
from buildtool.privacy import vault
from buildtool.recipe.schema import KeyChecker
from buildtool.recipe.serverflags import ListenAddress, ServerFlags, is_for_serving_only
from buildtool.recipe.serveroptions import OptionKind
from buildtool.server import apikeys, environment, flags, launch
from buildtool.server.profile import ServerProfile
from buildtool.state import store
from buildtool.system import process

_KEY_HINT = (
    f"Give a key with `-- --api-key-file FILE` or `--env {apikeys.API_KEY_VARIABLE}=KEY`; `serve` also takes "
    f"{apikeys.API_KEY_VARIABLE} from the shell. To serve with no key, pass --no-key."
)
_KEPT_OUTPUT_LINES = 5000


@dataclass(frozen=True)
class ServiceAddress:
    """Where a service listens, in place of what its profile says, and the names of its model in the API."""

    host: str | None
    port: int | None
    aliases: tuple[str, ...]
    no_key: bool = False  # whether the user allows a server with no API key beyond loopback

    @property
    def flags(self) -> ServerFlags:
        """Return the host, the port and the aliases as flags, as far as they are set."""
        values = {"--host": self.host, "--port": self.port, "--alias": ",".join(self.aliases)}
        words = []
        for flag, value in values.items():
            if value:
                words += [flag, str(value)]
        return ServerFlags.parse(words).with_absolute_paths(Path.cwd())


@dataclass(frozen=True)
class Service:
    """The program and the settings of a long-running server."""

    binary: Path
    flags: ServerFlags  # including the flags that load the models
    keys_checked_by: KeyChecker = "server"

    @property
    def listener(self) -> ListenAddress:
        """Return the host and the port at which the server listens."""
        return self.flags.listen_address()

    @property
    def args(self) -> tuple[str, ...]:
        """Return the server's arguments, without the host and the port."""
        return self.flags.without("--host", "--port").args

    @property
    def env(self) -> dict[str, str]:
        """Return the server's environment variables, without those for the host and the port."""
        return self.flags.without("--host", "--port").env

    @property
    def command(self) -> list[str]:
        """Return the whole command line. Its secrets are still masked."""
        return [str(self.binary), *self.args, "--host", self.listener.host, "--port", str(self.listener.port)]

    def behind_proxy(self) -> Self:
        """Return the service for a proxy on this machine, which expects plain HTTP and the usual paths."""
        return replace(self, flags=self.flags.without("--api-prefix", *flags.TLS_OPTIONS))

    @property
    def keys_in_flags(self) -> list[str]:
        """Return the masked API keys on the command line, where they are if the server reads no key variable."""
        return apikeys.inline_keys(ServerFlags.parse(self.args))

    def require_keys_fit_file(self) -> None:
        """Raise `UsageError` if a key among the flags would mean something else in the file that it moves to."""
        if any(re.search("^#|,", vault.unmask(key)) for key in self.keys_in_flags):
            raise UsageError(
                "This server gets its API keys in a file, where a key can't start with # or hold a comma.",
                "Choose another key.",
                id="api-key-starts-with-hash",
            )

    def without_keys_in_flags(self) -> Self:
        """Return the service without its `keys_in_flags`, which `ps` shows to every user. They go into a file."""
        return replace(self, flags=self.flags.without("--api-key")) if self.keys_in_flags else self


def define_service(binary: Path, profile: ServerProfile, address: ServiceAddress) -> Service:
    """Return the service that runs a profile with this binary. It listens on loopback by default.

    Raise `UsageError` for a server that would be more open than the user asked for.
    """
    _require_secret_variables(profile)
    known_flags = launch.read_flags_if_it_starts(binary)
    settings = flags.respell_for_binary(profile.flags, known_flags)
    settings = _move_secrets_to_variables(settings)
    settings = settings.overridden_by(address.flags)
    # A binary that doesn't start here can't say whether it reads the key's variable, and some forks don't.
    if not known_flags or flags.ignores_variable("--api-key", known_flags):
        settings = _move_keys_to_flags(settings)
    if not address.no_key:
        _require_api_key(profile, settings)
    _check_unpublished_options(profile, settings)
    with_models = ServerFlags.parse(profile.serving_args()).with_added(settings.args, settings.env)
    return Service(binary, with_models, profile.keys_checked_by)


def _require_secret_variables(profile: ServerProfile) -> None:
    """Raise `UsageError` if a setting that only a service needs refers to a ${VARIABLE} that is not set.

    Loading a recipe leaves such a variable unexpanded, since builds and checks can do without it.
    """
    for setting in profile.flags.settings:
        if not is_for_serving_only(setting.name):
            continue
        for name in re.findall(r"\$\{(\w+)\}", vault.unmask(" ".join(setting.values))):
            if name not in os.environ:
                raise UsageError(
                    f"Profile {profile.name} takes {setting.option.name} from ${{{name}}}, which is not set.",
                    f"Export {name}.",
                    id="serving-variable-not-set",
                )


def _require_api_key(profile: ServerProfile, settings: ServerFlags) -> None:
    """Raise `UsageError` for a server with no key that listens beyond loopback, or was published with a key."""
    if apikeys.is_protected(settings):
        return
    key_file_problems = [
        f"{path} holds no key: the server skips lines that start with #, and needs Unix line ends, "
        "no byte-order mark and no blanks around a key."
        for path in apikeys.key_files(settings)
    ]
    listener = settings.listen_address()
    if set(profile.left_out) & set(flags.API_KEY_OPTIONS):
        problem = (
            f"Profile {profile.name} had an API key, and publishing left out {', '.join(profile.left_out)}."
        )
        raise UsageError(" ".join([problem, *key_file_problems]), _KEY_HINT, id="api-key-not-published")
    if not listener.is_local:
        problem = (
            f"Profile {profile.name} has no API key, so anyone who can reach {listener.host} could use it."
        )
        raise UsageError(" ".join([problem, *key_file_problems]), _KEY_HINT, id="api-key-required")
    for problem in key_file_problems:
        events.warn(problem)


def _check_unpublished_options(profile: ServerProfile, settings: ServerFlags) -> None:
    """Warn of the options that publishing left out of a profile, and that the user has not given again.

    Raise `UsageError` if a profile that had TLS would serve plain HTTP beyond loopback.
    """
    missing = [
        name
        for name in profile.left_out
        if not settings.settings_of(name) and name not in flags.API_KEY_OPTIONS
    ]
    if set(missing) & set(flags.TLS_OPTIONS) and not settings.listen_address().is_local:
        raise UsageError(
            f"Profile {profile.name} had TLS, and publishing left out its files, "
            f"so keys and prompts would reach {settings.listen_address().host} unencrypted.",
            "Give them with `-- --ssl-key-file FILE --ssl-cert-file FILE`. For plain HTTP, give '' as both files.",
            id="tls-files-not-published",
        )
    if missing:
        events.warn(
            f"Publishing left {', '.join(missing)} out of profile {profile.name}. To have them, give them after `--`."
        )


def _move_secrets_to_variables(settings: ServerFlags) -> ServerFlags:
    """Return the settings with their secrets in variables, since `ps` shows the flags to every user."""
    options = dict.fromkeys(setting.option for setting in settings.settings)
    for option in options:
        if option.kind == OptionKind.SECRET and option.variable:
            values = [value for value in settings.values(option.name) if value]
            # API keys add up. Of any other secret, the last value counts.
            if option.variable != apikeys.API_KEY_VARIABLE:
                values = values[-1:]
            settings = settings.with_variant({option.variable: ",".join(values)})
    return settings


def _move_keys_to_flags(settings: ServerFlags) -> ServerFlags:
    """Return the settings with their API keys as flags. A server that ignores the variable would be open to all."""
    args = []
    for key in apikeys.inline_keys(settings):
        args += ["--api-key", key]
    for path in apikeys.key_files(settings):
        args += ["--api-key-file", str(path)]
    return settings.without(*flags.API_KEY_OPTIONS).with_added(args)


def read_shell_api_key() -> dict[str, str]:
    """Return the shell's LLAMA_API_KEY, masked. It is the only variable that `serve` passes on and checks don't."""
    key = os.environ.get(apikeys.API_KEY_VARIABLE)
    return {apikeys.API_KEY_VARIABLE: vault.mask(key)} if key else {}


def run_in_foreground(service: Service, on_line: Callable[[str], None]) -> process.ProcessResult:
    """Run a service until it ends or buildtool is stopped, and return its exit code and the end of its output.

    The server gets the same clean environment as in a check. `on_line` is called with each line that it prints.
    """
    last_lines: deque[str] = deque(maxlen=_KEPT_OUTPUT_LINES)
    with store.scratch_folder("serve") as empty_folder, store.scratch_folder("keys") as private_folder:
        command = [vault.unmask(word) for word in service.without_keys_in_flags().command]
        if service.keys_in_flags:
            service.require_keys_fit_file()
            key_file = private_folder / "api-keys"
            key_file.touch(0o600)
            key_file.write_bytes(
                os.fsencode("".join(f"{vault.unmask(key)}\n" for key in service.keys_in_flags))
            )
            command += ["--api-key-file", str(key_file)]
        env = environment.clean_environment(service.binary, empty_folder) | vault.unmask_env(service.env)
        with process.spawn(command, output=subprocess.PIPE, env=env) as child:
            assert child.stdout is not None
            for raw_line in child.stdout:
                line = vault.hide_echoed_secrets(raw_line.decode(errors="replace"))
                last_lines.append(line)
                on_line(line.rstrip("\n"))
            return process.ProcessResult(child.wait(), "".join(last_lines))
