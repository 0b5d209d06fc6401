"""The step that writes a launch: the scripts with which a service starts one release on this machine."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from buildtool import events
from buildtool.errors import PublishError, SmokeError, UsageError
from buildtool.models import gguf_header
from buildtool.models.model_store import ModelFile
from buildtool.recipe.serverflags import ServerFlags
from buildtool.release import stored_formats
from buildtool.release.installing import installed_service, installer
from buildtool.release.installing.installed_service import (
    DeployedModel,
    DeployedProfile,
    InstalledService,
    LaunchRecord,
    ServiceSettings,
)
from buildtool.release.installing.prefix import InstalledRelease
from buildtool.release.services import llama_swap, start_scripts
from buildtool.release.services.deployment_spec import Deployment
from buildtool.server import machine_options, service
from buildtool.server.profile import ServerProfile
from buildtool.server.server_build import SERVER_PROGRAM
from buildtool.server.service import ServiceAddress
from buildtool.targets import release_profiles, resolve
from buildtool.targets.release_profiles import MachinePlaces
from buildtool.verify.judge import Verdict
from buildtool.workflows.steps.serving_checks import check_before_serving


@dataclass(frozen=True)
class PreparedLaunch:
    """A launch that has been written and is not current yet."""

    name: str
    verdict: Verdict


def read_places(settings: ServiceSettings) -> MachinePlaces:
    """Return what a service's settings know of this machine's paths and secrets."""
    return MachinePlaces(
        paths=[Path(path) for path in settings.known_paths],
        folders=[Path(folder) for folder in settings.model_folders],
        settings=[setting for profile in settings.profiles.values() for setting in profile.parse().settings],
    )


def read_machine_flags(settings: ServiceSettings, profile_name: str) -> ServerFlags:
    """Return the settings that a service's profile keeps in every release, such as its key and its port."""
    deployed_flags = settings.profiles[profile_name].parse()
    unpublished = ServerFlags(tuple(deployed_flags.settings_of(*machine_options.UNPUBLISHED_OPTIONS)))
    return unpublished.overridden_by(settings.machine_overrides)


def record_profile(profile: ServerProfile) -> DeployedProfile:
    """Return a profile as a service's settings hold it."""
    models = {"target": profile.target, "draft": profile.draft, "projector": profile.projector}
    return DeployedProfile(
        args=profile.flags.args,
        env=profile.flags.env,
        models={
            role: DeployedModel(path=str(model.header.path), place=model.place)
            for role, model in models.items()
            if model
        },
        keys_checked_by=profile.keys_checked_by,
        left_out=profile.left_out,
    )


def load_deployed_profiles(settings: ServiceSettings) -> list[ServerProfile]:
    """Return the profiles of a service just as `deploy` was given them."""
    profiles = []
    for name, deployed in settings.profiles.items():
        models: dict[str, Any] = {
            role: ModelFile(gguf_header.read_header(Path(model.path)), model.place)
            for role, model in deployed.models.items()
        }
        profile = ServerProfile(
            name, **models, left_out=deployed.left_out, keys_checked_by=deployed.keys_checked_by
        )
        profiles.append(profile.with_flags(deployed.parse()))
    return profiles


def find_missing_profiles(release: InstalledRelease, settings: ServiceSettings) -> list[str]:
    """Return the names of a service's profiles that a release doesn't have."""
    release_manifest = release.read_manifest()
    own_names = release_manifest.settings.profiles if release_manifest else {}
    return [name for name in settings.profiles if name not in own_names]


def load_own_profiles(release: InstalledRelease, settings: ServiceSettings) -> list[ServerProfile]:
    """Return a release's own profiles for a service, with the machine's settings and models in them."""
    release_manifest = release.read_manifest()
    assert release_manifest
    profiles = []
    for name, deployed in settings.profiles.items():
        places = replace(read_places(settings), overrides=read_machine_flags(settings, name))
        (profile,) = release_profiles.prepare_release_profiles(release_manifest, [name], places)
        # llama-swap's own file says whether it checks the keys, and no release changes that file.
        profile = replace(profile, keys_checked_by=deployed.keys_checked_by)
        profiles.append(installer.with_models_in_prefix(profile, release.prefix))
    return profiles


def describe_deployments(
    release: InstalledRelease, settings: ServiceSettings, profiles: Sequence[ServerProfile]
) -> dict[str, Deployment]:
    """Return, by the profile's name, the server that each profile gives with a service's address."""
    build_manifest = release.check_files()
    address = ServiceAddress(settings.host, settings.port, settings.aliases, settings.no_key)
    deployments = {}
    for profile in profiles:
        definition = service.define_service(release.folder / SERVER_PROGRAM, profile, address)
        shards = [shard for model in profile.models for shard in model.header.shards]
        deployments[profile.name] = Deployment(
            definition, build_manifest, [*shards, *profile.other_files], address.aliases
        )
        # The aliases name only the first profile's model.
        address = replace(address, aliases=())
    return deployments


def write_launch(
    target: InstalledService,
    release: InstalledRelease,
    settings: ServiceSettings,
    profiles: Sequence[ServerProfile],
    history: Sequence[str],
) -> PreparedLaunch:
    """Check the profiles on a release, and write the launch that serves them. `history` ends with that release.

    The launch's verdict is that of the first profile that is not verified, if there is any.
    """
    build = resolve.resolve(release)
    verdicts = [check_before_serving(release, build, profile) for profile in profiles]
    deployments = describe_deployments(release, settings, profiles)
    launch = target.name_new_launch(release.name)
    secrets_file = target.path / settings.secrets_file if settings.secrets_file else None

    def render_script(deployment: Deployment, *, is_swap_entry: bool) -> str:
        return start_scripts.render_start_script(
            deployment, target.path / launch, secrets_file, is_swap_entry=is_swap_entry
        )

    scripts = {
        installed_service.START_SCRIPT: render_script(deployments[profiles[0].name], is_swap_entry=False)
    }
    for name, deployment in deployments.items() if settings.has_swap_entries else ():
        proxied = llama_swap.put_behind_proxy(deployment)
        scripts[installed_service.swap_entry_script(name)] = render_script(proxied, is_swap_entry=True)
    record = LaunchRecord(format=stored_formats.SERVICE_FORMAT, history=tuple(history), settings=settings)
    target.write_launch(launch, record, scripts)
    return PreparedLaunch(launch, min(verdicts, key=lambda verdict: verdict.passed))


def write_launch_for_move(
    target: InstalledService, release: InstalledRelease, history: Sequence[str], *, as_deployed: bool
) -> PreparedLaunch:
    """Write the launch that takes a service to a release, with the settings that the service has.

    The release brings its own profiles, unless `as_deployed` is set or it lacks them. Raises `PublishError` if
    they can't be served on this machine.
    """
    settings = target.read_record().settings
    try:
        if as_deployed or find_missing_profiles(release, settings):
            profiles = load_deployed_profiles(settings)
        else:
            if settings.has_changed_profile and target.current == settings.deployed_release:
                events.warn(
                    f"{release.name} brings its own flags and models, in place of those given to `deploy`."
                )
            profiles = load_own_profiles(release, settings)
        return write_launch(target, release, settings, profiles, history)
    except (UsageError, SmokeError) as error:
        raise PublishError(
            f"{target.name} stays on {target.current}. {error.message}",
            f"Give `buildtool deploy --name {target.name}` what is missing. {error.hint}",
            id="release-cannot-be-served",
        ) from error


def history_with(history: Sequence[str], release: InstalledRelease) -> list[str]:
    """Return a history that goes on to a release."""
    return list(history) if history and history[-1] == release.name else [*history, release.name]
