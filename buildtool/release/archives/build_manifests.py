"""The build manifest, manifest.json inside an archive, which says what the build is.

The manifest depends on the build alone, and the build's name ends in a digest of the manifest.
"""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from pydantic import Field, JsonValue, field_serializer

from buildtool.builder import cmake_options
from buildtool.builder.build_store import StoredBuild
from buildtool.errors import PublishError
from buildtool.formats.document import Document, Json
from buildtool.privacy import redaction
from buildtool.recipe import recipe_paths
from buildtool.release import stored_formats
from buildtool.source.proofs import Proof
from buildtool.source.series import Series
from buildtool.state import store

FILE_NAME = "manifest.json"

FileName = Annotated[str, Field(pattern=r"^\w[\w.+-]*$", max_length=255)]
Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class MachineRequirements(Document):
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
    # The CUDA architectures that have a suffix, such as 100a. The key is absent if there are none.
    suffixed: tuple[Annotated[str, Field(pattern=r"^\d+[af]$")], ...] = ()


class ManifestBuild(Document):
    """The `build` section of a manifest, which says how the programs were compiled.

    The keys that have a default are written only when they have another value.
    """

    key: FileName
    arch: str
    programs: tuple[FileName, ...]
    options: dict[str, str]
    toolchain: dict[str, str | None]
    kernels: JsonValue
    graphs_from: int | None = None  # copied from the build's record
    web_ui: bool = False  # whether the server has a chat page
    fixes: tuple[str, ...] = ()  # the patches that the reference needs too, in order to compile


class ManifestPatch(Document):
    """A patch of the series that a build was made from."""

    name: str
    status: str


class ManifestSource(Document):
    """The keys of a manifest's `source` section that say which code was built."""

    commit: str
    tree: str
    patches: tuple[ManifestPatch, ...]


class BuildManifest(Document):
    """A description of a build, with the hash of each of its files.

    The keys are written in the order of these fields, and an archive's bytes depend on that order.
    """

    format: int
    name: FileName
    recipe: str
    source: dict[str, JsonValue]  # the recipe's pin in its own order, then the keys of `ManifestSource`
    build: ManifestBuild
    proofs: tuple[Proof, ...]
    requires: MachineRequirements
    files: dict[FileName, Sha256]
    links: dict[FileName, FileName]
    licenses: dict[str, Sha256]

    @field_serializer("proofs")
    def _serialize_proofs(self, proofs: tuple[Proof, ...]) -> list[Json]:
        return [stored_formats.proof_to_json(proof) for proof in proofs]

    @property
    def origin(self) -> ManifestSource:
        """The commit, the tree and the patches that the build was made from."""
        return ManifestSource.model_validate(self.source)

    def file_names(self) -> list[str]:
        """Return the path of every file and link of the unpacked build, relative to its folder."""
        license_paths = [f"licenses/{name}" for name in self.licenses]
        return [*self.files, *self.links, *license_paths, FILE_NAME]


def create_manifest(
    recipe_name: str,
    pin: dict[str, str],
    series: Series,
    built: StoredBuild,
    requires: MachineRequirements,
    proofs: Sequence[Proof],
    fixes: Sequence[str] = (),
) -> BuildManifest:
    """Return the manifest of a build, with no secret and no local path. Its name ends in a digest of the rest."""
    if built.arch.as_card:
        raise PublishError(
            f"The build for {built.arch} only imitates a card for checks, so it can't be published.",
            f"Publish a build for the card's own arch, with --arch {built.arch.code_sms[0]}.",
            id="imitation-not-publishable",
        )
    license_files = sorted(built.folder.glob("licenses/*"))
    unnamed_manifest = BuildManifest(
        format=stored_formats.BUILD_MANIFEST_FORMAT,
        name="unnamed",
        recipe=redaction.make_publishable(recipe_name),
        source=redaction.make_publishable(_describe_source(pin, series)),
        build=_describe_build(built, fixes).to_publishable(),
        proofs=tuple(proofs),
        requires=requires,
        files=dict(sorted(built.files.items())),
        links=dict(sorted(built.record.links.items())),
        licenses={path.name: store.compute_sha256(path) for path in license_files},
    )
    readable_name = _make_readable_name(recipe_name, series, built, requires)
    return unnamed_manifest.replace(name=f"{readable_name}-{_short_digest(unnamed_manifest.to_json())}")


