"""Reading the services of a Compose project as containers, by the rules of the Compose specification."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from buildtool.adopt import dockerfile, variables
from buildtool.adopt.containers import Container
from buildtool.adopt.dockerfile import BuildStage
from buildtool.adopt.launch_files import (
    LaunchFile,
    LaunchFiles,
    invalid_file_error,
    load_yaml_map,
    resolve_path,
)
from buildtool.adopt.recipe_skeleton import RecipeSkeleton

_DEFAULT_NAMES = ("compose.yaml", "compose.yml", "docker-compose.yml", "docker-compose.yaml")
_CARRIED_KEYS = (
    *("image", "build", "command", "entrypoint", "environment", "env_file", "volumes", "ports"),
    *("working_dir", "network_mode", "deploy", "gpus", "extends"),
)
# These say how the container is supervised, which the unit of `deploy` does in its own way.
_SUPERVISION_KEYS = (
    "container_name",
    "restart",
    "healthcheck",
    "runtime",
    "logging",
    "pull_policy",
    "expose",
)
# When services are merged, these lists grow. Any other value but the environment is replaced.
_APPENDED_KEYS = ("volumes", "ports", "env_file")
_MAX_EXTENDS = 10
_COMMAND_TOKEN = re.compile(
    r"""(?P<word>(?:'[^']*'|"(?:\\.|[^"\\])*"|\\.|\$\([^()]*\)|[^\s'"\\;&|<>()])++)|\S""", re.DOTALL
)
_QUOTED_PIECE = re.compile(
    r"""'(?P<single>[^']*)'|"(?P<double>(?:\\.|[^"\\])*)"|(?P<escape>\\.)""", re.DOTALL
)
_Service = dict[str, Any]


@dataclass(frozen=True)
class ComposeCall:
    """What `docker compose up` is given."""

    files: Sequence[LaunchFile]
    env_files: Sequence[LaunchFile] = ()  # in place of the file .env
    env: Mapping[str, str] = field(default_factory=dict)
    service_names: Sequence[str] = ()  # empty for all


@dataclass(frozen=True)
class ComposeService:
    """A service with its image, and the keys that are not carried over."""

    name: str
    stage: BuildStage
    omissions: list[str]


def find_default_file(folder: Path, files: LaunchFiles) -> LaunchFile | None:
    """Return the file that `docker compose` reads in a folder if it is given none."""
    return next(filter(None, (files.find(folder / name) for name in _DEFAULT_NAMES)), None)


def read_services(call: ComposeCall, files: LaunchFiles, skeleton: RecipeSkeleton) -> list[ComposeService]:
    """Return the services of a project. Later files override earlier ones, as with `docker compose -f A -f B`."""
    compose_files = call.files
    first_file = compose_files[0]
    if len(compose_files) == 1 and first_file.name in _DEFAULT_NAMES:
        override = files.find(first_file.folder / first_file.name.replace(".y", ".override.y"))
        compose_files = [first_file, override] if override else compose_files
    project = _ComposeProject(call, files)
    try:
        services: dict[str, _Service] = {}
        for file in compose_files:
            document = _load(file)
            if "include" in document:
                skeleton.note_not_carried(f"the files that {file.name} includes: give them too")
            for name in document["services"]:
                services[name] = _merge(services.get(name, {}), project.extended_service(file, name))
        return [project.read_service(name, service) for name, service in services.items()]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        problem = f"a service has a missing or misshapen value ({error})"
        raise invalid_file_error(first_file, "Compose file", problem, "invalid-compose-file") from error


def _load(file: LaunchFile) -> dict[str, Any]:
    return load_yaml_map(file, "Compose file", "invalid-compose-file")


def _unquote(piece: re.Match[str]) -> str:
    """Return a quoted or escaped piece of a word. Unlike a shell, Compose drops every backslash in double quotes."""
    if piece["single"] is not None:
        return piece["single"]
    return re.sub(r"(?s)\\(.)", r"\1", piece["double"] or piece["escape"] or "")


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def _as_map(value: Any) -> dict[str, str | None]:
    """Return variables that are written as a map, or as a list of NAME=VALUE. A name alone has the value None."""
    if not isinstance(value, list):
        return dict(value or {})
    assignments = [item.partition("=") for item in value]
    return {name: item_value if has_value else None for name, has_value, item_value in assignments}


def _merge(base: _Service, override: _Service) -> _Service:
    """Return a service with another laid over it."""
    merged = base | override
    merged["environment"] = _as_map(base.get("environment")) | _as_map(override.get("environment"))
    for key in _APPENDED_KEYS:
        merged[key] = _as_list(base.get(key)) + _as_list(override.get(key))
    return merged


