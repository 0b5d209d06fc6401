"""Checks a profile's flags against a source tree, so that one which its server would refuse is named before a build."""

import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass

from buildtool.models.findings import ModelFinding
from buildtool.recipe import retired_flags
from buildtool.recipe.serverflags import ServerFlags, ServerSetting
from buildtool.recipe.serveroptions import OptionKind
from buildtool.server import flags
from buildtool.server.flags import KnownFlag
from buildtool.source.gitstore import GitStore

_MEMO_FORMAT = 1
# Every tree and fork parses its flags somewhere in these folders.
_PARSER_FOLDERS = ("common", "tools/server", "examples/server")
_NAME_IN_QUOTES = re.compile(r'"(--?[a-zA-Z][\w.-]*|LLAMA_ARG_\w+)"')
# Upstream keeps some removed flags, only to say what replaced them.
_REMOVED_FLAGS = re.compile(r'\{([^{}]*)\},\s*(?:"[^"]*",\s*)?"the argument has been removed\. ?([^"]*)"')
_FLASH_ATTENTION_WITH_VALUE = re.compile(r'"--flash-attn"\s*\},\s*"\[on')
_SPECULATION_TYPE = re.compile(r'"((?:draft|ngram)-[\w-]+)"')
_FIRST_DFLASH2_COMMIT = "b10f9ca58"


@dataclass(frozen=True)
class TreeFlags:
    """What a tree's source says of its server's flags."""

    names: list[str]  # every flag and LLAMA_ARG_ variable that the source spells out
    removed: dict[str, str]  # the flags that it refuses, each with its own advice
    flash_attention_takes_value: bool
    speculation_types: list[str]


def read_tree_flags(git: GitStore, tree: str) -> TreeFlags | None:
    """Return what a tree knows, or None if it doesn't parse its flags where llama.cpp does."""
    memo = git.read_memo("server flags", _MEMO_FORMAT, tree)
    if memo is None:
        paths = [path for path in git.list_files(tree, *_PARSER_FOLDERS) if path.endswith((".cpp", ".h"))]
        source = b"\n".join(git.read_files(tree, paths).values()).decode(errors="replace")
        removed: dict[str, str] = {}
        for names, advice in _REMOVED_FLAGS.findall(source):
            removed |= dict.fromkeys(_NAME_IN_QUOTES.findall(names), advice)
        memo = asdict(
            TreeFlags(
                names=sorted(set(_NAME_IN_QUOTES.findall(source)) - removed.keys()),
                removed=removed,
                flash_attention_takes_value=bool(_FLASH_ATTENTION_WITH_VALUE.search(source)),
                speculation_types=sorted(set(_SPECULATION_TYPE.findall(source))),
            )
        )
        git.write_memo(memo, "server flags", _MEMO_FORMAT, tree)
    return TreeFlags(**memo) if "--ctx-size" in memo["names"] else None


def check_flags(profile_name: str, settings: ServerFlags, tree: TreeFlags | None) -> Iterator[ModelFinding]:
    """Yield one error for all the flags that the tree's server would refuse, and a warning for each unread variable."""
    if tree is None:
        return
    known_flags = {name: KnownFlag((name,), takes_value=True) for name in tree.names}
    # These are the settings that a check starts the server with.
    settings = flags.apply_overrides(settings, flags.ACCESS_AND_LOGGING_OVERRIDES)
    advice_by_flag: dict[str, str] = {}
    for setting in flags.respell_for_binary(settings, known_flags).settings:
        if setting.is_variable:
            is_read = setting.name in tree.names or setting.name.replace("_NO_", "_", 1) in tree.names
            flag = retired_flags.FLAGS_OF_VARIABLES.get(setting.name)
            if flag in tree.removed and is_read:
                advice_by_flag[setting.name] = str(retired_flags.advice_for(flag))
            elif setting.name.startswith("LLAMA_ARG_") and not is_read:
                yield ModelFinding(
                    "warning", f"This source doesn't read {setting.name}, so it has no effect."
                )
        # A word such as `-t 1` is the value of a fork's flag, though it starts like a flag.
        elif not setting.is_stray and " " not in setting.name:
            advice_by_flag |= _find_refusal(setting, tree)
    if advice_by_flag:
        yield ModelFinding(
            "error",
            f"The server of this source would refuse {', '.join(advice_by_flag)} in profile {profile_name}.",
            " ".join(f"{flag}: {advice}" for flag, advice in advice_by_flag.items()),
            {"flags": list(advice_by_flag)},
            id="flag-not-in-source",
        )


def _find_refusal(setting: ServerSetting, tree: TreeFlags) -> dict[str, str]:
    """Return the words of a setting that the tree refuses with the advice for them, or nothing if it takes them."""
    flag = setting.name
    if flag not in tree.names and flag.replace("_", "-") not in tree.names:
        if flag in tree.removed:
            return {flag: retired_flags.advice_for(flag) or f"It was removed: {tree.removed[flag]}."}
        if "--load-mode" not in tree.names and retired_flags.find_replacement(flag):
            return {flag: "Remove it."}
        if setting.option.kind != OptionKind.UNKNOWN:
            return {flag: "The source is too old for it. Pin a newer commit, or remove it."}
        return {flag: retired_flags.advice_for(flag) or "Correct it, or pin the fork that has it."}
    if setting.option.name == "--flash-attn" and tree.flash_attention_takes_value and not setting.values:
        return {f"{flag} with no value": f"Write {flag} on."}
    if setting.option.name == "--spec-type" and tree.speculation_types:
        for kind in ",".join(setting.values).split(","):
            if _SPECULATION_TYPE.fullmatch(f'"{kind}"') and kind not in tree.speculation_types:
                advice = describe_missing_speculation(kind)
                return {f"{flag} {kind}": f"{advice} This source has {', '.join(tree.speculation_types)}."}
    return {}


def describe_missing_speculation(kind: str) -> str:
    """Return the advice for a build that doesn't know a value of --spec-type."""
    if kind.startswith("draft-dflash"):
        return f"Use a newer llama.cpp: DFlash2 is in master from commit {_FIRST_DFLASH2_COMMIT}."
    return "Check its spelling, or use a newer llama.cpp."
