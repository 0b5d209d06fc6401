"""Reading a shell script as a list of commands, with its variables filled in. Nothing is run."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto

from buildtool.adopt import syntax
from buildtool.adopt.syntax import (
    ASSIGNMENT,
    DECLARING,
    SUBSTITUTION,
    Branch,
    Function,
    Loop,
    Node,
    SimpleCommand,
    Subshell,
)
from buildtool.errors import UsageError

COMPUTED = "$(...)"  # stands in a word for what only running a command would give

_MAX_STEPS = 20_000
_MAX_EXPANDED = 2**24  # characters, over all the variables that a script reads
_PIECE = re.compile(
    rf"""(?P<computed>{SUBSTITUTION}) | \\(?P<escaped>.) | (?P<quote>['"])
    | \$(?P<name>[A-Za-z_]\w*|[0-9@*]) | \$\{{(?P<braced>(?:[^{{}}]|\{{\w+\}})*)\}} | .""",
    re.VERBOSE | re.DOTALL,
)


@dataclass(frozen=True)
class Command:
    words: tuple[str, ...]
    env: dict[str, str]  # what was exported, and what is set for this command alone
    input: str | None = None  # the file after <


class Jumps(Enum):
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


class Script:
    def __init__(self, text: str) -> None:
        self._tree, self.branches = syntax.parse(text)

    def commands(self, taken: Collection[int] = (), jumps: Jumps = Jumps.ALL) -> list[Command]:
        """Return the commands that the script runs if it takes the branches with these numbers, and no others."""
        reading = _Reading(taken, jumps)
        with suppress(*_JUMPS.values()):
            reading.follow(self._tree)
        return reading.commands


class _Reading:
    """One way through a script."""

    def __init__(self, taken: Collection[int], jumps: Jumps) -> None:
        self.commands: list[Command] = []
        self._taken = taken
        self._jumps = jumps
        self._variables: dict[str, list[str]] = {}
        self._exported: set[str] = set()
        self._functions: dict[str, Function] = {}
        self._arguments: list[str] | None = None  # The script's own are not known.
        self._shadowed: dict[str, list[str] | None] = {}  # by the local variables of the present function
        self._open_branches = 0
        self._depth = 0
        self._steps = 0
        self._expanded = 0

    def follow(self, nodes: Sequence[Node]) -> None:
        self._depth += 1
        self._steps += 1 + len(nodes)
        if self._steps > _MAX_STEPS or self._depth > 2 * syntax.MAX_DEPTH:
            raise UsageError(
                f"--from runs past the limit of {_MAX_STEPS:,} commands, or a function calls itself.",
                "Give a script with only the build and the launch.",
            )
        try:
            for node in nodes:
                match node:
                    case SimpleCommand():
                        self._simple_command(node)
                    case Branch() if node.number in self._taken:
                        self._branch(node)
                    case Loop():
                        self._loop(node)
                    case Function():
                        self._functions[node.name] = node
                    case Subshell():
                        self._subshell(node)
        finally:
            self._depth -= 1

    def _branch(self, branch: Branch) -> None:
        self._open_branches += 1
        try:
            self.follow(branch.body)
        finally:
            self._open_branches -= 1

    def _loop(self, loop: Loop) -> None:
        values = [value for word in loop.words for value in self._expand(word)] if loop.variable else [""]
        with suppress(_Break):
            for value in values:
                if loop.variable:
                    self._variables[loop.variable] = [value]
                with suppress(_Continue):
                    self.follow(loop.body)

    def _subshell(self, subshell: Subshell) -> None:
        """Follow commands whose variables and folder don't outlast them."""
        variables = dict(self._variables)
        exported = set(self._exported)
        self.commands.append(Command(("pushd", "."), {}))
        with suppress(*_JUMPS.values()):
            self.follow(subshell.body)
        self.commands.append(Command(("popd",), {}))
        self._variables = variables
        self._exported = exported

    def _call(self, function: Function, command: Command) -> None:
        outer = (self._arguments, self._shadowed, set(self._exported))
        self._arguments = list(command.words[1:])
        for_this_call = {name: value for name, value in command.env.items() if self._env().get(name) != value}
        self._shadowed = {name: self._variables.get(name) for name in for_this_call}
        self._variables |= {name: [value] for name, value in for_this_call.items()}
        self._exported.update(for_this_call)
        with suppress(_Return):
            self.follow(function.body)
        for name, value in self._shadowed.items():
            self._variables.pop(name, None)
            if value is not None:
                self._variables[name] = value
        self._arguments, self._shadowed, exported_before = outer
        self._exported -= for_this_call.keys() - exported_before

    def _env(self) -> dict[str, str]:
        """Return the exported variables. One that the script doesn't set stays a reference."""
        return {name: " ".join(self._value(name)) for name in sorted(self._exported)}

    def _simple_command(self, line: SimpleCommand) -> None:
        words = line.words
        if words and words[0] in DECLARING:
            names = [match[0] for word in words[1:] if (match := re.match(r"[A-Za-z_]\w*", word))]
            if words[0] == "export" or "-x" in words:
                self._exported.update(names)
            if words[0] == "local":
                self._shadowed = {name: self._variables.get(name) for name in names} | self._shadowed
            words = [word for word in words[1:] if ASSIGNMENT.fullmatch(word)]
        if line.items is not None:
            name = line.words[-1].rstrip("+=(")
            kept = self._variables.get(name, []) if "+" in line.words[-1] else []
            self._variables[name] = [*kept, *(each for item in line.items for each in self._expand(item))]
            return
        count = next((at for at, word in enumerate(words) if not ASSIGNMENT.fullmatch(word)), len(words))
        if count == len(words):
            for word in words:
                name, value = self._assignment(word)
                self._variables[name] = [value]
            return
        env = self._env() | dict(map(self._assignment, words[:count]))
        if expanded := tuple(each for word in words[count:] for each in self._expand(word)):
            self._run(Command(expanded, env, line.input and self._whole(line.input)))

    def _run(self, command: Command) -> None:
        program, *words = command.words
        if program in self._functions:
            self._call(self._functions[program], command)
        elif program == "set" and "--" in words:
            self._arguments = words[words.index("--") + 1 :]
        elif program == "shift":
            if self._arguments:
                del self._arguments[: int(words[0]) if words and words[0].isdecimal() else 1]
        elif program in ("unset", "read"):
            for name in words:
                self._variables.pop(name, None)
            if program == "unset":
                self._exported.difference_update(words)
        elif program not in _JUMPS:
            self.commands.append(command)
        elif program != "exec":
            self._jump(program, is_successful=words == ["0"] or (program != "exit" and not words))
        elif words:  # With no command, `exec` only redirects.
            self.commands.append(command)
            self._jump(program, is_successful=True)

    def _jump(self, program: str, *, is_successful: bool) -> None:
        is_followed = self._jumps == Jumps.ALL or (self._jumps == Jumps.SUCCESSFUL and is_successful)
        if is_followed or not self._open_branches:
            raise _JUMPS[program]

    def _assignment(self, word: str) -> tuple[str, str]:
        name, _, value = word.partition("=")
        kept = " ".join(self._variables.get(name[:-1], [])) if name.endswith("+") else ""
        return name.rstrip("+"), kept + self._whole(value)

    def _whole(self, word: str) -> str:
        return " ".join(self._expand(word, split=False))

    def _expand(self, word: str, *, split: bool = True) -> list[str]:
        """The words that a shell would make of one."""
        words, quote = [""], None
        is_empty_on_purpose = word.startswith(("'", '"')) and "@" not in word
        at = 0
        while piece := _PIECE.match(word, at):
            at = piece.end()
            if piece["quote"] == "'" and quote is None and "'" in word[at:]:
                end = word.index("'", at)
                words[-1], at = words[-1] + word[at:end], end + 1
            elif piece["quote"] == '"':
                quote = None if quote else '"'
            elif piece["computed"]:
                words[-1] += COMPUTED
            elif piece["escaped"] and (quote is None or piece["escaped"] in '$`"\\\n'):
                words[-1] += piece["escaped"].strip("\n")
            elif piece["name"] or piece["braced"]:
                values = self._value(piece["name"] or piece["braced"])
                self._expanded += sum(map(len, values)) + len(values)
                if self._expanded > _MAX_EXPANDED:
                    raise UsageError(
                        "The variables of --from expand past the limit of 16 MiB.", "Simplify the script."
                    )
                if split and quote is None:
                    values = re.split(r"\s+", " ".join(values))
                words[-1] += "".join(values[:1])
                words += values[1:]
            else:
                words[-1] += piece[0]
        return [each for each in words if each or is_empty_on_purpose]

    def _value(self, expression: str) -> list[str]:
        """What a variable expands to. One that the script doesn't set stays, for the recipe to read."""
        if if_set := re.fullmatch(r"(\w+):\+(.*)", expression, re.DOTALL):
            return self._value_if_set(if_set[1], if_set[2])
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
            return [self._whole(default)]
        return [COMPUTED if name.isdecimal() else f"${{{name}}}"]

    def _value_if_set(self, name: str, words: str) -> list[str]:
        """What ${NAME:+WORDS} expands to. Of an unknown variable, a key is kept, so that the server stays closed."""
        if name in self._variables:
            return [self._whole(words)] if any(self._variables[name]) else []
        return [self._whole(words)] if words.startswith("--api-key") else [COMPUTED]
