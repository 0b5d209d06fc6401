"""Holds the text of a unit after preprocessing, and finds the uses of `__LINE__` in it."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product

# The preprocessor is told to put this number for __LINE__, so that code which has only moved reads the same.
LINE_MARK = b"1357924"


@dataclass(frozen=True)
class PreprocessedUnit:
    """A unit after preprocessing."""

    files: Mapping[str, bytes]  # what is left of each file of the tree, with every line at its own number
    digest: str  # of all of the text, with the system's headers and without line numbers


def lines_that_use_their_number(unit: PreprocessedUnit) -> set[tuple[str, int]]:
    """Return the file and number of each line that uses __LINE__."""
    lines: set[tuple[str, int]] = set()
    for path, text in unit.files.items():
        for numbers in _marked_lines(text).values():
            lines.update((path, number) for number in numbers)
    return lines


def moved_line_numbers(old: PreprocessedUnit, new: PreprocessedUnit) -> set[tuple[int, int]]:
    """Return the old and the new number of each line that uses __LINE__ and has moved."""
    moves = set()
    for path, new_text in new.files.items():
        if path not in old.files or old.files[path] == new_text:
            continue
        old_numbers_by_line = _marked_lines(old.files[path])
        for line, new_numbers in _marked_lines(new_text).items():
            for old_number, new_number in product(old_numbers_by_line.get(line, []), new_numbers):
                if old_number != new_number:
                    moves.add((old_number, new_number))
    return moves


def _marked_lines(text: bytes) -> dict[bytes, list[int]]:
    """Return the text of each line that uses __LINE__, with the numbers at which that text stands."""
    numbers_by_line = defaultdict(list)
    for number, line in enumerate(text.split(b"\n"), 1):
        if LINE_MARK in line:
            numbers_by_line[line.strip()].append(number)
    return numbers_by_line
