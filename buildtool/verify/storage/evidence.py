"""Evidence is one profile's results, together with everything that those results depend on."""

import os
import platform
from pathlib import Path
from typing import Literal, Self

from pydantic import JsonValue

import buildtool
from buildtool.builder import compilers, toolkit
from buildtool.coverage.coverage_report import PatchCoverage
from buildtool.formats.document import Document, Json
from buildtool.models.model_store import ModelFile
from buildtool.recipe.schema import ReachRule, Requirement, Verify
from buildtool.recipe.serverflags import ServerFlags
from buildtool.server import flags
from buildtool.server.profile import ServerProfile
from buildtool.server.server_build import ServerBuild
from buildtool.source.proofs import Proof
from buildtool.state import store
from buildtool.system import gpu
from buildtool.verify.cases import user_prompts
from buildtool.verify.result_types import CaseResult, PlanSummary, SmokeResult
from buildtool.verify.storage import code_version

EVIDENCE_VERSION = 2

# Every llama-server reads this file.
_SYSTEM_CONFIG = Path("/etc/llama.cpp/config.ini")

ReferenceKind = Literal["unpatched", "recipe", "published", "binary"]


class CandidateFacts(Document):
    """The facts that identify the candidate build."""

    key: str | None
    files: dict[str, str] | None


class ReferenceFacts(Document):
    """The facts that identify the reference build.

    Of a bare binary only the name is known, and each result has the hashes of the files that it loaded.
    """

    kind: ReferenceKind
    name: str | None = None
    key: str | None = None
    commit: str | None = None
    tree: str | None = None
    files: dict[str, str] | None = None
    # The patches that both arms have, since the tree needs them to compile.
    fixes: tuple[str, ...] = ()

    @classmethod
    def from_build(cls, build: ServerBuild, kind: ReferenceKind) -> Self:
        """Return the facts of a reference of this kind."""
        if kind == "binary":
            return cls(kind=kind, name=build.binary.name)
        return cls(kind=kind, key=build.key, commit=build.commit, tree=build.tree, files=build.files)


class ModelFacts(Document):
    """The facts that identify a model file."""

    name: str
    # There is one hash for each shard.
    sha256: tuple[str, ...]
    # Where the model comes from. Evidence from release 0.1.0 doesn't say.
    place: str | None = None

    @classmethod
    def from_model(cls, model: ModelFile) -> Self:
        """Return the facts of a model file."""
        return cls(name=model.header.path.name, sha256=model.shard_hashes(), place=model.place)


class ProfileFacts(Document):
    """The facts that identify a profile's models, flags and other files."""

    name: str
    target: ModelFacts
    draft: ModelFacts | None
    # The key is there only if the profile names a projector among its models.
    projector: ModelFacts | None = None
    args: tuple[str, ...]
    # The name and the sha256 of each file that the flags or variables name.
    files: tuple[tuple[str, str], ...]
    env: dict[str, str]
    expect: dict[str, JsonValue]

    @classmethod
    def from_profile(cls, profile: ServerProfile) -> Self:
        """Return the facts of a profile, for which its files are hashed."""
        facts = cls(
            name=profile.name,
            target=ModelFacts.from_model(profile.target),
            draft=ModelFacts.from_model(profile.draft) if profile.draft else None,
            args=profile.checked_flags.args,
            files=tuple((path.name, store.cached_sha256(path)) for path in profile.other_files),
            env=profile.checked_flags.env,
            expect=profile.expect.model_dump(mode="json"),
        )
        return (
            facts.replace(projector=ModelFacts.from_model(profile.projector)) if profile.projector else facts
        )

    @property
    def flags(self) -> ServerFlags:
        """Return the flags and variables as a check records them now.

        Release 0.1.0 also recorded secrets and the variables that control access, which are dropped here.
        """
        return flags.apply_overrides(
            ServerFlags.parse(self.args, self.env), flags.ACCESS_AND_LOGGING_OVERRIDES
        )

    @property
    def models(self) -> list[ModelFacts]:
        """Return the target, followed by the draft and the projector where the profile has them."""
        return [model for model in (self.target, self.draft, self.projector) if model]

    @property
    def contents(self) -> tuple[str, ...]:
        """Return the hash of every file that the server read.

        A fixture is listed by its name instead, since each machine generates its own.
        """
        identifiers: list[str] = []
        for model in self.models:
            if model.place and model.place.startswith("fixture:"):
                identifiers.append(model.place)
            else:
                identifiers += model.sha256
        identifiers += [sha256 for _, sha256 in self.files]
        return tuple(identifiers)


class VariantSettings(Document):
    """A variant's environment variables, and the log line which proves that they took effect."""

    env: dict[str, str]
    log: str | None = None


