"""Reading the arguments of `init --from`, whichever kinds of input they are, into the skeleton of a recipe."""

import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from buildtool.adopt import (
    branch_choice,
    chat_page,
    git_commands,
    git_sources,
    launch_files,
    profile_making,
    systemd_unit,
)
from buildtool.adopt.launch_files import INPUT_HINT, LaunchFile, LaunchFiles
from buildtool.adopt.launch_reader import read_launch_files
from buildtool.adopt.recipe_skeleton import RecipeSkeleton
from buildtool.adopt.server_launch import ServerLaunch
from buildtool.errors import UsageError
from buildtool.privacy import masking
from buildtool.recipe.schema import Pin

_MAX_REASONS = 5


@dataclass(frozen=True)
class AdoptionRequest:
    """What a user has, and their answers to what it leaves open."""

    # Each is a file, `-` for standard input, a command line, a unit's name, a checkout or a URL.
    sources: Sequence[str]
    # The branches that the scripts take, or None to ask if that matters.
    branch_numbers: Sequence[int] | None = None
    # The servers to take, or empty for all.
    profile_names: Sequence[str] = ()
    # What a checkout or a branch grew from, or None to find it out.
    base: str | None = None


def read_init_input(request: AdoptionRequest, default_pin: Pin) -> RecipeSkeleton:
    """Return the parts of a recipe that a user's files, checkouts and URLs hold. None of their code is run."""
    arguments = list(dict.fromkeys(argument.strip() for argument in request.sources))
    urls = [argument for argument in arguments if git_sources.is_git_url(argument)]
    folders = [argument for argument in arguments if os.path.isdir(os.path.expanduser(argument))]
    files = LaunchFiles(
        [_open_argument(argument) for argument in arguments if argument not in urls + folders]
    )

    skeleton = branch_choice.read_chosen_route(
        lambda route: read_launch_files(files, route), files, request.branch_numbers
    )
    cloned_repo = skeleton.source.get("repo")
    if cloned_repo and not git_commands.is_named_after_llama_cpp(cloned_repo):
        skeleton.note_assumed(f"{cloned_repo}, which the files clone, is llama.cpp or a fork of it")
    for url in urls:
        git_sources.read_git_url(url, request.base, default_pin, skeleton)
    for folder in folders:
        git_sources.read_checkout(_require_checkout(folder), request.base, default_pin, skeleton)
    if skeleton.is_empty:
        raise _nothing_to_adopt_error(files, skeleton)

    is_default_pin = skeleton.source.keys() <= {"commit"} and str(default_pin.commit).startswith(
        skeleton.source.get("commit", "")
    )
    profile_making.make_profiles(skeleton, request.profile_names, is_default_pin=is_default_pin)
    launches = [profile.launch for profile in skeleton.profiles.values()]
    _complete_source(skeleton, launches, default_pin)
    _keep_chat_page(skeleton, launches)
    return skeleton


def _open_argument(argument: str) -> LaunchFile:
    """Return the text that an argument stands for."""
    if argument == "-":
        return launch_files.decode_launch_file(
            "standard input", sys.stdin.buffer.read(launch_files.MAX_BYTES + 1)
        )
    path = Path(os.path.expanduser(argument))
    if os.path.exists(path):
        return launch_files.open_launch_file(path)
    if unit_path := systemd_unit.find_installed_unit(argument):
        return launch_files.open_launch_file(unit_path)
    is_script_with_arguments = os.path.isfile(os.path.expanduser(argument.partition(" ")[0]))
    if is_script_with_arguments or re.search(r"(^|\s)--?[a-zA-Z]", argument):
        return launch_files.decode_launch_file("the command line", os.fsencode(argument))
    raise UsageError(
        f"{masking.mask_script(argument)} is neither a file, a folder, an installed unit nor a URL.",
        INPUT_HINT,
        id="adopt-input-not-found",
    )


def _require_checkout(argument: str) -> Path:
    """Return the path of a folder. Raise `UsageError` unless it is the top of a checkout that CMake builds."""
    folder = Path(argument).expanduser().absolute()
    if not (folder / ".git").exists() or not (folder / "CMakeLists.txt").exists():
        raise UsageError(
            f"The folder {folder} is not a checkout of llama.cpp.",
            "Name the files in it that build or start the server.",
            id="not-a-git-checkout",
        )
    return folder


def _nothing_to_adopt_error(files: LaunchFiles, skeleton: RecipeSkeleton) -> UsageError:
    """Return the error for input with no launch and no build. The omissions that come with advice go first."""
    names = ", ".join(file.name for file in files.named_files)
    omissions = sorted(
        skeleton.not_carried, key=lambda omission: (":" not in omission, "no model" not in omission)
    )
    reasons = "".join(f" Not carried over: {omission}." for omission in omissions[:_MAX_REASONS])
    return UsageError(
        f"No launch of llama-server with a model, and no build, is in {names}.{reasons}",
        INPUT_HINT,
        id="nothing-to-adopt",
    )


def _complete_source(skeleton: RecipeSkeleton, launches: Sequence[ServerLaunch], default_pin: Pin) -> None:
    """Fill in what the input doesn't say of the source, and tell the user."""
    if not skeleton.source:
        skeleton.source["commit"] = str(default_pin.commit)
        assumption = "the source is the default pin, since the input names none"
        binaries = [launch.binary for launch in launches if launch.binary]
        checkouts = [
            folder
            for binary in binaries
            for folder in binary.parents
            if (folder / "ggml/CMakeLists.txt").exists()
        ]
        if checkouts:
            assumption += f"; for your own source, give the checkout {checkouts[0]} too"
        skeleton.note_assumed(assumption)
    elif skeleton.source.keys() <= {"repo", "merge"}:
        skeleton.source = {"branch": "master"} | skeleton.source
        skeleton.note_assumed("the clone's default branch is master")
    skeleton.source = {"repo": default_pin.repo} | skeleton.source
    git_sources.add_release_tag(skeleton)


def _keep_chat_page(skeleton: RecipeSkeleton, launches: Sequence[ServerLaunch]) -> None:
    """Have the recipe build the chat page if any of the user's servers shows one."""
    binaries = [launch.binary for launch in launches if chat_page.allows_chat_page(launch)]
    if not binaries or skeleton.builds_chat_page is False:
        return
    if all(map(chat_page.is_built_without_chat_page, dict.fromkeys(binaries))):
        skeleton.note_assumed(f"no chat page is wanted, since {binaries[0]} has none; else set build.web_ui")
    else:
        skeleton.build["web_ui"] = "true"
