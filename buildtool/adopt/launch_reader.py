"""Following launch files to the servers that they start: a unit may run a script, and that a container."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path, PurePath

from buildtool.adopt import (
    build_commands,
    compose_file,
    containers,
    dockerfile,
    git_commands,
    llama_swap_file,
    router_presets,
    shell_interpreter,
    shell_lexer,
    systemd_unit,
    variables,
)
from buildtool.adopt.command_words import (
    find_binary,
    option_values,
    require_plain_punctuation,
    without_wrappers,
)
from buildtool.adopt.compose_file import ComposeCall
from buildtool.adopt.containers import Container
from buildtool.adopt.dockerfile import BuildStage
from buildtool.adopt.launch_files import LaunchFile, LaunchFiles, LaunchFormat, detect_format, resolve_path
from buildtool.adopt.profile_making import MODEL_FLAGS
from buildtool.adopt.recipe_skeleton import RecipeSkeleton, make_absolute
from buildtool.adopt.server_launch import (
    SERVER_VARIABLE,
    ServerCommand,
    ServerLaunch,
    ServiceUnit,
    find_server_command,
)
from buildtool.adopt.shell_interpreter import ScriptRoute, ScriptStart, ShellCommand
from buildtool.adopt.shell_parser import ASSIGNMENT
from buildtool.errors import UsageError
from buildtool.recipe.router_presets import is_router
from buildtool.recipe.serverflags import ServerFlags, ServerSetting

# These change nothing that a recipe holds.
_IGNORED_PROGRAMS = (
    "echo",
    "printf",
    "mkdir",
    "[",
    "[[",
    "test",
    "true",
    ":",
    "tee",
    "sleep",
    "wait",
    "trap",
    "which",
)
# These may name llama-server without starting it.
_FILE_TOOLS = (
    *("cp", "mv", "ln", "install", "chmod", "chown", "rm", "ls", "strip", "ldd", "find", "tar", "grep"),
    *("pkill", "killall", "pgrep", "pidof", "type", "systemctl", "journalctl"),
)
_SHELLS = ("sh", "bash", "dash", "zsh", "ash")
# These take a whole command line as one word.
_COMMAND_RUNNERS = ("eval", "tmux", "screen", "su", "runuser")
# Only the last alternative is captured. The others skip comments and quotes.
_WORD_WITH_BRACKETS = re.compile(
    r"""(?<!\S)(?:#.*|'[^']*'|"(?:\\.|[^"\\])*"|(?=[^\s'"$]*[(|;])([^\s'"$]+)(?!\S))"""
)
_MAX_NESTING = 12
_MAX_COMMANDS = 50_000
# The stand-in for the program of an input that has only flags or variables.
_UNNAMED_SERVER = "${SERVER}/llama-server"


@dataclass(frozen=True)
class _Surroundings:
    """What the files that lead to a command say about it."""

    name: str = "default"  # for the profile
    unit: ServiceUnit | None = None
    container: Container | None = None
    swap_keys: tuple[str, ...] = ()  # the API keys of the llama-swap that runs it
    nesting: int = 0

    def locate(self, path: Path) -> Path:
        """Return the path on this machine for a path that the command names."""
        if self.container is None:
            return path
        # No file of this machine stands for one that only the image has.
        return resolve_path(self.container.find_on_host(str(path)) or f"/dev/null/{path.name}", Path())


def read_launch_files(files: LaunchFiles, route: ScriptRoute) -> RecipeSkeleton:
    """Return what the files that the user named amount to, if their scripts take this route."""
    reader = _LaunchReader(files, route)
    compose_files = [file for file in files.starting_files if detect_format(file) == LaunchFormat.COMPOSE]
    for file in files.starting_files:
        earlier_source = reader.skeleton.source
        reader.skeleton.source = {}
        if file not in compose_files:
            reader.read_file(file)
        elif file == compose_files[0]:
            reader.read_compose_project(ComposeCall(compose_files), _Surroundings())
        reader.skeleton.add_source(earlier_source, file.name)
    return reader.skeleton


