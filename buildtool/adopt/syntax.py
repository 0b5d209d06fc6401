"""Parsing a shell script into a tree of commands, branches, loops and functions.

The parser is lenient, since people paste commands with comments between their lines.
"""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from buildtool.errors import UsageError

SUBSTITUTION = r"\$\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)|`[^`]*`"
ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL)
DECLARING = ("export", "local", "readonly", "declare")
MAX_DEPTH = 50

_TOKEN = re.compile(
    rf"""
      (?P<blank> [ \t]+ | \\[ \t]*\n | \\(?=[ \t]+\#) | `\#[^`]*` | \#[^\n]* )
    | (?P<document> <<-?[ \t]*['"]?(?P<mark>\w+)['"]?.*?\n[ \t]*(?P=mark)\b )
    | (?P<redirection> [0-9&]?>>?&? | <<< | < )
    | (?P<array> \w+\+?=\( )
    | (?P<operator> && | \|\| | ;;&? | ;& | \|& | [\n;&|()] )
    | (?P<word> (?: '[^']*' | "(?:\\.|{SUBSTITUTION}|[^"\\])*+" | {SUBSTITUTION} | \$\{{[^}}\n]*\}}
                  | \\[^\n] | [^\s;&|<>()\\] )++ )
    | (?P<other> . )
    """,
    re.VERBOSE | re.DOTALL,
)
_CASE_ENDS = (";;", ";;&", ";&")
_CLOSING = ("then", "elif", "else", "fi", "do", "done", "esac", "}", ")", *_CASE_ENDS)
# A script expects these to succeed, so what follows one after && is no choice. Any other command may be a test.
_STEPS = (
    *(
        "cd",
        "pushd",
        "popd",
        "mkdir",
        "rm",
        "cp",
        "mv",
        "ln",
        "chmod",
        "echo",
        "printf",
        "sleep",
        "true",
        ":",
    ),
    *("source", ".", "cmake", "make", "ninja", "patch", "gh", "apt", "apt-get", *DECLARING),
)
_GIT_STEPS = {"clone", "fetch", "pull", "checkout", "switch", "reset", "clean", "submodule", "apply", "am"}


@dataclass
class SimpleCommand:
    """A command as it is written."""

    words: list[str] = field(default_factory=list)
    input: str | None = None  # the file after <
    items: list[str] | None = None  # of the array that its last word starts


@dataclass
class Branch:
    """Commands that run only under some condition."""

    number: int  # from 1, in the order of the script
    line: int
    opening: str  # the words that start it, for the user to recognise
    parent: "Branch | None"
    choice: int  # the same for the alternatives of one `if` or `case`
    body: list["Node"] = field(default_factory=list)


@dataclass
class Loop:
    variable: str | None  # None for a loop that only repeats its body
    words: list[str]
    body: list["Node"]


@dataclass
class Function:
    name: str
    line: int
    body: list["Node"]


@dataclass
class Subshell:
    body: list["Node"]


Node = SimpleCommand | Branch | Loop | Function | Subshell


@dataclass(frozen=True)
class _Token:
    kind: str  # a group of _TOKEN, or "end"
    text: str
    line: int


def _tokens(text: str) -> Iterator[_Token]:
    line = 1
    for match in _TOKEN.finditer(text):
        if match.lastgroup in ("redirection", "array", "operator", "word"):
            yield _Token(match.lastgroup, match[0], line)
        line += match[0].count("\n")
    yield _Token("end", "", line)


def parse(text: str) -> tuple[list[Node], list[Branch]]:
    """Return a script's tree, and all its branches in the order of their numbers."""
    parser = _Parser(text.replace("\r\n", "\n"))
    return parser.script(), parser.branches


