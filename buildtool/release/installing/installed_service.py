"""A service's own folder in a prefix, services/NAME, which says what the service runs.

A launch is a folder with the scripts that start one release with the machine's settings, and with a record of
both. The link `current` leads to one launch, so the code, the flags and the history switch in one step. Units,
llama-swap entries and containers only run those scripts.
"""

import os
import shutil
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from buildtool.errors import PublishError
from buildtool.formats.document import Document
from buildtool.recipe.schema import KeyChecker
from buildtool.recipe.serverflags import ServerFlags
from buildtool.release import stored_formats
from buildtool.release.archives.build_manifests import FileName
from buildtool.release.installing.prefix import InstalledRelease, InstallPrefix, write_flushed
from buildtool.server import machine_options
from buildtool.state import store

START_SCRIPT = "start"
# A server has the name of its launch in this variable, since several launches run the same program.
LAUNCH_VARIABLE = "BUILDTOOL_LAUNCH"

_RECORD_NAME = "service.json"
_SECRETS_LINK = "secrets.env"


class StoredFlags(Document):
    """Flags and variables, in which each secret is a placeholder for a line of the service's file of secrets."""

    args: tuple[str, ...]
    env: dict[str, str]

    def parse(self) -> ServerFlags:
        """Return them as the server reads them."""
        return ServerFlags.parse(self.args, self.env)


class DeployedModel(Document):
    """A model on this machine."""

    path: str
    place: str  # where its recipe says that it comes from


class DeployedProfile(StoredFlags):
    """A profile just as `deploy` was given it, with this machine's paths."""

    models: dict[str, DeployedModel]  # by their fields in a profile, such as `target`
    keys_checked_by: KeyChecker
    left_out: tuple[str, ...]


class ServiceSettings(Document):
    """What `deploy` was told about a service. It stays the same when the service's release changes."""

    run_as: str | None
    host: str | None
    port: int | None
    aliases: tuple[str, ...]
    no_key: bool
    # The flags after `--` and the variables of --env. Only the machine's own outlast `deployed_release`.
    overrides: StoredFlags
    # The files and folders that profiles have named here, and more folders in which to look for a release's files.
    known_paths: tuple[str, ...]
    model_folders: tuple[str, ...]
    has_swap_entries: bool
    # The start script serves the first profile, and the others are entries of llama-swap. Other releases than
    # `deployed_release` bring their own profiles of these names.
    profiles: dict[str, DeployedProfile]
    deployed_release: FileName
    has_changed_profile: bool  # whether any of `profiles` is not that release's own
    secrets_file: FileName | None

    @property
    def machine_overrides(self) -> ServerFlags:
        """Those of the `overrides` that belong to the machine."""
        return machine_options.select_machine_settings(self.overrides.parse())


class LaunchRecord(Document):
    """The content of service.json."""

    format: int
    history: tuple[FileName, ...]  # the releases that the service has run, ending with this launch's
    settings: ServiceSettings


def swap_entry_script(profile_name: str) -> str:
    """Return the file name of the script with which llama-swap starts a profile."""
    return f"entry-{quote(profile_name, safe='')}"


