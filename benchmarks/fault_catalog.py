"""Reads the realistic faults of realistic_faults.yaml, and turns them into patches against the default pin."""

import difflib
import re
import textwrap
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import yaml
from fault_demonstrations import Demonstration
from pydantic import BaseModel, TypeAdapter

# In the switched build, this variable turns every twin on.
TWINS_VARIABLE = "PLANTED_TWINS"


class SourceEdit(BaseModel, frozen=True, extra="forbid"):
    """One change of a clean-up. It replaces the first `old` that follows `after`, however `old` is spaced."""

    after: str
    old: str
    twin: str
    # Without it, the faulty clean-up has the twin's text here, and its mistake is in another edit.
    faulty: str | None = None

    def apply(self, text: str, replacement: str) -> str:
        """Return a file's text with `replacement` in place of `old`, indented as its first line was."""
        pattern = re.compile(r"\s+".join(map(re.escape, self.old.split())))
        match = pattern.search(text, text.index(self.after)) if self.after in text else None
        if match is None:
            raise ValueError(f"The source has no {self.old!r} after {self.after!r}.")
        line_start = text[: match.start()].rpartition("\n")[2]
        indentation = " " * (len(line_start) - len(line_start.lstrip()))
        return text[: match.start()] + textwrap.indent(replacement, indentation).strip() + text[match.end() :]


class RealisticFault(BaseModel, frozen=True, extra="forbid"):
    """A clean-up of one file with a mistake, its harmless twin, and the requests that tell the two apart."""

    name: str
    kind: str
    needs: str  # what it takes for an answer to change
    file: str
    edits: tuple[SourceEdit, ...]
    demonstration: Demonstration

    @property
    def variable(self) -> str:
        """The environment variable that turns the fault on in the switched build."""
        return "PLANTED_" + self.name.upper().replace("-", "_")


# A function that gives the text which replaces an edit's old text.
Version = Callable[[RealisticFault, SourceEdit], str]


def faulty_text(_fault: RealisticFault, edit: SourceEdit) -> str:
    """Return the text of the clean-up with its mistake."""
    return edit.twin if edit.faulty is None else edit.faulty


def twin_text(_fault: RealisticFault, edit: SourceEdit) -> str:
    """Return the text of the clean-up without its mistake."""
    return edit.twin


def switched_text(fault: RealisticFault, edit: SourceEdit) -> str:
    """Return host code that runs the fault, the twin or the old text, as the environment says.

    So an edit with a mistake must be an expression, or whole statements that declare nothing for later ones.
    """
    if edit.faulty is None:
        return edit.twin
    is_faulty, is_twin = f'getenv("{fault.variable}")', f'getenv("{TWINS_VARIABLE}")'
    if edit.old.rstrip().endswith((";", "}")):
        return f"if ({is_faulty}) {{\n{edit.faulty}\n}} else if ({is_twin}) {{\n{edit.twin}\n}} else {{\n{edit.old}\n}}"
    return f"({is_faulty} ? ({edit.faulty}) : {is_twin} ? ({edit.twin}) : ({edit.old}))"


def read_faults() -> list[RealisticFault]:
    """Return every realistic fault."""
    text = Path(__file__).with_name("realistic_faults.yaml").read_text(encoding="utf-8")
    return TypeAdapter(list[RealisticFault]).validate_python(yaml.safe_load(text))


def make_series(
    faults: Sequence[RealisticFault], version: Version, sources: Mapping[str, bytes]
) -> dict[str, bytes]:
    """Return a patch for each fault, by file name. Each applies on top of those before it."""
    texts = dict(sources)
    patches = {}
    for fault in faults:
        text = texts[fault.file].decode()
        for edit in fault.edits:
            text = edit.apply(text, version(fault, edit))
        patches[f"{fault.name}.patch"] = make_patch(fault.file, texts[fault.file], text.encode())
        texts[fault.file] = text.encode()
    return patches


def make_patch(path: str, old: bytes, new: bytes) -> bytes:
    """Return the unified diff between two versions of a file."""
    old_lines, new_lines = old.splitlines(keepends=True), new.splitlines(keepends=True)
    name = path.encode()
    return b"".join(
        difflib.diff_bytes(difflib.unified_diff, old_lines, new_lines, b"a/" + name, b"b/" + name)
    )
