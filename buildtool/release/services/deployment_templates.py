"""Rendering the files that start a service's scripts, from templates that the user may replace."""

import os
import platform
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

from buildtool import events
from buildtool.errors import UsageError
from buildtool.formats import templating
from buildtool.privacy import vault
from buildtool.release.archives import cuda_runtime
from buildtool.release.archives.build_manifests import MachineRequirements
from buildtool.release.installing import installed_service
from buildtool.release.installing.installed_service import InstalledService
from buildtool.release.services import deployment_spec, llama_swap, quoting, unit_secrets
from buildtool.release.services.deployment_files import DeploymentFile
from buildtool.release.services.deployment_spec import Deployment, ServiceNames
from buildtool.release.services.llama_swap import LlamaSwapEntry
from buildtool.release.services.update_timer import UpdateTimer

# For each kind of deployment, its templates and the name of the file that each template gives.
TEMPLATES_BY_KIND = {
    "systemd": {"systemd.service": "{name}.service"},
    "llama-swap": {"llama-swap.yaml": "llama-swap.yaml", "llama-swap-run.sh": "llama-swap-run.sh"},
    "docker": {"Dockerfile": "Dockerfile", "docker-run.sh": "docker-run.sh"},
    "compose": {"Dockerfile": "Dockerfile", "compose.yaml": "compose.yaml"},
    "wsl": {
        "systemd.service": "{name}.service",
        "wsl-keepalive.xml": "wsl-keepalive.xml",
        "wsl-start.ps1": "wsl-start.ps1",
        "wsl-stop.ps1": "wsl-stop.ps1",
    },
}

TIMER_SECRETS_NAME = "update.env"

_PROGRAM_OF_KIND = {
    "systemd": "systemctl",
    "llama-swap": "llama-swap",
    "docker": "docker",
    "compose": "docker",
}
_PACKAGE_OF_LIBRARY = {"libgomp.so.1": "libgomp1", "libssl.so.3": "libssl3", "libcurl.so.4": "libcurl4"}
_GLIBC_OF_BASE_IMAGE = {"ubuntu:24.04": (2, 39), "debian:13-slim": (2, 41)}

_Variables = dict[str, object]
# Gives the text of a setting that may hold a masked secret, either with the mask or with the secret itself.
_ShowSetting = Callable[[str], str]


def choose_kinds(overrides: Path | None, *, only_units: bool) -> list[str]:
    """Return the kinds of deployment that this machine has the programs for, or the user has templates for.

    With `only_units`, or if there is no such kind, the result is the kind of this machine's systemd.
    """
    is_wsl = "WSL_DISTRO_NAME" in os.environ or "microsoft" in platform.release().lower()
    unit_kinds = ["wsl"] if is_wsl else ["systemd"]
    if only_units:
        return unit_kinds
    kinds = ["wsl"] if is_wsl else []
    kinds += [kind for kind, program in _PROGRAM_OF_KIND.items() if shutil.which(program)]
    for kind, templates in TEMPLATES_BY_KIND.items():
        uncovered = set(templates).difference(*(TEMPLATES_BY_KIND[chosen] for chosen in kinds))
        if overrides and any((overrides / f"{template}.j2").is_file() for template in uncovered):
            kinds.append(kind)
    return kinds or unit_kinds


def render_deployment(
    service: InstalledService,
    unit: ServiceNames,
    deployments: Mapping[str, Deployment],
    kinds: Sequence[str],
    overrides: Path | None,
    timer: UpdateTimer | None,
) -> dict[str, DeploymentFile]:
    """Return the files for these kinds of deployment, by name.

    `deployments` has the service's profile, and then any others that llama-swap gets an entry for. `overrides` is
    a folder with the user's own templates. With `timer`, the units that run `update` are included.
    """
    main = next(iter(deployments.values()))
    file_names = _choose_templates(main, unit, kinds, has_timer=timer is not None)
    swap_entries = llama_swap.make_entries(unit.name, deployments) if "llama-swap" in kinds else []
    swap_keys = llama_swap.collect_api_keys(swap_entries)
    public_variables: _Variables = {
        **asdict(unit),
        "start": str(service.current_link / installed_service.START_SCRIPT),
        "secrets_file": str(service.secrets_link),
        "user": f"{os.getuid()}:{os.getgid()}",
        "base_image": _choose_docker_base(main.manifest.requires) if "Dockerfile" in file_names else None,
        "llama_swap_args": llama_swap.make_arguments(main, swap_entries),
    }
    if timer:
        public_variables |= _update_unit_variables(timer, service, unit)

    def render_template(template: str, show: _ShowSetting) -> str:
        is_for_llama_swap = template in TEMPLATES_BY_KIND["llama-swap"]
        described = llama_swap.put_behind_proxy(main) if is_for_llama_swap else main
        variables = _service_variables(described, show) | public_variables
        variables["api_keys"] = [show(key) for key in swap_keys]
        variables["entries"] = [_swap_entry_variables(service, entry, show) for entry in swap_entries]
        if timer:
            variables |= _timer_variables(timer, unit, show)
        return templating.render_template(template, variables, filters=quoting.FILTERS, overrides=overrides)

    files = {}
    for template, name_pattern in file_names.items():
        # A file holds a secret if revealing the secrets changes it.
        masked_content = render_template(template, str)
        content = render_template(template, vault.unmask)
        files[name_pattern.format(name=unit.name)] = DeploymentFile(
            content, holds_secret=content != masked_content
        )
    return files