def _describe_source(pin: dict[str, str], series: Series) -> Json:
    """Return the `source` section. The path of a repository or an archive on this machine is hidden."""
    source = pin | series.as_json()
    for key in ("repo", "archive"):
        if key in pin and (not recipe_paths.is_url(pin[key]) or pin[key].startswith("file:")):
            source[key] = "(local)"
    return source


def _describe_build(built: StoredBuild, fixes: Sequence[str]) -> ManifestBuild:
    """Return the `build` section, in which an optional key is set only if it differs from its default."""
    build_record = built.record
    section = ManifestBuild(
        key=built.key,
        arch=str(built.arch),
        programs=build_record.programs,
        options=build_record.options,
        toolchain=asdict(build_record.toolchain),
        kernels=build_record.kernels.summary() if build_record.kernels else None,
    )
    if build_record.graphs_from:
        section = section.replace(graphs_from=build_record.graphs_from)
    if build_record.web_ui:
        section = section.replace(web_ui=True)
    if fixes:
        section = section.replace(fixes=tuple(fixes))
    return section


def _make_readable_name(
    recipe_name: str, series: Series, built: StoredBuild, requires: MachineRequirements
) -> str:
    """Return the part of a build's name before its digest, such as demo-7eec94235-cuda12.8-sm86-x86_64."""
    safe_recipe_name = re.sub(r"[^\w.-]+", "-", recipe_name, flags=re.ASCII).strip("-.")[:80]
    backend = "cpu"
    if requires.cuda:
        cuda_release = requires.cuda.rpartition(".")[0]
        backend = f"cuda{cuda_release}-sm{'_'.join(built.arch.names)}"
    words = [safe_recipe_name or "recipe", series.base.commit[:9], backend, requires.machine]
    if cmake_options.is_native(built.record.options):
        words.append("native")
    if built.record.kernels:
        words.append("models")
    return "-".join(words)


def _short_digest(manifest_json: Json) -> str:
    """Return the digest that ends a build's name. It covers every key but `format` and `name`."""
    covered = {key: value for key, value in manifest_json.items() if key not in ("format", "name")}
    return store.digest_json(covered)[:8]


def parse_build_manifest(content: bytes, what: str) -> BuildManifest:
    """Return the manifest in `content`. Raises `PublishError`, naming it `what`, if it can't be read."""
    return stored_formats.parse_document(content, what, BuildManifest, stored_formats.BUILD_MANIFEST_FORMAT)


def check_unpacked_build(folder: Path, what: str, *, exact: bool = False) -> BuildManifest:
    """Check every file of an unpacked build against its manifest, and return the manifest.

    With `exact`, the folder may hold no other files. Raises `PublishError`, naming the build `what`.
    """
    manifest_path = folder / FILE_NAME
    if not manifest_path.is_file() or manifest_path.stat().st_size > stored_formats.MAX_DOCUMENT_BYTES:
        raise _damaged_build_error(what, f"it has no usable {FILE_NAME}")
    content = manifest_path.read_bytes()
    build_manifest = parse_build_manifest(content, f"The manifest of {what}")
    # The digest is taken of the JSON as it was written, so that a default added later can't change it.
    if not build_manifest.name.endswith(_short_digest(json.loads(content))):
        raise _damaged_build_error(what, "its manifest doesn't match its name")

    license_hashes = {f"licenses/{name}": sha256 for name, sha256 in build_manifest.licenses.items()}
    for name, sha256 in (build_manifest.files | license_hashes).items():
        path = folder / name
        if not path.is_file() or store.compute_sha256(path) != sha256:
            raise _damaged_build_error(what, f"{name} doesn't have the sha256 that its manifest gives")
    for name, target in build_manifest.links.items():
        path = folder / name
        if not path.is_symlink() or os.readlink(path) != target:
            raise _damaged_build_error(what, f"{name} is not a link to {target}")
    if exact:
        present = {str(path.relative_to(folder)) for path in folder.rglob("*")}
        unlisted = present - {*build_manifest.file_names(), "licenses"}
        if unlisted:
            raise _damaged_build_error(what, f"its manifest doesn't list {min(unlisted)}")
    return build_manifest


def _damaged_build_error(what: str, problem: str) -> PublishError:
    return PublishError(
        f"{what} is damaged or was changed: {problem}.",
        "Fetch it and install it again.",
        id="unpacked-build-damaged",
    )