class _Parser:
    def __init__(self, text: str) -> None:
        self.branches: list[Branch] = []
        self._tokens = list(_tokens(text))
        self._position = 0
        self._depth = 0
        self._parent: Branch | None = None
        self._functions: list[Function] = []
        self._programs: set[str] = set()

    def script(self) -> list[Node]:
        nodes = self._commands(until=())
        # A function that is never called by its name may still be called, as through a last line "$@".
        last_line = [nodes.pop()] if nodes and isinstance(nodes[-1], SimpleCommand) else []
        for function in self._functions:
            if function.name not in self._programs:
                branch = self._new_branch(function.line, f"{function.name}()")
                branch.body.append(SimpleCommand([function.name]))
                nodes.append(branch)
        return nodes + last_line

    def _peek(self, ahead: int = 0) -> _Token:
        return self._tokens[min(self._position + ahead, len(self._tokens) - 1)]

    def _next(self) -> _Token:
        token = self._peek()
        self._position += 1
        return token

    def _accept(self, *texts: str) -> bool:
        is_next = self._peek().text in texts
        if is_next:
            self._position += 1
        return is_next

    def _skip_line_ends(self) -> None:
        while self._accept("\n"):
            pass

    def _words_until(self, *ends: str) -> list[str]:
        """Return the text of each token before one of `ends`, and move past that one."""
        words = []
        while self._peek().kind != "end" and not self._accept(*ends):
            words.append(self._next().text)
        return words

    def _text_since(self, position: int) -> str:
        return " ".join(token.text for token in self._tokens[position : self._position] if token.text != "\n")

    def _new_branch(self, line: int, opening: str, choice: int | None = None) -> Branch:
        number = len(self.branches) + 1
        self.branches.append(Branch(number, line, opening, self._parent, choice or number))
        return self.branches[-1]

    def _fill(self, branch: Branch, until: Collection[str]) -> Branch:
        """Parse the body of a branch."""
        self._parent = branch
        branch.body += self._commands(until)
        self._parent = branch.parent
        return branch

    def _commands(self, until: Collection[str]) -> list[Node]:
        """Parse up to one of these closing words, which is not consumed. Any other closing word is skipped."""
        nodes: list[Node] = []
        while self._peek().kind != "end" and self._peek().text not in until:
            if self._peek().text in _CLOSING or (
                self._peek().kind == "operator" and self._peek().text != "("
            ):
                self._next()
                continue
            chain = self._chain()
            nodes += [Subshell(chain)] if self._accept("&") else chain
        return nodes

    def _chain(self) -> list[Node]:
        """Parse pipelines that && and || join."""
        outer, start = self._parent, self._position
        nodes = self._pipeline()
        last = list(nodes)
        operator = None
        branch: Branch | None = None
        while self._peek().text in ("&&", "||"):
            previous_operator, token = operator, self._next()
            operator = token.text
            self._skip_line_ends()
            self._parent = outer
            if operator == "||" or not _is_step(last):
                branch = self._new_branch(token.line, self._text_since(start))
                nodes.append(branch)
            elif previous_operator == "||":  # In `a || b && c`, c runs whichever of the two succeeded.
                branch = None
            self._parent, start = branch or outer, self._position
            last = self._pipeline()
            (branch.body if branch else nodes).extend(last)
        self._parent = outer
        return nodes

    def _pipeline(self) -> list[Node]:
        is_negated = self._accept("!")
        self._accept("time")
        members = [self._command()]
        while self._accept("|", "|&"):
            self._skip_line_ends()
            members.append(self._command())
        if len(members) == 1 and not is_negated:
            return members[0]
        return [Subshell(member) for member in members]

    def _command(self) -> list[Node]:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise UsageError(
                f"--from nests commands past the limit of {MAX_DEPTH} levels.", "Simplify the script."
            )
        nodes = self._compound_command()
        if nodes is None:
            nodes = [self._simple_command()]
        while self._peek().kind == "redirection":
            self._position += 2
        self._depth -= 1
        return nodes

    def _compound_command(self) -> list[Node] | None:
        token = self._peek()
        if token.text == "if":
            return self._if()
        if token.text == "case":
            return self._case()
        if token.text in ("for", "select", "while", "until"):
            return self._loop()
        if token.text == "function" or (
            token.kind == "word" and self._peek(1).text + self._peek(2).text == "()"
        ):
            return [self._function()]
        if self._accept("{"):
            body = self._commands(until=("}",))
            self._next()
            return body
        if self._accept("("):
            body = self._commands(until=(")",))
            self._next()
            return [Subshell(body)]
        if self._accept("[["):
            self._words_until("]]")
            return [SimpleCommand(["[["])]
        return None

    def _if(self) -> list[Node]:
        nodes: list[Node] = []
        choice = None
        while self._peek().text in ("if", "elif", "else"):
            start, keyword = self._position, self._next()
            condition = [] if keyword.text == "else" else self._condition("then")
            branch = self._new_branch(keyword.line, self._text_since(start), choice)
            # Only the first condition is certain to run.
            (branch.body if choice else nodes).extend(condition)
            choice = branch.choice
            nodes.append(self._fill(branch, until=("elif", "else", "fi")))
        self._next()
        return nodes

    def _condition(self, until: str) -> list[Node]:
        condition = self._commands((until,))
        self._next()
        return condition

    def _case(self) -> list[Node]:
        heading = " ".join(self._words_until("in"))
        nodes: list[Node] = []
        choice = None
        self._skip_line_ends()
        while self._peek().kind != "end" and not self._accept("esac"):
            line = self._peek().line
            self._accept("(")
            branch = self._new_branch(line, f"{heading} in {''.join(self._words_until(')'))})", choice)
            nodes.append(self._fill(branch, until=("esac", *_CASE_ENDS)))
            # After ;& or ;;& the next alternative may run too.
            choice = branch.choice if self._peek().text == ";;" else None
            self._accept(*_CASE_ENDS)
            self._skip_line_ends()
        return nodes

    def _loop(self) -> list[Node]:
        start, keyword = self._position, self._next()
        heading = (
            [word for word in self._words_until("do") if word not in (";", "\n")]
            if keyword.text in ("for", "select")
            else []
        )
        condition = self._condition("do") if keyword.text in ("while", "until") else []
        opening = self._text_since(start)
        variable = heading[0] if heading and heading[0].isidentifier() else None
        is_endless = keyword.text == "while" and condition in (
            [SimpleCommand(["true"])],
            [SimpleCommand([":"])],
        )
        has_list = (
            keyword.text == "for"
            and heading[1:2] == ["in"]
            and not re.search(r"\$\{?[@*]", " ".join(heading))
        )
        if is_endless or has_list:
            loop = Loop(variable, heading[2:], self._commands(until=("done",)))
            self._next()
            return [loop]
        branch = self._fill(self._new_branch(keyword.line, opening), until=("done",))
        self._next()
        branch.body = [Loop(variable, ["$(unknown)"], branch.body)]
        return [*condition, branch]

    def _function(self) -> Function:
        self._accept("function")
        name = self._next()
        if self._peek().text + self._peek(1).text == "()":
            self._position += 2
        self._skip_line_ends()
        function = Function(name.text, name.line, self._command())
        self._functions.append(function)
        return function

    def _simple_command(self) -> SimpleCommand:
        command = SimpleCommand()
        while True:
            token = self._peek()
            if token.kind == "word":
                command.words.append(self._next().text)
            elif token.kind == "array":
                command.words.append(self._next().text)
                command.items = [word for word in self._words_until(")") if word != "\n"]
                break
            elif token.kind == "redirection":
                self._next()
                if self._peek().kind == "word":
                    target = self._next().text
                    command.input = target if token.text == "<" else command.input
            elif not self._continues_on_a_later_line():
                break
        self._programs.add(next((word for word in command.words if not ASSIGNMENT.fullmatch(word)), ""))
        return command

    def _continues_on_a_later_line(self) -> bool:
        """Move to the next line if it starts with a flag, which can only belong to the command before it."""
        line_ends = 0
        while self._peek(line_ends).text == "\n":
            line_ends += 1
        is_continued = self._peek(line_ends).text.startswith("-")
        if is_continued:
            self._position += line_ends
        return is_continued


def _is_step(pipeline: list[Node]) -> bool:
    """Return whether a pipeline ends in a step that is expected to succeed, as opposed to a test."""
    if not pipeline or not isinstance(pipeline[-1], SimpleCommand):
        return False
    command = pipeline[-1]
    words = [word for word in command.words if not ASSIGNMENT.fullmatch(word) and word != "sudo"]
    if not words:  # An assignment fails if a command in it does.
        return not re.search(SUBSTITUTION, " ".join(command.words))
    if {"--check", "--dry-run"}.intersection(words):
        return False
    return bool(_GIT_STEPS.intersection(words)) if words[0] == "git" else words[0] in _STEPS