@dataclass(frozen=True)
class InstalledService:
    """One of the services of a prefix, whether or not it has been deployed."""

    prefix: InstallPrefix
    name: str

    @property
    def path(self) -> Path:
        """The service's folder."""
        return self.prefix.path / "services" / self.name

    @property
    def current_link(self) -> Path:
        """The path of the link that leads to the current launch."""
        return self.path / "current"

    @property
    def secrets_link(self) -> Path:
        """The path at which a unit finds the current launch's secrets."""
        return self.current_link / _SECRETS_LINK

    @property
    def launch(self) -> str | None:
        """The name of the current launch, or None if the service has not been deployed."""
        return os.readlink(self.current_link) if self.current_link.is_symlink() else None

    @property
    def current(self) -> str | None:
        """The name of the current release, which begins the name of the launch."""
        launch = self.launch
        return launch.rpartition(".")[0] if launch else None

    def read_record(self) -> LaunchRecord:
        """Return the record of the current launch. Raises `PublishError` if it is missing or damaged."""
        path = self.current_link / _RECORD_NAME
        content = path.read_bytes() if path.is_file() else b""
        try:
            return stored_formats.parse_document(
                content, str(path), LaunchRecord, stored_formats.SERVICE_FORMAT
            )
        except PublishError as error:
            if error.id == stored_formats.LATER_FORMAT_ID:
                raise
            raise PublishError(
                error.message,
                f"Run `buildtool deploy --force --name {self.name}` with the service's options again.",
                id="service-record-damaged",
            ) from None

    def read_history(self) -> list[str]:
        """Return the releases that the service has run, ending with the current release."""
        return list(self.read_record().history) if self.launch else []

    def lock_for_writing(self) -> AbstractContextManager[None]:
        """Return the lock of the service's prefix."""
        return self.prefix.lock_for_writing()

    def name_new_launch(self, release_name: str) -> str:
        """Return an unused name for a launch of a release."""
        return f"{release_name}.{os.urandom(4).hex()}"

    def write_launch(self, launch: str, record: LaunchRecord, scripts: Mapping[str, str]) -> None:
        """Write a launch with these scripts, by their file names. Nothing uses it until `switch_to_launch`."""
        folder = self.path / launch
        with self.lock_for_writing():
            folder.mkdir(parents=True)
            write_flushed(folder / _RECORD_NAME, record.to_text())
            for file_name, content in scripts.items():
                write_flushed(folder / file_name, content)
                (folder / file_name).chmod(0o755)
            if record.settings.secrets_file:
                (folder / _SECRETS_LINK).symlink_to(f"../{record.settings.secrets_file}")

    def switch_to_launch(self, launch: str) -> None:
        """Make a launch current. The caller holds the lock."""
        store.atomic_symlink(self.current_link, launch)

    def forget_current_launch(self) -> None:
        """Make this a service that has not been deployed. The caller holds the lock."""
        self.current_link.unlink()

    def delete_launches_except(self, kept_launches: Iterable[str | None]) -> None:
        """Delete every launch but the current one and these, and the files of secrets that no launch uses."""
        kept_folders = [self.path / launch for launch in (self.launch, *kept_launches) if launch]
        used_secrets = [(folder / _SECRETS_LINK).resolve() for folder in kept_folders]
        with self.lock_for_writing():
            for folder in self.path.glob("*." + "[0-9a-f]" * 8):
                if folder not in kept_folders:
                    shutil.rmtree(folder, ignore_errors=True)
            for path in (*self.path.glob("secrets-*.env"), *self.path.glob(".secrets-*.partial")):
                if path.resolve() not in used_secrets:
                    path.unlink()


def list_services(prefix: InstallPrefix) -> list[InstalledService]:
    """Return the deployed services of a prefix, sorted by name."""
    services = [InstalledService(prefix, folder.name) for folder in sorted(prefix.path.glob("services/*"))]
    return [service for service in services if service.launch]


def list_services_of_recipe(release: InstalledRelease) -> list[InstalledService]:
    """Return the services of a release's prefix whose current releases come from the same recipe."""
    return [
        service for service in list_services(release.prefix) if release.has_recipe_of(str(service.current))
    ]


def require_service(prefix: InstallPrefix, name: str) -> InstalledService:
    """Return the service of this name. Raises `PublishError` if it was not deployed from the prefix."""
    service = InstalledService(prefix, name)
    if not service.launch:
        names = ", ".join(other.name for other in list_services(prefix)) or "none"
        raise PublishError(
            f"{prefix.path} has no service {name}. It has: {names}.",
            "Check --service and --prefix. For a unit of an earlier buildtool, leave out --service.",
            id="service-not-deployed",
        )
    return service
