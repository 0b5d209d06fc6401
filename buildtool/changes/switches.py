"""Finds the environment variables that a series' own lines read."""

from collections.abc import Collection, Iterator

from tree_sitter import Node

from buildtool.changes import attribution, conditionals, syntax, uncompiled
from buildtool.changes.syntax import text_of
from buildtool.source.gitstore import GitStore


def find_switches(git: GitStore, old_tree: str, new_tree: str) -> frozenset[str]:
    """Return the variables that the changed lines between two trees read by `getenv("NAME")`, compiled or not."""
    changes = git.changed_paths(old_tree, new_tree)
    paths = [path for path, status in changes.items() if status != "D" and uncompiled.is_source_file(path)]
    switches: set[str] = set()
    for path, text in git.read_files(new_tree, paths).items():
        if b"getenv" in text:
            switches |= switches_read_on_lines(text, attribution.added_lines(git, path, old_tree, new_tree))
    return frozenset(switches)


def switches_read_on_lines(text: bytes, lines: Collection[int]) -> set[str]:
    """Return the variables that a source file reads by a `getenv` call on one of these lines."""
    names = set()
    for name, call_lines in _find_getenv_calls(conditionals.parse_source(text), first_line=1):
        if any(line in lines for line in call_lines):
            names.add(name)
    return names


def _find_getenv_calls(root: Node, first_line: int) -> Iterator[tuple[str, range]]:
    """Yield the variable and the lines of each `getenv` call below `root`, whose text starts at `first_line`."""
    pending = [root]
    while pending:
        node = pending.pop()
        if b"getenv" not in text_of(node):
            continue
        pending += node.children
        line = first_line + node.start_point.row
        if node.type == "preproc_arg":
            # The grammar leaves the body of a macro unread, so it is parsed as the body of a function.
            yield from _find_getenv_calls(syntax.parse(b"void macro() { %s; }" % text_of(node)), line)
            continue
        name = _variable_read_by(node)
        if name:
            last_line = first_line + node.end_point.row
            yield name, range(line, last_line + 1)


def _variable_read_by(node: Node) -> str | None:
    """Return NAME if a node is the call `getenv("NAME")`, and otherwise None."""
    function = node.child_by_field_name("function")
    arguments = node.child_by_field_name("arguments")
    if function is None or arguments is None or text_of(function).rpartition(b"::")[2] != b"getenv":
        return None
    if [argument.type for argument in arguments.named_children] != ["string_literal"]:
        return None
    return text_of(arguments.named_children[0]).strip(b'"').decode(errors="replace")
