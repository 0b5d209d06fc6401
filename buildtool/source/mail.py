"""Converts between commits and patch files, which `git format-patch` writes as mails."""

import os
import re
from dataclasses import dataclass
from email.utils import format_datetime
from typing import TYPE_CHECKING

from buildtool import store
from buildtool.source import diff
from buildtool.source.gitstore import Git, GitFailure
from buildtool.source.patches import Patch

if TYPE_CHECKING:
    from git import Commit

# `git mailinfo` prints these fields.
_AUTHOR_VARIABLES = {"Author": "GIT_AUTHOR_NAME", "Email": "GIT_AUTHOR_EMAIL", "Date": "GIT_AUTHOR_DATE"}


@dataclass(frozen=True)
class Description:
    """The message and the author of a patch file or a commit."""

    message: str
    author: dict[str, str]  # as GIT_AUTHOR_* variables

    @property
    def subject(self) -> str:
        """The message's first paragraph, on one line."""
        return " ".join(self.message.partition("\n\n")[0].split())


def read(git: Git, patch: Patch) -> Description:
    """Return a patch's message and author. A patch that has no message is described by its file's name."""
    content = diff.normalize(patch.content)
    is_mail = re.match(rb"From[ :]|Subject:", content)
    if not is_mail:
        preamble = re.split(rb"(?m)^(?:diff |--- |Index: )", content)[0].decode(errors="replace").strip()
        return Description(preamble or patch.path.stem, {})
    with store.scratch("mail") as scratch:
        try:
            output = git.text("mailinfo", "-b", scratch / "body", scratch / "diff", data=content)
        except GitFailure:
            return Description(patch.path.stem, {})
        body = (scratch / "body").read_text(errors="replace").strip()
    fields = dict(re.findall(r"^(\w+): (.+)", output, re.MULTILINE))
    author = {_AUTHOR_VARIABLES[key]: value for key, value in fields.items() if key in _AUTHOR_VARIABLES}
    subject = fields.get("Subject", patch.path.stem)
    return Description(f"{subject}\n\n{body}".strip(), author)


def of_commit(commit: "Commit") -> Description:
    """Return a commit's message and author."""
    author = {
        "GIT_AUTHOR_NAME": commit.author.name or "",
        "GIT_AUTHOR_EMAIL": commit.author.email or "",
        "GIT_AUTHOR_DATE": format_datetime(commit.authored_datetime),
    }
    return Description(os.fsdecode(commit.message).strip(), author)


def commit(git: Git, tree: str, parent: str, description: Description) -> str:
    """Make a commit with this message and, if git accepts it, this author. Return its hash."""
    message = description.message.replace("\0", "")
    try:
        return git.commit(tree, [parent], message, description.author)
    except GitFailure:  # a date or a name that git can't read
        return git.commit(tree, [parent], message)


def write(git: Git, tree: str, parent: str, description: Description) -> bytes:
    """Return the change from `parent` to `tree`, as `git format-patch` writes it."""
    flags = ("-1", "--stdout", "--zero-commit", "--no-signature", "--no-numbered", "--binary", "--abbrev=12")
    output, _ = git.run("format-patch", *flags, commit(git, tree, parent, description))
    return output


def file_name(number: int, subject: str) -> str:
    """Return the name for a new patch file, such as 0003-fuse-the-bias.patch."""
    words = re.sub(r"[^a-z0-9]+", "-", subject.lower())[:52].strip("-")
    return f"{number:04}-{words or 'change'}.patch"
