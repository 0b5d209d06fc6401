"""Reading the arguments of --sweep."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from buildtool import events
from buildtool.errors import SmokeError, UsageError
from buildtool.models.model_store import ModelFile
from buildtool.recipe import serveroptions
from buildtool.recipe.serveroptions import ServerOption

MODEL_SWEEP_NAMES = ("target", "draft")  # the names that sweep over model files
_PATTERN_OPTIONS = ("--override-tensor", "--spec-draft-override-tensor")
# A single value of these options may itself be a list.
_LIST_OPTIONS = (
    *_PATTERN_OPTIONS,
    "--spec-type",
    "--tensor-split",
    "--device",
    "--override-kv",
    "--lora",
    "--lora-scaled",
)
# An escaped character, a whole quoted string, or any other single character.
_LEXEME = re.compile(r"""\\.|"(?:\\.|[^"\\])*"|'[^']*'|.""", re.DOTALL)


@dataclass(frozen=True)
class Sweep:
    """A setting of the server, with the values to try for it."""

    name: str  # a flag, a variable in capitals, `target` or `draft`
    values: tuple[str, ...]
    # For `target` and `draft`: the file that each value names, or the error from obtaining that file.
    models: Mapping[str, ModelFile | SmokeError] = field(default_factory=dict)


SweepAxis = tuple[Sweep, ...]
"""Sweeps that have equally many values, and that change together."""
SweepValue = tuple[Sweep, str]
"""A sweep with one of its values."""


def parse_axis(argument: str) -> SweepAxis:
    """Read sweeps that change together: A=1,2 & B=3,4, or A+B=1,2 for the same values.

    A combination of values that is given twice is kept once.
    """
    sweeps = []
    for assignment in _split_assignments(argument):
        names, _, value_list = assignment.partition("=")
        sweeps += [_parse_sweep(name.strip(), value_list) for name in names.split("+")]
    if len({len(sweep.values) for sweep in sweeps}) > 1:
        counts = ", ".join(f"{sweep.name} has {len(sweep.values)}" for sweep in sweeps)
        raise UsageError(
            f"Settings that change together need the same number of values: {counts}.",
            "Write them as in --sweep 'ub=512,2048 & b=1024,4096'.",
            id="sweep-lengths-differ",
        )
    distinct_points = dict.fromkeys(zip(*(sweep.values for sweep in sweeps), strict=True))
    axis = []
    for index, sweep in enumerate(sweeps):
        axis.append(replace(sweep, values=tuple(point[index] for point in distinct_points)))
    return tuple(axis)


def list_points(axis: SweepAxis) -> list[list[SweepValue]]:
    """Return, for each point along an axis, the value that each of its sweeps has there."""
    points = []
    for index in range(len(axis[0].values)):
        points.append([(sweep, sweep.values[index]) for sweep in axis])
    return points


def possible_options(name: str) -> list[ServerOption]:
    """Return the server options that a sweep's name may stand for. This needs no binary to ask."""
    return [serveroptions.find_option(spelling) for spelling in (name, f"--{name}", f"-{name}")]


def _split_assignments(argument: str) -> list[str]:
    """Split at each & that has spaces around it and NAME= after it. Any other & is part of a value."""
    first_piece, *later_pieces = _split_outside_brackets(argument, "&")
    assignments = [first_piece]
    for piece in later_pieces:
        if assignments[-1].endswith(" ") and re.match(r" +[\w+-]+=", piece):
            assignments.append(piece)
        else:
            assignments[-1] += f"&{piece}"
    return assignments


def _parse_sweep(name: str, value_list: str) -> Sweep:
    """Return the sweep of `name` over a list that is written A|B or, if it has no |, A,B."""
    option_names = {option.name for option in possible_options(name)}
    pieces = _split_outside_brackets(value_list, "|")
    if len(pieces) == 1:
        pieces = _split_outside_brackets(value_list, ",")
        if len(pieces) > 1 and option_names.intersection(_LIST_OPTIONS):
            events.note(
                f"--sweep {name} is split at its commas into {len(pieces)} values. "
                "To keep a list whole, put | between the values."
            )
    values = tuple(_strip_quotes(piece.strip()) for piece in pieces)
    if not name or not all(values):
        raise UsageError(
            f"--sweep {name} is not NAME=VALUE,VALUE.",
            "Write it as in --sweep spec-draft-n-max=2,4,8.",
            id="sweep-malformed",
        )
    if option_names.intersection(_PATTERN_OPTIONS):
        _require_whole_patterns(name, values)
    return Sweep(name, values)


def _split_outside_brackets(text: str, separator: str) -> list[str]:
    """Split at a separator, except inside brackets or quotes, or after a backslash."""
    pieces = [""]
    open_brackets = 0
    for lexeme in _LEXEME.findall(text):
        if lexeme == separator and open_brackets == 0:
            pieces.append("")
            continue
        pieces[-1] += lexeme
        if lexeme in ("(", "[", "{"):
            open_brackets += 1
        elif lexeme in (")", "]", "}"):
            open_brackets = max(0, open_brackets - 1)
    return pieces


def _strip_quotes(value: str) -> str:
    is_quoted = re.fullmatch(r"""(["'])(?:(?!\1).)*\1""", value)
    return value[1:-1] if is_quoted else value


def _require_whole_patterns(name: str, values: Sequence[str]) -> None:
    """Refuse values of --override-tensor that were split inside their regular expression."""
    for value in values:
        if "=" not in value:
            raise UsageError(
                f"--sweep {name} is split into {len(values)} values, and '{value}' is not PATTERN=BUFFER.",
                "Put a pattern's own | or comma in brackets, as in (up|down), or quote the whole value.",
                id="sweep-pattern-split",
            )
