"""`deploy`: makes a release a service of this machine, writes the files that start it, and with --now starts it."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from buildtool import events
from buildtool.errors import PublishError, UsageError
from buildtool.release.installing import installed_service, installer
from buildtool.release.installing.installed_service import InstalledService, ServiceSettings, StoredFlags
from buildtool.release.installing.prefix import InstalledRelease, InstallPrefix
from buildtool.release.publishing import fetching
from buildtool.release.services import (
    deployment_files,
    deployment_templates,
    service_secrets,
    unit_installation,
    unit_replacement,
)
from buildtool.release.services.deployment_files import DeploymentFile
from buildtool.release.services.deployment_spec import Deployment, ServiceNames
from buildtool.release.services.systemd import SystemdService
from buildtool.release.services.update_timer import UpdateTimer
from buildtool.server import launch, settings_check
from buildtool.server.profile import ServerProfile
from buildtool.server.server_build import SERVER_PROGRAM
from buildtool.server.service import ServiceAddress
from buildtool.state import backups
from buildtool.system.systemd_units import SystemdUnit
from buildtool.targets.project import Project
from buildtool.targets.release_profiles import MachinePlaces
from buildtool.targets.served_profiles import ProfileChoice, prepare_served_profiles
from buildtool.verify.judge import Verdict
from buildtool.verify.storage.evidence import ProfileFacts
from buildtool.workflows.steps import launching, obtaining, unit_takeover
from buildtool.workflows.steps.installing import install_archive
from buildtool.workflows.steps.obtaining import PublishingSteps
from buildtool.workflows.steps.release_trial import ServiceMover


@dataclass(frozen=True)
class DeployOptions:
    """What `deploy` serves, and which files it writes where."""

    profile: ProfileChoice
    address: ServiceAddress
    # The folders of --models.
    model_folders: Sequence[Path]
    # The kinds of deployment, such as systemd or docker.
    kinds: Sequence[str]
    # Whether llama-swap gets an entry for every profile, unless one is named.
    with_all_profiles: bool
    out_dir: Path
    unit: ServiceNames
    # The timer that runs `update`, if one is wanted.
    update_timer: UpdateTimer | None
    # A folder of templates that replace the shipped ones.
    templates_dir: Path | None
    # Whether to replace the files and the settings of an earlier deployment.
    force: bool
    # Whether to install the unit and start it.
    now: bool
    # The unit of the user's own whose place the service takes, with `now`.
    replaced_unit: SystemdUnit | None

    @property
    def describes_service(self) -> bool:
        """Whether any option says what to serve or where. If none does, a service keeps the settings that it has."""
        has_profile = bool(
            self.profile.name or self.profile.command_line_profile or self.profile.overrides.settings
        )
        return has_profile or self.address != ServiceAddress(None, None, ())


@dataclass(frozen=True)
class ReleaseSources:
    """Where `deploy` gets a release that the prefix lacks."""

    # Whether --prefix names an install, which is then deployed as it is.
    prefers_installed: bool
    update_from: str | None
    open_default_project: Callable[[], Project]
    publishing: PublishingSteps


@dataclass(frozen=True)
class DeployOutcome:
    """The files that `deploy` wrote, the service's release and address, and the verdict on its profile."""

    release: InstalledRelease
    paths: list[Path]
    secret_paths: list[Path]
    url: str
    verdict: Verdict


