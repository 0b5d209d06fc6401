"""Reading a Dockerfile as the commands that build its image, and the container that the image starts."""

import copy
import json
import os
import posixpath
import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from buildtool.adopt import variables
from buildtool.adopt.containers import Container
from buildtool.adopt.launch_files import LaunchFile, invalid_file_error
from buildtool.adopt.shell_interpreter import ShellCommand

_WORD = re.compile(r"""(?:'[^']*'|"(?:\\.|[^"\\])*"|\$\{[^}]*\}|\\.|\S)++""")
_QUOTED_PIECE = re.compile(
    r"""'(?P<single>[^']*)'|"(?P<double>(?:\\.|[^"\\])*)"|\\(?P<escaped>.)|(?:\$\{[^}]*\}|[^'"\\])+|."""
)
_HERE_DOCUMENT = re.compile(r"""<<-?['"]?(\w+)['"]?""")
_SHELL = ["/bin/sh", "-c"]


@dataclass
class BuildStage:
    """A stage of a Dockerfile, as far as it has been read."""

    container: Container
    # The RUN instructions of this stage and of those that it uses, each with the container that it runs in.
    steps: list[tuple[ShellCommand, Container]] = field(default_factory=list)
    arguments: dict[str, str] = field(default_factory=dict)
    has_own_command: bool = False

    @property
    def variables(self) -> dict[str, str]:
        """The variables that an instruction sees. ENV overrules an ARG of the same name."""
        return self.arguments | self.container.env


def read_dockerfile(
    file: LaunchFile, context: Path, build_arguments: Mapping[str, str], target: str | None = None
) -> BuildStage:
    """Return the stage called `target`, or the last. COPY takes its files from the folder `context`."""
    reader = _DockerfileReader(context, build_arguments)
    for keyword, text in _list_instructions(file.text):
        reader.read_instruction(keyword, text)
    stage = reader.stages.get(target.lower()) if target else reader.stage
    if stage is None:
        problem = f"it has no stage {target}" if target else "it has no FROM"
        raise invalid_file_error(file, "Dockerfile", problem, "invalid-dockerfile")
    return stage


def _list_instructions(text: str) -> Iterator[tuple[str, str]]:
    """Yield the keyword and the rest of each instruction, with its lines joined and its here-document added."""
    lines = iter(text.split("\n"))
    instruction = ""
    for line in lines:
        # Comments and empty lines may stand between the lines that a backslash joins.
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        instruction += line.rstrip().removesuffix("\\")
        if line.rstrip().endswith("\\"):
            continue
        keyword, rest = [*instruction.split(maxsplit=1), ""][:2]
        instruction = ""
        if opening := _HERE_DOCUMENT.search(rest):
            body = ""
            for body_line in lines:
                if body_line.strip() == opening[1]:
                    break
                body += f"{body_line}\n"
            is_script = re.fullmatch(r"(--\S+\s+)*(\S*sh\s+)?<<\S+(\s+\S*sh)?", rest)
            rest = body if is_script else f"{rest}\n{body}{opening[1]}"
        yield keyword.upper(), rest


