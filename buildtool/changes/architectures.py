"""Finds the model architectures that a line of libllama belongs to."""

from collections import deque

from buildtool.changes import guards, references
from buildtool.changes.references import SourceIndex, SourceNode, Symbol
from buildtool.changes.syntax import descendants, text_of

MODELS_FOLDER = "src/models/"

_NAMES_FILE = "src/llama-arch.cpp"
# Code that more architectures lead to is shared, and the recipe's own models exercise it.
_MOST_ARCHITECTURES = 16


class ArchitectureIndex:
    """The source of libllama, in which to look up the architectures of a line."""

    def __init__(self, source: SourceIndex) -> None:
        self._source = source
        self._gguf_names = _read_gguf_names(source)

    def architectures_of_line(self, file: str, line: int) -> frozenset[str]:
        """Return the architectures that a line names or is guarded by, or else those of its model's class.

        The result is empty for code that is shared by many architectures.
        """
        words = self._source.words_on_line(file, line)
        if not words:
            return frozenset()
        names = frozenset[str]()
        for word in words:
            names |= guards.constants_spelled_in(word.node, self._gguf_names)
        if not names:
            names = guards.guarding_constants(words[-1].node, self._gguf_names)
        if not names and file.startswith(MODELS_FOLDER):
            names = self._architectures_of_model_code(words[-1])
        return names if len(names) <= _MOST_ARCHITECTURES else frozenset()

    def _architectures_of_model_code(self, code: SourceNode) -> frozenset[str]:
        """Return the architectures of the `case` labels under which the code's class is created.

        A base class has no such label, so the search goes on to the classes that use it.
        """
        names: set[str] = set()
        pending = deque([_class_or_function_of(code)])
        visited = set(pending)
        while pending and len(names) <= _MOST_ARCHITECTURES:
            symbol = pending.popleft()
            if symbol is None:
                continue
            uses = self._source.find_uses(symbol)
            label_names: set[str] = set()
            for use in uses:
                if not use.file.startswith(MODELS_FOLDER):
                    label_names |= guards.guarding_constants(use.node, self._gguf_names)
            names |= label_names
            if not label_names:
                users = {_class_or_function_of(use) for use in uses if use.file.startswith(MODELS_FOLDER)}
                pending.extend(users - visited)
                visited |= users
        return frozenset(names)


def _class_or_function_of(code: SourceNode) -> Symbol | None:
    return references.outermost_class(code) or references.owning_symbol(code)


def _read_gguf_names(source: SourceIndex) -> dict[bytes, str]:
    """Return each architecture's name in GGUF files, from the table of `{LLM_ARCH_LLAMA, "llama"}`."""
    if _NAMES_FILE not in source:
        return {}
    names: dict[bytes, str] = {}
    for node in descendants(source.root_of(_NAMES_FILE)):
        if node.type == "initializer_list" and node.named_child_count == 2:
            constant, name = node.named_children
            if text_of(constant).startswith(b"LLM_ARCH_") and name.type == "string_literal":
                names.setdefault(text_of(constant), text_of(name).strip(b'"').decode(errors="replace"))
    names.pop(b"LLM_ARCH_UNKNOWN", None)
    return names