class _LaunchReader:
    """Reads files and commands into one skeleton, and follows each to the files that it refers to."""

    def __init__(self, files: LaunchFiles, route: ScriptRoute) -> None:
        self.skeleton = RecipeSkeleton()
        self._files = files
        self._route = route
        self._git = git_commands.GitCommandReader(self.skeleton)
        self._command_count = 0

    def read_file(self, file: LaunchFile) -> None:
        """Read a file that nothing else refers to, by the rules of its own format."""
        outside = _Surroundings()
        match detect_format(file):
            case LaunchFormat.SYSTEMD_UNIT:
                parsed = systemd_unit.read_unit(file, self._files, self.skeleton)
                for command in parsed.commands:
                    self._read_command(command, replace(outside, unit=parsed.unit))
            case LaunchFormat.DOCKERFILE:
                stage = dockerfile.read_dockerfile(file, file.folder, {})
                self._read_image_build(stage, outside)
                self._read_container(stage.container, outside)
            case LaunchFormat.LLAMA_SWAP:
                self._read_llama_swap(file, ShellCommand((), {}, file.folder), outside)
            case LaunchFormat.PRESETS:
                launch = ServerLaunch("default", ServerFlags(), folder=file.folder)
                self._add_router_models(launch, file, outside)
            case LaunchFormat.VARIABLES:
                env = variables.parse_compose_env_file(file.text, {})
                self._read_command(ShellCommand((_UNNAMED_SERVER,), env, file.folder), outside)
            case LaunchFormat.FLAGS:
                # No shell reads this file, so a pattern such as (up|down) needs no quotes.
                flags = _WORD_WITH_BRACKETS.sub(
                    lambda word: f"'{word[1]}'" if word[1] else word[0], file.text
                )
                # The script's reader takes a line that starts with a flag as part of the command before it.
                script = replace(file, text=f"'{_UNNAMED_SERVER}' {flags}")
                self._read_script(script, ScriptStart(file.folder, {}), outside)
            case _:
                self._read_script(file, ScriptStart(file.folder, {}, str(file.path or "sh")), outside)

    def _read_script(self, script: LaunchFile, start: ScriptStart, around: _Surroundings) -> None:
        start = replace(start, locate=around.locate, note_assumed=self.skeleton.note_assumed)
        if around.unit is None and around.container is None:
            start = replace(start, inherited_names={name for name, value in os.environ.items() if value})
        for command in shell_interpreter.list_commands(script, start, self._route, self._files):
            self._read_command(command, around)
        for token in shell_lexer.tokenize(script.text):
            if token.kind == "document" and re.search(r"llama-server|\.gguf", token.text):
                self.skeleton.note_not_carried(
                    f"the text that {script.name} writes from line {token.line} on: if that starts the server, "
                    "give the file that it makes"
                )

    def _read_command(self, command: ShellCommand, around: _Surroundings) -> None:
        """Add to the skeleton what a command builds or starts, or else note that it is not carried over."""
        around = replace(around, nesting=around.nesting + 1)
        self._command_count += 1
        if around.nesting > _MAX_NESTING or self._command_count > _MAX_COMMANDS:
            raise UsageError(
                f"The files start each other past the limit of {_MAX_NESTING} levels or {_MAX_COMMANDS:,} commands.",
                "Give the file that starts the server itself.",
                id="script-too-long",
            )
        command = without_wrappers(command)
        if (
            not command.words
            or command.words[0] in _IGNORED_PROGRAMS
            or command.words[0].startswith("((")
            or command.words[:2] == ("command", "-v")
        ):
            return
        program = PurePath(command.words[0]).name
        if program in build_commands.PROGRAMS and self._git.is_in_other_project(command.folder):
            return
        is_read = program not in _FILE_TOOLS and (
            self._git.read_command(command, around.locate)
            or build_commands.read_build_command(command, around.locate, self.skeleton)
            or self._read_container_command(command, around)
            or self._read_script_call(command, around)
            or self._read_llama_swap_call(command, around)
            or self._read_server_call(command, around)
        )
        if not is_read and not _record_download(command, around.container):
            subject = " ".join(command.words[:2]) if program in ("source", ".", "cd") else program
            self.skeleton.note_not_carried(f"the command {subject}")

    def _read_script_call(self, command: ShellCommand, around: _Surroundings) -> bool:
        """Follow a command that runs a script or a command line, and return whether it is one."""
        program, *words = command.words
        is_shell = PurePath(program).name in _SHELLS
        operands = [word for word in words if not word.startswith("-")]
        start = ScriptStart(command.folder, command.env, arguments=())
        if is_shell and operands and re.fullmatch(r"-[a-z]*c[a-z]*", words[words.index(operands[0]) - 1]):
            # The first word after the command line becomes $0.
            start = replace(start, arguments=words[words.index(operands[0]) + 2 :])
            self._read_script(LaunchFile(f"{PurePath(program).name} -c", operands[0]), start, around)
            return True
        if program in _COMMAND_RUNNERS:
            lines = [" ".join(words)] if program == "eval" else [word for word in words if " -" in word]
            for line in lines:
                self._read_script(LaunchFile(program, line), start, around)
            return bool(lines)

        if is_shell and operands:
            program, *words = words[words.index(operands[0]) :]
        path = resolve_path(program, command.folder)
        script = self._files.find_script(around.locate(path))
        if script is None and around.container and "/" not in program:
            script = self._files.find_script(around.locate(Path("/usr/local/bin", program)))
        if script is None and program.endswith(".sh"):
            self.skeleton.note_not_carried(f"the script {path}, which was not found: give it too")
            return True
        if script:
            self._read_script(script, replace(start, path=str(path), arguments=words), around)
        return script is not None

    def _read_container_command(self, command: ShellCommand, around: _Surroundings) -> bool:
        """Follow `docker run` or `docker compose up`, and return whether the command is one of them."""
        engine, *words = command.words
        engine = PurePath(engine).name
        if engine.removesuffix("-compose") not in containers.ENGINES:
            return False
        if "run" in words[:2] and "compose" not in words[:1]:
            container = containers.read_docker_run(
                words[words.index("run") + 1 :], command, self._files, self._open_image, self.skeleton
            )
            self._read_container(container, around)
        elif "up" in words:
            self._read_compose_up(command, around)
        else:
            self.skeleton.note_not_carried(f"the command {' '.join([engine, *words[:1]])}")
        return True

    def _read_compose_up(self, command: ShellCommand, around: _Surroundings) -> None:
        """Follow `docker compose up` to its files, with the variables that the command gives them."""
        words = command.words

        def find_files(*options: str) -> list[LaunchFile | None]:
            paths = option_values(words, *options)
            return [self._files.find(resolve_path(path, command.folder)) for path in paths]

        compose_files = find_files("-f", "--file") or [
            compose_file.find_default_file(command.folder, self._files)
        ]
        env_files = find_files("--env-file")
        if not all(compose_files + env_files):
            self.skeleton.note_not_carried("a file of docker compose, which was not found: give it too")
            return
        values_of_options = option_values(words, "--pull", "--scale", "--timeout", "-t", "--wait-timeout")
        operands = [word for word in words[words.index("up") + 1 :] if not word.startswith("-")]
        call = ComposeCall(
            files=list(filter(None, compose_files)),
            env_files=list(filter(None, env_files)),
            env=command.env,
            service_names=[word for word in operands if word not in values_of_options],
        )
        self.read_compose_project(call, around)

    def _open_image(self, image: str) -> Container:
        """Return the container of an image. For one that we don't know, a Dockerfile that the user named stands in."""
        container = Container.of_image(image)
        named_files = self._files.named_files
        dockerfiles = [file for file in named_files if detect_format(file) == LaunchFormat.DOCKERFILE]
        if container.entrypoint is not None or len(dockerfiles) != 1:
            return container
        (file,) = dockerfiles
        self._files.mark_as_referenced(file)
        self.skeleton.note_assumed(f"{file.name} builds the image {image}")
        stage = dockerfile.read_dockerfile(file, file.folder, {})
        self._read_image_build(stage, _Surroundings())
        return stage.container

    def read_compose_project(self, call: ComposeCall, around: _Surroundings) -> None:
        """Read the services that a call starts. A service that starts no server is only named."""
        for service in compose_file.read_services(call, self._files, self.skeleton):
            if call.service_names and service.name not in call.service_names:
                continue
            # A service is read apart first, so that the details of a database or a proxy stay out of the recipe.
            trial = _LaunchReader(self._files, self._route)
            trial._read_container(service.stage.container, around)
            description = (
                f"{service.stage.container.image} {service.stage.container.start_command().words[:1]}"
            )
            if not trial.skeleton.launches and not re.search(r"llama[.-]?(cpp|server|swap)", description):
                self.skeleton.note_not_carried(
                    f"the service {service.name}, which doesn't start llama-server"
                )
                continue
            for omission in service.omissions:
                self.skeleton.note_not_carried(omission)
            self._read_image_build(service.stage, around)
            self._read_container(service.stage.container, replace(around, name=service.name))

    def _read_image_build(self, stage: BuildStage, around: _Surroundings) -> None:
        """Read the RUN instructions that make an image."""
        for command, container in stage.steps:
            self._read_command(command, replace(around, container=container))

    def _read_container(self, container: Container, around: _Surroundings) -> None:
        if container.release_tag and not self.skeleton.source:
            self.skeleton.source["tag"] = container.release_tag
        self._read_command(container.start_command(), replace(around, container=container))

    def _read_llama_swap_call(self, command: ShellCommand, around: _Surroundings) -> bool:
        """Follow a command that starts llama-swap to its file, and return whether it is one."""
        if not PurePath(command.words[0]).name.startswith("llama-swap"):
            return False
        default_path = "/app/config.yaml" if around.container else "config.yaml"
        path = [default_path, *option_values(command.words, "-config", "--config")][-1]
        if file := self._files.find(around.locate(resolve_path(path, command.folder))):
            self._read_llama_swap(file, command, around)
        else:
            self.skeleton.note_not_carried(f"llama-swap's file {path}, which was not found: give it too")
        return True

    def _read_llama_swap(self, file: LaunchFile, swap_command: ShellCommand, around: _Surroundings) -> None:
        """Read the command of each model in a llama-swap file."""
        configuration = llama_swap_file.read_configuration(file, swap_command.folder, self.skeleton)
        if around.container:
            # The published ports lead to llama-swap, and not to its servers.
            around = replace(around, container=replace(around.container, ports=[]))
        for name, command in configuration.commands.items():
            launch_count = len(self.skeleton.launches)
            model_around = replace(around, name=name, swap_keys=tuple(configuration.api_keys))
            self._read_command(replace(command, env=swap_command.env | command.env), model_around)
            if len(self.skeleton.launches) == launch_count:
                self.skeleton.note_not_carried(f"the model {name}, which doesn't start llama-server")

    def _read_server_call(self, command: ShellCommand, around: _Surroundings) -> bool:
        """Add the launch of a command that starts a server, or of each model if it is a router."""
        server = find_server_command(command.words)
        if server is None and around.container and command.words[0] == around.container.image:
            is_configured_by_variables = bool(
                ServerFlags.parse(env=command.env).settings_of(*MODEL_FLAGS["target"])
            )
            if is_configured_by_variables:
                server = ServerCommand(
                    (), command.words[0], (), command.words[1:], is_recognised_by_flags=True
                )
        if server is None:
            return False
        require_plain_punctuation(server.args)
        if server.is_recognised_by_flags:
            self.skeleton.note_assumed(f"{server.program} is llama-server, as its settings suggest")
        env = dict(command.env)
        for word in server.leading_words:
            if assignment := ASSIGNMENT.fullmatch(word):
                env[assignment[1]] = assignment[3]
        if server.leading_words:
            self.skeleton.note_not_carried(f"{PurePath(server.leading_words[0]).name} before the server")

        own_variables = {name: value for name, value in env.items() if SERVER_VARIABLE.fullmatch(name)}
        key_args = [word for key in around.swap_keys for word in ("--api-key", key)]
        launch = ServerLaunch(
            around.name,
            ServerFlags.parse(server.args, own_variables).with_added(key_args),
            keys_checked_by="llama-swap" if around.swap_keys else "server",
            folder=command.folder,
            binary=None if around.container else find_binary(server.program, command),
            subcommand=server.subcommand,
            image=around.container.image if around.container else None,
            other_variables=ServerFlags.parse(env=env).without(*own_variables).env,
            unit=around.unit,
        )
        if not is_router(launch.flags):
            self._add_launch(launch, around)
            return True
        presets = None
        if path := launch.flags.value("--models-preset"):
            presets = self._files.find(around.locate(resolve_path(path, command.folder)))
            if presets is None:
                self.skeleton.note_not_carried(f"the presets in {path}, which was not found: give it too")
        self._add_router_models(launch, presets, around)
        return True

    def _add_router_models(
        self, router: ServerLaunch, presets: LaunchFile | None, around: _Surroundings
    ) -> None:
        """Add a launch for each model that a router offers."""
        folder_models = {}
        if models_folder := router.flags.value("--models-dir"):
            host_folder = around.locate(resolve_path(models_folder, router.folder))
            folder_models = router_presets.list_models_in_folder(host_folder, models_folder)
            if not folder_models:
                self.skeleton.note_not_carried(f"the models in {models_folder}, where none was found")
        models = router_presets.list_router_models(router.flags, presets, folder_models, self.skeleton)
        for name, flags in models.items():
            self._add_launch(replace(router, name=name, flags=flags), around)

    def _add_launch(self, launch: ServerLaunch, around: _Surroundings) -> None:
        """Add a launch, with the paths and the address that it has on this machine."""
        if not launch.flags.settings_of(*MODEL_FLAGS["target"]):
            self.skeleton.note_not_carried(_describe_launch_without_model(launch, around))
            return
        flags = launch.flags.with_changed_paths(lambda path: make_absolute(path, launch.folder))
        if around.container:
            notes = RecipeSkeleton()
            flags = around.container.translate_to_host(flags, notes)
            launch = replace(launch, assumed=tuple(notes.assumed), not_carried=tuple(notes.not_carried))
        else:
            flags = _with_absolute_paths_of_forks(flags, launch.folder)
        self.skeleton.launches.append(replace(launch, flags=flags))