class RecordedSettings(Document):
    """A recipe's `verify` section without its reference.

    Unlike the recipe's own model of that section, it accepts the keys of later releases.
    """

    require: Requirement = "bitwise"
    reach: ReachRule = "any"
    variants: tuple[VariantSettings, ...] = ()
    tokens: int = Verify.model_fields["tokens"].default
    long_prompt: int | None = None
    # Release 0.1.0 had no scenarios and no such key, so its checks count as quick.
    quick: bool = True
    depth: int | None = None
    # The user's prompts are recorded by their digests, so that their text stays private.
    prompt_digests: tuple[str, ...] = ()

    @classmethod
    def from_recipe_section(cls, settings: Verify, *, with_defaults: bool = True) -> Self:
        """Return the record of a recipe's `verify` section, for which its prompt files are read."""
        section = settings.model_dump(
            mode="json", exclude={"reference", "prompts", "budget"}, exclude_defaults=not with_defaults
        )
        section["quick"] = settings.quick
        section["reach"] = settings.reach_rule
        section["prompt_digests"] = [
            store.digest_json(user_prompts.read_prompt(path)) for path in settings.prompts
        ]
        return cls.model_validate(section)

    def as_recipe_section(self) -> Json:
        """Return the settings as a recipe's `verify` section, which has no prompts and no deadline."""
        section = self.to_json()
        section.pop("prompt_digests", None)
        section.pop("budget", None)
        return section

    def has_scenarios_of(self, other: Self) -> bool:
        """Return whether these settings ask for every scenario that the other settings do, at least as deep."""
        if not set(other.prompt_digests) <= set(self.prompt_digests):
            return False
        if other.quick:
            return True
        if self.quick:
            return False
        if self.depth == other.depth:
            return True
        # The default depth follows from the context size, so it can't be compared with a number.
        if self.depth is None or other.depth is None:
            return False
        return 0 < other.depth < self.depth


class MachineFacts(Document):
    """The facts that identify the hardware and the system software on which a build ran."""

    cpu: str
    cards: tuple[gpu.Card, ...]
    # The values of CUDA_VISIBLE_DEVICES and CUDA_DEVICE_ORDER.
    visible: tuple[str | None, ...]
    # The sha256 of the CUDA runtime and of cuBLAS, by file name.
    cuda: dict[str, str]
    # llama.cpp takes its thread count from the cores, and the bits depend on the thread count.
    cores: int | None = None
    # A digest of glibc's version, LD_LIBRARY_PATH and the system's config.ini.
    system: str | None = None

    @classmethod
    def from_build(cls, build: ServerBuild) -> Self:
        """Return the facts of this machine, with the CUDA libraries that lie beside a build's server."""
        cuda_libraries: list[Path] = []
        for name in toolkit.RUNTIME_LIBRARIES:
            cuda_libraries += build.binary.parent.glob(f"lib{name}.so.*")
        # The digest takes False, not None, for a missing file, as that of stored evidence did.
        config_hash = store.cached_sha256(_SYSTEM_CONFIG) if _SYSTEM_CONFIG.is_file() else False
        return cls(
            cpu=compilers.describe_cpu()["name"],
            cards=gpu.list_cards() if build.cuda else (),
            visible=(os.environ.get("CUDA_VISIBLE_DEVICES"), os.environ.get("CUDA_DEVICE_ORDER")),
            cuda={path.name: store.cached_sha256(path) for path in sorted(cuda_libraries)},
            cores=len(os.sched_getaffinity(0)),
            system=store.digest_json([platform.libc_ver(), os.environ.get("LD_LIBRARY_PATH"), config_hash])[
                :16
            ],
        )


class CheckConditions(Document):
    """The conditions are everything that decides a profile's results."""

    format: int
    buildtool: str
    # A digest of the part of buildtool's code that decides results.
    checker: str | None = None
    candidate: CandidateFacts
    reference: ReferenceFacts
    profile: ProfileFacts
    settings: RecordedSettings
    machine: MachineFacts
    proofs: tuple[Proof, ...]
    # The patches' names count, since a result names its culprit.
    patches: tuple[str, ...] = ()

    def digest(self) -> str:
        """Return a digest of the conditions alone, without any field that a subclass adds."""
        document = self.to_json()
        conditions = {key: document.get(key) for key in CheckConditions.model_fields}
        return store.digest_json(conditions)[:24]


class Evidence(CheckConditions):
    """Evidence holds the results of one profile, with the conditions under which they were taken."""

    smoke: SmokeResult
    # There is one result for each variant, or fewer if the smoke result is a failure.
    results: tuple[CaseResult, ...]
    # The patches that touch no file that the build read.
    no_effect: tuple[str, ...] = ()
    # How much of each patch ran. This is None after a failure, and in evidence from release 0.1.0.
    reach: tuple[PatchCoverage, ...] | None = None

    # The remaining fields came with format 2.
    # The plan that these results are part of. The record of a known difference has none.
    plan: PlanSummary | None = None
    # The ids of this profile's cases that ran to their end.
    completed: tuple[str, ...] = ()


def current_conditions(
    candidate: ServerBuild, reference: ReferenceFacts, profile: ServerProfile, settings: Verify
) -> CheckConditions:
    """Return the conditions of a check of this candidate by this release on this machine."""
    return CheckConditions(
        format=EVIDENCE_VERSION,
        buildtool=buildtool.__version__,
        checker=code_version.comparing_code_digest(),
        candidate=CandidateFacts(key=candidate.key, files=candidate.files),
        reference=reference,
        profile=ProfileFacts.from_profile(profile),
        settings=RecordedSettings.from_recipe_section(settings),
        machine=MachineFacts.from_build(candidate),
        proofs=candidate.proofs,
        patches=candidate.patches,
    )
