"""Rendering the files that run an installed build as a service, from templates that the user may replace."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from buildtool import events
from buildtool.errors import UsageError
from buildtool.formats import templating
from buildtool.privacy import vault
from buildtool.release.archives import cuda_runtime
from buildtool.release.archives.build_manifests import MachineRequirements
from buildtool.release.services import deployment_spec, llama_swap, quoting, unit_secrets
from buildtool.release.services.deployment_files import DeploymentFile
from buildtool.release.services.llama_swap import LlamaSwapEntry
from buildtool.release.services.update_timer import UpdateTimer
from buildtool.server import apikeys

# For each kind of deployment, its templates and the name of the file that each template gives.
TEMPLATES_BY_KIND = {
    "systemd": {"systemd.service": "{name}.service"},
    "llama-swap": {"llama-swap.yaml": "llama-swap.yaml", "llama-swap-run.sh": "llama-swap-run.sh"},
    "docker": {"Dockerfile": "Dockerfile", "docker-run.sh": "docker-run.sh"},
    "wsl": {
        "systemd.service": "{name}.service",
        "wsl-keepalive.xml": "wsl-keepalive.xml",
        "wsl-start.ps1": "wsl-start.ps1",
        "wsl-stop.ps1": "wsl-stop.ps1",
    },
}

_PACKAGE_OF_LIBRARY = {"libgomp.so.1": "libgomp1", "libssl.so.3": "libssl3", "libcurl.so.4": "libcurl4"}
_GLIBC_OF_UBUNTU = {"22.04": (2, 35), "24.04": (2, 39)}
# These words go before a server's command, and stop a server whose key variable is not set.
_KEY_VARIABLE_GUARD = [
    "/bin/sh",
    "-c",
    f': "${{{apikeys.API_KEY_VARIABLE}:?is needed, since the server listens beyond loopback}}"; exec "$0" "$@"',
]
# This command gives a system unit's user a key file, in a folder that only that user can read.
_WRITE_KEY_FILE = ["/bin/sh", "-c", 'printf %s "$API_KEY_FILE_CONTENT" > "$RUNTIME_DIRECTORY/api-keys"']
# This stands for that key file in a command until the command has been quoted, which would escape the $.
_KEY_FILE_PLACEHOLDER = "/%t/api-keys"

_Variables = dict[str, object]
# Gives the text of a setting that may hold a masked secret, either with the mask or with the secret itself.
_ShowSetting = Callable[[str], str]


def render_deployment(
    deployment: deployment_spec.Deployment,
    kinds: Sequence[str],
    overrides: Path | None,
    secret_files: deployment_spec.SecretFiles,
    *,
    profiles: Mapping[str, deployment_spec.Deployment] | None = None,
    timer: UpdateTimer | None = None,
) -> dict[str, DeploymentFile]:
    """Return the files for these kinds of deployment by name, and add to `secret_files` the files they refer to.

    `overrides` is a folder with the user's own templates. With `profiles`, one of which is `deployment`,
    llama-swap gets an entry for each profile. With `timer`, the units that run `update` are included.
    """
    file_names = _choose_templates(deployment, kinds, has_timer=timer is not None)
    swap_entries = llama_swap.make_entries(deployment, profiles or {}) if "llama-swap" in kinds else []
    swap_keys = llama_swap.collect_api_keys(swap_entries)
    public_variables: _Variables = {
        "base_image": _choose_docker_base(deployment.manifest.requires) if "docker" in kinds else None,
        "llama_swap_args": llama_swap.make_arguments(deployment, swap_entries),
    }
    proxied_entries = [_prepare_swap_entry(entry, secret_files) for entry in swap_entries]
    standalone = secret_files.move_keys_to_file(deployment, ".keys")
    if "systemd.service" in file_names:
        public_variables |= _server_unit_variables(standalone, secret_files)
    if timer:
        public_variables |= _update_unit_variables(timer, deployment.unit, secret_files)

    def render_template(template: str, show: _ShowSetting) -> str:
        is_for_llama_swap = template in TEMPLATES_BY_KIND["llama-swap"]
        described = proxied_entries[0].deployment if is_for_llama_swap else standalone
        variables = _service_variables(described, show) | public_variables
        variables["api_keys"] = [show(key) for key in swap_keys]
        variables["entries"] = [_swap_entry_variables(entry, show) for entry in proxied_entries]
        if timer:
            variables |= _timer_variables(timer, deployment.unit, show)
        return templating.render_template(template, variables, filters=quoting.FILTERS, overrides=overrides)

    files = {}
    for template, name_pattern in file_names.items():
        # A file holds a secret if revealing the secrets changes it.
        masked_content = render_template(template, str)
        content = render_template(template, vault.unmask)
        file_name = name_pattern.format(name=deployment.unit.name)
        files[file_name] = DeploymentFile(content, holds_secret=content != masked_content)
    return files


def _choose_templates(
    deployment: deployment_spec.Deployment, kinds: Sequence[str], *, has_timer: bool
) -> dict[str, str]:
    """Return the templates to render, each with the pattern of its file's name."""
    file_names: dict[str, str] = {}
    for kind in kinds:
        file_names.update(TEMPLATES_BY_KIND[kind])
    if has_timer:
        _require_updatable(deployment, file_names)
        file_names["update.service"] = "{name}-update.service"
        file_names["update.timer"] = "{name}-update.timer"
        if deployment.unit.run_as:
            file_names["update.sudoers"] = "{name}-update.sudoers"
    return file_names


