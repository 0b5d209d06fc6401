"""The one bare, shallow git repository that holds every commit and tree that was ever built."""

import errno
import io
import os
import re
import shlex
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from buildtool import events
from buildtool.errors import DamagedStoreError, SourceError
from buildtool.state import ownership, store
from buildtool.system import process

# Variables that say how to reach a remote. Every other GIT_* one could redirect or alter a command.
TRANSPORT_VARIABLES = ("GIT_SSH", "GIT_SSL", "GIT_ASKPASS", "GIT_PROXY", "GIT_HTTP", "GIT_ALLOW_PROTO")
_SETTINGS = ("core.hooksPath=/dev/null", "gc.auto=0", "maintenance.auto=false", "core.fsmonitor=false")
GIT_OPTIONS = [word for setting in _SETTINGS for word in ("-c", setting)]
_CONFIG = "[core]\n\trepositoryformatversion = 0\n\tbare = true\n"
# Files reach a workspace byte for byte, whatever a tree's .gitattributes says.
_ATTRIBUTES = "* -text -eol -filter -ident -working-tree-encoding\n"
_FIXED_FILES = {"HEAD": ownership.GIT_HEAD, "config": _CONFIG, "info/attributes": _ATTRIBUTES}
_FATAL_EXIT_CODE = 128  # git's exit code when it can't go on, as opposed to a conflict or no match
# What git says of an object, a pack, a ref or the list of shallow commits that it can't read.
_DAMAGE_MESSAGE = re.compile(
    r"^(?:remote: )?(?:fatal|error|warning): (?:"
    r"object file .* is empty|(?:loose|packed) object \w+ .*is corrupt|corrupt loose object|inflate: "
    r"|.*\bpack-[0-9a-f]{40}\.|bad shallow line|ignoring broken ref|bad (?:tree )?object|missing \w+ object"
    r"|not a tree object|failed to unpack tree|reference is not a tree|failed to read |invalid object "
    r"|(?:.*: )?(?:unable to|could not) (?:read|parse)\b.*(?:[0-9a-f]{40}|sha1 file)"
    r"|(?:ambiguous argument '|not a valid (?:object|commit) name )[0-9a-f]{40}\b|[0-9a-f]{40} is not a valid"
    r").*",
    re.MULTILINE | re.IGNORECASE,
)


class GitFailure(Exception):
    """A git command failed; the text is what it printed, and `code` is its exit code."""

    def __init__(self, messages: str, code: int | None = None) -> None:
        super().__init__(messages)
        self.code = code


def _command_error(messages: str, code: int) -> Exception:
    """Return the error for a failed command. A full disk must not pass for a conflict or a missing commit."""
    store.raise_if_disk_full()
    if os.strerror(errno.ENOSPC) in messages:
        return OSError(errno.ENOSPC, messages)
    return GitFailure(messages, code)


def _damaged_store_error(symptom: str) -> DamagedStoreError:
    """Return the error for a store that git can't read. If the disk is full, that is raised instead."""
    store.raise_if_disk_full()
    parts = [str(ownership.git_store_path() / part) for part in ownership.GIT_PARTS]
    return DamagedStoreError(
        f"The git store is damaged ({symptom}).",
        f"Delete it, and what it held is fetched again: rm -rf {shlex.join(parts)}",
        id="git-store-damaged",
    )


