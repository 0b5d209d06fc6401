"""Converts between commits and patch files, which `git format-patch` writes as mails."""

import os
import re
from dataclasses import dataclass
from email.utils import format_datetime
from typing import TYPE_CHECKING

from buildtool.source import diff
from buildtool.source.gitstore import Git, GitFailure
from buildtool.source.patches import Patch
from buildtool.state import store

if TYPE_CHECKING:
    from git import Commit

# `git mailinfo` prints these fields.
_AUTHOR_VARIABLES = {"Author": "GIT_AUTHOR_NAME", "Email": "GIT_AUTHOR_EMAIL", "Date": "GIT_AUTHOR_DATE"}


@dataclass(frozen=True)
class PatchDescription:
    """The message and the author of a patch file or a commit."""

    message: str
    author: dict[str, str]  # as GIT_AUTHOR_* variables

    @property
    def subject(self) -> str:
        """The message's first paragraph, on one line."""
        return " ".join(self.message.partition("\n\n")[0].split())


def describe_patch(git: Git, patch: Patch) -> PatchDescription:
    """Return a patch's message and author. A patch that has no message is described by its file's name."""
    content = diff.normalize_patch(patch.content)
    is_mail = re.match(rb"From[ :]|Subject:", content)
    if not is_mail:
        preamble = re.split(rb"(?m)^(?:diff |--- |Index: )", content)[0].decode(errors="replace").strip()
        return PatchDescription(preamble or patch.path.stem, {})
    with store.scratch_folder("mail") as scratch:
        try:
            output = git.run_for_text("mailinfo", "-b", scratch / "body", scratch / "diff", data=content)
        except GitFailure:
            return PatchDescription(patch.path.stem, {})
        body = (scratch / "body").read_text(errors="replace").strip()
    fields = dict(re.findall(r"^(\w+): (.+)", output, re.MULTILINE))
    author = {_AUTHOR_VARIABLES[key]: value for key, value in fields.items() if key in _AUTHOR_VARIABLES}
    subject = fields.get("Subject", patch.path.stem)
    return PatchDescription(f"{subject}\n\n{body}".strip(), author)


def describe_commit(commit: "Commit") -> PatchDescription:
    """Return a commit's message and author."""
    author = {
        "GIT_AUTHOR_NAME": commit.author.name or "",
        "GIT_AUTHOR_EMAIL": commit.author.email or "",
        "GIT_AUTHOR_DATE": format_datetime(commit.authored_datetime),
    }
    return PatchDescription(os.fsdecode(commit.message).strip(), author)


def make_described_commit(git: Git, tree: str, parent: str, description: PatchDescription) -> str:
    """Make a commit with this message and, if git accepts it, this author. Return its hash."""
    message = description.message.replace("\0", "")
    try:
        return git.make_commit(tree, [parent], message, description.author)
    except GitFailure:  # a date or a name that git can't read
        return git.make_commit(tree, [parent], message)


def format_patch(git: Git, tree: str, parent: str, description: PatchDescription) -> bytes:
    """Return the change from `parent` to `tree`, as `git format-patch` writes it."""
    flags = ("-1", "--stdout", "--zero-commit", "--no-signature", "--no-numbered", "--binary", "--abbrev=12")
    output, _ = git.run("format-patch", *flags, make_described_commit(git, tree, parent, description))
    return output


def patch_file_name(number: int, subject: str) -> str:
    """Return the name for a new patch file, such as 0003-fuse-the-bias.patch."""
    words = re.sub(r"[^a-z0-9]+", "-", subject.lower())[:52].strip("-")
    return f"{number:04}-{words or 'change'}.patch"
