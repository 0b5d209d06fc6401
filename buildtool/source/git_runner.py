"""Runs git through GitPython, cut off from the user's git configuration and variables.

GitPython is slow to import, so import this module late.
"""

import os
from pathlib import Path
from typing import Any

import git

from buildtool.source.gitstore import GIT_OPTIONS, TRANSPORT_VARIABLES

COMMITTER_EMAIL = "buildtool@localhost"
_ENVIRONMENT = {
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_NOSYSTEM": "1",
    "HOME": os.devnull,  # for git before 2.32, and for ignore files
    "XDG_CONFIG_HOME": os.devnull,
    "GIT_EDITOR": "true",
    # With a fixed identity and date, the same commits get the same hashes on every machine.
    "GIT_AUTHOR_NAME": "buildtool",
    "GIT_COMMITTER_NAME": "buildtool",
    "GIT_AUTHOR_EMAIL": COMMITTER_EMAIL,
    "GIT_COMMITTER_EMAIL": COMMITTER_EMAIL,
    "GIT_AUTHOR_DATE": "2000-01-01T00:00:00Z",
    "GIT_COMMITTER_DATE": "2000-01-01T00:00:00Z",
}


class IsolatedGitCommand(git.Git):
    """GitPython's command runner, with our settings and variables in place of the user's."""

    def execute(self, command: Any, *args: Any, **keywords: Any) -> Any:
        """Run a git command line, and return what GitPython returns for it."""
        env = _ENVIRONMENT | keywords.get("env", {})
        keywords["env"] = env
        # GitPython can add variables but not remove them.
        unset_flags = [
            f"--unset={name}"
            for name in os.environ
            if name.startswith("GIT_") and name not in env and not name.startswith(TRANSPORT_VARIABLES)
        ]
        prefix = ["env", *unset_flags] if unset_flags else []
        return super().execute([*prefix, command[0], *GIT_OPTIONS, *command[1:]], *args, **keywords)


class IsolatedRepo(git.Repo):
    """A GitPython repository whose commands ignore the user's configuration and variables."""

    GitCommandWrapperType = IsolatedGitCommand

    def __init__(self, folder: Path) -> None:
        # GitPython itself reads GIT_WORK_TREE and the like, once, here.
        hidden_variables = {
            name: os.environ.pop(name) for name in list(os.environ) if name.startswith("GIT_")
        }
        try:
            super().__init__(folder, expand_vars=False)
        finally:
            os.environ.update(hidden_variables)
