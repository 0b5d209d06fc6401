"""Saving each finished run of `bench` or `tune`, so that an interrupted command can resume."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from buildtool.bench.arms import Arm
from buildtool.bench.bench_report import BenchMachine
from buildtool.formats.document import Document
from buildtool.server import flags
from buildtool.state import integrity, store

_FORMAT = 1

Result = TypeVar("Result", bound=Document)


@dataclass(frozen=True)
class SavedRuns:
    """The saved results of one command, each in a file that is named after a digest of its key."""

    folder: Path

    def read(self, key: object, kind: type[Result]) -> Result | None:
        """Return the result that was saved under a key, or None if it is missing or damaged."""
        path = self._path_for(key)
        if not integrity.is_intact(path):
            return None
        return kind.model_validate_json(path.read_bytes())

    def write(self, key: object, result: Document) -> None:
        """Save a result under a key, which may be any JSON value."""
        with store.scratch_folder("progress") as work:
            (work / "run").write_text(result.to_text())
            integrity.move_into_store(work / "run", self._path_for(key))

    def discard(self) -> None:
        """Forget every run, so that the same command measures anew."""
        shutil.rmtree(self.folder, ignore_errors=True)

    def _path_for(self, key: object) -> Path:
        return self.folder / f"{store.digest_json(key)[:24]}.json"


@contextmanager
def open_saved_runs(command: object, *, fresh: bool) -> Iterator[SavedRuns]:
    """Lock and yield the saved runs of a command on this machine. With `fresh`, they are discarded first.

    `command` is a JSON value that holds everything that decides the command's runs.
    """
    machine = [BenchMachine.of_this_machine().to_json(), os.environ.get("CUDA_VISIBLE_DEVICES")]
    name = store.digest_json([_FORMAT, machine, command])[:24]
    with store.named_lock(f"progress-{name}", "the same measurements"):
        saved_runs = SavedRuns(store.mark_in_use(store.make_folder("progress") / name))
        if fresh:
            saved_runs.discard()
        yield saved_runs


def digest_arm(arm: Arm) -> str:
    """Return a digest of the binary, the files and the flags of an arm's server.

    Files count by their stamps, so that no large model has to be read.
    """
    profile = arm.profile
    shards = [path for model in profile.models for path in model.header.shards]
    stamps = [
        (str(path), store.FileStamp.from_path(path))
        for path in (*shards, *profile.other_files)
        if path.exists()
    ]
    server_flags = flags.apply_overrides(profile.flags, flags.ACCESS_OVERRIDES)
    return store.digest_json([arm.build.fingerprint, stamps, server_flags.args, server_flags.env, arm.broken])
