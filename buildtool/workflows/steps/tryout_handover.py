"""What it takes to put the build of `try` in the place of the user's server: a `deploy`, and what must go before."""

import getpass
import itertools
import os
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from buildtool.adopt.running_server import ServerActivity
from buildtool.errors import PublishError, UsageError
from buildtool.release.installing import installed_service
from buildtool.release.installing.prefix import InstallPrefix
from buildtool.release.services import systemd, unit_replacement
from buildtool.release.services.deployment_spec import DEFAULT_SERVICE_NAME
from buildtool.server import service
from buildtool.server.profile import ServerProfile
from buildtool.server.service import ServiceAddress
from buildtool.system.systemd_units import SystemdUnit
from buildtool.workflows.steps.tryout_recipe import TriedRecipe, exporting_secrets


@dataclass
class Handover:
    """The command that serves a recipe, in parts."""

    # The words after `buildtool`.
    words: list[str]
    # The commands that go before it on the same line.
    earlier_commands: list[list[str]] = field(default_factory=list)
    # What the user must do or know first, in whole sentences.
    remarks: list[str] = field(default_factory=list)


def plan_handover(
    tried: TriedRecipe,
    profile: ServerProfile,
    binary: Path,
    activity: ServerActivity,
    arch_names: Sequence[str],
    *,
    quick: bool,
) -> Handover:
    """Return the command that serves a profile of the tried recipe with no further building or verifying."""
    has_user_systemd = systemd.is_manager_running(is_system=False)
    has_systemd = has_user_systemd or systemd.is_manager_running(is_system=True)
    handover = Handover(["deploy", "--now"] if has_systemd else ["serve"])
    if not has_systemd:
        handover.remarks.append("No systemd runs here, so the server stays in the foreground.")
    elif not has_user_systemd and os.geteuid() != 0:
        command = shlex.join(["sudo", "loginctl", "enable-linger", getpass.getuser()])
        handover.remarks.append(f"First start your own systemd with `{command}`.")

    recipe_path = tried.adopted.recipe_path
    if recipe_path.parent.resolve() != Path.cwd():
        handover.words.append(_as_path_word(recipe_path))
    if len(tried.project.recipe.profiles) > 1:
        handover.words += ["--profile", profile.name]
    for name in arch_names:
        handover.words += ["--arch", name]
    if quick and has_systemd:
        handover.words.append("--quick")
    service_name = _choose_service_name(tried.project.file.name, profile.name) if has_systemd else None
    if service_name and service_name != DEFAULT_SERVICE_NAME:
        handover.words += ["--name", service_name]
    if tried.secrets_file:
        handover.earlier_commands.append([".", _as_path_word(tried.secrets_file)])

    with exporting_secrets(tried.adopted.secrets):
        _check_access(handover, profile, binary)
    _make_way(handover, activity, service_name)
    return handover


def _as_path_word(path: Path) -> str:
    """Return a path in a form that is taken neither for an option nor for a file on the PATH."""
    return str(path) if path.is_absolute() else os.path.join(".", path)


def _check_access(handover: Handover, profile: ServerProfile, binary: Path) -> None:
    """Add what a profile needs before it may be served: a variable with its key, or leave to have no key."""
    try:
        service.define_service(binary, profile, ServiceAddress(None, None, ()))
    except UsageError as error:
        if error.id == "api-key-required" and not profile.flags.settings_of("--api-key", "--api-key-file"):
            handover.words.append("--no-key")
            handover.remarks.append(
                f"Like your server, it has no API key and is open to all who reach {profile.flags.value('--host')}. "
                "For a key, write `-- --api-key-file FILE` in place of --no-key."
            )
        else:
            handover.remarks.append(f"{error.message} {error.hint}")


def _choose_service_name(recipe_name: str, profile_name: str) -> str:
    """Return the service that serves this profile of this recipe already, or else the first name that is free."""
    prefix = InstallPrefix.from_option(None)
    services = installed_service.list_services(prefix)
    for installed in services:
        with suppress(PublishError):
            served_recipe = prefix.release(str(installed.current)).read_build_manifest().recipe
            served_profile = next(iter(installed.read_record().settings.profiles), None)
            if (served_recipe, served_profile) == (recipe_name, profile_name):
                return installed.name

    def is_free(name: str) -> bool:
        units = [SystemdUnit(f"{name}.service", is_system) for is_system in (False, True)]
        is_deployed = any(installed.name == name for installed in services)
        return not (is_deployed or any(unit.is_loaded() for unit in units))

    numbered_names = (f"{DEFAULT_SERVICE_NAME}-{number}" for number in itertools.count(2))
    return next(filter(is_free, itertools.chain([DEFAULT_SERVICE_NAME], numbered_names)))


def _make_way(handover: Handover, activity: ServerActivity, service_name: str | None) -> None:
    """Add what frees the port and the card from the user's present server, for a service or for `serve`."""
    unit = activity.own_unit
    if unit and unit.name == f"{service_name}.service":
        # `deploy` restarts its own service, which may fill the card during the checks before that.
        handover.words += ["--pause", str(service_name)]
    elif unit and service_name and not unit_replacement.why_cannot_replace(unit):
        handover.words += ["--replace", unit.name.removesuffix(".service")]
        handover.remarks.append(f"{unit.name} is disabled once the new service answers, and else comes back.")
    elif unit:
        handover.earlier_commands.append(_spell_disabling(unit))
    elif activity.pid and not activity.other_units:
        handover.remarks.append(f"First stop your server, which runs as process {activity.pid}.")
    elif activity.taken_port and not activity.other_units:
        handover.remarks.append(f"First stop the server that listens on port {activity.taken_port}.")
    for other_unit in activity.other_units:
        command = shlex.join(_spell_disabling(other_unit))
        handover.remarks.append(f"If {other_unit.name} needs the same card or port, first run `{command}`.")


def _spell_disabling(unit: SystemdUnit) -> list[str]:
    if not unit.is_system:
        return ["systemctl", "--user", "disable", "--now", unit.name]
    sudo = [] if os.geteuid() == 0 else ["sudo"]
    return [*sudo, "systemctl", "disable", "--now", unit.name]
