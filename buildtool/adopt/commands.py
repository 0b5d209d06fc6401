"""What a script's commands say of the source, the patches, the build and the launch."""

import os
import re
from collections.abc import Sequence
from pathlib import Path, PurePath

from buildtool import text
from buildtool.adopt import containers
from buildtool.adopt.draft import Draft, placed
from buildtool.adopt.shell import COMPUTED, Command
from buildtool.builder import options
from buildtool.errors import UsageError
from buildtool.recipe import arch
from buildtool.recipe.schema import Build
from buildtool.recipe.serverflags import ServerFlags

_WITHOUT_EFFECT = (
    "set",
    "echo",
    "printf",
    "mkdir",
    "[",
    "[[",
    "test",
    "true",
    ":",
    "tee",
    "make",
    "ninja",
)
_FILE_TOOLS = ("cp", "mv", "ln", "install", "chmod", "rm", "ls", "strip", "ldd", "pkill", "killall", "pgrep")
_WRAPPERS = ("exec", "env", "nohup", "time", "sudo")
_SERVER = re.compile(r"(.*/)?llama-server(\.exe)?|.*llama\.cpp:server[\w.-]*")
_CLONE_VALUES = ("-b", "--branch", "--depth", "-o", "--origin", "-j", "--jobs", "--filter")


def read(
    commands: Sequence[Command],
    folder: Path,
    draft: Draft,
    *,
    name: str = "default",
    added_args: Sequence[str] = (),
) -> None:
    """Add to the draft what a script's commands say, given the folder that it starts in.

    Each launch of a server becomes a profile called `name`, with `added_args` after its own flags.
    """
    earlier_folders = []
    for command in commands:
        program, *words = command.words
        if program in _WITHOUT_EFFECT:
            continue
        if program == "pushd":
            earlier_folders.append(folder)
        if program == "popd":
            folder = earlier_folders.pop() if earlier_folders else folder
        elif program in ("cd", "pushd"):
            if words and COMPUTED not in words[0]:
                folder = Path(placed(os.path.expanduser(words[0].replace("${HOME}", "~")), folder))
        elif program == "git":
            _git(words, command, folder, draft)
        elif command.words[:3] == ("gh", "pr", "checkout") and words[-1].isdecimal():
            draft.source["pr"] = words[-1]
        elif program == "patch":
            _patches(words, command, folder, draft)
        elif program == "cmake":
            _cmake(words, draft)
        elif not _launch(name, command, added_args, folder, draft):
            draft.leave(f"the command {PurePath(program).name}")


def _launch(name: str, command: Command, added_args: Sequence[str], folder: Path, draft: Draft) -> bool:
    """Add a profile if the command starts a server, and return whether it does."""
    at = next((at for at, word in enumerate(command.words) if _SERVER.fullmatch(word)), None)
    if at is None or command.words[0] in _FILE_TOOLS:
        return False
    env = dict(command.env)
    for word in command.words[:at]:
        if assignment := re.fullmatch(r"([A-Z_][A-Z0-9_]*)=(.*)", word):
            env[assignment[1]] = assignment[2]
        elif word in containers.ENGINES:
            draft.leave(f"{word} and its options: correct the paths, which are those inside the container")
        elif word not in _WRAPPERS and word == command.words[0]:
            draft.leave(f"{word} before the server")
    settings = ServerFlags.read(command.words[at + 1 :], env).adding(added_args)
    if any(PurePath(word).name in containers.ENGINES for word in command.words[:at]):
        settings = containers.as_seen_from_outside(command.words[:at], settings)
    draft.add_launch(name, settings, folder)
    return True


