"""Makes the profiles of a published release runnable on this machine.

Publishing cuts each path to its file's name, and hides each secret. They are put back from what the machine knows,
and a file is taken only if it has the hash that it was verified with.
"""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from buildtool.errors import UsageError
from buildtool.models import gguf_header
from buildtool.privacy import redaction, vault
from buildtool.recipe.serverflags import ServerFlags, ServerSetting
from buildtool.release.archives.release_manifests import ReleaseManifest
from buildtool.server.profile import ServerProfile
from buildtool.state import store
from buildtool.targets import profiles
from buildtool.verify.storage.evidence import ProfileFacts

_MISSING_HINT = (
    "Name the RECIPE, or give --target. `deploy` also takes the folder that has the files as --models."
)


@dataclass(frozen=True)
class MachinePlaces:
    """What a machine knows of the paths and the secrets that publishing takes out of a profile."""

    paths: Sequence[Path] = ()  # the files and folders that its profiles have named
    folders: Sequence[Path] = ()  # more folders to look in
    settings: Sequence[ServerSetting] = ()  # the settings that its profiles have had, with their real values
    # These replace the profile's settings of the same options, which therefore need not be restored.
    overrides: ServerFlags = field(default_factory=ServerFlags)

    @property
    def search_folders(self) -> list[Path]:
        """The folders in which a release's files may lie."""
        return list(dict.fromkeys((*self.folders, *(path.parent for path in self.paths))))


def prepare_release_profiles(
    release_manifest: ReleaseManifest, names: Sequence[str], places: MachinePlaces
) -> list[ServerProfile]:
    """Return the named profiles of a release with their models on disk, and with the overrides of `places`.

    Raises `UsageError` if this machine lacks a file or a secret, or has a file with other content.
    """
    return [_prepare_profile(release_manifest, name, places) for name in names]


def _prepare_profile(release_manifest: ReleaseManifest, name: str, places: MachinePlaces) -> ServerProfile:
    published = release_manifest.settings
    contents = release_manifest.contents.get(name)
    local_models = {
        model_name: {"path": str(path)}
        for model_name, path in _find_models(release_manifest, name, places).items()
    }
    recipe = published.replace(portable=True, models=published.models | local_models).to_recipe(
        with_profiles=True
    )
    (profile,) = profiles.prepare_profiles(recipe, [name])

    restored_settings = []
    for setting in profile.flags.without(*(override.name for override in places.overrides.settings)).settings:
        was_altered = setting.name in published.altered.get(name, ())
        restored = _restore_setting(setting, places, contents, was_altered=was_altered)
        if restored is None:
            raise _missing_error(release_manifest, name, f"the value of {setting.name}")
        restored_settings.append(restored)
    profile = profile.with_flags(ServerFlags(tuple(restored_settings)))

    # An override may name another file on purpose, which the verdict then shows.
    has_overridden_files = bool(
        replace(profile, args=places.overrides.args, env=places.overrides.env).other_files
    )
    if contents and not has_overridden_files and ProfileFacts.from_profile(profile).contents != contents:
        raise _missing_error(release_manifest, name, "the very files that it was verified with")
    return replace(profile.overridden_by(places.overrides), left_out=published.left_out.get(name, ()))


def _find_models(
    release_manifest: ReleaseManifest, profile_name: str, places: MachinePlaces
) -> dict[str, Path]:
    """Return, by name, the models of a profile that this machine has. Any other is downloaded or generated."""
    published = release_manifest.settings
    profile = published.profiles.get(profile_name)
    remaining_contents = list(release_manifest.contents.get(profile_name, ()))
    paths = {}
    for name in profile.model_names if profile else ():
        model = published.read_model(name)
        file_name = Path(str(model.path or model.url or model.hf).partition("?")[0]).name
        sha256 = remaining_contents[0] if remaining_contents else model.sha256
        path = None if model.fixture else _find_model_file(file_name, sha256, places)
        is_obtainable = (
            model.fixture or str(model.hf).endswith(".gguf") or (model.url and vault.HIDDEN not in model.url)
        )
        if path:
            paths[name] = path
        elif not is_obtainable:
            with_hash = f" with the sha256 {sha256}" if sha256 else ""
            raise _missing_error(release_manifest, profile_name, f"the model {file_name}{with_hash}")
        shard_count = len(gguf_header.shard_names(str(path or file_name)))
        del remaining_contents[:shard_count]
    return paths


def _find_model_file(file_name: str, sha256: str | None, places: MachinePlaces) -> Path | None:
    """Return a file of that name and hash, or else any model of the machine's that has the hash."""
    candidates = [folder / file_name for folder in places.search_folders]
    if sha256:
        candidates += [path for path in places.paths if path.suffix == ".gguf"]
    for path in candidates:
        if os.path.isfile(path) and (sha256 is None or store.cached_sha256(path) == sha256):
            return path
    return None


def _restore_setting(
    setting: ServerSetting, places: MachinePlaces, contents: Sequence[str] | None, *, was_altered: bool
) -> ServerSetting | None:
    """Return a published setting with this machine's paths and secrets in it, or None if those aren't known."""
    has_secret = any(vault.HIDDEN in value for value in setting.values)
    needs_restoring = was_altered or has_secret or bool(ServerFlags((setting,)).named_paths)
    for candidate in _list_local_forms(setting, places, needs_restoring=needs_restoring):
        if _has_verified_files(candidate, contents):
            return candidate
    return None if needs_restoring else setting


def _list_local_forms(
    setting: ServerSetting, places: MachinePlaces, *, needs_restoring: bool
) -> Iterator[ServerSetting]:
    """Yield the settings of this machine that publishing would turn into `setting`."""
    for known in places.settings:
        public_values = tuple(redaction.make_publishable(known.values))
        if known.option == setting.option and public_values == setting.values != known.values:
            yield replace(setting, values=known.values)
    for folder in places.search_folders if needs_restoring else ():
        (in_folder,) = ServerFlags((setting,)).with_absolute_paths(folder).settings
        if in_folder != setting:
            yield in_folder


def _has_verified_files(setting: ServerSetting, contents: Sequence[str] | None) -> bool:
    """Return whether each folder that a setting names exists, and each file that it reads is among `contents`."""
    for named_path in ServerFlags((setting,)).named_paths:
        path = named_path.path
        if named_path.is_folder and not os.path.isdir(path):
            return False
        if named_path.is_folder or named_path.is_written:
            continue
        if not os.path.isfile(path) or (contents and store.cached_sha256(path) not in contents):
            return False
    return True


def _missing_error(release_manifest: ReleaseManifest, profile_name: str, what: str) -> UsageError:
    return UsageError(
        f"Profile {profile_name} of {release_manifest.release} needs {what}, which this machine doesn't have.",
        _MISSING_HINT,
        id="published-profiles-not-portable",
    )
