"""Adding a release to a place, and the place's index and SHA256SUMS."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from buildtool import events, store, templating, text
from buildtool.coverage import report
from buildtool.coverage.report import Reach
from buildtool.document import Document
from buildtool.errors import NotTextError, PublishError
from buildtool.release import archive, images, manifest, record
from buildtool.release.places import Destination, Repository, Source
from buildtool.release.places.folder import Folder
from buildtool.release.record import Part, Record
from buildtool.verify.judge import Status

INDEX_VERSION = 1
INDEX, PAGE, SUMS = "index.json", "index.html", "SHA256SUMS"
_INDEX_START = f'{{\n  "format": {INDEX_VERSION},\n  "builds": ['.encode()
_OUR_PAGE = b'name="generator" content="buildtool"'


class Entry(Document):
    """A build in the index."""

    name: manifest.FileName
    recipe: str
    verified: bool
    verdict: str
    reach: tuple[Reach, ...] = ()
    reached: str = report.describe(None)  # the totals in words
    planned: int | None = None  # cases; this and the next are absent if 0.1.0 listed it
    completed: int | None = None
    requires: manifest.Requires
    runtime: Part | None
    reference: Part | None
    archive: Part
    arch: str
    commit: str | None
    manifest: Part
    date: str | None = None  # this and the next two are absent if 0.1.0 listed it
    patches: tuple[str, ...] | None = None
    models: tuple[str, ...] | None = None


class _Index(Document):
    format: int
    builds: tuple[Entry, ...]


@dataclass(frozen=True)
class Sums:
    """SHA256SUMS. A comment there announces each record that is about to replace another."""

    hashes: dict[str, str]  # by name
    pending: tuple[tuple[str, str], ...]  # sha256 and name
    other_lines: tuple[
        str, ...
    ] = ()  # the user's comments and checksums in other forms, which stay as they are

    @classmethod
    def read(cls, place: Source) -> Self:
        data = place.read(SUMS) or b""
        if not data.strip(b"\0"):  # a crash can leave a file full of zeros
            return cls({}, ())
        try:
            content = text.decode(data, text.redact(place.locate(SUMS)))
        except NotTextError as error:
            raise PublishError(error.message, error.hint) from error
        hashes = {}
        pending = []
        other_lines = []
        for line in content.splitlines(keepends=True):
            # The last line of a file that was cut short is only the start of one of ours.
            is_whole = line.endswith("\n")
            line = line.rstrip("\0\n ")
            if checksum := re.fullmatch(r"([0-9a-fA-F]{64}) [ *](?:\./)?(.+)", line):
                is_listed_in_part = (
                    not is_whole and isinstance(place, Destination) and not place.has(checksum[2])
                )
                if not is_listed_in_part:
                    hashes[checksum[2]] = checksum[1].lower()
            elif announcement := re.fullmatch(r"# pending ([0-9a-f]{64}) (.+)", line):
                pending.append((announcement[1], announcement[2]))
            elif is_whole or not re.fullmatch(r"[0-9a-f]*|# pending.*", line):
                other_lines.append(line)
        return cls(hashes, tuple(pending), tuple(other_lines))

    def write(self, place: Destination) -> None:
        lines = list(self.other_lines)
        for name, sha256 in sorted(self.hashes.items()):
            is_deleted_build = name.endswith((archive.SUFFIX, record.SUFFIX)) and not place.has(name)
            if not is_deleted_build:
                lines.append(f"{sha256}  {name}")
        lines += [f"# pending {sha256} {name}" for sha256, name in self.pending]
        _write(place, SUMS, "".join(f"{line}\n" for line in lines))


@dataclass(frozen=True)
class Release:
    record: Record
    files: Mapping[str, Path]  # by the name that each is published under


@dataclass(frozen=True)
class Artifact:
    """A published build: where its files are, and its verdict."""

    name: str
    arch: str
    path: str
    sha256: str
    manifest: str
    reference: str | None
    runtime: str | None
    verified: bool
    verdict: Status
    reached: str
    image: str | None = None  # in a registry, with its digest


def entries(place: Source) -> tuple[Entry, ...]:
    """The index's builds, oldest first. If it is empty or cut short, they are read from the manifests."""
    content = place.read(INDEX)
    if content is None:
        return ()
    if _is_damaged(content):
        events.note(f"{text.redact(place.locate(INDEX))} is damaged, so the manifests beside it are read.")
        return _from_manifests(place)
    return manifest.parse(content, place.locate(INDEX), _Index, INDEX_VERSION).builds


def _is_damaged(index: bytes) -> bool:
    """Whether this is only the start of an index of ours. Some other program's file is never replaced."""
    start = index.rstrip(b"\0 \n")
    return _INDEX_START.startswith(start[: len(_INDEX_START)]) and not start.endswith(b"\n}")