class _DockerfileReader:
    """Carries out the instructions of a Dockerfile on its stages."""

    def __init__(self, context: Path, build_arguments: Mapping[str, str]) -> None:
        self.stages: dict[str, BuildStage] = {}  # by name, and by number
        self.stage: BuildStage | None = None
        self._context = context
        self._build_arguments = build_arguments
        self._global_arguments: dict[str, str] = {}
        self._stage_count = 0

    def read_instruction(self, keyword: str, text: str) -> None:
        """Carry out one instruction. Those that don't affect the build or the launch are skipped."""
        stage = self.stage
        if keyword == "FROM":
            self._start_stage(_split_words(text, self._global_arguments))
        elif keyword == "ARG":
            self._declare_arguments(text)
        elif stage is None:
            return
        elif keyword == "ENV":
            stage.container.env |= _parse_env(text, stage.variables)
        elif keyword == "WORKDIR":
            folder = posixpath.join(stage.container.folder, " ".join(_split_words(text, stage.variables)))
            stage.container.folder = posixpath.normpath(folder)
        elif keyword in ("COPY", "ADD"):
            self._copy_files(stage, text)
        elif keyword == "RUN":
            words = _parse_command(re.sub(r"\A(--\S+\s+)+", "", text))
            command = ShellCommand(tuple(words), stage.variables, Path(stage.container.folder))
            stage.steps.append((command, stage.container))
        elif keyword == "CMD":
            stage.container.command = _parse_command(text)
            stage.has_own_command = True
        elif keyword == "ENTRYPOINT":
            # Only a command that is inherited from the base image is dropped.
            own_command = stage.container.command if stage.has_own_command else []
            stage.container.set_entrypoint(_parse_command(text))
            stage.container.command = own_command

    def _start_stage(self, words: list[str]) -> None:
        image, *naming_words = [word for word in words if not word.startswith("--")] or [""]
        if base := self.stages.get(image.lower()):
            self.stage = BuildStage(copy.deepcopy(base.container), list(base.steps), dict(base.arguments))
        else:
            self.stage = BuildStage(Container.of_image(image))
        self.stages[str(self._stage_count)] = self.stage
        self._stage_count += 1
        if naming_words:
            self.stages[naming_words[-1].lower()] = self.stage

    def _declare_arguments(self, text: str) -> None:
        """Carry out ARG. Inside a stage, a name with no default takes the value that it has before the first FROM."""
        arguments = self.stage.arguments if self.stage else self._global_arguments
        for word in _split_words(text, self.stage.variables if self.stage else arguments):
            name, has_default, default = word.partition("=")
            if name in self._build_arguments:
                arguments[name] = self._build_arguments[name]
            elif has_default:
                arguments[name] = default
            elif name in self._global_arguments:
                arguments[name] = self._global_arguments[name]

    def _copy_files(self, stage: BuildStage, text: str) -> None:
        """Carry out COPY or ADD, by recording where the image's files come from."""
        options = dict(re.findall(r"--([\w-]+)=(\S+)", text))
        text = re.sub(r"\A(--\S+\s+)+", "", text)
        *sources, destination = _split_words(
            shlex.join(_parse_list(text) or []) or text, stage.variables
        ) or [""]
        target = posixpath.normpath(posixpath.join(stage.container.folder, destination))
        if "from" in options:
            if other_stage := self.stages.get(options["from"].lower()):
                stage.steps += [step for step in other_stage.steps if step not in stage.steps]
            return
        is_into_folder = destination.endswith(("/", ".")) or len(sources) > 1
        for source in sources:
            location = source if "://" in source else os.path.normpath(self._context / source.lstrip("/"))
            name = posixpath.basename(location.partition("?")[0])
            if "*" in name:
                stage.container.mounts[target] = posixpath.dirname(location)
            # Of a folder, the content is copied and not the folder itself.
            elif is_into_folder and not source.endswith("/") and not os.path.isdir(location):
                stage.container.mounts[posixpath.join(target, name)] = location
            else:
                stage.container.mounts[target] = location


def _parse_list(text: str) -> list[str] | None:
    """Return the words of the form ["a", "b"], or None for any other text."""
    with suppress(ValueError, RecursionError):
        words = json.loads(text)
        if isinstance(words, list) and all(isinstance(word, str) for word in words):
            return words
    return None


def _parse_command(text: str) -> list[str]:
    """Return the words of RUN, CMD or ENTRYPOINT. A list is taken as it is, and a shell reads any other text."""
    words = _parse_list(text)
    return [*_SHELL, text] if words is None else words


def _parse_env(text: str, known_variables: Mapping[str, str]) -> dict[str, str]:
    """Return the variables of `ENV A=1 B=2`, or of the older `ENV A 1`."""
    first_word, *other_words = _split_words(text, known_variables) or [""]
    if "=" not in first_word:
        return {first_word: " ".join(other_words)}
    assignments = [word.partition("=") for word in (first_word, *other_words)]
    return {name: value for name, _, value in assignments}


def _split_words(text: str, known_variables: Mapping[str, str]) -> list[str]:
    """Return the words of an instruction, without their quotes and with their variables filled in."""

    def expand_piece(piece: re.Match[str]) -> str:
        if piece["double"] is not None:
            unescaped = re.sub(r'\\(["\\])', r"\1", piece["double"]).replace("\\$", "$$")
            return variables.interpolate(unescaped, known_variables)
        if piece["single"] is not None:
            return piece["single"]
        return piece["escaped"] or variables.interpolate(piece[0], known_variables)

    return [_QUOTED_PIECE.sub(expand_piece, word) for word in _WORD.findall(text)]
