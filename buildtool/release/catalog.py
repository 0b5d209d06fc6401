"""Adding a release to a place, and the place's index and SHA256SUMS."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from buildtool import events, store, templating, text
from buildtool.errors import PublishError
from buildtool.release import manifest, record
from buildtool.release.places import Destination, Source
from buildtool.release.places.folder import Folder

INDEX_VERSION = 1
INDEX, PAGE, SUMS = "index.json", "index.html", "SHA256SUMS"
_OUR_PAGE = b'name="generator" content="buildtool"'


class _Entry(manifest.Shape):
    name: manifest.FileName
    recipe: str
    arch: str
    verified: bool
    verdict: str
    requires: manifest.Requires
    archive: record.Part
    manifest: record.Part


class _Index(manifest.Shape):
    builds: list[_Entry]


@dataclass(frozen=True)
class Release:
    record: dict[str, Any]
    files: Mapping[str, Path]  # by the name that each is published under


def entries(place: Source) -> list[dict[str, Any]]:
    """The index's builds, oldest first."""
    content = place.read(INDEX)
    return (
        list(manifest.parse(content, place.locate(INDEX), _Index, INDEX_VERSION)["builds"]) if content else []
    )


def sums(place: Source) -> dict[str, str]:
    lines = re.findall(r"(?m)^([0-9a-fA-F]{64}) [ *](?:\./)?(.+?) *$", text.decode(place.read(SUMS) or b""))
    return {name: sha256.lower() for sha256, name in lines}


def publish(place: Destination, release: Release, *, listed: bool = True) -> dict[str, Any]:
    """Archives go first and the index last, so that it never names what isn't there. Gives the artifact's summary."""
    new, described = release.record, release.record["name"] + record.SUFFIX
    parts = [new[key] for key in record.PARTS if new[key] and new[key]["name"] in release.files]
    with place.writing():
        index = entries(place) if listed else []
        known = sums(place)
        for part in parts:
            there = place.sha256(part["name"]) if place.has(part["name"]) else part["sha256"]
            if there != part["sha256"]:
                raise PublishError(
                    f"{place.locate(part['name'])} is already published, with other bytes.",
                    "Delete it if you mean to replace it, or publish elsewhere with --to.",
                )
        if earlier := place.read(described):
            new = record.merge(record.parse(earlier, place.locate(described)), new)
        for part in parts:
            if not place.has(part["name"]):
                place.put(part["name"], release.files[part["name"]])
        written = {"name": described, "sha256": _write(place, described, json.dumps(new, indent=2) + "\n")}
        if listed or known:
            # Earlier lines stay as they were, so a file that was tampered with still fails its check.
            known |= {part["name"]: part["sha256"] for part in (*parts, written)}
            _write(
                place, SUMS, "".join(f"{known[name]}  {name}\n" for name in sorted(known) if place.has(name))
            )
        if listed:
            _list(place, index, new, written)
        return {
            "arch": new["build"]["arch"],
            "path": place.locate(new["archive"]["name"]),
            "sha256": new["archive"]["sha256"],
            "manifest": place.locate(described),
            **{key: new[key] and place.locate(new[key]["name"]) for key in ("reference", "runtime")},
            **{key: new[key] for key in ("name", "verified", "verdict")},
        }


def _list(
    place: Destination, index: list[dict[str, Any]], new: dict[str, Any], written: dict[str, str]
) -> None:
    entry = {key: new[key] for key in ("name", "recipe", "verified", "verdict", "requires", *record.PARTS)}
    entry |= {"arch": new["build"]["arch"], "commit": new["source"].get("commit"), "manifest": written}
    by_name = {each["name"]: each for each in (*index, entry)}  # a rerun keeps its place in the order
    builds = [each for each in by_name.values() if place.has(each["archive"]["name"])]
    _write(place, INDEX, json.dumps({"format": INDEX_VERSION, "builds": builds}, indent=2) + "\n")
    if not isinstance(place, Folder):
        return
    if _OUR_PAGE in (place.read(PAGE) or _OUR_PAGE):
        _write(place, PAGE, templating.render(PAGE, {"builds": builds}, filters={"size": text.show_size}))
    else:
        events.note(f"{place.locate(PAGE)} is not ours, so it is left as it is.")


def _write(place: Destination, name: str, content: str) -> str:
    data = content.encode()
    sha256 = hashlib.sha256(data).hexdigest()
    if not place.has(name) or place.sha256(name) != sha256:
        with store.scratch("publish") as work:
            (work / name).write_bytes(data)
            place.put(name, work / name)
    return sha256
