"""Parsing a shell script into a tree of commands, branches, loops and functions.

The parser is lenient, since people paste commands with comments between their lines.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass, field

from buildtool.adopt.shell_lexer import ShellToken, tokenize
from buildtool.errors import UsageError

ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL)
# The commands that declare variables.
DECLARING_COMMANDS = ("export", "local", "readonly", "declare")
MAX_DEPTH = 50

_CASE_ENDS = (";;", ";;&", ";&")
_CLOSING_WORDS = ("then", "elif", "else", "fi", "do", "done", "esac", "}", ")", *_CASE_ENDS)
# A script expects these commands to succeed, so what follows them after && always runs. Any other may be a test.
_STEPS = (
    *("cd", "pushd", "popd", "mkdir", "rm", "cp", "mv", "ln", "chmod"),
    *("echo", "printf", "sleep", "true", ":"),
    *("source", ".", "cmake", "make", "ninja", "patch", "gh", "apt", "apt-get", *DECLARING_COMMANDS),
)
_GIT_STEPS = {"clone", "fetch", "pull", "checkout", "switch", "reset", "clean", "submodule", "apply", "am"}


@dataclass
class SimpleCommand:
    """A command as it is written."""

    words: list[str] = field(default_factory=list)
    input: str | None = None  # the file after <
    items: list[str] | None = None  # the items of the array, if the last word is NAME=(


@dataclass
class ScriptBranch:
    """Commands that run only under some condition."""

    number: int  # from 1, in the order in which the scripts are read
    script_name: str
    line: int
    opening: str  # the words that start it, for the user to recognise
    parent: "ScriptBranch | None"
    choice: int  # the same for the alternatives of one `if` or `case`
    body: list["ShellNode"] = field(default_factory=list)


@dataclass
class ShellLoop:
    """A loop that sets a variable to each of its words."""

    variable: str | None  # None for a loop that only repeats its body
    words: list[str]
    body: list["ShellNode"]


@dataclass
class ShellFunction:
    """The definition of a shell function."""

    name: str
    line: int
    body: list["ShellNode"]


@dataclass
class Subshell:
    """Commands whose variables and working folder don't outlast them."""

    body: list["ShellNode"]


ShellNode = SimpleCommand | ScriptBranch | ShellLoop | ShellFunction | Subshell


def parse_script(text: str, name: str, branches: list[ScriptBranch]) -> list[ShellNode]:
    """Return a script's tree. Its branches are added to `branches`, and numbered after those already there."""
    return _ShellParser(text, name, branches).parse_script()


