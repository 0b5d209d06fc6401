"""A profile as a lasting server: its command line, and running it in the foreground."""

import os
import re
import subprocess
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from buildtool import events, process, store, vault
from buildtool.errors import UsageError
from buildtool.recipe.schema import KeyChecker
from buildtool.recipe.serverflags import Listener, ServerFlags, is_for_serving_only
from buildtool.recipe.serveroptions import Kind
from buildtool.server import apikeys, environment, flags, launch
from buildtool.server.profile import Profile

_KEY_HINT = (
    f"Give a key with `-- --api-key-file FILE` or `--env {apikeys.VARIABLE}=KEY`; `serve` also takes "
    f"{apikeys.VARIABLE} from the shell. To serve with no key, pass --no-key."
)
_KEPT_LINES = 5000


@dataclass(frozen=True)
class Address:
    """Where a service listens, in place of what its profile says, and the names of its model in the API."""

    host: str | None
    port: int | None
    aliases: tuple[str, ...]
    no_key: bool = False  # whether the user allows a server with no API key beyond loopback

    @property
    def flags(self) -> ServerFlags:
        given = {"--host": self.host, "--port": self.port, "--alias": ",".join(self.aliases)}
        words = [word for flag, value in given.items() if value for word in (flag, str(value))]
        return ServerFlags.read(words).anchored(Path.cwd())


@dataclass(frozen=True)
class Service:
    binary: Path
    flags: ServerFlags  # with the models
    keys_checked_by: KeyChecker = "server"

    @property
    def listener(self) -> Listener:
        return self.flags.listener()

    @property
    def args(self) -> tuple[str, ...]:
        """All but the host and the port."""
        return self.flags.without("--host", "--port").args

    @property
    def env(self) -> dict[str, str]:
        return self.flags.without("--host", "--port").env

    @property
    def command(self) -> list[str]:
        return [str(self.binary), *self.args, "--host", self.listener.host, "--port", str(self.listener.port)]

    def behind_proxy(self) -> Self:
        """Return the service for a proxy on this machine, which expects plain HTTP and the usual paths."""
        return replace(self, flags=self.flags.without("--api-prefix", *flags.TLS))

    @property
    def keys_in_flags(self) -> list[str]:
        """The sealed keys that are among the flags, as they are for a server that reads no key from a variable."""
        return apikeys.inline_keys(ServerFlags.read(self.args))

    def with_key_file(self, path: Path) -> tuple[Self, str]:
        """Return the service with its keys in a file in place of the flags, which `ps` shows to every user.

        Also return the content that the caller must give that file. It is empty if no key is among the flags.
        """
        if not self.keys_in_flags:
            return self, ""
        keys = [vault.reveal(key) for key in self.keys_in_flags]
        if any(key.startswith("#") for key in keys):
            raise UsageError(
                "This server gets its API keys in a file, where a key that starts with # would be a comment.",
                "Choose another key.",
            )
        settings = self.flags.without("--api-key").adding(["--api-key-file", str(path)])
        return replace(self, flags=settings), "".join(f"{key}\n" for key in keys)


def define(binary: Path, profile: Profile, address: Address) -> Service:
    """Return the profile's command line, which listens on loopback by default.

    Raises `UsageError` for a server that would be more open than the user asked for.
    """
    _require_secrets_are_set(profile)
    knows = launch.flags_if_it_starts(binary)
    given = _with_secrets_as_variables(flags.spelled(profile.flags, knows)).overridden_by(address.flags)
    # A binary that doesn't start here can't say whether it reads the variable, and some forks don't.
    if not knows or flags.ignores_variable("--api-key", knows):
        given = _with_keys_as_flags(given)
    if not address.no_key:
        _require_key(profile, given)
    _require_left_out(profile, given)
    with_models = ServerFlags.read(profile.model_args()).adding(given.args, given.env)
    return Service(binary, with_models, profile.keys_checked_by)


