"""Finding the branches of a script that decide the recipe, and asking the user which of them are taken."""

from collections.abc import Collection, Sequence
from pathlib import Path

from buildtool.adopt import command_reader
from buildtool.adopt.recipe_skeleton import RecipeSkeleton
from buildtool.adopt.shell_interpreter import JumpPolicy, ShellScript
from buildtool.adopt.shell_parser import ScriptBranch
from buildtool.errors import UsageError
from buildtool.privacy import masking

# The script is read twice for each branch.
_MAX_BRANCHES = 200
_CHOICE_HINT = "Name the branches that your run takes, as in `--branches 1,3`, or give `--branches none`."


def read_script(script: ShellScript, folder: Path, taken: Collection[int] | None) -> RecipeSkeleton:
    """Return the skeleton of the recipe that a script amounts to, if it takes the branches numbered in `taken`.

    If `taken` is None, raise `UsageError` with the list to choose from, unless no branch changes the recipe.
    """
    if taken is not None:
        return _read_one_way(script, folder, _validate_choice(script, taken), JumpPolicy.ALL)
    if len(script.branches) > _MAX_BRANCHES:
        raise UsageError(
            f"--from has {len(script.branches):,} branches; the limit is {_MAX_BRANCHES}.",
            "Give a script with only the build and the launch.",
            id="script-too-many-branches",
        )
    every_number = {branch.number for branch in script.branches}
    with_none = _read_one_way(script, folder, set(), JumpPolicy.ALL)
    with_all = _read_one_way(script, folder, every_number, JumpPolicy.NONE)
    # A branch decides the recipe if taking it alone, or leaving only it out, makes a difference.
    deciding = []
    for branch in script.branches:
        alone = _read_one_way(script, folder, _numbers_with_parents([branch]), JumpPolicy.SUCCESSFUL)
        # A branch that only ends the script before it does anything, as for --help, is no way to run it.
        changes_alone = alone != with_none and not alone.is_empty
        other_numbers = every_number - {branch.number}
        if changes_alone or _read_one_way(script, folder, other_numbers, JumpPolicy.NONE) != with_all:
            deciding.append(branch)
    if deciding or with_all != with_none:
        raise _which_branches_error(deciding or script.branches)
    for omission in with_all.not_carried:
        with_none.note_not_carried(omission)
    return with_none


def _read_one_way(
    script: ShellScript, folder: Path, taken: Collection[int], jumps: JumpPolicy
) -> RecipeSkeleton:
    """Return the skeleton of the recipe for one way through the script."""
    skeleton = RecipeSkeleton()
    command_reader.read_commands(script.list_commands(taken, jumps), folder, skeleton)
    return skeleton


def _numbers_with_parents(branches: Sequence[ScriptBranch]) -> set[int]:
    """Return the numbers of these branches, and of the branches that enclose them."""
    numbers = {branch.number for branch in branches}
    parents = [branch.parent for branch in branches if branch.parent]
    if parents:
        numbers |= _numbers_with_parents(parents)
    return numbers


def _validate_choice(script: ShellScript, numbers: Collection[int]) -> set[int]:
    """Return the chosen branches with the branches that enclose them. Raise `UsageError` if no run can take them."""
    for number in numbers:
        if not 1 <= number <= len(script.branches):
            raise UsageError(
                f"The script has no branch {number}.",
                "Run without --branches for the list.",
                id="no-such-script-branch",
            )
    taken = _numbers_with_parents([script.branches[number - 1] for number in numbers])
    first_of_choice: dict[int, int] = {}
    for number in sorted(taken):
        branch = script.branches[number - 1]
        first = first_of_choice.setdefault(branch.choice, number)
        if first != number:
            raise UsageError(
                f"Branches {first} and {number} are alternatives, so no run takes both.",
                "Name one of them.",
                id="script-branches-exclusive",
            )
    return taken


def _which_branches_error(branches: Sequence[ScriptBranch]) -> UsageError:
    """Return the error that lists branches for the user to choose from."""
    lines = [
        "The recipe depends on which of these branches the script takes, and nothing is run to find out:"
    ]
    branches_as_json = []
    for branch in branches:
        opening = masking.mask_script(branch.opening)[:120]
        lines.append(f"  {branch.number}: line {branch.line}: {opening}")
        branches_as_json.append({"number": branch.number, "line": branch.line, "opening": opening})
    return UsageError(
        "\n".join(lines), _CHOICE_HINT, id="script-branches-undecided", data={"branches": branches_as_json}
    )
