"""`deploy`: writes the files that run an installed build as a service. It starts nothing."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from buildtool import events
from buildtool.release.archives import build_manifests
from buildtool.release.installing import installer
from buildtool.release.installing.prefix import InstallPrefix
from buildtool.release.services import deployment_files, deployment_spec, deployment_templates
from buildtool.release.services.deployment_spec import Deployment, ServiceNames
from buildtool.release.services.update_timer import UpdateTimer
from buildtool.server import launch, service, settings_check
from buildtool.server.profile import ServerProfile
from buildtool.server.server_build import SERVER_PROGRAM
from buildtool.server.service import ServiceAddress
from buildtool.targets import resolve
from buildtool.verify.judge import Verdict
from buildtool.workflows.steps.serving_checks import check_before_serving


@dataclass(frozen=True)
class DeployOptions:
    """Which files `deploy` writes, and where."""

    # The kinds of deployment, such as systemd or docker. If this is empty, all are written.
    kinds: Sequence[str]
    out_dir: Path
    unit: ServiceNames
    address: ServiceAddress
    # The timer that runs `update`, if one is wanted.
    update_timer: UpdateTimer | None
    # A folder of templates that replace the shipped ones.
    templates_dir: Path | None
    # Whether to replace the files of an earlier deployment that have other content.
    force: bool


@dataclass(frozen=True)
class DeployOutcome:
    """The files that `deploy` wrote, the service's address, and the verdict on the installed build."""

    paths: list[Path]
    secret_paths: list[Path]
    url: str
    verdict: Verdict


def deploy(
    prefix: InstallPrefix, served_profiles: Sequence[ServerProfile], options: DeployOptions
) -> DeployOutcome:
    """Write the files that serve the first of `served_profiles`. llama-swap also gets an entry for each other."""
    main_profile, *other_profiles = served_profiles
    main_deployment, verdict = _describe_deployment(prefix, main_profile, options.address, options.unit)
    deployments = {main_profile.name: main_deployment}
    # --alias names only the first profile's model.
    address_without_aliases = replace(options.address, aliases=())
    for profile in other_profiles:
        deployments[profile.name], _ = _describe_deployment(
            prefix, profile, address_without_aliases, options.unit
        )

    secret_files = deployment_spec.SecretFiles.in_prefix(prefix, options.unit, options.out_dir)
    rendered = deployment_templates.render_deployment(
        main_deployment,
        options.kinds or list(deployment_templates.TEMPLATES_BY_KIND),
        options.templates_dir,
        secret_files,
        profiles=deployments,
        timer=options.update_timer,
    )
    files_by_path = {options.out_dir / name: file for name, file in rendered.items()}
    secrets_by_path = {
        path: deployment_files.DeploymentFile(content, holds_secret=True)
        for path, content in secret_files.contents.items()
    }
    deployment_files.write_files(files_by_path | secrets_by_path, force=options.force)
    return DeployOutcome(
        list(files_by_path), list(secrets_by_path), main_deployment.service.listener.url, verdict
    )


def _describe_deployment(
    prefix: InstallPrefix, profile: ServerProfile, address: ServiceAddress, unit: ServiceNames
) -> tuple[Deployment, Verdict]:
    """Check a profile on the installed build. Return what its files are to say, and the verdict on the build."""
    build_manifest = build_manifests.check_unpacked_build(
        prefix.version_folder(prefix.require_current()), str(prefix.current_link)
    )
    verdict = check_before_serving(prefix, resolve.resolve(prefix), profile)
    # These are only warnings here, since a key file may be visible to the service's user alone.
    for finding in settings_check.check_settings(profile.flags):
        events.warn(finding.message)
    server_flags = launch.read_flags_if_it_starts(prefix.current_link / SERVER_PROGRAM)
    if build_manifest.requires.cuda and server_flags and "--list-devices" not in server_flags:
        events.warn("This server has no --list-devices, so nothing stops it from starting without its GPU.")

    profile = installer.with_models_in_prefix(profile, prefix)
    shards = [shard for model in profile.models for shard in model.header.shards]
    definition = service.define_service(prefix.current_link / SERVER_PROGRAM, profile, address)
    return Deployment(unit, definition, build_manifest, shards, address.aliases), verdict