def _require_secrets_are_set(profile: Profile) -> None:
    """Refuse a ${VARIABLE} that a recipe has left unexpanded, since only a lasting server needs it."""
    for setting in profile.flags.settings:
        if is_for_serving_only(setting.name):
            for name in re.findall(r"\$\{(\w+)\}", vault.reveal(" ".join(setting.values))):
                if name not in os.environ:
                    raise UsageError(
                        f"Profile {profile.name} takes {setting.option.name} from ${{{name}}}, which is not set.",
                        f"Export {name}.",
                    )


def _require_key(profile: Profile, given: ServerFlags) -> None:
    """Refuse a server with no key that listens beyond loopback, or whose published profile had a key."""
    if apikeys.is_protected(given):
        return
    reasons = [
        f"{path} holds no key: the server skips lines that start with #, and needs Unix line ends, "
        "no byte-order mark and no blanks around a key."
        for path in apikeys.key_files(given)
    ]
    listener = given.listener()
    if set(profile.left_out) & set(flags.KEYS):
        problem = (
            f"Profile {profile.name} had an API key, and publishing left out {', '.join(profile.left_out)}."
        )
        raise UsageError(" ".join([problem, *reasons]), _KEY_HINT)
    if not listener.is_local:
        problem = (
            f"Profile {profile.name} has no API key, so anyone who can reach {listener.host} could use it."
        )
        raise UsageError(" ".join([problem, *reasons]), _KEY_HINT)
    for reason in reasons:
        events.warn(reason)


def _require_left_out(profile: Profile, given: ServerFlags) -> None:
    """Refuse plain HTTP beyond loopback for a profile that had TLS, and name what else publishing left out."""
    missing = [name for name in profile.left_out if not given.of(name) and name not in flags.KEYS]
    if set(missing) & set(flags.TLS) and not given.listener().is_local:
        raise UsageError(
            f"Profile {profile.name} had TLS, and publishing left out its files, "
            f"so keys and prompts would reach {given.listener().host} unencrypted.",
            "Give them with `-- --ssl-key-file FILE --ssl-cert-file FILE`. For plain HTTP, give '' as both files.",
        )
    if missing:
        events.warn(
            f"Publishing left {', '.join(missing)} out of profile {profile.name}. To have them, give them after `--`."
        )


def _with_secrets_as_variables(given: ServerFlags) -> ServerFlags:
    """Move secrets out of the flags, which `ps` shows to every user."""
    for option in dict.fromkeys(each.option for each in given.settings):
        if option.kind == Kind.SECRET and option.variable:
            values = [value for value in given.values(option.name) if value]
            joined = ",".join(
                values if option.variable == apikeys.VARIABLE else values[-1:]
            )  # only keys add up
            given = given.under({option.variable: joined})
    return given


def _with_keys_as_flags(given: ServerFlags) -> ServerFlags:
    """For a server that reads no key from a variable, and would be open to all."""
    args = [word for key in apikeys.inline_keys(given) for word in ("--api-key", key)]
    args += [word for path in apikeys.key_files(given) for word in ("--api-key-file", str(path))]
    return given.without(*flags.KEYS).adding(args)


def from_shell() -> dict[str, str]:
    """The one variable of the shell that `serve` passes on beyond what the checks do."""
    key = os.environ.get(apikeys.VARIABLE)
    return {apikeys.VARIABLE: vault.seal(key)} if key else {}


def run(service: Service, on_line: Callable[[str], None]) -> process.Result:
    """Until it ends or we are stopped, in the environment that it was checked in. Gives the end of its output."""
    lines: deque[str] = deque(maxlen=_KEPT_LINES)
    with store.scratch("serve") as empty, store.scratch("keys") as private:
        key_file = private / "api-keys"
        service, keys = service.with_key_file(key_file)
        key_file.touch(0o600)
        key_file.write_bytes(os.fsencode(keys))
        command = [vault.reveal(word) for word in service.command]
        env = environment.clean(service.binary, empty) | vault.reveal_all(service.env)
        with process.spawn(command, output=subprocess.PIPE, env=env) as child:
            assert child.stdout is not None
            for raw in child.stdout:
                lines.append(vault.without_echoes(raw.decode(errors="replace")))
                on_line(lines[-1].rstrip("\n"))
            return process.Result(child.wait(), "".join(lines))
