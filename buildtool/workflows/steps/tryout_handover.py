"""What it takes to put the build of `try` in the place of the user's server: a `deploy`, and what must go before."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from buildtool.adopt.running_server import ServerActivity
from buildtool.errors import UsageError
from buildtool.release.services import deployment_spec, systemd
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
    has_systemd = systemd.is_manager_running(is_system=False) or systemd.is_manager_running(is_system=True)
    handover = Handover(["deploy", "--now"] if has_systemd else ["serve"])
    if not has_systemd:
        handover.remarks.append("No systemd runs here, so the server stays in the foreground.")

    recipe_path = tried.adopted.recipe_path
    if recipe_path.parent.resolve() != Path.cwd():
        handover.words.append(_as_path_word(recipe_path))
    if len(tried.project.recipe.profiles) > 1:
        handover.words += ["--profile", profile.name]
    for name in arch_names:
        handover.words += ["--arch", name]
    if quick and has_systemd:
        handover.words.append("--quick")
    if tried.secrets_file:
        handover.earlier_commands.append([".", _as_path_word(tried.secrets_file)])

    with exporting_secrets(tried.adopted.secrets):
        _check_access(handover, profile, binary)
    _make_way(handover, activity)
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


def _make_way(handover: Handover, activity: ServerActivity) -> None:
    """Add what frees the port and the card from the user's present server."""
    unit = activity.own_unit
    if unit and _can_be_replaced(unit):
        name = unit.name.removesuffix(".service")
        if name != deployment_spec.DEFAULT_SERVICE_NAME:
            handover.words += ["--name", name]
        handover.words += ["--pause", name]
        handover.remarks.append(
            f"This replaces {unit.name} and keeps a backup. The old one comes back unless the new one answers."
        )
    elif unit:
        handover.earlier_commands.append(_spell_disabling(unit))
    elif activity.pid and not activity.other_units:
        handover.remarks.append(f"First stop your server, which runs as process {activity.pid}.")
    elif activity.taken_port and not activity.other_units:
        handover.remarks.append(f"First stop the server that listens on port {activity.taken_port}.")
    for other_unit in activity.other_units:
        handover.remarks.append(
            f"If {other_unit.name} needs the same card or port, first run `{' '.join(_spell_disabling(other_unit))}`."
        )


def _can_be_replaced(unit: SystemdUnit) -> bool:
    """Return whether `deploy --now` can write its own unit under this unit's name, and so have the last word."""
    if unit.is_system or not re.fullmatch(r"\w[\w.-]*", unit.name, re.ASCII):
        return False
    # A transient unit outranks every file, and a drop-in with a command of its own would go on starting the old server.
    properties = unit.read_properties("Transient", "DropInPaths")
    drop_ins = [Path(path) for path in properties["DropInPaths"].split()]
    has_own_command = any(path.is_file() and b"ExecStart" in path.read_bytes() for path in drop_ins)
    return properties["Transient"] != "yes" and not has_own_command


def _spell_disabling(unit: SystemdUnit) -> list[str]:
    if not unit.is_system:
        return ["systemctl", "--user", "disable", "--now", unit.name]
    sudo = [] if os.geteuid() == 0 else ["sudo"]
    return [*sudo, "systemctl", "disable", "--now", unit.name]
