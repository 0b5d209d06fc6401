"""Splitting a profile's `args` into words, as they were pasted from a shell."""

import re
import shlex
from typing import Any

from buildtool.recipe import serveroptions
from buildtool.recipe.serveroptions import OptionKind

_PIECE = re.compile(
    r"""
      (?P<quoted> '[^']*' | "(?:\\.|[^"\\])*" )
    | (?P<continuation> \\[ \t]*(?:\n|\Z) | (?<!\S)\\(?=\s) | \\(?=[ \t]+--?[a-zA-Z]) )  # YAML may have folded it
    | (?P<comment> (?<!\S)\#[^\n]* | `\#[^`\n]*` )
    | \\?.
    """,
    re.VERBOSE | re.DOTALL,
)
_FLAG_WITH_VALUE = re.compile(r"--?[a-zA-Z][\w-]*(\s|=.*\s\\$)")


class FoldedCommentError(ValueError):
    """A comment whose end was lost when YAML joined its line to the next."""


def split_args(value: Any, *, is_folded: bool = False) -> Any:
    """Return `args` as a list of words.

    They are one string, or a list in which an item may be a flag with its value, as "-c 4096". Any other value
    is returned as it is, for validation to refuse. `is_folded` says that YAML has joined the string's lines.
    """
    if isinstance(value, str):
        return _split_command(value, is_folded=is_folded)
    if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
        return value
    args = []
    for item in value:
        if _FLAG_WITH_VALUE.match(item):
            args += _split_command(item, is_folded=False)
        else:
            args.append(item)
    return args


def _split_command(command: str, *, is_folded: bool) -> list[str]:
    """Split text as a shell would, after removing its comments and line continuations."""
    kept_pieces: list[str] = []
    position = 0
    while piece := _PIECE.match(command, position):
        position = piece.end()
        if piece["continuation"]:
            kept_pieces.append(" ")
        elif not piece["comment"]:
            kept_pieces.append(piece[0].replace("\\\n", " "))
        elif _ends_in_flag_for_text("".join(kept_pieces)):
            # This is a value and no comment, as in --reverse-prompt ###.
            kept_pieces.append(piece[0][0])
            position = piece.start() + 1
        elif is_folded and piece[0].startswith("#") and re.search(r"\s--?[a-zA-Z]", piece[0]):
            raise FoldedCommentError(
                "YAML joins these lines, so a # comment would swallow the flags after it"
            )
    return shlex.split("".join(kept_pieces))


def _ends_in_flag_for_text(command: str) -> bool:
    """Return whether the last word is a flag that takes free text or a secret, either of which may start with #."""
    args = command.split()
    return bool(args) and serveroptions.find_option(args[-1]).kind in (OptionKind.TEXT, OptionKind.SECRET)
