"""Defines what a compiler cache must offer, and what its engines share."""

import shlex
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from urllib.parse import urlsplit

from buildtool import events
from buildtool.builder.toolchain import Toolchain
from buildtool.builder.workspace import Workspace
from buildtool.privacy.redaction import redact
from buildtool.state import store

_DEFAULT_PORTS = {"redis": 6379, "rediss": 6379, "http": 80, "https": 443}


class CacheUnusable(Exception):
    """An engine can't be used on this machine. The text says why."""


@dataclass(frozen=True)
class CacheContext:
    """The build that a compiler cache serves."""

    toolchain: Toolchain
    workspace: Workspace
    files: list[str]  # of the tree being built
    # What shapes the object files without being in any command, such as the CPU behind -march=native.
    implicit_inputs: dict[str, object]

    def compiler_identity(self, kind: str) -> str:
        """Return a digest of the implicit inputs and of the real compilers for "host" or "cuda" code.

        On its own, an engine would see only a wrapper script or the compiler's driver.
        """
        identity = self.toolchain.host.identity
        if self.implicit_inputs:
            identity = store.digest_json([identity, self.implicit_inputs])
        if self.toolchain.cuda and kind == "cuda":
            identity = store.digest_json([identity, self.toolchain.cuda.identity()])
        return identity


@dataclass(frozen=True)
class CacheStats:
    """How many compiles of one build the cache saved, and how many it did not."""

    engine: str
    hits: int
    misses: int
    host_misses: int  # the misses that are not CUDA code
    distributed: int = 0  # the steps that ran on other machines
    remote_errors: int = 0


class CacheEngine:
    """A compiler cache. This base class is the engine `none`, which only runs the compiler."""

    name = "none"
    identity = "none"  # a digest of the engine's program
    env: Mapping[str, str] = {}  # for Ninja; secrets go here, and nowhere on disk
    jobs: int | None = None  # how many compiles a cluster takes at once

    def launcher_script(self, kind: str) -> str:
        """Return the shell lines that run the compile command in "$@", for "host" or "cuda" code."""
        return exec_script()

    def begin_build(self, outside_files: Sequence[str]) -> None:
        """Start counting hits. `outside_files` are the files in the build's search folders outside the tree."""

    def read_stats(self) -> CacheStats | None:
        """Return the hits and misses since `begin_build`, or None if the engine has no figures."""
        return None


def exec_script(*words: str) -> str:
    """Return a shell script that runs the command made of `words` and the script's own arguments."""
    return f'exec {shlex.join(words)} "$@"\n'


def check_reachable(url: str, what: str) -> bool:
    """Return whether a server listens at `url`. If none does, warn that the build goes on without `what`.

    This one attempt spares every compile its own timeout.
    """
    problem = why_unreachable(url)
    if problem:
        events.warn(f"Building without {what}: {problem}.")
    return problem is None


def why_unreachable(url: str) -> str | None:
    """Return why no connection to `url` can be made, or None if a server listens there."""
    parts = urlsplit(url)
    port = parts.port or _DEFAULT_PORTS[parts.scheme]
    try:
        socket.create_connection((parts.hostname, port), timeout=3).close()
    except OSError as error:
        return f"{redact(url)} doesn't answer ({error.strerror or error})"
    return None