class _ComposeProject:
    """The folder and the variables that all the services of a project share."""

    def __init__(self, call: ComposeCall, files: LaunchFiles) -> None:
        self._folder = call.files[0].folder
        self._files = files
        # The shell overrules the file .env. Its variables stay references, which the recipe fills in when loaded.
        shell_variables = {name: f"${{{name}}}" for name in os.environ}
        shell_variables |= {**call.env, "PWD": str(self._folder)}
        env_files = call.env_files or filter(None, [files.find(self._folder / ".env")])
        env_text = "\n".join(file.text for file in env_files)
        self._variables = variables.parse_compose_env_file(env_text, shell_variables) | shell_variables

    def _fill(self, value: str) -> str:
        if not isinstance(value, str):
            raise TypeError("text is expected")
        return variables.interpolate(value, self._variables)

    def _fill_map(self, value: Any) -> dict[str, str]:
        """Return variables with their values filled in. A name alone is passed on if the project has it."""
        values = {}
        for name, item in _as_map(value).items():
            values[name] = self._fill(f"${{{name}}}" if item is None else item)
        return values

    def extended_service(self, file: LaunchFile, name: str, depth: int = 0) -> _Service:
        """Return a service of a file, laid over the service that it extends."""
        service = dict(_load(file)["services"][name] or {})
        parent = service.get("extends")
        if not parent:
            return service
        if isinstance(parent, str):
            parent = {"service": parent}
        parent_file = (
            self._files.find(resolve_path(parent["file"], file.folder)) if "file" in parent else file
        )
        if parent_file is None or depth > _MAX_EXTENDS:
            raise ValueError(f"{name} extends a file that is missing, or extends itself")
        return _merge(self.extended_service(parent_file, parent["service"], depth + 1), service)

    def read_service(self, name: str, service: _Service) -> ComposeService:
        """Return the container that a service starts."""
        omissions = []
        if other_keys := [key for key in service if key not in (*_CARRIED_KEYS, *_SUPERVISION_KEYS)]:
            omissions.append(f"Compose's own settings {', '.join(other_keys)}")
        stage = self._read_image(service, omissions)
        container = stage.container

        if service.get("entrypoint") is not None:
            container.set_entrypoint(self._split_command(service["entrypoint"], omissions))
        if service.get("command") is not None:
            container.command = self._split_command(service["command"], omissions)
        container.folder = self._fill(service.get("working_dir") or container.folder)
        container.env |= self._read_env_files(service["env_file"], omissions)
        container.env |= self._fill_map(service["environment"])
        container.uses_host_network = self._fill(service.get("network_mode") or "") == "host"
        container.ports = [self._read_port(port) for port in service["ports"]]
        for volume in service["volumes"]:
            if isinstance(volume, dict):
                container.add_mount(self._fill(volume.get("source", "")), volume["target"], self._folder)
            else:
                container.add_volume(self._fill(volume), self._folder)
        reservations = ((service.get("deploy") or {}).get("resources") or {}).get("reservations") or {}
        for device in _as_list(reservations.get("devices")) + _as_list(service.get("gpus")):
            if isinstance(device, dict):
                container.gpus += map(self._fill, device.get("device_ids", []))
        return ComposeService(name, stage, omissions)

    def _read_image(self, service: _Service, omissions: list[str]) -> BuildStage:
        """Return the image that a service builds from its Dockerfile, or else the image that it names."""
        build = service.get("build")
        if isinstance(build, str):
            build = {"context": build}
        if build:
            context = resolve_path(self._fill(build.get("context", ".")), self._folder)
            path = context / self._fill(build.get("dockerfile", "Dockerfile"))
            inline_text = build.get("dockerfile_inline")
            file = (
                LaunchFile("dockerfile_inline", self._fill(inline_text))
                if inline_text
                else self._files.find(path)
            )
            if file:
                arguments = self._fill_map(build.get("args"))
                return dockerfile.read_dockerfile(file, context, arguments, build.get("target"))
            omissions.append(f"the image's {path.name}, which was not found: give it too")
        return BuildStage(Container.of_image(self._fill(service.get("image") or "the image")))

    def _split_command(self, command: str | list[str], omissions: list[str]) -> list[str]:
        """Return the words of `command` or `entrypoint`. No shell reads a string: Compose only splits it."""
        if isinstance(command, list):
            return [self._fill(word) for word in command]
        # A backslash that stands alone is left over from a shell's command line.
        text = re.sub(r"(?<=\s)\\(?=\s)", "", self._fill(command))
        words = []
        for token in _COMMAND_TOKEN.finditer(text):
            if token["word"]:
                words.append(_QUOTED_PIECE.sub(_unquote, token["word"]))
            elif token[0] in ";&|<>":
                omissions.append(f"what follows {token[0]} in the command, since Compose drops it too")
                break
            else:
                raise ValueError(f"Compose refuses a command with a bare {token[0]}")
        return words

    def _read_env_files(self, entries: list[Any], omissions: list[str]) -> dict[str, str]:
        """Return the variables of `env_file`, in which a later file overrules an earlier one."""
        env: dict[str, str] = {}
        for entry in entries:
            options = entry if isinstance(entry, dict) else {"path": entry}
            file = self._files.find(resolve_path(self._fill(options["path"]), self._folder))
            if file and options.get("format") == "raw":
                env |= variables.parse_docker_env_file(file.text)
            elif file:
                env |= variables.parse_compose_env_file(file.text, self._variables)
            elif options.get("required") != "false":
                omissions.append(f"the variables in {options['path']}, which can't be read")
        return env

    def _read_port(self, port: str | dict[str, str]) -> str:
        """Return an entry of `ports` as `docker run -p` takes it."""
        if isinstance(port, dict):
            port = f"{port.get('host_ip', '0.0.0.0')}:{port.get('published', '')}:{port['target']}"
        return self._fill(port)
