"""Putting a service's units where systemd finds them, and taking them away again, for `deploy --now`."""

import getpass
import os
import pwd
from collections.abc import Iterable, Mapping
from pathlib import Path

from buildtool import events
from buildtool.errors import UsageError
from buildtool.release.installing.installed_service import InstalledService
from buildtool.release.services import deployment_files, systemd
from buildtool.release.services.systemd import SystemdService
from buildtool.state import store

_SYSTEM_UNITS = Path("/etc/systemd/system")
_SUDOERS = Path("/etc/sudoers.d")
_LINGERING_USERS = Path("/var/lib/systemd/linger")


def choose_unit_user(run_as: str | None, service: InstalledService) -> str | None:
    """Return the user of a system unit, or None for a user unit. Raises `UsageError` if neither could be started.

    Root gets a system unit if it can, since a user unit ends with its user's session. An installed unit keeps its user.
    """
    is_root = os.geteuid() == 0
    if run_as is None and is_root and systemd.is_manager_running(is_system=True):
        has_user_unit = SystemdService(service.name, is_system=False).find_state() is not None
        installed_user = SystemdService(service.name, is_system=True).unit.read_properties("User")["User"]
        run_as = None if has_user_unit else installed_user or "root"
    if run_as is not None and not is_root:
        raise UsageError(
            "Only root can install a system unit.",
            "Run this as root, or leave out --run-as for a unit of your own.",
            id="system-unit-needs-root",
        )
    if not systemd.is_manager_running(is_system=run_as is not None):
        if systemd.is_manager_running(is_system=True):
            hint = f"Start yours with `sudo loginctl enable-linger {getpass.getuser()}`."
        else:
            hint = (
                "Under WSL2, put systemd=true under [boot] in /etc/wsl.conf. Elsewhere, leave out --now and give "
                "--kind compose, or run `buildtool serve`."
            )
        raise UsageError(
            "--now starts a unit, and no systemd is running for it.", hint, id="systemd-not-running"
        )
    if run_as is not None:
        _require_access_to_prefix(run_as, service.prefix.path)
    return run_as


def _require_access_to_prefix(user_name: str, prefix: Path) -> None:
    """Raise `UsageError` if a user doesn't exist, or a folder above the prefix is closed to all but its owner."""
    try:
        user_id = pwd.getpwnam(user_name).pw_uid
    except KeyError:
        raise UsageError(
            f"This machine has no user {user_name}.", "Create it, or correct --run-as.", id="run-as-unknown"
        ) from None
    for folder in filter(Path.exists, (prefix, *prefix.parents)):
        status = folder.stat()
        if user_id not in (0, status.st_uid) and not status.st_mode & 0o011:
            raise UsageError(
                f"{user_name} can't enter {folder}, and so couldn't run what is installed in {prefix}.",
                f"Make a folder with `install -d -o {user_name} /opt/llama`, and give it as --prefix.",
                id="prefix-closed-to-user",
            )


def find_installed_path(service: SystemdService, file_name: str) -> Path | None:
    """Return where a file of a deployment is installed, or None if it is no unit and no sudoers file."""
    if file_name.endswith(".sudoers"):
        # sudo skips a file with a dot in its name.
        return _SUDOERS / file_name.removesuffix(".sudoers").replace(".", "_")
    if not file_name.endswith((".service", ".timer")):
        return None
    if service.is_system:
        return _SYSTEM_UNITS / file_name
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "systemd/user", file_name)


def refuse_unit_of_user(service: SystemdService) -> None:
    """Raise `UsageError` if the user has written a unit of the service's name."""
    path = find_installed_path(service, service.unit.name)
    if path and path.exists() and not deployment_files.was_deployed(path.resolve()):
        raise UsageError(
            f"{path} exists, and `deploy` did not make it.",
            f"Give the new service another --name. Add --replace {service.name} for it to take that unit's place.",
            id="deploy-would-replace-user-files",
        )


def read_installed_files(paths: Iterable[Path]) -> dict[Path, bytes | None]:
    """Return what each path holds before it is replaced, or None where there is no file."""
    return {path: path.read_bytes() if path.is_file() else None for path in paths}


def restore_installed_files(service: SystemdService, contents: Mapping[Path, bytes | None]) -> None:
    """Put back what `read_installed_files` returned, and have systemd read it."""
    for path, content in contents.items():
        if content is None:
            path.unlink(missing_ok=True)
            continue
        with store.atomic_write(path) as partial:
            partial.write_bytes(content)
    service.systemctl("daemon-reload")


def enable_units(service: SystemdService, paths: Iterable[Path]) -> None:
    """Have the service started at each boot, and start its timer if one is among the installed `paths`."""
    service.systemctl("enable", service.unit.name)
    for path in paths:
        if path.suffix == ".timer":
            service.systemctl("enable", path.name)
            service.systemctl("restart", path.name)
        elif path.parent == _SUDOERS:
            path.chmod(0o440)
    if not service.is_system and not (_LINGERING_USERS / getpass.getuser()).exists():
        events.note("The service stops when you log out. `loginctl enable-linger` keeps it running.")
