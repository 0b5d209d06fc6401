"""A container that runs a server, and what its paths, ports and GPUs are on the machine itself."""

import posixpath
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from buildtool.adopt import variables
from buildtool.adopt.launch_files import LaunchFiles, resolve_path
from buildtool.adopt.recipe_skeleton import RecipeSkeleton, make_absolute
from buildtool.adopt.shell_interpreter import ShellCommand
from buildtool.recipe.serverflags import ServerFlags

ENGINES = ("docker", "podman", "nerdctl")
# The value of `docker run -p`: [[HOST:]PORT:]INNER[/tcp].
_PORT_MAPPING = re.compile(
    r"(?:(?P<host>.+):(?=[^:]*:[^:]*$))?(?:(?P<port>[^:]*):)?(?P<inner>[^:/]+)(?:/tcp)?"
)
_USUAL_PORTS = ("8080", "9931")
_LLAMA_CPP_IMAGE = re.compile(r"(?:.*/)?llama\.cpp:(?P<flavor>server|full)[\w.-]*(?:@.*)?")
# Every other option of `docker run` takes a value.
_RUN_SWITCH = re.compile(
    r"-[ditPq]+|--(rm|detach|interactive|tty|init|privileged|read-only|publish-all|replace|quiet|no-healthcheck"
    r"|oom-kill-disable|sig-proxy|rmi|no-hosts|env-host)"
)
_LONG_RUN_OPTIONS = {
    "-e": "--env",
    "-p": "--publish",
    "-v": "--volume",
    "-w": "--workdir",
    "--net": "--network",
}
_UNIMPORTANT_RUN_OPTIONS = ("--name", "--restart", "--runtime", "--pull", "--label", "-l", "--log-driver")


@dataclass
class Container:
    """What an image, `docker run` or a Compose service says about a container."""

    image: str
    entrypoint: list[str] | None = None  # None if it is that of an image that we don't know
    command: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    folder: str = "/"
    # Each path inside, with the path on this machine or the URL that it comes from.
    mounts: dict[str, str] = field(default_factory=dict)
    ports: list[str] = field(default_factory=list)  # each as `docker run -p` takes it
    uses_host_network: bool = False
    gpus: list[str] = field(default_factory=list)  # empty for all

    @classmethod
    def of_image(cls, image: str) -> "Container":
        """Return the container of an image from a registry. Only llama.cpp's own images are known."""
        known_image = _LLAMA_CPP_IMAGE.fullmatch(image)
        if not known_image:
            return cls(image)
        if known_image["flavor"] == "full":
            return cls(image, ["/app/tools.sh"], folder="/app")
        return cls(image, ["/app/llama-server"], env={"LLAMA_ARG_HOST": "0.0.0.0"}, folder="/app")

    @property
    def release_tag(self) -> str | None:
        """The tag of llama.cpp that the image was built from, if the image's own tag ends in it."""
        tag = re.search(r"-(b[0-9]+|v[0-9]+\.[0-9.]+)(@.*)?$", self.image)
        return tag[1] if tag and re.search(r"(ggml-org|ggerganov)/llama\.cpp:", self.image) else None

    def set_entrypoint(self, words: list[str]) -> None:
        """Replace the entry point. As in Docker, that also drops the image's command."""
        self.entrypoint = words
        self.command = []

    def start_command(self) -> ShellCommand:
        """Return the command that the container runs."""
        words = [*(self.entrypoint or []), *self.command]
        if words[:1] == ["/app/tools.sh"] and words[1:2] in (["--server"], ["-s"]):
            words = ["/app/llama-server", *words[2:]]
        # The flags are for an entry point that we don't know, so the image's name stands for it.
        if self.entrypoint is None and (not words or words[0].startswith("-")):
            words.insert(0, self.image)
        return ShellCommand(tuple(words), self.env, Path(self.folder))

    def add_mount(self, source: str, target: str, folder: Path) -> None:
        """Record a bind mount whose `source` starts at `folder`. A named volume is no path, and is skipped."""
        if source.startswith(("/", ".", "~", "$")):
            self.mounts[posixpath.normpath(target)] = make_absolute(source, folder)

    def add_volume(self, volume: str, folder: Path) -> None:
        """Record a volume that is written as SOURCE:TARGET[:OPTIONS]."""
        source, *other_parts = volume.split(":")
        if other_parts:
            self.add_mount(source, other_parts[0], folder)

    def find_on_host(self, path: str) -> str | None:
        """Return the path on this machine, or the URL, that a path inside comes from. Return None if unknown."""
        inner_path = PurePosixPath(path)
        for target in (inner_path, *inner_path.parents):
            if source := self.mounts.get(str(target)):
                return source if target == inner_path else f"{source}/{inner_path.relative_to(target)}"
        return None

    def translate_to_host(self, flags: ServerFlags, skeleton: RecipeSkeleton) -> ServerFlags:
        """Return the settings that give the same server without the container. Their paths must be absolute."""

        def translate_path(path: str) -> str:
            host_path = self.find_on_host(path)
            if host_path is None:
                skeleton.note_not_carried(
                    f"where {path} in the container is on this machine: correct that path"
                )
            return host_path or path

        flags = flags.with_changed_paths(translate_path)
        return self._with_visible_gpus(self._with_published_address(flags, skeleton))

    def _with_visible_gpus(self, flags: ServerFlags) -> ServerFlags:
        """Return the settings with the variables that choose the same cards as the container is given."""
        gpus = self.gpus or self.env.get("NVIDIA_VISIBLE_DEVICES", "all").split(",")
        if gpus in (["all"], ["void"], [""]):
            return flags
        # Inside, CUDA_VISIBLE_DEVICES counts only the container's cards.
        inner_numbers = flags.env.get("CUDA_VISIBLE_DEVICES", "").split(",")
        if all(number.isdecimal() and int(number) < len(gpus) for number in inner_numbers):
            gpus = [gpus[int(number)] for number in inner_numbers]
        # Docker numbers the cards as nvidia-smi does.
        return flags.with_added(
            env={"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": ",".join(gpus)}
        )

    def _with_published_address(self, flags: ServerFlags, skeleton: RecipeSkeleton) -> ServerFlags:
        """Return the settings with the address at which the container is reached.

        Inside a container, --host 0.0.0.0 opens the server only as far as its port is published.
        """
        if self.uses_host_network:
            return flags
        is_open_inside = flags.value("--host") not in (None, "127.0.0.1", "localhost")
        published = self._find_port_mapping(flags.value("--port"))
        if published is None:
            if is_open_inside:
                skeleton.note_assumed(
                    "the server listens on 127.0.0.1, since its container publishes no port"
                )
            return flags.without("--host")
        address_args = ["--port", published["port"]] if published["port"] else []
        if is_open_inside:
            address_args += ["--host", (published["host"] or "0.0.0.0").strip("[]")]
        return flags.overridden_by(ServerFlags.parse(address_args))

    def _find_port_mapping(self, inner_port: str | None) -> re.Match[str] | None:
        """Return the mapping that publishes the server's port. If that port is not known, any mapping counts."""
        mappings = []
        for mapping in filter(None, map(_PORT_MAPPING.fullmatch, self.ports)):
            # A mapping that is one unknown variable may name any address, so it counts as none.
            if mapping["port"] is not None or mapping["inner"].isdecimal():
                mappings.append(mapping)
        wanted_ports = (inner_port,) if inner_port else _USUAL_PORTS
        exact_mappings = [mapping for mapping in mappings if mapping["inner"] in wanted_ports]
        return next(iter(exact_mappings if inner_port else exact_mappings + mappings), None)


