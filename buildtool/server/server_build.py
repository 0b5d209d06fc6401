"""Describes a llama-server that checks, benchmarks and `serve` can run."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from buildtool.builder.build_store import StoredBuild
from buildtool.errors import SmokeError
from buildtool.server import environment
from buildtool.source.proofs import Proof
from buildtool.state import store

SERVER_PROGRAM = "llama-server"


@dataclass(frozen=True)
class ServerBuild:
    """A llama-server and what is known of its build. Of a bare binary, only `binary` and `cuda` are known.

    The package `targets` makes these from recipes, archives and paths.
    """

    binary: Path
    cuda: bool
    graphs: bool = False  # whether the build asks for CUDA graphs
    graphs_from: int | None = None  # the oldest arch on which its tree uses CUDA graphs, if that is known
    files: dict[str, str] | None = None  # the sha256 that each of its files must have
    arch: str | None = None
    key: str | None = None  # of the build
    commit: str | None = None
    tree: str | None = None
    patches: tuple[str, ...] = ()  # by name
    fixes: tuple[str, ...] = ()  # the patches that its published reference has too
    web_ui: bool | None = None  # whether it has a chat page, if that is known
    proofs: tuple[Proof, ...] = ()  # the proofs that its patches declare
    built: StoredBuild | None = None  # its entry in this machine's store
    why_cannot_run: SmokeError | None = None  # why this machine can't run it

    @cached_property
    def fingerprint(self) -> str:
        """Return a digest of the program and its llama.cpp libraries, which is the same wherever they are copied."""
        paths = (self.binary, *environment.find_own_libraries(self.binary))
        return store.digest_json(sorted(store.cached_sha256(path) for path in paths if path.is_file()))[:24]