def remote_environment() -> dict[str, str]:
    """Return the environment for commands that reach a remote, with the user's credentials and settings."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("GIT_") or name.startswith((*TRANSPORT_VARIABLES, "GIT_CONFIG"))
    }
    give_up_when_stalled = {"GIT_HTTP_LOW_SPEED_LIMIT": "1", "GIT_HTTP_LOW_SPEED_TIME": "60"}
    return give_up_when_stalled | inherited | {"GIT_TERMINAL_PROMPT": "0", "LC_ALL": "C"}


class Git:
    """Runs git commands on one repository."""

    path: Path
    work_tree: Path | None = None

    def run(
        self,
        *args: str | Path,
        data: bytes | Path = b"",
        index: Path | None = None,
        work_tree: Path | None = None,
        env: Mapping[str, str] | None = None,
    ) -> tuple[bytes, str]:
        """Run git without the user's configuration, and return its standard output and its standard error.

        `data` is its standard input, as bytes or as a file. A command that fails raises `GitFailure`.
        """
        # GitPython is slow to import, and a build that is up to date never gets here.
        from buildtool.source import git_runner

        env = {"GIT_DIR": str(self.path), **(env or {})}
        if index:
            env["GIT_INDEX_FILE"] = str(index)
        work_tree = work_tree or self.work_tree
        if work_tree:
            env["GIT_WORK_TREE"] = str(work_tree)
        with data.open("rb") if isinstance(data, Path) else tempfile.TemporaryFile() as stdin:
            if isinstance(data, bytes):
                stdin.write(data)
                stdin.seek(0)
            code, output, messages = git_runner.IsolatedGitCommand(work_tree or self.path).execute(
                ["git", *map(str, args)],
                istream=stdin,
                env=env,
                with_extended_output=True,
                with_exceptions=False,
                stdout_as_string=False,
                strip_newline_in_stdout=False,
            )
        self.raise_if_damaged(messages)
        if code == _FATAL_EXIT_CODE and args[0] != "fsck":
            self._raise_if_objects_are_missing()
        if code:
            raise _command_error(messages or f"git {args[0]} {process.describe_exit(code)}", code)
        return output, messages

    def raise_if_damaged(self, messages: str) -> None:
        """Raise `DamagedStoreError` if git's messages show that it can't read the store.

        Damage must not pass for a conflict, a missing commit or a search that found nothing.
        """
        damage = _DAMAGE_MESSAGE.search(messages)
        if damage and self._uses_store():
            raise _damaged_store_error(damage[0])

    def _raise_if_objects_are_missing(self) -> None:
        if self._uses_store():
            try:
                self.run("fsck", "--connectivity-only", "--no-dangling")
            except GitFailure as failure:
                raise _damaged_store_error("some of its objects are missing") from failure

    def _uses_store(self) -> bool:
        """Return whether this repository's objects are those of the git store."""
        return (self.path / "objects").resolve() == (ownership.git_store_path() / "objects").resolve()

    def run_for_text(self, *args: str | Path, data: bytes = b"", index: Path | None = None) -> str:
        """Run a command, and return its output as text with no white space around it."""
        output, _ = self.run(*args, data=data, index=index)
        return os.fsdecode(output).strip()

    def run_for_fields(self, *args: str) -> list[str]:
        """Run a command that has -z among `args`, and return the fields of its output."""
        output, _ = self.run(*args)
        return [os.fsdecode(field) for field in output.split(b"\0") if field]

    def run_with_remote(self, *args: str, timeout: float = 3600) -> str:
        """Run a command that reaches another repository, with the user's credentials, and return its output."""
        result = process.run_captured(
            ["git", f"--git-dir={self.path}", *GIT_OPTIONS, *args],
            env=remote_environment(),
            cwd=self.path,
            timeout=timeout,
        )
        if not result.ok:
            # The messages of a fetch don't say which side is at fault.
            if args[0] == "fetch":
                self._raise_if_objects_are_missing()
            raise _command_error(result.output.strip(), result.code)
        return result.output

    def resolve_commit(self, name: str) -> str | None:
        """Return the full hash of the commit that a ref or a short hash names, or None if there is none."""
        try:
            return self.run_for_text("rev-parse", "--verify", "--quiet", f"{name}^{{commit}}")
        except GitFailure:
            return None

    def is_ancestor(self, older: str, newer: str) -> bool:
        """Return whether `newer` is `older` or descends from it. Unlike a range, this ignores dates."""
        try:
            self.run("merge-base", "--is-ancestor", older, newer)
        except GitFailure:
            return False
        return True

    def make_commit(
        self, tree: str, parents: list[str], message: str, author: Mapping[str, str] | None = None
    ) -> str:
        """Make a commit whose hash depends on these arguments alone, and return the hash."""
        flags = [word for parent in parents for word in ("-p", parent)]
        output, _ = self.run("commit-tree", *flags, tree, data=os.fsencode(f"{message}\n"), env=author)
        return output.decode().strip()

    def shallow_commits(self) -> set[str]:
        """Return the commits whose parents have not been fetched."""
        shallow_file = self.path / "shallow"
        return set(shallow_file.read_text().split()) if shallow_file.exists() else set()


