"""Reads the terminal sessions that a page shows, and compares them with what their commands really print."""

import re
from dataclasses import dataclass

from support import CHECKOUT

README = CHECKOUT / "README.md"
WALKTHROUGHS = CHECKOUT / "docs/walkthroughs"

_CONSOLE_BLOCK = re.compile(r"^```console\n(.*?)^```", re.DOTALL | re.MULTILINE)
_COMMAND_AND_OUTPUT = re.compile(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)
# Hashes, counts, times and the machine's arch differ from run to run.
_FIGURE = re.compile(r"\b[0-9a-z]?[0-9a-f]{8,}\b|x86_64|aarch64|(?<!\w)[-+]?\d+(?:[.,]\d+)*(?:e[-+]\d+)?")
# Which server was faster depends on the machine and its load, and only a card has VRAM.
_MEASURED_LINE = re.compile(r"decode |prefill |VRAM |No speed-up |This build decodes |  buildtool deploy ")


@dataclass(frozen=True)
class ShownCommand:
    """A command of a page, and the lines that the page shows after it."""

    text: str
    shown_lines: list[str]


def read_commands(page):
    """Return the commands of a page's `console` blocks, in order."""
    commands = []
    for block in _CONSOLE_BLOCK.findall(page.read_text()):
        for text, output in _COMMAND_AND_OUTPUT.findall(block):
            commands.append(ShownCommand(text, output.splitlines()))
    return commands


def _without_figures(text):
    return " ".join(_FIGURE.sub("N", text).split())


def find_missing_line(shown_lines, printed):
    """Return the first shown line that was not printed in its place, or None. A page's `…` stands for any text."""
    rest = _without_figures(printed)
    for line in shown_lines:
        if _MEASURED_LINE.match(line):
            continue
        for part in filter(None, map(_without_figures, line.split("…"))):
            _, match, rest = rest.partition(part)
            if not match:
                return line
    return None