def _git(words: Sequence[str], command: Command, folder: Path, draft: Draft) -> None:
    while len(words) > 1 and words[0] in ("-C", "-c"):
        if words[0] == "-C":
            folder = Path(placed(words[1], folder))
        words = words[2:]
    action, *rest = words or [""]
    pairs = list(zip(["", *rest], rest, strict=False))
    plain = [word for before, word in pairs if not word.startswith("-") and before not in _CLONE_VALUES]
    pull = re.search(r"\bpull/([0-9]+)/head", " ".join(rest))
    if any(COMPUTED in word or "${" in word for word in rest) and action not in ("apply", "am"):
        draft.leave(f"git {action}, whose arguments are not known")
    elif action == "clone" and plain:
        if text.redact(plain[0]) == plain[0]:
            draft.source["repo"] = plain[0]
        else:
            draft.leave("the address of git clone, which holds a secret")
        for branch in (word for before, word in pairs if before in ("-b", "--branch")):
            _pin(branch, draft)
    elif action == "fetch" and pull and "pr" not in draft.source:
        draft.source = {key: value for key, value in draft.source.items() if key == "repo"} | {"pr": pull[1]}
    elif action in ("checkout", "switch", "reset") and _names_a_commit(rest, plain):
        _pin(plain[-1], draft)
    elif action in ("apply", "am"):
        _patches(rest, command, folder, draft)
    elif action != "fetch" or pull:
        draft.leave(f"git {action} {pull[0] if pull else ''}".strip())


def _names_a_commit(words: Sequence[str], plain: Sequence[str]) -> bool:
    """Whether a checkout moves to a pin. Others restore files, or move from wherever HEAD is."""
    return bool(plain) and "--" not in words and not re.search(r"^\.|HEAD|[~^]", plain[-1])


def _pin(name: str, draft: Draft) -> None:
    if re.fullmatch(r"[0-9a-f]{7,40}", name):
        draft.source["commit"] = name
    elif "pr" not in draft.source:  # else it is the local name of the pull request
        draft.source = {key: value for key, value in draft.source.items() if key == "repo"}
        kind = "tag" if re.fullmatch(r"b[0-9]+|v[0-9.]+|tags/.*", name) else "branch"
        draft.source[kind] = name.removeprefix("origin/").removeprefix("tags/")


def _patches(words: Sequence[str], command: Command, folder: Path, draft: Draft) -> None:
    if {"--check", "--dry-run"}.intersection(words):
        return
    if {"-R", "--reverse"}.intersection(words):
        draft.leave("a patch that is applied in reverse")
        return
    named = [word for word in words if word.endswith((".patch", ".diff", ".mbox"))]
    for name in named or [command.input or COMPUTED]:
        path = Path(placed(name, folder))
        if "*" in path.name:
            path = path.parent
        if os.path.exists(os.path.expanduser(os.path.expandvars(path))):
            draft.patches.append(str(path))
        else:
            draft.leave(f"the patch {path.name}, which was not found: put it in patches/")


def _cmake(words: Sequence[str], draft: Draft) -> None:
    joined = [
        before + word if before == "-D" else word for before, word in zip(["", *words], words, strict=False)
    ]
    defaults = options.choose(Build(), arch.Arch()).values
    for found in filter(None, (re.fullmatch(r"-D(\w+)(?::\w+)?=(.*)", word) for word in joined)):
        name, value = found.groups()
        if COMPUTED in value or "${" in value:
            draft.leave(f"the CMake option {name}, whose value is not known")
        elif name == "CMAKE_CUDA_ARCHITECTURES":
            _arches(value, draft)
        elif name == "GGML_CUDA_GRAPHS":
            draft.cuda_graphs = options.is_true(value)
        elif name == "GGML_NATIVE":
            draft.build["cpu"] = "native" if options.is_true(value) else "portable"
        elif name == "BUILD_SHARED_LIBS" and not options.is_true(value):
            draft.leave("BUILD_SHARED_LIBS=OFF, since logits are read through a shared libllama")
        elif name != "GGML_CUDA" and defaults.get(name) != value:
            _option(name, value, draft)


def _arches(value: str, draft: Draft) -> None:
    wanted = "+".join(part.removesuffix("-real") for part in value.split(";"))
    try:
        arch.parse(wanted)
    except (ValueError, UsageError):
        draft.leave(f"CMAKE_CUDA_ARCHITECTURES={value}: give build.arch")
    else:
        draft.arches = [wanted]


def _option(name: str, value: str, draft: Draft) -> None:
    if text.is_secret(name) or text.redact(value) != value or name.endswith("_LAUNCHER"):
        draft.leave(f"the CMake option {name}")
        return
    try:
        options.choose(Build(cmake={name: value}), arch.Arch())
    except UsageError as error:
        draft.leave(f"the CMake option {name}. {error.hint}")
    else:
        draft.cmake[name] = value