def _from_manifests(place: Source) -> tuple[Entry, ...]:
    names = place.names() if isinstance(place, Destination) else Sums.read(place).hashes
    archives = [name for name in names if name.endswith(archive.SUFFIX)]
    found = []
    for name in (name.removesuffix(archive.SUFFIX) + record.SUFFIX for name in archives):
        if (content := place.read(name)) is None:  # a runtime and a reference have no manifest
            continue
        try:
            written = Part(name=name, sha256=hashlib.sha256(content).hexdigest())
            found.append(_entry(record.parse(content, name), written))
        except PublishError as error:
            events.warn(f"{error.message} Its build is left out of the index.")
    return tuple(found)


def _entry(build: Record, written: Part) -> Entry:
    copied = {key: getattr(build, key) for key in Entry.model_fields if key in Record.model_fields}
    ran = [model.name for evidence in build.evidence for model in evidence.profile.models]
    return Entry(
        **copied,
        arch=build.build.arch,
        commit=build.origin.commit,
        manifest=written,
        patches=tuple(patch.name for patch in build.origin.patches),
        models=tuple(dict.fromkeys(ran)),
    )


def publish(place: Destination, release: Release, *, listed: bool = True) -> Artifact:
    """Add a release to a place. Wherever this is killed, what is there can be read, and a rerun finishes it."""
    new, name = release.record, release.record.name + record.SUFFIX
    parts = [part for part in new.parts if part.name in release.files]
    with place.writing():
        index: tuple[Entry, ...] = ()
        if listed:
            index = entries(place) or _from_manifests(place)
        sums = Sums.read(place)
        _refuse_other_bytes(place, parts)
        place.require_room([name, *(part.name for part in parts), *((INDEX, SUMS) if listed else ())])
        if earlier := place.read(name):
            new = new.after(record.parse(earlier, place.locate(name)))
        if isinstance(place, Repository) and parts:
            images.push(place, new, release.files)
        for part in parts:
            if not place.has(part.name):
                place.put(part.name, release.files[part.name])
        written = Part(name=name, sha256=hashlib.sha256(new.to_text().encode()).hexdigest())
        if sums.hashes.get(name, written.sha256) != written.sha256:
            replace(sums, pending=(*sums.pending, (written.sha256, name))).write(place)
        _write(place, name, new.to_text())
        if listed:
            _write_index(place, index, new, written)
        if listed or sums.hashes:
            # Earlier lines stay as they were, so a file that was tampered with still fails its check.
            hashes = _hashes(index) | sums.hashes | {part.name: part.sha256 for part in (*parts, written)}
            still_pending = tuple(line for line in sums.pending if line[1] != name)
            replace(sums, hashes=hashes, pending=still_pending).write(place)
        return Artifact(
            name=new.name,
            arch=new.build.arch,
            path=place.locate(new.archive.name),
            sha256=new.archive.sha256,
            manifest=place.locate(name),
            reference=place.locate(new.reference.name) if new.reference else None,
            runtime=place.locate(new.runtime.name) if new.runtime else None,
            verified=new.verified,
            verdict=new.verdict,
            reached=new.reached,
            image=_finish_image(place, new) if isinstance(place, Repository) else None,
        )


def _finish_image(place: Repository, new: Record) -> str | None:
    """Attach a record to its image, and bring the moving tag of its kind up to date. Returns the image."""
    tag = images.moving_tag(new.name, new.origin.commit)
    alike = [each for each in entries(place) if images.moving_tag(each.name, each.commit) == tag]
    attached = images.attach(place, new)
    images.move_tag(place, tag, [each.name for each in alike if each.verified])
    return attached


def _hashes(index: Sequence[Entry]) -> dict[str, str]:
    """What the index says of each file, which restores the lines that SHA256SUMS has lost."""
    parts = (part for each in index for part in (each.archive, each.manifest, each.runtime, each.reference))
    return {part.name: part.sha256 for part in parts if part}


def _refuse_other_bytes(place: Destination, parts: Sequence[Part]) -> None:
    for part in parts:
        if place.has(part.name) and place.sha256(part.name) != part.sha256:
            raise PublishError(
                f"{place.locate(part.name)} is already published, with other bytes.",
                "Delete it if you mean to replace it, or publish elsewhere with --to.",
            )


def _write_index(place: Destination, index: Sequence[Entry], new: Record, written: Part) -> None:
    entry = _entry(new, written)
    by_name = {each.name: each for each in (*index, entry)}  # a rerun keeps its place in the order
    builds = tuple(each for each in by_name.values() if place.has(each.archive.name))
    _write(place, INDEX, _Index(format=INDEX_VERSION, builds=builds).to_text())
    if not isinstance(place, Folder):
        return
    if _OUR_PAGE in (place.read(PAGE) or _OUR_PAGE):
        _write(place, PAGE, templating.render(PAGE, {"builds": builds}, filters={"size": text.show_size}))
    else:
        events.note(f"{place.locate(PAGE)} is not ours, so it is left as it is.")


def _write(place: Destination, name: str, content: str) -> None:
    """Write a file, unless it is there with that content."""
    data = content.encode()
    if not place.has(name) or place.sha256(name) != hashlib.sha256(data).hexdigest():
        with store.scratch("publish") as work:
            (work / name).write_bytes(data)
            place.put(name, work / name)