class GitStore(Git):
    """The bare repository in the state folder. Opening it creates it, or restores its fixed files."""

    def __init__(self) -> None:
        if not shutil.which("git"):
            raise SourceError(
                "git is not installed.", "Install git and put it on PATH.", id="git-not-installed"
            )
        self.path = ownership.git_store_path()
        if not self.path.is_dir():
            with store.named_lock("git", "the git store"), store.scratch_folder("git") as scratch:
                if not self.path.is_dir():
                    create_bare_repository(scratch / "git")
                    (scratch / "git").rename(self.path)
        for name, content in _FIXED_FILES.items():
            path = self.path / name
            if not path.is_file() or path.read_bytes() != content.encode():
                events.note(f"{path} is damaged or missing, so it is written again.")
                create_bare_repository(self.path)

    @contextmanager
    def locked_for_writing(self) -> Iterator[None]:
        """Lock the store for a fetch. Any of git's own lock files is then from a killed run, and is removed."""
        with store.named_lock("git", "the git store"):
            for stale_lock in (self.path / "shallow.lock", *self.path.glob("refs/**/*.lock")):
                stale_lock.unlink(missing_ok=True)
            yield

    def pin_commit(self, commit: str) -> None:
        """Keep a commit for good, once every object of its tree is here."""
        self.run("rev-list", "--objects", "--quiet", f"{commit}^{{tree}}")
        self.run("update-ref", f"refs/pins/{commit}", commit)

    def find_pinned_commit(self, prefix: str) -> str | None:
        """Return the pinned commit whose hash starts with `prefix`, or None unless there is exactly one."""
        if (self.path / "refs/pins" / prefix).is_file():
            return prefix
        matches = self.run_for_text("for-each-ref", "--format=%(objectname)", f"refs/pins/{prefix}*").split()
        return matches[0] if len(matches) == 1 else None

    def has_object(self, name: str) -> bool:
        """Return whether the store has an object of this name."""
        try:
            self.run("cat-file", "-e", name)
        except GitFailure:
            return False
        return True

    def tree_of(self, commit: str) -> str:
        """Return the hash of a commit's tree. The answer is cached, so `commit` must be a hash and no ref."""
        tree: str | None = self.read_memo("tree", commit)
        if tree is None:
            tree = self.run_for_text("rev-parse", f"{commit}^{{tree}}")
            self.write_memo(tree, "tree", commit)
        return tree

    def read_memo(self, *key: object) -> Any:
        """Return a cached result, or None. It may name objects of this store, so it is kept inside it."""
        return store.read_json(self.path / "memo" / store.digest_json(key))

    def write_memo(self, value: object, *key: object) -> None:
        """Cache a result, which `read_memo` then returns for the same key."""
        (self.path / "memo").mkdir(exist_ok=True)
        store.write_json(self.path / "memo" / store.digest_json(key), value)

    def list_files(self, tree: str, *pathspecs: str) -> list[str]:
        """Return the paths of a tree's files: all of them, or those at or below any of `pathspecs`."""
        return self.run_for_fields("ls-tree", "-r", "-z", "--name-only", tree, "--", *pathspecs)

    def read_files(self, tree: str, paths: list[str]) -> dict[str, bytes]:
        """Return the content of each of these files of a tree."""
        requests = b"".join(os.fsencode(f"{tree}:{path}\n") for path in paths)
        output, _ = self.run("cat-file", "--batch=%(objectsize)", data=requests)
        # Each answer is a line with the size, then the content, then a newline.
        answers = io.BytesIO(output)
        contents = {}
        for path in paths:
            size_line = answers.readline()
            if size_line.endswith(b" missing\n") and self.list_files(tree, path):
                raise _damaged_store_error(f"the content of {path} is missing")
            contents[path] = answers.read(int(size_line) + 1)[:-1]
        return contents

    def grep(self, tree: str, pattern: str, *folders: str) -> list[tuple[str, str]]:
        """Return the path and text of each line that matches an extended regular expression."""
        try:
            lines = self.run_for_text("grep", "-IzE", "-e", pattern, tree, "--", *folders).split("\n")
        except GitFailure as failure:
            if failure.code == 1:  # no match
                return []
            raise
        matches = []
        for line in lines:
            path, _, matching_line = line.removeprefix(f"{tree}:").partition("\0")
            matches.append((path, matching_line))
        return matches

    def edit_tree(self, tree: str, edits: Mapping[str, bytes | None]) -> str:
        """Return the tree with these files replaced, or for None removed."""
        with self.temporary_index(tree) as index:
            # These are lines for `git update-index --index-info`, in which mode 0 removes a path.
            entries = [f"0 {'0' * 40}\t{path}\0" for path, content in edits.items() if content is None]
            staged_files = {}
            for number, (path, content) in enumerate(edits.items()):
                if content is not None:
                    staged_files[path] = index.with_name(str(number))
                    staged_files[path].write_bytes(content)
            blobs = self.run_for_text("hash-object", "-w", "--no-filters", *staged_files.values()).split()
            entries += [f"100644 {blob}\t{path}\0" for path, blob in zip(staged_files, blobs, strict=True)]
            self.run("update-index", "-z", "--index-info", data=os.fsencode("".join(entries)), index=index)
            return self.run_for_text("write-tree", index=index)

    def changed_paths(self, old: str, new: str) -> dict[str, str]:
        """Return each path that differs between two trees, with git's letter for how (A, D, M or T)."""
        fields = self.run_for_fields("diff-tree", "-r", "-z", "--no-renames", "--name-status", old, new)
        letters = fields[0::2]
        paths = fields[1::2]
        return dict(zip(paths, letters, strict=True))

    @contextmanager
    def temporary_index(self, tree: str) -> Iterator[Path]:
        """Yield a private index that holds `tree`, to edit and write back as another tree."""
        with store.scratch_folder("index") as scratch:
            self.run("read-tree", tree, index=scratch / "index")
            yield scratch / "index"

    def check_out(self, tree: str, folder: Path, index: Path) -> None:
        """Make `folder` hold exactly `tree`, writing only the files that differ."""
        folder.mkdir(exist_ok=True)
        index.with_name(f"{index.name}.lock").unlink(missing_ok=True)
        try:
            self.run("read-tree", "--reset", "-u", tree, index=index, work_tree=folder)
        except GitFailure:
            # The index may be damaged. Without it, every file is written.
            index.unlink(missing_ok=True)
            self.run("read-tree", "--reset", "-u", tree, index=index, work_tree=folder)
        self.run("clean", "-ffdxq", index=index, work_tree=folder)

    def check_out_files(self, tree: str, paths: Iterable[str], folder: Path) -> None:
        """Write into a new folder those of the paths that `tree` has."""
        present = set(self.list_files(tree)).intersection(paths)
        folder.mkdir()
        with self.temporary_index(tree) as index:
            names = os.fsencode("\0".join(present))
            self.run("checkout-index", "-z", "--stdin", data=names, index=index, work_tree=folder)


def create_bare_repository(path: Path) -> None:
    """Create an empty repository with no template, hook or inherited setting."""
    for part in ("objects/pack", "refs", "info"):
        (path / part).mkdir(parents=True, exist_ok=True)
    for name, content in _FIXED_FILES.items():
        with store.atomic_write(path / name) as partial:
            partial.write_text(content)
