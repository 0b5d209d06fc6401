"""Finding a published build, and checking it against every hash that can be had."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from buildtool import events, store
from buildtool.errors import PublishError, UsageError
from buildtool.release import archive, catalog, manifest, places, record, requirements
from buildtool.release.places import Source
from buildtool.text import redact

_REFETCH = "Fetch it again. If it still differs, don't use it."


@dataclass(frozen=True)
class Published:
    place: Source
    name: str  # of the archive, in that place
    path: Path  # of the archive, on this machine
    record: dict[str, Any] | None

    def unpack(self, folder: Path) -> dict[str, Any]:
        """Gives the manifest, which every file has been seen to match."""
        archive.unpack(self.path, folder, self.name)
        found = manifest.check(folder, self.name, exact=True)
        if self.record and any(self.record.get(key) != value for key, value in found.items()):
            raise PublishError(f"The manifest beside {self.name} describes another build.", _REFETCH)
        return found

    def part(self, key: str) -> Path | None:
        """The reference or the runtime that was published with it, if that is there."""
        part = self.record and self.record[key]
        if not part or (isinstance(self.place, places.Folder) and not self.place.has(part["name"])):
            return None
        path = self.place.fetch(part["name"], part["sha256"])
        _require(part["name"], store.sha256(path), {"the manifest": part["sha256"]})
        return path


def is_archive(given: str | Path) -> bool:
    return str(given).partition("?")[0].endswith(archive.SUFFIX) or str(given).endswith(archive.SUFFIX)


def _split(given: str) -> tuple[Source, str | None]:
    """The place, and the archive's name if one is given."""
    if given.startswith(("http://", "https://", "file://")):
        try:
            parts = urlsplit(given)
        except ValueError as error:
            raise UsageError(f"{redact(given)} is not an address: {error}.", "Correct it.") from error
        folder, _, last = parts.path.rpartition("/")
        if last.endswith(archive.SUFFIX) or last in (catalog.INDEX, catalog.PAGE):
            given = parts._replace(path=folder).geturl()
        return places.source(given), unquote(last) if last.endswith(archive.SUFFIX) else None
    if given.startswith("github:") and is_archive(given):
        return places.source(given.rpartition("/")[0]), given.rpartition("/")[2]
    path = Path(os.path.expanduser(given))
    if os.path.isfile(path) or is_archive(given):
        return places.Folder(path.absolute().parent), None if path.name == catalog.INDEX else path.name
    return places.source(given), None


def find(given: str, *, name: str | None = None, sha256: str | None = None) -> Published:
    """An archive by its path or address; or from a place's index, the named build or the newest that fits."""
    place, file = _split(given)
    if file and name:
        raise UsageError("--name picks from an index, and an archive was given.", "Leave one of them out.")
    entry = None if file else _choose(place, name)
    return _open(place, file or (entry or {})["archive"]["name"], entry, sha256)


def every(given: str) -> list[Published]:
    """An archive, or all of a place: those of its index, and in a folder all that have a manifest."""
    place, file = _split(given)
    if isinstance(place, places.Folder) and not file:
        # Folders that were merged, as a workflow's artifacts are, keep only one of their indexes.
        found = sorted(place.path.rglob(f"*{record.SUFFIX}"))
        order = [
            folder / entry["manifest"]["name"]
            for folder in dict.fromkeys(path.parent for path in found)
            for entry in catalog.entries(places.Folder(folder))
        ]
        found.sort(key=lambda path: order.index(path) if path in order else -1)  # the newest stays last
        return [find(str(path).removesuffix(record.SUFFIX) + archive.SUFFIX) for path in found]
    return (
        [find(given)]
        if file
        else [_open(place, e["archive"]["name"], e, None) for e in catalog.entries(place)]
    )


def _choose(place: Source, name: str | None) -> dict[str, Any]:
    index, where = catalog.entries(place), redact(place.locate(catalog.INDEX))
    if not index:
        raise PublishError(
            f"No build is listed at {where}.", "Give an archive, or a place that `publish` wrote to."
        )
    wanted = [e for e in index if name in (None, e["name"], e["recipe"], e["archive"]["name"])]
    if not wanted:
        raise PublishError(
            f"{where} lists no build or recipe '{name}'.",
            f"It has: {', '.join(e['name'] for e in index[-20:])}.",
        )
    if len(wanted) == 1:
        return wanted[0]
    if len(recipes := sorted({entry["recipe"] for entry in wanted})) > 1:
        raise UsageError(f"{where} lists several recipes: {', '.join(recipes)}.", "Pick one with --name.")
    fitting = [e for e in wanted if not requirements.unmet(e["requires"]) and not record.has_failed(e)]
    if not fitting:
        reasons = [
            f"{e['name']}: {[*requirements.unmet(e['requires']), 'it failed verify'][0]}" for e in wanted[-5:]
        ]
        raise PublishError(f"No build fits this machine. {'; '.join(reasons)}.", "Publish one for it.")
    return ([entry for entry in fitting if entry["requires"]["sms"]] or fitting)[-1]


def _open(place: Source, name: str, entry: dict[str, Any] | None, sha256: str | None) -> Published:
    claims: dict[str, Any]
    sums, beside = catalog.sums(place), name.removesuffix(archive.SUFFIX) + record.SUFFIX
    content, listed = (
        place.read(beside),
        {key: entry and entry[key]["sha256"] for key in ("manifest", "archive")},
    )
    if content is None and (entry or (beside in sums and not isinstance(place, places.Folder))):
        raise PublishError(
            f"{redact(place.locate(beside))} is listed, but missing.", "Publish the build again."
        )
    if content is not None:
        claims = {catalog.SUMS: sums.get(beside), catalog.INDEX: listed["manifest"]}
        _require(beside, hashlib.sha256(content).hexdigest(), claims)
    described = None if content is None else record.parse(content, beside)
    claims = {
        "--sha256": sha256,
        catalog.INDEX: listed["archive"],
        catalog.SUMS: sums.get(name),
        beside: described and described["archive"]["sha256"],
    }
    expected = next(filter(None, claims.values()), None)
    path = place.fetch(name, expected)
    _require(name, store.sha256_afresh(path), claims)
    if expected is None:
        if not isinstance(place, places.Folder):  # with no hash to file it under, it must not be reused
            path = path.rename(store.own_folder() / path.name)
        events.warn(
            f"No checksum of {name} was found beside it, so it is checked only against its own manifest."
        )
    return Published(place, name, path, described)


def _require(name: str, actual: str, claims: dict[str, Any]) -> None:
    for who, claimed in claims.items():
        if claimed and claimed != actual:
            raise PublishError(
                f"{name} has the wrong sha256: {actual}, where {who} says {claimed}.", _REFETCH
            )
