"""Tells what buildtool made in the state folder from what the user keeps there.

BUILDTOOL_HOME may be a folder that already holds a `tmp`, a `downloads` or a `git` of the user's. So a
location proves nothing: an entry is buildtool's only if it has a name that buildtool gives, and some proof
that buildtool made it.
A new kind of entry must be listed here, or `gc` will neither count nor remove it.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from buildtool.state import integrity, store

_KEY = "[0-9a-f]{24}"
_TIME = r"\d{8}-\d{6}"
# The name of a log of release 0.1.0.
_EARLIER_LOG = r"(toolkit|page|convert|pip|cupti|mirror|(build|bench|tune|server-.+)-.+)-\w{8}\.log"
_INSIDE_COMPILER_CACHE = r"[0-9a-f]|tmp|lock|preprocessor|client|CACHEDIR\.TAG"
_COMPILER_CACHES = ("ccache", "sccache", "sccache-dist")
_ALTERNATIVE_PREFIX = "buildtool-"
_TOOLKIT_CLAIM = ".{name}.buildtool"

GIT_HEAD = "ref: refs/heads/unused\n"
# These hold the git store's content. With them deleted, the store starts afresh.
GIT_PARTS = ("config", "objects", "refs", "memo", "shallow")


@dataclass(frozen=True)
class _EntryKind:
    """A kind of entry in the state folder."""

    folder: str  # a glob
    name: str  # a regular expression
    # Checksums or a lock on its use show that buildtool made an entry. So does any of these files, relative to
    # the entry's folder; they are for a state folder that was moved. None means that the name is proof enough.
    proof_files: tuple[str, ...] | None = ()

    def includes(self, path: Path) -> bool:
        """Return whether a path in this kind's folder is an entry that buildtool made."""
        if path.is_symlink() or not re.fullmatch(self.name, path.name):
            return False
        if self.proof_files is None or integrity.has_checksums(path):
            return True
        for template in self.proof_files:
            proof_file = path.parent / template.format(name=path.name, stem=path.stem)
            if proof_file.exists():
                return True
        # A toolkit is marked as in use merely to look for it, so its lock proves nothing.
        return self is not _TOOLKITS and store.was_ever_in_use(path)

    def list_entries(self) -> Iterator[Path]:
        """Yield the entries of this kind that buildtool made."""
        return filter(self.includes, store.home().glob(f"{self.folder}/*"))


_RUN_FOLDERS = _EntryKind("tmp", r"\d+-[0-9a-f]{8}")
_TOOLKITS = _EntryKind(
    "toolkits",
    r"(cuda|cupti|nodejs)-[\d.]+",
    (_TOOLKIT_CLAIM, "{name}/complete", "{name}/lib/stubs/libcuda.c"),
)
_REMOVABLE = (
    _EntryKind("builds", _KEY, ("{name}/build.json",)),
    _EntryKind("workspaces", r"[\w+]+(-models)?-[0-9a-f]{12}", ("{name}/launch-host",)),
    _EntryKind("downloads", "[0-9a-f]{32}", ("../locks/download-{name}.lock",)),
    _EntryKind("converted", _KEY, ("../locks/convert-{name}.lock",)),
    _EntryKind("fixtures/[0-9]*", r"\w+-[\w+=]+\.gguf", ("../../locks/fixture-{stem}.lock",)),
    _EntryKind("fixtures/[a-z]*", rf"{_KEY}(\.jinja)?"),
    _EntryKind("fixtures/*", store.PARTIAL_NAME_PATTERN, None),
    _EntryKind("pages", _KEY),
    _EntryKind("progress", _KEY, ("../locks/progress-{name}.lock",)),
    _EntryKind("references", rf"[0-9a-f]{{32}}\.json|{store.PARTIAL_NAME_PATTERN}", None),
    _EntryKind("logs", rf"{_TIME}-(.+{re.escape(store.LOG_SUFFIX)}|{_EARLIER_LOG})", None),
    _TOOLKITS,
)
_LASTING = (
    _EntryKind("evidence", "[0-9a-f]{24,64}", None),
    _EntryKind("benchmarks", rf"{_TIME}-\d{{6}}\.json", None),
    _EntryKind("backups", rf"{_TIME}-(\w{{8}}|[0-9a-f]{{4}})", None),
    _EntryKind("tap", r".+-[0-9a-f]{16}\.so", None),
    _EntryKind("memo", "[0-9a-f]{64}", None),
    _EntryKind("seals", "[0-9a-f]{32}", None),
)


def list_run_folders() -> list[Path]:
    """Return the temporary folder of each command that is running or was killed."""
    return list(_RUN_FOLDERS.list_entries())


def list_removable_entries() -> list[Path]:
    """Return the entries that buildtool made and can make again."""
    entries = [path for kind in _REMOVABLE for path in kind.list_entries()]
    caches = [compiler_cache_path(name) for name in _COMPILER_CACHES]
    return entries + [path for path in caches if path.is_dir() and not path.is_symlink()]


def list_lasting_entries() -> list[Path]:
    """Return the entries that buildtool made and never removes, such as pinned commits and verdicts."""
    entries = [path for kind in _LASTING for path in kind.list_entries()]
    return entries + [git_store_path() / part for part in GIT_PARTS]


def choose_entry_path(name: str, is_made_by_buildtool: Callable[[Path], bool]) -> Path:
    """Return the path for an entry with a fixed name.

    If a file of that name exists and `is_made_by_buildtool` refuses it, another name is used from then on.
    """
    usual = store.home() / name
    alternative = store.home() / f"{_ALTERNATIVE_PREFIX}{name}"
    if alternative.exists() or (usual.exists() and not is_made_by_buildtool(usual)):
        return alternative
    return usual


def git_store_path() -> Path:
    """Return the folder of the git repository that holds every fetched commit."""
    return choose_entry_path("git", _is_buildtool_git_store)


def _is_buildtool_git_store(path: Path) -> bool:
    # Any one sign is enough, so that a store with one damaged file is still repaired.
    if (path / "refs/pins").is_dir():
        return True
    if path.is_dir() and not any(path.iterdir()):
        return True
    head = path / "HEAD"
    return head.is_file() and head.read_bytes() == GIT_HEAD.encode()


def compiler_cache_path(name: str) -> Path:
    """Return the folder for a compiler cache, which evicts whatever it finds there."""
    return choose_entry_path(name, _is_buildtool_compiler_cache)


def _is_buildtool_compiler_cache(path: Path) -> bool:
    if not path.is_dir():
        return False
    if not all(re.fullmatch(_INSIDE_COMPILER_CACHE, child.name) for child in path.iterdir()):
        return False
    # The user's own cache looks just the same, as ~/.cache/ccache does if BUILDTOOL_HOME is ~/.cache.
    return store.was_ever_in_use(path) or _is_home_only_for_buildtool()


def _is_home_only_for_buildtool() -> bool:
    """Return whether everything at the top of the state folder has a name that buildtool gives."""
    buildtool_names = {kind.folder.partition("/")[0] for kind in (_RUN_FOLDERS, *_REMOVABLE, *_LASTING)}
    buildtool_names.update(_COMPILER_CACHES, ("git", "locks", "journal.json"))
    return all(path.name in buildtool_names for path in store.home().iterdir())


def claim_toolkit(folder: Path) -> bool:
    """Record that buildtool is about to fill a toolkit's folder. Return False if the folder is the user's."""
    if folder.exists() and not _TOOLKITS.includes(folder):
        return False
    (store.make_folder("toolkits") / _TOOLKIT_CLAIM.format(name=folder.name)).touch()
    return True