def deploy(prefix: InstallPrefix, sources: ReleaseSources, options: DeployOptions) -> DeployOutcome:
    """Make a release the current one of a service, and write the service's files.

    With `now`, the unit is installed and restarted, and all goes back to what it was unless the server answers.
    """
    # 1. Refuse a service that could not be started, since the build may take an hour.
    service = InstalledService(prefix, options.unit.name)
    earlier = _read_earlier_settings(service, force=options.force)
    options = _choose_unit_user(options, service, earlier)
    unit = SystemdService(service.name, is_system=options.unit.run_as is not None)
    if options.replaced_unit:
        unit_replacement.require_replaceable(options.replaced_unit, service.name)
    if options.now:
        unit_installation.refuse_unit_of_user(unit)
    if options.now and earlier is None:
        options = _keep_settings_of_unit(options, unit, prefix)

    # 2. Build, verify, publish and install, as far as that is missing.
    release = _choose_release(service, sources, options)

    # 3. Get the profiles' models onto this machine, and add the machine's own settings.
    if earlier and not options.describes_service:
        options = _keep_earlier_settings(
            options, release, service_secrets.restore_secrets(earlier, service.path)
        )
    profiles = _prepare_profiles(release, service, options, earlier)
    settings = _make_settings(release, profiles, options, earlier)
    deployments = _describe_for_templates(release, service, settings, profiles)
    files = deployment_templates.render_deployment(
        service, options.unit, deployments, options.kinds, options.templates_dir, options.update_timer
    )
    main_deployment = deployments[profiles[0].name]
    if options.update_timer:
        _warn_if_update_will_not_keep(settings, release)
    if options.now:
        deployment_templates.require_tcp_address(main_deployment, "--now")
        _require_start_script_in_unit(files[f"{service.name}.service"])
    settings, secret_files = service_secrets.separate_service_secrets(settings, service, earlier)
    if options.update_timer:
        secret_files |= deployment_templates.render_timer_secrets(options.update_timer, service, options.unit)

    # 4. Write the launch and the files, and switch the service to the launch.
    mover = ServiceMover(prefix, service, unit, sources.publishing.timeout)
    with mover.take_control():
        if earlier and not (options.force or options.now):
            _require_same_settings(service, earlier, settings)
        history = launching.history_with(_read_earlier_history(service, release), release)
        new_launch = launching.write_launch(
            service, release, settings, launching.load_deployed_profiles(settings), history
        )
        if options.now:
            with unit_replacement.making_way(options.replaced_unit):
                paths = _install_and_start(
                    mover, service, release, new_launch.name, files, secret_files, options
                )
        else:
            files_by_path = {options.out_dir / name: file for name, file in files.items()}
            deployment_files.write_files(files_by_path | secret_files, force=options.force)
            with service.lock_for_writing():
                service.switch_to_launch(new_launch.name)
            paths = list(files_by_path)
        mover.let_prefix_follow()
    # A timer may fire at once, and its update needs the service's lock.
    if options.now:
        unit_installation.enable_units(unit, paths)
    if options.replaced_unit:
        unit_replacement.retire(options.replaced_unit, unit.unit)
    if "compose" in options.kinds:
        _make_writable_folders(main_deployment)
    return DeployOutcome(
        release, paths, list(secret_files), main_deployment.service.listener.url, new_launch.verdict
    )


def _read_earlier_settings(service: InstalledService, *, force: bool) -> ServiceSettings | None:
    """Return the settings that a service has. With `force`, damaged ones count as none."""
    try:
        return service.read_record().settings if service.launch else None
    except PublishError as error:
        if force and error.id == "service-record-damaged":
            return None
        raise


def _read_earlier_history(service: InstalledService, release: InstalledRelease) -> list[str]:
    """Return a service's history. A new service carries on the history of PREFIX/current."""
    if not service.launch:
        return [name for name in service.prefix.read_history() if release.has_recipe_of(name)]
    # Settings that are damaged, and that --force replaces, have lost their history.
    with suppress(PublishError):
        return service.read_history()
    return []


def _choose_unit_user(
    options: DeployOptions, service: InstalledService, earlier: ServiceSettings | None
) -> DeployOptions:
    """Return the options with the user of a system unit. Raises `UsageError` if --now could not start the unit."""
    run_as = options.unit.run_as
    if run_as is None and earlier and (options.now or not options.describes_service):
        run_as = earlier.run_as
    if options.now:
        if not {"systemd", "wsl"} & set(options.kinds):
            raise UsageError(
                "--now starts a systemd unit.", "Add --kind systemd or --kind wsl.", id="now-needs-systemd"
            )
        run_as = unit_installation.choose_unit_user(run_as, service)
    return replace(options, unit=replace(options.unit, run_as=run_as))


def _keep_settings_of_unit(
    options: DeployOptions, unit: SystemdService, prefix: InstallPrefix
) -> DeployOptions:
    """Return the options with the settings of the unit that --now replaces, if that has flags of its own."""
    replaced = unit_takeover.read_replaced_unit(unit, prefix, has_options=options.describes_service)
    if replaced is None:
        return options
    return replace(
        options,
        profile=unit_takeover.keep_settings(replaced, options.profile, no_key=options.address.no_key),
        model_folders=[*options.model_folders, *replaced.model_folders],
    )


