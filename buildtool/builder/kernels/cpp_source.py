"""Finds the body of a function or a branch in C++ source. Code that is written in an unusual way is not found."""

import re
from dataclasses import dataclass

_COMMENT_OR_LITERAL = re.compile(r"""//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'""", re.DOTALL)
_CONDITIONAL_DIRECTIVE = re.compile(r"^\s*#\s*(if|el|endif)", re.MULTILINE)
_OPENING_BRACE = re.compile(r"\s*\{")
_CLOSING_BRACKETS = {"(": ")", "{": "}"}


@dataclass(frozen=True)
class CodeBlock:
    """The place of a function's or a branch's body in a file."""

    parameters: tuple[str, ...]  # the names of a function's template parameters
    start: int  # the offset just after the opening brace
    end: int  # the offset of the closing brace


def blank_comments_and_literals(text: str) -> str:
    """Return the text with spaces in place of comments and literals, so that every offset is unchanged."""
    return _COMMENT_OR_LITERAL.sub(lambda match: re.sub(r"[^\n]", " ", match[0]), text)


def find_closing_bracket(code: str, offset: int) -> int | None:
    """Return the offset at which the parenthesis or brace at `offset` closes, or None if it never does."""
    opening = code[offset]
    closing = _CLOSING_BRACKETS[opening]
    depth = 0
    for bracket in re.compile(f"[{opening}{closing}]").finditer(code, offset):
        depth += 1 if bracket[0] == opening else -1
        if depth == 0:
            return bracket.start()
    return None


def find_function_body(text: str, name: str, return_type: str = "void") -> CodeBlock | None:
    """Return the body of a top-level host function, or None unless it has exactly one definition.

    The body must close at the start of a line, and must hold only whole preprocessor conditionals.
    """
    code = blank_comments_and_literals(text)
    signature_start = rf"^(?:template\s*<([^\n]*)>\s*)?(?:static\s+|inline\s+)*{return_type}\s+{name}\s*\("
    bodies = []
    for signature in re.finditer(signature_start, code, re.MULTILINE):
        arguments_end = find_closing_bracket(code, signature.end() - 1)
        brace = _OPENING_BRACE.match(code, arguments_end + 1) if arguments_end else None
        if not brace:
            # This is only a declaration.
            continue
        start = brace.end()
        end = find_closing_bracket(code, start - 1)
        if end is None or code[end - 1] != "\n" or not _has_balanced_conditionals(code[start:end]):
            return None
        bodies.append(CodeBlock(_parameter_names(signature[1] or ""), start, end))
    return bodies[0] if len(bodies) == 1 else None


def _parameter_names(template_parameters: str) -> tuple[str, ...]:
    """Return the names in a list of template parameters, such as "typename T, int n = 1"."""
    names = []
    for parameter in template_parameters.split(","):
        words = re.findall(r"\w+", parameter.partition("=")[0])
        if words:
            names.append(words[-1])
    return tuple(names)


def find_branch_bodies(text: str, opening: str) -> list[CodeBlock]:
    """Return the blocks that follow the regular expression `opening`, which ends in their opening brace.

    The last block comes first, so that editing one block leaves the offsets of the remaining blocks valid.
    """
    code = blank_comments_and_literals(text)
    bodies = []
    for match in re.finditer(opening, code):
        start = match.end()
        end = find_closing_bracket(code, start - 1)
        if end is None:
            continue
        body = code[start:end]
        closes_on_own_line = body.rstrip(" ").endswith("\n")
        if closes_on_own_line and _has_balanced_conditionals(body):
            bodies.append(CodeBlock((), start, end))
    return bodies[::-1]


def _has_balanced_conditionals(body: str) -> bool:
    """Return whether every #if, #else and #endif in a body belongs to a conditional that lies wholly inside it."""
    depth = 0
    for directive in _CONDITIONAL_DIRECTIVE.findall(body):
        if directive == "if":
            depth += 1
        elif depth == 0:
            return False
        elif directive == "endif":
            depth -= 1
    return depth == 0
