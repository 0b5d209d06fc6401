"""Installing a published build, and going back. Nothing becomes current until it is whole and starts."""

import os
import shutil
from pathlib import Path
from typing import Any

from buildtool import events, store
from buildtool.errors import PublishError, SmokeError
from buildtool.release import archive, manifest, record, requirements, runtime
from buildtool.release.prefix import Prefix
from buildtool.release.published import Published
from buildtool.server import launch

RECORD_NAME = "published.json"
_FORCE = "--force installs it all the same."


def install(found: Published, prefix: Prefix, *, force: bool = False, system_runtime: bool = False) -> None:
    if found.record and record.has_failed(found.record) and not force:
        raise PublishError(f"{found.name} failed its verification: {found.record['verdict']}.", _FORCE)
    with prefix.writing(), events.step(f"Install {found.name}"):
        prefix.history()  # a newer release's install is refused before anything changes
        staged = prefix.staging("versions")
        described = found.unpack(staged)
        if not force and (reasons := requirements.unmet(described["requires"])):
            raise PublishError(
                f"{found.name} can't run here: {'; '.join(reasons)}.",
                f"Install a build for this machine. {_FORCE}",
            )
        try:
            libraries = _runtime(found, described["requires"], prefix, system_runtime)
        except runtime.Missing as error:
            if not force:
                raise
            events.warn(error.message)
            libraries = {}
        runtime.link(staged, libraries)
        if not force:
            _try(staged, described)
        folder = prefix.version(described["name"])
        if _is_whole(folder):
            runtime.link(folder, libraries)
        else:
            if os.path.lexists(folder):
                folder.rename(prefix.staging("versions"))
            staged.rename(folder)
        if found.record:
            store.write_json(folder / RECORD_NAME, found.record)
        prefix.switch(described["name"], remember=True)
    if not found.record:
        events.warn(
            "No manifest with evidence was found beside the archive, so the build counts as unverified."
        )
    elif not found.record["verified"]:
        events.warn(
            f"This build's verdict is: {found.record['verdict']}. `buildtool verify ARCHIVE` checks it here."
        )


def rollback(prefix: Prefix, to: str | None) -> None:
    prefix.require_current()
    with prefix.writing():
        name = to or prefix.previous
        if name is None or name not in prefix.versions():
            raise PublishError(
                f"{name} is not installed in {prefix.path}."
                if name
                else f"No version came before {prefix.current}.",
                f"--to can name one of: {', '.join(prefix.versions())}.",
            )
        manifest.check(prefix.version(name), str(prefix.version(name)))
        prefix.switch(name, remember=to is not None)


def record_of(prefix: Prefix) -> dict[str, Any] | None:
    """What was published beside the current version."""
    path = prefix.version(prefix.require_current()) / RECORD_NAME
    return record.parse(path.read_bytes(), str(path)) if path.is_file() else None


def _is_whole(folder: Path) -> bool:
    try:
        manifest.check(folder, folder.name)
    except PublishError:
        return False
    return True


def _try(folder: Path, described: dict[str, Any]) -> None:
    """Only starting it shows that the system's libraries are there and new enough."""
    if "llama-server" not in described["files"]:
        return
    try:
        launch.known_flags(folder / "llama-server")
    except SmokeError as error:
        raise PublishError(
            error.message.replace(str(folder), described["name"]), f"{error.hint} {_FORCE}"
        ) from error


def _runtime(found: Published, requires: dict[str, Any], prefix: Prefix, system: bool) -> dict[str, Path]:
    """The CUDA libraries to link to. Any but the system's are kept in the prefix, which must outlive the state."""
    part = None if system or not found.record else found.record["runtime"]
    staged = prefix.staging("runtime") if requires["cuda_libraries"] else None
    if staged is None:
        return {}
    name = part["name"].removesuffix(archive.SUFFIX) if part else ""
    if not (name and (prefix.path / "runtime" / name).is_dir()):
        if part and (packed := found.part("runtime")):
            archive.unpack(packed, staged, part["name"])
        else:
            libraries = runtime.find(requires)
            if not any(path.resolve().is_relative_to(store.home()) for path in libraries.values()):
                return libraries
            name = runtime.name(libraries, requires)
            staged.mkdir()
            for each, path in libraries.items():
                keep(path, staged / each)
        if not (prefix.path / "runtime" / name).exists():
            staged.rename(prefix.path / "runtime" / name)
    return {each: Path("../../runtime", name, each) for each in requires["cuda_libraries"]}


def keep(file: Path, copy: Path) -> None:
    """Give a file of the state folder a second name, or copy it to another disk."""
    try:
        os.link(file.resolve(), copy)
    except OSError:
        shutil.copyfile(file, copy)