def _keep_earlier_settings(
    options: DeployOptions, release: InstalledRelease, earlier: ServiceSettings
) -> DeployOptions:
    """Return the options with the profile, the address and the flags that the service was deployed with."""
    main_name, *other_names = earlier.profiles
    with_all_profiles = options.with_all_profiles or bool(other_names)
    overrides = earlier.machine_overrides
    if not options.profile.project:
        overrides = launching.read_machine_flags(earlier, main_name)
    if release.name == earlier.deployed_release:
        overrides = overrides.overridden_by(earlier.overrides.parse())
    choice = replace(options.profile, name=None if with_all_profiles else main_name, overrides=overrides)
    project = options.profile.project
    is_missing = main_name in launching.find_missing_profiles(release, earlier)
    # The profile came from --target, or from a recipe that is not at hand.
    if is_missing and (project is None or main_name not in project.recipe.profiles):
        choice = replace(choice, command_line_profile=launching.load_deployed_profiles(earlier)[0])
    address = ServiceAddress(earlier.host, earlier.port, earlier.aliases, earlier.no_key)
    return replace(options, profile=choice, with_all_profiles=with_all_profiles, address=address)


def _choose_release(
    service: InstalledService, sources: ReleaseSources, options: DeployOptions
) -> InstalledRelease:
    """Return the release to deploy: the recipe's, or else the installed one, or else one that is published."""
    prefix = service.prefix
    project = options.profile.project
    installed_name = service.current or prefix.current
    if installed_name and (project is None or sources.prefers_installed):
        return prefix.release(installed_name)
    if project is None and sources.update_from:
        release, _ = install_archive(fetching.fetch_build(sources.update_from), prefix)
        return release
    return obtaining.obtain_release(project or sources.open_default_project(), prefix, sources.publishing)


def _prepare_profiles(
    release: InstalledRelease,
    service: InstalledService,
    options: DeployOptions,
    earlier: ServiceSettings | None,
) -> list[ServerProfile]:
    """Return the profiles to serve, with models that outlast the state folder."""
    places = MachinePlaces()
    if earlier and not options.profile.project:
        # If the earlier secrets are lost, the command line can give them again.
        places = replace(launching.read_places(earlier), settings=())
        with suppress(UsageError):
            places = launching.read_places(service_secrets.restore_secrets(earlier, service.path))
    places = replace(places, folders=[*options.model_folders, *places.folders])
    profiles = prepare_served_profiles(
        release, options.profile, places, with_others=options.with_all_profiles
    )
    for profile in profiles:
        # These are only warnings here, since a key file may be visible to the service's user alone.
        for finding in settings_check.check_settings(profile.flags):
            events.warn(finding.message)
    server_flags = launch.read_flags_if_it_starts(release.folder / SERVER_PROGRAM)
    if release.read_build_manifest().requires.cuda and server_flags and "--list-devices" not in server_flags:
        events.warn("This server has no --list-devices, so nothing stops it from starting without its GPU.")
    return [installer.with_models_in_prefix(profile, release.prefix) for profile in profiles]


def _make_settings(
    release: InstalledRelease,
    profiles: Sequence[ServerProfile],
    options: DeployOptions,
    earlier: ServiceSettings | None,
) -> ServiceSettings:
    """Return the settings of a service. The places of an earlier deployment stay, since a rollback needs them."""
    paths: list[Path] = []
    for profile in profiles:
        paths += [model.header.path for model in profile.models]
        paths += [named_path.path for named_path in profile.checked_flags.named_paths]
    known_paths = (*map(str, paths), *(earlier.known_paths if earlier else ()))
    model_folders = (*map(str, options.model_folders), *(earlier.model_folders if earlier else ()))
    release_manifest = release.read_manifest()
    has_changed_profile = release_manifest is None or not all(
        release_manifest.settings.has_profile_like(
            ProfileFacts.from_profile(profile), release_manifest.contents
        )
        for profile in profiles
    )
    overrides = options.profile.overrides
    return ServiceSettings(
        run_as=options.unit.run_as,
        host=options.address.flags.value("--host"),
        port=options.address.port,
        aliases=options.address.aliases,
        no_key=options.address.no_key,
        overrides=StoredFlags(args=overrides.args, env=overrides.env),
        known_paths=tuple(filter(os.path.exists, dict.fromkeys(known_paths))),
        model_folders=tuple(filter(os.path.isdir, dict.fromkeys(model_folders))),
        has_swap_entries="llama-swap" in options.kinds or bool(earlier and earlier.has_swap_entries),
        profiles={profile.name: launching.record_profile(profile) for profile in profiles},
        deployed_release=release.name,
        has_changed_profile=has_changed_profile,
        secrets_file=None,
    )


