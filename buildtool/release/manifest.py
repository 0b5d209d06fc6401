"""The manifest inside an archive: what the build is. It follows from the build alone, and so does its name."""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, TypeVar

from pydantic import Field, JsonValue, ValidationError, field_serializer

from buildtool import store, text
from buildtool.builder import options
from buildtool.builder.products import Built
from buildtool.document import Document, Json
from buildtool.errors import NotTextError, PublishError
from buildtool.recipe import paths
from buildtool.source.proofs import Proof
from buildtool.source.series import Series

MANIFEST_VERSION = 1
FILE_NAME = "manifest.json"
MAX_BYTES = 64 * 2**20  # of a manifest or an index

FileName = Annotated[str, Field(pattern=r"^\w[\w.+-]*$", max_length=255)]
Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
Parsed = TypeVar("Parsed", bound=Document)


class Requires(Document):
    """What a build needs of the machine that runs it."""

    machine: str
    cpu_features: tuple[str, ...]
    glibc: str | None
    glibcxx: str | None
    libraries: tuple[str, ...]
    cuda_libraries: tuple[FileName, ...]
    cuda: Annotated[str, Field(pattern=r"^\d+\.\d+\.\d+$")] | None
    driver: int | None
    sms: tuple[int, ...]
    suffixed: tuple[Annotated[str, Field(pattern=r"^\d+[af]$")], ...] = ()  # as in `Arch`; absent if none


class Build(Document):
    key: FileName
    arch: str
    programs: tuple[FileName, ...]
    options: dict[str, str]
    toolchain: dict[str, str | None]
    kernels: JsonValue
    graphs_from: int | None = None  # as in the build's record; absent if None
    web_ui: bool = False  # whether it has a chat page; absent if not
    fixes: tuple[str, ...] = ()  # patches that its reference needs too, to compile; absent if none


class _Patch(Document):
    name: str
    status: str


class _Source(Document):
    commit: str
    tree: str
    patches: tuple[_Patch, ...]


class Manifest(Document):
    """Its keys are written in this order, on which an archive's bytes depend."""

    format: int
    name: FileName
    recipe: str
    source: dict[str, JsonValue]  # the recipe's pin in its own order, then `origin`'s keys
    build: Build
    proofs: tuple[Proof, ...]
    requires: Requires
    files: dict[FileName, Sha256]
    links: dict[FileName, FileName]
    licenses: dict[str, Sha256]

    @field_serializer("proofs")
    def _proofs(self, proofs: tuple[Proof, ...]) -> list[Json]:
        """Leave out a `lowest_sm` of 0, so that a build from 0.1.0 keeps its name and its archive's bytes."""
        return [{key: value for key, value in asdict(each).items() if value != 0} for each in proofs]

    @property
    def origin(self) -> _Source:
        return _Source.model_validate(self.source)

    def file_names(self) -> list[str]:
        """Return the path of every file and link of the unpacked build, relative to its folder."""
        return [*self.files, *self.links, *(f"licenses/{name}" for name in self.licenses), FILE_NAME]