def read_docker_run(
    arguments: Sequence[str],
    command: ShellCommand,
    files: LaunchFiles,
    open_image: Callable[[str], Container],
    skeleton: RecipeSkeleton,
) -> Container:
    """Return the container that `docker run` starts. `arguments` are the words of `command` after `run`."""
    remaining = list(arguments)
    options = []
    while remaining and remaining[0].startswith("-"):
        word = remaining.pop(0)
        # Short options may share a word with each other and with a value, as in -dp80:80.
        if short_option := re.fullmatch(r"-[ditPq]*([a-ce-hj-pr-su-z])=?(.*)", word, re.DOTALL):
            word = f"-{short_option[1]}={short_option[2]}" if short_option[2] else f"-{short_option[1]}"
        name, has_value, value = word.partition("=")
        if not _RUN_SWITCH.fullmatch(name):
            if not has_value and remaining:
                value = remaining.pop(0)
            options.append((_LONG_RUN_OPTIONS.get(name, name), value))
    container = open_image(remaining.pop(0) if remaining else "")

    # --env overrules --env-file, wherever it stands.
    for name, value in sorted(options, key=lambda option: option[0] != "--env-file"):
        if not _apply_run_option(container, name, value, command, files):
            subject = f"the variables in {value}, which can't be read" if name == "--env-file" else name
            skeleton.note_not_carried(f"of the container's options, {subject}")
    container.command = remaining or container.command
    return container


def _apply_run_option(
    container: Container, name: str, value: str, command: ShellCommand, files: LaunchFiles
) -> bool:
    """Change the container as an option of `docker run` does, and return whether that was possible."""
    match name:
        case "--env":
            variable, has_value, variable_value = value.partition("=")
            inherited_value = command.env.get(variable, f"${{{variable}}}")
            container.env[variable] = variable_value if has_value else inherited_value
        case "--env-file":
            env_file = files.find(resolve_path(value, command.folder))
            if not env_file:
                return False
            container.env |= variables.parse_docker_env_file(env_file.text)
        case "--volume":
            container.add_volume(value, command.folder)
        case "--mount":
            parts = dict(re.findall(r"(\w+)=([^,]*)", value))
            target = parts.get("target") or parts.get("dst") or parts.get("destination", "")
            container.add_mount(parts.get("source") or parts.get("src", ""), target, command.folder)
        case "--publish":
            container.ports.append(value)
        case "--network":
            container.uses_host_network = value == "host"
        case "--workdir":
            container.folder = value
        case "--entrypoint":
            container.set_entrypoint([value] if value else [])
        case "--gpus" if "device=" in value:
            container.gpus = value.strip("\"'").partition("device=")[2].split(",")
        case "--device" if value.startswith("nvidia.com/gpu="):
            container.gpus.append(value.partition("=")[2])
        case _:
            return name in _UNIMPORTANT_RUN_OPTIONS or (name, value) == ("--gpus", "all")
    return True