def _describe_for_templates(
    release: InstalledRelease,
    service: InstalledService,
    settings: ServiceSettings,
    profiles: Sequence[ServerProfile],
) -> dict[str, Deployment]:
    """Return the servers as templates see them, with all that a container needs to start any later release."""
    prefix = release.prefix
    shared_folders = [*prefix.make_shared_folders(), service.path, *map(Path, settings.model_folders)]
    libraries = [release.folder / name for name in release.read_build_manifest().requires.cuda_libraries]
    # A build's link to a library of the system has an absolute path.
    system_libraries = [
        path for path in map(Path.readlink, filter(Path.is_symlink, libraries)) if path.is_absolute()
    ]
    deployments = {}
    for name, deployment in launching.describe_deployments(release, settings, profiles).items():
        deployments[name] = replace(
            deployment,
            service=replace(deployment.service, binary=prefix.current_link / SERVER_PROGRAM),
            read_paths=[*shared_folders, *system_libraries, *deployment.read_paths],
        )
    return deployments


def _warn_if_update_will_not_keep(settings: ServiceSettings, release: InstalledRelease) -> None:
    """Say what `update` will do to a service whose profile is not its release's own."""
    if missing_names := launching.find_missing_profiles(release, settings):
        events.warn(
            f"`update` takes only a release that was verified with the profile {', '.join(missing_names)}, "
            "and this one was not. Publish a recipe that has your models and flags, and deploy its profile."
        )
    elif settings.has_changed_profile:
        events.warn(
            "These flags and models are not the release's own. The next release brings its own in their place."
        )


def _require_same_settings(
    service: InstalledService, earlier: ServiceSettings, settings: ServiceSettings
) -> None:
    """Raise `UsageError` if a service would get another address, key or profile, which --force has to allow."""

    def describe(described: ServiceSettings) -> object:
        main_name = next(iter(described.profiles))
        address = (described.host, described.port, described.aliases, described.no_key, described.run_as)
        machine_flags = launching.read_machine_flags(described, main_name)
        return address, set(machine_flags.settings), described.secrets_file, main_name

    if describe(earlier) != describe(settings):
        raise UsageError(
            f"Nothing is written, since {service.name} is deployed from {service.prefix.path} with other settings.",
            "--force replaces them; --name makes another service.",
            id="deploy-settings-differ",
        )


def _require_start_script_in_unit(unit_file: DeploymentFile) -> None:
    if f"/current/{installed_service.START_SCRIPT}" not in unit_file.content:
        raise UsageError(
            "--now needs a unit that runs the service's start script, and your template's unit doesn't.",
            "Take the ExecStart line of the shipped template, or leave out --now.",
            id="unit-template-lacks-start",
        )


def _install_and_start(
    mover: ServiceMover,
    service: InstalledService,
    release: InstalledRelease,
    launch_name: str,
    files: Mapping[str, DeploymentFile],
    secret_files: Mapping[Path, DeploymentFile],
    options: DeployOptions,
) -> list[Path]:
    """Install the units, restart the service on its new launch, and return the paths of the written files.

    Raises `PublishError` unless the server answers, after putting back the units and the launch that were there.
    """
    unit = mover.unit
    units = {}
    other_files = {}
    for name, file in files.items():
        if installed_path := unit_installation.find_installed_path(unit, name):
            units[installed_path] = file
        else:
            other_files[options.out_dir / name] = file
    deployment_files.require_writable(units, force=True)
    deployment_files.write_files(other_files, force=options.force)
    # The server's own secrets come and go with its launches.
    timer_secrets = [path for path in secret_files if path.name == deployment_templates.TIMER_SECRETS_NAME]
    earlier_contents = unit_installation.read_installed_files([*units, *timer_secrets])
    # The user may have edited a unit that an earlier `deploy` wrote.
    backups.back_up(
        path for path, file in units.items() if earlier_contents[path] not in (None, file.content.encode())
    )
    deployment_files.write_files(secret_files, force=True)
    # Even if this run is killed, no unit may name a start script that is not there.
    is_first_launch = not service.launch
    if is_first_launch:
        with service.lock_for_writing():
            service.switch_to_launch(launch_name)
    deployment_files.write_files(units, force=True)
    unit.systemctl("daemon-reload")

    restore_units = partial(unit_installation.restore_installed_files, unit, earlier_contents)
    if failure := mover.try_release(release, launch_name, restore_units):
        error = mover.make_error(failure)
        # Settings that never served must not carry over to the next `deploy`.
        if is_first_launch:
            with service.lock_for_writing():
                service.forget_current_launch()
        raise error
    return [*units, *other_files]


def _make_writable_folders(deployment: Deployment) -> None:
    """Create the folders in which the server writes, since Compose mounts only what exists."""
    for folder in deployment.writable_folders:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            events.warn(f"Can't create {folder}, in which the server writes: {error.strerror}.")
