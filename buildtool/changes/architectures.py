"""Finding the model architectures that a line of libllama belongs to."""

from collections import deque

from buildtool.changes import guards, references
from buildtool.changes.references import Code, SourceIndex, Symbol
from buildtool.changes.syntax import descendants, text_of

MODELS_FOLDER = "src/models/"

_NAMES_FILE = "src/llama-arch.cpp"
# Code that more architectures lead to is shared, and the recipe's own models exercise it.
_MOST_ARCHITECTURES = 16


class Architectures:
    """The source of libllama, in which to look up the architectures of a line."""

    def __init__(self, source: SourceIndex) -> None:
        self._source = source
        self._names = _gguf_names(source)

    def of_line(self, file: str, line: int) -> frozenset[str]:
        """Return the architectures that a line names or stands under, or else those of its model's class."""
        words = self._source.words_on_line(file, line)
        if not words:
            return frozenset()
        names = frozenset[str]().union(*(guards.named_in(word.node, self._names) for word in words))
        names = names or guards.nearest(words[-1].node, self._names)
        if not names and file.startswith(MODELS_FOLDER):
            names = self._of_model_code(words[-1])
        return names if len(names) <= _MOST_ARCHITECTURES else frozenset()

    def _of_model_code(self, code: Code) -> frozenset[str]:
        """Walk from a class to the label that creates it. A base class has none, so go on to its users."""
        names: set[str] = set()
        pending = deque([_class_or_function(code)])
        visited = set(pending)
        while pending and len(names) <= _MOST_ARCHITECTURES:
            symbol = pending.popleft()
            uses = self._source.uses(symbol) if symbol else []
            outside = [use for use in uses if not use.file.startswith(MODELS_FOLDER)]
            own = {name for use in outside for name in guards.nearest(use.node, self._names)}
            names |= own
            if not own:
                users = {_class_or_function(use) for use in uses if use.file.startswith(MODELS_FOLDER)}
                pending.extend(users - visited)
                visited |= users
        return frozenset(names)


def _class_or_function(code: Code) -> Symbol | None:
    return references.outermost_class(code) or references.owner(code)


def _gguf_names(source: SourceIndex) -> dict[bytes, str]:
    """Return each architecture's name in GGUF files, from the table of `{LLM_ARCH_LLAMA, "llama"}`."""
    if _NAMES_FILE not in source:
        return {}
    names: dict[bytes, str] = {}
    for node in descendants(source.root(_NAMES_FILE)):
        if node.type == "initializer_list" and node.named_child_count == 2:
            constant, name = node.named_children
            if text_of(constant).startswith(b"LLM_ARCH_") and name.type == "string_literal":
                names.setdefault(text_of(constant), text_of(name).strip(b'"').decode(errors="replace"))
    names.pop(b"LLM_ARCH_UNKNOWN", None)
    return names
