"""Reading a shell script as a list of commands, with its variables filled in. Nothing is run."""

import os
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from itertools import takewhile
from pathlib import Path

from buildtool.adopt import shell_operators, shell_parser
from buildtool.adopt.launch_files import LaunchFile, LaunchFiles, resolve_path
from buildtool.adopt.shell_lexer import find_closing, tokenize
from buildtool.adopt.shell_parser import (
    ASSIGNMENT,
    DECLARING_COMMANDS,
    ScriptBranch,
    ShellFunction,
    ShellLoop,
    ShellNode,
    SimpleCommand,
    Subshell,
)
from buildtool.errors import UsageError

# This stands in a word for text that only running a command would give.
COMPUTED = "$(...)"

_MAX_STEPS = 20_000
# The limit is for all the variables that a script reads together.
_MAX_EXPANDED_CHARACTERS = 2**24
# Matches the next piece of a word: a substitution, an escape, a quote, a variable or one character.
_WORD_PIECE = re.compile(
    r"""(?P<opening>\$[({] | `) | \\(?P<escaped>.) | (?P<quote>['"])
    | \$'(?P<ansi>(?:\\.|[^'\\])*)' | \$(?P<name>[A-Za-z_]\w*|[0-9@*]) | .""",
    re.VERBOSE | re.DOTALL,
)

# These files set up a user's shell or a toolchain. They are long, and say nothing of the server.
_LOGIN_FILE = re.compile(r"\.?(bashrc|zshrc|bash_profile|profile)|activate|conda\.sh|setvars\.sh|os-release")
# Under `set -u`, an array that may be empty is written as ${A[@]+"${A[@]}"}.
_GUARDED_ARRAY = re.compile(r'\A"?\$\{(\w+)\[@\]:?\+(?P<array>"\$\{\1\[@\]\}")\}"?\Z')
_DISCARDED_OUTPUT = re.compile(r"[12&]?> */dev/null|2>&1")
# What each of these prints, given its operand and the working folder.
_PATH_PROGRAMS: dict[str, Callable[[str, Path], str]] = {
    "pwd": lambda path, folder: str(folder),
    "dirname": lambda path, folder: os.path.dirname(path) or ".",
    "basename": lambda path, folder: os.path.basename(path),
    "realpath": lambda path, folder: os.path.realpath(resolve_path(path, folder)),
    "readlink": lambda path, folder: os.path.realpath(resolve_path(path, folder)),
    # The name of a program stands for its place on the PATH.
    "which": lambda name, folder: name,
    "command": lambda name, folder: name,
}


@dataclass(frozen=True)
class ShellCommand:
    """A command that the script would run, with its variables filled in."""

    words: tuple[str, ...]
    env: dict[str, str]  # what was exported, and what is set for this command alone
    folder: Path
    input: str | None = None  # the file after <


class JumpPolicy(Enum):
    """Which of `exit`, `exec`, `return`, `break` and `continue` are followed inside a branch."""

    ALL = auto()
    SUCCESSFUL = auto()  # not those that give up after an error, as in `cd src || exit`
    NONE = auto()


class _Exit(Exception):
    """Ends the script or a subshell."""


class _Return(Exception):
    """Ends a function."""


class _Break(Exception):
    """Ends a loop."""


class _Continue(Exception):
    """Ends one pass of a loop."""


_JUMPS = {"exit": _Exit, "exec": _Exit, "return": _Return, "break": _Break, "continue": _Continue}


@dataclass(frozen=True)
class ScriptRoute:
    """One way through the scripts: the numbers of the branches that are taken, and the jumps that are followed."""

    taken: Collection[int] = ()
    jumps: JumpPolicy = JumpPolicy.ALL


@dataclass(frozen=True)
class ScriptStart:
    """The state in which a shell starts to read a script."""

    folder: Path
    env: dict[str, str]
    path: str = "sh"  # the script's $0
    arguments: Sequence[str] | None = None  # None if they are not known
    # Returns the path on this machine for a path that the script names, which differs in a container.
    locate: Callable[[Path], Path] = Path
    # The variables that the script gets from the user's shell. They stay references, and overrule its defaults.
    # This is None if a service or a container runs the script.
    inherited_names: Collection[str] | None = None
    # This is called with each thing that is taken for granted about how the script is run.
    note_assumed: Callable[[str], None] = lambda description: None


