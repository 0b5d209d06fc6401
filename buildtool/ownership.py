"""Tells what buildtool made in the state folder from what the user keeps there.

BUILDTOOL_HOME may be a folder that already holds a `tmp`, a `downloads` or a `git` of the user's. So a place proves
nothing: an entry is ours only if it has a name that we give, and a trace that shows that we made it.
A new kind of entry must be listed here, or `gc` will neither count nor remove it.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from buildtool import seals, store

_KEY = "[0-9a-f]{24}"
_TIME = r"\d{8}-\d{6}"
_EARLIER_LOG = (
    r"(toolkit|page|convert|pip|cupti|mirror|(build|bench|tune|server-.+)-.+)-\w{8}\.log"  # of 0.1.0
)
_INSIDE_COMPILER_CACHE = r"[0-9a-f]|tmp|lock|preprocessor|client|CACHEDIR\.TAG"
_COMPILER_CACHES = ("ccache", "sccache", "sccache-dist")
_ALTERNATIVE_PREFIX = "buildtool-"
_TOOLKIT_CLAIM = ".{name}.buildtool"

GIT_HEAD = "ref: refs/heads/unused\n"
GIT_PARTS = ("config", "objects", "refs", "memo", "shallow")  # without these a store starts afresh


@dataclass(frozen=True)
class _Kind:
    """A kind of entry in the state folder."""

    folder: str  # a glob
    name: str  # a regular expression
    # A seal or a lock on its use shows that we made an entry. So does any of these files, relative to the entry's
    # folder; they are for a state folder that was moved. None means that the name is proof enough.
    traces: tuple[str, ...] | None = ()

    def includes(self, path: Path) -> bool:
        if path.is_symlink() or not re.fullmatch(self.name, path.name):
            return False
        if self.traces is None or seals.has_seal(path):
            return True
        if any(
            (path.parent / trace.format(name=path.name, stem=path.stem)).exists() for trace in self.traces
        ):
            return True
        return self is not _TOOLKITS and store.was_held(path)  # a toolkit is also held just to look for it

    def entries(self) -> Iterator[Path]:
        return filter(self.includes, store.home().glob(f"{self.folder}/*"))


_RUNS = _Kind("tmp", r"\d+-[0-9a-f]{8}")
_TOOLKITS = _Kind(
    "toolkits",
    r"(cuda|cupti|nodejs)-[\d.]+",
    (_TOOLKIT_CLAIM, "{name}/complete", "{name}/lib/stubs/libcuda.c"),
)
_REMOVABLE = (
    _Kind("builds", _KEY, ("{name}/build.json",)),
    _Kind("workspaces", r"[\w+]+(-models)?-[0-9a-f]{12}", ("{name}/launch-host",)),
    _Kind("downloads", "[0-9a-f]{32}", ("../locks/download-{name}.lock",)),
    _Kind("converted", _KEY, ("../locks/convert-{name}.lock",)),
    _Kind("fixtures/[0-9]*", r"\w+-[\w+=]+\.gguf", ("../../locks/fixture-{stem}.lock",)),
    _Kind("fixtures/[a-z]*", rf"{_KEY}(\.jinja)?"),
    _Kind("fixtures/*", store.PARTIAL_NAME, None),
    _Kind("pages", _KEY),
    _Kind("progress", _KEY, ("../locks/progress-{name}.lock",)),
    _Kind("references", rf"[0-9a-f]{{32}}\.json|{store.PARTIAL_NAME}", None),
    _Kind("logs", rf"{_TIME}-(.+{re.escape(store.LOG_SUFFIX)}|{_EARLIER_LOG})", None),
    _TOOLKITS,
)
_LASTING = (
    _Kind("evidence", "[0-9a-f]{24,64}", None),
    _Kind("benchmarks", rf"{_TIME}-\d{{6}}\.json", None),
    _Kind("backups", rf"{_TIME}-(\w{{8}}|[0-9a-f]{{4}})", None),
    _Kind("tap", r".+-[0-9a-f]{16}\.so", None),
    _Kind("memo", "[0-9a-f]{64}", None),
    _Kind("seals", "[0-9a-f]{32}", None),
)


def run_folders() -> list[Path]:
    """Return the temporary folder of each command that is running or was killed."""
    return list(_RUNS.entries())


def removable_entries() -> list[Path]:
    """Return all that we made and can make again."""
    entries = [path for kind in _REMOVABLE for path in kind.entries()]
    caches = [compiler_cache(name) for name in _COMPILER_CACHES]
    return entries + [path for path in caches if path.is_dir() and not path.is_symlink()]


def lasting_entries() -> list[Path]:
    """Return all that we made and never remove, such as pinned commits and verdicts."""
    entries = [path for kind in _LASTING for path in kind.entries()]
    return entries + [git_store() / part for part in GIT_PARTS]


def place(name: str, is_ours: Callable[[Path], bool]) -> Path:
    """Return the path for an entry with a fixed name. If the user has taken that name, we use another for good."""
    usual = store.home() / name
    alternative = store.home() / f"{_ALTERNATIVE_PREFIX}{name}"
    if alternative.exists() or (usual.exists() and not is_ours(usual)):
        return alternative
    return usual


def git_store() -> Path:
    return place("git", _is_our_git_store)


def _is_our_git_store(path: Path) -> bool:
    """Either sign is enough, so that a store with one damaged file is still repaired."""
    if (path / "refs/pins").is_dir() or (path.is_dir() and not any(path.iterdir())):
        return True
    return (path / "HEAD").is_file() and (path / "HEAD").read_bytes() == GIT_HEAD.encode()


def compiler_cache(name: str) -> Path:
    """Return the folder for a compiler cache, which evicts whatever it finds there."""
    return place(name, _is_our_compiler_cache)


def _is_our_compiler_cache(path: Path) -> bool:
    """The user's own cache looks just like ours, as ~/.cache/ccache does if BUILDTOOL_HOME is ~/.cache."""
    if not path.is_dir() or not all(
        re.fullmatch(_INSIDE_COMPILER_CACHE, part.name) for part in path.iterdir()
    ):
        return False
    return store.was_held(path) or _home_is_only_for_us()


def _home_is_only_for_us() -> bool:
    names = {kind.folder.partition("/")[0] for kind in (_RUNS, *_REMOVABLE, *_LASTING)}
    names.update(_COMPILER_CACHES, ("git", "locks", "journal.json"))
    return all(path.name in names for path in store.home().iterdir())


def claim_toolkit(folder: Path) -> bool:
    """Record that we are about to fill a toolkit's folder. Return False if one of the user's is there."""
    if folder.exists() and not _TOOLKITS.includes(folder):
        return False
    (store.folder("toolkits") / _TOOLKIT_CLAIM.format(name=folder.name)).touch()
    return True