def create(
    recipe: str,
    pin: dict[str, str],
    series: Series,
    built: Built,
    requires: Requires,
    proofs: Sequence[Proof],
    fixes: Sequence[str] = (),
) -> Manifest:
    """The manifest of a build. Its name ends in a digest of all the rest."""
    record, source = built.record, pin | series.summary()
    for key in ("repo", "archive"):
        if key in pin and (not paths.is_url(pin[key]) or pin[key].startswith("file:")):
            source[key] = "(local)"
    build = Build(
        key=built.key,
        arch=str(built.arch),
        programs=record.programs,
        options=record.options,
        toolchain=asdict(record.toolchain),
        kernels=record.kernels and record.kernels.summary(),
    )
    if record.graphs_from:
        build = build.replace(graphs_from=record.graphs_from)
    if record.web_ui:
        build = build.replace(web_ui=True)
    if fixes:
        build = build.replace(fixes=tuple(fixes))
    unnamed = Manifest(
        format=MANIFEST_VERSION,
        name="unnamed",
        recipe=text.public(recipe),
        source=text.public(source),
        build=build.public(),
        proofs=tuple(proofs),
        requires=requires,
        files=dict(sorted(built.files.items())),
        links=dict(sorted(record.links.items())),
        licenses={path.name: store.sha256_afresh(path) for path in sorted(built.folder.glob("licenses/*"))},
    )
    backend = "cpu"
    if requires.cuda:
        backend = f"cuda{requires.cuda.rpartition('.')[0]}-sm{'_'.join(built.arch.names)}"
    parts = [
        re.sub(r"[^\w.-]+", "-", recipe, flags=re.ASCII).strip("-.")[:80] or "recipe",
        series.base.commit[:9],
        backend,
        requires.machine,
    ]
    if options.is_native(record.options):
        parts.append("native")
    if record.kernels:
        parts.append("models")
    return unnamed.replace(name="-".join([*parts, _digest(unnamed.to_json())]))


def _digest(manifest: Json) -> str:
    body = {key: value for key, value in manifest.items() if key not in ("format", "name")}
    return store.digest(body)[:8]


def parse(content: bytes, what: str, kind: type[Parsed], version: int = MANIFEST_VERSION) -> Parsed:
    """Read a manifest, an index or an install's state. Raises `PublishError` if it is damaged or too new."""
    hint = "Fetch it again, or publish it again."
    try:
        decoded = text.decode(content, what)
        found = json.loads(decoded)
    except NotTextError as error:
        raise PublishError(error.message, hint) from error
    except (ValueError, RecursionError) as error:
        raise PublishError(f"{what} is not JSON: {error}.", hint) from error
    if not isinstance(found, dict) or not isinstance(found.get("format"), int):
        raise PublishError(
            f"{what} is not one that buildtool wrote.", "Check the place, or use another folder."
        )
    if found["format"] != version:
        raise PublishError(
            f"{what} has format {found['format']}; this release reads {version}.", "Upgrade buildtool."
        )
    try:
        return kind.model_validate_json(decoded, strict=True)
    except ValidationError as error:
        problem = error.errors()[0]
        raise PublishError(
            f"{what} is damaged: {'.'.join(map(str, problem['loc']))}: {problem['msg']}.", hint
        ) from error


def check(folder: Path, what: str, *, exact: bool = False) -> Manifest:
    """The manifest of an unpacked build, once every file matches it. With `exact`, there may be no others."""

    def damaged(how: str) -> PublishError:
        return PublishError(f"{what} is damaged or was changed: {how}.", "Fetch it and install it again.")

    path = folder / FILE_NAME
    if not path.is_file() or path.stat().st_size > MAX_BYTES:
        raise damaged(f"it has no usable {FILE_NAME}")
    content = path.read_bytes()
    found = parse(content, f"The manifest of {what}", Manifest)
    if not found.name.endswith(_digest(json.loads(content))):  # as written, with no later default
        raise damaged("its manifest doesn't match its name")
    hashes = found.files | {f"licenses/{name}": sha256 for name, sha256 in found.licenses.items()}
    for name, sha256 in hashes.items():
        if not (folder / name).is_file() or store.sha256_afresh(folder / name) != sha256:
            raise damaged(f"{name} doesn't have the sha256 that its manifest gives")
    for name, to in found.links.items():
        if not (folder / name).is_symlink() or os.readlink(folder / name) != to:
            raise damaged(f"{name} is not a link to {to}")
    present = {str(entry.relative_to(folder)) for entry in folder.rglob("*")}
    if exact and (others := present - {*hashes, *found.links, FILE_NAME, "licenses"}):
        raise damaged(f"its manifest doesn't list {min(others)}")
    return found
