"""Reading a recipe's source from a script's git commands: what it clones, fetches, checks out and merges."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePath

from buildtool.adopt import build_commands
from buildtool.adopt.build_commands import PathLocator
from buildtool.adopt.launch_files import resolve_path
from buildtool.adopt.recipe_skeleton import RecipeSkeleton
from buildtool.adopt.shell_interpreter import COMPUTED, ShellCommand
from buildtool.privacy import redaction

_BRANCH_OPTIONS = ("-b", "-B", "-c", "--branch")
_OPTIONS_WITH_VALUE = (*_BRANCH_OPTIONS, "--depth", "-o", "--origin", "-j", "--jobs", "--filter", "-m", "-X")
_FILE_OR_RELATIVE_COMMIT = re.compile(r"^\.|\bHEAD|[~^]|\.(c|cpp|cu|cuh|h|txt)$")
_LLAMA_CPP = re.compile(r"llama[._-]?cpp(?![_-]python)", re.IGNORECASE)
_LAST_FETCH = "FETCH_HEAD"

# The keys of a recipe's `source` that name one commit, such as `repo` and `pr`.
_PinKeys = dict[str, str]


class GitCommandReader:
    """Follows the git commands of a user's files in their order, and keeps the skeleton's source up to date."""

    def __init__(self, skeleton: RecipeSkeleton) -> None:
        self._skeleton = skeleton
        # The address of each remote but `origin`, by its name.
        self._remotes: dict[str, str] = {}
        # What the local names that were fetched or created stand for.
        self._local_names: dict[str, _PinKeys] = {}
        self._source_folder: Path | None = None
        self._other_clones: list[Path] = []

    def is_in_other_project(self, folder: Path) -> bool:
        """Return whether a folder lies in the clone of another project, whose commands say nothing of the source."""
        if self._source_folder and folder.is_relative_to(self._source_folder):
            return any(
                folder.is_relative_to(clone) and clone.is_relative_to(self._source_folder)
                for clone in self._other_clones
            )
        return any(map(folder.is_relative_to, self._other_clones))

    def read_command(self, command: ShellCommand, locate: PathLocator) -> bool:
        """Carry out a git command or `gh pr checkout` on the source, and return whether the command is one."""
        program, *words = command.words
        if command.words[:3] == ("gh", "pr", "checkout") and words[-1].isdecimal():
            self._move_to({"pr": words[-1]})
            return True
        if program != "git":
            return False
        while len(words) > 1 and words[0] in ("-C", "-c"):
            if words[0] == "-C":
                command = replace(command, folder=resolve_path(words[1], command.folder))
            words = words[2:]
        action, *args = words or [""]
        if action != "clone" and self.is_in_other_project(command.folder):
            return True
        if action in ("apply", "am"):
            build_commands.read_patches(args, command, locate, self._skeleton)
        elif any(COMPUTED in word or "${" in word for word in args):
            self._skeleton.note_not_carried(f"git {action}, whose arguments are not known")
        elif any(redaction.redact(word) != word for word in args):
            self._skeleton.note_not_carried(f"the address of git {action}, which holds a secret")
        elif not self._read_action(action, args, command.folder):
            self._skeleton.note_not_carried(" ".join(["git", action, *args[:3]]))
        return True

    def _read_action(self, action: str, args: Sequence[str], folder: Path) -> bool:
        """Carry out one action of git, and return whether a recipe can do the same."""
        operands = []
        branch_option = None
        for previous, word in zip(["", *args], args, strict=False):
            if previous in _BRANCH_OPTIONS or word.startswith("--branch="):
                branch_option = word.removeprefix("--branch=")
            elif not word.startswith("-") and previous not in _OPTIONS_WITH_VALUE:
                operands.append(word)

        match [action, *operands]:
            case ["clone", url, *destination]:
                name = destination[0] if destination else PurePath(url).name.removesuffix(".git")
                address = str(resolve_path(url, folder)) if url.startswith(".") else url
                self._clone(address, resolve_path(name, folder), branch_option)
            case ["remote", "add" | "set-url", "origin", url]:
                self._skeleton.source["repo"] = url
            case ["remote", "add", name, url]:
                self._remotes[name] = url
            case ["fetch", remote, *refspecs]:
                for refspec in refspecs:
                    self._fetch(remote, refspec)
            case ["pull", remote, refspec] if "pull/" in refspec or remote != "origin":
                self._fetch(remote, refspec)
                self._merge(self._local_names[_LAST_FETCH])
            case ["merge", name] if name in self._local_names or "/" in name:
                self._merge(self._find_pin(name))
            case ["checkout" | "switch" | "reset", name] if "--" not in args:
                if _FILE_OR_RELATIVE_COMMIT.search(name):
                    return False
                self._move_to(self._find_pin(name))
            case ["checkout" | "switch"] if branch_option:
                # A new branch begins where the checkout is.
                pass
            case _:
                return action in ("init", "fetch")
        return True

    def _clone(self, url: str, folder: Path, branch: str | None) -> None:
        """Take a clone as the source. Of several, that is the last one that is named after llama.cpp."""
        earlier_url = self._skeleton.source.get("repo") if self._source_folder else None
        if earlier_url and _LLAMA_CPP.search(earlier_url) and not _LLAMA_CPP.search(url):
            self._note_other_clone(url, folder)
            return
        if earlier_url and self._source_folder and earlier_url != url:
            self._note_other_clone(earlier_url, self._source_folder)
        self._skeleton.source = {"repo": url}
        self._source_folder = folder
        self._other_clones = [clone for clone in self._other_clones if clone != folder]
        if branch:
            self._move_to(_pin_for_name(branch))

    def _note_other_clone(self, url: str, folder: Path) -> None:
        self._other_clones.append(folder)
        self._skeleton.note_not_carried(f"the clone of {url}, since a recipe has one source")

    def _fetch(self, remote: str, refspec: str) -> None:
        """Record what a fetch brings, under the names by which later commands can refer to it."""
        remote_name, _, local_name = refspec.lstrip("+").partition(":")
        pin = _pin_for_name(remote_name)
        if url := self._remotes.get(remote, remote if "/" in remote else None):
            pin["repo"] = url
        self._local_names[_LAST_FETCH] = pin
        if local_name:
            self._local_names[local_name.removeprefix("refs/heads/").removeprefix("refs/remotes/")] = pin

    def _find_pin(self, name: str) -> _PinKeys:
        """Return what a name stands for in the checkout."""
        if name in self._local_names:
            return self._local_names[name]
        remote, _, branch = name.partition("/")
        if remote in self._remotes and branch:
            return {"repo": self._remotes[remote], "branch": branch}
        pin = _pin_for_name(name.removeprefix("origin/"))
        if "commit" not in pin:
            return pin
        # A short hash is found in the history of what was fetched or cloned last.
        cloned = {key: value for key, value in self._skeleton.source.items() if key != "merge"}
        return self._local_names.get(_LAST_FETCH, cloned) | pin

    def _move_to(self, pin: _PinKeys) -> None:
        """Pin the source. It keeps its repository, unless the pin names another."""
        repo = {key: value for key, value in self._skeleton.source.items() if key == "repo"}
        self._skeleton.source = repo | pin

    def _merge(self, pin: _PinKeys) -> None:
        source = self._skeleton.source
        # If a fetch is merged into a commit, that commit was not a part of the fetch.
        if "commit" in source and "pr" in pin and source.get("pr") == pin["pr"]:
            del source["pr"]
        source["merge"] = [*source.get("merge", []), pin]


def is_named_after_llama_cpp(url: str) -> bool:
    """Return whether the address of a repository shows that it is llama.cpp or a fork."""
    return bool(_LLAMA_CPP.search(url))


def _pin_for_name(name: str) -> _PinKeys:
    """Return a pull request, a commit, a tag or a branch, whichever the name looks like."""
    name = name.removeprefix("refs/")
    if pull_request := re.fullmatch(r"(?:pull|merge-requests)/([0-9]+)/head", name):
        return {"pr": pull_request[1]}
    if re.fullmatch(r"[0-9a-f]{7,40}", name):
        return {"commit": name}
    if re.fullmatch(r"b[0-9]+|v[0-9.]+|tags/.*", name):
        return {"tag": name.removeprefix("tags/")}
    return {"branch": name.removeprefix("heads/")}
