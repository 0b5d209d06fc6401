"""Finding the branches of the scripts that decide the recipe, and asking the user which of them are taken."""

from collections.abc import Callable, Collection, Sequence

from buildtool.adopt.launch_files import LaunchFiles
from buildtool.adopt.recipe_skeleton import RecipeSkeleton
from buildtool.adopt.shell_interpreter import JumpPolicy, ScriptRoute
from buildtool.adopt.shell_parser import ScriptBranch
from buildtool.errors import UsageError
from buildtool.privacy import masking

# The files are read twice for each branch.
_MAX_BRANCHES = 200
_CHOICE_HINT = "Name the branches that your run takes, as in `--branches 1,3`, or give `--branches none`."

# Returns the skeleton of the recipe for one way through the scripts.
RouteReader = Callable[[ScriptRoute], RecipeSkeleton]


def read_chosen_route(read: RouteReader, files: LaunchFiles, taken: Collection[int] | None) -> RecipeSkeleton:
    """Return the skeleton of the recipe that the files amount to, if they take the branches numbered in `taken`.

    If `taken` is None, raise `UsageError` with the list to choose from, unless no branch changes the recipe.
    """
    _find_all_scripts(read, files)
    branches = list(files.branches)
    if taken is not None:
        return read(ScriptRoute(_validate_choice(branches, taken)))
    if len(branches) > _MAX_BRANCHES:
        raise UsageError(
            f"The scripts have {len(branches):,} branches; the limit is {_MAX_BRANCHES}.",
            "Give a script with only the build and the launch.",
            id="script-too-many-branches",
        )
    every_number = {branch.number for branch in branches}
    with_none = read(ScriptRoute())
    with_all = read(ScriptRoute(every_number, JumpPolicy.NONE))
    # A branch decides the recipe if taking it alone, or leaving only it out, makes a difference.
    deciding = []
    for branch in branches:
        alone = read(ScriptRoute(_numbers_with_parents([branch]), JumpPolicy.SUCCESSFUL))
        # A branch that only ends the script before it does anything, as for --help, is no way to run it.
        changes_alone = alone != with_none and not alone.is_empty
        if changes_alone or read(ScriptRoute(every_number - {branch.number}, JumpPolicy.NONE)) != with_all:
            deciding.append(branch)
    if deciding or with_all != with_none:
        # An `else` means nothing to the user without the alternatives before it.
        choices = {branch.choice for branch in deciding if branch.opening == "else"}
        numbers = {branch.number for branch in deciding}
        listed = [branch for branch in branches if branch.number in numbers or branch.choice in choices]
        raise _which_branches_error(listed or branches)
    for omission in with_all.not_carried:
        with_none.note_not_carried(omission)
    return with_none


def _find_all_scripts(read: RouteReader, files: LaunchFiles) -> None:
    """Read the files until no further script turns up, so that a branch has the same number whatever is chosen."""
    read(ScriptRoute())
    branch_count = 0
    while branch_count < len(files.branches):
        branch_count = len(files.branches)
        read(ScriptRoute(range(1, branch_count + 1), JumpPolicy.NONE))


def _numbers_with_parents(branches: Sequence[ScriptBranch]) -> set[int]:
    """Return the numbers of these branches, and of the branches that enclose them."""
    numbers = {branch.number for branch in branches}
    parents = [branch.parent for branch in branches if branch.parent]
    if parents:
        numbers |= _numbers_with_parents(parents)
    return numbers


def _validate_choice(branches: Sequence[ScriptBranch], numbers: Collection[int]) -> set[int]:
    """Return the chosen branches with the branches that enclose them. Raise `UsageError` if no run can take them."""
    for number in numbers:
        if not 1 <= number <= len(branches):
            raise UsageError(
                f"The script has no branch {number}.",
                "Run without --branches for the list.",
                id="no-such-script-branch",
            )
    taken = _numbers_with_parents([branches[number - 1] for number in numbers])
    first_of_choice: dict[int, int] = {}
    for number in sorted(taken):
        branch = branches[number - 1]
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
        lines.append(f"  {branch.number}: {branch.script_name}, line {branch.line}: {opening}")
        branches_as_json.append(
            {"number": branch.number, "file": branch.script_name, "line": branch.line, "opening": opening}
        )
    return UsageError(
        "\n".join(lines), _CHOICE_HINT, id="script-branches-undecided", data={"branches": branches_as_json}
    )