def _require_updatable(deployment: deployment_spec.Deployment, templates: Container[str]) -> None:
    """Raise `UsageError` unless `update` will be able to restart the service and to check it."""
    if "systemd.service" not in templates:
        raise UsageError(
            "--update-from restarts a systemd unit.",
            "Add --kind systemd or --kind wsl.",
            id="update-timer-needs-systemd",
        )
    if all(host.endswith(".sock") for host in deployment.service.listener.hosts):
        raise UsageError(
            "An update checks the server over TCP.", "Add an address to --host.", id="update-timer-needs-tcp"
        )


def _prepare_swap_entry(entry: LlamaSwapEntry, secret_files: deployment_spec.SecretFiles) -> LlamaSwapEntry:
    """Return an entry whose server runs behind llama-swap, and has its API keys in a file of its own."""
    proxied = llama_swap.put_behind_proxy(entry.deployment)
    return replace(entry, deployment=secret_files.move_keys_to_file(proxied, f"-entry-{entry.name}.keys"))


def _service_variables(deployment: deployment_spec.Deployment, show: _ShowSetting) -> _Variables:
    """Return the template variables that describe one server."""
    service = deployment.service
    system_libraries = deployment.manifest.requires.libraries
    needs_key_variable = bool(apikeys.inline_keys(service.flags)) and not service.listener.is_local
    return {
        **asdict(deployment.unit),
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
        "key_guard": _KEY_VARIABLE_GUARD if needs_key_variable else [],
        "key_file_check": deployment.key_file_check,
        "packages": [
            package for library, package in _PACKAGE_OF_LIBRARY.items() if library in system_libraries
        ],
    }


def _swap_entry_variables(entry: LlamaSwapEntry, show: _ShowSetting) -> _Variables:
    """Return the template variables that describe one of llama-swap's entries."""
    return _service_variables(entry.deployment, show) | {"name": entry.name, "aliases": entry.aliases}


def _server_unit_variables(
    deployment: deployment_spec.Deployment, secret_files: deployment_spec.SecretFiles
) -> _Variables:
    """Return the template variables of the server's unit. Its secrets go to `secret_files` instead."""
    command = list(deployment.service.command)
    if deployment.needs_gpu:
        command = [*cuda_runtime.GPU_GUARD, *command]
    env = deployment.service.env
    command_before_start = deployment.key_file_check
    key_file = secret_files.path_for(".keys")
    # The user of a system unit can't read the key file in the prefix, so the unit writes its own.
    writes_key_file = key_file in secret_files.contents and deployment.unit.run_as is not None
    if writes_key_file:
        command = [_KEY_FILE_PLACEHOLDER if word == str(key_file) else word for word in command]
        env = env | {"API_KEY_FILE_CONTENT": vault.mask(secret_files.contents[key_file])}
        command_before_start = _WRITE_KEY_FILE
    settings = unit_secrets.separate_secrets(command, env)
    quoted_placeholder = quoting.quote_systemd_exec(_KEY_FILE_PLACEHOLDER)
    exec_start = [
        line.replace(quoted_placeholder, "${RUNTIME_DIRECTORY}/api-keys") for line in settings.exec_start
    ]
    environment_file = secret_files.add(".env", settings.environment_file)
    return {
        "exec_start": exec_start,
        "exec_start_pre": command_before_start,
        "public_env": settings.public_env,
        "environment_file": environment_file,
        "writes_key_file": writes_key_file,
    }


def _update_unit_variables(
    timer: UpdateTimer, unit: deployment_spec.ServiceNames, secret_files: deployment_spec.SecretFiles
) -> _Variables:
    """Return the template variables of the unit that runs `update`. Its secrets go to `secret_files` instead."""
    command = timer.make_command(unit.name, is_system=unit.run_as is not None)
    deployment_spec.require_printable((*command, *timer.env.values()))
    settings = unit_secrets.separate_secrets(command, timer.env)
    environment_file = secret_files.add("-update.env", settings.environment_file)
    return {
        "update_exec_start": settings.exec_start,
        "update_public_env": settings.public_env,
        "update_environment_file": environment_file,
    }


def _timer_variables(
    timer: UpdateTimer, unit: deployment_spec.ServiceNames, show: _ShowSetting
) -> _Variables:
    """Return the template variables with the timer's schedule, and its whole command and environment."""
    command = timer.make_command(unit.name, is_system=unit.run_as is not None)
    return {
        "update_command": [show(word) for word in command],
        "update_env": {name: show(value) for name, value in timer.env.items()},
        "schedule": timer.schedule,
    }


def _choose_docker_base(requires: MachineRequirements) -> str:
    """Return the base image for the Dockerfile, and warn if its glibc is too old for the build."""
    if requires.cuda:
        major, minor = map(int, requires.cuda.split(".")[:2])
        ubuntu = "24.04" if (major, minor) >= (12, 6) else "22.04"
        base_image = f"nvidia/cuda:{major}.{minor}.0-runtime-ubuntu{ubuntu}"
    else:
        ubuntu = "24.04"
        base_image = f"ubuntu:{ubuntu}"
    if requires.glibc and tuple(map(int, requires.glibc.split("."))) > _GLIBC_OF_UBUNTU[ubuntu]:
        events.warn(
            f"The build needs glibc {requires.glibc}, which Ubuntu {ubuntu} lacks: set the Dockerfile's BASE."
        )
    return base_image
