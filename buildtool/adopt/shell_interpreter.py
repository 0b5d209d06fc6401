"""Reading a shell script as a list of commands, with its variables filled in. Nothing is run."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from itertools import takewhile

from buildtool.adopt import shell_parser
from buildtool.adopt.shell_lexer import SUBSTITUTION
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
    rf"""(?P<computed>{SUBSTITUTION}) | \\(?P<escaped>.) | (?P<quote>['"])
    | \$(?P<name>[A-Za-z_]\w*|[0-9@*]) | \$\{{(?P<braced>(?:[^{{}}]|\{{\w+\}})*)\}} | .""",
    re.VERBOSE | re.DOTALL,
)


@dataclass(frozen=True)
class ShellCommand:
    """A command that the script would run, with its variables filled in."""

    words: tuple[str, ...]
    env: dict[str, str]  # what was exported, and what is set for this command alone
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


class ShellScript:
    """A parsed shell script, which can be followed along any choice of its branches."""

    def __init__(self, text: str) -> None:
        self._tree, self.branches = shell_parser.parse_script(text)

    def list_commands(
        self, taken: Collection[int] = (), jumps: JumpPolicy = JumpPolicy.ALL
    ) -> list[ShellCommand]:
        """Return the commands that the script runs if it takes the branches with these numbers, and no others."""
        interpreter = _ShellInterpreter(taken, jumps)
        with suppress(*_JUMPS.values()):
            interpreter.follow(self._tree)
        return interpreter.commands


class _ShellInterpreter:
    """Follows one way through a script, keeping track of its variables and collecting its commands."""

    def __init__(self, taken: Collection[int], jumps: JumpPolicy) -> None:
        self.commands: list[ShellCommand] = []
        self._taken = taken
        self._jumps = jumps
        self._variables: dict[str, list[str]] = {}
        self._exported: set[str] = set()
        self._functions: dict[str, ShellFunction] = {}
        # $1, $2 and so on. None stands for the script's own arguments, which are not known.
        self._arguments: list[str] | None = None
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
                f"--from runs past the limit of {_MAX_STEPS:,} commands, or a function calls itself.",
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
        self.commands.append(ShellCommand(("pushd", "."), {}))
        with suppress(*_JUMPS.values()):
            self.follow(subshell.body)
        self.commands.append(ShellCommand(("popd",), {}))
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
        if not program_words:
            for assignment in assignments:
                name, value = self._evaluate_assignment(assignment)
                self._variables[name] = [value]
            return
        env = self._exported_variables() | dict(map(self._evaluate_assignment, assignments))
        if expanded_words := self._expand_all(program_words):
            input_file = self._expand_unsplit(command.input) if command.input else command.input
            self._run(ShellCommand(tuple(expanded_words), env, input_file))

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
        words = [""]
        is_in_double_quotes = False
        is_empty_on_purpose = word.startswith(("'", '"')) and "@" not in word
        position = 0
        while piece := _WORD_PIECE.match(word, position):
            position = piece.end()
            if piece["quote"] == "'" and not is_in_double_quotes and "'" in word[position:]:
                end = word.index("'", position)
                words[-1] += word[position:end]
                position = end + 1
            elif piece["quote"] == '"':
                is_in_double_quotes = not is_in_double_quotes
            elif piece["computed"]:
                words[-1] += COMPUTED
            elif piece["escaped"] and (not is_in_double_quotes or piece["escaped"] in '$`"\\\n'):
                words[-1] += piece["escaped"].strip("\n")
            elif piece["name"] or piece["braced"]:
                values = self._expand_variable(piece["name"] or piece["braced"])
                self._expanded_length += sum(map(len, values)) + len(values)
                if self._expanded_length > _MAX_EXPANDED_CHARACTERS:
                    raise UsageError(
                        "The variables of --from expand past the limit of 16 MiB.",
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
        parts = re.fullmatch(r"(\w+|[@*])(?:\[[@*]\]|:?\?.*|:?[-=](.*))?", expression, re.DOTALL)
        if parts is None:
            return [COMPUTED]
        name, default = parts.groups()
        values = self._variables.get(name)
        if name in ("@", "*"):
            values = self._arguments or []
        elif name.isdecimal() and name != "0" and self._arguments is not None:
            values = self._arguments[int(name) - 1 : int(name)]
        if values is not None and (any(values) or default is None):
            return values
        if default is not None:
            return [self._expand_unsplit(default)]
        return [COMPUTED if name.isdecimal() else f"${{{name}}}"]

    def _expand_if_set(self, name: str, words: str) -> list[str]:
        """Return what ${NAME:+WORDS} expands to."""
        if name in self._variables:
            return [self._expand_unsplit(words)] if any(self._variables[name]) else []
        # The variable may or may not be set. An API key is kept, so that the server stays protected.
        return [self._expand_unsplit(words)] if words.startswith("--api-key") else [COMPUTED]
