"""Finding the branches of a script that decide the recipe, and asking the user which of them are taken."""

from collections.abc import Collection, Sequence
from pathlib import Path

from buildtool import masking
from buildtool.adopt import commands
from buildtool.adopt.draft import Draft
from buildtool.adopt.shell import Jumps, Script
from buildtool.adopt.syntax import Branch
from buildtool.errors import UsageError

_MAX_BRANCHES = 200  # The script is read twice for each.
_HINT = "Name the branches that your run takes, as in `--branches 1,3`, or give `--branches none`."


def read_script(script: Script, folder: Path, taken: Collection[int] | None) -> Draft:
    """Return what a script says if it takes the branches with these numbers.

    With None, raise `UsageError` with the list to choose from, unless no branch changes the recipe.
    """
    if taken is not None:
        return _draft(script, folder, _checked_choice(script, taken), Jumps.ALL)
    if len(script.branches) > _MAX_BRANCHES:
        raise UsageError(
            f"--from has {len(script.branches):,} branches; the limit is {_MAX_BRANCHES}.",
            "Give a script with only the build and the launch.",
        )
    every_number = {branch.number for branch in script.branches}
    with_none = _draft(script, folder, set(), Jumps.ALL)
    with_all = _draft(script, folder, every_number, Jumps.NONE)
    deciding = []
    for branch in script.branches:
        alone = _draft(script, folder, _with_parents([branch]), Jumps.SUCCESSFUL)
        # A branch that only ends the script before it does anything, as for --help, is no way to run it.
        changes_alone = alone != with_none and not alone.is_empty
        if changes_alone or _draft(script, folder, every_number - {branch.number}, Jumps.NONE) != with_all:
            deciding.append(branch)
    if deciding or with_all != with_none:
        raise _question(deciding or script.branches)
    for what in with_all.not_carried:
        with_none.leave(what)
    return with_none


def _draft(script: Script, folder: Path, taken: Collection[int], jumps: Jumps) -> Draft:
    draft = Draft()
    commands.read(script.commands(taken, jumps), folder, draft)
    return draft


def _with_parents(branches: Sequence[Branch]) -> set[int]:
    """Return the numbers of these branches, and of those that they lie in."""
    parents = [branch.parent for branch in branches if branch.parent]
    return {branch.number for branch in branches} | (_with_parents(parents) if parents else set())


def _checked_choice(script: Script, numbers: Collection[int]) -> set[int]:
    for number in numbers:
        if not 1 <= number <= len(script.branches):
            raise UsageError(f"The script has no branch {number}.", "Run without --branches for the list.")
    taken = _with_parents([script.branches[number - 1] for number in numbers])
    first_of_choice: dict[int, int] = {}
    for number in sorted(taken):
        first = first_of_choice.setdefault(script.branches[number - 1].choice, number)
        if first != number:
            raise UsageError(
                f"Branches {first} and {number} are alternatives, so no run takes both.", "Name one of them."
            )
    return taken


def _question(branches: Sequence[Branch]) -> UsageError:
    openings = {branch.number: masking.mask_script(branch.opening)[:120] for branch in branches}
    lines = [f"  {branch.number}: line {branch.line}: {openings[branch.number]}" for branch in branches]
    listed = [
        {"number": branch.number, "line": branch.line, "opening": openings[branch.number]}
        for branch in branches
    ]
    message = (
        "The recipe depends on which of these branches the script takes, and nothing is run to find out:"
    )
    return UsageError("\n".join([message, *lines]), _HINT, data={"branches": listed})