class _ShellParser:
    """A recursive-descent parser. It records each branch that it meets in `branches`."""

    def __init__(self, text: str, name: str, branches: list[ScriptBranch]) -> None:
        self.branches = branches
        self._name = name
        self._tokens = [token for token in tokenize(text) if token.kind != "document"]
        self._position = 0
        self._depth = 0
        self._enclosing_branch: ScriptBranch | None = None
        self._functions: list[ShellFunction] = []
        self._called_programs: set[str] = set()

    def parse_script(self) -> list[ShellNode]:
        """Return the tree of the whole script."""
        nodes = self._parse_commands(until=())
        # A function that is never called by its name may still be called, as through a last line "$@".
        last_line = [nodes.pop()] if nodes and isinstance(nodes[-1], SimpleCommand) else []
        for function in self._functions:
            if function.name not in self._called_programs:
                branch = self._new_branch(function.line, f"{function.name}()")
                branch.body.append(SimpleCommand([function.name]))
                nodes.append(branch)
        return nodes + last_line

    def _peek(self, ahead: int = 0) -> ShellToken:
        """Return a coming token without moving. Past the end of the script, this is the `end` token."""
        return self._tokens[min(self._position + ahead, len(self._tokens) - 1)]

    def _advance(self) -> ShellToken:
        """Move past the next token, and return it."""
        token = self._peek()
        self._position += 1
        return token

    def _accept(self, *texts: str) -> bool:
        """Move past the next token if it is one of these, and return whether it was."""
        is_next = self._peek().text in texts
        if is_next:
            self._position += 1
        return is_next

    def _skip_line_ends(self) -> None:
        while self._accept("\n"):
            pass

    def _words_until(self, *ends: str) -> list[str]:
        """Return the text of each token before one of `ends`, and move past that ending token."""
        words = []
        while self._peek().kind not in ("end", "unclosed") and not self._accept(*ends):
            words.append(self._advance().text)
        return words

    def _text_since(self, position: int) -> str:
        """Return the tokens from a position up to the present one, as one line."""
        return " ".join(token.text for token in self._tokens[position : self._position] if token.text != "\n")

    def _new_branch(self, line: int, opening: str, choice: int | None = None) -> ScriptBranch:
        """Record and return a branch with no body yet. Without `choice`, it is no alternative to an earlier branch."""
        number = len(self.branches) + 1
        branch = ScriptBranch(number, self._name, line, opening, self._enclosing_branch, choice or number)
        self.branches.append(branch)
        return branch

    def _parse_body(self, branch: ScriptBranch, until: Collection[str]) -> ScriptBranch:
        """Parse the body of a branch into it, and return the branch."""
        self._enclosing_branch = branch
        branch.body += self._parse_commands(until)
        self._enclosing_branch = branch.parent
        return branch

    def _parse_commands(self, until: Collection[str]) -> list[ShellNode]:
        """Parse up to one of these closing words, which is not consumed. Any other closing word is skipped."""
        nodes: list[ShellNode] = []
        while self._peek().kind != "end" and self._peek().text not in until:
            token = self._peek()
            is_separator = token.kind == "operator" and token.text != "("
            if is_separator or token.text in _CLOSING_WORDS:
                self._advance()
                continue
            chain = self._parse_chain()
            runs_in_background = self._accept("&")
            nodes += [Subshell(chain)] if runs_in_background else chain
        return nodes

    def _parse_chain(self) -> list[ShellNode]:
        """Parse pipelines that && and || join. A pipeline that depends on a test or a failure is a branch."""
        outer_branch = self._enclosing_branch
        start = self._position
        nodes = self._parse_pipeline()
        last_pipeline = list(nodes)
        operator = None
        branch: ScriptBranch | None = None
        while self._peek().text in ("&&", "||"):
            previous_operator = operator
            token = self._advance()
            operator = token.text
            self._skip_line_ends()
            self._enclosing_branch = outer_branch
            if operator == "||" or not _is_step(last_pipeline):
                branch = self._new_branch(token.line, self._text_since(start))
                nodes.append(branch)
            elif previous_operator == "||":
                # In `a || b && c`, c runs whichever of the two succeeded.
                branch = None
            self._enclosing_branch = branch or outer_branch
            start = self._position
            last_pipeline = self._parse_pipeline()
            if branch:
                branch.body += last_pipeline
            else:
                nodes += last_pipeline
        self._enclosing_branch = outer_branch
        return nodes

    def _parse_pipeline(self) -> list[ShellNode]:
        """Parse commands that | joins. As in a shell, each of them runs in a subshell."""
        is_negated = self._accept("!")
        self._accept("time")
        members = [self._parse_command()]
        while self._accept("|", "|&"):
            self._skip_line_ends()
            members.append(self._parse_command())
        if len(members) == 1 and not is_negated:
            return members[0]
        return [Subshell(member) for member in members]

    def _parse_command(self) -> list[ShellNode]:
        """Parse one simple or compound command, and skip the redirections after it."""
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise UsageError(
                f"{self._name} nests commands past the limit of {MAX_DEPTH} levels.",
                "Simplify the script.",
                id="script-nested-too-deep",
            )
        nodes = self._parse_compound_command()
        if nodes is None:
            nodes = [self._parse_simple_command()]
        while self._peek().kind == "redirection":
            self._position += 2
        self._depth -= 1
        return nodes

    def _parse_compound_command(self) -> list[ShellNode] | None:
        """Parse an `if`, a `case`, a loop, a function or a group. Return None if none of them starts here."""
        token = self._peek()
        if token.text == "if":
            return self._parse_if()
        if token.text == "case":
            return self._parse_case()
        if token.text in ("for", "select", "while", "until"):
            return self._parse_loop()
        has_empty_parentheses = self._peek(1).text + self._peek(2).text == "()"
        if token.text == "function" or (token.kind == "word" and has_empty_parentheses):
            return [self._parse_function()]
        if token.kind == "arithmetic":
            return [SimpleCommand([self._advance().text])]
        if self._accept("{"):
            body = self._parse_commands(until=("}",))
            self._advance()
            return body
        if self._accept("("):
            body = self._parse_commands(until=(")",))
            self._advance()
            return [Subshell(body)]
        if self._accept("[["):
            self._words_until("]]")
            return [SimpleCommand(["[["])]
        return None

    def _parse_if(self) -> list[ShellNode]:
        """Parse an `if` into one branch for each of its `if`, `elif` and `else` parts."""
        nodes: list[ShellNode] = []
        choice = None
        while self._peek().text in ("if", "elif", "else"):
            start = self._position
            keyword = self._advance()
            condition = [] if keyword.text == "else" else self._parse_condition("then")
            branch = self._new_branch(keyword.line, self._text_since(start), choice)
            # Only the first condition is certain to run.
            if choice:
                branch.body += condition
            else:
                nodes += condition
            choice = branch.choice
            nodes.append(self._parse_body(branch, until=("elif", "else", "fi")))
        self._advance()
        return nodes

    def _parse_condition(self, until: str) -> list[ShellNode]:
        """Parse the commands before the keyword `until`, and move past that keyword."""
        condition = self._parse_commands((until,))
        self._advance()
        return condition

    def _parse_case(self) -> list[ShellNode]:
        """Parse a `case` into one branch for each pattern."""
        heading = " ".join(self._words_until("in"))
        nodes: list[ShellNode] = []
        choice = None
        self._skip_line_ends()
        while self._peek().kind not in ("end", "unclosed") and not self._accept("esac"):
            line = self._peek().line
            self._accept("(")
            pattern = "".join(self._words_until(")"))
            branch = self._new_branch(line, f"{heading} in {pattern})", choice)
            nodes.append(self._parse_body(branch, until=("esac", *_CASE_ENDS)))
            # After ;& or ;;& the next alternative may run too.
            choice = branch.choice if self._peek().text == ";;" else None
            self._accept(*_CASE_ENDS)
            self._skip_line_ends()
        return nodes

    def _parse_loop(self) -> list[ShellNode]:
        """Parse a loop. If the script doesn't show that its body runs at least once, it becomes a branch."""
        start = self._position
        keyword = self._advance()
        heading = []  # such as NAME in WORD...
        condition = []
        if keyword.text in ("for", "select"):
            heading = [word for word in self._words_until("do") if word not in (";", "\n")]
        else:
            condition = self._parse_condition("do")
        opening = self._text_since(start)
        variable = heading[0] if heading and heading[0].isidentifier() else None

        is_always_true = condition in ([SimpleCommand(["true"])], [SimpleCommand([":"])])
        is_endless = keyword.text == "while" and is_always_true
        uses_script_arguments = re.search(r"\$\{?[@*]", " ".join(heading))
        has_list = keyword.text == "for" and heading[1:2] == ["in"] and not uses_script_arguments
        if is_endless or has_list:
            loop = ShellLoop(variable, heading[2:], self._parse_commands(until=("done",)))
            self._advance()
            return [loop]
        branch = self._parse_body(self._new_branch(keyword.line, opening), until=("done",))
        self._advance()
        branch.body = [ShellLoop(variable, ["$(unknown)"], branch.body)]
        return [*condition, branch]

    def _parse_function(self) -> ShellFunction:
        self._accept("function")
        name = self._advance()
        if self._peek().text + self._peek(1).text == "()":
            self._position += 2
        self._skip_line_ends()
        function = ShellFunction(name.text, name.line, self._parse_command())
        self._functions.append(function)
        return function

    def _parse_simple_command(self) -> SimpleCommand:
        """Parse a command's words and its input file, and record which program it calls."""
        command = SimpleCommand()
        while True:
            token = self._peek()
            if token.kind in ("word", "arithmetic"):
                command.words.append(self._advance().text)
            elif token.kind == "array":
                command.words.append(self._advance().text)
                command.items = [word for word in self._words_until(")") if word != "\n"]
                break
            elif token.kind == "redirection":
                self._advance()
                if self._peek().kind == "word":
                    target = self._advance().text
                    if token.text == "<":
                        command.input = target
            elif token.kind == "unclosed" or (token.text == "(" and command.words):
                raise UsageError(
                    f"{self._name}, line {token.line}: a shell would stop at this {token.text}.",
                    "Close the quote, or put quotes around a value that has brackets.",
                    id="script-syntax-error",
                )
            elif not self._continues_on_a_later_line():
                break
        program = next((word for word in command.words if not ASSIGNMENT.fullmatch(word)), "")
        self._called_programs.add(program)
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


def _is_step(pipeline: list[ShellNode]) -> bool:
    """Return whether a pipeline ends in a step that is expected to succeed, as opposed to a test."""
    if not pipeline or not isinstance(pipeline[-1], SimpleCommand):
        return False
    command = pipeline[-1]
    words = [word for word in command.words if not ASSIGNMENT.fullmatch(word) and word != "sudo"]
    if not words:
        # An assignment fails if a command in it does.
        return not re.search(r"\$\(|`", " ".join(command.words))
    if {"--check", "--dry-run"}.intersection(words):
        return False
    if words[0] == "git":
        return bool(_GIT_STEPS.intersection(words))
    return words[0] in _STEPS
