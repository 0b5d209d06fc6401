"""Installing a published build, and going back. Nothing becomes current until it is whole and starts."""

import os
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from buildtool import events, store
from buildtool.errors import PublishError, SmokeError
from buildtool.models import header
from buildtool.models.files import ModelFile
from buildtool.release import archive, manifest, requirements, runtime
from buildtool.release.manifest import Requires
from buildtool.release.prefix import RECORD_NAME, Prefix
from buildtool.release.published import Published, Unpacked
from buildtool.release.record import Record
from buildtool.server import launch
from buildtool.server.profile import Profile
from buildtool.server.target import SERVER

FORCE = "--force installs it all the same."


def record_for(staged: Unpacked, prefix: Prefix) -> Record | None:
    """The record beside the archive, merged with that of an earlier install, so that no failure is forgotten."""
    record, earlier = staged.found.record, None
    with suppress(PublishError):  # a damaged one is replaced
        earlier = prefix.record(staged.manifest.name)
    return record.after(earlier) if record and earlier else record or earlier


def prepare(staged: Unpacked, prefix: Prefix, *, force: bool, system_runtime: bool) -> dict[str, Path]:
    """Give an unpacked build its CUDA libraries and see that it starts here. Returns those libraries."""
    found, requires = staged.found, staged.manifest.requires
    if not force and (reasons := requirements.unmet(requires)):
        raise PublishError(
            f"{found.name} can't run here: {'; '.join(reasons)}.",
            f"Install a build for this machine. {FORCE}",
        )
    try:
        libraries = _runtime(found, requires, prefix, system_runtime)
    except runtime.Missing as error:
        if not force:
            raise
        events.warn(error.message)
        libraries = {}
    runtime.link(staged.folder, libraries)
    if not force:
        _require_start(staged)
    return libraries


def make_current(staged: Unpacked, prefix: Prefix, libraries: dict[str, Path]) -> None:
    """Move a prepared build into its place, unless it is there already, and switch to it."""
    name, record = staged.manifest.name, record_for(staged, prefix)
    folder = prefix.version(name)
    if not folder.exists():
        staged.folder.rename(folder)
    else:
        # The user may have put files into it, their own CUDA libraries among them. Those stay.
        linked = {name: path for name, path in libraries.items() if not _is_plain_file(folder / name)}
        if not _is_whole(folder):
            _restore_files(staged, folder)
        runtime.link(folder, linked)
    if record:
        store.write_json(folder / RECORD_NAME, record.to_json())
    prefix.switch(name, remember=True)


def rollback(prefix: Prefix, to: str | None) -> None:
    """Make the named version current, or the one that the current one replaced."""
    prefix.require_current()
    with prefix.writing():
        name, hint = to or prefix.previous, f"--to can name one of: {', '.join(prefix.versions())}."
        if name is None:
            raise PublishError(f"No version came before {prefix.current}.", hint)
        if name not in prefix.versions():
            raise PublishError(f"{name} is not installed in {prefix.path}.", hint)
        manifest.check(prefix.version(name), str(prefix.version(name)))
        prefix.switch(name, remember=to is not None)


def _restore_files(staged: Unpacked, folder: Path) -> None:
    """Move each file of an unpacked build over the damaged install's."""
    for name in staged.manifest.file_names():
        (folder / name).parent.mkdir(exist_ok=True)
        (staged.folder / name).replace(folder / name)


def _is_plain_file(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()


def _is_whole(folder: Path) -> bool:
    try:
        manifest.check(folder, folder.name)
    except PublishError:
        return False
    return True


def _require_start(staged: Unpacked) -> None:
    """Start the server, since only that shows that the system's libraries are there and new enough."""
    try:
        launch.known_flags(staged.folder / SERVER)
    except SmokeError as error:
        message = error.message.replace(str(staged.folder), staged.manifest.name)
        raise PublishError(message, f"{error.hint} {FORCE}") from error


def _runtime(found: Published, requires: Requires, prefix: Prefix, system: bool) -> dict[str, Path]:
    """The CUDA libraries to link to. Any but the system's are kept in the prefix, which must outlive the state."""
    if not requires.cuda_libraries:
        return {}
    part = found.record.runtime if found.record and not system else None
    name = part.name.removesuffix(archive.SUFFIX) if part else ""
    staged = prefix.staging("runtime")
    if not (name and (prefix.path / "runtime" / name).is_dir()):
        if packed := found.fetch(part):
            archive.unpack(packed, staged, packed.name)
        else:
            libraries = runtime.find(requires)
            if not any(path.resolve().is_relative_to(store.home()) for path in libraries.values()):
                return libraries
            name = runtime.name(libraries, requires)
            staged.mkdir()
            for each, path in libraries.items():
                _keep(path, staged / each)
        if not (prefix.path / "runtime" / name).exists():
            staged.rename(prefix.path / "runtime" / name)
    return {each: Path("../../runtime", name, each) for each in requires.cuda_libraries}


def with_lasting_models(profile: Profile, prefix: Prefix) -> Profile:
    """The profile with its models in the prefix, if they lie in the state folder, which `gc` clears."""

    def lasting(model: ModelFile) -> ModelFile:
        path = model.header.path
        if not path.resolve().is_relative_to(store.home()):
            return model
        folder = prefix.path / "models" / store.digest({"name": path.name, "sha256": model.hashes()})[:12]
        with prefix.writing():
            if not folder.exists():
                (staged := prefix.staging("models")).mkdir()
                for shard in model.header.shards:
                    _keep(shard, staged / shard.name)
                staged.rename(folder)
        return replace(model, header=header.read(folder / path.name))

    return replace(profile, target=lasting(profile.target), draft=profile.draft and lasting(profile.draft))


def _keep(file: Path, copy: Path) -> None:
    """Give a file of the state folder a second name, or copy it to another disk."""
    try:
        os.link(file.resolve(), copy)
    except OSError:
        shutil.copyfile(file, copy)