def list_commands(
    script: LaunchFile, start: ScriptStart, route: ScriptRoute, files: LaunchFiles
) -> list[ShellCommand]:
    """Return the commands that a script runs on this route, with those of the files that it sources."""
    interpreter = _ShellInterpreter(start, route, files)
    try:
        with suppress(*_JUMPS.values()):
            interpreter.follow(files.parse_script(script))
    except RecursionError as error:
        raise UsageError(
            f"{script.name} nests its variables past the limit.",
            "Simplify the script.",
            id="script-nested-too-deep",
        ) from error
    if interpreter.reads_unknown_arguments:
        start.note_assumed(f"{script.name} is run with no arguments; else give it with them, in quotes")
    if names := ", ".join(dict.fromkeys(interpreter.defaulted_names)):
        start.note_assumed(f"the defaults in {script.name} hold for {names}")
    return interpreter.commands


class _ShellInterpreter:
    """Follows one way through a script, keeping track of its variables and collecting its commands."""

    def __init__(self, start: ScriptStart, route: ScriptRoute, files: LaunchFiles) -> None:
        self.commands: list[ShellCommand] = []
        self.reads_unknown_arguments = False
        # The variables that got their default, though the user might set them when they run the script.
        self.defaulted_names: list[str] = []
        self._taken = route.taken
        self._jumps = route.jumps
        self._files = files
        self._locate = start.locate
        self._inherited_names = start.inherited_names
        self._folder = start.folder
        self._earlier_folders: list[Path] = []
        self._variables = {name: [value] for name, value in start.env.items()}
        self._variables |= {"0": [start.path], "BASH_SOURCE": [start.path]}
        self._exported = set(start.env)
        # This is `set -a`.
        self._exports_all = False
        self._functions: dict[str, ShellFunction] = {}
        # $1, $2 and so on. None stands for the script's own arguments, which are not known.
        self._arguments = None if start.arguments is None else list(start.arguments)
        # The values that the local variables of the present function hide. None means unset.
        self._shadowed: dict[str, list[str] | None] = {}
        self._open_branches = 0
        self._depth = 0
        self._steps = 0
        self._expanded_length = 0

    def follow(self, nodes: Sequence[ShellNode]) -> None:
        """Follow these nodes in order, and add the commands that they run to `commands`."""
        self._depth += 1
        self._steps += 1 + len(nodes)
        if self._steps > _MAX_STEPS or self._depth > 2 * shell_parser.MAX_DEPTH:
            raise UsageError(
                f"The script runs past the limit of {_MAX_STEPS:,} commands, or a function calls itself.",
                "Give a script with only the build and the launch.",
                id="script-too-long",
            )
        try:
            for node in nodes:
                match node:
                    case SimpleCommand():
                        self._follow_simple_command(node)
                    case ScriptBranch() if node.number in self._taken:
                        self._follow_branch(node)
                    case ShellLoop():
                        self._follow_loop(node)
                    case ShellFunction():
                        self._functions[node.name] = node
                    case Subshell():
                        self._follow_subshell(node)
        finally:
            self._depth -= 1

    def _follow_branch(self, branch: ScriptBranch) -> None:
        self._open_branches += 1
        try:
            self.follow(branch.body)
        finally:
            self._open_branches -= 1

    def _follow_loop(self, loop: ShellLoop) -> None:
        # A loop without a variable is followed once.
        values = self._expand_all(loop.words) if loop.variable else [""]
        with suppress(_Break):
            for value in values:
                if loop.variable:
                    self._variables[loop.variable] = [value]
                with suppress(_Continue):
                    self.follow(loop.body)

    def _follow_subshell(self, subshell: Subshell) -> None:
        """Follow commands whose variables and folder don't outlast them."""
        variables = dict(self._variables)
        exported = set(self._exported)
        folder = self._folder
        with suppress(*_JUMPS.values()):
            self.follow(subshell.body)
        self._folder = folder
        self._variables = variables
        self._exported = exported

    def _call_function(self, function: ShellFunction, command: ShellCommand) -> None:
        """Follow a function's body, with the command's arguments and variables in force until it returns."""
        outer_arguments = self._arguments
        outer_shadowed = self._shadowed
        exported_before = set(self._exported)
        self._arguments = list(command.words[1:])
        exported = self._exported_variables()
        for_this_call = {name: value for name, value in command.env.items() if exported.get(name) != value}
        self._shadowed = {name: self._variables.get(name) for name in for_this_call}
        self._variables |= {name: [value] for name, value in for_this_call.items()}
        self._exported.update(for_this_call)
        with suppress(_Return):
            self.follow(function.body)
        for name, value in self._shadowed.items():
            self._variables.pop(name, None)
            if value is not None:
                self._variables[name] = value
        self._arguments = outer_arguments
        self._shadowed = outer_shadowed
        self._exported -= for_this_call.keys() - exported_before

    def _exported_variables(self) -> dict[str, str]:
        """Return the exported variables. A variable that the script doesn't set stays a ${REFERENCE}."""
        return {name: " ".join(self._expand_variable(name)) for name in sorted(self._exported)}

    def _follow_simple_command(self, command: SimpleCommand) -> None:
        """Carry out a command's declarations and assignments, and run what remains of it."""
        words = command.words
        if words and words[0] in DECLARING_COMMANDS:
            self._declare(words)
            words = [word for word in words[1:] if ASSIGNMENT.fullmatch(word)]
        if command.items is not None:
            self._assign_array(command.words[-1], command.items)
            return
        assignments = list(takewhile(ASSIGNMENT.fullmatch, words))
        program_words = words[len(assignments) :]
        if changed_names := _list_computed_variables(program_words):
            self._variables |= {name: [COMPUTED] for name in changed_names}
            return
        if not program_words:
            for assignment in assignments:
                name, value = self._evaluate_assignment(assignment)
                self._variables[name] = [value]
                if self._exports_all:
                    self._exported.add(name)
            return
        env = self._exported_variables() | dict(map(self._evaluate_assignment, assignments))
        if expanded_words := self._expand_all(program_words):
            input_file = self._expand_unsplit(command.input) if command.input else command.input
            self._run(ShellCommand(tuple(expanded_words), env, self._folder, input_file))

    def _declare(self, words: Sequence[str]) -> None:
        """Record which variables a command such as `export A=1 B` exports or makes local."""
        names = []
        for word in words[1:]:
            if match := re.match(r"[A-Za-z_]\w*", word):
                names.append(match[0])
        if words[0] == "export" or "-x" in words:
            self._exported.update(names)
        if words[0] == "local":
            self._shadowed = {name: self._variables.get(name) for name in names} | self._shadowed

    def _assign_array(self, opening: str, items: Sequence[str]) -> None:
        """Set or extend an array. `opening` is `NAME=(` or `NAME+=(`."""
        name = opening.rstrip("+=(")
        old_items = self._variables.get(name, []) if "+" in opening else []
        self._variables[name] = [*old_items, *self._expand_all(items)]

    def _run(self, command: ShellCommand) -> None:
        """Carry out a call of a function or a builtin, or else collect the command."""
        program, *words = command.words
        if program in self._functions:
            self._call_function(self._functions[program], command)
        elif program == "set" and "--" in words:
            self._arguments = words[words.index("--") + 1 :]
        elif program == "set":
            for word in words:
                if re.fullmatch(r"[-+][a-z]*a[a-z]*", word) or word == "allexport":
                    self._exports_all = not words[0].startswith("+")
        elif program in ("cd", "pushd", "popd"):
            self._change_folder(program, words)
        elif program in ("source", ".") and words:
            self._follow_sourced_file(command)
        elif program == "shift":
            if self._arguments:
                count = int(words[0]) if words and words[0].isdecimal() else 1
                del self._arguments[:count]
        elif program in ("unset", "read"):
            for name in words:
                self._variables.pop(name, None)
            if program == "unset":
                self._exported.difference_update(words)
        elif program not in _JUMPS:
            self.commands.append(command)
        elif program != "exec":
            is_successful = words == ["0"] or (program != "exit" and not words)
            self._jump(program, is_successful=is_successful)
        # With no command, `exec` only redirects.
        elif words:
            self.commands.append(command)
            self._jump(program, is_successful=True)

    def _change_folder(self, program: str, words: Sequence[str]) -> None:
        """Carry out cd, pushd or popd. A folder that is not known is collected as a command, to be reported."""
        if program == "popd":
            self._folder = self._earlier_folders.pop() if self._earlier_folders else self._folder
            return
        if program == "pushd":
            self._earlier_folders.append(self._folder)
        destination = next((word for word in words if not word.startswith("-")), "~")
        if COMPUTED in destination or words == ["-"]:
            self.commands.append(ShellCommand((program, *words), {}, self._folder))
        else:
            self._folder = resolve_path(destination, self._folder)

    def _follow_sourced_file(self, command: ShellCommand) -> None:
        """Follow a file in this shell. One that is missing or sets up a login is collected as a command."""
        path = resolve_path(command.words[1], self._folder)
        file = None if _LOGIN_FILE.fullmatch(path.name) else self._files.find(self._locate(path))
        if file is None:
            self.commands.append(command)
            return
        outer_source = self._variables.get("BASH_SOURCE", [])
        self._variables["BASH_SOURCE"] = [str(path)]
        with suppress(_Return):
            self.follow(self._files.parse_script(file))
        self._variables["BASH_SOURCE"] = outer_source

    def _substitute(self, text: str) -> str:
        """Return what $(TEXT) prints if it only works on paths, as scripts do to find their own folder."""
        steps: list[list[str]] = [[]]
        for token in tokenize(_DISCARDED_OUTPUT.sub("", text)):
            # What follows || is for a failure.
            if token.text in ("||", ""):
                break
            if token.text in ("&&", ";"):
                steps.append([])
            elif token.kind != "word":
                return COMPUTED
            elif not token.text.startswith("-") and not ASSIGNMENT.fullmatch(token.text):
                steps[-1].append(token.text)

        folder = self._folder
        output = COMPUTED
        for program, *operands in filter(None, steps):
            if (program != "cd" and program not in _PATH_PROGRAMS) or len(operands) > 1:
                return COMPUTED
            operand = self._expand_unsplit("".join(operands))
            if COMPUTED in operand:
                return COMPUTED
            if program == "cd":
                folder = resolve_path(operand, folder)
            else:
                output = _PATH_PROGRAMS[program](operand, folder)
        return output

    def _calculate(self, expression: str) -> str:
        """Return what $(EXPRESSION) gives for an expression in brackets."""
        value = shell_operators.calculate(
            self._expand_unsplit(expression), lambda name: " ".join(self._expand_variable(name))
        )
        return COMPUTED if value is None else str(value)

    def _jump(self, program: str, *, is_successful: bool) -> None:
        """Leave the script, function or loop, unless the jump lies in a branch and is of a kind to ignore."""
        is_followed = self._jumps == JumpPolicy.ALL or (
            self._jumps == JumpPolicy.SUCCESSFUL and is_successful
        )
        if is_followed or not self._open_branches:
            raise _JUMPS[program]

    def _evaluate_assignment(self, word: str) -> tuple[str, str]:
        """Return the name and the new value for NAME=VALUE or NAME+=VALUE."""
        name, _, value = word.partition("=")
        old_value = " ".join(self._variables.get(name[:-1], [])) if name.endswith("+") else ""
        return name.rstrip("+"), old_value + self._expand_unsplit(value)

    def _expand_unsplit(self, word: str) -> str:
        """Return a word with its variables filled in and not split at spaces, as in an assignment."""
        return " ".join(self._expand(word, split=False))

    def _expand_all(self, words: Sequence[str]) -> list[str]:
        expanded = []
        for word in words:
            expanded += self._expand(word)
        return expanded

    def _expand(self, word: str, *, split: bool = True) -> list[str]:
        """Return the words that a shell would make of one word, by its quotes and variables."""
        word = _GUARDED_ARRAY.sub(r"\g<array>", word)
        words = [""]
        is_in_double_quotes = False
        is_empty_on_purpose = word.startswith(("'", '"')) and "@" not in word
        position = 0
        while piece := _WORD_PIECE.match(word, position):
            position = piece.end()
            enclosed = ""
            if piece["opening"]:
                position = find_closing(word, position, piece["opening"]) or len(word)
                enclosed = word[piece.end() : position - 1]
            if piece["quote"] == "'" and not is_in_double_quotes and "'" in word[position:]:
                end = word.index("'", position)
                words[-1] += word[position:end]
                position = end + 1
            elif piece["quote"] == '"':
                is_in_double_quotes = not is_in_double_quotes
            elif piece["ansi"] is not None and is_in_double_quotes:
                words[-1] += "$"
                position = piece.start() + 1
            elif piece["ansi"] is not None:
                words[-1] += (
                    piece["ansi"].encode("latin-1", "backslashreplace").decode("unicode_escape", "replace")
                )
            elif piece["opening"] == "$(" and enclosed.startswith("(") and enclosed.endswith(")"):
                words[-1] += self._calculate(enclosed)
            elif piece["opening"] in ("$(", "`"):
                words[-1] += self._substitute(enclosed)
            elif piece["escaped"] and (not is_in_double_quotes or piece["escaped"] in '$`"\\\n'):
                words[-1] += piece["escaped"].strip("\n")
            elif piece["name"] or piece["opening"]:
                values = self._expand_variable(piece["name"] or enclosed)
                self._expanded_length += sum(map(len, values)) + len(values)
                if self._expanded_length > _MAX_EXPANDED_CHARACTERS:
                    raise UsageError(
                        "The script's variables expand past the limit of 16 MiB.",
                        "Simplify the script.",
                        id="script-variables-too-large",
                    )
                if split and not is_in_double_quotes:
                    values = re.split(r"\s+", " ".join(values))
                words[-1] += "".join(values[:1])
                words += values[1:]
            else:
                words[-1] += piece[0]
        return [result for result in words if result or is_empty_on_purpose]

    def _expand_variable(self, expression: str) -> list[str]:
        """Return what ${EXPRESSION} expands to. A variable that the script doesn't set stays a reference."""
        if if_set := re.fullmatch(r"(\w+):\+(.*)", expression, re.DOTALL):
            return self._expand_if_set(if_set[1], if_set[2])
        expression = expression.replace("BASH_SOURCE[0]", "BASH_SOURCE")
        if trimming := re.fullmatch(r"(\w+)(##?|%%?)(.*)", expression):
            return [self._expand_trimmed(*trimming.groups())]
        parts = re.fullmatch(r"(\w+|[@*])(?:\[[@*]\]|:?\?.*|:?([-=])(.*))?", expression, re.DOTALL)
        if parts is None:
            return [COMPUTED]
        name, operator, default = parts.groups()
        values = [str(self._folder)] if name == "PWD" else self._variables.get(name)
        if values is None and name in (self._inherited_names or ()):
            return [f"${{{name}}}"]
        if self._arguments is None and re.fullmatch(r"[@*]|[1-9]", name):
            self.reads_unknown_arguments = True
        elif values is None and default and name.isidentifier() and self._inherited_names is not None:
            self.defaulted_names.append(name)
        if name in ("@", "*"):
            values = self._arguments or []
        elif name.isdecimal() and name != "0" and self._arguments is not None:
            values = self._arguments[int(name) - 1 : int(name)]
        if values is not None and (any(values) or default is None):
            return values
        if default is not None:
            values = [self._expand_unsplit(default)]
            if operator == "=":
                self._variables[name] = values
            return values
        return [COMPUTED if name.isdecimal() else f"${{{name}}}"]

    def _expand_trimmed(self, name: str, how: str, pattern: str) -> str:
        """Return what ${NAME#PATTERN} and its like expand to."""
        value = " ".join(self._expand_variable(name))
        pattern = self._expand_unsplit(pattern)
        # A reference at the start, as in ${HOME}/a.gguf, doesn't matter if only the end is kept or cut.
        known_part = value.removeprefix("${HOME}") if how in ("##", "%") else value
        trimmed = None if "$" in known_part + pattern else shell_operators.trim(value, how, pattern)
        return COMPUTED if trimmed is None else trimmed

    def _expand_if_set(self, name: str, words: str) -> list[str]:
        """Return what ${NAME:+WORDS} expands to."""
        if name in self._variables:
            return [self._expand_unsplit(words)] if any(self._variables[name]) else []
        # The variable may or may not be set. An API key is kept, so that the server stays protected.
        return [self._expand_unsplit(words)] if words.startswith("--api-key") else [COMPUTED]


def _list_computed_variables(words: Sequence[str]) -> list[str]:
    """Return the variables that a command changes in a way that is not followed, as ((N++)) or A[1]=x does."""
    program, *arguments = words or [""]
    if program == "let" or program.startswith("(("):
        pattern = r"([A-Za-z_]\w*)\s*(?:[-+*/%]?=(?!=)|\+\+|--)|(?:\+\+|--)([A-Za-z_]\w*)"
        return [before or after for before, after in re.findall(pattern, " ".join(words))]
    if program == "printf" and arguments[:1] == ["-v"]:
        return arguments[1:2]
    return re.findall(r"\A([A-Za-z_]\w*)\[.*\]\+?=", program)
