"""The step of `deploy --now` that reads the settings of a unit which has the server's flags in itself.

Replacing such a unit must not move the service to another address, or take its key away.
"""

from dataclasses import dataclass, replace
from pathlib import Path

from buildtool import events
from buildtool.errors import UsageError
from buildtool.recipe.serverflags import ServerFlags
from buildtool.release.installing.prefix import InstallPrefix
from buildtool.release.services import health, unit_flags
from buildtool.release.services.systemd import SystemdService
from buildtool.server import flags, machine_options
from buildtool.targets.served_profiles import ProfileChoice


@dataclass(frozen=True)
class ReplacedUnit:
    """What a unit's server runs with, as far as a service can keep it."""

    profile_name: str | None  # None if no installed release has a profile like the server's
    machine_flags: ServerFlags
    model_folders: list[Path]


def read_replaced_unit(
    unit: SystemdService, prefix: InstallPrefix, *, has_options: bool
) -> ReplacedUnit | None:
    """Return the settings of a unit with flags of its own, or None if there is no such unit or it doesn't run.

    Unless the command line `has_options` for the service, raise `UsageError` if its profile can't be told.
    """
    state = unit.find_state()
    if state is None or state.runs_start_script:
        return None
    server = health.find_server_process(prefix.path, state.pid)
    if server is None:
        if has_options:
            return None
        raise UsageError(
            f"{unit.unit.name} runs no build of {prefix.path} now, so its address and key can't be read.",
            "Check --prefix and start the unit, or give the options that it was deployed with.",
            id="unit-settings-unknown",
        )

    profile_name = None
    for release_name in prefix.list_releases():
        if profile_name is None and (manifest := prefix.release(release_name).read_manifest()):
            profile_name = unit_flags.find_running_profile(manifest, server, state.variable_names)
    if profile_name is None and not has_options:
        raise UsageError(
            f"{unit.unit.name} has flags, variables or models that no installed release has.",
            "Put them into the recipe, and name the RECIPE and its --profile. "
            "To run a release's own profile instead, give only --profile.",
            id="unit-profile-unknown",
        )
    running = unit_flags.read_running_flags(server, state.variable_names)
    files = unit_flags.list_read_files(running.without(*machine_options.MACHINE_OPTIONS))
    return ReplacedUnit(
        profile_name, machine_options.select_machine_settings(running), [path.parent for path in files]
    )


def keep_settings(replaced: ReplacedUnit, choice: ProfileChoice, *, no_key: bool) -> ProfileChoice:
    """Return a choice with the unit's profile and machine settings, wherever the command line names no others."""
    name = choice.name or replaced.profile_name
    kept_flags = replaced.machine_flags
    # Keys in a file and keys in a variable would both count.
    if no_key or choice.overrides.settings_of(*flags.API_KEY_OPTIONS):
        kept_flags = kept_flags.without(*flags.API_KEY_OPTIONS)
    # What the recipe says too is left to the recipe, so that changing it there has an effect.
    if choice.project and name and name in choice.project.recipe.profiles:
        for setting in choice.project.recipe.profiles[name].flags.settings:
            if kept_flags.values(setting.name) == list(setting.values):
                kept_flags = kept_flags.without(setting.name)
    if kept_flags.settings:
        names = ", ".join(dict.fromkeys(setting.option.name for setting in kept_flags.settings))
        events.note(f"Unless you give others, the service keeps these settings of its present unit: {names}.")

    overrides = kept_flags.overridden_by(choice.overrides)
    if choice.command_line_profile:
        profile = choice.command_line_profile.overridden_by(overrides)
        return replace(choice, command_line_profile=profile, overrides=overrides)
    return replace(choice, name=name, overrides=overrides)
