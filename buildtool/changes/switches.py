"""Finding the environment variables that a series' own lines read."""

from collections.abc import Collection, Iterator

from tree_sitter import Node

from buildtool.changes import attribution, conditionals, syntax, uncompiled
from buildtool.changes.syntax import text_of
from buildtool.source.gitstore import GitStore


def find_switches(git: GitStore, old_tree: str, new_tree: str) -> frozenset[str]:
    """Return the variables that the changed lines between two trees read by `getenv("NAME")`, compiled or not."""
    changes = git.changes(old_tree, new_tree)
    paths = [path for path, status in changes.items() if status != "D" and uncompiled.is_source(path)]
    switches: set[str] = set()
    for path, text in git.read(new_tree, paths).items():
        if b"getenv" in text:
            switches |= read_on_lines(text, attribution.added_lines(git, path, old_tree, new_tree))
    return frozenset(switches)


def read_on_lines(text: bytes, lines: Collection[int]) -> set[str]:
    """Return the variables that a source file reads by a `getenv` call on one of these lines."""
    calls = _getenv_calls(conditionals.parse_source(text), first_line=1)
    return {name for name, call_lines in calls if any(line in lines for line in call_lines)}


def _getenv_calls(root: Node, first_line: int) -> Iterator[tuple[str, range]]:
    """Yield the variable and the lines of each call."""
    pending = [root]
    while pending:
        node = pending.pop()
        if b"getenv" not in text_of(node):
            continue
        pending += node.children
        line = first_line + node.start_point.row
        if node.type == "preproc_arg":  # the grammar leaves the body of a macro unread
            yield from _getenv_calls(syntax.parse(b"void macro() { %s; }" % text_of(node)), line)
        elif name := _variable_read(node):
            yield name, range(line, first_line + node.end_point.row + 1)


def _variable_read(node: Node) -> str | None:
    function = node.child_by_field_name("function")
    arguments = node.child_by_field_name("arguments")
    if function is None or arguments is None or text_of(function).rpartition(b"::")[2] != b"getenv":
        return None
    if [argument.type for argument in arguments.named_children] != ["string_literal"]:
        return None
    return text_of(arguments.named_children[0]).strip(b'"').decode(errors="replace")