def _choose_templates(
    deployment: Deployment, unit: ServiceNames, kinds: Sequence[str], *, has_timer: bool
) -> dict[str, str]:
    """Return the templates to render, each with the pattern of its file's name."""
    file_names: dict[str, str] = {}
    for kind in kinds:
        file_names.update(TEMPLATES_BY_KIND[kind])
    if has_timer:
        if "systemd.service" not in file_names:
            raise UsageError(
                "--update-from restarts a systemd unit.",
                "Add --kind systemd or --kind wsl.",
                id="update-timer-needs-systemd",
            )
        require_tcp_address(deployment, "--update-from")
        file_names["update.service"] = "{name}-update.service"
        file_names["update.timer"] = "{name}-update.timer"
        if unit.run_as not in (None, "root"):
            file_names["update.sudoers"] = "{name}-update.sudoers"
    return file_names


def require_tcp_address(deployment: Deployment, option: str) -> None:
    """Raise `UsageError` if a server listens only on a socket, where the check of `option` could not reach it."""
    if all(host.endswith(".sock") for host in deployment.service.listener.hosts):
        raise UsageError(
            f"{option} checks the server over TCP.", "Add an address to --host.", id="update-timer-needs-tcp"
        )


def _service_variables(deployment: Deployment, show: _ShowSetting) -> _Variables:
    """Return the template variables that describe one server as it is when it is deployed."""
    service = deployment.service
    system_libraries = deployment.manifest.requires.libraries
    return {
        "aliases": deployment.aliases,
        "manifest": deployment.manifest.to_json(),
        "command": [show(word) for word in service.command],
        "args": [show(word) for word in service.args],
        "env": {name: show(value) for name, value in service.env.items()},
        "secrets": {name: show(value) for name, value in service.env.items() if vault.is_masked(value)},
        "has_secret_args": any(map(vault.is_masked, service.args)),
        "host": service.listener.host,
        "port": service.listener.port,
        "url": service.listener.url,
        "binary": str(service.binary),
        "folder": str(service.binary.parent),
        "files": [str(path) for path in deployment.readonly_paths],
        "writable": [str(path) for path in deployment.writable_folders],
        "gpu_guard": cuda_runtime.GPU_GUARD if deployment.needs_gpu else [],
        "key_file_check": deployment.key_file_check,
        "packages": [
            package for library, package in _PACKAGE_OF_LIBRARY.items() if library in system_libraries
        ],
    }


def _swap_entry_variables(service: InstalledService, entry: LlamaSwapEntry, show: _ShowSetting) -> _Variables:
    """Return the template variables that describe one of llama-swap's entries."""
    script = service.current_link / installed_service.swap_entry_script(entry.profile_name)
    variables = _service_variables(llama_swap.put_behind_proxy(entry.deployment), show)
    return variables | {"name": entry.name, "aliases": entry.aliases, "start": str(script)}


def _separate_timer_secrets(timer: UpdateTimer, unit: ServiceNames) -> unit_secrets.UnitSettings:
    command = timer.make_command(unit.name, is_system=unit.run_as is not None)
    deployment_spec.require_printable((*command, *timer.env.values()))
    return unit_secrets.separate_secrets(command, timer.env)


def render_timer_secrets(
    timer: UpdateTimer, service: InstalledService, unit: ServiceNames
) -> dict[Path, DeploymentFile]:
    """Return, by its path, the file with the secrets of the unit that runs `update`, if that unit has any."""
    content = _separate_timer_secrets(timer, unit).environment_file
    return {service.path / TIMER_SECRETS_NAME: DeploymentFile(content, holds_secret=True)} if content else {}


def _update_unit_variables(timer: UpdateTimer, service: InstalledService, unit: ServiceNames) -> _Variables:
    """Return the template variables of the unit that runs `update`, none of which holds a secret."""
    settings = _separate_timer_secrets(timer, unit)
    return {
        "update_exec_start": settings.exec_start,
        "update_public_env": settings.public_env,
        "update_environment_file": next(map(str, render_timer_secrets(timer, service, unit)), None),
    }


def _timer_variables(timer: UpdateTimer, unit: ServiceNames, show: _ShowSetting) -> _Variables:
    """Return the template variables with the timer's schedule, and its whole command and environment."""
    command = timer.make_command(unit.name, is_system=unit.run_as is not None)
    return {
        "update_command": [show(word) for word in command],
        "update_env": {name: show(value) for name, value in timer.env.items()},
        "schedule": timer.schedule,
    }


def _choose_docker_base(requires: MachineRequirements) -> str:
    """Return the first base image whose glibc is new enough for the build, or else warn.

    None is an image of NVIDIA's, since those refuse a GeForce whose driver is older than their own CUDA.
    """
    needed_glibc = tuple(map(int, (requires.glibc or "2").split(".")))
    for base_image, glibc in _GLIBC_OF_BASE_IMAGE.items():
        if glibc >= needed_glibc:
            return base_image
    events.warn(
        f"The build needs glibc {requires.glibc}, which {base_image} lacks: set the Dockerfile's BASE."
    )
    return base_image