def _describe_launch_without_model(launch: ServerLaunch, around: _Surroundings) -> str:
    """Return why a launch that names no model is not carried over."""
    first_word = next(iter(launch.flags.args), "-")
    if around.container and around.container.entrypoint and not first_word.startswith("-"):
        return f"the container's command {first_word}: the image's entry point, llama-server, would get it as a flag"
    subject = "a start of llama-server" if launch.name == "default" else f"the profile {launch.name}"
    return f"{subject}, which names no model: add -m FILE"


def _record_download(command: ShellCommand, container: Container | None) -> bool:
    """Record where a file of an image comes from if curl or wget fetches it, and return whether the command does."""
    urls = [word for word in command.words if re.match(r"https?://.*\.gguf", word)]
    if container is None or command.words[0] not in ("curl", "wget") or len(urls) != 1:
        return False
    output_options = ("-o", "--output") if command.words[0] == "curl" else ("-O", "--output-document")
    default_name = PurePath(urls[0].partition("?")[0]).name
    name = [default_name, *option_values(command.words, *output_options)][-1]
    container.mounts.setdefault(make_absolute(name, command.folder), urls[0])
    return True


def _with_absolute_paths_of_forks(flags: ServerFlags, folder: Path) -> ServerFlags:
    """Return the settings with the files that a fork's flags name made absolute, as far as they exist."""
    settings: list[ServerSetting] = []
    for setting in flags.settings:
        is_decided_later = any("$" in value or "~" in value for value in setting.values)
        settings += (
            [setting] if is_decided_later else ServerFlags((setting,)).with_absolute_paths(folder).settings
        )
    return ServerFlags(tuple(settings))
